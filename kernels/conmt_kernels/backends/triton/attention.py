"""Attention over tiles of packed rows, with the algorithm of csrc/cuda/attention.cuh.

A program computes CHUNK_DIM columns of one head for one tile. A larger head is split into
CHUNK_COUNT chunks, whose programs each compute the full scores.
"""

from typing import Any

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import Attention, AttentionBackward
from conmt_kernels.backends.triton.launching import launch_kernel
from conmt_kernels.backends.triton.rounding import compute_matmul, round_to_dtype, store_rounded
from conmt_kernels.extension import native

_TILE = tl.constexpr(native.ATTENTION_TILE)
_MASKED_SCORE = tl.constexpr(-1e30)  # finite, so that a fully masked row yields no NaN
_LOG2E = tl.constexpr(1.4426950408889634)
_UNSPECIALIZED_ARGS = ["query_count", "key_count"]


@triton.jit
def _load_sequence_ranges(
    sequence_ids: tl.tensor, paired_cu_seqlens: tl.tensor, row: tl.tensor, row_count: tl.tensor
) -> Any:
    """Return, for each row, the begin and end row of its sequence in `paired_cu_seqlens`."""
    sentence = tl.load(sequence_ids + row, row < row_count, other=0)
    begin = tl.load(paired_cu_seqlens + sentence, row < row_count, other=0)
    end = tl.load(paired_cu_seqlens + sentence + 1, row < row_count, other=0)
    return begin, end


@triton.jit
def _merge_ranges(begin: tl.tensor, end: tl.tensor, row_count: tl.tensor) -> Any:
    """Return the smallest range that contains all nonempty ranges."""
    return tl.min(tl.where(begin < end, begin, row_count)), tl.max(tl.where(begin < end, end, 0))


