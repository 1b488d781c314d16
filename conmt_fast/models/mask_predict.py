"""Mask-Predict (Ghazvininejad et al. 2019): a conditional masked language model and its search.

A sentence's length is one more label, at the row of its EOS: class `vocab_size + n` stands for n
tokens before the EOS. Every loss therefore covers the length, with no special case.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, NoReturn, Self, cast

import numpy as np
import torch
from torch import Tensor

from conmt_fast.config.options import ModelOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokens import (
    IGNORE_INDEX,
    MASK_ID,
    PAD_ID,
    PackedTokens,
    create_layout,
    pack_tokens,
    round_up_to_power_of_two,
)
from conmt_fast.generation.generator import DecoderState, Hypothesis, SearchConfig
from conmt_fast.generation.workspace import Workspace
from conmt_fast.models import builtin
from conmt_fast.models.base import Model, TargetCollator
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig, ModelConfig
from conmt_fast.models.transformer import EncoderOutput, Stack
from conmt_fast.runtime.errors import UserError
from conmt_kernels.layers import PackedLayout, compute_topk_log_probs, make_replayable
from conmt_kernels.layers.replay import TorchOpDetector

_MAX_REPLAY_ROWS = 512  # up to here, replaying a pass's kernels on a CPU saves much of its time
_MIN_GRAPH_ROWS = 256
_MAX_GRAPH_ROWS = 4096  # a larger pass takes a GPU longer than its launches take the host


def _draw_mask_counts(lengths: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Mask from one to all of a sentence's tokens, uniformly, but never its EOS."""
    counts = lengths - 1
    return counts if rng is None else rng.integers(1, np.maximum(counts, 1) + 1).clip(max=counts)


class _MaskingCollator(TargetCollator):
    is_random = True

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def count_labels(self, lengths: np.ndarray, rng: np.random.Generator | None) -> int:
        return int(_draw_mask_counts(lengths, rng).sum()) + len(lengths)

    def collate(
        self, sequences: PackedSequences, row_count: int, rng: np.random.Generator | None
    ) -> PackedTokens:
        layout = create_layout(sequences, row_count)
        lengths = sequences.lengths
        eos_rows = layout.cu_seqlens[1:] - 1
        is_masked = layout.positions < _draw_mask_counts(lengths, rng).repeat(lengths)
        if rng is not None:  # shuffles the mask within each sentence, and leaves its EOS last
            sort_keys = rng.random(layout.token_count)
            sort_keys[eos_rows] = 1
            is_masked[np.argsort(layout.sequence_ids + sort_keys / 2)] = is_masked.copy()
        labels = np.where(is_masked, sequences.ids, IGNORE_INDEX)
        length_classes = (lengths - 1).clip(max=self._config.length_class_count - 1)
        labels[eos_rows] = self._config.vocab_size + length_classes
        # The length head has a row for each sentence. Powers of two limit the number of shapes.
        indices = np.arange(round_up_to_power_of_two(len(lengths)), dtype=np.int32)
        indices = indices.clip(max=len(lengths) - 1)
        tokens = pack_tokens(layout, np.where(is_masked, MASK_ID, sequences.ids), labels)
        return tokens._replace(sequence_indices=torch.from_numpy(indices))


