"""Matmul with fp32 accumulation: the backend's native kernel where it is faster, else torch's."""

import torch
from torch import Tensor

from conmt_kernels.backends.cuda import has_bf16
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import NO_DROPOUT, DropoutMask, Matmul, Operand

_VOCAB_SIZE_MULTIPLE = 64


def matmul(
    backend: Backend,
    left: Tensor,
    right: Tensor,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    bias_grad: Tensor | None = None,
) -> Tensor:
    """Compute out (+)= left @ right + bias, where `out` may be fp32.

    Also accumulates the row sums of `left` into `bias_grad`.
    """
    if backend.has_native_matmul(left):
        return native_matmul(
            backend, left, right, out=out, bias=bias, accumulate=accumulate, bias_grad=bias_grad
        )
    if bias_grad is not None:
        bias_grad += left.sum(1, dtype=torch.float32)
    if bias is not None:
        return torch.addmm(bias, left, right, out=out)
    if out is None:
        return torch.mm(left, right)
    if out.dtype == left.dtype:
        return out.addmm_(left, right, beta=float(accumulate))
    if _has_fp32_addmm(left):
        return torch.addmm(out, left, right, out_dtype=out.dtype, beta=float(accumulate), out=out)
    # An fp16 result could overflow.
    product = left.float() @ right.float() if left.dtype == torch.float16 else left @ right
    return out.add_(product) if accumulate else out.copy_(product)


def pad_vocabulary(backend: Backend | None, tensor: Tensor) -> Tensor:
    """Return an output layer's weight or bias, with rows of zeros added if that is faster."""
    vocab_size = len(tensor)
    if backend is None or not backend.pads_vocabulary or vocab_size % 8 == 0:
        return tensor
    padding = tensor.new_zeros(-vocab_size % _VOCAB_SIZE_MULTIPLE, *tensor.shape[1:])
    return torch.cat([tensor, padding])


def _has_fp32_addmm(operand: Tensor) -> bool:
    if operand.is_cuda and operand.dtype == torch.bfloat16:
        return has_bf16(operand.device)
    return not operand.is_cpu


def _build_operand(matrix: Tensor) -> Operand:
    if 1 not in matrix.stride():
        matrix = matrix.contiguous()
    outer_stride, inner_stride = matrix.stride()
    return Operand(matrix, outer_stride, inner_stride)


def _validate_operand(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.dtype != dtype:
        raise ValueError(f"{name}.dtype ({tensor.dtype}) must equal left.dtype ({dtype})")
    if tensor.device != device:
        raise ValueError(f"{name}.device ({tensor.device}) must equal left.device ({device})")


def native_matmul(
    backend: Backend,
    left: Tensor,
    right: Tensor,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    bias_grad: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    dropout: DropoutMask = NO_DROPOUT,
) -> Tensor:
    """Launch the `Matmul` primitive. `out`, `gate` and `bias_grad` are not validated."""
    row_count, inner_size = left.shape
    right_inner_size, column_count = right.shape
    dtype = left.dtype
    device = left.device
    if inner_size != right_inner_size:
        raise ValueError(f"left.shape[1] ({inner_size}) must equal right.shape[0] ({len(right)})")
    _validate_operand("right", right, dtype, device)
    if bias is not None:
        if bias.shape != (column_count,):
            raise ValueError(f"bias.shape must be [{column_count}]; got {list(bias.shape)}")
        _validate_operand("bias", bias, dtype, device)
        bias = bias.contiguous()
    if out is None:
        out = left.new_empty(row_count, column_count)
    primitive = Matmul(
        left=_build_operand(left),
        right=_build_operand(right.T),
        out=out,
        bias=bias,
        gate=gate,
        bias_grad=bias_grad,
        dropout=dropout,
        row_count=row_count,
        column_count=column_count,
        inner_size=inner_size,
        thread_count=torch.get_num_threads(),
        accumulate=accumulate,
        relu=relu,
        dtype=dtype,
        out_dtype=out.dtype,
    )
    backend.launch(primitive, device)
    return out
