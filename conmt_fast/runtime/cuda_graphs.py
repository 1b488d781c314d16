"""Captures functions as CUDA graphs, and caches them for training and for generation."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from conmt_fast.runtime.errors import UserError, is_out_of_memory, summarize_error

_MAX_GRAPHS = 256
_capture_lock = threading.Lock()  # a device has one capture stream


class Graph(NamedTuple):
    result: Any  # each replay overwrites its tensors
    replay: Callable[[], None]


# Records a function without running it.
Capture = Callable[[Callable[[], Any]], Graph]


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A collection may destroy another graph, which invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _isolate_cublas_workspaces() -> Iterator[None]:
    """Make a capture allocate cuBLAS's workspaces in its own memory pool.

    torch keeps one for each stream. A later graph would reuse it even after its pool is freed.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _record_graph(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator."""
    caller_stream = torch.cuda.current_stream()
    stream = _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(caller_stream)
    with torch.cuda.stream(stream):
        # The generator's state is shared with graphs that are replayed outside of inference mode.
        with torch.inference_mode(False):
            # NCCL's watchdog thread makes calls that a global capture would forbid.
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    caller_stream.wait_stream(stream)


def create_cuda_capture() -> Capture:
    """Return a capture for the current device. Its graphs never overlap, and share one pool."""
    torch.cuda.empty_cache()  # the pool cannot use the blocks that eager calls have cached
    pool = torch.cuda.graph_pool_handle()

    def capture(function: Callable[[], Any]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        with (
            _capture_lock,
            _disable_garbage_collection(),
            _isolate_cublas_workspaces(),
            _record_graph(graph, pool),
        ):
            result = function()
        return Graph(result, graph.replay)

    return capture


class GraphCache:
    """It keeps no reference to a function, so its graphs are freed together with their owner."""

    def __init__(self, create_capture: Callable[[], Capture] = create_cuda_capture) -> None:
        self._create_capture = create_capture
        self._capture: Capture | None = None
        self._graphs: dict[Hashable, Graph] = {}  # the most recently used is last
        self._warm_names: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()
        self._capture = None  # a pool ends with its last graph

    def run[Result](
        self, function: Callable[[], Result], name: Hashable, shape: Hashable
    ) -> Result:
        """Return `function()`, which is valid until the next call.

        `name` and `shape` must identify all that it depends on, except the contents of tensors.
        The first call with a `name` is eager, since it compiles kernels and allocates persistent
        buffers. Later shapes are captured at once, so that no eager pass needs memory of its own.
        """
        if name not in self._warm_names:
            result = function()
            self._warm_names.add(name)
            return result
        key = name, shape
        graph = self._graphs.pop(key, None) or self._capture_graph(function)
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph.replay()
        return graph.result

    def _capture_graph(self, function: Callable[[], Any]) -> Graph:
        self._capture = self._capture or self._create_capture()
        try:
            return self._capture(function)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"CUDA graph capture failed ({summarize_error(error)}); add --no-cuda-graphs"
            ) from error
