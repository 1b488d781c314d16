"""The CUDA C++ kernels of csrc/cuda, for sm_70 and up."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MappingProxyType

import torch

from conmt_kernels.backends import primitives
from conmt_kernels.backends.interface import Backend
from conmt_kernels.extension import native

CAN_EMULATE = "emulated" in native.cuda_builds

_is_emulating = False


@contextmanager
def enable_emulation() -> Iterator[None]:
    """Within the context, accept CPU tensors and run the CUDA kernels in the host emulator."""
    global _is_emulating
    previous = _is_emulating
    _is_emulating = CAN_EMULATE
    try:
        yield
    finally:
        _is_emulating = previous


@cache
def has_bf16(gpu: torch.device) -> bool:
    """Return whether `gpu` has native bf16. torch also reports the V100's emulation as support."""
    return torch.cuda.get_device_capability(gpu)[0] >= 8


@cache
def _get_gpu_unavailable_reason(index: int) -> str | None:
    if "gpu" not in native.cuda_builds:
        return "it was not built (reinstall conmt-fast with nvcc on the PATH)"
    with torch.cuda.device(index):
        cause = native.cuda_builds["gpu"].get_unavailable_reason(index)
    if not cause:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"{cause} (reinstall conmt-fast with TORCH_CUDA_ARCH_LIST={major}.{minor} "
        f"and nvcc {torch.version.cuda})"
    )


class CudaBackend(Backend):
    unsupported_primitives = MappingProxyType({primitives.Matmul: "cuBLAS, through torch"})
    dim_multiple = 8  # a thread loads eight columns at once

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return (
                None if _is_emulating and device.type == "cpu" else "it accepts CUDA tensors only"
            )
        return _get_gpu_unavailable_reason(
            torch.cuda.current_device() if device.index is None else device.index
        )

    def run(self, primitive: tuple, device: torch.device) -> None:
        name = type(primitive).__name__
        if device.type == "cpu":
            getattr(native.cuda_builds["emulated"], name)(primitive, 0, 0)
            return
        kernel = getattr(native.cuda_builds["gpu"], name)
        stream = torch.cuda.current_stream(device.index).cuda_stream
        # Switching devices costs more than a launch.
        if device.index == torch.cuda.current_device():
            kernel(primitive, device.index, stream)
        else:
            with torch.cuda.device(device):
                kernel(primitive, device.index, stream)
