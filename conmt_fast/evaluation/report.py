"""The HTML report. All user-supplied text is escaped."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from conmt_fast.evaluation import figures
from conmt_fast.evaluation.audit_tables import (
    AUDIT_NOTE,
    format_p_value,
    format_proportion,
    format_score,
)
from conmt_fast.evaluation.comparison import SYNTHETIC_NOTE, Comparison
from conmt_fast.evaluation.report_examples import (
    escape_text,
    find_worst_sentences,
    render_example,
    render_least_consistent,
    render_row,
    render_worst_examples,
)
from conmt_fast.evaluation.requirements import RequirementResult
from conmt_fast.evaluation.verdict import SIGNIFICANCE_LEVEL, Figure, Verdict, describe_finding

_METRIC_DESCRIPTIONS = {
    "bleu": "BLEU over all source variants",
    "chrf": "chrF over all source variants",
    "identical": "percent of the pairs of source variants with the same translation",
    "pair_chrf": "chrF between the translations of two source variants",
    "worst_chrf": "chrF of each sentence's worst source variant",
}
_ROW_DEFINITIONS = {
    "clean": "The test sentences, as they are in the first source file.",
    "slip": "A typing error, or a change of case or punctuation, that keeps the meaning. Each kind "
    "has a row, whose examples show it. The row <em>all slips</em> pools those rows.",
    "typed": "The sentences with errors that were learned from real typing, by --typed.",
    "wording, variant": "Another source file, with a paraphrase of each sentence.",
    "protected span": "A number, address, placeholder, tag or emoji, which a translation must "
    "keep. Each <em>added</em> row inserts one into a fifth of the sentences.",
}
_COLUMN_DEFINITIONS = {
    "failed": "Translations that are blank, repeated, untranslated or truncated. These checks read "
    "only the source and the translation, so they miss a fluent translation that is wrong.",
    "blank": "The translation has no letter or digit.",
    "repeated": "It repeats itself, or many different sources get this same translation.",
    "untranslated": "Nearly all of its words, and at least three, are copied from the source.",
    "truncated": "It reached the model's length limit, or is much shorter than its source.",
    "changed": "Translations that differ in any way from the clean sentence's. Lower is more "
    "stable, but a change need not be an error.",
    "kept": "The source's protected spans that the translation has too.",
    "terms": "The glossary terms whose target term is in the translation.",
    "unknown": "&lt;unk&gt;: translations that lack a character, which the model could not write.",
    "bleu": "BLEU and chrF measure the words and the characters that translations share with the "
    "references, from 0 to 100. Higher is better.",
    "drop": "The BLEU that a row's sentences lose when they are altered.",
}
_STATISTICS_DEFINITIONS = {
    "interval": "The range in which the figure would lie for other sentences of this kind, with "
    "95% confidence: Wilson's for a percentage, and the bootstrap's (±) for a score.",
    "p": "The probability of so large a difference between two equally good systems. Below "
    f"{SIGNIFICANCE_LEVEL} it is called significant, with no correction for the number of rows.",
}
_SUMMARY_NOTE = (
    "A slip is a typing error that the audit adds. A percentage is followed by its 95% interval "
    "and its count. The section Terms defines the rest."
)
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Reliability report</title><style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 64rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { margin: 0; font-size: 1.6rem } h2 { margin: 2rem 0 .6rem; font-size: 1.25rem }
.good { --color: #17663a; --tint: #e5f4ea } .bad { --color: #a82020; --tint: #fbe9e7 }
.warning { --color: #805300; --tint: #fff4d9 } .neutral { --color: #39445a; --tint: #f1f3f7 }
#verdict { border-left: .4rem solid var(--color); background: var(--tint); padding: .8rem 1.2rem }
#summary { margin: .8rem 0 0 } #verdict h1 { color: var(--color) } #verdict p { margin: .4rem 0 0 }
.label { color: var(--color); background: var(--tint); border-radius: .3rem; padding: 0 .35rem;
  font-size: .85rem; font-weight: 600; white-space: nowrap }
table { border-collapse: collapse; width: 100%; margin-bottom: 1.2rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem;
  border-bottom: 1px solid #dde1e8 }
.sentence, .example { table-layout: fixed; font-size: .9rem }
.example div + div { margin-top: .3rem }
.scroll { overflow-x: auto } .scroll small { white-space: nowrap }
.audit { font-size: .85rem; white-space: nowrap; font-variant-numeric: tabular-nums }
.audit tr > * + * { text-align: right }
#findings tr > :first-child { width: 16% } #findings tr > :nth-child(2) { width: 26% }
#settings, #summary th small { overflow-wrap: anywhere; white-space: normal; font-weight: 400 }
#settings td:first-child, #terms td:first-child { font-weight: 600; width: 10rem }
caption { text-align: left; padding: .3rem .6rem; background: #f1f3f7; font-weight: 600 }
small, figcaption { color: #566074; font-size: .85rem } mark { background: #ffe08a }
pre { background: #f1f3f7; padding: .7rem 1rem; white-space: pre-wrap; user-select: all }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 1rem }
figure { margin: 0 } img { width: 100%; max-width: 32rem }
#audit-picture { max-width: none }
</style></head><body>"""


