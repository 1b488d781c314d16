"""Writes and reads the file of `--segments`, which has a JSON line for each translated sentence."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sacrebleu.metrics import CHRF

from conmt_fast.data.readers.records import read_json_lines
from conmt_fast.evaluation.audit import RobustnessEvaluation, SentenceResult
from conmt_fast.evaluation.metrics import compute_statistics, create_bleu, score_sentences
from conmt_fast.evaluation.robustness import CLEAN, TYPED, Output, Outputs, PerturbedTestSet
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import write_lines
from conmt_fast.text.faults import Fault, FaultKind
from conmt_fast.text.normalization import normalize_text

Record = dict[str, Any]

_UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # some readers split lines at these
_REQUIRED_KEYS = {"row": str, "sentence": int, "translation": str}


def _score_test_set(
    evaluation: RobustnessEvaluation, test_set: PerturbedTestSet
) -> dict[str, list[float]]:
    """Return each applicable metric's sentence scores."""
    if not test_set.preserves_meaning:
        return {}
    scoring = test_set.get_scoring(evaluation.options)
    chrf = CHRF(lowercase=scoring.lowercase)
    translations, originals = (
        [evaluation.outputs[name][index].translation for index in test_set.sources]
        for name in (test_set.name, CLEAN)
    )
    metrics: dict[str, tuple[Any, list[list[str]]]] = {}
    if evaluation.references:
        references = [[texts[i] for i in test_set.sources] for texts in evaluation.references]
        bleu = create_bleu(scoring, evaluation.references[0], effective_order=True)
        metrics = {"bleu": (bleu, references), "chrf": (chrf, references)}
    if test_set.name != CLEAN:
        metrics["clean_chrf"] = chrf, [originals]
    return {
        name: score_sentences(metric, compute_statistics(metric, [translations], texts)[0]).tolist()
        for name, (metric, texts) in metrics.items()
    }


def _describe_result(result: SentenceResult, scores: dict[str, float]) -> Record:
    items = result.list_items()
    percentages = {k: 100 * sum(items[k]) / len(items[k]) for k in ("kept", "terms") if items[k]}
    warnings = [{"kind": f.kind.name.lower(), "text": f.text} for f in result.faults or ()]
    return {
        "translation": result.translation,
        "scores": scores | percentages,
        "changed": result.is_changed,
        "failures": result.failures,
        "warnings": None if result.faults is None else warnings,
    }


def _iterate_results(evaluation: RobustnessEvaluation) -> Iterator[Record]:
    for test_set in evaluation.test_sets:
        scores = _score_test_set(evaluation, test_set)
        for position, result in enumerate(evaluation.results[test_set.name].values()):
            yield _describe_result(result, {name: row[position] for name, row in scores.items()})


def _iterate_records(systems: dict[str, RobustnessEvaluation]) -> Iterator[Record]:
    model = systems["model"]
    results = {system: _iterate_results(evaluation) for system, evaluation in systems.items()}
    for test_set in model.test_sets:
        for index, source in test_set.sources.items():
            by_system = {system: next(records) for system, records in results.items()}
            record = {"row": test_set.name, "sentence": index + 1}
            record["source"] = source if model.has_sources else None
            yield record | by_system.pop("model") | by_system


def write_segments(path: Path, systems: dict[str, RobustnessEvaluation]) -> None:
    lines = (json.dumps(record, ensure_ascii=False) for record in _iterate_records(systems))
    escape_line_breaks = partial(_UNICODE_LINE_BREAK.sub, lambda match: f"\\u{ord(match[0]):04x}")
    write_lines(path, map(escape_line_breaks, lines))


def _parse_record(record: Any, location: str) -> tuple[str | None, Output]:
    """Return the source, if the record has one, and the output."""
    remedy = "give a file that --segments wrote, or use --baseline-translations for plain text"
    if not isinstance(record, dict):
        raise UserError(f"{location}: not one JSON object; {remedy}")
    if type(number := record.get("sentence")) is float and number.is_integer():
        record["sentence"] = int(number)  # a data frame may save 1 as 1.0
    for key, value_type in _REQUIRED_KEYS.items():
        if type(record.get(key)) is not value_type:
            expected = "an integer" if value_type is int else "a string"
            raise UserError(f'{location}: "{key}" is missing or is not {expected}; {remedy}')
    source, warnings = record.get("source"), record.get("warnings")
    if not isinstance(source, str | None):
        raise UserError(f'{location}: "source" is not a string; {remedy}')
    try:
        faults = [Fault(FaultKind[w["kind"].upper()], str(w["text"])) for w in warnings or ()]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f'{location}: "warnings" is not a list of known warnings; {remedy}'
        ) from None
    output = Output(record["translation"].strip(), None if warnings is None else faults)
    return None if source is None else normalize_text(source), output


def read_segments(path: Path, test_sets: list[PerturbedTestSet]) -> Outputs:
    """Return the saved translation of each sentence of `test_sets`. Other lines are ignored."""
    by_name = {test_set.name: test_set for test_set in test_sets}
    outputs: Outputs = {name: {} for name in by_name}
    for number, record in read_json_lines(path):
        if record == []:  # a blank line
            continue
        location = f"{path}, line {number}"
        source, output = _parse_record(record, location)
        name, index = record["row"], record["sentence"] - 1
        if name not in by_name or index not in by_name[name].sources:
            continue
        expected = by_name[name].sources[index]
        if expected and source is not None and source != expected:
            cause = f"sentence {index + 1} of the row {name} has another source"
            raise UserError(f"{location}: {cause}; {_suggest_remedy(by_name[name])}")
        if outputs[name].setdefault(index, output) != output:
            cause = f"sentence {index + 1} of the row {name} has a second translation"
            raise UserError(f"{location}: {cause}; keep the lines of one evaluation in a file")
    for name, test_set in by_name.items():
        if missing := test_set.sources.keys() - outputs[name].keys():
            part = f"sentence {min(missing) + 1} of the row" if outputs[name] else "the row"
            raise UserError(f"{path} lacks {part} {name}; {_suggest_remedy(test_set)}")
    return outputs


def _suggest_remedy(test_set: PerturbedTestSet) -> str:
    if test_set.is_variant:
        return "save the baseline again with the same --source"
    flags = "the same --typed" if test_set.name == TYPED else "--stress"
    return (
        f"save the baseline again with {flags}, the same --source and languages, and this version"
    )
