"""What a comparison means: its key figures, its worst failure kinds and a verdict in words."""

from collections.abc import Iterator
from functools import cached_property
from heapq import nlargest
from typing import Literal, NamedTuple

from conmt_fast.evaluation.audit import Difference, RobustnessRow, pool_rows
from conmt_fast.evaluation.audit_tables import AUDIT_NOTE
from conmt_fast.evaluation.comparison import Comparison
from conmt_fast.evaluation.failures import FAILURE_KINDS
from conmt_fast.evaluation.robustness import (
    ALL_PERTURBATIONS,
    CLEAN,
    SPAN_ROWS,
    TYPED,
    get_variant_name,
)

Grade = Literal["good", "neutral", "warning", "bad"]

SIGNIFICANCE_LEVEL = 0.05
# In percent. On human translations, the checks flag up to 0.4%.
_MIN_BROKEN_FAILED = 10  # of the translations of clean text
_MIN_FRAGILE_FAILED = 2  # of those of any key figure
_MIN_FRAGILE_CHANGED = 25
_MAX_FRAGILE_KEPT = 90

_ADDED_SPANS = "added spans"  # the pooled `SPAN_ROWS`
_ROW_LABELS = {
    CLEAN: "on clean text",
    TYPED: "with real typing errors",
    ALL_PERTURBATIONS: "with a slip",
    _ADDED_SPANS: "when added",
}
_COLUMN_LABELS = {
    "failed": "failed translations",
    "bleu": "BLEU",
    "changed": "changed translations",
    "kept": "protected spans kept",
    "terms": "glossary terms kept",
}
_HIGHER_IS_BETTER = ("bleu", "kept", "terms")
_MAX_FINDINGS = {"failed": 2, "kept": 1, "changed": 2}  # by column
_MIN_SEVERITY = 1  # of a finding, in percent


class Figure(NamedTuple):
    """One cell of the audit, for each system."""

    row_name: str
    column: str
    rows: dict[str, RobustnessRow]  # by system
    difference: Difference | None
    is_comparable: bool  # blank output never changes, and a copy of the source keeps every span

    @property
    def value(self) -> float:
        return self.rows["model"].values[self.column]

    @property
    def label(self) -> str:
        row_label = _ROW_LABELS.get(self.row_name, f"with {self.row_name}")
        return f"{_COLUMN_LABELS[self.column]} {row_label}"

    @property
    def grade(self) -> Grade:
        """Whether the model is significantly better or worse than the baseline."""
        if self.difference is None or not self.is_comparable:
            return "neutral"
        if self.difference.p_value >= SIGNIFICANCE_LEVEL:
            return "neutral"
        return (
            "good" if (self.difference.value > 0) == (self.column in _HIGHER_IS_BETTER) else "bad"
        )


def _describe_failure_kinds(row: RobustnessRow) -> str:
    kinds = sorted(filter(row.values.get, FAILURE_KINDS), key=lambda kind: -row.values[kind])
    return ", ".join(f"{row.values[kind]:.1f}% {kind}" for kind in kinds)


def describe_finding(row: RobustnessRow, column: str) -> str:
    """Return what goes wrong in the `column` of `row`."""
    if column == "failed":
        return _describe_failure_kinds(row) or "none fail"
    if column == "kept":
        return f"{100 - row.values[column]:.1f}% of the protected spans lost"
    loss = f", {-row.values['drop']:+z.1f} BLEU" if "drop" in row.values else ""
    return f"{row.values[column]:.1f}% of the translations change{loss}"


