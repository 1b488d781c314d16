"""The trainer's output-layer loss: all terms, and student and teacher gradients, in one pass.

A model that needs gradients costs three matmuls over the vocabulary, and a frozen one costs one. A
weight's gradient accumulates in its `main_grad`, if any. Only first derivatives are supported.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conmt_kernels import backends
from conmt_kernels.backends.primitives import Objective, RowTerms
from conmt_kernels.gradients import get_main_grad
from conmt_kernels.losses.call import LOSS, LogitsInput, LossCall, LossOptions, Operands
from conmt_kernels.losses.checks import validate_loss_arguments
from conmt_kernels.losses.linear import compute_linear_losses
from conmt_kernels.losses.objective import validate_objective
from conmt_kernels.losses.reference import compute_reference_terms

IGNORE_INDEX = -100


def compute_output_losses(
    student: LogitsInput,
    teacher: LogitsInput | None,
    labels: Tensor,
    objective: Objective,
    row_weights: Tensor,
) -> RowTerms:
    """Return each term's sum over rows, weighted by `row_weights`: an fp32 scalar or [row_count].

    Only `loss` is differentiable. Rows whose label is IGNORE_INDEX are skipped.
    """
    validate_loss_arguments(student, teacher, labels, None, "sum")
    validate_objective(objective)
    activations = student.activations
    backend = backends.resolve_backend_name(None, activations.device, activations.dtype)
    options = LossOptions(objective, "sum", IGNORE_INDEX, activations.dtype, backend)
    call = LossCall(student, teacher, labels.long(), mask=None, options=options)
    if backend == backends.REFERENCE:
        totals = _sum_weighted_terms(compute_reference_terms(call), row_weights)
        loss = totals[LOSS]
    else:
        loss, totals = _OutputLosses.apply(
            call, call.get_needs_grad(), row_weights, *call.get_operands()
        )
    return RowTerms(*totals.detach())._replace(loss=loss)


def _sum_weighted_terms(terms: Tensor, row_weights: Tensor) -> Tensor:
    return (terms * row_weights[..., None]).sum(0)


class _OutputLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: LossCall,
        needs_grad: Operands,
        row_weights: Tensor,
        *operands: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        terms, ctx.grads, ctx.factor = compute_linear_losses(
            call, needs_grad, row_weights, fp32_grads=True
        )
        ctx.main_grads = [get_main_grad(operand) for operand in operands]
        ctx.dtypes = [None if operand is None else operand.dtype for operand in operands]
        totals = _sum_weighted_terms(terms, row_weights)
        ctx.mark_non_differentiable(totals)
        ctx.set_materialize_grads(False)
        return totals[LOSS].clone(), totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: None) -> tuple[Tensor | None, ...]:
        factor = grad_output if ctx.factor is None else grad_output * ctx.factor
        grads: list[Tensor | None] = []
        for grad, grad_buffer, dtype in zip(ctx.grads, ctx.main_grads, ctx.dtypes, strict=True):
            if grad is None:
                grads.append(None)
            elif grad_buffer is None:
                grads.append(torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype)))
            else:
                grad_buffer.addcmul_(grad, factor)
                grads.append(None)
        del ctx.grads  # they are as large as the weights, so free them early
        return None, None, None, *grads