class Step(NamedTuple):
    explanation: str
    command: str


class ReportInputs(NamedTuple):
    names: dict[str, str]  # by system
    settings: dict[str, str]  # by label
    improvement_steps: list[Step]
    requirements: list[RequirementResult]
    logs: dict[str, figures.LogEntries]  # by system


def _render_table(attributes: str, rows: Iterable[str]) -> str:
    return "\n".join([f'<div class="scroll"><table {attributes}>', *rows, "</table></div>"])


def _render_verdict(verdict: Verdict, requirements: list[RequirementResult]) -> Iterator[str]:
    headline, grade = verdict.get_headline()
    reasons = list(verdict.list_reasons())
    if unmet_count := sum(not result.is_met for result in requirements):
        reasons.insert(0, f"{headline}.")
        headline = f"The model does not meet {unmet_count} of {len(requirements)} requirements"
        grade = "bad"
    yield f'<section id="verdict" class="{grade}"><h1>{headline}</h1>'
    yield from (f"<p>{escape_text(reason)}</p>" for reason in reasons)
    for result in requirements:
        label = 'good">met' if result.is_met else 'bad">not met'
        yield f'<p><span class="label {label}</span> '
        yield f"<code>{escape_text(str(result.requirement))}</code>:"
        yield f"the value is {result.format_value()}.</p>"
    yield "</section>"


def _render_estimate(figure: Figure, system: str) -> str:
    row, column = figure.rows[system], figure.column
    if proportion := row.proportions.get(column):
        value, _, details = format_proportion(proportion).partition(" ")
        return f"<strong>{value}%</strong> <small>{details}</small>"
    if column not in row.metrics:
        return ""
    value, _, details = format_score(row.values[column], row.metric_intervals[column]).partition(
        " "
    )
    return f"<strong>{value}</strong> <small>{details}</small>"


def _render_key_figures(verdict: Verdict, names: dict[str, str]) -> str:
    header = [f"{system}<br><small>{escape_text(name)}</small>" for system, name in names.items()]
    rows = [render_row(["", *header, *(["difference", "p"] if "baseline" in names else [])], "th")]
    for figure in verdict.key_figures:
        cells = [figure.label[0].upper() + figure.label[1:]]
        if not figure.is_comparable:
            cells[0] += ' <span class="label neutral">misleading here</span>'
        cells += [_render_estimate(figure, system) for system in names]
        if figure.difference:
            word = {"good": "better", "bad": "worse"}.get(figure.grade)
            label = f'&nbsp;<span class="label {figure.grade}">{word}</span>' if word else ""
            p_value = escape_text(format_p_value(figure.difference.p_value))
            cells += [f"{figure.difference.value:+z.1f}{label}", p_value]
        rows.append(render_row(cells))
    return _render_table('id="summary"', rows) + f"<p><small>{_SUMMARY_NOTE}</small></p>"


def _render_findings(verdict: Verdict, comparison: Comparison) -> Iterator[str]:
    model = comparison.robustness["model"]
    yield "<h2>The worst failure kinds</h2>"
    if not verdict.findings:
        yield "<p>No row of the audit stands out.</p>"
        return
    yield '<table id="findings" class="example">'
    yield render_row(["row", "what goes wrong", "an example's source", "its translation"], "th")
    for finding in verdict.findings:
        name, column = finding.row_name, finding.column
        text = describe_finding(finding.rows["model"], column)
        if (baseline := finding.rows.get("baseline")) and column in baseline.values:
            text += f"<br><small>baseline: {describe_finding(baseline, column)}</small>"
        (index,) = find_worst_sentences(model, name, 1, column)
        sides = "source", "translation"
        examples = [render_example(model, name, index, side, column == "changed") for side in sides]
        yield render_row([f"<strong>{name}</strong>", text, *examples])
    yield "</table>"


