"""The embedding lookup and its gradient."""

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import Embedding, EmbeddingBackward
from conmt_kernels.backends.triton.launching import launch_kernel
from conmt_kernels.backends.triton.rounding import load_float32, store_rounded

_BLOCK_ROWS = tl.constexpr(8)
_BLOCK_COLUMNS = tl.constexpr(256)


# `debug` keeps the device assertion.
@triton.jit(debug=True, do_not_specialize=["row_count"])
def embedding_kernel(
    table: tl.tensor,
    ids: tl.tensor,
    position_table: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)[None, :]
    in_bounds = (row < row_count) & (column < hidden_size)
    token = tl.load(ids + row, row < row_count, other=-1).to(tl.int64)
    tl.device_assert(token < vocab_size, "a token is outside the vocabulary")
    is_valid = in_bounds & (token >= 0) & (token < vocab_size)
    values = load_float32(table + token * hidden_size + column, is_valid) * scale
    if positions is not None:
        position = tl.load(positions + row, row < row_count, other=0).to(tl.int64)
        values += load_float32(position_table + position * hidden_size + column, in_bounds)
    store_rounded(out + row * hidden_size + column, values, in_bounds)


@triton.jit(do_not_specialize=["row_count"])
def embedding_backward_kernel(
    out_grad: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    table_grad: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    scale: tl.tensor,
) -> None:
    """The program at an id's first index in `sorted_ids` accumulates all rows of that id."""
    start = tl.program_id(0)
    token = tl.load(sorted_ids + start)
    previous_token = tl.load(sorted_ids + start - 1, start > 0, other=-1)
    if (token >= 0) & (token != previous_token):
        columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
        sums = tl.zeros((_BLOCK_ROWS, _BLOCK_COLUMNS), tl.float32)
        while tl.load(sorted_ids + start, start < row_count, other=-1) == token:
            index = start + tl.arange(0, _BLOCK_ROWS)[:, None]
            is_same_token = tl.load(sorted_ids + index, index < row_count, other=-1) == token
            row = tl.load(order + index, index < row_count, other=0)
            sums += load_float32(
                out_grad + row * hidden_size + columns[None, :],
                is_same_token & (columns < hidden_size),
            )
            start += _BLOCK_ROWS
        target = table_grad + token.to(tl.int64) * hidden_size + columns
        total = tl.load(target, columns < hidden_size) + tl.sum(sums, 0) * scale
        tl.store(target, total, columns < hidden_size)


def launch(args: Embedding) -> None:
    grid = (
        triton.cdiv(args.row_count, _BLOCK_ROWS.value),
        triton.cdiv(args.hidden_size, _BLOCK_COLUMNS.value),
    )
    launch_kernel(embedding_kernel, grid, args, sanitize_overflow=False)


def launch_backward(args: EmbeddingBackward) -> None:
    grid = args.row_count, triton.cdiv(args.hidden_size, _BLOCK_COLUMNS.value)
    launch_kernel(embedding_backward_kernel, grid, args, num_warps=1)
