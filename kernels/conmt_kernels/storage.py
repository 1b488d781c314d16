"""Detect tensors that the kernels, which receive raw pointers, cannot read."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SUPPORTED_TYPES = (Tensor, torch.nn.Parameter)


def are_kernel_compatible(tensors: Sequence[Tensor]) -> bool:
    """Return whether each tensor's storage holds its values, and no tracing mode is active.

    Other tensors go to the reference backend, where torch handles them or raises an error.
    """
    if torch.autograd.forward_ad._current_level >= 0:
        return False
    if not all([type(tensor) in _SUPPORTED_TYPES for tensor in tensors]):  # noqa: C419 - for Dynamo
        return False
    if torch.compiler.is_compiling():  # it calls the kernels as custom ops
        return True
    if torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return False
    return (
        all(map(torch._C._has_storage, tensors))
        and not any(map(Tensor._is_zerotensor, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )
