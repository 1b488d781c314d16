"""The decoding loop that all search strategies share, and its input and output types."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from conmt_fast.data.corpus import compute_offsets, concatenate_ranges
from conmt_fast.data.tokens import round_up, round_up_to_power_of_two
from conmt_fast.generation.workspace import Step, Workspace
from conmt_kernels.layers import (
    KVCacheIndex,
    PackedLayout,
    VarlenMetadata,
    can_replay,
    make_replayable,
)

_MAX_REPLAY_HYPOTHESES = 40  # up to this count, Python overhead dominates a CPU step
_CACHE_LENGTH_MULTIPLE = 32
# With CUDA graphs, shapes are powers of two. Smaller ones would not repay their capture time.
_MIN_GRAPH_CACHE_LENGTH = 512
_MIN_GRAPH_BATCH_SIZE = 32  # after compaction
# The steps between reads of `is_active`, and the active fraction at which a batch is compacted.
_CPU_POLLING = (1, 0.85)
_GPU_POLLING = (6, 0.6)  # each read synchronizes with the device


class SearchConfig(NamedTuple):
    beam_size: int  # for Mask-Predict, the number of candidate lengths
    length_penalty: float
    eos_id: int
    allowed_token_mask: Tensor  # [padded_vocab_size]: the tokens that may precede EOS
    workspace: Workspace
    min_length: int = 1  # tokens before EOS
    n_best: int = 1
    iterations: int = 4  # of Mask-Predict
    prefix_ids: tuple[int, ...] = ()  # the special tokens before a target, such as a language code
    last_id: int = 0  # the special token that ends a target

    def get_suppressed_ids(self) -> list[int]:
        """Return the ids outside `allowed_token_mask`, except `eos_id`."""
        ids = (~self.allowed_token_mask).nonzero()[:, 0].tolist()
        return [token_id for token_id in ids if token_id != self.eos_id]


class Hypothesis(NamedTuple):
    score: float  # higher is better
    ids: list[int]  # without EOS


class DecoderState(NamedTuple):
    """The attention inputs of a decoder step. A sentence's hypotheses are consecutive rows."""

    cache_index: KVCacheIndex
    caches: list[Tensor]  # per layer, [slot_count, 2 * hidden_size]: self-attention keys and values
    hypotheses: VarlenMetadata
    cross_attention_kv: list[Tensor]  # per layer, [source_row_count, 2 * hidden_size]
    sources: VarlenMetadata


class Decoder(Protocol):
    """An incremental decoder."""

    def get_decoder_prefix(self, search: SearchConfig) -> list[int]:
        """Return the ids that the decoder reads before it predicts the first token."""

    def project_key_values(self, states: Tensor) -> list[Tensor]:
        """Return each layer's cross-attention keys and values for the encoder's `states`."""

    def compute_next_logits(self, ids: Tensor, state: DecoderState) -> Tensor:
        """Return [hypothesis_count, vocab_size] logits, without synchronizing with the device."""


class SearchStrategy(NamedTuple):
    """Selects the next tokens.

    Its state is a named tuple of tensors with one row per sentence, and includes the fields of
    `SequenceGenerator.create_common_fields`.
    """

    advance: Callable[[Any, Tensor], None]  # updates the state in place, from the logits
    get_results: Callable[[Any], Tensor]  # [batch_size, any, cache_length or cache_length + 1]
    key: Hashable  # identifies every constant that `advance` depends on


class _Batch(NamedTuple):
    state: Any
    decoder_state: DecoderState
    indices: np.ndarray  # of the remaining sentences in the initial batch
    source_lengths: np.ndarray


def assign_cache_slots(position_counts: Tensor, beam_size: int, cache_length: int) -> Tensor:
    """Return the cache row of each position, as [batch_size, beam_size, cache_length].

    A sentence has rows for its `position_counts` only. If it stays in the batch for longer, it
    overwrites its last row. Rows are ordered by position, so that a CPU never touches the pages of
    positions that no translation reaches.
    """
    positions = torch.arange(cache_length, device=position_counts.device)[:, None]
    has_row = positions < position_counts
    ranks = has_row.view(-1).cumsum(0, dtype=torch.int32).view(cache_length, -1) - 1
    ranks = ranks.gather(0, positions.minimum(position_counts - 1))
    beam_indices = torch.arange(beam_size, dtype=torch.int32, device=ranks.device)
    return ranks.T[:, None, :] * beam_size + beam_indices[:, None]


