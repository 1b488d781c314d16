"""The table of a study's results, in Markdown and in LaTeX."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from conmt_fast.evaluation.study_results import Estimate, Row, get_estimates
from conmt_fast.runtime.console import escape_control_characters

_MARKDOWN_TITLES = {"stress_bleu": "perturbed BLEU", "stress_changed": "changed %"}
_LATEX_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "identical": r"Identical (\%)",
    "stress_bleu": "Perturbed BLEU",
    "stress_changed": r"Changed (\%)",
}
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\, they would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
    }
)


class _Line(NamedTuple):
    labels: list[str]  # the variant and, with --per-language, the source file or "mean"
    row: Row
    estimates: dict[str, Estimate]
    gain: str  # in BLEU; empty for the baseline, as is `p_value`
    p_value: str
    minutes: str


def _create_line(labels: list[str], row: Row, baseline: Row) -> _Line:
    gain = f"{row['bleu'] - baseline['bleu']:+.2f}" if row["p_values"] else ""
    p_value = f"{row['p_values']['bleu']:.3f}" if row["p_values"] else ""
    labels = list(map(escape_control_characters, labels))
    return _Line(labels, row, get_estimates(row), gain, p_value, f"{row['seconds'] / 60:.1f}")


def _iterate_lines(rows: dict[str, Row]) -> Iterator[_Line]:
    baseline = next(iter(rows.values()))
    for variant, row in rows.items():
        for name, language_row in row.get("languages", {}).items():
            yield _create_line([variant, name], language_row, baseline["languages"][name])
        yield _create_line([variant, "mean"] if "languages" in row else [variant], row, baseline)


def _format_estimate(estimate: Estimate | None, separator: str) -> str:
    if estimate is None:
        return ""
    return separator.join(f"{value:.2f}" for value in estimate if value is not None)


def _describe_statistics(row: Row) -> str:
    if (seed_count := len(row["seeds"])) == 1:
        return "One seed. p is against the first method, by a paired bootstrap over sentences."
    return (
        f"Mean and standard deviation over {seed_count} seeds. p is against the first method, and "
        "counts the variance between seeds and between sentences."
    )


def format_study_table(rows: dict[str, Row]) -> str:
    lines = list(_iterate_lines(rows))
    metrics = list(lines[-1].estimates)
    header = ["method", "source"][: len(lines[0].labels)]
    header += [_MARKDOWN_TITLES.get(name, name) for name in metrics]
    header += ["BLEU gain", "p", "minutes", "BLEU by seed"]
    table = [header, ["---"] * len(header)]
    for line in lines:
        labels = [re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", label) for label in line.labels]
        scores = [_format_estimate(line.estimates.get(name), " ± ") for name in metrics]
        seeds = " ".join(
            f"{seed['bleu']:.2f}" + ("*" if seed["final_stage"] == "base" else "")
            for seed in line.row["seeds"].values()
        )
        table.append([*labels, *scores, line.gain, line.p_value, line.minutes, seeds])
    note = f"{_describe_statistics(lines[0].row)} * marks a final model from stage 1."
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", note])


def escape_latex(text: str) -> str:
    """Two hyphens would otherwise become a dash."""
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))


def format_latex_table(rows: dict[str, Row]) -> str:
    """Return a `tabular` for the booktabs package, without a float or a caption."""

    def join_cells(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = list(_iterate_lines(rows))
    metrics = [name for name in lines[-1].estimates if name in _LATEX_TITLES]
    label_titles = ["Method", "Source"][: len(lines[0].labels)]
    titles = [*(_LATEX_TITLES[name] for name in metrics), r"$\Delta$BLEU", "$p$", "Minutes"]
    body = []
    for line in lines:
        scores = [_format_estimate(line.estimates.get(name), r" \pm ") for name in metrics]
        numbers = [
            cell and f"${cell}$" for cell in (*scores, line.gain, line.p_value, line.minutes)
        ]
        body.append(join_cells([*map(escape_latex, line.labels), *numbers]))
        if "languages" in line.row and line is not lines[-1]:
            body.append(r"\addlinespace")
    signature = next(iter(lines[0].row["seeds"].values()))["signature"]
    return "\n".join(
        [
            r"% Requires \usepackage{booktabs}.",
            f"% {_describe_statistics(lines[0].row)}",
            f"% BLEU signature: {signature}",
            rf"\begin{{tabular}}{{{'l' * len(label_titles)}{'r' * len(titles)}}}",
            r"\toprule",
            join_cells([*label_titles, *titles]),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )
