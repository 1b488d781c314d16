"""Selection of validation pairs that have no duplicate in the training data."""

import heapq
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conmt_fast.data.corpus import PackedSequences, compute_offsets
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.statistics import CorpusStatistics
from conmt_fast.data.tokenizers.base import SOURCE, SpecialTokens, Tokenizer
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import replace_special_spaces

_CANDIDATES_PER_STRATUM = 4
_CHUNK_SIZE = 10_000


class NumberedPair(NamedTuple):
    line: int  # zero-based, consecutive across corpora
    source: str
    target: str

    @property
    def has_text(self) -> bool:
        return bool(self.source and self.target)


type PairReader = Callable[[], Iterator[NumberedPair]]


def _hash_sources(path_prefix: Path, special_tokens: SpecialTokens) -> Iterator[int]:
    """Hash without the special tokens, since language codes may differ between runs."""
    sources = PackedSequences.load(path_prefix)
    prefix, suffix = special_tokens
    for start in range(0, len(sources), _CHUNK_SIZE):
        for ids in sources[start : start + _CHUNK_SIZE].tolist():
            yield hash(tuple(ids[len(prefix) : len(ids) - len(suffix)]))


class SourceIndex:
    """The hashes of encoded sources. All `corpora` must have the vocabulary of `tokenizer`."""

    def __init__(self, tokenizer: Tokenizer, corpora: Iterable[tuple[Path, SpecialTokens]]) -> None:
        self._tokenizer = tokenizer
        hashes = chain.from_iterable(_hash_sources(*corpus) for corpus in corpora)
        self._hashes = np.sort(np.fromiter(hashes, np.int64))

    def contains(self, sources: list[str]) -> np.ndarray:
        if len(self._hashes) == 0:
            return np.zeros(len(sources), bool)
        encoded = self._tokenizer.tokenize(sources, SOURCE)
        hashes = np.array([hash(tuple(ids)) for ids in encoded], np.int64)
        return self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes


class TrainingHistory(NamedTuple):
    """The data of the run that --init names, and of its ancestors."""

    name: str
    sources: SourceIndex
    validation_path: Path | None  # its valid.tsv, if that has the same corpus count


def get_duplicate_key(sentence: str) -> str:
    """Return a key that ignores case and final punctuation."""
    return replace_special_spaces(sentence).casefold().rstrip(" .!?。！？")


class HeldOutSet:
    """Validation pairs. A duplicate has the same source or, if `by_target`, the same target."""

    def __init__(self, pairs: Iterable[NumberedPair], by_target: bool) -> None:
        self.pairs = sorted(set(pairs))
        self.target_keys = {get_duplicate_key(pair.target) for pair in self.pairs}
        self._source_keys = {get_duplicate_key(pair.source) for pair in self.pairs}
        self._by_target = by_target

    def has_duplicate(self, pair: NumberedPair) -> bool:
        if get_duplicate_key(pair.source) in self._source_keys:
            return True
        return self._by_target and get_duplicate_key(pair.target) in self.target_keys


