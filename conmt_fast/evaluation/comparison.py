"""A system's scores, with confidence intervals and significance tests against a baseline."""

from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Any

import numpy as np

from conmt_fast.evaluation.audit import (
    COLUMNS,
    FAILURE_COLUMNS,
    Difference,
    RobustnessEvaluation,
    describe_proportions,
)
from conmt_fast.evaluation.audit_tables import Table, create_audit_tables, create_difference_table
from conmt_fast.evaluation.metrics import (
    METRIC_NAMES,
    Evaluation,
    Texts,
    average_scores,
    format_score_table,
)
from conmt_fast.evaluation.robustness import (
    ALL_PERTURBATIONS,
    CLEAN,
    PERTURBATION_ROWS,
    SPAN_ROWS,
    TYPED,
    get_variant_name,
)
from conmt_fast.evaluation.significance import Bootstrap, Proportion

SYNTHETIC_NOTE = (
    "The last source variant is synthetic: a model generated it. "
    "identical, pair_chrf and worst_chrf include it; bleu and chrf do not."
)


def _describe_differences(differences: dict[str, Difference]) -> dict[str, Any]:
    return {
        "differences": {name: each.value for name, each in differences.items()},
        "p_values": {name: each.p_value for name, each in differences.items()},
    }


@dataclass
class Comparison:
    """Results by system. The dictionary keys are "model" and, optionally, "baseline"."""

    sources: Texts
    evaluations: dict[str, Evaluation]  # empty without references
    robustness: dict[str, RobustnessEvaluation]  # without --stress, of the source files alone
    has_stress: bool
    has_synthetic_paraphrase: bool = False
    has_glossary: bool = False

    @cached_property
    def bootstraps(self) -> dict[str, Bootstrap]:
        return {system: Bootstrap([result.metrics]) for system, result in self.evaluations.items()}

    @property
    def score_differences(self) -> dict[str, Difference]:
        if "baseline" not in self.evaluations:
            return {}
        model, baseline = self.bootstraps["model"], self.bootstraps["baseline"]
        return {
            name: Difference(model.values[name] - baseline.values[name], p_value)
            for name, p_value in model.compute_p_values(baseline).items()
        }

    @cached_property
    def row_differences(self) -> dict[str, dict[str, Difference]]:
        """By row and column."""
        if "baseline" not in self.robustness:
            return {}
        model, baseline = self.robustness["model"].rows, self.robustness["baseline"].rows
        return {name: row.compare(baseline[name]) for name, row in model.items()}

    def get_score_proportions(self, system: str) -> dict[str, Proportion]:
        """Return those of the metrics that are proportions."""
        evaluation = self.evaluations[system]
        if "identical" not in evaluation.metrics:
            return {}
        fractions = evaluation.metrics["identical"].statistics[:, 0] / 100
        totals = np.full(len(fractions), comb(len(evaluation.translations), 2))
        return {"identical": Proportion(np.rint(fractions * totals).astype(int), totals)}

    def compute_score_intervals(self, system: str) -> dict[str, float | None]:
        """Resampling one sentence gives no interval."""
        intervals = self.bootstraps[system].compute_intervals()
        has_samples = len(self.evaluations[system].references[0]) > 1
        return {name: interval if has_samples else None for name, interval in intervals.items()}

    def _get_terms(self, system: str) -> Proportion | None:
        return self.robustness[system].rows[CLEAN].proportions.get("terms")

    def describe_term_accuracy(self, system: str) -> str:
        if (terms := self._get_terms(system)) is None:
            return f"The {system}'s term accuracy is unknown, since no source has a glossary term."
        counts = f"{terms.count:,} of {terms.total:,} terms"
        return f"The {system}'s term accuracy is {terms.value:.1f}% ({counts})."

    def _collect_results(self, system: str) -> dict[str, Any]:
        results: dict[str, Any] = {}
        robustness = self.robustness[system]
        if system in self.evaluations:
            results |= self.evaluations[system].scores._asdict()
            results |= describe_proportions(self.get_score_proportions(system))
            results["intervals"] = self.compute_score_intervals(system) | results["intervals"]
        if self.has_glossary:
            terms = self._get_terms(system)
            results["term_accuracy"] = terms.value if terms else None
            results["term_count"] = terms.total if terms else 0
        if robustness.has_sources:
            results["failures"] = {k: robustness.rows[CLEAN].values[k] for k in FAILURE_COLUMNS}
        if self.has_stress:
            results["stress"] = self.describe_rows() if system == "model" else robustness.to_dict()
        return results

    def describe_rows(self) -> dict[str, Any]:
        """Return the model's rows as JSON values, with their differences from the baseline's."""
        rows = self.robustness["model"].to_dict()
        for name, differences in self.row_differences.items():
            rows[name] |= _describe_differences(differences)
        return rows

    def to_dict(self) -> dict[str, Any]:
        results = self._collect_results("model") | {"synthetic": self.has_synthetic_paraphrase}
        if "baseline" in self.robustness:
            results["baseline"] = self._collect_results("baseline")
            if self.evaluations:
                results |= _describe_differences(self.score_differences)
        return results

    def create_audit_tables(self) -> list[Table]:
        tables = [t for item in self.robustness.items() for t in create_audit_tables(*item)]
        if self.row_differences:
            tables.append(create_difference_table(self.robustness["model"], self.row_differences))
        return tables

    def format_scores(self) -> list[str]:
        """Return the lines about the metrics that need references, and about the glossary."""
        lines = []
        if scores := {system: result.scores for system, result in self.evaluations.items()}:
            p_values = {name: each.p_value for name, each in self.score_differences.items()}
            lines.append(format_score_table(scores, p_values))
        if self.has_glossary:
            lines += map(self.describe_term_accuracy, self.robustness)
        if self.has_synthetic_paraphrase:
            lines.append(SYNTHETIC_NOTE)
        return lines


def list_key_names(variant_count: int) -> dict[str, str | None]:
    """Map each name in a number's dotted key in `Comparison.to_dict` to the flag that it needs."""
    rows = [*map(get_variant_name, range(variant_count)), *PERTURBATION_ROWS, *SPAN_ROWS]
    groups = {
        None: (
            *COLUMNS,
            "sentences",
            "intervals",
            "bounds",
            "low",
            "high",
            "counts",
            "count",
            "total",
        ),
        "--reference": (*METRIC_NAMES, "drop"),
        "--source": ("failures",),
        "--stress": ("stress", ALL_PERTURBATIONS, *rows),
        "--typed": (TYPED,),
        "--glossary": ("term_accuracy", "term_count", "terms"),
        "a baseline": ("baseline", "differences", "p_values"),
    }
    return {name: flag for flag, names in groups.items() for name in names}


def combine_languages(comparisons: dict[str, Comparison]) -> tuple[dict[str, Any], str]:
    """Return the scores of each language and their mean, as a JSON object and as a table."""
    rows: dict[str, Any] = {}
    means = {}
    for system in next(iter(comparisons.values())).evaluations:
        label = "" if system == "model" else f"{system}, "
        scores = {label + name: c.evaluations[system].scores for name, c in comparisons.items()}
        means[system] = average_scores(list(scores.values()))
        rows |= scores | {f"{label}mean": means[system]}
    results = means.pop("model")._asdict() | {name: mean._asdict() for name, mean in means.items()}
    languages = {name: comparison.to_dict() for name, comparison in comparisons.items()}
    return results | {"languages": languages}, format_score_table(rows)
