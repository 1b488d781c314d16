"""Trains several methods with several seeds, and prints the table of their test scores.

It takes the options of `train`. The same command resumes it, and may add methods or seeds.
"""

import argparse
import json
import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import ScoringOptions, SearchOptions, TrainConfig, list_input_files
from conmt_fast.config.parsing import format_flag, parse_flags
from conmt_fast.pipeline.outputs import validate_output_file
from conmt_fast.pipeline.run_directory import read_config_file
from conmt_fast.runtime.errors import UserError, import_extra
from conmt_fast.runtime.files import write_bytes, write_lines

if TYPE_CHECKING:
    from conmt_fast.pipeline.study_scoring import StudyTestSet

_USAGE = "--train SRC TGT --source A [B ...] --reference R --out DIR [options]"
_PLOT_SUFFIXES = (".pdf", ".png", ".svg")
_BUDGET_OPTIONS = ("time_budget", "max_steps", "base_steps", "reverse_steps", "meta_steps")


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = ArgumentParser("study", __doc__, _USAGE)
    for name, help in (
        ("--source", "Translate this test file, and each of its paraphrased versions."),
        ("--reference", "Score against these references."),
    ):
        parser.add_argument(name, nargs="+", required=True, metavar="FILE", help=help)
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["nll", "rdrop", "simcut", "caml"],
        metavar="METHOD",
        help='Compare these, each with any flags of its own, as in "caml --kl-weight 2". The first '
        "is the baseline. (default: nll rdrop simcut caml)",
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=[1, 2, 3],
        metavar="N",
        help="Use these seeds. (default: 1 2 3)",
    )
    for name, help in (
        ("--stress", "Audit each run's robustness to typos, case and punctuation too."),
        ("--per-language", "Score each source alone, with its own or the one reference."),
        ("--json", "Print one JSON object."),
    ):
        parser.add_argument(name, action="store_true", help=help)
    for name, help in (
        ("--latex", "Write the table for LaTeX's booktabs too."),
        ("--plot", "Plot BLEU and robustness against training time, as .pdf, .png or .svg."),
    ):
        parser.add_argument(name, type=Path, metavar="FILE", help=help)
    parser.add_train_options()
    parser.add_options(ScoringOptions, SearchOptions)
    return parser.parse(argv)


def _parse_variant(text: str, common: TrainConfig) -> TrainConfig:
    parser = ArgumentParser("study", None, "")
    parser.add_train_options()
    try:
        flags = parser.parse(["--method", *shlex.split(text)])
    except (UserError, ValueError) as error:
        raise UserError(f"--methods {text!r}: {error}") from None
    return parse_flags(TrainConfig, vars(flags), **asdict(common) | read_config_file(flags.config))


def _validate_flags(flags: argparse.Namespace, common: TrainConfig) -> None:
    if common.out is None:
        raise UserError("--out is missing; name a directory for the study")
    if "method" in flags or "seed" in flags:
        raise UserError("a study takes --methods and --seeds, not --method or --seed")
    for seed in flags.seeds:
        parse_flags(TrainConfig, {"seed": seed})  # checks its range
    if flags.per_language and len(flags.reference) not in (1, len(flags.source)):
        raise UserError("--per-language takes one --reference, or one for each source")
    if flags.plot and flags.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"--plot {flags.plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if flags.plot and flags.latex and flags.plot.resolve() == flags.latex.resolve():
        raise UserError(f"--latex and --plot both name {flags.plot}; give each its own file")
    if flags.plot:
        import_extra("matplotlib", "plots")


def _validate_outputs(
    flags: argparse.Namespace, variants: dict[str, TrainConfig], search: SearchOptions
) -> None:
    inputs = [*flags.source, *flags.reference, flags.config, search.glossary]
    inputs += [name for options in variants.values() for name in list_input_files(options)]
    for flag, path in (("--latex", flags.latex), ("--plot", flags.plot)):
        if path is not None:
            validate_output_file(path, flag, inputs)


def _read_test_sets(flags: argparse.Namespace, common: TrainConfig) -> dict[str, "StudyTestSet"]:
    from conmt_fast.data.readers.corpora import fill_languages, get_config_languages
    from conmt_fast.data.readers.test_sets import EvaluationFiles, read_test_set
    from conmt_fast.evaluation.robustness import create_perturbed_test_sets
    from conmt_fast.pipeline.study_scoring import StudyTestSet

    files = {"": EvaluationFiles(flags.source, flags.reference)}
    if flags.per_language:
        files = {
            name: EvaluationFiles([name], [flags.reference[index % len(flags.reference)]])
            for index, name in enumerate(flags.source)
        }
    languages = get_config_languages(fill_languages(common))
    test_sets = {}
    for name, group in files.items():
        sources, references, *_ = read_test_set(group, languages)
        perturbed = create_perturbed_test_sets(sources) if flags.stress else []
        test_sets[name] = StudyTestSet(sources, references, perturbed)
    return test_sets


def group_by_budget(variants: dict[str, TrainConfig]) -> dict[str, list[str]]:
    """Group the variants that differ only in their budgets, under a label without those flags."""
    budget_flag = rf"\s+({'|'.join(map(format_flag, _BUDGET_OPTIONS))})(=|\s+)\S+"
    unset: dict[str, Any] = dict.fromkeys(_BUDGET_OPTIONS)
    groups: dict[TrainConfig, list[str]] = {}
    for name, options in variants.items():
        groups.setdefault(replace(options, **unset), []).append(name)
    return {re.sub(budget_flag, "", names[0]): names for names in groups.values()}


def main(argv: list[str] | None = None) -> None:
    flags = _parse_arguments(argv)
    common = parse_flags(TrainConfig, vars(flags), **read_config_file(flags.config))
    _validate_flags(flags, common)
    variants = {text: _parse_variant(text, common) for text in flags.methods}
    scoring = parse_flags(ScoringOptions, vars(flags))
    search = parse_flags(SearchOptions, vars(flags))

    from conmt_fast.evaluation.study_results import summarize_study
    from conmt_fast.evaluation.study_table import format_latex_table, format_study_table
    from conmt_fast.pipeline.opening import validate_corpora
    from conmt_fast.pipeline.study import Study

    validate_corpora(common)
    _validate_outputs(flags, variants, search)
    study = Study(common, _read_test_sets(flags, common), scoring, search)
    results = study.run(variants, list(dict.fromkeys(flags.seeds)))
    rows = summarize_study(results, flags.per_language)
    print(json.dumps(rows) if flags.json else format_study_table(rows), flush=True)
    if flags.latex:
        write_lines(flags.latex, [format_latex_table(rows)])
    if flags.plot:
        from conmt_fast.evaluation.figures import plot_study, render_figure

        groups = group_by_budget(variants)
        figure = plot_study({label: [rows[n] for n in names] for label, names in groups.items()})
        write_bytes(flags.plot, render_figure(figure, flags.plot.suffix.lower().removeprefix(".")))


if __name__ == "__main__":
    run_command(main)