@triton.jit
def _is_in_range(row: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (row[None, :] >= begin[:, None]) & (row[None, :] < end[:, None])


@triton.jit
def _get_chunk_columns(
    chunk_offset: tl.constexpr, CHUNK_DIM: tl.constexpr, CHUNK_COUNT: tl.constexpr
) -> tl.tensor:
    """Return the columns of a chunk of the head. `chunk_offset` 0 is this program's chunk."""
    return (tl.program_id(2) + chunk_offset) % CHUNK_COUNT * CHUNK_DIM + tl.arange(0, CHUNK_DIM)


@triton.jit
def _get_pointers(
    view: tl.tuple, row: tl.tensor, columns: tl.tensor, head_dim: tl.constexpr
) -> Any:
    """`view` is a pointer to the head's first column, a row stride and a row count."""
    matrix, stride, row_count = view
    in_bounds = (row[:, None] < row_count) & (columns[None, :] < head_dim)
    return matrix + row[:, None].to(tl.int64) * stride + columns[None, :], in_bounds


@triton.jit
def _load_tile(
    view: tl.tuple, row: tl.tensor, columns: tl.tensor, head_dim: tl.constexpr
) -> tl.tensor:
    pointers, in_bounds = _get_pointers(view, row, columns, head_dim)
    return tl.load(pointers, in_bounds, other=0.0)


@triton.jit
def _store_tile(
    view: tl.tuple, row: tl.tensor, columns: tl.tensor, head_dim: tl.constexpr, values: tl.tensor
) -> None:
    pointers, in_bounds = _get_pointers(view, row, columns, head_dim)
    store_rounded(pointers, values, in_bounds)


@triton.jit
def _compute_dots(
    left_tile: tl.tensor,
    right_tile: tl.tensor,
    left: tl.tuple,
    left_row: tl.tensor,
    right: tl.tuple,
    right_row: tl.tensor,
    head_dim: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return left @ right.T over the whole head. The tiles are this program's chunk."""
    dots = compute_matmul(left_tile, tl.trans(right_tile))
    if CHUNK_COUNT > 1:
        for chunk_offset in range(1, CHUNK_COUNT):
            columns = _get_chunk_columns(chunk_offset, left_tile.shape[1], CHUNK_COUNT)
            right_chunk = _load_tile(right, right_row, columns, head_dim)
            dots += compute_matmul(
                _load_tile(left, left_row, columns, head_dim), tl.trans(right_chunk)
            )
    return dots


@triton.jit
def _compute_scores(
    dots: tl.tensor,
    mask: tl.tensor,
    distance: tl.tensor,
    relative_position_bias: tl.tensor,
    max_distance: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """Return the scores multiplied by log2(e), for exp2."""
    if relative_position_bias is not None:
        index = max_distance + tl.minimum(tl.maximum(distance, -max_distance), max_distance)
        dots += tl.load(relative_position_bias + tl.program_id(1) * (2 * max_distance + 1) + index)
    return tl.where(mask, dots * (scale * _LOG2E), _MASKED_SCORE)


@triton.jit(do_not_specialize=_UNSPECIALIZED_ARGS)
def attention_kernel(
    queries: tl.tensor,
    key_value: tl.tensor,
    query_sequence_ids: tl.tensor,
    key_cu_seqlens: tl.tensor,
    relative_position_bias: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    query_stride: tl.tensor,
    key_value_stride: tl.tensor,
    max_distance: tl.tensor,
    scale: tl.tensor,
    head_count: tl.constexpr,
    head_dim: tl.constexpr,
    causal: tl.constexpr,
    CHUNK_DIM: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    hidden_size: tl.constexpr = head_count * head_dim
    key_column = key_value_stride - 2 * hidden_size + head * head_dim
    query_view = queries + head * head_dim, query_stride, query_count
    key_view = key_value + key_column, key_value_stride, key_count
    value_view = key_value + key_column + hidden_size, key_value_stride, key_count

    row = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    columns = _get_chunk_columns(0, CHUNK_DIM, CHUNK_COUNT)
    begin, end = _load_sequence_ranges(query_sequence_ids, key_cu_seqlens, row, query_count)
    if causal:
        end = tl.minimum(end, row + 1)
    query = _load_tile(query_view, row, columns, head_dim)

    # Online softmax: the sums are rescaled whenever `running_max` increases.
    running_max = tl.full((_TILE,), _MASKED_SCORE, tl.float32)
    exp_sum = tl.zeros((_TILE,), tl.float32)
    acc = tl.zeros((_TILE, CHUNK_DIM), tl.float32)
    start, stop = _merge_ranges(begin, end, key_count)
    while start < stop:
        other = start + tl.arange(0, _TILE)
        key = _load_tile(key_view, other, columns, head_dim)
        value = _load_tile(value_view, other, columns, head_dim)
        mask = _is_in_range(other, begin, end)
        dots = _compute_dots(query, key, query_view, row, key_view, other, head_dim, CHUNK_COUNT)
        scores = _compute_scores(
            dots, mask, other[None, :] - row[:, None], relative_position_bias, max_distance, scale
        )
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        terms = tl.where(mask, tl.exp2(scores - new_max[:, None]), 0.0)
        rescale = tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(terms, 1)
        acc = acc * rescale[:, None] + compute_matmul(round_to_dtype(terms, value.dtype), value)
        running_max = new_max
        start += _TILE

    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)  # a padding row
    out_view = out + head * head_dim, hidden_size, query_count
    _store_tile(out_view, row, columns, head_dim, acc / exp_sum[:, None])
    if tl.program_id(2) == 0:
        tl.store(
            logsumexp + row * head_count + head, running_max + tl.log2(exp_sum), row < query_count
        )


@triton.jit
def _compute_mean_weight_grads(
    out_view: tl.tuple,
    out_grad_view: tl.tuple,
    row: tl.tensor,
    head_dim: tl.constexpr,
    CHUNK_DIM: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return each row's attention-weighted mean of the weight gradients: out_grad · out."""
    total = tl.zeros((_TILE,), tl.float32)
    for chunk_offset in range(CHUNK_COUNT):
        columns = _get_chunk_columns(chunk_offset, CHUNK_DIM, CHUNK_COUNT)
        out = _load_tile(out_view, row, columns, head_dim).to(tl.float32)
        total += tl.sum(out * _load_tile(out_grad_view, row, columns, head_dim).to(tl.float32), 1)
    return total


@triton.jit
def _accumulate_bias_grad(
    bias_grad: tl.tensor, grads: tl.tensor, corner_distance: tl.tensor, max_distance: tl.tensor
) -> None:
    """Add each diagonal of the score gradients to the bias gradient of its distance."""
    offset = tl.arange(0, 2 * _TILE) - _TILE
    column = tl.arange(0, _TILE)[:, None] + offset[None, :]
    in_bounds = (column >= 0) & (column < _TILE)
    skewed = tl.gather(grads, tl.where(in_bounds, column, 0), 1)
    diagonals = tl.sum(tl.where(in_bounds, skewed, 0.0), 0)

    # The first and last entries accumulate all distances beyond max_distance.
    distance = corner_distance + offset
    is_unclamped = (distance > -max_distance) & (distance < max_distance)
    pointers = bias_grad + max_distance + distance
    tl.store(pointers, tl.load(pointers, is_unclamped) + diagonals, is_unclamped)
    tl.store(
        bias_grad, tl.load(bias_grad) + tl.sum(tl.where(distance <= -max_distance, diagonals, 0.0))
    )
    last = bias_grad + 2 * max_distance
    tl.store(last, tl.load(last) + tl.sum(tl.where(distance >= max_distance, diagonals, 0.0)))
    tl.debug_barrier()  # other threads update these entries for the next tile


@triton.jit(do_not_specialize=_UNSPECIALIZED_ARGS)
def attention_backward_kernel(
    queries: tl.tensor,
    key_value: tl.tensor,
    query_sequence_ids: tl.tensor,
    query_cu_seqlens: tl.tensor,
    key_sequence_ids: tl.tensor,
    key_cu_seqlens: tl.tensor,
    relative_position_bias: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    out_grad: tl.tensor,
    query_grad: tl.tensor,
    key_value_grad: tl.tensor,
    position_bias_grads: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    query_stride: tl.tensor,
    key_value_stride: tl.tensor,
    max_distance: tl.tensor,
    scale: tl.tensor,
    head_count: tl.constexpr,
    head_dim: tl.constexpr,
    causal: tl.constexpr,
    CHUNK_DIM: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
) -> None:
    """The first programs each process a query tile and the others a key tile, without atomics."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    hidden_size: tl.constexpr = head_count * head_dim
    key_column = key_value_stride - 2 * hidden_size + head * head_dim
    query_view = queries + head * head_dim, query_stride, query_count
    key_view = key_value + key_column, key_value_stride, key_count
    value_view = key_value + key_column + hidden_size, key_value_stride, key_count
    out_view = out + head * head_dim, hidden_size, query_count
    grad_view = out_grad + head * head_dim, hidden_size, query_count
    columns = _get_chunk_columns(0, CHUNK_DIM, CHUNK_COUNT)
    query_tile_count = tl.cdiv(query_count, _TILE)

    if tile < query_tile_count:
        row = tile * _TILE + tl.arange(0, _TILE)
        begin, end = _load_sequence_ranges(query_sequence_ids, key_cu_seqlens, row, query_count)
        if causal:
            end = tl.minimum(end, row + 1)
        query = _load_tile(query_view, row, columns, head_dim)
        grad = _load_tile(grad_view, row, columns, head_dim)
        mean = _compute_mean_weight_grads(
            out_view, grad_view, row, head_dim, CHUNK_DIM, CHUNK_COUNT
        )
        row_logsumexp = tl.load(logsumexp + row * head_count + head, row < query_count, other=0.0)
        query_acc = tl.zeros((_TILE, CHUNK_DIM), tl.float32)
        start, stop = _merge_ranges(begin, end, key_count)
        while start < stop:
            other = start + tl.arange(0, _TILE)
            key = _load_tile(key_view, other, columns, head_dim)
            value = _load_tile(value_view, other, columns, head_dim)
            mask = _is_in_range(other, begin, end)
            dots = _compute_dots(
                query, key, query_view, row, key_view, other, head_dim, CHUNK_COUNT
            )
            scores = _compute_scores(
                dots,
                mask,
                other[None, :] - row[:, None],
                relative_position_bias,
                max_distance,
                scale,
            )
            weights = tl.where(mask, tl.exp2(scores - row_logsumexp[:, None]), 0.0)
            dots = _compute_dots(
                grad, value, grad_view, row, value_view, other, head_dim, CHUNK_COUNT
            )
            score_grads = weights * (dots - mean[:, None])
            query_acc += compute_matmul(round_to_dtype(score_grads, key.dtype), key)
            if position_bias_grads is not None:  # noqa: SIM102 - resolved at compile time
                if tl.program_id(2) == 0:
                    offset = (tile * head_count + head) * (2 * max_distance + 1)
                    bias_grad = position_bias_grads + offset
                    _accumulate_bias_grad(
                        bias_grad, score_grads * scale, start - tile * _TILE, max_distance
                    )
            start += _TILE
        query_grad_view = query_grad + head * head_dim, query_stride, query_count
        _store_tile(query_grad_view, row, columns, head_dim, query_acc * scale)
    else:
        # Here the scores are transposed: each row is a key.
        row = (tile - query_tile_count) * _TILE + tl.arange(0, _TILE)
        begin, end = _load_sequence_ranges(key_sequence_ids, query_cu_seqlens, row, key_count)
        if causal:
            begin = tl.maximum(begin, row)
        key = _load_tile(key_view, row, columns, head_dim)
        value = _load_tile(value_view, row, columns, head_dim)
        key_acc = tl.zeros((_TILE, CHUNK_DIM), tl.float32)
        value_acc = tl.zeros((_TILE, CHUNK_DIM), tl.float32)
        start, stop = _merge_ranges(begin, end, query_count)
        while start < stop:
            other = start + tl.arange(0, _TILE)
            query = _load_tile(query_view, other, columns, head_dim)
            grad = _load_tile(grad_view, other, columns, head_dim)
            mean = _compute_mean_weight_grads(
                out_view, grad_view, other, head_dim, CHUNK_DIM, CHUNK_COUNT
            )
            row_logsumexp = tl.load(
                logsumexp + other * head_count + head, other < query_count, other=0.0
            )
            mask = _is_in_range(other, begin, end)
            dots = _compute_dots(
                key, query, key_view, row, query_view, other, head_dim, CHUNK_COUNT
            )
            scores = _compute_scores(
                dots,
                mask,
                row[:, None] - other[None, :],
                relative_position_bias,
                max_distance,
                scale,
            )
            weights = tl.where(mask, tl.exp2(scores - row_logsumexp[None, :]), 0.0)
            dots = _compute_dots(
                value, grad, value_view, row, grad_view, other, head_dim, CHUNK_COUNT
            )
            score_grads = weights * (dots - mean[None, :])
            value_acc += compute_matmul(round_to_dtype(weights, grad.dtype), grad)
            key_acc += compute_matmul(round_to_dtype(score_grads, query.dtype), query)
            start += _TILE
        key_grad_view = key_value_grad + key_column, key_value_stride, key_count
        value_grad_view = key_value_grad + key_column + hidden_size, key_value_stride, key_count
        _store_tile(key_grad_view, row, columns, head_dim, key_acc * scale)
        _store_tile(value_grad_view, row, columns, head_dim, value_acc)


def _choose_tiling(args: Attention) -> dict[str, Any]:
    is_half = args.dtype.itemsize == 2
    max_chunk_dim = 64 if is_half else 16
    chunk_dim = min(max(triton.next_power_of_2(args.head_dim), 16), max_chunk_dim)
    chunk_count = triton.cdiv(args.head_dim, chunk_dim)
    # Two warps have too few registers for a bias, for several chunks, or without tensor cores.
    warp_count = 2 if args.relative_position_bias is None and chunk_count == 1 else 4
    # The default limit causes spills.
    options = {"num_warps": warp_count if is_half else 8, "maxnreg": 255}
    return {"CHUNK_DIM": chunk_dim, "CHUNK_COUNT": chunk_count, **options}


def launch(args: Attention) -> None:
    tiling = _choose_tiling(args)
    grid = triton.cdiv(args.query_count, _TILE.value), args.head_count, tiling["CHUNK_COUNT"]
    launch_kernel(
        attention_kernel,
        grid,
        args,
        query_sequence_ids=args.query_varlen.sequence_ids,
        key_cu_seqlens=args.key_varlen.cu_seqlens,
        **tiling,
    )


def launch_backward(backward_args: AttentionBackward) -> None:
    args = backward_args.forward
    tiling = _choose_tiling(args)
    tile_count = triton.cdiv(args.query_count, _TILE.value)
    tile_count += triton.cdiv(args.key_count, _TILE.value)
    launch_kernel(
        attention_backward_kernel,
        (tile_count, args.head_count, tiling["CHUNK_COUNT"]),
        args,
        backward_args,
        query_sequence_ids=args.query_varlen.sequence_ids,
        query_cu_seqlens=args.query_varlen.cu_seqlens,
        key_sequence_ids=args.key_varlen.sequence_ids,
        key_cu_seqlens=args.key_varlen.cu_seqlens,
        **tiling,
    )
