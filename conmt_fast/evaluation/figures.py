"""A study's plot, and the report's plots, which are SVG data URLs with no user-supplied text."""

import base64
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from conmt_fast.evaluation.audit import RobustnessEvaluation, RobustnessRow
from conmt_fast.evaluation.metrics import Evaluation
from conmt_fast.evaluation.study_results import Estimate, Row, get_estimates
from conmt_fast.runtime.console import escape_control_characters

_COLORS = {"model": "#1f63b5", "baseline": "#c8641b"}
_CURVES = (("training", "L_N", ":"), ("validation", "valid_loss", ".-"))  # label, log key, style
_PANEL_TITLES = {
    "failed": "failed (%) ↓",
    "changed": "changed (%) ↓",
    "kept": "spans kept (%) ↑",
    "bleu": "BLEU ↑",
    "drop": "BLEU lost ↓",
}
_STUDY_PANELS = {
    "bleu": "BLEU ↑",
    "stress_bleu": "BLEU on perturbed text ↑",
    "stress_changed": "translations changed (%) ↓",
    "identical": "identical on paraphrases (%) ↑",
}
_MARKERS = "osD^vPX"  # 7 markers and 10 colors give 70 distinct lines
_MAX_LINEAR_TIME_RATIO = 10
_UNDATED_METADATA: dict[str, dict[str, None]] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None},
}
LogEntries = list[dict[str, Any]]


def render_figure(figure: Figure, image_format: str) -> bytes:
    image = io.BytesIO()
    # Publishers reject PDFs with the default Type 3 fonts.
    with rc_context({"pdf.fonttype": 42}):
        metadata = _UNDATED_METADATA.get(image_format)
        figure.savefig(image, format=image_format, dpi=200, metadata=metadata)
    return image.getvalue()


def _create_axes(x_label: str, y_label: str) -> Any:
    axes = Figure(figsize=(5, 3.2), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _to_data_url(axes: Any, with_legend: bool = True) -> str:
    if with_legend:
        axes.legend(frameon=False, fontsize="small")
    image = render_figure(axes.figure, "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()


def _get_bar(row: RobustnessRow, column: str) -> tuple[float, float, float]:
    """Return a value, and its distances from the two ends of its interval."""
    value = row.values.get(column, np.nan)
    if column in row.proportions:
        low, high = row.proportions[column].compute_bounds()
        return value, value - low, high - value
    error = row.metric_intervals.get(column) or 0
    return value, error, error


def plot_robustness(robustness: dict[str, RobustnessEvaluation]) -> str:
    """Plot one panel per main column of the robustness table, with one bar per system."""
    names = list(robustness["model"].rows)
    columns = [column for column in _PANEL_TITLES if column in robustness["model"].columns]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    height = 0.8 / len(robustness)
    for axes, column in zip(panels, columns, strict=True):
        for index, (system, evaluation) in enumerate(robustness.items()):
            positions = np.arange(len(names)) - 0.4 + (index + 0.5) * height
            values, *errors = np.array([_get_bar(evaluation.rows[n], column) for n in names]).T
            style = {"color": _COLORS[system], "error_kw": {"linewidth": 0.8}}
            axes.barh(positions, values, height, xerr=errors, label=system, **style)
        axes.set_title(_PANEL_TITLES[column], fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        if column in ("failed", "changed", "kept"):
            axes.set_xlim(0, 100)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    if len(robustness) > 1:
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return _to_data_url(panels[0], with_legend=False)


def plot_bleu_by_paraphrase_rate(evaluations: dict[str, Evaluation]) -> str:
    axes = _create_axes("inputs paraphrased (%)", "BLEU")
    rates = np.linspace(0, 1, 6)
    for system, evaluation in evaluations.items():
        scores = [evaluation.compute_expected_bleu(rate) for rate in rates]
        axes.plot(100 * rates, scores, "o-", color=_COLORS[system], label=system)
    return _to_data_url(axes)


def plot_sentence_bleu(evaluations: dict[str, Evaluation]) -> str:
    axes = _create_axes("sentence BLEU", "translations")
    scores = [e.compute_sentence_bleu().ravel().clip(max=100) for e in evaluations.values()]
    colors = [_COLORS[system] for system in evaluations]
    axes.hist(scores, np.linspace(0, 100, 11), color=colors, label=list(evaluations))
    return _to_data_url(axes)


def _iterate_points(entries: LogEntries, key: str) -> Iterator[tuple[int, float]]:
    """Yield (step, value), numbering the steps of stage 2 after those of stage 1."""
    base_steps = max((entry["step"] for entry in entries if entry["stage"] == "base"), default=0)
    offsets = {"base": 0, "meta": base_steps}
    for entry in entries:
        if key in entry and entry["stage"] in offsets:
            yield entry["step"] + offsets[entry["stage"]], entry[key]


def plot_training_curves(logs: dict[str, LogEntries]) -> str:
    axes = _create_axes("updates of stages 1 and 2", "L_N")
    for system, entries in logs.items():
        for label, key, style in _CURVES:
            if points := list(_iterate_points(entries, key)):
                steps, losses = zip(*points, strict=True)
                axes.plot(steps, losses, style, color=_COLORS[system], label=f"{system}, {label}")
    return _to_data_url(axes)


def _split_estimates(estimates: list[Estimate]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the means, and the standard deviations unless there is only one seed."""
    means, deviations = zip(*estimates, strict=True)
    return np.array(means), None if None in deviations else np.array(deviations)


def _get_minutes(row: Row) -> Estimate:
    deviation = row["std"]["seconds"]
    return Estimate(row["seconds"] / 60, deviation and deviation / 60)


def plot_study(lines: dict[str, list[Row]]) -> Figure:
    """Plot one panel per metric against training time. `lines` maps a label to a study's rows."""
    all_rows = [row for rows in lines.values() for row in rows]
    metrics = [name for name in _STUDY_PANELS if name in get_estimates(all_rows[0])]
    labels = list(map(escape_control_characters, lines))
    width = max(3.2 * len(metrics), 4.5)
    label_width = 0.7 + 0.075 * max(map(len, labels))  # in inches, with the line's symbol
    column_count = min(max(int(width / label_width), 1), len(labels))
    size = max(width, label_width), 2.9 + 0.22 * math.ceil(len(labels) / column_count)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(metrics), sharex=True, squeeze=False)[0]
    seconds = [row["seconds"] for row in all_rows]
    for axes, metric in zip(panels, metrics, strict=True):
        for index, rows in enumerate(lines.values()):
            rows = sorted(rows, key=lambda row: row["seconds"])
            x, x_errors = _split_estimates(list(map(_get_minutes, rows)))
            y, y_errors = _split_estimates([get_estimates(row)[metric] for row in rows])
            style = {"marker": _MARKERS[index % len(_MARKERS)], "color": f"C{index}"}
            axes.errorbar(
                x, y, y_errors, x_errors, markersize=4, capsize=2, elinewidth=0.8, **style
            )
        axes.set(xlabel="training time (minutes)", ylabel=_STUDY_PANELS[metric])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if max(seconds) > _MAX_LINEAR_TIME_RATIO * min(seconds) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
    handles = panels[0].containers
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a user's $ stays text
    return figure
