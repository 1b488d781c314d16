"""Fused bias, dropout, residual sum and LayerNorm. A program processes a few whole rows."""

from typing import Any

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import AddNorm, AddNormBackward
from conmt_kernels.backends.triton.dropout import UNSPECIALIZED_ARGS, apply_dropout
from conmt_kernels.backends.triton.launching import get_partition_range, launch_kernel
from conmt_kernels.backends.triton.rounding import load_float32, round_to_dtype, store_rounded

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def add_norm_kernel(
    update: tl.tensor,
    update_bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual_sum: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    seed: tl.tensor,
    salt: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    index = row[:, None] * hidden_size + column
    in_bounds = (row[:, None] < row_count) & (column < hidden_size)

    values = load_float32(update + index, in_bounds)
    if update_bias is not None:
        values += load_float32(update_bias + column, column < hidden_size)
    values = apply_dropout(values, index, seed, salt, threshold, dropout_scale)
    if residual is not None:
        values += load_float32(residual + index, in_bounds)
    stored = round_to_dtype(values, residual_sum.dtype.element_ty)
    tl.store(residual_sum + index, stored, in_bounds)

    values = stored.to(tl.float32)  # rounded, to match the backward pass
    mean = tl.zeros((BLOCK_ROWS,), tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1) / hidden_size
    centered = tl.where(in_bounds, values - mean[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / hidden_size + eps)
    tl.store(moments + 2 * row, mean, row < row_count)
    tl.store(moments + 2 * row + 1, inverse_std, row < row_count)

    values = centered * inverse_std[:, None] * load_float32(weight + column, column < hidden_size)
    if bias is not None:
        values += load_float32(bias + column, column < hidden_size)
    store_rounded(normed + index, values, in_bounds)


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def add_norm_backward_kernel(
    residual_sum: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    residual_sum_grad: tl.tensor,
    normed_grad: tl.tensor,
    update_grad: tl.tensor,
    residual_grad: tl.tensor,
    partial_sums: tl.tensor,
    seed: tl.tensor,
    salt: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    partition_count: tl.tensor,
    subtract_mean: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    partition = tl.program_id(0)
    begin, end = get_partition_range(partition, row_count, partition_count)
    columns = tl.arange(0, BLOCK_COLUMNS)
    column = columns[None, :]
    weight_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    update_bias_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)

    for start in range(begin, end, BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
        index = row * hidden_size + column
        in_bounds = (row < end) & (column < hidden_size)
        mean = load_float32(moments + 2 * row, row < end)
        inverse_std = load_float32(moments + 2 * row + 1, row < end)
        x_hat = (load_float32(residual_sum + index, in_bounds) - mean) * inverse_std
        grad = load_float32(normed_grad + index, in_bounds)
        weight_grad += grad * x_hat
        bias_grad += grad

        x_hat_grad = grad * load_float32(weight + column, column < hidden_size)
        grad = x_hat_grad - x_hat * (tl.sum(x_hat_grad * x_hat, 1)[:, None] / hidden_size)
        if subtract_mean:
            grad -= tl.sum(x_hat_grad, 1)[:, None] / hidden_size
        grad *= inverse_std
        if residual_sum_grad is not None:
            grad += load_float32(residual_sum_grad + index, in_bounds)
        if residual_grad is not None:
            store_rounded(residual_grad + index, grad, in_bounds)
        grad = apply_dropout(grad, index, seed, salt, threshold, dropout_scale)
        store_rounded(update_grad + index, grad, in_bounds)
        update_bias_grad += grad

    partition_sums = partial_sums + partition * 3 * hidden_size + columns
    tl.store(partition_sums, tl.sum(weight_grad, 0), columns < hidden_size)
    tl.store(partition_sums + hidden_size, tl.sum(bias_grad, 0), columns < hidden_size)
    tl.store(partition_sums + 2 * hidden_size, tl.sum(update_bias_grad, 0), columns < hidden_size)


def _choose_tile(hidden_size: int) -> dict[str, Any]:
    columns = triton.next_power_of_2(hidden_size)
    row_count = max(_TILE_ELEMENTS // columns, 1)
    return {
        "BLOCK_ROWS": row_count,
        "BLOCK_COLUMNS": columns,
        "num_warps": 8 if columns <= 4096 else 16,
    }


def launch(args: AddNorm) -> None:
    tile = _choose_tile(args.hidden_size)
    grid = (triton.cdiv(args.row_count, tile["BLOCK_ROWS"]),)
    launch_kernel(add_norm_kernel, grid, args, **tile)


def launch_backward(args: AddNormBackward) -> None:
    launch_kernel(
        add_norm_backward_kernel, (args.partition_count,), args, **_choose_tile(args.hidden_size)
    )
