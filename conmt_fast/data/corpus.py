"""Token id sequences, concatenated in memory or memory-mapped from files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from conmt_fast.runtime.errors import CorruptFileError

_INT32 = np.dtype("<i4")


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of every `arange(start, start + length)`."""
    offsets = compute_offsets(lengths)
    indices = (starts - offsets[:-1]).repeat(lengths)
    indices += np.arange(offsets[-1])
    return indices


def append_int32(path: Path, values: np.ndarray | Sequence[int]) -> None:
    with path.open("ab") as file:
        file.write(np.asarray(values, _INT32).tobytes())


def map_int32(path: Path) -> np.ndarray:
    if not path.is_file() or path.stat().st_size % _INT32.itemsize:
        raise CorruptFileError(path)
    count = path.stat().st_size // _INT32.itemsize
    return np.asarray(np.memmap(path, _INT32, "r", shape=count)) if count else np.zeros(0, _INT32)


@dataclass(frozen=True)
class PackedSequences:
    ids: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> Self:
        ids = np.fromiter(chain.from_iterable(sequences), _INT32)
        return cls(ids, np.fromiter(map(len, sequences), _INT32))

    @classmethod
    def concatenate(cls, chunks: Sequence["PackedSequences"]) -> Self:
        ids = np.concatenate([chunk.ids for chunk in chunks])
        return cls(ids, np.concatenate([chunk.lengths for chunk in chunks]))

    @classmethod
    def load(cls, path_prefix: Path) -> Self:
        ids = map_int32(Path(f"{path_prefix}.ids"))
        sequences = cls(ids, map_int32(Path(f"{path_prefix}.lengths")))
        if sequences.lengths.min(initial=0) < 0 or sequences.offsets[-1] != len(ids):
            raise CorruptFileError(f"{path_prefix}.ids or {path_prefix}.lengths")
        return sequences

    def validate_ids(self, path_prefix: Path, vocab_size: int) -> Self:
        """Return `self`, or raise `CorruptFileError` if an id is outside [0, vocab_size)."""
        # Negative ids are large when viewed as unsigned, so one pass checks both bounds.
        if self.ids.view("<u4").max(initial=0) >= vocab_size:
            raise CorruptFileError(f"{path_prefix}.ids")
        return self

    def append_to(self, path_prefix: Path) -> None:
        append_int32(Path(f"{path_prefix}.ids"), self.ids)
        append_int32(Path(f"{path_prefix}.lengths"), self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        return compute_offsets(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: np.ndarray | slice) -> "PackedSequences":
        lengths = self.lengths[indices]
        token_indices = concatenate_ranges(self.offsets[:-1][indices], lengths)
        return PackedSequences(self.ids[token_indices], lengths)

    def __add__(self, other: "PackedSequences") -> "PackedSequences":
        return PackedSequences.concatenate([self, other])

    def view(self, start: int, stop: int) -> "PackedSequences":
        """Return the sequences in [start, stop) without copying them."""
        ids = self.ids[self.offsets[start] : self.offsets[stop]]
        return PackedSequences(ids, self.lengths[start:stop])

    def prepend(self, tag: tuple[int, ...]) -> "PackedSequences":
        """Return the sequences with the ids of `tag` before each."""
        if not tag:
            return self
        ids = np.insert(self.ids, self.offsets[:-1].repeat(len(tag)), tag * len(self))
        return PackedSequences(ids, self.lengths + len(tag))

    def equals(self, other: "PackedSequences") -> np.ndarray:
        """Return whether each sequence equals that of `other` at the same index."""
        is_equal = self.lengths == other.lengths
        indices = np.flatnonzero(is_equal)
        differs = self[indices].ids != other[indices].ids
        is_equal[indices.repeat(self.lengths[indices])[differs]] = False
        return is_equal

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise(self.offsets.tolist())]


class ParaphrasePool:
    """The paraphrases of all training pairs: `counts[i]` consecutive sentences for pair i."""

    def __init__(self, sentences: PackedSequences, counts: np.ndarray) -> None:
        self.sentences = sentences
        self.counts = counts
        self.offsets = compute_offsets(counts)

    @classmethod
    def load(cls, path_prefix: Path, pair_count: int) -> Self:
        path = Path(f"{path_prefix}.counts")
        pool = cls(PackedSequences.load(path_prefix), map_int32(path))
        is_complete = len(pool.counts) == pair_count and pool.offsets[-1] == len(pool.sentences)
        if not is_complete or pool.counts.min() < 0:
            raise CorruptFileError(path)
        return pool

    def view(self, start: int, stop: int) -> "ParaphrasePool":
        sentences = self.sentences.view(self.offsets[start], self.offsets[stop])
        return ParaphrasePool(sentences, self.counts[start:stop])

    @staticmethod
    def append(path_prefix: Path, groups: Sequence[Sequence[Sequence[int]]]) -> None:
        PackedSequences.from_lists(list(chain.from_iterable(groups))).append_to(path_prefix)
        append_int32(Path(f"{path_prefix}.counts"), [len(group) for group in groups])


class ParallelCorpus(NamedTuple):
    source: PackedSequences
    target: PackedSequences
    pool: ParaphrasePool | None = None
    # The original model's last decoder state for each target token, as pairs of fp16 in int32.
    teacher_states: PackedSequences | None = None

    @classmethod
    def load(cls, path_prefix: Path) -> Self:
        source = PackedSequences.load(Path(f"{path_prefix}.source"))
        target = PackedSequences.load(Path(f"{path_prefix}.target"))
        if len(source) != len(target) or not len(source):
            raise CorruptFileError(f"{path_prefix}.source.* or {path_prefix}.target.*")
        return cls(source, target)

    def view(self, start: int, stop: int) -> "ParallelCorpus":
        pool = self.pool and self.pool.view(start, stop)
        states = self.teacher_states and self.teacher_states.view(start, stop)
        source, target = self.source.view(start, stop), self.target.view(start, stop)
        return ParallelCorpus(source, target, pool, states)

    def swap_sides(self) -> "ParallelCorpus":
        return ParallelCorpus(self.target, self.source)