def _render_improvement(verdict: Verdict, steps: list[Step]) -> Iterator[str]:
    yield "<h2>How to improve it</h2>"
    if verdict.is_broken():
        yield "<p><strong>Fix the failures on clean text first.</strong> Check the languages and"
        yield "the input, and that the system works by itself. The training below makes a model"
        yield "follow its own translations of clean text, so it cannot repair those.</p>"
    for explanation, command in steps:
        yield f"<p>{escape_text(explanation)}</p><pre>{escape_text(command)}</pre>"


def _render_audit(comparison: Comparison) -> Iterator[str]:
    yield "<h2>The audit</h2>"
    if comparison.has_stress:
        url = figures.plot_robustness(comparison.robustness)
        yield f'<img id="audit-picture" src="{url}" alt="The tables below">'
    for title, (header, *lines) in comparison.create_audit_tables():
        rows = [render_row(list(map(escape_text, header)), "th")]
        rows += [render_row(list(map(escape_text, line))) for line in lines]
        yield _render_table('class="audit"', [f"<caption>{title}</caption>", *rows])
    yield f"<p><small>{AUDIT_NOTE}</small></p>"


def _render_scores(comparison: Comparison) -> Iterator[str]:
    columns = []
    for system, bootstrap in comparison.bootstraps.items():
        intervals = comparison.compute_score_intervals(system)
        cells = {k: format_score(value, intervals[k], 2) for k, value in bootstrap.values.items()}
        proportions = comparison.get_score_proportions(system)
        columns.append(cells | {k: format_proportion(p) for k, p in proportions.items()})
    differences = comparison.score_differences
    header = ["metric", *comparison.evaluations, *(["difference", "p"] if differences else [])]
    yield '<h2>Scores</h2><table id="scores">'
    yield render_row(header, "th")
    for name in columns[0]:
        row = [f"{name}<br><small>{_METRIC_DESCRIPTIONS[name]}</small>"]
        row += [column[name] for column in columns]
        if difference := differences.get(name):
            row += [f"{difference.value:+z.2f}", f"{difference.p_value:.3f}"]
        yield render_row(row)
    yield "</table>"


def _render_figures(comparison: Comparison, logs: dict[str, figures.LogEntries]) -> Iterator[str]:
    evaluations = comparison.evaluations
    urls = {}
    if len(evaluations["model"].translations) > 1:
        caption = "BLEU as more inputs are paraphrased (the paper's Figure 3)"
        urls[caption] = figures.plot_bleu_by_paraphrase_rate(evaluations)
    urls["Sentence BLEU (the paper's Figure 4)"] = figures.plot_sentence_bleu(evaluations)
    if any(logs.values()):
        urls["Training curves"] = figures.plot_training_curves(logs)
    yield '<h2>Figures</h2><div class="figures">'
    for caption, url in urls.items():
        yield f'<figure><img src="{url}" alt="{caption}">'
        yield f"<figcaption>{caption}</figcaption></figure>"
    yield "</div>"


def _render_terms(comparison: Comparison) -> Iterator[str]:
    columns = comparison.robustness["model"].columns
    definitions = {name: text for name, text in _COLUMN_DEFINITIONS.items() if name in columns}
    yield '<h2>Terms</h2><table id="terms">'
    yield from map(render_row, (_ROW_DEFINITIONS | definitions | _STATISTICS_DEFINITIONS).items())
    yield "</table>"


def _render_settings(settings: dict[str, str]) -> Iterator[str]:
    yield '<h2>What was measured</h2><table id="settings">'
    yield from (render_row([label, escape_text(text)]) for label, text in settings.items() if text)
    yield "</table>"


def render_report(verdict: Verdict, inputs: ReportInputs) -> str:
    comparison = verdict.comparison
    has_sources = comparison.robustness["model"].has_sources
    lines = [_HEAD, *_render_verdict(verdict, inputs.requirements)]
    lines.append(_render_key_figures(verdict, inputs.names))
    if comparison.has_synthetic_paraphrase:
        lines.append(f"<p><strong>{SYNTHETIC_NOTE}</strong></p>")
    if has_sources:
        lines += _render_findings(verdict, comparison)
    lines += _render_improvement(verdict, inputs.improvement_steps)
    lines += _render_settings(inputs.names | inputs.settings)
    if has_sources:
        lines += _render_audit(comparison)
    if comparison.evaluations:
        lines += [*_render_scores(comparison), *_render_figures(comparison, inputs.logs)]
    lines += _render_terms(comparison)
    if has_sources:
        lines += render_worst_examples(comparison.robustness)
    if comparison.evaluations and len(comparison.evaluations["model"].translations) > 1:
        lines += render_least_consistent(comparison)
    return "\n".join([*lines, "</body></html>\n"])
