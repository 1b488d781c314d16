"""Translates text or token ids in batches that fit in memory."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from conmt_fast.config.options import SearchOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.mixture import batch_by_length, split_by_tokens
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.tokenizers.base import SOURCE, Tokenizer
from conmt_fast.data.tokens import PackedTokens
from conmt_fast.generation.generator import Hypothesis, SearchConfig
from conmt_fast.generation.workspace import Workspace
from conmt_fast.inference.config import MAX_LENGTH_OFFSET, InferenceConfig
from conmt_fast.inference.text_config import create_model_text_config
from conmt_fast.inference.text_translator import TextTranslator
from conmt_fast.models.base import Model
from conmt_fast.runtime.cuda_graphs import GraphCache
from conmt_fast.runtime.errors import is_out_of_memory
from conmt_fast.text.engine import Candidate
from conmt_fast.text.layer import Translation as Translation
from conmt_kernels import linear_cross_entropy

_CPU_BATCH_TOKENS = 12_000  # source tokens times the beam size
_GPU_BATCH_TOKENS = 100_000
_BATCH_BYTE_BUDGET = 4 << 30  # for the cache and the logits; an out-of-memory error lowers it
_DEFAULT_CONFIG = InferenceConfig()
_UNKNOWN_LANGUAGES = Languages()


class Translator(TextTranslator):
    """Searches with one of our models."""

    search: SearchConfig

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        options: SearchOptions,
        max_length: int,
        source_side: int = SOURCE,  # the side of the corpus that `model` translates from
        config: InferenceConfig = _DEFAULT_CONFIG,
        cuda_graphs: bool = False,
        languages: Languages = _UNKNOWN_LANGUAGES,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.source_side = source_side
        self.config = config
        self.languages = languages
        self.unknown_ids = [tokenizer.unk_id, *([] if config.reads_bytes else tokenizer.byte_ids)]
        self.device = model.output_weight.device
        is_allowed = torch.arange(len(model.output_weight)) < len(tokenizer)
        is_allowed[tokenizer.get_special_ids()] = False
        is_allowed[tokenizer.unk_id] = config.writes_unknown
        if not config.writes_bytes:  # untrained byte tokens would produce invalid UTF-8
            is_allowed[list(tokenizer.byte_ids)] = False
        workspace = Workspace(self.device, GraphCache() if cuda_graphs else None)
        weakref.finalize(self, workspace.clear)  # its recorded steps form a reference cycle
        self._byte_budget = _BATCH_BYTE_BUDGET
        self._lock = threading.Lock()  # the workspace serves one search at a time
        special_tokens = tokenizer.special_tokens[1 - source_side]
        search = SearchConfig(
            beam_size=options.beam,
            length_penalty=options.length_penalty,
            eos_id=tokenizer.eos_id,
            allowed_token_mask=is_allowed.to(self.device),
            workspace=workspace,
            iterations=options.iterations,
            prefix_ids=special_tokens.prefix,
            last_id=special_tokens.suffix[-1],
        )
        max_tokens = max_length - tokenizer.special_tokens[source_side].size
        text_config = create_model_text_config(languages, config, max_tokens, options.glossary)
        super().__init__(text_config, search)

    def get_max_lengths(self, source_lengths: Any) -> Any:
        """Return the maximum translation length with EOS, for one length or an array."""
        max_lengths = self.config.max_length_ratio * source_lengths + MAX_LENGTH_OFFSET
        return np.minimum(max_lengths, self.model.get_max_target_length(self.search))

    def _estimate_search_bytes(self, sources: PackedSequences, beam_size: int) -> np.ndarray:
        """Return the size of each sentence's cache and logits."""
        weight = self.model.output_weight
        max_lengths = self.get_max_lengths(sources.lengths).astype(np.int64)
        return beam_size * (max_lengths * self._token_bytes + len(weight) * weight.itemsize)

    @cached_property
    def _token_bytes(self) -> int:
        with torch.inference_mode():
            return self.model.compute_token_bytes()

    def _map_batches(
        self,
        sources: PackedSequences,
        beam_size: int,
        decode: Callable[[PackedTokens, np.ndarray], Sequence],
    ) -> list:
        """Call `decode(batch, indices)` on length-sorted batches; return results in input order."""
        token_count = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        token_count = int(token_count // beam_size * self.model.search_batch_fraction)
        byte_counts = self._estimate_search_bytes(sources, beam_size)
        pending = deque(batch_by_length(sources.lengths, token_count))
        results: list = [None] * len(sources)
        with self._lock, torch.inference_mode():
            while pending:
                indices = pending.popleft()
                batch_bytes = int(byte_counts[indices].sum())
                if batch_bytes > self._byte_budget and len(indices) > 1:
                    batch_count = math.ceil(batch_bytes / self._byte_budget)
                    pending.extendleft(reversed(split_by_tokens(indices, byte_counts, batch_count)))
                    continue
                try:
                    decoded = decode(self.model.pack_source(sources[indices]), indices)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error) or len(indices) == 1:
                        raise
                    self.search.workspace.clear()
                    self._byte_budget = math.ceil(batch_bytes / 2)
                    pending.appendleft(indices)
                    continue
                for index, result in zip(indices, decoded, strict=True):
                    results[index] = result
        return results

    def search_ids(
        self, sources: PackedSequences, n_best: int = 1, noise: float = 0.0
    ) -> list[list[Hypothesis]]:
        """Return up to `n_best` hypotheses per source. `noise` is that of `Model.encode`."""
        search = self.search._replace(n_best=n_best)

        def decode(batch: PackedTokens, indices: np.ndarray) -> list[list[Hypothesis]]:
            max_lengths = self.get_max_lengths(sources.lengths[indices])
            return self.model.search(self.model.encode(batch, noise), max_lengths, search)

        return self._map_batches(sources, search.beam_size, decode)

    def translate_ids(self, sources: PackedSequences, noise: float = 0.0) -> list[list[int]]:
        return [hypotheses[0].ids for hypotheses in self.search_ids(sources, noise=noise)]

    def sample_ids(
        self, sources: PackedSequences, count: int, temperature: float, rng: np.random.Generator
    ) -> list[list[list[int]]]:
        """Return `count` sampled translations per source."""
        search = self.search._replace(beam_size=count, n_best=count)

        def decode(batch: PackedTokens, indices: np.ndarray) -> list[list[list[int]]]:
            lengths = self.get_max_lengths(sources.lengths[indices])
            return self.model.sample(self.model.encode(batch), lengths, search, temperature, rng)

        return self._map_batches(sources, count, decode)

    def compute_log_probs(self, sources: PackedSequences, targets: PackedSequences) -> np.ndarray:
        """Return log p(target | source) of each pair; for Mask-Predict, with all tokens masked."""
        model = self.model

        def decode(batch: PackedTokens, indices: np.ndarray) -> list[float]:
            sequences = targets[indices]
            y = model.pack_target(sequences)
            hidden = model.decode(model.encode(batch), y)
            losses = linear_cross_entropy(
                hidden, model.output_weight, y.labels, bias=model.output_bias, reduction="none"
            )
            return list(-np.add.reduceat(losses.cpu().numpy(), sequences.offsets[:-1]))

        return np.array(self._map_batches(sources, 4, decode))

    def count_tokens(self, texts: list[str]) -> list[int]:
        return list(map(len, self.tokenizer.tokenize(texts, self.source_side)))

    def find_unknown_characters(self, characters: list[str]) -> list[str]:
        encoded = self.tokenizer.tokenize(characters, self.source_side)
        unknown_ids = set(self.unknown_ids)
        pairs = zip(characters, encoded, strict=True)
        return [char for char, ids in pairs if not unknown_ids.isdisjoint(ids)]

    def generate_candidates(self, texts: list[str], count: int) -> list[list[Candidate]]:
        special_tokens = self.tokenizer.special_tokens[self.source_side]
        # A retry's masks can make a text longer than the model's position embeddings.
        limit = self.model.max_source_length - special_tokens.size
        encoded = self.tokenizer.tokenize(texts, self.source_side)
        sources = PackedSequences.from_lists([special_tokens.wrap(ids[:limit]) for ids in encoded])
        results = self.search_ids(sources, min(count, self.search.beam_size))
        decoded = iter(self.tokenizer.decode([ids for n_best in results for _, ids in n_best]))
        max_lengths = self.get_max_lengths(sources.lengths)
        max_lengths[[len(ids) > limit for ids in encoded]] = 0  # these count as truncated
        unk_id = self.tokenizer.unk_id
        return [
            [
                Candidate(next(decoded), float(score), len(ids) + 1 >= max_length, unk_id in ids)
                for score, ids in n_best
            ]
            for n_best, max_length in zip(results, max_lengths.tolist(), strict=True)
        ]
