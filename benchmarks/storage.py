"""Time saving, loading and deep-copying a System with models of 10 and 100 MB.

python benchmarks/storage.py

The weights are random float32. Memory is the peak above the start, sampled every millisecond.
"""

import copy
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import openmm
import psutil
import torch

from openmmtorchop import TorchOpForce, register


def measure(action: Callable[[], Any]) -> tuple[Any, str]:
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return result, f"{seconds:.2f} s, {(peak - before) / 1e6:.0f} MB"


def main() -> None:
    for megabytes in (10, 100):
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(megabytes)))
        size = sum(weight.nbytes for weight in model.parameters())
        system = openmm.System()
        system.addParticle(1.0)
        system.addForce(TorchOpForce(register("bench::large", model, replace=True)))
        xml, saving = measure(partial(openmm.XmlSerializer.serialize, system))
        loaded, loading = measure(partial(openmm.XmlSerializer.deserialize, xml))
        _, copying = measure(partial(copy.deepcopy, system))
        torch.testing.assert_close(loaded.getForce(0).getModel().state_dict(), model.state_dict())
        print(f"{size / 1e6:.0f} MB of weights: XML {len(xml) / size:.2f} times that")
        print(f"  save {saving}; load {loading}; deep copy {copying}")


if __name__ == "__main__":
    main()
