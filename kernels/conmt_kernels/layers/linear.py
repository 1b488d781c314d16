"""Linear layers and the feed-forward block, whose matmuls accumulate directly into fp32 gradients.

A backend with a native `Matmul` fuses the ReLU and the bias gradient into it. The others combine
torch's matmul with their `Activation` kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import Activation, DropoutMask
from conmt_kernels.backends.reference.layers import apply_dropout
from conmt_kernels.gradients import GradAccumulator, add_partial_sums
from conmt_kernels.layers.activation import launch_activation, launch_activation_backward
from conmt_kernels.layers.checks import make_aligned
from conmt_kernels.layers.dropout_masks import draw_dropout_mask
from conmt_kernels.matmul import matmul, native_matmul


def _select_linear_backend(x: Tensor, weight: Tensor) -> Backend | None:
    backend = backends.get_default_backend(x)
    if backend is not None and backend.has_native_matmul(x):
        return backend
    return backends.select_backend(Activation, x, weight.shape[0])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Return x @ weight.T + bias, for x [row_count, in_features].

    `out_dtype` may be fp32 for a result that would overflow fp16. `bias` must then be None.
    """
    if out_dtype is not None and bias is not None:
        raise ValueError(f"bias must be None when out_dtype ({out_dtype}) is given")
    backend = _select_linear_backend(x, weight)
    if backend is None:
        return _compute_reference_linear(x, weight, bias, out_dtype)
    if torch.is_grad_enabled():
        return _Linear.apply(backend, out_dtype, x, weight, bias)
    return _compute_linear(backend, x, weight, bias, out_dtype)


def feed_forward(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    *,
    dropout: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return dropout(relu(x @ up.T + up_bias)) @ down.T. `add_norm` adds the output bias."""
    mask = draw_dropout_mask(dropout, x.device)
    backend = _select_linear_backend(x, up)
    if backend is None:
        intermediate = apply_dropout(functional.linear(x, up, up_bias).relu_(), mask)
        return _compute_reference_linear(intermediate, down, None, out_dtype)
    if torch.is_grad_enabled():
        return _FeedForward.apply(backend, mask, out_dtype, x, up, up_bias, down)
    return _compute_linear(
        backend, _compute_linear_relu(backend, x, up, up_bias, mask), down, None, out_dtype
    )


def _compute_reference_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    if out_dtype is None:
        return functional.linear(x, weight, bias)
    return functional.linear(x.to(out_dtype), weight.to(out_dtype))


def _compute_linear(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    out = None if out_dtype is None else x.new_empty(len(x), len(weight), dtype=out_dtype)
    return matmul(backend, x, weight.T, out=out, bias=bias)


def _compute_linear_relu(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, mask: DropoutMask
) -> Tensor:
    if backend.has_native_matmul(x):
        return native_matmul(backend, x, weight.T, bias=bias, relu=True, dropout=mask)
    if bias is not None and mask.threshold == 0:
        return torch._addmm_activation(bias, x, weight.T)  # cuBLAS applies the ReLU
    intermediate = matmul(backend, x, weight.T, bias=bias)
    return launch_activation(backend, intermediate, "relu", mask, out=intermediate)


def _add_parameter_gradients(
    backend: Backend,
    out_grad: Tensor,
    x: Tensor,
    weight_acc: GradAccumulator,
    bias_acc: GradAccumulator | None,
) -> None:
    weight_grad = weight_acc.grad_buffer
    bias_grad = None if bias_acc is None else bias_acc.grad_buffer
    if bias_acc is not None and bias_grad is not None and not backend.has_native_matmul(x):
        partial_sums = launch_activation_backward(
            backend, make_aligned(out_grad), needs_bias_grad=True
        )
        add_partial_sums(backend, partial_sums, bias_acc)
        bias_grad = None
    if weight_grad is not None:
        matmul(backend, out_grad.T, x, out=weight_grad, accumulate=True, bias_grad=bias_grad)
    elif bias_grad is not None:
        bias_grad += out_grad.sum(0, dtype=torch.float32)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        out_dtype: torch.dtype | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.backend = backend
        ctx.params = weight, bias
        ctx.save_for_backward(x, weight)
        return _compute_linear(backend, x, weight, bias, out_dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_acc, bias_acc = map(GradAccumulator, ctx.params)
        out_grad = out_grad.to(x.dtype)
        _add_parameter_gradients(ctx.backend, out_grad, x, weight_acc, bias_acc)
        x_grad = matmul(ctx.backend, out_grad, weight)
        return None, None, x_grad, weight_acc.autograd_grad, bias_acc.autograd_grad


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        mask: DropoutMask,
        out_dtype: torch.dtype | None,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
    ) -> Tensor:
        intermediate = _compute_linear_relu(backend, x, up, up_bias, mask)
        ctx.backend = backend
        ctx.mask = mask
        ctx.params = up, up_bias, down
        ctx.save_for_backward(x, intermediate, up, down)
        return _compute_linear(backend, intermediate, down, None, out_dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, intermediate, up, down = ctx.saved_tensors
        backend = ctx.backend
        up_acc, up_bias_acc, down_acc = map(GradAccumulator, ctx.params)
        out_grad = out_grad.to(x.dtype)
        _add_parameter_gradients(backend, out_grad, intermediate, down_acc, None)
        if backend.has_native_matmul(x):
            intermediate_grad = native_matmul(
                backend, out_grad, down, gate=intermediate, dropout=ctx.mask
            )
            _add_parameter_gradients(backend, intermediate_grad, x, up_acc, up_bias_acc)
        else:
            intermediate_grad = matmul(backend, out_grad, down)
            partial_sums = launch_activation_backward(
                backend,
                intermediate_grad,
                needs_bias_grad=up_bias_acc.grad_buffer is not None,
                activation_type="relu",
                mask=ctx.mask,
                inputs=intermediate,  # where kept by dropout, it has the ReLU input's sign
                input_grad=intermediate_grad,
            )
            add_partial_sums(backend, partial_sums, up_bias_acc)
            _add_parameter_gradients(backend, intermediate_grad, x, up_acc, None)
        x_grad = matmul(backend, intermediate_grad, up)
        parameter_grads = (acc.autograd_grad for acc in (up_acc, up_bias_acc, down_acc))
        return None, None, None, x_grad, *parameter_grads
