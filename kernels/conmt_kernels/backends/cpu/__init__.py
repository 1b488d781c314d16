"""The SIMD kernels of csrc/cpu."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MappingProxyType

import torch
from torch import Tensor

from conmt_kernels.backends import primitives
from conmt_kernels.backends.interface import REFERENCE_FALLBACK, Backend, Launch
from conmt_kernels.extension import native

# The instruction sets that this CPU supports, fastest first.
SIMD_LEVELS: tuple[str, ...] = tuple(native.cpu_builds)

_level = SIMD_LEVELS[0]


@contextmanager
def use_simd_level(name: str) -> Iterator[None]:
    """Use the instruction set `name` instead of the fastest one within the context."""
    global _level
    if name not in SIMD_LEVELS:
        raise ValueError(f"SIMD level {name!r} is unsupported; choose one of {SIMD_LEVELS}")
    previous = _level
    _level = name
    try:
        yield
    finally:
        _level = previous


class CpuBackend(Backend):
    unsupported_primitives = MappingProxyType(
        {
            primitives.Activation: f"Matmul for ReLU, else {REFERENCE_FALLBACK}",
            primitives.ActivationBackward: f"Matmul for ReLU, else {REFERENCE_FALLBACK}",
        }
    )
    is_host_memory = True
    pads_vocabulary = False

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it accepts CPU tensors only"

    def run(self, primitive: tuple, device: torch.device) -> None:
        getattr(native.cpu_builds[_level], type(primitive).__name__)(primitive)

    def build_replay(self, launches: list[Launch]) -> Callable[[], None]:
        sequence = native.LaunchSequence()
        for _, primitive, _ in launches:
            getattr(native.cpu_builds[_level], type(primitive).__name__)(primitive, sequence)
        return sequence.run

    def has_native_matmul(self, tensor: Tensor) -> bool:
        if tensor.dtype == torch.float16:  # torch's fp16 matmul is slow
            return True
        if _level == "baseline":  # Arm's libraries use matrix units
            return False
        return tensor.dtype == torch.float32 or not native.has_amx

    def get_partition_count(self, row_count: int, hidden_size: int) -> int:
        return min(torch.get_num_threads(), 1 + row_count * hidden_size // 8192)
