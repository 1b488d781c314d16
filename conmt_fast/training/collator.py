"""Builds training batches on the host: sampling of paraphrases, perturbation and packing."""

import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from conmt_fast.data import tokens
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.mixture import BatchSampler, CorpusMixture, split_by_tokens
from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.models.base import Model
from conmt_fast.runtime import distributed
from conmt_fast.runtime.seeding import create_numpy_rng, create_python_rng
from conmt_fast.text.corrections import Corrector
from conmt_fast.text.typing_errors import TypingErrors, perturb_for_training
from conmt_fast.training.batch import Batch, BatchRequirements, ReconstructionBatch

_DRAW_RANGE = 1 << 30  # large enough for a draw to be uniform modulo a pool size
_INNER_CAPACITY_FACTOR = 1.125  # an inner step's row count divided by its mean token count

type _SharedMasks = tuple[np.ndarray, np.ndarray]


class Perturber(NamedTuple):
    tokenizer: Tokenizer
    names: Collection[str]
    max_length: int
    source_rate: float = 0.0  # the fraction of the sources x that are perturbed
    paraphrase_rate: float = 0.0
    language: str | None = None  # the sources' base code, if they have a single known one
    typing_errors: TypingErrors | None = None
    corrector: Corrector | None = None  # the model learns only what this leaves

    def perturb_text(self, text: str, rng: Random) -> str:
        text = perturb_for_training(text, self.names, rng, self.language, self.typing_errors)
        return text if self.corrector is None else self.corrector.correct(text)

    def perturb_sources(self, rng: Random, sources: PackedSequences) -> PackedSequences:
        if not self.source_rate:
            return sources
        return self._perturb(sources, _draw_mask(len(sources), self.source_rate, rng), rng)

    def perturb_paraphrases(
        self, rng: Random, paraphrases: PackedSequences, sources: PackedSequences
    ) -> PackedSequences:
        """A paraphrase equal to its source has no training signal, so it is always perturbed."""
        if not self.paraphrase_rate:
            return paraphrases
        mask = _draw_mask(len(paraphrases), self.paraphrase_rate, rng) | paraphrases.equals(sources)
        return self._perturb(paraphrases, mask, rng)

    def _perturb(self, original: PackedSequences, mask: np.ndarray, rng: Random) -> PackedSequences:
        """Perturb the sequences in `mask`, except those that would exceed `max_length`."""
        indices = np.flatnonzero(mask)
        texts = self.tokenizer.decode_packed(original[indices])
        texts = [self.perturb_text(text, rng) for text in texts]
        perturbed = self.tokenizer.encode_packed(texts)
        accepted = np.flatnonzero(perturbed.lengths <= self.max_length)
        selection = np.arange(len(original))
        selection[indices[accepted]] = len(original) + accepted
        return (original + perturbed)[selection]


def _draw_mask(count: int, rate: float, rng: Random) -> np.ndarray:
    return np.array([rng.random() for _ in range(count)]) < rate


class _InnerSample(NamedTuple):
    x: PackedSequences
    y: PackedSequences
    a: PackedSequences  # xᵢ
    b: PackedSequences  # xⱼ, or x where the pool has a single paraphrase