class MaskPredict(builtin.BuiltInModel):
    search_batch_fraction = 0.25

    def __init__(self, config: ModelConfig, dropout: DropoutConfig = NO_DROPOUT) -> None:
        super().__init__(config, dropout)
        self.filler = builtin.ParallelDecoder(config, config.decoder_layers)  # a stored name
        self.length_head = builtin.create_feed_forward(config)

    @classmethod
    def from_options(
        cls, options: ModelOptions, max_length: int, tokenizer: Any, dropout: DropoutConfig
    ) -> Self:
        config = ModelConfig.from_options(options, len(tokenizer))
        return cls(replace(config, length_class_count=max_length), dropout)

    @classmethod
    def get_reverse_class(cls) -> type[Model]:
        return builtin.Transformer

    def map_decoder(self) -> Stack:
        return self.filler.decoder.map_stack(self.map_sinusoidal_embedding())

    def export_transformers(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError("Transformers and CTranslate2 have no Mask-Predict; use conmt translate")

    def get_target_collator(self, last_id: int) -> TargetCollator:
        return _MaskingCollator(self.config)

    def _get_length_states(self, encoding: EncoderOutput, indices: Tensor) -> Tensor:
        """Return the states that predict these sentences' lengths, from their sources' EOS."""
        eos_rows = encoding.varlen.cu_seqlens.index_select(0, indices + 1) - 1
        head = builtin.map_feed_forward(self.length_head)
        dropout = self.dropout.feed_forward if self.training else 0.0
        states, bias = head(encoding.states.index_select(0, eos_rows), dropout, None)
        return states + cast(Tensor, bias)

    def decode(self, encoding: EncoderOutput, target: PackedTokens) -> Tensor:
        hidden_states = self.filler(self, encoding, target)
        length_states = self._get_length_states(encoding, cast(Tensor, target.sequence_indices))
        # One row of each sentence takes its length state, so the gradient has no order of summing.
        indices = target.varlen.sequence_ids.clamp(max=len(length_states) - 1)
        is_length = (target.labels >= self.config.vocab_size)[:, None]
        return torch.where(is_length, length_states.index_select(0, indices), hidden_states)

    def compute_token_bytes(self) -> int:
        """It has no cache, and holds the logits of every token instead."""
        return len(self.output_weight) * self.output_weight.itemsize

    def _predict_topk(self, states: Tensor, mask: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
        ids, log_probs = compute_topk_log_probs(self.project_output(states), mask, k, 0)
        return ids.cpu().numpy(), log_probs.cpu().numpy()[:, :k]

    @cached_property
    def _torch_op_detector(self) -> TorchOpDetector:
        return TorchOpDetector()

    def _create_decoder_pass(
        self, encoding: EncoderOutput, lengths: np.ndarray, group_size: int, workspace: Workspace
    ) -> Callable[[np.ndarray], Tensor]:
        """Return a function from the ids of candidates with these `lengths` to their states.

        A sentence's `group_size` candidates are adjacent, and share its keys and values.
        """
        row_count = int(lengths.sum())
        graphs = workspace.graphs if row_count <= _MAX_GRAPH_ROWS else None
        key_values, sources = self.project_key_values(encoding.states), encoding.varlen
        if graphs is not None:
            row_count = round_up_to_power_of_two(row_count, minimum=_MIN_GRAPH_ROWS)
            source_layout = PackedLayout.from_varlen(sources)
            key_values = [key_value[: source_layout.token_count] for key_value in key_values]
            key_values, sources = workspace.store_sources(key_values, source_layout.lengths)
        layout = PackedLayout(lengths, row_count)
        group_layout = PackedLayout(lengths.reshape(-1, group_size).sum(1), row_count)
        varlen = workspace.store_fields("candidates", layout.build_varlen())
        groups = workspace.store_fields("candidate groups", group_layout.build_varlen())
        shape = row_count, self.config.hidden_size
        embedded = workspace.allocate("embedded", shape, encoding.states.dtype)
        state = DecoderState(cast(Any, None), [], groups, key_values, sources)  # it has no cache
        run: Any = partial(self.frozen_decoder.decode_step, embedded, state, varlen)
        if graphs is not None:
            run = partial(graphs.run, run, "mask-predict", row_count)
        elif row_count <= _MAX_REPLAY_ROWS:
            run = make_replayable(run, embedded, self._torch_op_detector)

        def decode(ids: np.ndarray) -> Tensor:
            padded_ids = layout.pad_to_row_count(ids, padding_value=PAD_ID).to(embedded.device)
            embedded.copy_(self.filler.embed(self, padded_ids, varlen.positions))
            return run()

        return decode

    def search(
        self, encoding: EncoderOutput, max_lengths: np.ndarray, search: SearchConfig
    ) -> list[list[Hypothesis]]:
        """Predict a few lengths, then all tokens at once, and then again the least probable."""
        device = encoding.states.device
        vocab_size, class_count = self.config.vocab_size, self.config.length_class_count
        is_length = torch.zeros_like(search.allowed_token_mask)
        is_length[vocab_size + search.min_length : vocab_size + class_count] = True
        group_size = min(search.beam_size, class_count - search.min_length)
        states = self._get_length_states(encoding, torch.arange(len(max_lengths), device=device))
        length_classes, length_log_probs = self._predict_topk(states, is_length, group_size)
        lengths = length_classes.ravel() - vocab_size  # without the EOS
        layout = PackedLayout(lengths + 1)
        decode = self._create_decoder_pass(encoding, layout.lengths, group_size, search.workspace)

        ids = np.full(layout.row_count, search.eos_id)
        # An EOS sorts last, so it is never masked.
        log_probs = np.where(layout.positions < lengths[layout.sequence_ids], -np.inf, 1.0)
        for remaining in range(search.iterations, 0, -1):
            mask_counts = (lengths * remaining // search.iterations)[layout.sequence_ids]
            is_masked = np.empty(layout.row_count, bool)
            is_masked[np.lexsort((log_probs, layout.sequence_ids))] = layout.positions < mask_counts
            rows = np.flatnonzero(is_masked)
            if len(rows) == 0:
                break
            states = decode(np.where(is_masked, MASK_ID, ids))
            states = states.index_select(0, torch.from_numpy(rows).to(device))
            top_ids, top_log_probs = self._predict_topk(states, search.allowed_token_mask, 1)
            ids[rows], log_probs[rows] = top_ids[:, 0], top_log_probs[:, 0]

        totals = np.add.reduceat(log_probs.clip(max=0), layout.cu_seqlens[:-1])
        scores = (totals + length_log_probs.ravel()) / (lengths + 1)
        hypotheses = (
            Hypothesis(float(score), ids[start : start + length].tolist())
            for score, start, length in zip(scores, layout.cu_seqlens, lengths, strict=False)
        )
        groups = batched(hypotheses, group_size)
        return [sorted(group, reverse=True)[: search.n_best] for group in groups]