def select_held_out(
    read: PairReader, name: str, statistics: CorpusStatistics, history: TrainingHistory | None
) -> HeldOutSet:
    """Select one pair from each of equal strata of the input `name`, independently of the seed."""
    pair_count = statistics.pair_count
    count = min(max(pair_count // 50, min(100, pair_count // 10), 1), 2000)
    offsets = compute_offsets(np.array(statistics.train_lines))
    is_unseen = np.ones(offsets[-1], bool)
    unseen_count = pair_count
    if history is not None:
        for chunk in batched(read(), _CHUNK_SIZE):
            is_seen = history.sources.contains([pair.source for pair in chunk])
            has_text = np.array([pair.has_text for pair in chunk])
            is_unseen[[pair.line for pair in chunk]] = has_text & ~is_seen
        unseen_count = int(is_unseen.sum())
        inherited = _read_inherited_pairs(history, offsets) if unseen_count < count else []
        if len(inherited) > unseen_count:
            logger.info(f"--init {history.name} was trained on this text; using its validation set")
            return HeldOutSet(inherited, by_target=False)
        if unseen_count == 0:
            raise UserError(f"--init {history.name} was trained on all these pairs; add --valid")
    count = min(count, unseen_count)

    counter = _DuplicateCounter()
    unseen_pairs = (pair for pair in counter.scan(read()) if is_unseen[pair.line])
    strata = batched(unseen_pairs, unseen_count // count)
    candidates = list(map(_select_candidates, strata))[:count]
    # The maximum number of training pairs to remove, including the duplicates.
    corpus_count = len(statistics.train_lines)
    budget = min(max(2 * count * corpus_count, pair_count // 10), pair_count // 2)
    selected = counter.select_rarest(candidates, budget, by_target=True)
    by_source = counter.select_rarest(candidates, budget, by_target=False)
    by_source = by_source or counter.select_rarest(candidates, pair_count - 1, by_target=False)[:1]
    if not by_source:
        raise UserError(f"{name} has one source, so none can be held out; add more text")
    if 4 * len(selected) < len(by_source):  # few targets, each with many sources
        return HeldOutSet(by_source, by_target=False)
    if corpus_count > 1:
        others = (pair for pair in read() if pair.has_text and is_unseen[pair.line])
        selected = _extend_to_all_corpora(selected, others, offsets)
    return HeldOutSet(selected, by_target=True)


def _read_inherited_pairs(history: TrainingHistory, offsets: np.ndarray) -> list[NumberedPair]:
    """Return the parent's unseen validation pairs, each with its corpus's first line index."""
    if history.validation_path is None:
        return []
    rows = (line.split("\t") for line in read_lines(history.validation_path))
    pairs = [NumberedPair(int(offsets[int(i)]), source, target) for source, target, i in rows]
    pairs = [pair for pair in pairs if pair.has_text]  # a run of source text has no targets
    return list(compress(pairs, ~history.sources.contains([pair.source for pair in pairs])))


def _extend_to_all_corpora(
    selected: list[NumberedPair], pairs: Iterable[NumberedPair], offsets: np.ndarray
) -> list[NumberedPair]:
    """Return one pair per corpus for each target of `selected`."""
    target_keys = {get_duplicate_key(pair.target) for pair in selected}
    first_pairs: dict[tuple[int, str], NumberedPair] = {}
    for pair in chain(selected, pairs):
        if (key := get_duplicate_key(pair.target)) in target_keys:
            first_pairs.setdefault((int(offsets.searchsorted(pair.line, "right")), key), pair)
    return list(first_pairs.values())


def _hash_source(pair: NumberedPair) -> int:
    return zlib.crc32(pair.source.encode())


def _hash_duplicate_key(sentence: str) -> int:
    return zlib.crc32(get_duplicate_key(sentence).encode())


def _select_candidates(stratum: Sequence[NumberedPair]) -> list[NumberedPair]:
    distinct = {pair.source: pair for pair in reversed(stratum)}
    return heapq.nsmallest(_CANDIDATES_PER_STRATUM, distinct.values(), key=_hash_source)


def _count_occurrences(sorted_hashes: Sequence[int], sentence: str) -> int:
    value = _hash_duplicate_key(sentence)
    return bisect_right(sorted_hashes, value) - bisect_left(sorted_hashes, value)


class _DuplicateCounter:
    """Counts each source and target by its hash. A collision only overestimates a count."""

    def __init__(self) -> None:
        self._source_hashes = array("I")
        self._target_hashes = array("I")

    def scan(self, pairs: Iterable[NumberedPair]) -> Iterator[NumberedPair]:
        """Count and yield the pairs with text. The counts are valid after the last one."""
        for pair in pairs:
            if pair.has_text:
                self._source_hashes.append(_hash_duplicate_key(pair.source))
                self._target_hashes.append(_hash_duplicate_key(pair.target))
                yield pair
        for hashes in (self._source_hashes, self._target_hashes):
            np.asarray(hashes).sort()  # in place

    def select_rarest(
        self, candidates: list[list[NumberedPair]], budget: int, by_target: bool
    ) -> list[NumberedPair]:
        """Select each group's rarest pair, up to `budget` occurrences in total."""

        def get_cost(pair: NumberedPair) -> int:
            target_count = _count_occurrences(self._target_hashes, pair.target) if by_target else 0
            return max(_count_occurrences(self._source_hashes, pair.source), target_count)

        rarest = (min(group, key=get_cost) for group in candidates)
        distinct = {get_duplicate_key(pair.source): pair for pair in rarest}
        pairs = sorted(distinct.values(), key=lambda pair: (get_cost(pair), _hash_source(pair)))
        return list(compress(pairs, np.cumsum(list(map(get_cost, pairs))) <= budget))
