"""Shows a run's paraphrases and how well they keep the meaning, and writes them to a file.

With options of the sampler it tries those out, and the run keeps its own paraphrases.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import DeviceOptions, SamplingOptions
from conmt_fast.config.parsing import parse_flags
from conmt_fast.pipeline.outputs import validate_output_file
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.console import IS_MAIN_PROCESS
from conmt_fast.runtime.errors import UserError


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("augment", __doc__, "RUN [--output FILE.jsonl] [options]")
    add = parser.add_argument
    add("run", type=RunDirectory, metavar="RUN", help="Use this run, which is past stage 1.")
    add("--output", type=Path, metavar="FILE.jsonl", help="Write a list for each training line.")
    parser.add_options(SamplingOptions, DeviceOptions)
    flags = parser.parse(argv)
    device = parse_flags(DeviceOptions, vars(flags))
    sampling = asdict(parse_flags(SamplingOptions, vars(flags)))
    if not flags.run.get_reference_weights().exists():
        raise UserError(f"{flags.run.path} has no final checkpoint of stage 1; resume the run")
    if flags.output is not None:
        validate_output_file(flags.output, "--output", runs=[flags.run])

    from conmt_fast.pipeline.paraphrases import augment_run

    overrides = {name: value for name, value in sampling.items() if name in flags}
    text = augment_run(flags.run, overrides, device, flags.output)
    if IS_MAIN_PROCESS:
        print(text, file=sys.stderr if flags.output else None)  # --output may be /dev/stdout


if __name__ == "__main__":
    run_command(main)