class Collator:
    """Holds the data and the shapes of a stage's batches, of about `token_count` target tokens."""

    def __init__(
        self,
        data: CorpusMixture,
        model: Model,
        requirements: BatchRequirements,
        token_count: float,
        perturber: Perturber | None = None,
    ) -> None:
        self.data = data
        self.requirements = requirements
        self.perturber = perturber
        # No reference to `model` is kept, since workers receive a pickled collator.
        target = next(entry.corpus.target for entry in data.corpora if len(entry.corpus.target))
        self.target_collator = model.get_target_collator(int(target.ids[-1]))
        self.device = model.output_weight.device
        self.get_row_count: Callable[[int], int] = partial(
            tokens.pad_token_count, device=self.device
        )

        # Inner steps on a fraction of the batch all have one shape, so they add no CUDA graphs.
        self.inner_batch_count = round(1 / requirements.inner_fraction)
        inner_tokens = _INNER_CAPACITY_FACTOR * token_count / self.inner_batch_count
        source_tokens = sum(entry.repeats * len(entry.corpus.source.ids) for entry in data.corpora)
        source_ratio = source_tokens / max(data.epoch_token_count, 1)
        self.inner_source_capacity = tokens.round_up(math.ceil(inner_tokens * source_ratio), 32)
        self.inner_target_capacity = tokens.round_up(math.ceil(inner_tokens), 32)

    @cached_property
    def paraphrase_length_ratio(self) -> float:
        """The paraphrase tokens per source token, which perturbations increase."""
        if not self.requirements.paraphrase or self.perturber is None:
            return 1.0
        pair_count = len(self.data.target_lengths)
        indices = np.arange(0, pair_count, math.ceil(pair_count / 2000))
        sample = MicroBatchSample(self, indices, ("growth",), epoch=0)
        return len(sample.paraphrases.ids) / len(sample.x.ids)

    def split(
        self, indices: np.ndarray, count: int, key: tuple, epoch: int = 0
    ) -> list["MicroBatchSample"]:
        """Return `count` micro-batches of nearly equal size. `key` seeds their random draws."""
        chunks = split_by_tokens(indices, self.data.target_lengths, count)
        return [MicroBatchSample(self, chunk, (*key, i), epoch) for i, chunk in enumerate(chunks)]