class SequenceGenerator:
    def __init__(
        self,
        decoder: Decoder,
        states: Tensor,
        sources: VarlenMetadata,
        max_lengths: np.ndarray,
        search: SearchConfig,
    ) -> None:
        self._decoder = decoder
        self._states = states
        self._beam_size = search.beam_size
        self._workspace = search.workspace
        self._device = states.device
        self._has_graphs = self._workspace.graphs is not None
        self._prefix = decoder.get_decoder_prefix(search)
        self._source_lengths = PackedLayout.from_varlen(sources).lengths
        self._max_length = int(max_lengths.max())
        self.first_position = len(self._prefix) - 1  # at which the first token is predicted
        self.sentence_count = len(max_lengths)
        self.used_length = round_up(self.first_position + self._max_length, _CACHE_LENGTH_MULTIPLE)
        self.cache_length = self.used_length
        self.batch_size = self.sentence_count
        if self._has_graphs:  # padding sentences are never active
            self.cache_length = round_up_to_power_of_two(self.used_length, _MIN_GRAPH_CACHE_LENGTH)
            self.batch_size = round_up_to_power_of_two(self.sentence_count)
        self._max_lengths = np.zeros(self.batch_size, np.int32)
        self._max_lengths[: self.sentence_count] = max_lengths
        self._position_counts = (self.first_position + self._max_lengths).clip(min=1)

    def create_field(self, *shape: int, value: float) -> Tensor:
        """Return a [batch_size, *shape] tensor: fp32 for a float `value`, and otherwise int32."""
        dtype = torch.float32 if isinstance(value, float) else torch.int32
        return torch.full((self.batch_size, *shape), value, dtype=dtype, device=self._device)

    def create_common_fields(self) -> dict[str, Tensor]:
        position_counts = torch.from_numpy(self._position_counts).to(self._device)
        return {
            "ids": self.create_field(self._beam_size, value=self._prefix[0]),
            "positions": self.create_field(self._beam_size, value=0),
            "slots": assign_cache_slots(position_counts, self._beam_size, self.cache_length),
            "is_active": torch.from_numpy(self._max_lengths > 0),
            "max_lengths": torch.from_numpy(self._max_lengths),
        }

    def generate(self, state: Any, strategy: SearchStrategy) -> np.ndarray:
        """Decode until no sentence is active, and return the results in input order."""
        batch = self._create_batch(state)
        for token_id in self._prefix[1:]:
            self._decoder.compute_next_logits(batch.state.ids.view(-1), batch.decoder_state)
            batch.state.ids.fill_(token_id)
            batch.state.positions.add_(1)

        is_eager_cpu = self._device.type == "cpu" and not self._has_graphs
        poll_interval, compaction_fraction = _CPU_POLLING if is_eager_cpu else _GPU_POLLING
        finished: list[tuple[np.ndarray, Tensor]] = []  # indices and results
        step = self._create_step(batch, strategy)
        for length in range(1, self._max_length + 1):
            step()
            if length == self._max_length or length % poll_interval:
                continue
            is_active = batch.state.is_active.cpu().numpy()
            if not (size := int(is_active.sum())):
                break
            if self._has_graphs:
                size = round_up_to_power_of_two(size, _MIN_GRAPH_BATCH_SIZE)
            if size <= compaction_fraction * len(is_active):
                kept, dropped = np.split(np.argsort(~is_active, kind="stable"), [size])
                results = self._select_rows(strategy.get_results(batch.state), dropped)
                finished.append((batch.indices[dropped], results))
                batch = self._compact_batch(batch, np.sort(kept))
                step = self._create_step(batch, strategy)
        finished.append((batch.indices, strategy.get_results(batch.state)))

        order = np.concatenate([indices for indices, _ in finished]).argsort()
        used_columns = torch.cat([rows[:, :, : length + 1] for _, rows in finished])
        return used_columns.cpu().numpy()[order[: self.sentence_count]]

    def _create_batch(self, state: Any) -> _Batch:
        key_values = self._decoder.project_key_values(self._states[: self._source_lengths.sum()])
        slot_count = int(self._position_counts.sum()) * self._beam_size
        caches = [
            self._workspace.allocate(("cache", layer), (slot_count, kv.shape[1]), kv.dtype)
            for layer, kv in enumerate(key_values)
        ]
        padding = np.ones(self.batch_size - self.sentence_count, self._source_lengths.dtype)
        lengths = np.concatenate([self._source_lengths, padding])
        return self._store_batch(state, np.arange(self.batch_size), lengths, key_values, caches)

    def _compact_batch(self, batch: _Batch, kept: np.ndarray) -> _Batch:
        """Return the sentences at `kept`. The caches are not copied, since `slots` indexes them."""
        lengths = batch.source_lengths[kept]
        rows = concatenate_ranges(compute_offsets(batch.source_lengths)[kept], lengths)
        state = batch.state._make(self._select_rows(field, kept) for field in batch.state)
        key_values = [self._select_rows(kv, rows) for kv in batch.decoder_state.cross_attention_kv]
        caches = batch.decoder_state.caches
        return self._store_batch(state, batch.indices[kept], lengths, key_values, caches)

    def _select_rows(self, tensor: Tensor, rows: np.ndarray) -> Tensor:
        return tensor.index_select(0, torch.from_numpy(rows).to(self._device, non_blocking=True))

    def _store_batch(
        self,
        state: Any,
        indices: np.ndarray,
        source_lengths: np.ndarray,
        key_values: list[Tensor],
        caches: list[Tensor],
    ) -> _Batch:
        state = self._workspace.store_fields(type(state).__name__, state)
        key_values, sources = self._workspace.store_sources(key_values, source_lengths)
        layout = PackedLayout(np.full(len(source_lengths), self._beam_size))
        hypotheses = self._workspace.store_fields("hypotheses", layout.build_varlen())
        cache_index = KVCacheIndex(state.slots.flatten(0, 1), state.positions.view(-1))
        decoder_state = DecoderState(cache_index, caches, hypotheses, key_values, sources)
        return _Batch(state, decoder_state, indices, source_lengths)

    def _create_step(self, batch: _Batch, strategy: SearchStrategy) -> Step:
        decoder = self._decoder  # a cached step must not keep the generator alive
        state = batch.state
        ids = state.ids.view(-1)

        def step() -> None:
            strategy.advance(state, decoder.compute_next_logits(ids, batch.decoder_state))

        if (graphs := self._workspace.graphs) is not None:
            return partial(graphs.run, step, strategy.key, state.slots.shape)
        if len(ids) <= _MAX_REPLAY_HYPOTHESES and can_replay(self._states):
            key = strategy.key, state.slots.shape
            return self._workspace.get_replay(key, partial(make_replayable, step, self._states))
        return step
