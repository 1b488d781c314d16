"""Accumulation of parameter gradients in fp32.

A parameter may have an attribute `main_grad`, an fp32 tensor of its shape. The kernels then
accumulate its gradient there, and autograd receives None.
"""

import torch
from torch import Tensor

from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import AddPartialSums


def get_main_grad(param: Tensor | None) -> Tensor | None:
    return getattr(param, "main_grad", None)


class GradAccumulator:
    """Create it in the backward pass, from the same tensor object as the forward pass received."""

    def __init__(self, param: Tensor | None) -> None:
        # The kernels accumulate into `grad_buffer`, which is None if no gradient is needed. The
        # backward pass returns `autograd_grad`.
        self.grad_buffer = get_main_grad(param)
        self.autograd_grad: Tensor | None = None
        if self.grad_buffer is None and param is not None and param.requires_grad:
            self.autograd_grad = param.new_zeros(param.shape, dtype=torch.float32)
            self.grad_buffer = self.autograd_grad


def add_partial_sums(
    backend: Backend, partial_sums: Tensor | None, *accumulators: GradAccumulator
) -> None:
    """Reduce `partial_sums` over its partitions, into up to three `accumulators`."""
    if partial_sums is None:
        return
    partition_count, grad_count, hidden_size = partial_sums.shape
    buffers = (acc.grad_buffer for acc in accumulators)
    first_grad, second_grad, third_grad, *_ = *buffers, None, None
    primitive = AddPartialSums(
        partial_sums=partial_sums,
        first_grad=first_grad,
        second_grad=second_grad,
        third_grad=third_grad,
        partition_count=partition_count,
        grad_count=grad_count,
        hidden_size=hidden_size,
    )
    backend.launch(primitive, partial_sums.device)
