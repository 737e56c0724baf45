"""Launch Triton kernels, or compile them side by side beforehand. This imports Triton."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import triton_key

from openmmtorchop._host_memory import no_collections


class _Thread(threading.local):
    # What takes the place of a launch during a rehearsal.
    instead: Callable[..., None] | None = None


_thread = _Thread()


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel on the GPU of its first argument."""
    # From version 3.10 Triton fuses multiplication and addition only on request.
    options.setdefault("enable_fp_fusion", True)
    if _thread.instead is not None:
        _thread.instead(function, arguments, options)
        return
    with torch.cuda.device_of(arguments[0]):
        function[grid](*arguments, **options)


def is_rehearsing() -> bool:
    """Tell whether a launch would only compile its kernel."""
    return _thread.instead is not None


@contextlib.contextmanager
def compiling(device: torch.device) -> Iterator[Callable[..., None]]:
    """Give `rehearse(run, *arguments)`, and wait at the end for what that has set compiling.

    It calls `run`, whose kernels are compiled on other threads and not launched. So their outputs
    are unwritten, and torch must not index with them. One that fails raises when it is launched.
    """
    started: set[Hashable] = set()
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def start(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Types stand in for the tensors, whose memory the rest of the call needs.
        arguments = tuple(x.dtype if isinstance(x, Tensor) else x for x in arguments)
        # Triton makes these on first use, with no lock. A kernel's hash also depends on which of
        # its callees were hashed before it, so in another order it would miss the cache on disk.
        # Python 3.11.7 fails in `ast.parse` if a collection lets another thread parse meanwhile.
        with no_collections():
            _ = triton_key(), function.cache_key, function.device_caches[device.index]
        key = function, *map(_variant, function.params, arguments), *options.items()
        if key not in started:
            started.add(key)
            pool.submit(build, function, arguments, options)

    def build(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        with torch.cuda.device(device):
            # Asking for its launcher has the C compiler build that too.
            _ = function.warmup(*arguments, grid=(1,), **options).run

    def rehearse(run: Callable[..., Any], *arguments: Any) -> None:
        outer, _thread.instead = _thread.instead, start
        try:
            with torch.cuda.device(device):
                run(*arguments)
        finally:
            _thread.instead = outer

    try:
        yield rehearse
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)


def _variant(parameter: Any, value: Any) -> Any:
    """Give as much of an argument as can make Triton compile another kernel."""
    if parameter.is_constexpr or type(value) not in (int, float):
        return value
    if parameter.do_not_specialize or isinstance(value, float):
        return type(value)
    return value == 1, value % 16 == 0
