"""Reduce partial sums in a fixed order."""

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import AddPartialSums
from conmt_kernels.backends.triton.launching import launch_kernel

_BLOCK_COLUMNS = tl.constexpr(32)
_BLOCK_PARTITIONS = tl.constexpr(128)


@triton.jit
def _reduce_into(
    target: tl.tensor,
    partial_sums: tl.tensor,
    partition_count: tl.tensor,
    stride: tl.tensor,
    hidden_size: tl.tensor,
) -> None:
    columns = tl.program_id(0) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    in_bounds = columns < hidden_size
    total = tl.zeros((_BLOCK_PARTITIONS, _BLOCK_COLUMNS), tl.float32)
    for start in range(0, partition_count, _BLOCK_PARTITIONS):
        partition = start + tl.arange(0, _BLOCK_PARTITIONS)[:, None]
        total += tl.load(
            partial_sums + partition * stride + columns,
            (partition < partition_count) & in_bounds,
            other=0.0,
        )
    tl.store(target + columns, tl.load(target + columns, in_bounds) + tl.sum(total, 0), in_bounds)


@triton.jit(do_not_specialize=["partition_count"])
def add_partial_sums_kernel(
    partial_sums: tl.tensor,
    first_grad: tl.tensor,
    second_grad: tl.tensor,
    third_grad: tl.tensor,
    partition_count: tl.tensor,
    grad_count: tl.tensor,
    hidden_size: tl.tensor,
) -> None:
    stride = grad_count * hidden_size
    # The outer conditions are resolved at compile time.
    if first_grad is not None:  # noqa: SIM102
        if tl.program_id(1) == 0:
            _reduce_into(first_grad, partial_sums, partition_count, stride, hidden_size)
    if second_grad is not None:  # noqa: SIM102
        if tl.program_id(1) == 1:
            _reduce_into(
                second_grad, partial_sums + hidden_size, partition_count, stride, hidden_size
            )
    if third_grad is not None:  # noqa: SIM102
        if tl.program_id(1) == 2:
            _reduce_into(
                third_grad, partial_sums + 2 * hidden_size, partition_count, stride, hidden_size
            )


def launch(args: AddPartialSums) -> None:
    grid = triton.cdiv(args.hidden_size, _BLOCK_COLUMNS.value), args.grad_count
    launch_kernel(add_partial_sums_kernel, grid, args, num_warps=8)
