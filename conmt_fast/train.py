"""Trains a translation model from raw text: plainly, then by consistency-aware meta-learning.

Options with no stated default follow the corpus and the device.
"""

import shlex
from typing import TYPE_CHECKING

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import SearchOptions, TrainConfig
from conmt_fast.config.parsing import format_toml, parse_flags
from conmt_fast.pipeline.plan import build_plan
from conmt_fast.pipeline.run_directory import read_config_file
from conmt_fast.runtime.console import IS_MAIN_PROCESS, escape_control_characters

if TYPE_CHECKING:
    from conmt_fast.pipeline.context import RunContext

_EXAMPLE_COUNT = 3
_USAGE = "(--train SRC TGT | --source-text FILE | --example) --out RUN [options]"


def _print_examples(context: "RunContext") -> None:
    from conmt_fast.pipeline.validation import read_validation_text

    print("Unseen sentences of the synthetic corpus, each with a paraphrase:")
    translator = context.load_translator(SearchOptions())
    variants, _ = read_validation_text(context)[0]
    for sources in list(zip(*variants, strict=True))[:_EXAMPLE_COUNT]:
        for source, translation in zip(sources, translator.translate(sources), strict=True):
            print(f"  {source}\n    -> {translation}")
        print()


def _print_config(options: TrainConfig) -> None:
    if options.train or options.source_text or options.example:
        from conmt_fast.pipeline.opening import preview_run

        config = preview_run(options)
        for spec in build_plan(config).candidates:
            if spec.method is not None:
                print(f"# stage {spec.name}: {spec.schedule.steps} updates of {spec.method}")
        options = config.to_options()
    print(format_toml(options), end="")


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("train", __doc__, _USAGE)
    help = "Print the resolved options as TOML, and train nothing."
    parser.add_argument("--print-config", action="store_true", help=help)
    parser.add_train_options()
    flags = parser.parse(argv)
    options = parse_flags(TrainConfig, vars(flags), **read_config_file(flags.config))
    if flags.print_config:
        return _print_config(options)

    from conmt_fast.evaluation.metrics import format_score_table
    from conmt_fast.pipeline.opening import open_run
    from conmt_fast.pipeline.runner import run_plan
    from conmt_fast.pipeline.validation import has_teacher_references

    with open_run(options) as context:
        scores = run_plan(context)
        if not IS_MAIN_PROCESS:
            return
        if context.config.example:
            _print_examples(context)
    heading = "Validation scores"
    if has_teacher_references(context.config):
        heading = "Agreement with the original's translations of clean held-out text"
    print(f"{heading}:\n{format_score_table(scores)}\n")
    final = context.plan[context.run.read_metadata()["final_stage"]]
    if final.method is None:
        print("Training did not improve it on validation, so the final model is the original.\n")
    elif final != context.plan.candidates[-1]:
        cause = "The last stage was less reliable, or worse on clean text"
        print(f"{cause}, so the final model is {final.title}.\n")
    directory = escape_control_characters(shlex.quote(str(context.run.path)))
    print(f"Translate with:\n  python -m conmt_fast.translate {directory}")


if __name__ == "__main__":
    run_command(main)
