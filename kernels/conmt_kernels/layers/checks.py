"""Validate the layers' arguments, because the kernels receive raw pointers and check nothing."""

import torch
from torch import Tensor


def make_aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy that is contiguous and aligned for a GPU's 16-byte loads."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def validate_equal(name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"{name} must be {expected}; got {actual}")


def validate_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name}.shape must be {list(shape)}; got {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise ValueError(f"{name}.dtype must be {dtype}; got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name}.device must be {device}; got {tensor.device}")


def validate_and_align(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], prototype: Tensor
) -> Tensor | None:
    """Return `tensor`, aligned. It must have `shape`, and the dtype and device of `prototype`."""
    if tensor is None:
        return None
    validate_tensor(name, tensor, shape, prototype.dtype, prototype.device)
    return make_aligned(tensor)


def compute_head_dim(hidden_size: int, head_count: int) -> int:
    if hidden_size % head_count:
        raise ValueError(
            f"hidden_size ({hidden_size}) must be divisible by head_count ({head_count})"
        )
    return hidden_size // head_count
