"""The audit's tables as cells, which the terminal and the report share."""

from collections.abc import Iterable
from typing import NamedTuple

from conmt_fast.evaluation.audit import (
    FAILURE_COLUMNS,
    OPTIONAL_COLUMNS,
    SCORE_COLUMNS,
    Difference,
    RobustnessEvaluation,
    RobustnessRow,
)
from conmt_fast.evaluation.failures import FAILURE_KINDS
from conmt_fast.evaluation.significance import Proportion

AUDIT_NOTE = (
    "A row counts the sentences that it alters, and compares them with the same sentences when "
    "clean. Capitals are scored without case. [low, high] is a 95% interval, and ± is half of one."
)
_TITLES = {"bleu": "BLEU", "drop": "drop", "unknown": "<unk> %"}


class Table(NamedTuple):
    title: str
    lines: list[list[str]]  # the first is the header

    def format_text(self) -> str:
        name_width, *widths = (max(map(len, column)) for column in zip(*self.lines, strict=True))
        lines = (
            "   ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in self.lines
        )
        return "\n".join([f"{self.title}:", *lines])


def format_proportion(proportion: Proportion) -> str:
    low, high = proportion.compute_bounds()
    return f"{proportion.value:.1f} [{low:.1f}, {high:.1f}] {proportion.count}/{proportion.total}"


def format_score(value: float, interval: float | None, digit_count: int = 1) -> str:
    return f"{value:z.{digit_count}f}" + (
        "" if interval is None else f" ± {interval:.{digit_count}f}"
    )


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.0005 else f"{p_value:.3f}"


def format_cell(row: RobustnessRow, column: str) -> str:
    if column in row.metrics:
        return format_score(row.values[column], row.metric_intervals[column])
    if column not in row.proportions:
        return ""
    if column in FAILURE_KINDS:  # `failed` has the interval of them all
        return f"{row.values[column]:.1f} ({row.proportions[column].count})"
    return format_proportion(row.proportions[column])


def _list_titles(columns: Iterable[str]) -> list[str]:
    return [_TITLES.get(column, f"{column} %") for column in columns]


def _list_shown_columns(evaluation: RobustnessEvaluation, columns: Iterable[str]) -> list[str]:
    has_unknown_token = any(row.values.get("unknown") for row in evaluation.rows.values())
    shown = [name for name in evaluation.columns if name != "unknown" or has_unknown_token]
    return [column for column in columns if column in shown]


def create_audit_tables(system: str, evaluation: RobustnessEvaluation) -> list[Table]:
    """Return the table of failures, and that of the other columns if there are any."""
    groups = {
        f"The {system}'s failures": FAILURE_COLUMNS,
        f"The {system} under stress": (*SCORE_COLUMNS, *OPTIONAL_COLUMNS),
    }
    tables = []
    for title, group in groups.items():
        if columns := _list_shown_columns(evaluation, group):
            lines = [
                [name, f"{row.sentence_count:,}", *(format_cell(row, c) for c in columns)]
                for name, row in evaluation.rows.items()
            ]
            tables.append(Table(title, [["", "sentences", *_list_titles(columns)], *lines]))
    return tables


def create_difference_table(
    model: RobustnessEvaluation, differences: dict[str, dict[str, Difference]]
) -> Table:
    def format_difference(difference: Difference | None) -> str:
        if difference is None:
            return ""
        return f"{difference.value:+z.1f} (p {format_p_value(difference.p_value)})"

    columns = _list_shown_columns(model, ("failed", *SCORE_COLUMNS, *OPTIONAL_COLUMNS))
    lines = [
        [name, *(format_difference(row.get(column)) for column in columns)]
        for name, row in differences.items()
    ]
    return Table("The model minus the baseline", [["", *_list_titles(columns)], *lines])