class MicroBatchSample:
    """The pairs of one micro-batch. They are read lazily, since most belong to other ranks."""

    def __init__(self, collator: Collator, indices: np.ndarray, key: tuple, epoch: int) -> None:
        self._collator = collator
        self._data = collator.data
        self._requirements = collator.requirements
        self._indices = np.sort(indices)
        self._key = key
        self._epoch = epoch

    @cached_property
    def x(self) -> PackedSequences:
        if (perturber := self._collator.perturber) is None:
            return self._data.get_sources(self._indices)
        rng = create_python_rng(*self._key, "sources")
        return self._data.get_sources(self._indices, partial(perturber.perturb_sources, rng))

    @cached_property
    def y(self) -> PackedSequences:
        return self._data.get_targets(self._indices)

    @cached_property
    def paraphrases(self) -> PackedSequences:
        """xᵢ of the outer loss. Each epoch takes the next paraphrase of a pair."""
        return self._read_paraphrases(self._indices, draws=self._indices + self._epoch)

    def _read_paraphrases(self, indices: np.ndarray, draws: np.ndarray) -> PackedSequences:
        if (perturber := self._collator.perturber) is None:
            return self._data.get_paraphrases(indices, draws)
        rng = create_python_rng(*self._key, "equivalents", int(draws.sum()))
        perturb = partial(perturber.perturb_paraphrases, rng)
        return self._data.get_paraphrases(indices, draws, perturb=perturb)

    @cached_property
    def _shared(self) -> _SharedMasks | None:
        is_needed = self._requirements.reconstruction
        return _find_shared_tokens(self.paraphrases, self.x) if is_needed else None

    def _create_target_rng(self) -> np.random.Generator | None:
        """Return the same state each time, so that `y`, `cut_y` and `counts` agree on labels."""
        is_random = self._collator.target_collator.is_random
        return create_numpy_rng(*self._key, "target") if is_random else None

    def compute_counts(self) -> np.ndarray:
        """Return this micro-batch's contribution to `Batch.counts`."""
        lengths = self._data.target_lengths[self._indices]
        count = self._collator.target_collator.count_labels(lengths, self._create_target_rng())
        return _stack_counts(count, self._shared)

    def build_batch(self, counts: np.ndarray) -> Batch:
        """`counts` is the sum of `compute_counts` over all micro-batches of the update."""
        requirements = self._requirements
        collate = self._collator.target_collator.collate
        rng = create_numpy_rng(*self._key)
        seed = _to_int32(rng.integers(-(2**31), 2**31, size=2))
        samples = self._draw_inner_samples(rng)
        other = self.paraphrases if requirements.paraphrase else self.x
        x_size, other_size = self._get_source_row_counts(len(other.ids), samples)
        y_size = self._collator.get_row_count(len(self.y.ids))

        x = tokens.pack_source(self.x, x_size)
        y = collate(self.y, y_size, self._create_target_rng())
        other_x = cut_y = reconstruction = None
        if requirements.cutoff is not None:
            other_x = tokens.pack_source(_apply_cutoff(other, requirements.cutoff, rng), other_size)
            cut_targets = _apply_cutoff(self.y, requirements.cutoff, rng)
            cut_y = collate(cut_targets, y_size, self._create_target_rng())
        elif requirements.paraphrase:
            other_x = tokens.pack_source(other, other_size)
        if (shared := self._shared) is not None:
            reconstruction = _pack_variants(self.paraphrases, self.x, shared, x_size + other_size)
        batch = Batch(x, y, _to_int32(counts.clip(min=1)), other_x, cut_y, reconstruction)
        inner = tuple(self._build_inner_batch(sample, batch, rng) for sample in samples)
        states = self._pack_teacher_states(y_size) if requirements.teacher_states else None
        return batch._replace(inner=inner, seed=seed, teacher_states=states)

    def _pack_teacher_states(self, row_count: int) -> torch.Tensor:
        states = self._data.get_teacher_states(self._indices)
        return torch.from_numpy(np.pad(states, ((0, row_count - len(states)), (0, 0))).ravel())

    def _get_source_row_counts(self, other_count: int, inner: list[_InnerSample]) -> list[int]:
        """Return those of x and `other_x`. On a GPU their ratio is fixed, so few shapes occur."""
        collator = self._collator
        x_count = len(self.x.ids)
        if inner and collator.inner_batch_count == 1:  # the inner steps reuse the row count of x
            inner_counts = [len(side.ids) for sample in inner for side in (sample.a, sample.b)]
            return [collator.get_row_count(max(x_count, other_count, *inner_counts))] * 2
        if collator.device.type == "cpu":
            return [collator.get_row_count(x_count), collator.get_row_count(other_count)]
        ratio = collator.paraphrase_length_ratio
        row_count = collator.get_row_count(max(x_count, math.ceil(other_count / ratio)))
        return [row_count, tokens.round_up(math.ceil(row_count * ratio), 64)]

    def _draw_inner_samples(self, rng: np.random.Generator) -> list[_InnerSample]:
        """Return each inner step's pairs. Steps share pairs only if they outnumber the chunks."""
        steps = range(self._requirements.inner_steps)
        chunk_count = self._collator.inner_batch_count
        if not steps or chunk_count == 1:
            return [self._draw_variants(self._indices, self.x, self.y, rng) for _ in steps]
        order = rng.permutation(self._indices)
        chunks = split_by_tokens(order, self._data.target_lengths, chunk_count)
        samples = []
        for step in steps:
            indices = np.sort(chunks[step % len(chunks)])
            x = self._data.get_sources(indices)
            y = self._data.get_targets(indices)
            samples.append(self._fit_to_capacity(self._draw_variants(indices, x, y, rng), rng))
        return samples

    def _draw_variants(
        self, indices: np.ndarray, x: PackedSequences, y: PackedSequences, rng: np.random.Generator
    ) -> _InnerSample:
        requirements = self._requirements
        i, j = rng.integers(_DRAW_RANGE, size=(2, len(indices)))
        needs_b = requirements.reconstruction or requirements.inner_teacher_reads_paraphrase
        b = self._data.get_paraphrases(indices, i, j) if needs_b else x
        return _InnerSample(x, y, self._read_paraphrases(indices, i), b)

    def _fit_to_capacity(self, sample: _InnerSample, rng: np.random.Generator) -> _InnerSample:
        """Drop random pairs until `sample` fits in the rows of an inner step."""
        source = self._collator.inner_source_capacity
        target = self._collator.inner_target_capacity
        sides = [(sample.x, source), (sample.y, target), (sample.a, source), (sample.b, source)]
        if all(len(side.ids) <= capacity for side, capacity in sides):
            return sample
        order = rng.permutation(len(sample.x))
        count = min(side.lengths[order].cumsum().searchsorted(n, "right") for side, n in sides)
        return _InnerSample(*(side[order[: max(count, 1)]] for side in sample))

    def _build_inner_batch(
        self, sample: _InnerSample, outer: Batch, rng: np.random.Generator
    ) -> Batch:
        collator = self._collator
        x, y = outer.x, outer.y  # the same objects, so that a teacher's output is reused
        if collator.inner_batch_count != 1:
            # Only a single overlong pair can exceed the capacity.
            token_count = max(len(side.ids) for side in (sample.x, sample.a, sample.b))
            x = tokens.pack_source(
                sample.x, tokens.round_up(token_count, collator.inner_source_capacity)
            )
            y_size = tokens.round_up(len(sample.y.ids), collator.inner_target_capacity)
            y = collator.target_collator.collate(sample.y, y_size, rng)
        row_count = len(x.ids)
        if self._requirements.inner_teacher_reads_paraphrase:
            x = tokens.pack_source(sample.b, row_count)
        shared = reconstruction = None
        if self._requirements.reconstruction:
            shared = _find_shared_tokens(sample.a, sample.b)
            reconstruction = _pack_variants(sample.a, sample.b, shared, 2 * row_count)
        counts = _stack_counts(np.count_nonzero(y.labels.numpy() >= 0), shared)
        other_x = tokens.pack_source(sample.a, row_count)
        return Batch(x, y, _to_int32(counts.clip(min=1)), other_x, reconstruction=reconstruction)


