"""Fused bias, activation, gate and dropout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import (
    ACTIVATIONS,
    NO_DROPOUT,
    Activation,
    ActivationBackward,
    DropoutMask,
)
from conmt_kernels.backends.reference import layers as reference
from conmt_kernels.gradients import GradAccumulator, add_partial_sums
from conmt_kernels.layers.checks import make_aligned, validate_and_align
from conmt_kernels.layers.dropout_masks import draw_dropout_mask


def activation(
    inputs: Tensor,
    activation_type: str,
    *,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Return dropout(activation(inputs + bias) * gate), for inputs [row_count, hidden_size].

    `activation_type` is a key of ACTIVATIONS.
    """
    mask = draw_dropout_mask(dropout, inputs.device)
    backend = backends.select_backend(Activation, inputs, inputs.shape[1])
    if backend is None:
        return reference.activation(inputs, activation_type, bias, gate, mask)
    inputs = make_aligned(inputs)
    bias = validate_and_align("bias", bias, inputs.shape[1:], inputs)
    gate = validate_and_align("gate", gate, inputs.shape, inputs)
    return _Activation.apply(backend, activation_type, mask, inputs, bias, gate)


def dropout(inputs: Tensor, rate: float) -> Tensor:
    return activation(inputs, "identity", dropout=rate) if rate else inputs


def launch_activation(
    backend: Backend,
    inputs: Tensor,
    activation_type: str,
    mask: DropoutMask,
    *,
    out: Tensor,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    row_count, hidden_size = inputs.shape
    primitive = Activation(
        inputs=inputs,
        bias=bias,
        gate=gate,
        out=out,
        dropout=mask,
        row_count=row_count,
        hidden_size=hidden_size,
        partition_count=backend.get_partition_count(row_count, hidden_size),
        activation_type=ACTIVATIONS[activation_type],
        dtype=inputs.dtype,
    )
    backend.launch(primitive, inputs.device)
    return out


def launch_activation_backward(
    backend: Backend,
    out_grad: Tensor,
    *,
    needs_bias_grad: bool,
    activation_type: str = "identity",
    mask: DropoutMask = NO_DROPOUT,
    inputs: Tensor | None = None,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    input_grad: Tensor | None = None,
    gate_grad: Tensor | None = None,
) -> Tensor | None:
    """Write the gradients that are not None, and return the bias gradient's partial sums."""
    row_count, hidden_size = out_grad.shape
    partition_count = backend.get_partition_count(row_count, hidden_size)
    partial_sums = None
    if needs_bias_grad:
        partial_sums = out_grad.new_empty(partition_count, 1, hidden_size, dtype=torch.float32)
    primitive = ActivationBackward(
        inputs=inputs,
        bias=bias,
        gate=gate,
        out_grad=out_grad,
        input_grad=input_grad,
        gate_grad=gate_grad,
        partial_sums=partial_sums,
        dropout=mask,
        row_count=row_count,
        hidden_size=hidden_size,
        partition_count=partition_count,
        activation_type=ACTIVATIONS[activation_type],
        dtype=out_grad.dtype,
    )
    backend.launch(primitive, out_grad.device)
    return partial_sums


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        activation_type: str,
        mask: DropoutMask,
        inputs: Tensor,
        bias: Tensor | None,
        gate: Tensor | None,
    ) -> Tensor:
        ctx.backend = backend
        ctx.activation_type = activation_type
        ctx.mask = mask
        ctx.bias = bias
        is_dropout_only = activation_type == "identity" and gate is None
        ctx.save_for_backward(None if is_dropout_only else inputs, gate)
        out = torch.empty_like(inputs)
        return launch_activation(
            backend, inputs, activation_type, mask, out=out, bias=bias, gate=gate
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate = ctx.saved_tensors
        out_grad = make_aligned(out_grad)
        input_grad = torch.empty_like(out_grad)
        gate_grad = None if gate is None else torch.empty_like(out_grad)
        bias_acc = GradAccumulator(ctx.bias)
        partial_sums = launch_activation_backward(
            ctx.backend,
            out_grad,
            needs_bias_grad=bias_acc.grad_buffer is not None,
            activation_type=ctx.activation_type,
            mask=ctx.mask,
            inputs=inputs,
            bias=ctx.bias,
            gate=gate,
            input_grad=input_grad,
            gate_grad=gate_grad,
        )
        add_partial_sums(ctx.backend, partial_sums, bias_acc)
        return None, None, None, input_grad, bias_acc.autograd_grad, gate_grad
