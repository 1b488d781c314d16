"""The forward and the backward pass of a loss call, on a backend's `RowLoss` kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from conmt_kernels.extension import native
from conmt_kernels.losses.call import LogitsInput, LossCall, Operands
from conmt_kernels.losses.linear import compute_linear_losses
from conmt_kernels.losses.row_loss import allocate_terms, launch_row_loss
from conmt_kernels.memory import allocate_tensor


class ForwardResult(NamedTuple):
    loss: Tensor
    # These let the backward pass of a loss on logits skip the statistics pass.
    softmax_stats: Tensor | None
    divisor: Tensor | None
    # The requested gradients for grad_output = 1, which must still be multiplied by `factor`.
    grads: Operands
    factor: Tensor | None


def forward(call: LossCall, needs_grad: Operands) -> ForwardResult:
    row_scale = call.get_row_scale() if any(needs_grad) else None
    if call.is_linear:
        terms, grads, factor = compute_linear_losses(call, needs_grad, row_scale)
        softmax_stats = None
    else:
        terms = allocate_terms(call.student.activations)
        softmax_stats = terms.new_empty(terms.shape[0], native.SOFTMAX_STAT_COUNT)
        grads = _launch_on_logits(
            call, needs_grad, scale=row_scale, terms=terms, softmax_stats=softmax_stats
        )
        factor = None
    loss, divisor = call.reduce_terms(terms)
    return ForwardResult(
        loss=loss, softmax_stats=softmax_stats, divisor=divisor, grads=grads, factor=factor
    )


def backward(
    call: LossCall,
    needs_grad: Operands,
    grad_output: Tensor,
    softmax_stats: Tensor | None,
    divisor: Tensor | None,
) -> Operands:
    scale = grad_output.contiguous()
    if not call.is_linear:
        return _launch_on_logits(
            call, needs_grad, scale=scale, divisor=divisor, softmax_stats=softmax_stats
        )
    _, grads, factor = compute_linear_losses(
        call, needs_grad, scale if divisor is None else scale / divisor
    )
    return scale_grads_(grads, factor)


def scale_grads_(grads: Operands, factor: Tensor | None) -> Operands:
    """Multiply `grads` by `factor` in place."""
    if factor is None:
        return grads
    return Operands(*[None if grad is None else grad.mul_(factor) for grad in grads])


def _get_logits(inputs: LogitsInput, dtype: torch.dtype) -> Tensor:
    logits = inputs.activations
    return (logits if logits.dtype == dtype else logits.to(dtype)).contiguous()


def _launch_on_logits(
    call: LossCall,
    needs_grad: Operands,
    *,
    scale: Tensor | None,
    softmax_stats: Tensor | None,
    terms: Tensor | None = None,
    divisor: Tensor | None = None,
) -> Operands:
    student = _get_logits(call.student, call.options.dtype)
    teacher: Any = None if call.teacher is None else _get_logits(call.teacher, call.options.dtype)
    grads = Operands(
        student=allocate_tensor(student, *student.shape) if needs_grad.student else None,
        teacher=allocate_tensor(teacher, *teacher.shape) if needs_grad.teacher else None,
    )
    launch_row_loss(
        call.options,
        student=student,
        teacher=teacher,
        labels=call.labels,
        mask=call.mask,
        class_weight=call.class_weight,
        scale=scale,
        divisor=divisor,
        terms=terms,
        softmax_stats=softmax_stats,
        student_grad=grads.student,
        teacher_grad=grads.teacher,
    )
    return grads