class Verdict:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._rows = {system: dict(result.rows) for system, result in comparison.robustness.items()}
        for rows in self._rows.values():
            if added := [row for name, row in rows.items() if name in SPAN_ROWS]:
                rows[_ADDED_SPANS] = pool_rows(added)

    def is_broken(self, system: str = "model") -> bool:
        return self._rows[system][CLEAN].values.get("failed", 0) >= _MIN_BROKEN_FAILED

    def _create_figure(self, name: str, column: str) -> Figure:
        rows = {system: rows[name] for system, rows in self._rows.items()}
        difference = None
        if "baseline" in rows:
            differences = self.comparison.row_differences.get(name)
            difference = (differences or rows["model"].compare(rows["baseline"])).get(column)
        is_comparable = column in ("failed", "bleu") or not any(map(self.is_broken, rows))
        return Figure(name, column, rows, difference, is_comparable)

    @cached_property
    def key_figures(self) -> list[Figure]:
        rows = self._rows["model"]
        test_sets = self.comparison.robustness["model"].test_sets
        variant_count = sum(test_set.is_variant for test_set in test_sets)
        variant_count -= self.comparison.has_synthetic_paraphrase
        names = [CLEAN, TYPED, ALL_PERTURBATIONS, *map(get_variant_name, range(1, variant_count))]
        cells = [(name, column) for column in ("failed", "bleu", "changed") for name in names]
        cells += [(CLEAN, "kept"), (_ADDED_SPANS, "kept"), (CLEAN, "terms")]
        return [self._create_figure(n, c) for n, c in cells if n in rows and c in rows[n].values]

    @cached_property
    def findings(self) -> list[Figure]:
        """The model's worst rows: by failures, then by lost spans, then by changed translations."""
        rows = dict(self.comparison.robustness["model"].rows)
        rows.pop(ALL_PERTURBATIONS, None)
        if self.is_broken():  # the other rows inherit these failures
            return [self._create_figure(CLEAN, "failed")]
        findings: list[Figure] = []
        for column, max_count in _MAX_FINDINGS.items():
            severities = {
                name: _compute_severity(row, column)
                for name, row in rows.items()
                if column in row.values and (column != "kept" or name in (CLEAN, *SPAN_ROWS))
            }
            for name in nlargest(max_count, severities, key=severities.__getitem__):
                if severities[name] >= _MIN_SEVERITY:
                    findings.append(self._create_figure(name, column))
                    del rows[name]
        return findings

    def _list_figures(self, grade: Grade) -> list[str]:
        return [figure.label for figure in self.key_figures if figure.grade == grade]

    def _is_fragile(self, figure: Figure) -> bool:
        if figure.column == "kept":
            return figure.value <= _MAX_FRAGILE_KEPT
        limit = {"failed": _MIN_FRAGILE_FAILED, "changed": _MIN_FRAGILE_CHANGED}.get(figure.column)
        return limit is not None and figure.value >= limit

    def get_headline(self) -> tuple[str, Grade]:
        if self.is_broken():
            return "The model fails on clean text", "bad"
        if "baseline" in self._rows:
            outcomes: dict[tuple[bool, bool], tuple[str, Grade]] = {
                (True, False): ("The model is better than the baseline", "good"),
                (False, True): ("The model is worse than the baseline", "bad"),
                (True, True): ("The model has gains and losses against the baseline", "warning"),
                (False, False): ("The two systems do not differ significantly", "neutral"),
            }
            return outcomes[bool(self._list_figures("good")), bool(self._list_figures("bad"))]
        if any(map(self._is_fragile, self.key_figures)):
            return "The model is fragile", "warning"
        if not self.comparison.has_stress:
            return "The model's robustness is untested without --stress", "neutral"
        return "The model is stable in this audit", "good"

    def describe_failures(self) -> Iterator[str]:
        """Yield a sentence for each system that fails on clean text more than rarely."""
        for system, rows in self._rows.items():
            failed = rows[CLEAN].proportions.get("failed")
            if failed and failed.value >= _MIN_FRAGILE_FAILED:
                is_misleading = self.is_broken(system) and len(rows) > 1
                yield (
                    f"{failed.count:,} of the {system}'s {failed.total:,} translations of clean "
                    f"text fail ({_describe_failure_kinds(rows[CLEAN])})."
                ) + " Output that fails is not stable, even if it never changes." * is_misleading

    def list_reasons(self) -> Iterator[str]:
        yield from self.describe_failures()
        grades: dict[str, Grade] = {"better": "good", "worse": "bad"}
        for word, grade in grades.items():
            if labels := self._list_figures(grade):
                yield f"It is significantly {word} in: {'; '.join(labels)}."
        if self.is_broken():
            return
        rows = self._rows["model"]
        for name, subject in (
            (TYPED, "Real typing errors change"),
            (ALL_PERTURBATIONS, "A slip changes"),
        ):
            if values := name in rows and rows[name].values:
                failures = f", and {values['failed']:.1f}% then fail" if values["failed"] else ""
                yield f"{subject} {values['changed']:.0f}% of its translations{failures}."
        for figure in filter(self._is_fragile, self.key_figures):
            if figure.column == "kept":
                origin = "in the clean text" if figure.row_name == CLEAN else "that the audit adds"
                yield f"It loses {100 - figure.value:.0f}% of the protected spans {origin}."
            elif figure.row_name not in (CLEAN, TYPED, ALL_PERTURBATIONS):
                yield f"It has {figure.value:.1f}% {figure.label}."

    @property
    def is_printed(self) -> bool:
        return self.comparison.has_stress or not self.comparison.evaluations

    def format_text(self) -> str:
        """Return what the command prints: the scores, and the audit's tables and verdict."""
        paragraphs = ["\n".join(self.comparison.format_scores())]
        if self.is_printed:
            paragraphs += [table.format_text() for table in self.comparison.create_audit_tables()]
            verdict = [f"Verdict: {self.get_headline()[0]}.", *self.list_reasons()]
            paragraphs += [AUDIT_NOTE, "\n".join(verdict)]
        return "\n\n".join(filter(None, paragraphs))


def _compute_severity(row: RobustnessRow, column: str) -> float:
    """A lower confidence bound keeps a row of a few sentences from ranking as the worst."""
    low, high = row.proportions[column].compute_bounds()
    if column == "kept":
        return 100 - high
    if column == "changed" and "drop" in row.values:  # weighted by the fraction of BLEU lost
        return low * row.values["drop"] / max(row.values["bleu"] + row.values["drop"], 1)
    return low
