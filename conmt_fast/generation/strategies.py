"""Batched beam search and top-k sampling."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conmt_fast.generation.generator import (
    Hypothesis,
    SearchConfig,
    SearchStrategy,
    SequenceGenerator,
)
from conmt_kernels.layers import BeamConfig, BeamState, advance_beams, compute_topk_log_probs

_LOOKAHEAD = 4  # an exact stopping bound would decode every sentence to its maximum length
_SAMPLING_TOP_K = 10  # the remaining probability mass comes mostly from label smoothing


def _pack_beam_results(beams: BeamState) -> Tensor:
    """Put each score's bits before its ids, so that one transfer fetches both."""
    return torch.cat([beams.finished_scores.view(torch.int32)[:, :, None], beams.finished_ids], 2)


def run_beam_search(generator: SequenceGenerator, search: SearchConfig) -> list[list[Hypothesis]]:
    """Return each sentence's `n_best` hypotheses by log-probability / length^α, as in fairseq.

    A sentence stops when no active hypothesis could enter its n-best list, even if its next
    `_LOOKAHEAD` tokens had probability 1. A `beam_size` of 1 is greedy search.
    """
    eos_id = search.eos_id
    scores = generator.create_field(search.beam_size, value=-math.inf)
    scores[:, 0] = 0
    beams = BeamState(
        **generator.create_common_fields(),
        scores=scores,
        history=generator.create_field(search.beam_size, generator.cache_length, value=eos_id),
        finished_scores=generator.create_field(search.n_best, value=-math.inf),
        finished_ids=generator.create_field(search.n_best, generator.cache_length, value=eos_id),
    )
    penalties = torch.arange(generator.cache_length + 1.0) ** search.length_penalty
    penalties = search.workspace.store("length_penalties", penalties)
    config = BeamConfig(penalties, generator.first_position, search.min_length, _LOOKAHEAD, eos_id)

    def advance(beams: BeamState, logits: Tensor) -> None:
        advance_beams(beams, config, logits, search.allowed_token_mask)

    key = "beam", search.n_best, search.min_length
    strategy = SearchStrategy(advance, _pack_beam_results, key)
    results = generator.generate(beams, strategy)

    n_best_lists = []
    all_scores = results[:, :, 0].view(np.float32).tolist()
    for n_best_scores, n_best_ids in zip(all_scores, results[:, :, 1:].tolist(), strict=True):
        best, *others = map(Hypothesis, n_best_scores, _trim_at_eos(n_best_ids, eos_id))
        n_best_lists.append([best, *(other for other in others if other.score > -math.inf)])
    return n_best_lists


def _trim_at_eos(sequences: list[list[int]], eos_id: int) -> list[list[int]]:
    return [ids[: ids.index(eos_id)] for ids in sequences]


class _SamplingState(NamedTuple):
    ids: Tensor
    positions: Tensor
    slots: Tensor
    is_active: Tensor
    max_lengths: Tensor
    is_unfinished: Tensor  # [batch_size, beam_size]
    uniforms: Tensor  # [batch_size, beam_size, cache_length]: the random number of each token
    history: Tensor  # the same shape: the sampled ids, padded with EOS


def _sample_next_tokens(
    search: SearchConfig, temperature: float, offset: int, state: _SamplingState, logits: Tensor
) -> None:
    """Advance `state` in place. `offset` is the position at which the first token is predicted."""
    mask = search.allowed_token_mask
    top_k = min(_SAMPLING_TOP_K, len(mask))
    topk_ids, log_probs = compute_topk_log_probs(logits, mask, top_k, search.eos_id)
    topk_ids = topk_ids.unflatten(0, state.ids.shape)
    log_probs = log_probs.unflatten(0, state.ids.shape)
    lengths = (state.positions - offset).long()[:, :, None]
    log_probs[:, :, -1:].masked_fill_(lengths < search.min_length, -math.inf)

    weights = ((log_probs - log_probs.amax(2, keepdim=True)) / temperature).exp()
    cumulative = weights.cumsum(2)
    threshold = state.uniforms.gather(2, lengths) * cumulative[:, :, -1:]
    choices = (cumulative < threshold).sum(2, keepdim=True)  # the index `top_k` selects EOS
    is_below_max_length = lengths + 1 < state.max_lengths[:, None, None]
    state.is_unfinished.logical_and_(((choices < top_k) & is_below_max_length)[:, :, 0])

    next_ids = topk_ids.gather(2, choices.clamp(max=top_k - 1))[:, :, 0]
    state.ids.copy_(next_ids.where(state.is_unfinished, search.eos_id))
    state.history.scatter_(2, lengths, state.ids[:, :, None])
    state.is_active.copy_(state.is_unfinished.any(1))
    state.positions.add_(1)


def run_sampling(
    generator: SequenceGenerator, search: SearchConfig, temperature: float, rng: np.random.Generator
) -> list[list[list[int]]]:
    """Return `beam_size` sampled translations of each sentence, without EOS."""
    # The random numbers do not depend on padding, so that all devices draw the same ones.
    shape = generator.sentence_count, search.beam_size, generator.used_length
    uniforms = generator.create_field(search.beam_size, generator.cache_length, value=0.0)
    uniforms[: shape[0], :, : shape[2]] = torch.from_numpy(rng.random(shape, np.float32))
    state = _SamplingState(
        **generator.create_common_fields(),
        is_unfinished=torch.ones(generator.batch_size, search.beam_size, dtype=torch.bool),
        uniforms=uniforms,
        history=generator.create_field(*uniforms.shape[1:], value=search.eos_id),
    )
    advance = partial(_sample_next_tokens, search, temperature, generator.first_position)
    key = "sample", temperature, search.min_length
    strategy = SearchStrategy(advance, lambda state: state.history, key)
    groups = generator.generate(state, strategy).tolist()
    return [_trim_at_eos(group, search.eos_id) for group in groups]
