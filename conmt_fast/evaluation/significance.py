"""Confidence intervals and paired significance tests, of scores and of proportions.

Scores use sacreBLEU's paired bootstrap (Koehn 2004), for any number of training seeds. With one
source variant and one seed, the results for BLEU and chrF equal those of `sacrebleu --paired-bs`.
A sentence and its variants count as one sample, since they are not independent.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np
from sacrebleu.significance import estimate_ci

from conmt_fast.evaluation.metrics import Metric

_SAMPLE_COUNT = 1000
_SEED = 12345  # sacreBLEU's default
_T_DRAWS_PER_SAMPLE = 20
_Z = NormalDist().inv_cdf(0.975)
_MIN_P_VALUE = 1e-9  # above the rounding error of the FFT


@dataclass(frozen=True)
class Proportion:
    """A percentage of items, of which each sentence has any number."""

    counts: np.ndarray  # integers, by sentence
    totals: np.ndarray

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def total(self) -> int:
        return int(self.totals.sum())

    @property
    def value(self) -> float:
        return 100 * self.count / self.total

    def _estimate_sample_size(self) -> float:
        """Return the number of independent items that would give the same variance (Kish 1965)."""
        sentence_count, fraction = np.count_nonzero(self.totals), self.count / self.total
        residuals = self.counts * float(self.total) - self.totals * float(self.count)
        if not residuals.any():
            return float(sentence_count)
        variance = np.square(residuals / self.total**2).sum()
        return float(np.clip(fraction * (1 - fraction) / variance, sentence_count, self.total))

    def compute_bounds(self) -> tuple[float, float]:
        """Return the 95% Wilson score interval, in percent."""
        size, fraction = self._estimate_sample_size(), self.count / self.total
        center = fraction + _Z**2 / (2 * size)
        radius = _Z * math.sqrt(fraction * (1 - fraction) / size + (_Z / (2 * size)) ** 2)
        scale = 100 / (1 + _Z**2 / size)
        low = scale * (center - radius) if fraction > 0 else 0.0
        return float(low), float(scale * (center + radius)) if fraction < 1 else 100.0

    def compute_p_value(self, baseline: "Proportion") -> float:
        """Return the two-sided p-value of the exact paired permutation test over sentences.

        With one item in each sentence, this is McNemar's exact test.
        """
        # The systems' totals can differ, since a span that one adds is an item that is not kept.
        differences = (self.totals - self.counts) - (baseline.totals - baseline.counts)
        if not (observed := abs(int(differences.sum()))):
            return 1.0
        # The distribution of the sum of a random subset of the magnitudes, from its spectrum.
        max_sum = int(np.abs(differences).sum())
        angles = 2 * np.pi * np.fft.rfftfreq(max_sum + 1)
        spectrum = np.ones(len(angles), complex)
        for magnitude, count in Counter(np.abs(differences).tolist()).items():
            spectrum *= ((1 + np.exp(-1j * magnitude * angles)) / 2) ** count
        probabilities = np.fft.irfft(spectrum, max_sum + 1)
        is_extreme = np.abs(2 * np.arange(max_sum + 1) - max_sum) >= observed
        return float(np.clip(probabilities[is_extreme].sum().round(12), _MIN_P_VALUE, 1))


def compute_p_value(by_seed: np.ndarray, by_sample: np.ndarray) -> float:
    """Return the two-sided p-value of the difference between two systems' mean scores.

    `by_seed` has the difference for each training seed, and `by_sample` the mean difference on each
    resampled test set. With several seeds, the null distribution is the sum of the bootstrap's
    error and of a paired t-test's, as in the Behrens-Fisher test. Resampling the seeds instead, or
    Satterthwaite's approximation, rejects too often with two or three seeds.
    """
    observed, seed_count = abs(by_seed.mean()), len(by_seed)
    by_sample = by_sample[~np.isnan(by_sample)]
    if not observed:
        return 1.0
    if seed_count == 1:
        errors = np.abs(by_sample) - np.abs(by_sample).mean()
    else:
        shape = _T_DRAWS_PER_SAMPLE, len(by_sample)
        t_values = np.random.default_rng(_SEED).standard_t(seed_count - 1, shape)
        standard_error = by_seed.std(ddof=1) / np.sqrt(seed_count)
        errors = np.abs(by_sample - by_sample.mean() + standard_error * t_values)
    extreme_count = np.atleast_2d(errors > observed).sum(1).mean()
    return float((extreme_count + 1) / (len(by_sample) + 1))


class Bootstrap:
    """A system's scores on resampled test sets, averaged over `runs` (one per training seed)."""

    def __init__(self, runs: Sequence[Mapping[str, Metric]]) -> None:
        size = len(next(iter(runs[0].values())).statistics)
        rng = np.random.default_rng(_SEED)
        self.run_values = {name: np.array([run[name].value for run in runs]) for name in runs[0]}
        self.samples = {name: np.empty(_SAMPLE_COUNT) for name in runs[0]}
        for index in range(_SAMPLE_COUNT):
            counts = np.bincount(rng.choice(size, size), minlength=size).astype(float)
            for name, row in self.samples.items():
                row[index] = fmean(run[name].compute(counts @ run[name].statistics) for run in runs)

    @property
    def values(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.run_values.items()}

    def compute_intervals(self) -> dict[str, float]:
        """Return the half-width of each metric's 95% confidence interval over sentences."""
        # A sample is NaN if it contains none of the sentences to which the metric applies.
        valid = {name: samples[~np.isnan(samples)] for name, samples in self.samples.items()}
        return {name: float(estimate_ci(samples)[1]) for name, samples in valid.items()}

    def compute_p_values(self, baseline: "Bootstrap") -> dict[str, float]:
        """`baseline` has the same seeds, in order. Unlike in sacreBLEU, equal scores give 1."""
        return {
            name: compute_p_value(
                self.run_values[name] - baseline.run_values[name], samples - baseline.samples[name]
            )
            for name, samples in self.samples.items()
        }


def average_bootstraps(bootstraps: Sequence[Bootstrap]) -> Bootstrap:
    """Return the bootstrap of the mean score over several test sets.

    Test sets of one size have the same samples, so a shared reference counts only once.
    """
    mean = copy(bootstraps[0])
    mean.run_values = {k: np.mean([b.run_values[k] for b in bootstraps], 0) for k in mean.samples}
    mean.samples = {k: np.mean([b.samples[k] for b in bootstraps], 0) for k in mean.samples}
    return mean
