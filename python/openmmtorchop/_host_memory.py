"""Keep the host's memory management out of a model's way."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import numpy as np

_pause_lock = threading.RLock()
# For each pause under way in any thread, whether the collector was on as it began.
_pauses: list[bool] = []


def keep_freed_memory() -> None:
    """Stop glibc from giving a step's tensors back to the system, only to fault them in again.

    It trims the heap only above twice the largest block that it has seen freed, if that was under
    32 MiB. So this changes nothing that the user has set. The block is never touched.
    """
    np.empty(31 * 2**20, np.uint8)


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """Tracing makes so many objects that Python would go over all of torch's again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Pause the garbage collector, which would run finalizers at any allocation."""
    with _pause_lock:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        # The last pause to end takes what the first one found, whichever thread's that was.
        with _pause_lock:
            if _pauses.pop():
                gc.enable()
