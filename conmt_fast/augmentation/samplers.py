"""Sampler construction, and the default sampler: filtered, sampled back-translations."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from conmt_fast.augmentation.pool import Groups, Sampler
from conmt_fast.augmentation.round_trip import ReverseModel, RoundTripSampler, WordReplacer
from conmt_fast.config.options import BUILT_IN_SAMPLERS
from conmt_fast.config.resolved import SamplerConfig
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.dataset import EncodedDataset
from conmt_fast.inference.translator import Translator
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text


@dataclass
class BackTranslationSampler:
    scorer: Translator | None  # the forward model that filters the samples; None keeps them all
    reverse: ReverseModel
    config: SamplerConfig

    def __call__(
        self, sources: list[str], targets: list[str], counts: list[int], rng: np.random.Generator
    ) -> Groups:
        y = self.reverse.encode(targets)
        samples = self._sample_sources(y, max(self.config.candidates, *counts), rng)
        groups = [
            list(dict.fromkeys([source, *filter(None, group)]))
            for source, group in zip(sources, samples, strict=True)
        ]
        if self.scorer is not None:
            groups = self._filter_groups(self.scorer, groups, y)
        return [group[1 : 1 + count] for group, count in zip(groups, counts, strict=True)]

    def _sample_sources(self, y: PackedSequences, count: int, rng: np.random.Generator) -> Groups:
        """Return the distinct samples for each target in `y`, interleaving the source languages."""
        translator, tags = self.reverse
        per_tag, temperature = math.ceil(count / len(tags)), self.config.sampler_temperature
        by_tag = [translator.sample_ids(y.prepend(t), per_tag, temperature, rng) for t in tags]
        groups = []
        for by_language in zip(*by_tag, strict=True):
            samples = chain.from_iterable(zip(*by_language, strict=True))
            distinct = list(map(list, dict.fromkeys(map(tuple, samples))))
            groups.append(list(map(normalize_text, translator.tokenizer.decode(distinct))))
        return groups

    def _filter_groups(self, scorer: Translator, groups: Groups, y: PackedSequences) -> Groups:
        """Sort each group's samples by log p(y | sample) per token, keeping the source first.

        Drop the samples that score at least `tolerance` below the source.
        """
        sizes = [len(group) for group in groups]
        x = PackedSequences.from_lists(scorer.tokenizer.encode(list(chain(*groups))))
        repeated = y[np.arange(len(y)).repeat(sizes)]
        all_scores = scorer.compute_log_probs(x, repeated) / repeated.lengths
        filtered = []
        for group, scores in zip(groups, np.split(all_scores, np.cumsum(sizes)[:-1]), strict=True):
            order = 1 + (-scores[1:]).argsort(kind="stable")
            samples = [group[i] for i in order if scores[0] - scores[i] < self.config.tolerance]
            filtered.append([group[0], *samples])
        return filtered


def import_sampler(name: str) -> Sampler:
    try:
        sampler = pkgutil.resolve_name(name) if ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--sampler {name}: {error}; put its module on PYTHONPATH") from None
    if not callable(sampler):
        choices = ", ".join(BUILT_IN_SAMPLERS)
        raise UserError(f"--sampler {name}: expected {choices} or MODULE:FUNCTION")
    return sampler


def create_samplers(
    dataset: EncodedDataset,
    config: SamplerConfig,
    load_forward: Callable[[], Translator],
    load_reverse: Callable[[], Translator],
) -> list[Sampler]:
    """Return one sampler per corpus. With several corpora, each generates the others' languages."""
    if config.sampler not in BUILT_IN_SAMPLERS:
        return [import_sampler(config.sampler)] * dataset.corpus_count
    if config.sampler == "slips":  # the pool falls back to the sources, perturbed in each epoch
        return [lambda sources, *_: [[] for _ in sources]] * dataset.corpus_count
    backward = load_reverse()
    tags = [dataset.get_reverse_tag(index) for index in range(dataset.corpus_count)]
    models = [ReverseModel(backward, tags[:i] + tags[i + 1 :] or tags) for i in range(len(tags))]
    if config.sampler == "back-translation":
        scorer = None if config.tolerance == math.inf else load_forward()
        return [BackTranslationSampler(scorer, reverse, config) for reverse in models]
    forward = load_forward()
    logger.info("paraphrases: aligning words")
    replacer = WordReplacer.from_corpus(dataset.train, dataset.tokenizer, config.similar_words)
    return [RoundTripSampler(replacer, forward, reverse, config) for reverse in models]
