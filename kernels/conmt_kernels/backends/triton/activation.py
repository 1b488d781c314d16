"""Fused bias, activation, gate and dropout, over column tiles."""

from typing import Any

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import ACTIVATIONS, Activation, ActivationBackward
from conmt_kernels.backends.triton.dropout import UNSPECIALIZED_ARGS, apply_dropout
from conmt_kernels.backends.triton.launching import get_partition_range, launch_kernel
from conmt_kernels.backends.triton.rounding import load_float32, store_rounded

_BLOCK_ROWS = tl.constexpr(16)
_BLOCK_COLUMNS = tl.constexpr(128)
_RELU = tl.constexpr(ACTIVATIONS["relu"])
_GELU = tl.constexpr(ACTIVATIONS["gelu"])
_TANH_GELU = tl.constexpr(ACTIVATIONS["tanh_gelu"])
_SILU = tl.constexpr(ACTIVATIONS["silu"])


@triton.jit
def _apply_activation(x: tl.tensor, activation_type: tl.constexpr) -> Any:
    """Return the activation of `x` and its derivative."""
    values = x
    derivatives = tl.full(x.shape, 1.0, tl.float32)
    if activation_type == _RELU:
        values = tl.where(x <= 0, 0.0, x)
        derivatives = tl.where(x <= 0, 0.0, 1.0)
    if activation_type == _GELU:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.70710678)
        values = x * cdf
        derivatives = cdf + x * 0.39894228 * tl.exp(-0.5 * x * x)
    if activation_type == _TANH_GELU:
        cdf = tl.sigmoid(x * (1.59576912 + 0.07135482 * x * x))
        values = x * cdf
        derivatives = cdf + values * (1 - cdf) * (1.59576912 + 3 * 0.07135482 * x * x)
    if activation_type == _SILU:
        cdf = tl.sigmoid(x)
        values = x * cdf
        derivatives = cdf + values * (1 - cdf)
    return values, derivatives


@triton.jit
def _load_inputs(
    inputs: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    in_bounds: tl.tensor,
    column: tl.tensor,
    hidden_size: tl.tensor,
) -> tl.tensor:
    x = tl.zeros(index.shape, tl.float32)
    if inputs is not None:
        x = load_float32(inputs + index, in_bounds)
    if bias is not None:
        x += load_float32(bias + column, column < hidden_size)
    return x


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def activation_kernel(
    inputs: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    salt: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    activation_type: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)[None, :]
    index = row * hidden_size + column
    in_bounds = (row < row_count) & (column < hidden_size)
    values, _ = _apply_activation(
        _load_inputs(inputs, bias, index, in_bounds, column, hidden_size), activation_type
    )
    if gate is not None:
        values *= load_float32(gate + index, in_bounds)
    store_rounded(
        out + index, apply_dropout(values, index, seed, salt, threshold, dropout_scale), in_bounds
    )


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGS)
def activation_backward_kernel(
    inputs: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    out_grad: tl.tensor,
    input_grad: tl.tensor,
    gate_grad: tl.tensor,
    partial_sums: tl.tensor,
    seed: tl.tensor,
    salt: tl.tensor,
    threshold: tl.tensor,
    dropout_scale: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    partition_count: tl.tensor,
    activation_type: tl.constexpr,
) -> None:
    partition = tl.program_id(0)
    begin, end = get_partition_range(partition, row_count, partition_count)
    columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    column = columns[None, :]
    bias_grad = tl.zeros((_BLOCK_ROWS, _BLOCK_COLUMNS), tl.float32)
    for start in range(begin, end, _BLOCK_ROWS):
        row = start + tl.arange(0, _BLOCK_ROWS).to(tl.int64)[:, None]
        index = row * hidden_size + column
        in_bounds = (row < end) & (column < hidden_size)
        values, derivatives = _apply_activation(
            _load_inputs(inputs, bias, index, in_bounds, column, hidden_size), activation_type
        )
        grad = apply_dropout(
            load_float32(out_grad + index, in_bounds), index, seed, salt, threshold, dropout_scale
        )
        if gate is not None:
            store_rounded(gate_grad + index, grad * values, in_bounds)
            grad *= load_float32(gate + index, in_bounds)
        grad *= derivatives
        if input_grad is not None:
            store_rounded(input_grad + index, grad, in_bounds)
        bias_grad += grad
    if partial_sums is not None:
        tl.store(
            partial_sums + partition * hidden_size + columns,
            tl.sum(bias_grad, 0),
            columns < hidden_size,
        )


def launch(args: Activation) -> None:
    grid = (
        triton.cdiv(args.row_count, _BLOCK_ROWS.value),
        triton.cdiv(args.hidden_size, _BLOCK_COLUMNS.value),
    )
    launch_kernel(activation_kernel, grid, args, num_warps=8)


def launch_backward(args: ActivationBackward) -> None:
    grid = args.partition_count, triton.cdiv(args.hidden_size, _BLOCK_COLUMNS.value)
    launch_kernel(activation_backward_kernel, grid, args, num_warps=8)
