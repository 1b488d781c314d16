"""The report's example sentences, and its HTML helpers. All user-supplied text is escaped."""

import html
import re
from collections.abc import Iterator, Sequence
from heapq import nlargest

import numpy as np
from rapidfuzz.distance import Indel

from conmt_fast.evaluation.audit import RobustnessEvaluation, SentenceResult
from conmt_fast.evaluation.comparison import Comparison
from conmt_fast.evaluation.failures import NOT_COPIED
from conmt_fast.evaluation.robustness import CLEAN, PerturbedTestSet
from conmt_fast.runtime.console import escape_control_characters

_WORD = re.compile(r"(?:[^\W\u3040-\u30ff\u4e00-\u9fff]+|\S)\s*")  # kana and Han: one per character
_MAX_EXAMPLES = 3  # per perturbed test set
_MIN_EXAMPLE_LENGTH = 25  # in characters; keeps very short sentences from ranking as the worst
_READABLE_LENGTH = 100  # a longer example ranks lower
_MAX_SHOWN_LENGTH = 250
_MAX_INCONSISTENT_SENTENCES = 20


def escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))


def render_row(cells: Sequence[str], tag: str = "td") -> str:
    return "<tr>" + "".join(f'<{tag} dir="auto">{cell}</{tag}>' for cell in cells) + "</tr>"


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[:_MAX_SHOWN_LENGTH]}…"


def _render_diff(text: str, other: str) -> str:
    """Return `text` as HTML, with the words that differ from `other` highlighted."""
    words, other_words = (_WORD.findall(_shorten(each)) for each in (text, other))
    opcodes = Indel.opcodes([w.strip() for w in words], [w.strip() for w in other_words])
    segments = []
    for opcode in opcodes:
        segment = escape_text("".join(words[opcode.src_start : opcode.src_end]))
        if opcode.tag != "equal" and segment:
            segment = f"<mark>{segment.strip()}</mark>" + (" " if segment.endswith(" ") else "")
        segments.append(segment)
    return "".join(segments) or "<small>(empty)</small>"


def _compute_severity(
    evaluation: RobustnessEvaluation, test_set: PerturbedTestSet, index: int, column: str | None
) -> float:
    """Return how well sentence `index` shows the faults of `column`, or of any; 0 for none."""
    clean, result = (evaluation.results[name][index] for name in (CLEAN, test_set.name))
    checks_spans = test_set.name == CLEAN or not test_set.preserves_meaning
    severities = {
        "failed": 0.0 if not result.failures else 2.0 if clean.failures else 4.0,
        "kept": float(checks_spans and not all(result.spans.protected)),
        "changed": 0.0,
    }
    if result.is_changed:
        before, after = (_shorten(each.translation).lower() for each in (clean, result))
        length = max(len(before) + len(after), 2 * _MIN_EXAMPLE_LENGTH)
        severities["changed"] = max(Indel.distance(before, after), 1) / length
    severity = severities[column] if column else sum(severities.values())
    shown_length = max(len(result.source), len(result.translation))
    return severity / max(shown_length / _READABLE_LENGTH, 1) ** 0.5


def find_worst_sentences(
    evaluation: RobustnessEvaluation, row_name: str, count: int, column: str | None = None
) -> list[int]:
    test_set = next(each for each in evaluation.test_sets if each.name == row_name)
    indices = evaluation.list_counted_indices(test_set)
    severities = {i: _compute_severity(evaluation, test_set, i, column) for i in indices}
    return nlargest(count, filter(severities.get, severities), key=severities.__getitem__)


def _render_labels(result: SentenceResult) -> str:
    labels = list(result.failures)
    if not all(result.spans.protected):
        is_restored = any(fault.kind in NOT_COPIED for fault in result.faults or ())
        labels.append("span restored by a retry" if is_restored else "span not kept")
    return "".join(f' <span class="label bad">{label}</span>' for label in labels)


def render_example(
    evaluation: RobustnessEvaluation, row_name: str, index: int, side: str, has_clean: bool = True
) -> str:
    """Return the `source` or the `translation` of a sentence, below that of the clean one."""
    results = [evaluation.results[name][index] for name in dict.fromkeys([CLEAN, row_name])]
    texts = [getattr(result, side) for result in results]
    lines = []
    for result, text, other in zip(results, texts, reversed(texts), strict=True):
        labels = _render_labels(result) if side == "translation" else ""
        lines.append(f'<div dir="auto">{_render_diff(text, other)}{labels}</div>')
    return "".join(lines if has_clean else lines[-1:])


def render_worst_examples(robustness: dict[str, RobustnessEvaluation]) -> Iterator[str]:
    model = robustness["model"]
    yield "<h2>The worst examples of each row</h2>"
    yield "<p>Each cell has the clean sentence above the altered one.</p>"
    for name in (test_set.name for test_set in model.test_sets if test_set.name in model.rows):
        worst = find_worst_sentences(model, name, _MAX_EXAMPLES)
        yield f'<table class="example"><caption>{name}</caption>'
        yield render_row(["source", *robustness] if worst else ["No sentence degraded."], "th")
        for index in worst:
            cells = [
                render_example(each, name, index, "translation") for each in robustness.values()
            ]
            yield render_row([render_example(model, name, index, "source"), *cells])
        yield "</table>"


def render_least_consistent(comparison: Comparison) -> Iterator[str]:
    model = comparison.evaluations["model"]
    pair_chrf = model.metrics["pair_chrf"].statistics[:, 0]
    indices = np.flatnonzero(model.metrics["identical"].statistics[:, 0] < 100)
    columns = {"source": comparison.sources} if comparison.robustness["model"].has_sources else {}
    columns |= {system: result.translations for system, result in comparison.evaluations.items()}
    yield "<h2>The least consistent sentences</h2>"
    if len(indices) == 0:
        yield "<p>All variants of each sentence get the same translation.</p>"
    for index in indices[pair_chrf[indices].argsort(kind="stable")][:_MAX_INCONSISTENT_SENTENCES]:
        yield '<table class="sentence"><caption>Reference:'
        yield f"<bdi>{escape_text(_shorten(model.references[0][index]))}</bdi>"
        yield f"<small>pair_chrf {pair_chrf[index]:.0f}</small></caption>"
        yield render_row(list(columns), "th")
        groups = [[texts[index] for texts in variants] for variants in columns.values()]
        for variant in range(len(model.translations)):
            other = 0 if variant else 1  # the first variant is compared with the second
            yield render_row([_render_diff(group[variant], group[other]) for group in groups])
        yield "</table>"
