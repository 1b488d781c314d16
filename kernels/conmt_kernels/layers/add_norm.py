"""A sublayer's fused epilogue: bias, dropout, residual sum and LayerNorm."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import AddNorm, AddNormBackward, DropoutMask
from conmt_kernels.backends.reference import layers as reference
from conmt_kernels.gradients import GradAccumulator, add_partial_sums
from conmt_kernels.layers.checks import make_aligned, validate_and_align
from conmt_kernels.layers.dropout_masks import draw_dropout_mask


def add_norm(
    update: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *,
    update_bias: Tensor | None = None,
    dropout: float = 0.0,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Return `residual + dropout(update + update_bias)` and its LayerNorm.

    Both are [row_count, hidden_size]. `bias=None` selects RMSNorm, which does not subtract the
    mean. `update_bias` is the preceding linear layer's bias; fused here, its gradient needs no
    extra pass.
    """
    mask = draw_dropout_mask(dropout, update.device)
    backend = backends.select_backend(AddNorm, update, update.shape[1])
    if backend is None:
        return reference.add_norm(update, update_bias, residual, weight, bias, mask, eps)
    if torch.is_grad_enabled():
        return _AddNorm.apply(backend, mask, eps, update, update_bias, residual, weight, bias)
    result = _launch_forward(backend, mask, eps, update, update_bias, residual, weight, bias)
    return result.residual_sum, result.normed


def _launch_forward(
    backend: Backend,
    mask: DropoutMask,
    eps: float,
    update: Tensor,
    update_bias: Tensor | None,
    residual: Tensor | None,
    weight: Any,
    bias: Tensor | None,
) -> AddNorm:
    row_count, hidden_size = update.shape
    update = make_aligned(update)
    weight = validate_and_align("weight", weight, (hidden_size,), update)
    primitive = AddNorm(
        update=update,
        update_bias=validate_and_align("update_bias", update_bias, (hidden_size,), update),
        residual=validate_and_align("residual", residual, (row_count, hidden_size), update),
        weight=weight,
        bias=validate_and_align("bias", bias, (hidden_size,), update),
        residual_sum=torch.empty_like(update),
        normed=torch.empty_like(update),
        moments=update.new_empty(row_count, 2, dtype=torch.float32),
        dropout=mask,
        row_count=row_count,
        hidden_size=hidden_size,
        partition_count=backend.get_partition_count(row_count, hidden_size),
        eps=eps,
        dtype=update.dtype,
    )
    backend.launch(primitive, update.device)
    return primitive


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        mask: DropoutMask,
        eps: float,
        update: Tensor,
        update_bias: Tensor | None,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        result = _launch_forward(backend, mask, eps, update, update_bias, residual, weight, bias)
        ctx.backend = backend
        ctx.mask = mask
        ctx.params = weight, bias, update_bias
        ctx.has_residual = residual is not None
        ctx.subtract_mean = bias is not None
        ctx.save_for_backward(result.residual_sum, result.weight, result.moments)
        ctx.set_materialize_grads(False)
        return result.residual_sum, result.normed

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, residual_sum_grad: Tensor | None, normed_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        residual_sum, weight, moments = ctx.saved_tensors
        row_count, hidden_size = residual_sum.shape
        partition_count = ctx.backend.get_partition_count(row_count, hidden_size)
        if residual_sum_grad is not None:
            residual_sum_grad = make_aligned(residual_sum_grad)
        if normed_grad is None:
            normed_grad = torch.zeros_like(residual_sum)
        primitive = AddNormBackward(
            residual_sum=residual_sum,
            weight=weight,
            moments=moments,
            residual_sum_grad=residual_sum_grad,
            normed_grad=make_aligned(normed_grad),
            update_grad=torch.empty_like(residual_sum),
            residual_grad=torch.empty_like(residual_sum) if ctx.has_residual else None,
            partial_sums=moments.new_empty(partition_count, 3, hidden_size),
            dropout=ctx.mask,
            row_count=row_count,
            hidden_size=hidden_size,
            partition_count=partition_count,
            subtract_mean=ctx.subtract_mean,
            dtype=residual_sum.dtype,
        )
        ctx.backend.launch(primitive, residual_sum.device)
        weight_acc, bias_acc, update_bias_acc = map(GradAccumulator, ctx.params)
        add_partial_sums(ctx.backend, primitive.partial_sums, weight_acc, bias_acc, update_bias_acc)
        return (
            *(None, None, None),
            primitive.update_grad,
            update_bias_acc.autograd_grad,
            primitive.residual_grad,
            weight_acc.autograd_grad,
            bias_acc.autograd_grad,
        )
