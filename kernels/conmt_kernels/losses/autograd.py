"""Autograd of the fused losses.

Where it saves work, the forward pass precomputes the gradients for grad_output = 1. The backward
pass rescales them, or runs the kernel's second pass, or, for a second derivative, differentiates
the reference implementation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.losses import compiled, fused
from conmt_kernels.losses.call import NO_GRADS, LossCall, LossOptions, Operands
from conmt_kernels.losses.reference import compute_reference_loss
from conmt_kernels.memory import allocate_tensor
from conmt_kernels.storage import are_kernel_compatible


def _select_implementation() -> Any:
    """Use the custom ops only when compiling: their dispatch costs as much as a small call."""
    return compiled if torch.compiler.is_compiling() else fused


def _should_precompute_grads(call: LossCall) -> bool:
    options = call.options
    if options.reduction == "none":
        return False
    if call.is_linear:
        return True
    # Logit gradients must be rounded only once, so precomputed ones are usable only if grad_output
    # is 1. With fp16 it is the loss scale.
    return (
        not torch.compiler.is_compiling()
        and options.dtype != torch.float16
        and backends.BACKENDS[options.backend].is_host_memory
    )


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: LossOptions, needs_grad: Operands, *tensors: Any) -> Tensor:
        call = LossCall.from_tensors(tensors, options)
        precompute = _should_precompute_grads(call)
        result = _select_implementation().forward(call, needs_grad if precompute else NO_GRADS)
        ctx.options = options
        ctx.needs_grad = needs_grad
        ctx.precomputed_grads = tuple(result.grads) if precompute else None
        ctx.save_for_backward(result.softmax_stats, result.divisor, result.factor, *tensors)
        return result.loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        softmax_stats, divisor, factor, *tensors = ctx.saved_tensors
        call = LossCall.from_tensors(tensors, ctx.options)
        if torch.is_grad_enabled() or not are_kernel_compatible([grad_output]):
            grads = _compute_reference_grads(call, ctx.needs_grad, grad_output)
        else:
            grads = _pop_precomputed_grads(ctx, call, grad_output, factor)
            if grads is None:
                grads = _select_implementation().backward(
                    call, ctx.needs_grad, grad_output, softmax_stats, divisor
                )
        return None, None, *grads, None, None, None, None


def _pop_precomputed_grads(
    ctx: Any, call: LossCall, grad_output: Tensor, factor: Tensor | None
) -> Any:
    grads = ctx.precomputed_grads
    if grads is None:
        return None
    if torch.compiler.is_compiling():
        grad_output = grad_output if factor is None else grad_output * factor
        return [None if grad is None else grad * grad_output for grad in grads]
    ctx.precomputed_grads = None  # the caller owns them; a second backward pass recomputes them
    if backends.BACKENDS[call.options.backend].is_host_memory and grad_output.item() == 1:
        return fused.scale_grads_(grads, factor)
    if not call.is_linear:
        return None
    return fused.scale_grads_(grads, grad_output if factor is None else grad_output * factor)


def _create_views(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.view_as(tensor) for tensor in tensors)


def _compute_reference_grads(call: LossCall, needs_grad: Operands, grad_output: Tensor) -> Any:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad_output.device.type, enabled=False):
        # New views separate the gradients of operands that alias or depend on each other.
        call = LossCall.from_tensors(_create_views(call.get_tensors()), call.options)
        loss = compute_reference_loss(call)
    inputs = [
        operand
        for operand, is_needed in zip(call.get_operands(), needs_grad, strict=True)
        if is_needed
    ]
    grads = iter(
        torch.autograd.grad(loss, inputs, grad_output, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if is_needed else None for is_needed in needs_grad]


def _copy_inference_tensors(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Autograd cannot save a tensor of `torch.inference_mode`, since it has no version counter."""
    return [
        allocate_tensor(tensor, *tensor.shape).copy_(tensor)
        if tensor is not None and tensor.is_inference()
        else tensor
        for tensor in tensors
    ]


def compute_differentiable_loss(call: LossCall) -> Tensor:
    if call.options.backend == backends.REFERENCE:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            call = LossCall.from_tensors(_copy_inference_tensors(call.get_tensors()), call.options)
        return compute_reference_loss(call)
    needs_grad = call.get_needs_grad()
    if not any(needs_grad):
        return _select_implementation().forward(call, NO_GRADS).loss
    # Dynamo rejects one tensor as two inputs.
    prepare = _create_views if torch.compiler.is_compiling() else _copy_inference_tensors
    return _FusedLoss.apply(call.options, needs_grad, *prepare(call.get_tensors()))
