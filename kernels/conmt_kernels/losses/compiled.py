"""The fused passes as custom ops, for `torch.compile`.

A custom op can only return tensors, so an empty tensor is the placeholder for None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import Objective
from conmt_kernels.extension import native
from conmt_kernels.losses import fused
from conmt_kernels.losses.call import LossCall, LossOptions, Operands
from conmt_kernels.losses.objective import validate_objective


def _build_call(
    tensors: Sequence[Tensor | None],
    objective: Sequence[float],
    reduction: str,
    ignore_index: int,
    dtype: torch.dtype,
    backend: str,
) -> LossCall:
    options = LossOptions(Objective(*objective), reduction, ignore_index, dtype, backend)
    return LossCall.from_tensors(tensors, options)


def _read_objective(call: LossCall) -> LossCall:
    if call.objective_values is None:
        return call
    objective = Objective(*call.objective_values.tolist())
    validate_objective(objective)
    return call._replace(options=call.options._replace(objective=objective))


def _create_placeholder(call: LossCall) -> Tensor:
    return call.student.activations.new_empty(0, dtype=torch.float32)


def _get_grad_dtype(call: LossCall) -> torch.dtype:
    return torch.float32 if call.is_linear else call.options.dtype


def _pack_grads(call: LossCall, grads: Operands) -> list[Tensor]:
    dtype = _get_grad_dtype(call)
    return [
        _create_placeholder(call) if grad is None else grad.to(dtype).contiguous() for grad in grads
    ]


def _allocate_grads(call: LossCall, needs_grad: Sequence[bool]) -> list[Tensor]:
    return [
        operand.new_empty(operand.shape, dtype=_get_grad_dtype(call))
        if is_needed
        else _create_placeholder(call)
        for operand, is_needed in zip(call.get_operands(), needs_grad, strict=True)
    ]


def _run_forward(
    tensors: Sequence[Tensor | None],
    needs_grad: Sequence[bool],
    objective: Sequence[float],
    reduction: str,
    ignore_index: int,
    dtype: torch.dtype,
    backend: str,
) -> list[Tensor]:
    """Return the loss, the softmax statistics, the divisor, and one gradient per operand."""
    call = _read_objective(_build_call(tensors, objective, reduction, ignore_index, dtype, backend))
    result = fused.forward(call, Operands(*needs_grad))
    saved = [
        _create_placeholder(call) if tensor is None else tensor
        for tensor in (result.softmax_stats, result.divisor)
    ]
    return [
        result.loss,
        *saved,
        *_pack_grads(call, fused.scale_grads_(result.grads, result.factor)),
    ]


def _fake_forward(tensors: Any, needs_grad: Any, *options: Any) -> list[Tensor]:
    call = _build_call(tensors, *options)
    row_count = call.student.activations.shape[0]
    reduction = call.options.reduction
    fp32 = _create_placeholder(call)
    loss = fp32.new_empty((row_count,) if reduction == "none" else ())
    softmax_stats = (
        _create_placeholder(call)
        if call.is_linear
        else fp32.new_empty(row_count, native.SOFTMAX_STAT_COUNT)
    )
    divisor = fp32.new_empty(()) if reduction == "mean" else _create_placeholder(call)
    return [loss, softmax_stats, divisor, *_allocate_grads(call, needs_grad)]


def _run_backward(
    tensors: Sequence[Tensor | None],
    needs_grad: Sequence[bool],
    grad_output: Tensor,
    softmax_stats: Tensor | None,
    divisor: Tensor | None,
    objective: Sequence[float],
    reduction: str,
    ignore_index: int,
    dtype: torch.dtype,
    backend: str,
) -> list[Tensor]:
    """Return one gradient per operand."""
    call = _read_objective(_build_call(tensors, objective, reduction, ignore_index, dtype, backend))
    softmax_stats = None if softmax_stats is None else softmax_stats.contiguous()
    return _pack_grads(
        call, fused.backward(call, Operands(*needs_grad), grad_output, softmax_stats, divisor)
    )


def _fake_backward(
    tensors: Any, needs_grad: Any, grad_output: Any, softmax_stats: Any, divisor: Any, *options: Any
) -> Any:
    return _allocate_grads(_build_call(tensors, *options), needs_grad)


def _define_ops(name: str, tags: Sequence[torch.Tag]) -> tuple[Any, Any]:
    forward_op = torch.library.custom_op(name, _run_forward, mutates_args=(), tags=tags)
    forward_op.register_fake(_fake_forward)
    backward_op = torch.library.custom_op(
        f"{name}_backward", _run_backward, mutates_args=(), tags=tags
    )
    backward_op.register_fake(_fake_backward)
    return forward_op, backward_op


loss_op, loss_backward_op = _define_ops("conmt_kernels::loss", ())
# These read `objective_values` on the host, which the replay of a CUDA graph would skip.
_dynamic_loss_op, _dynamic_loss_backward_op = _define_ops(
    "conmt_kernels::dynamic_loss", (torch.Tag.cudagraph_unsafe,)
)


def _flatten_options(call: LossCall) -> tuple:
    objective, reduction, ignore_index, dtype, backend = call.options
    return [float(value) for value in objective], reduction, ignore_index, dtype, backend


def _unpack_grads(grads: Sequence[Tensor], needs_grad: Operands) -> Operands:
    return Operands(
        *[grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=True)]
    )


def forward(call: LossCall, needs_grad: Operands) -> fused.ForwardResult:
    op = loss_op if call.objective_values is None else _dynamic_loss_op
    loss, softmax_stats, divisor, *grads = op(
        list(call.get_tensors()), list(needs_grad), *_flatten_options(call)
    )
    return fused.ForwardResult(
        loss=loss,
        softmax_stats=None if call.is_linear else softmax_stats,
        divisor=divisor if call.options.reduction == "mean" else None,
        grads=_unpack_grads(grads, needs_grad),
        factor=None,
    )


def backward(
    call: LossCall,
    needs_grad: Operands,
    grad_output: Tensor,
    softmax_stats: Tensor | None,
    divisor: Tensor | None,
) -> Operands:
    tensors = list(call.get_tensors())
    options = _flatten_options(call)
    op = loss_backward_op if call.objective_values is None else _dynamic_loss_backward_op
    grads = op(tensors, list(needs_grad), grad_output, softmax_stats, divisor, *options)
    return _unpack_grads(grads, needs_grad)
