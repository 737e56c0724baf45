"""Capture an evaluation as a CUDA graph."""

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from openmmtorchop import _torch_internals as internals
from openmmtorchop._host_memory import no_collections
from openmmtorchop._model.outputs import Outputs
from openmmtorchop._quiet import quiet

from . import cuda_driver as driver
from .swallowing import Handlers

# Held while a model is traced, compiled or captured. None of these is safe in two threads at once.
preparation_lock = internals.tracing_lock

# TorchScript optimizes over its first calls, and libraries make their handles on a stream's first.
_WARM_UP_CALLS = 3


class _Lane:
    """What a graph has to itself. cuBLAS keeps a workspace for each stream, so lanes are reused."""

    def __init__(self, device: torch.device) -> None:
        self.stream = driver.new_stream(device)

    @functools.cached_property
    def mailbox(self) -> torch.Tensor:
        return driver.new_mailbox(self.stream.device)


_idle_lanes: dict[torch.device, list[_Lane]] = defaultdict(list)
# torch's allocators keep pointers to a graph whose capture was invalid.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class Graph:
    """A CUDA graph, with the tensors that it writes. torch's context must be current."""

    outputs: Outputs

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        with preparation_lock:
            idle = _idle_lanes[device]
            self._lane = idle.pop() if idle else _Lane(device)
        self.stream = self._lane.stream

    @property
    def mailbox(self) -> torch.Tensor:
        """Where the graph can leave a number for the host to read while it is still running."""
        return self._lane.mailbox

    def read_mailbox(self) -> int:
        """Wait for a replay on the current stream. torch would make a slower copy."""
        torch.cuda.current_stream(self._device).synchronize()
        return ctypes.c_int64.from_address(self.mailbox.data_ptr()).value

    def capture(self, run: Callable[[], Outputs]) -> None:
        # Memory that the allocator keeps for one stream serves no other, nor the graph's pool.
        torch.cuda.empty_cache()
        self.stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self.stream):
            for _ in range(_WARM_UP_CALLS - 1):
                run()
            handlers = Handlers(run)
            self.stream.synchronize()
            torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            with handlers.forbidding_others(), _capturing(graph, self._device):
                outputs = run()
        self._graph, self.outputs = graph, outputs

    @property
    def handle(self) -> int:
        assert self._graph is not None
        return int(self._graph.raw_cuda_graph_exec())

    def replay(self) -> Outputs:
        assert self._graph is not None
        self._graph.replay()
        return self.outputs

    def close(self) -> None:
        with preparation_lock:
            self.stream.synchronize()
            vars(self).pop("outputs", None)
            self._graph = None
            _idle_lanes[self._device].append(self._lane)
            # A graph's memory pool serves nothing else, and is only given back by this.
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Like `torch.cuda.graph`, but it disturbs no other thread and leaves CUDA usable on error."""
    pool = torch.cuda.graph_pool_handle()
    # Collecting a Context would free device memory, which is not allowed during a capture.
    with no_collections():
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                _end_capture(graph, device, pool)
            raise
        _end_capture(graph, device, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: object) -> None:
    # An empty graph draws a warning, but is right for a model that does no work.
    with quiet():
        try:
            graph.capture_end()
        except RuntimeError:
            _failed_graphs.append(graph)
            internals.abandon_pool(device, pool)
            # The random generator stays in capture mode until some capture ends well.
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise
