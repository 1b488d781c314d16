"""Builds the paraphrase pool from the user's paraphrases, same-target sources and a sampler."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, islice, repeat
from pathlib import Path

import numpy as np

from conmt_fast.data.corpus import (
    PackedSequences,
    ParaphrasePool,
    append_int32,
    concatenate_ranges,
    map_int32,
)
from conmt_fast.data.dataset import EncodedDataset
from conmt_fast.data.readers.corpora import read_paraphrases
from conmt_fast.data.tokenizers.base import SOURCE, TARGET
from conmt_fast.runtime import distributed
from conmt_fast.runtime.errors import CorruptFileError, UserError
from conmt_fast.runtime.seeding import create_numpy_rng, seed_torch
from conmt_fast.runtime.shards import SHARD_LINES, append_once, write_in_shards
from conmt_fast.text.normalization import normalize_text

_HASH_CHUNK_SIZE = 100_000
_DONE_FILE = "pool.done"
_MISSING_FILE = "pool.lacking"  # int32 indices of the pairs with too few paraphrases
Groups = list[list[str]]  # the paraphrases of each pair
LineGroups = Iterator[list[str]]  # the paraphrases of each input line, including dropped lines
# (sources, targets, paraphrase count per source, rng) -> paraphrases
Sampler = Callable[[list[str], list[str], list[int], np.random.Generator], Groups]


def _hash_sequences(sequences: PackedSequences) -> np.ndarray:
    lengths = sequences.lengths
    factors = np.random.default_rng(0).integers(2**64, size=lengths.max(), dtype=np.uint64)
    positions = concatenate_ranges(np.zeros(len(lengths), np.int64), lengths)
    terms = (sequences.ids.astype(np.uint64) + 1) * factors[positions]
    return np.add.reduceat(terms, sequences.offsets[:-1])


class SameTargetIndex:
    def __init__(self, targets: PackedSequences) -> None:
        starts = range(0, len(targets), _HASH_CHUNK_SIZE)
        chunks = (targets[start : start + _HASH_CHUNK_SIZE] for start in starts)
        hashes = np.concatenate([_hash_sequences(chunk) for chunk in chunks])
        self._order = hashes.argsort(kind="stable")
        self._ranks = self._order.argsort()
        sorted_hashes = hashes[self._order]
        self._starts = sorted_hashes.searchsorted(hashes)
        self._ends = sorted_hashes.searchsorted(hashes, "right")

    def find_pairs(self, index: int, limit: int) -> np.ndarray:
        """Return the next `limit` other pairs with the target of pair `index`, in cyclic order."""
        start = self._starts[index]
        size = self._ends[index] - start
        steps = np.arange(1, min(size, limit + 1))
        return self._order[start + (self._ranks[index] - start + steps) % size]


@dataclass
class PoolBuilder:
    dataset: EncodedDataset
    pool_size: int  # paraphrases per pair
    max_length: int
    seed: int

    @cached_property
    def _same_target_index(self) -> SameTargetIndex:
        return SameTargetIndex(self.dataset.train.target)

    def read_user_paraphrases(self) -> LineGroups:
        path = self.dataset.directory / "given.jsonl"
        empty_groups: LineGroups = map(list, repeat((), self.dataset.line_count))
        return self.read_paraphrases(path) if path.exists() else empty_groups

    def read_paraphrases(self, path: Path) -> LineGroups:
        """Yield the lists in `path`. Raise `CorruptFileError` unless each input line has one."""
        line_count = 0
        for line_count, group in enumerate(read_paraphrases(path), start=1):
            if line_count > self.dataset.line_count:
                break
            yield group
        if line_count != self.dataset.line_count:
            raise CorruptFileError(path)

    def decode_sentences(self, side: int, indices: np.ndarray) -> list[str]:
        sentences = (self.dataset.train.source, self.dataset.train.target)[side]
        return self.dataset.tokenizer.decode(sentences[indices].tolist())

    def _drop_invalid(self, groups: Groups) -> Groups:
        """Return `groups` without the paraphrases that are empty or exceed `max_length`."""
        encoded = self.dataset.tokenizer.encode([text for group in groups for text in group])
        fits = (len(ids) <= self.max_length for ids in encoded)
        return [[text for text in group if next(fits) and text] for group in groups]

    def _add_same_target_sources(self, indices: np.ndarray, given: Groups) -> Groups:
        groups = self._drop_invalid(given)
        for index, group in zip(indices, groups, strict=True):
            matches = self._same_target_index.find_pairs(index, 4 * self.pool_size)
            if len(matches) and len(group) < self.pool_size:
                source, *others = self.decode_sentences(SOURCE, np.append(index, matches))
                new = [text for text in dict.fromkeys(others) if text not in (source, *group)]
                group += new[: self.pool_size - len(group)]
        return groups

    def _locate_pairs(self, shard_index: int, line_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the pairs in a shard, and their line offsets within that shard."""
        start = shard_index * SHARD_LINES
        indices = np.arange(*self.dataset.pair_lines.searchsorted([start, start + line_count]))
        return indices, self.dataset.pair_lines[indices] - start

    def needs_sampler(self, known: LineGroups, pair_mask: np.ndarray) -> bool:
        """Return whether a pair in `pair_mask` has too few paraphrases without a sampler."""
        for shard_index, shard in enumerate(batched(known, SHARD_LINES)):
            indices, offsets = self._locate_pairs(shard_index, len(shard))
            mask = pair_mask[indices]
            groups = self._add_same_target_sources(indices[mask], [shard[i] for i in offsets[mask]])
            if any(len(group) < self.pool_size for group in groups):
                return True
        return False

    def complete_groups(
        self, indices: np.ndarray, given: Groups, samplers: Sequence[Sampler], key: int
    ) -> Groups:
        """Extend `given` to `pool_size` per pair. `samplers` has one per corpus, or is empty."""
        groups = self._add_same_target_sources(indices, given)
        missing_counts = self.pool_size - np.fromiter(map(len, groups), int)
        corpus_indices = self.dataset.train_bounds.searchsorted(indices, "right") - 1
        seed_torch(self.seed, "equivalents", key)
        rng = create_numpy_rng(self.seed, "equivalents", key)
        for corpus_index, sampler in enumerate(samplers):
            rows = np.flatnonzero((missing_counts > 0) & (corpus_indices == corpus_index))
            if not len(rows):
                continue
            sources, targets = (self.decode_sentences(s, indices[rows]) for s in (SOURCE, TARGET))
            output = sampler(list(sources), targets, missing_counts[rows].tolist(), rng)
            sampled = self._drop_invalid(validate_sampler_output(output, len(rows)))
            for row, source, new in zip(rows, sources, sampled, strict=True):
                # The source replaces each paraphrase that is missing, empty or too long.
                groups[row] += (new + [source] * self.pool_size)[: missing_counts[row]]
        return groups

    def write_paraphrases(
        self, path: Path, known: LineGroups, pair_mask: np.ndarray, samplers: Sequence[Sampler]
    ) -> None:
        """Write `known` to `path` as JSON lines, completing the pairs in `pair_mask`."""

        def format_shard(shard_index: int, shard: Sequence[list[str]]) -> Iterator[str]:
            indices, offsets = self._locate_pairs(shard_index, len(shard))
            mask = pair_mask[indices]
            given = [shard[i] for i in offsets[mask]]
            groups = self.complete_groups(indices[mask], given, samplers, shard_index)
            groups += self._drop_invalid([shard[i] for i in offsets[~mask]])
            updated = dict(zip([*offsets[mask], *offsets[~mask]], groups, strict=True))
            return (json.dumps(updated.get(i, g), ensure_ascii=False) for i, g in enumerate(shard))

        write_in_shards(path, batched(known, SHARD_LINES), self.dataset.line_count, format_shard)

    def select_pairs(self, lines: LineGroups, indices: np.ndarray) -> Iterator[list[str]]:
        """Yield the groups of the pairs at `indices`, in ascending order."""
        line_mask = np.zeros(self.dataset.line_count, dtype=bool)
        line_mask[self.dataset.pair_lines[indices]] = True
        return (group for group, is_selected in zip(lines, line_mask, strict=True) if is_selected)

    def find_missing(self, path: Path) -> np.ndarray:
        """Return a mask of the pairs that have fewer than `pool_size` paraphrases in `path`."""
        pair_count = len(self.dataset.pair_lines)
        if not distributed.run_on_main_rank(path.exists):
            return np.ones(pair_count, dtype=bool)
        self.load_encoded(path)
        missing = self.dataset.directory / _MISSING_FILE
        return np.isin(np.arange(pair_count), map_int32(missing) if missing.exists() else [])

    def load_encoded(self, path: Path) -> ParaphrasePool:
        """Return the paraphrases in `path` as memory-mapped token ids, encoding them only once."""
        dataset = self.dataset
        path_prefix = dataset.directory / "pool"
        pair_count = len(dataset.pair_lines)

        def encode_pool() -> None:
            groups = self.select_pairs(self.read_paraphrases(path), np.arange(pair_count))
            for shard_index, shard in enumerate(batched(groups, SHARD_LINES)):
                start = shard_index * SHARD_LINES
                sizes = np.fromiter(map(len, shard), int)
                missing = start + np.flatnonzero(sizes < self.pool_size)
                append_int32(dataset.directory / _MISSING_FILE, missing.tolist())
                ids = iter(dataset.tokenizer.encode([text for group in shard for text in group]))
                # A pair without paraphrases gets its source, so that every pair can be batched.
                sources = iter(dataset.train.source[start + np.flatnonzero(sizes == 0)].tolist())
                encoded = [list(islice(ids, len(group))) or [next(sources)] for group in shard]
                ParaphrasePool.append(path_prefix, encoded)

        append_once(path_prefix, dataset.directory / _DONE_FILE, encode_pool)
        pool = ParaphrasePool.load(path_prefix, pair_count)
        pool.sentences.validate_ids(path_prefix, len(dataset.tokenizer))
        return pool

    def invalidate_encoded(self) -> None:
        (self.dataset.directory / _DONE_FILE).unlink(missing_ok=True)


def is_pool_complete(data_directory: Path) -> bool:
    path = data_directory / _MISSING_FILE
    return (data_directory / _DONE_FILE).exists() and not (path.exists() and path.stat().st_size)


def validate_sampler_output(output: object, count: int) -> Groups:
    if isinstance(output, list) and len(output) == count:
        is_nested = all(isinstance(group, list | tuple) for group in output)
        if is_nested and all(isinstance(text, str) for group in output for text in group):
            return [[normalize_text(text) for text in group] for group in output]
    raise UserError(f"--sampler must return a list of strings for each of the {count} sources")
