"""Robustness evaluation: a system's scores and failures on each perturbed test set."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conmt_fast.config.options import ScoringOptions
from conmt_fast.evaluation.failures import (
    FAILURE_KINDS,
    SpanChecks,
    check_spans,
    find_constant_translations,
    find_failures,
)
from conmt_fast.evaluation.metrics import (
    Metric,
    Texts,
    compute_statistics,
    create_bleu,
    create_scorer,
    is_same_text,
)
from conmt_fast.evaluation.robustness import (
    ALL_PERTURBATIONS,
    CLEAN,
    PERTURBATION_ROWS,
    Outputs,
    PerturbedTestSet,
)
from conmt_fast.evaluation.significance import Bootstrap, Proportion
from conmt_fast.text.checks import OutputChecker
from conmt_fast.text.faults import Fault, FaultKind

SCORE_COLUMNS = ("bleu", "drop", "changed", "kept")
FAILURE_COLUMNS = ("failed", *FAILURE_KINDS)
OPTIONAL_COLUMNS = ("terms", "unknown")  # absent from the JSON if no row has a value
COLUMNS = (*SCORE_COLUMNS, *FAILURE_COLUMNS, *OPTIONAL_COLUMNS)


class SentenceResult(NamedTuple):
    source: str
    translation: str
    faults: Sequence[Fault] | None
    failures: tuple[str, ...]
    is_changed: bool | None  # None for a clean source, or one with another meaning
    spans: SpanChecks

    def list_items(self) -> dict[str, list[bool]]:
        """Return the items that the sentence adds to each proportion."""
        has_unknown_token = Fault(FaultKind.UNKNOWN_TOKEN) in (self.faults or ())
        items = {
            "changed": [] if self.is_changed is None else [self.is_changed],
            "kept": self.spans.protected,
            "terms": self.spans.terms,
            "unknown": [] if self.faults is None else [has_unknown_token],
        }
        if self.source:
            items["failed"] = [bool(self.failures)]
            items |= {kind: [kind in self.failures] for kind in FAILURE_KINDS}
        return items


class Difference(NamedTuple):
    value: float  # the model's minus the baseline's
    p_value: float


def describe_proportions(proportions: dict[str, Proportion]) -> dict[str, dict[str, Any]]:
    """Return the JSON keys `intervals`, `bounds` and `counts`."""
    bounds = {name: proportion.compute_bounds() for name, proportion in proportions.items()}
    return {
        "intervals": {name: (high - low) / 2 for name, (low, high) in bounds.items()},
        "bounds": {name: {"low": low, "high": high} for name, (low, high) in bounds.items()},
        "counts": {name: {"count": p.count, "total": p.total} for name, p in proportions.items()},
    }


@dataclass
class RobustnessRow:
    """Every array has an entry for each sentence of the clean test set, so rows can be added."""

    sentence_count: int
    metrics: dict[str, Metric]  # `bleu` and `drop`
    proportions: dict[str, Proportion]

    @cached_property
    def values(self) -> dict[str, float]:
        estimates: dict[str, Metric | Proportion] = {**self.metrics, **self.proportions}
        return {name: estimate.value for name, estimate in estimates.items()}

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return Bootstrap([self.metrics])

    @cached_property
    def metric_intervals(self) -> dict[str, float | None]:
        """Half the width of each 95% interval. Resampling one sentence gives none."""
        if not self.metrics or self.metrics["bleu"].statistics.any(1).sum() < 2:
            return dict.fromkeys(self.metrics)
        return dict(self._bootstrap.compute_intervals())

    def compare(self, baseline: "RobustnessRow") -> dict[str, Difference]:
        p_values = self._bootstrap.compute_p_values(baseline._bootstrap) if self.metrics else {}
        for name, metric in self.metrics.items():
            # The bootstrap is too confident about a few sentences. No exact test goes below this.
            differing_count = (metric.statistics != baseline.metrics[name].statistics).any(1).sum()
            p_values[name] = min(max(p_values[name], 0.5 ** (int(differing_count) - 1)), 1.0)
        for name, proportion in self.proportions.items():
            if name in baseline.proportions:
                p_values[name] = proportion.compute_p_value(baseline.proportions[name])
        return {k: Difference(self.values[k] - baseline.values[k], p) for k, p in p_values.items()}

    def to_dict(self, columns: Iterable[str]) -> dict[str, Any]:
        details = describe_proportions(self.proportions)
        details["intervals"] = self.metric_intervals | details["intervals"]
        values = {column: self.values.get(column) for column in columns}
        return {"sentences": self.sentence_count} | values | details


def pool_rows(rows: Sequence[RobustnessRow]) -> RobustnessRow:
    metrics = {
        name: metric._replace(statistics=np.sum([row.metrics[name].statistics for row in rows], 0))
        for name, metric in rows[0].metrics.items()
    }
    proportions = {
        name: Proportion(np.sum([p.counts for p in group], 0), np.sum([p.totals for p in group], 0))
        for name in COLUMNS
        if (group := [row.proportions[name] for row in rows if name in row.proportions])
    }
    return RobustnessRow(sum(row.sentence_count for row in rows), metrics, proportions)


@dataclass
class RobustnessEvaluation:
    test_sets: list[PerturbedTestSet]  # the first is the clean one; unknown sources are empty
    outputs: Outputs
    references: Texts
    options: ScoringOptions
    checker: OutputChecker

    @cached_property
    def has_sources(self) -> bool:
        return any(self.test_sets[0].sources.values())

    def _check_sentences(self, test_set: PerturbedTestSet) -> dict[int, SentenceResult]:
        outputs, scoring = self.outputs[test_set.name], test_set.get_scoring(self.options)
        constants = find_constant_translations(
            (source, outputs[index].translation) for index, source in test_set.sources.items()
        )
        results = {}
        for index, source in test_set.sources.items():
            translation, faults = outputs[index]
            is_changed = None
            if test_set.preserves_meaning and test_set.name != CLEAN:
                original = self.outputs[CLEAN][index].translation
                is_changed = not is_same_text(original, translation, scoring)
            inserted = test_set.inserted_spans[index] if test_set.inserted_spans else None
            spans = check_spans(self.checker, source, translation, faults or (), inserted)
            failures = find_failures(source, translation, faults or (), translation in constants)
            results[index] = SentenceResult(
                source, translation, faults, failures, is_changed, spans
            )
        return results

    @cached_property
    def results(self) -> dict[str, dict[int, SentenceResult]]:
        """By the test set's name and the sentence's index."""
        return {test_set.name: self._check_sentences(test_set) for test_set in self.test_sets}

    def list_counted_indices(self, test_set: PerturbedTestSet) -> list[int]:
        """A row other than the clean one counts only the sentences that it alters."""
        originals = self.test_sets[0].sources
        if test_set.name == CLEAN or not self.has_sources:
            return list(test_set.sources)
        return [i for i, text in test_set.sources.items() if "" != originals[i] != text != ""]

    def _scatter(self, indices: list[int], statistics: np.ndarray) -> np.ndarray:
        """Other sentences get zeros, so that all rows share their bootstrap samples."""
        shape = len(self.test_sets[0].sources), statistics.shape[1]
        scattered = np.zeros(shape, statistics.dtype)
        scattered[indices] = statistics
        return scattered

    def _create_metrics(self, test_set: PerturbedTestSet, indices: list[int]) -> dict[str, Metric]:
        if not test_set.preserves_meaning or not self.references:
            return {}
        bleu = create_bleu(test_set.get_scoring(self.options), self.references[0])
        references = [[texts[index] for index in indices] for texts in self.references]
        names = dict.fromkeys([test_set.name, CLEAN])
        translations = [[self.outputs[name][i].translation for i in indices] for name in names]
        statistics = compute_statistics(bleu, translations, references)
        score = create_scorer(bleu)

        def create_metric(counts: np.ndarray, compute: Callable[[np.ndarray], float]) -> Metric:
            # The last statistic counts the row's sentences, of which a sample may have none.
            counts = np.hstack([counts, np.ones((len(indices), 1))])
            return Metric(
                self._scatter(indices, counts),
                lambda totals: compute(totals[:-1]) if totals[-1] else math.nan,
            )

        def compute_drop(totals: np.ndarray) -> float:
            perturbed, clean = totals.reshape(2, -1)
            return score(clean) - score(perturbed)

        metrics = {"bleu": create_metric(statistics[0], score)}
        if test_set.name != CLEAN:
            metrics["drop"] = create_metric(np.hstack(list(statistics)), compute_drop)
        return metrics

    def _create_row(self, test_set: PerturbedTestSet, indices: list[int]) -> RobustnessRow:
        items = [self.results[test_set.name][index].list_items() for index in indices]
        proportions = {}
        for name in COLUMNS:
            groups = [by_name.get(name, []) for by_name in items]
            if any(groups):
                counts = np.array([(sum(group), len(group)) for group in groups])
                proportions[name] = Proportion(*self._scatter(indices, counts).T)
        return RobustnessRow(len(indices), self._create_metrics(test_set, indices), proportions)

    @cached_property
    def rows(self) -> dict[str, RobustnessRow]:
        rows = [
            (test_set.name, self._create_row(test_set, indices))
            for test_set in self.test_sets
            if (indices := self.list_counted_indices(test_set))
        ]
        if perturbed := [row for name, row in rows if name in PERTURBATION_ROWS]:
            rows.insert(1 + len(perturbed), (ALL_PERTURBATIONS, pool_rows(perturbed)))
        return dict(rows)

    @property
    def columns(self) -> list[str]:
        """Those for which any row has a value."""
        return [name for name in COLUMNS if any(name in row.values for row in self.rows.values())]

    def to_dict(self) -> dict[str, Any]:
        columns = [*SCORE_COLUMNS, *FAILURE_COLUMNS, *self.columns]
        return {name: row.to_dict(columns) for name, row in self.rows.items()}
