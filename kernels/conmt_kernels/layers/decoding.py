"""The ops that decode one position. They have no gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.backends.primitives import (
    BeamConfig,
    BeamState,
    BeamStep,
    CachedAttention,
    TopKLogProbs,
)
from conmt_kernels.backends.reference import decoding as reference
from conmt_kernels.layers.checks import (
    compute_head_dim,
    make_aligned,
    validate_equal,
    validate_tensor,
)


class KVCacheIndex(NamedTuple):
    """The key-value cache row of each position of each hypothesis.

    Hypotheses share the rows of their common prefix, so reordering them does not copy the cache.
    """

    slots: Tensor  # int32 [hypothesis_count, cache_length]
    positions: Tensor  # int32 [hypothesis_count]: the position being decoded


def cached_attention(
    query_key_value: Tensor,
    cache: Tensor,
    cache_index: KVCacheIndex,
    *,
    head_count: int,
    scale: float | None = None,
    relative_position_bias: Tensor | None = None,
) -> Tensor:
    """Return the current position's self-attention, and write its key and value to `cache`.

    `query_key_value` is [hypothesis_count, 3 * hidden_size] and `cache` is
    [slot_count, 2 * hidden_size]. `scale` and `relative_position_bias` are as in `attention`.
    """
    slots, positions = cache_index
    hypothesis_count, cache_length = slots.shape
    hidden_size = cache.shape[1] // 2
    head_dim = compute_head_dim(hidden_size, head_count)
    input_shape = hypothesis_count, 3 * hidden_size
    validate_tensor("query_key_value", query_key_value, input_shape, cache.dtype, cache.device)
    validate_equal("cache_index.positions.shape", positions.shape, (hypothesis_count,))
    validate_equal("cache_index.positions.dtype", positions.dtype, torch.int32)
    validate_equal("cache_index.slots.dtype", slots.dtype, torch.int32)
    validate_equal("cache_index.slots.device", slots.device, cache.device)
    if not cache.is_contiguous():
        raise ValueError(f"cache must be contiguous; got strides {cache.stride()}")
    if relative_position_bias is not None:
        validate_equal("relative_position_bias.shape[0]", len(relative_position_bias), head_count)
    scale = head_dim**-0.5 if scale is None else scale
    backend = backends.select_backend(CachedAttention, cache, head_dim)
    if backend is None:
        return reference.cached_attention(
            query_key_value,
            cache,
            *cache_index,
            head_count=head_count,
            scale=scale,
            relative_position_bias=relative_position_bias,
        )
    if cache.data_ptr() % 16:  # it is written in place, so an aligned copy cannot be used
        raise ValueError(f"cache must be aligned to 16 bytes; got address {cache.data_ptr():#x}")
    if relative_position_bias is not None:
        relative_position_bias = relative_position_bias.float().contiguous()
    primitive = CachedAttention(
        query_key_value=make_aligned(query_key_value),
        cache=cache,
        slots=slots.contiguous(),
        positions=positions.contiguous(),
        relative_position_bias=relative_position_bias,
        out=cache.new_empty(hypothesis_count, hidden_size),
        hypothesis_count=hypothesis_count,
        cache_length=cache_length,
        head_count=head_count,
        head_dim=head_dim,
        max_distance=0 if relative_position_bias is None else relative_position_bias.shape[1] // 2,
        scale=scale,
        dtype=cache.dtype,
    )
    backend.launch(primitive, cache.device)
    return primitive.out


def compute_topk_log_probs(
    logits: Tensor, allowed_token_mask: Tensor, top_k: int, eos_id: int
) -> tuple[Tensor, Tensor]:
    """Return the `top_k` most probable allowed ids [row_count, top_k], and log-probabilities.

    Those are [row_count, top_k + 1]: for the ids in descending order, and then for `eos_id`.
    """
    row_count, vocab_size = logits.shape
    mask_shape = (vocab_size,)
    validate_tensor("allowed_token_mask", allowed_token_mask, mask_shape, torch.bool, logits.device)
    if not 0 < top_k <= vocab_size:
        raise ValueError(f"top_k ({top_k}) must be between 1 and vocab_size ({vocab_size})")
    if not 0 <= eos_id < vocab_size:
        raise ValueError(f"eos_id ({eos_id}) must be in [0, vocab_size) = [0, {vocab_size})")
    backend = backends.select_backend(TopKLogProbs, logits)
    if backend is None:
        return reference.compute_topk_log_probs(logits, allowed_token_mask, top_k, eos_id)
    # The kernels may read a row's padding, up to its stride.
    row_stride = logits.stride(0)
    storage_size = logits.untyped_storage().nbytes() // logits.itemsize - logits.storage_offset()
    is_in_bounds = row_count * vocab_size <= row_count * row_stride <= storage_size
    if logits.stride(1) != 1 or not is_in_bounds:
        logits = logits.contiguous()
        row_stride = vocab_size
    primitive = TopKLogProbs(
        logits=logits,
        allowed_token_mask=allowed_token_mask.contiguous(),
        log_probs=logits.new_empty(row_count, top_k + 1, dtype=torch.float32),
        topk_ids=logits.new_empty(row_count, top_k, dtype=torch.int64),
        row_count=row_count,
        vocab_size=vocab_size,
        row_stride=row_stride,
        top_k=top_k,
        eos_id=eos_id,
        dtype=logits.dtype,
    )
    backend.launch(primitive, logits.device)
    return primitive.topk_ids, primitive.log_probs


def advance_beams(
    beams: BeamState, config: BeamConfig, logits: Tensor, allowed_token_mask: Tensor
) -> None:
    """Advance `beams` by one position in place, from `logits` [hypothesis_count, vocab_size]."""
    sentence_count, beam_size, cache_length = beams.slots.shape
    validate_equal("logits.shape[0]", len(logits), sentence_count * beam_size)
    if len(config.length_penalties) <= cache_length:
        raise ValueError(
            f"config.length_penalties must have more than cache_length ({cache_length}) entries; "
            f"got {len(config.length_penalties)}"
        )
    topk_ids, log_probs = compute_topk_log_probs(
        logits, allowed_token_mask, min(beam_size, len(allowed_token_mask)), eos_id=config.eos_id
    )
    backend = backends.select_backend(BeamStep, log_probs)
    if backend is None:
        reference.advance_beams(beams, config, topk_ids, log_probs)
        return
    primitive = BeamStep(
        beams=beams,
        config=config,
        topk_ids=topk_ids,
        log_probs=log_probs,
        sentence_count=sentence_count,
        beam_size=beam_size,
        top_k=topk_ids.shape[1],
        n_best=beams.finished_scores.shape[1],
        cache_length=cache_length,
    )
    backend.launch(primitive, logits.device)
