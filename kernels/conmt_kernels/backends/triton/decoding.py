"""The kernels that decode one position."""

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import CachedAttention, TopKLogProbs
from conmt_kernels.backends.triton.launching import launch_kernel
from conmt_kernels.backends.triton.rounding import load_float32, store_rounded

_BLOCK_POSITIONS = tl.constexpr(16)
_LANE_COUNT = tl.constexpr(2048)
_NEG_INF = tl.constexpr(float("-inf"))
_MIN_LOGIT = tl.constexpr(-3e38)  # finite, so that differences are not NaN


@triton.jit(do_not_specialize=["cache_length", "max_distance"])
def cached_attention_kernel(
    query_key_value: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    relative_position_bias: tl.tensor,
    out: tl.tensor,
    cache_length: tl.tensor,
    head_count: tl.tensor,
    head_dim: tl.tensor,
    max_distance: tl.tensor,
    scale: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Each program processes one head of one hypothesis."""
    hypothesis = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    hidden_size = head_count * head_dim
    in_head = tl.arange(0, BLOCK_COLUMNS) < head_dim
    columns = head * head_dim + tl.arange(0, BLOCK_COLUMNS)
    inputs = query_key_value + hypothesis * 3 * hidden_size + columns
    query = load_float32(inputs, in_head)
    new_key = tl.load(inputs + hidden_size, in_head, other=0.0)
    new_value = tl.load(inputs + 2 * hidden_size, in_head, other=0.0)

    current_position = tl.load(positions + hypothesis)
    slots += hypothesis * cache_length
    cache_pointers = (
        cache + tl.load(slots + current_position).to(tl.int64) * 2 * hidden_size + columns
    )
    tl.store(cache_pointers, new_key, in_head)
    tl.store(cache_pointers + hidden_size, new_value, in_head)

    # The online softmax starts with the current position, which therefore needs no cache read.
    running_max = tl.sum(query * new_key.to(tl.float32), 0)
    if relative_position_bias is not None:
        relative_position_bias += head * (2 * max_distance + 1) + max_distance
        running_max += tl.load(relative_position_bias)
    running_max *= scale
    exp_sum = tl.full((), 1.0, tl.float32)
    acc = new_value.to(tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < current_position:
        position = start + tl.arange(0, _BLOCK_POSITIONS)
        is_past = position < current_position
        cache_rows = tl.load(slots + position, is_past, other=0).to(tl.int64)
        keys = cache + cache_rows[:, None] * 2 * hidden_size + columns[None, :]
        in_bounds = is_past[:, None] & in_head[None, :]
        scores = tl.sum(load_float32(keys, in_bounds) * query[None, :], 1)
        if relative_position_bias is not None:
            distance = tl.minimum(current_position - position, max_distance)
            scores += tl.load(relative_position_bias - distance, is_past, other=0.0)
        scores = tl.where(is_past, scores * scale, _NEG_INF)
        new_max = tl.maximum(running_max, tl.max(scores, 0))
        weights = tl.exp(scores - new_max)
        rescale = tl.exp(running_max - new_max)
        values = load_float32(keys + hidden_size, in_bounds)
        exp_sum = exp_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(weights[:, None] * values, 0)
        running_max = new_max
        start += _BLOCK_POSITIONS
    store_rounded(out + hypothesis * hidden_size + columns, acc / exp_sum, in_head)


@triton.jit(do_not_specialize=["top_k", "eos_id"])
def topk_log_probs_kernel(
    logits: tl.tensor,
    allowed_token_mask: tl.tensor,
    log_probs: tl.tensor,
    topk_ids: tl.tensor,
    vocab_size: tl.tensor,
    row_stride: tl.tensor,
    top_k: tl.tensor,
    eos_id: tl.tensor,
    IDS_PER_LANE: tl.constexpr,
) -> None:
    """Each lane keeps its best token. When that token is selected, the lane is searched again."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    lanes = tl.arange(0, _LANE_COUNT)
    best_logits = tl.full((_LANE_COUNT,), _NEG_INF, tl.float32)
    best_ids = lanes
    running_max = tl.full((), _MIN_LOGIT, tl.float32)
    exp_sums = tl.zeros((_LANE_COUNT,), tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < vocab_size:
        ids = start + lanes
        values = tl.load(logits + ids, ids < vocab_size, other=_NEG_INF).to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(values, 0))
        exp_sums = exp_sums * tl.exp(running_max - new_max) + tl.exp(values - new_max)
        running_max = new_max
        is_better = (tl.load(allowed_token_mask + ids, ids < vocab_size, other=0) != 0) & (
            values > best_logits
        )
        best_logits = tl.where(is_better, values, best_logits)
        best_ids = tl.where(is_better, ids, best_ids)
        start += _LANE_COUNT
    log_sum = tl.log(tl.sum(exp_sums, 0))
    log_probs += row * (top_k + 1)
    tl.store(log_probs + top_k, (tl.load(logits + eos_id).to(tl.float32) - running_max) - log_sum)

    rank = tl.full((), 0, tl.int32)
    while rank < top_k:
        best_logit = tl.max(best_logits, 0)
        best_id = tl.min(tl.where(best_logits == best_logit, best_ids, vocab_size), 0)
        tl.store(log_probs + rank, (best_logit - running_max) - log_sum)
        tl.store(topk_ids + row * top_k + rank, tl.where(best_logit > _NEG_INF, best_id, eos_id))

        lane_ids = best_id % _LANE_COUNT + _LANE_COUNT * tl.arange(0, IDS_PER_LANE)
        is_allowed = tl.load(allowed_token_mask + lane_ids, lane_ids < vocab_size, other=0) != 0
        lane_logits = tl.load(logits + lane_ids, is_allowed, other=_NEG_INF).to(tl.float32)
        ranks_lower = (lane_logits < best_logit) | (
            (lane_logits == best_logit) & (lane_ids > best_id)
        )
        lane_logits = tl.where(ranks_lower, lane_logits, _NEG_INF)
        next_logit = tl.max(lane_logits, 0)
        next_id = tl.min(tl.where(lane_logits == next_logit, lane_ids, vocab_size), 0)
        is_best_lane = lanes == best_id % _LANE_COUNT
        best_logits = tl.where(is_best_lane, next_logit, best_logits)
        best_ids = tl.where(is_best_lane, next_id, best_ids)
        rank += 1


def launch_cached_attention(args: CachedAttention) -> None:
    columns = triton.next_power_of_2(args.head_dim)
    launch_kernel(
        cached_attention_kernel,
        (args.hypothesis_count, args.head_count),
        args,
        BLOCK_COLUMNS=columns,
        num_warps=max(columns // 64, 1),
    )


def launch_topk_log_probs(args: TopKLogProbs) -> None:
    ids_per_lane = triton.next_power_of_2(triton.cdiv(args.vocab_size, _LANE_COUNT.value))
    launch_kernel(
        topk_log_probs_kernel, (args.row_count,), args, IDS_PER_LANE=ids_per_lane, num_warps=8
    )
