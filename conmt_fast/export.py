"""Writes a run's model or a pretrained model for Hugging Face Transformers or for CTranslate2."""

from pathlib import Path

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import CheckpointOptions, PretrainedOptions
from conmt_fast.config.parsing import parse_flags
from conmt_fast.pipeline.outputs import validate_output
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("export", __doc__, "MODEL --to hf|ctranslate2 --out DIR [options]")
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="Export this run, finished or not, or this pretrained model's name or directory.",
    )
    add("--to", choices=("hf", "ctranslate2"), required=True, help="Choose the format.")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="Write to this new or empty directory.",
    )
    add("--quantization", choices=("int8",), help="Store CTranslate2's weights in this type.")
    parser.add_options(CheckpointOptions, PretrainedOptions)
    flags = parser.parse(argv)
    checkpoint = parse_flags(CheckpointOptions, vars(flags))
    pretrained = parse_flags(PretrainedOptions, vars(flags))
    if flags.quantization and flags.to != "ctranslate2":
        raise UserError(f"--quantization ({flags.quantization}) needs --to ctranslate2")
    validate_output(flags.out, "--out")

    from conmt_fast.pipeline.export import export_model

    export_model(flags.model, checkpoint, pretrained, flags.to, flags.quantization, flags.out)
    logger.info(f"wrote {flags.out}")


if __name__ == "__main__":
    run_command(main)
