"""Select the backend of a call. No code outside this package refers to one by name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from conmt_kernels.backends.cpu import CpuBackend
from conmt_kernels.backends.cuda import CudaBackend
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.triton import TritonBackend

# The eager PyTorch implementation, which uses no primitives.
REFERENCE = "reference"
BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "cuda": CudaBackend(),
    "triton": TritonBackend(),
}
BACKEND_NAMES = (*BACKENDS, REFERENCE)

# For each device type, the backends that `backend=None` tries, in order.
PREFERRED_BACKENDS = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_default_name: str | None = None


@contextmanager
def default_backend(name: str | None) -> Iterator[None]:
    """Make `backend=None` select `name` within the context, in all threads."""
    global _default_name
    previous = _default_name
    _default_name = name
    try:
        yield
    finally:
        _default_name = previous


def resolve_backend_name(name: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the backend for tensors of this `device` and `dtype`."""
    name = name or _default_name
    if name is not None and name not in BACKEND_NAMES:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(BACKEND_NAMES)}")
    # The kernels compute in fp32, and torch.func can transform only eager PyTorch.
    if dtype == torch.float64 or torch._C._are_functorch_transforms_active():
        return REFERENCE
    return _find_available_backend(name, device)


def _find_available_backend(name: str | None, device: torch.device) -> str:
    if name == REFERENCE or (name is None and device.type not in PREFERRED_BACKENDS):
        return REFERENCE
    reasons = []
    for candidate in PREFERRED_BACKENDS[device.type] if name is None else (name,):
        reason = BACKENDS[candidate].get_unavailable_reason(device)
        if reason is None:
            return candidate
        reasons.append(f"the {candidate} backend cannot run on {device}: {reason}")
    raise ValueError("; ".join(reasons) + "; the reference backend runs anywhere, but slowly")


# Equivalent to `torch.compiler.assume_constant_result`, which takes a second to import Dynamo.
_find_available_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_default_backend(tensor: Tensor) -> Backend | None:
    """Return the current backend for `tensor`, or None for the reference backend."""
    return BACKENDS.get(resolve_backend_name(None, tensor.device, tensor.dtype))


def select_backend(primitive: type, tensor: Tensor, last_dim: int = 0) -> Backend | None:
    """Return the backend that runs `primitive` on `tensor`, or None to use the reference."""
    backend = get_default_backend(tensor)
    if (
        backend is None
        or primitive in backend.unsupported_primitives
        or last_dim % backend.dim_multiple
    ):
        return None
    return backend


def list_available_backends(device: torch.device) -> list[str]:
    """Return the backends that run natively on `device`, the default first."""
    return [
        name
        for name in PREFERRED_BACKENDS[device.type]
        if BACKENDS[name].get_unavailable_reason(device) is None
    ]
