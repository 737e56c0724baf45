"""Time saving, loading and deep-copying a System with models of 10 and 100 MB.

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


def measure(label: str, action: Callable[[], Any], row: dict[str, float]) -> Any:
    """Add the time and the memory of an action to `row`, and return its result."""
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
    row.update({f"{label}_s": seconds, f"{label}_mb": (peak - before) / 1e6})
    return result


def measure_all() -> list[dict[str, float]]:
    rows = []
    for megabytes in (10, 100):
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(megabytes)))
        size = sum(weight.nbytes for weight in model.parameters())
        system = openmm.System()
        system.addParticle(1.0)
        system.addForce(TorchOpForce(register("bench::large", model, replace=True)))
        row = {"weights_mb": size / 1e6}
        xml = measure("save", partial(openmm.XmlSerializer.serialize, system), row)
        loaded = measure("load", partial(openmm.XmlSerializer.deserialize, xml), row)
        measure("copy", partial(copy.deepcopy, system), row)
        torch.testing.assert_close(loaded.getForce(0).getModel().state_dict(), model.state_dict())
        rows.append(row | {"size_ratio": len(xml) / size})
    return rows