def build_local_batches(samples: list[MicroBatchSample], rank: int, world_size: int) -> list[Batch]:
    """Build the micro-batches of `rank`, with the counts of all `samples`."""
    counts = np.sum([sample.compute_counts() for sample in samples], axis=0)
    return [sample.build_batch(counts) for sample in samples[rank::world_size]]


class BatchBuilder:
    """Builds this rank's micro-batches for a step. Workers receive a pickled copy."""

    def __init__(
        self, collator: Collator, sampler: BatchSampler, micro_batch_count: int, key: tuple
    ) -> None:
        self._collator = collator
        self._sampler = sampler
        self._micro_batch_count = micro_batch_count
        self._key = key
        self._rank = distributed.get_rank()
        self._world_size = distributed.get_world_size()

    def __call__(self, step: int) -> list[Batch]:
        epoch = (step - 1) // self._sampler.steps_per_epoch
        indices = self._sampler[step - 1]
        samples = self._collator.split(indices, self._micro_batch_count, (*self._key, step), epoch)
        return build_local_batches(samples, self._rank, self._world_size)


def _to_int32(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32))


def _stack_counts(label_count: int | np.integer, shared: _SharedMasks | None) -> np.ndarray:
    a_count, b_count = (0, 0) if shared is None else map(np.count_nonzero, shared)
    return np.array([label_count, a_count, b_count])


def _apply_cutoff(text: PackedSequences, rate: float, rng: np.random.Generator) -> PackedSequences:
    """Replace each token except EOS by `PAD_ID` with probability `rate`, as in SimCut."""
    is_kept = rng.random(len(text.ids)) >= rate
    is_kept[text.offsets[1:] - 1] = True
    return PackedSequences(np.where(is_kept, text.ids, tokens.PAD_ID), text.lengths)


def _find_shared_tokens(a: PackedSequences, b: PackedSequences) -> _SharedMasks:
    """Return masks of the tokens, except EOS, that occur in both variants of a sentence."""

    def build_mask(text: PackedSequences, keys: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        mask = others[others.searchsorted(keys).clip(max=len(others) - 1)] == keys
        mask[text.offsets[1:] - 1] = False
        return mask

    a_keys, b_keys = (np.arange(len(text)).repeat(text.lengths) << 32 | text.ids for text in (a, b))
    return build_mask(a, a_keys, b_keys), build_mask(b, b_keys, a_keys)


def _pack_variants(
    a: PackedSequences, b: PackedSequences, shared: _SharedMasks, row_count: int
) -> ReconstructionBatch:
    swapped = b + a
    mask = np.concatenate(shared[::-1])
    layout = tokens.create_layout(swapped, row_count)
    labels = np.where(mask, swapped.ids, tokens.IGNORE_INDEX)
    b_then_a = tokens.pack_tokens(layout, np.where(mask, tokens.MASK_ID, swapped.ids), labels)
    count_indices = layout.pad_to_row_count(np.repeat([2, 1], [len(b.ids), len(a.ids)]), 1)
    return ReconstructionBatch(tokens.pack_source(a + b, row_count), b_then_a, count_indices)
