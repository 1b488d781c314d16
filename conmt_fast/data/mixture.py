"""Weighted corpora as one training set, and its split into batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conmt_fast.data.corpus import PackedSequences, ParallelCorpus, compute_offsets
from conmt_fast.runtime.seeding import create_numpy_rng

# Lengths within a batch differ by up to this factor, so that no batch has a single length.
_LENGTH_JITTER = 1.5

type Perturb = Callable[..., PackedSequences]


class WeightedCorpus(NamedTuple):
    corpus: ParallelCorpus
    repeats: float = 1.0  # occurrences of each pair per epoch
    tag: tuple[int, ...] = ()  # ids prepended to each source


def compute_sampling_weights(sizes: Sequence[int], temperature: float) -> list[float]:
    """Return the repeats that sample each corpus ∝ size^(1/temperature), at the same epoch size."""
    weights = np.array(sizes) ** (1 / temperature) * np.sign(sizes)
    return (weights / weights.sum() * sum(sizes) / np.maximum(sizes, 1)).round(9).tolist()


class CorpusMixture:
    """Pairs are indexed consecutively across `corpora`. Methods take ascending `indices`."""

    def __init__(self, *corpora: WeightedCorpus) -> None:
        self.corpora = corpora
        self._offsets = compute_offsets(np.array([len(c.corpus.target) for c in corpora]))
        self._sample_counts = [round(c.repeats * len(c.corpus.target)) for c in corpora]
        self.target_lengths = np.concatenate([c.corpus.target.lengths for c in corpora])
        self.epoch_pair_count = sum(self._sample_counts)
        self.epoch_token_count = round(sum(c.repeats * len(c.corpus.target.ids) for c in corpora))

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Return each pair's index `repeats` times, with stochastic rounding."""
        chunks = []
        sizes = np.diff(self._offsets).tolist()
        for offset, size, count in zip(self._offsets, sizes, self._sample_counts, strict=False):
            copy_count, remainder = divmod(count, max(size, 1))
            chunks += [offset + np.arange(size)] * copy_count
            chunks.append(offset + rng.choice(size, remainder, replace=False))
        return np.concatenate(chunks)

    def _partition(self, indices: np.ndarray) -> Iterator[tuple[WeightedCorpus, np.ndarray, slice]]:
        """Yield each corpus, its local indices, and their slice of `indices`."""
        bounds = np.searchsorted(indices, self._offsets)
        spans = map(slice, bounds, bounds[1:])
        for corpus, offset, span in zip(self.corpora, self._offsets, spans, strict=False):
            yield corpus, indices[span] - offset, span

    def get_sources(self, indices: np.ndarray, perturb: Perturb = lambda x: x) -> PackedSequences:
        """Return `perturb(sources)`, after each corpus's tag."""
        partitions = self._partition(indices)
        chunks = [perturb(c.corpus.source[local]).prepend(c.tag) for c, local, _ in partitions]
        return PackedSequences.concatenate(chunks)

    def get_targets(self, indices: np.ndarray) -> PackedSequences:
        chunks = [c.corpus.target[local] for c, local, _ in self._partition(indices)]
        return PackedSequences.concatenate(chunks)

    def get_teacher_states(self, indices: np.ndarray) -> np.ndarray:
        """Return one row for each target token."""
        partitions = ((c.corpus.teacher_states, local) for c, local, _ in self._partition(indices))
        chunks = [states[local].ids for states, local in partitions if states is not None]
        return np.concatenate(chunks).reshape(self.target_lengths[indices].sum(), -1)

    def get_paraphrases(
        self,
        indices: np.ndarray,
        draws: np.ndarray,
        other_draws: np.ndarray | None = None,
        perturb: Perturb = lambda paraphrases, sources: paraphrases,
    ) -> PackedSequences:
        """Return paraphrase `draws[i]` of pair `indices[i]`, modulo its paraphrase count.

        `other_draws` selects a different paraphrase instead. The source replaces a missing one.
        """
        chunks = []
        for ((source, _, pool, _), _, tag), local, span in self._partition(indices):
            sources = source[local]
            if pool is None:
                paraphrases = sources
            elif other_draws is None:
                paraphrases = pool.sentences[pool.offsets[local] + draws[span] % pool.counts[local]]
            else:
                counts = pool.counts[local]
                choices = (draws[span] + 1 + other_draws[span] % np.maximum(counts - 1, 1)) % counts
                variants = pool.sentences[pool.offsets[local] + choices] + sources
                paraphrases = variants[np.arange(len(local)) + np.where(counts > 1, 0, len(local))]
            chunks.append(perturb(paraphrases, sources).prepend(tag))
        return PackedSequences.concatenate(chunks)


def split_by_tokens(indices: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Split `indices` into at most `count` nonempty chunks of nearly equal token counts."""
    count = min(count, len(indices))
    ends = np.cumsum(lengths[indices], dtype=np.int64)
    ordinals = np.arange(1, count)
    bounds = np.searchsorted(ends, ends[-1] * ordinals / count, side="right")
    # The bounds must increase strictly, and leave a sequence for every later chunk.
    bounds = np.maximum.accumulate((bounds - ordinals).clip(0, len(indices) - count)) + ordinals
    return np.split(indices, bounds)


def batch_by_length(lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Return all indices, sorted by length, in batches of about `batch_tokens` tokens."""
    count = -(-int(lengths.sum(dtype=np.int64)) // batch_tokens)
    return split_by_tokens(np.argsort(lengths, kind="stable"), lengths, count) if count else []


class BatchSampler:
    """Maps a step to the pair indices of its update, as a pure function of `key`."""

    def __init__(self, data: CorpusMixture, batch_tokens: int, *key: int | str) -> None:
        self._data = data
        self._key = key
        batch_count = -(-data.epoch_token_count // batch_tokens)
        self.steps_per_epoch = min(batch_count, data.epoch_pair_count)
        self._epoch = -1
        self._batches: list[np.ndarray] = []

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            rng = create_numpy_rng(*self._key, "epoch", epoch)
            lengths = self._data.target_lengths
            indices = self._data.sample_epoch(rng)
            order = np.argsort(lengths[indices] * rng.uniform(1, _LENGTH_JITTER, len(indices)))
            batches = split_by_tokens(indices[order], lengths, self.steps_per_epoch)
            self._epoch = epoch
            self._batches = [batches[i] for i in rng.permutation(len(batches))]
        return self._batches[batch_index]
