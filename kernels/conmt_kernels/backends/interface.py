"""The backend interface: launching primitives, and declaring the unsupported ones."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

REFERENCE_FALLBACK = "reference"
_MAX_GPU_PARTITIONS = 512  # a few blocks per multiprocessor, with few partial sums to reduce


class Launch(NamedTuple):
    backend: "Backend"
    primitive: tuple  # keeps its tensors alive
    device: torch.device


class _Recorder(threading.local):
    launches: list[Launch] | None = None


_recorder = _Recorder()


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches that this thread makes within the context."""
    previous = _recorder.launches
    launches: list[Launch] = []
    _recorder.launches = launches
    try:
        yield launches
    finally:
        _recorder.launches = previous


class Backend(ABC):
    # Maps each primitive that it does not implement to a description of the fallback.
    unsupported_primitives: ClassVar[Mapping[type, str]]
    # Whether reading a tensor's values needs no device synchronization.
    is_host_memory: ClassVar[bool] = False
    # Its layer kernels need a last dimension that is a multiple of this; others use the reference.
    dim_multiple: ClassVar[int] = 1
    # Whether its matmul is several times slower when vocab_size is not a multiple of 8.
    pads_vocabulary: ClassVar[bool] = True

    @abstractmethod
    def get_unavailable_reason(self, device: torch.device) -> str | None:
        """Return why the backend cannot run on `device` and how to fix it, or None if it can."""

    @abstractmethod
    def run(self, primitive: tuple, device: torch.device) -> None:
        """Run a primitive of primitives.py without recording it. Callers use `launch`."""

    def launch(self, primitive: tuple, device: torch.device) -> None:
        self.run(primitive, device)
        if _recorder.launches is not None:
            _recorder.launches.append(Launch(self, primitive, device))

    def build_replay(self, launches: list[Launch]) -> Callable[[], None]:
        """Return a function that reruns `launches`. The caller must keep the list alive."""

        def replay() -> None:
            for launch in launches:
                self.run(launch.primitive, launch.device)

        return replay

    def has_native_matmul(self, tensor: Tensor) -> bool:
        """Return whether its `Matmul` is faster than torch's for `tensor`'s dtype."""
        return False

    def get_partition_count(self, row_count: int, hidden_size: int) -> int:
        """Return the number of partitions into which a layer kernel splits its rows."""
        return min(max(row_count // 16, 1), _MAX_GPU_PARTITIONS)
