"""Reference decoding ops. They have static shapes and no host sync, so CUDA graphs capture them."""

import math

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import BeamConfig, BeamState


def cached_attention(
    query_key_value: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    *,
    head_count: int,
    scale: float,
    relative_position_bias: Tensor | None,
) -> Tensor:
    hidden_size = cache.shape[1] // 2
    current_slots = slots.gather(1, positions[:, None].long())
    cache[current_slots[:, 0]] = query_key_value[:, hidden_size:]
    distances = positions[:, None] - torch.arange(slots.shape[1], device=slots.device)
    # The slots of future positions are uninitialized, and may contain NaN.
    cached = cache[slots.where(distances >= 0, current_slots)]
    compute_dtype = torch.promote_types(cache.dtype, torch.float32)
    # Each is [row_count, cache_length, head_count, head_dim].
    keys, values = cached.to(compute_dtype).unflatten(2, (2, head_count, -1)).unbind(2)
    query = query_key_value[:, :hidden_size].to(compute_dtype).unflatten(1, (head_count, -1))
    scores = torch.einsum("rhd,rshd->hrs", query, keys)
    if relative_position_bias is not None:
        max_distance = relative_position_bias.shape[1] // 2
        scores = scores + relative_position_bias[:, max_distance - distances.clamp(0, max_distance)]
    weights = (scores * scale).where(distances >= 0, -math.inf).softmax(2)
    return torch.einsum("hrs,rshd->rhd", weights, values).flatten(1).to(cache.dtype)


def compute_topk_log_probs(
    logits: Tensor, allowed_token_mask: Tensor, top_k: int, eos_id: int
) -> tuple[Tensor, Tensor]:
    log_probs = logits.float().log_softmax(-1)
    topk = log_probs.where(allowed_token_mask, -math.inf).topk(top_k)
    return topk.indices, torch.cat([topk.values, log_probs[:, eos_id, None]], dim=1)


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Gather `indices` along dimension 1 of `table` [sentence_count, row_count, cache_length]."""
    return table.gather(1, indices[:, :, None].expand(-1, -1, table.shape[2]))


def _finalize_hypotheses(
    beams: BeamState, config: BeamConfig, all_scores: Tensor, length: Tensor
) -> None:
    """A hypothesis finishes if its EOS ranks within the beam, or at its maximum length."""
    eos_scores = all_scores[:, :, -1]
    cutoff = all_scores.flatten(1).topk(eos_scores.shape[1]).values[:, -1:]
    is_finished = (eos_scores >= cutoff) | (length == beams.max_lengths)[:, None]
    is_finished &= (beams.is_active & (length > config.min_length))[:, None]
    scores = (eos_scores / config.length_penalties[length, None]).where(is_finished, -math.inf)
    ranked = torch.cat([beams.finished_scores, scores], 1).sort(descending=True, stable=True)
    n_best = beams.finished_scores.shape[1]
    candidates = torch.cat([beams.finished_ids, beams.history], 1)
    beams.finished_scores.copy_(ranked.values[:, :n_best])
    beams.finished_ids.copy_(_gather_rows(candidates, ranked.indices[:, :n_best]))


def advance_beams(
    beams: BeamState, config: BeamConfig, topk_ids: Tensor, log_probs: Tensor
) -> None:
    sentence_count, beam_size, cache_length = beams.slots.shape
    position = beams.positions[:, :1, None]
    length = beams.positions[:, 0] + (1 - config.first_position)  # includes this step's token
    candidate_scores = log_probs.view(sentence_count, beam_size, -1) + beams.scores[:, :, None]
    _finalize_hypotheses(beams, config, candidate_scores, length)

    scores, selected = candidate_scores[:, :, :-1].flatten(1).topk(beam_size)
    parents = selected // topk_ids.shape[1]
    columns = torch.arange(cache_length, device=topk_ids.device)
    beams.scores.copy_(scores)
    beams.ids.copy_(topk_ids.view(sentence_count, -1).gather(1, selected))
    beams.slots.copy_(_gather_rows(beams.slots, parents).where(columns <= position, beams.slots))
    is_current = columns == position - config.first_position
    beams.history.copy_(
        beams.ids[:, :, None].where(is_current, _gather_rows(beams.history, parents))
    )

    worst_finished_score = beams.finished_scores[:, -1]
    lookahead_length = beams.max_lengths.minimum(length + config.lookahead)
    score_bound = scores[:, 0] / config.length_penalties[lookahead_length]
    can_improve = (score_bound > worst_finished_score) & (beams.max_lengths > length)
    if beam_size == 1:
        can_improve &= worst_finished_score.isinf()
    beams.is_active.logical_and_(can_improve)
    beams.positions.add_(1)
