"""Scores a system's translations, and how much they change when its input is reworded or mistyped.

The system is a run, a pretrained model, a command, or any toolkit's translations in files.
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conmt_fast import __version__
from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import (
    ColumnOptions,
    DeviceOptions,
    PretrainedOptions,
    ScoringOptions,
    SearchOptions,
)
from conmt_fast.config.parsing import parse_flags, validate_column_flags
from conmt_fast.evaluation.requirements import (
    UNMET_EXIT_STATUS,
    Requirement,
    RequirementResult,
    check_requirements,
    validate_key_names,
    validate_results,
)
from conmt_fast.pipeline.outputs import validate_output_file
from conmt_fast.pipeline.run_directory import find_run
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError, import_extra
from conmt_fast.runtime.files import is_stream, write_bytes

if TYPE_CHECKING:
    from conmt_fast.data.readers.columns import Languages
    from conmt_fast.data.readers.test_sets import EvaluationFiles
    from conmt_fast.evaluation.comparison import Comparison
    from conmt_fast.evaluation.verdict import Verdict

_USAGE = (
    "((MODEL | --command CMD) --source A [B ...] | --translations A [B ...]) "
    "[--reference R [R2 ...]] [--stress] [options]"
)


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = ArgumentParser("evaluate", __doc__, _USAGE)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="Use this run directory, or pretrained model's name or directory.",
    )
    for name, metavar, help in (
        ("--command", "CMD", "Translate by this shell command, from stdin to stdout."),
        ("--baseline", "MODEL", "Test against this model, or a file that --segments saved."),
        ("--baseline-command", "CMD", "Test against this shell command."),
    ):
        add(name, metavar=metavar, help=help)
    for name, help in (
        ("--baseline-translations", "Test against these files, one for each source."),
        ("--source", "Translate this file, and each of its paraphrased versions."),
        ("--reference", "Score against these references; the audit needs none."),
        ("--translations", "Score these files, one for each source, in place of MODEL."),
    ):
        add(name, nargs="+", default=[], metavar="FILE", help=help)
    for name, help in (
        ("--stress", "Audit robustness to typos, case, punctuation, numbers, URLs and emoji."),
        ("--reword", "Add a paraphrase of each source, made by the run's sampler."),
        ("--per-language", "Score each source alone, with its own or the one reference."),
        ("--json", "Print one JSON object."),
    ):
        add(name, action="store_true", help=help)
    help = "Add a row to the audit, with errors learned from real input and its correction."
    add("--typed", nargs=2, default=[], metavar=("TYPED", "CLEAN"), help=help)
    help = "Exit with 3 unless this key of the JSON is <= or >= the number. It can be repeated."
    add("--require", action="append", default=[], metavar="'KEY<=X'", help=help)
    add("--report", type=Path, metavar="FILE.html", help="Write an HTML report too.")
    help = "Write each translated sentence with its scores and failures, as JSON lines."
    add("--segments", type=Path, metavar="FILE", help=help)
    parser.add_options(
        ColumnOptions, ScoringOptions, PretrainedOptions, SearchOptions, DeviceOptions
    )
    flags = parser.parse(argv)
    flags.require = list(map(Requirement.parse, flags.require))
    flags.stress = flags.stress or bool(flags.typed)
    # A model is a directory or a hub name, and never a file.
    path = Path(flags.baseline or ".")
    is_file = not path.is_dir() and (path.exists() or ".jsonl" in path.suffixes)
    flags.baseline_segments, flags.baseline = (path, None) if is_file else (None, flags.baseline)
    return flags


def _name_systems(flags: argparse.Namespace) -> dict[str, str]:
    names = {
        "model": flags.model or flags.command or ", ".join(flags.translations),
        "baseline": flags.baseline or flags.baseline_command or flags.baseline_segments,
    }
    names["baseline"] = str(names["baseline"] or ", ".join(flags.baseline_translations))
    return {system: name for system, name in names.items() if name}


def _validate_flags(flags: argparse.Namespace) -> None:
    files = [flags.source, flags.translations, flags.baseline_translations]
    counts = {len(group) for group in files if group}
    has_translations = flags.translations or flags.baseline_translations
    baselines = [flags.baseline, flags.baseline_segments, flags.baseline_command]
    if sum(map(bool, [flags.model, flags.command, flags.translations])) != 1:
        raise UserError("give either RUN or --translations, a pretrained model or --command")
    if sum(map(bool, [*baselines, flags.baseline_translations])) > 1:
        raise UserError("give one baseline: a model, a --segments file, a command or translations")
    is_translating = flags.model or flags.command or flags.baseline or flags.baseline_command
    if is_translating and not flags.source:
        raise UserError("a model or a command needs --source to translate")
    if not flags.reference and not flags.source:
        raise UserError("give --reference, or --source to count the failures of --translations")
    if getattr(flags, "glossary", None) is not None and not flags.source:
        raise UserError("--glossary needs --source, in which it finds the source terms")
    if len(counts) > 1:
        raise UserError("give as many files of translations as there are sources")
    if flags.reword and has_translations:
        raise UserError("--reword needs runs, not files of translations")
    if flags.stress and has_translations:
        raise UserError("--stress makes new sources; give a model or a --command to translate them")
    if flags.per_language and (flags.reword or flags.report or flags.stress):
        raise UserError("--per-language makes no report, paraphrases or audit; run each language")
    if flags.per_language and (flags.segments or flags.baseline_segments):
        raise UserError("a --segments file holds one language; drop --per-language, and run each")
    if flags.per_language and len(flags.reference) not in (1, *counts):
        raise UserError("--per-language takes one --reference, or one for each source")


def _validate_outputs(flags: argparse.Namespace) -> None:
    inputs = [*flags.source, *flags.reference, *flags.translations, *flags.baseline_translations]
    inputs += [*flags.typed, flags.baseline_segments, getattr(flags, "glossary", None)]
    runs = [find_run(flags.model), find_run(flags.baseline)]
    for flag, path in (("--report", flags.report), ("--segments", flags.segments)):
        if path is not None:
            validate_output_file(path, flag, inputs, runs)
    if flags.report:
        is_shared = flags.segments and flags.segments.resolve() == flags.report.resolve()
        if is_shared and not is_stream(flags.report):
            raise UserError(f"--report and --segments are both {flags.report}; name two files")
        import_extra("matplotlib", "plots")


def _validate_requirements(flags: argparse.Namespace) -> None:
    from conmt_fast.evaluation.comparison import list_key_names

    given = {
        "--reference": flags.reference,
        "--source": flags.source,
        "--stress": flags.stress,
        "--typed": flags.typed,
        "--glossary": getattr(flags, "glossary", None),
        "a baseline": "baseline" in _name_systems(flags),
    }
    names = list_key_names(len(flags.source) + flags.reword)
    missing_flags = {
        name: None if flag is None or given[flag] else flag for name, flag in names.items()
    }
    for key, _, _ in flags.require:
        if not (flags.per_language and key.startswith("languages.")):  # a file's name follows
            validate_key_names(key, missing_flags)


def _get_languages(flags: argparse.Namespace, pretrained: PretrainedOptions) -> "Languages":
    """Return the languages of the flags, or else of a model, and the columns of the flags."""
    from conmt_fast.data.readers.columns import Languages
    from conmt_fast.data.readers.corpora import get_config_languages

    model_languages = Languages()
    if run := find_run(flags.model) or find_run(flags.baseline):
        model_languages = get_config_languages(run.read_config())
    elif flags.model:
        from conmt_fast.pipeline.context import get_model_languages

        model_languages = get_model_languages(flags.model, PretrainedOptions())
    return Languages(
        pretrained.source_lang or model_languages.source,
        pretrained.target_lang or model_languages.target,
        **asdict(parse_flags(ColumnOptions, vars(flags))),
    )


def _compare(flags: argparse.Namespace, files: "EvaluationFiles") -> "Comparison":
    from conmt_fast.data.readers import test_sets
    from conmt_fast.pipeline import comparison

    pretrained = parse_flags(PretrainedOptions, vars(flags))
    search = parse_flags(SearchOptions, vars(flags))
    device = parse_flags(DeviceOptions, vars(flags))
    languages = _get_languages(flags, pretrained)
    scoring = replace(parse_flags(ScoringOptions, vars(flags)), target_lang=languages.target)
    sources, references, translations, baseline_texts = test_sets.read_test_set(files, languages)
    languages = test_sets.fill_file_languages(languages, files)
    pretrained = replace(pretrained, source_lang=languages.source, target_lang=languages.target)
    typing_errors = test_sets.read_typing_errors(*flags.typed) if flags.typed else None
    if flags.reword:
        run = find_run(flags.model) or find_run(flags.baseline)
        sources = [*sources, comparison.generate_paraphrases(run, sources[0], device)]
    systems = {}
    for system, model, command, flag, texts in (
        ("model", flags.model, flags.command, "--command", translations),
        ("baseline", flags.baseline, flags.baseline_command, "--baseline-command", baseline_texts),
    ):
        if model:
            systems[system] = comparison.create_model_system(model, search, pretrained, device)
        elif command:
            systems[system] = comparison.create_command_system(command, flag)
        elif texts:
            systems[system] = comparison.create_file_system(texts)
    if flags.baseline_segments:
        systems["baseline"] = comparison.create_segments_system(flags.baseline_segments)
    options = comparison.ComparisonOptions(
        scoring, languages, search.glossary, flags.stress, typing_errors, flags.reword
    )
    sources = sources or [[""] * len(texts) for texts in translations]
    return comparison.compare_systems(systems, sources, references, options)


def _describe_settings(flags: argparse.Namespace, comparison: "Comparison") -> dict[str, str]:
    search = parse_flags(SearchOptions, vars(flags))
    beam = f"{search.beam}, with length penalty {search.length_penalty:g}"
    systems = [name for name in ("model", "baseline") if getattr(flags, name)]
    if not systems:
        beam = "unknown, since another program translated"
    elif len(systems) < len(comparison.robustness):
        beam += f" (for the {systems[0]})"
    test_files = ", ".join(flags.source or flags.translations)
    scores = comparison.evaluations["model"].scores if comparison.evaluations else None
    return {
        "checkpoint": search.checkpoint if find_run(flags.model) else "",
        "test file": f"{test_files} ({len(comparison.sources[0]):,} sentences)",
        "references": ", ".join(flags.reference) or "none, so quality is not measured",
        "typing errors": " corrected as ".join(flags.typed),
        "glossary": search.glossary or "",
        "beam": beam,
        "BLEU signature": scores.signature if scores else "",
        "date": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "version": f"conmt-fast {__version__}",
    }


def _write_report(
    flags: argparse.Namespace, verdict: "Verdict", requirements: list[RequirementResult]
) -> None:
    from conmt_fast.data.readers.test_sets import EvaluationFiles, fill_file_languages
    from conmt_fast.evaluation.report import ReportInputs, render_report
    from conmt_fast.pipeline.improvement import list_improvement_steps

    pretrained = parse_flags(PretrainedOptions, vars(flags))
    files = EvaluationFiles(flags.source, flags.reference)
    languages = fill_file_languages(_get_languages(flags, pretrained), files)
    shared = {
        "typed": flags.typed,
        "source_lang": languages.source,
        "target_lang": languages.target,
        "source_prefix": pretrained.source_prefix,
        "source_column": languages.source_column,
    }
    repeated = ("source", "reference", "target_column", "glossary", "beam")
    evaluation_flags = {
        "baseline": flags.model,
        "baseline_command": flags.command,
        **{name: getattr(flags, name, None) for name in repeated},
    }
    source = next(iter(flags.source), None)
    steps = list_improvement_steps(flags.model, source, shared, evaluation_flags | shared)
    runs = {"model": find_run(flags.model), "baseline": find_run(flags.baseline)}
    logs = {system: run.read_metrics() for system, run in runs.items() if run}
    settings = _describe_settings(flags, verdict.comparison)
    inputs = ReportInputs(_name_systems(flags), settings, steps, requirements, logs)
    write_bytes(flags.report, render_report(verdict, inputs).encode(errors="replace"))


def _print_results(
    flags: argparse.Namespace, results: dict[str, Any], text: str
) -> list[RequirementResult]:
    checked = check_requirements(flags.require, results)
    if checked:
        results = results | {"requirements": [result.to_dict() for result in checked]}
    print(json.dumps(results) if flags.json else text, flush=True)
    return checked


def _enforce_requirements(checked: list[RequirementResult], results: dict[str, Any]) -> None:
    validate_results(checked, results)
    for result in checked:
        (logger.info if result.is_met else logger.error)(result.describe())
    if not all(result.is_met for result in checked):
        sys.exit(UNMET_EXIT_STATUS)


def main(argv: list[str] | None = None) -> None:
    flags = _parse_arguments(argv)
    _validate_flags(flags)
    _validate_outputs(flags)
    _validate_requirements(flags)

    from conmt_fast.data.readers.table import is_table
    from conmt_fast.data.readers.test_sets import EvaluationFiles
    from conmt_fast.evaluation.comparison import combine_languages
    from conmt_fast.evaluation.segments import write_segments
    from conmt_fast.evaluation.verdict import Verdict

    files = EvaluationFiles(
        sources=flags.source,
        references=flags.reference,
        translations=flags.translations,
        baseline_translations=flags.baseline_translations,
    )
    has_table = any(is_table(path) for group in files for path in group)
    validate_column_flags(parse_flags(ColumnOptions, vars(flags)), has_table)
    if flags.per_language:
        comparisons = {}
        for index, name in enumerate(flags.source or flags.translations):
            # A group with one file, such as the reference, serves every language.
            subset = EvaluationFiles(*(group and [group[index % len(group)]] for group in files))
            comparisons[name] = _compare(flags, subset)
        results, table = combine_languages(comparisons)
        return _enforce_requirements(_print_results(flags, results, table), results)

    comparison = _compare(flags, files)
    results, verdict = comparison.to_dict(), Verdict(comparison)
    checked = _print_results(flags, results, verdict.format_text())
    if flags.json or not verdict.is_printed:
        for message in verdict.describe_failures():
            logger.warning(message)
    if flags.segments:
        write_segments(flags.segments, comparison.robustness)
    if flags.report:
        _write_report(flags, verdict, checked)
    _enforce_requirements(checked, results)


if __name__ == "__main__":
    run_command(main)
