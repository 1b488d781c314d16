"""A study's results as JSON values: means, standard deviations and p-values over the seeds."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from conmt_fast.evaluation.audit import SCORE_COLUMNS
from conmt_fast.evaluation.metrics import METRIC_NAMES, Metric, Scores, average_scores
from conmt_fast.evaluation.robustness import ALL_PERTURBATIONS
from conmt_fast.evaluation.significance import Bootstrap, average_bootstraps

Row = dict[str, Any]


class ScoredTestSet(NamedTuple):
    """One run's results on one test set."""

    scores: Scores
    metrics: dict[str, Metric]
    stress: dict[str, Row] | None  # from `RobustnessEvaluation.to_dict`


class RunResult(NamedTuple):
    test_sets: dict[str, ScoredTestSet]  # with --per-language, one for each source file
    final_stage: str
    seconds: float
    path: str


class Estimate(NamedTuple):
    mean: float
    std: float | None  # over the seeds; None with one seed


def get_estimates(row: Row) -> dict[str, Estimate]:
    """Return a row's metrics. `stress_bleu` and `stress_changed` pool all perturbations."""
    estimates = {k: Estimate(row[k], row["std"][k]) for k in METRIC_NAMES if k in row}
    if pooled := row.get("stress", {}).get(ALL_PERTURBATIONS):
        for name in ("bleu", "changed"):
            estimates[f"stress_{name}"] = Estimate(pooled[name], pooled["std"][name])
    return estimates


def _list_values(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def _compute_means(rows: Sequence[Row], names: Iterable[str]) -> Row:
    return {k: fmean(values) if (values := _list_values(rows, k)) else None for k in names}


def _summarize_seeds(rows: Sequence[Row], names: Iterable[str]) -> Row:
    """Return the mean of each of `names`, and the sample standard deviations under "std"."""
    means = _compute_means(rows, names)
    deviations = {k: stdev(v) if len(v := _list_values(rows, k)) > 1 else None for k in means}
    return means | {"std": deviations}


def _group_by_kind(audits: Sequence[dict[str, Row]]) -> dict[str, list[Row]]:
    kinds = dict.fromkeys(kind for audit in audits for kind in audit)
    return {kind: [audit[kind] for audit in audits if kind in audit] for kind in kinds}


def _describe_run(result: RunResult, names: Sequence[str]) -> Row:
    """Return the run's mean scores over the test sets `names`."""
    test_sets = [result.test_sets[name] for name in names]
    row = average_scores([test_set.scores for test_set in test_sets])._asdict()
    if audits := [test_set.stress for test_set in test_sets if test_set.stress]:
        row["stress"] = {
            kind: {"sentences": sum(_list_values(rows, "sentences"))}
            | _compute_means(rows, SCORE_COLUMNS)
            for kind, rows in _group_by_kind(audits).items()
        }
    return row | {"final_stage": result.final_stage, "seconds": result.seconds, "run": result.path}


def summarize_study(
    results: dict[str, dict[int, RunResult]], per_language: bool = False
) -> dict[str, Row]:
    """`results` is by variant and then by seed. The first variant is the baseline."""
    bootstraps = {
        variant: {
            name: Bootstrap([run.test_sets[name].metrics for run in runs.values()])
            for name in next(iter(runs.values())).test_sets
        }
        for variant, runs in results.items()
    }
    baseline = next(iter(results))

    def create_row(variant: str, names: Sequence[str]) -> Row:
        bootstrap, baseline_bootstrap = (
            average_bootstraps([bootstraps[key][name] for name in names])
            for key in (variant, baseline)
        )
        by_seed = {seed: _describe_run(run, names) for seed, run in results[variant].items()}
        runs = list(by_seed.values())
        row = _summarize_seeds(runs, [*bootstrap.values, "seconds"])
        is_baseline = variant == baseline
        row["p_values"] = None if is_baseline else bootstrap.compute_p_values(baseline_bootstrap)
        if audits := _group_by_kind([run["stress"] for run in runs if "stress" in run]):
            row["stress"] = {
                kind: {"sentences": rows[0]["sentences"]} | _summarize_seeds(rows, SCORE_COLUMNS)
                for kind, rows in audits.items()
            }
        return row | {"seeds": by_seed}

    rows = {}
    for variant, by_name in bootstraps.items():
        rows[variant] = create_row(variant, list(by_name))
        if per_language:
            rows[variant]["languages"] = {name: create_row(variant, [name]) for name in by_name}
    return rows
