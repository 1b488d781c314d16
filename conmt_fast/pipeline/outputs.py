"""The one rule for what a command writes: it replaces no input, and no file of a run."""

import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError

Input = str | Path | IO[str] | None
Runs = Iterable[RunDirectory | None]


def _get_file_id(file: Input) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, or else None."""
    if file is None:
        return None
    try:
        status = Path(file).stat() if isinstance(file, str | Path) else os.fstat(file.fileno())
    except (OSError, ValueError, AttributeError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def find_owning_run(path: str | Path) -> RunDirectory | None:
    """Return the run whose layout includes `path`, whether or not the file exists."""
    for absolute in (Path(path).resolve(), Path(os.path.abspath(path))):  # noqa: PTH100
        for ancestor in (absolute, *absolute.parents):
            run = RunDirectory(ancestor.parent)
            if run.owns(ancestor.name) and run.exists():
                return run
    return None


def validate_output(
    output: Path | None, flag: str, inputs: Iterable[Input] = (), runs: Runs = ()
) -> None:
    """An `output` of None is stdout. The training files of `runs` count as inputs."""
    if output is not None and (owner := find_owning_run(output)):
        raise UserError(f"{output} belongs to the run {owner.path}; choose another {flag}")
    output_id = _get_file_id(sys.stdout if output is None else output)
    if output_id is None:
        return
    name = output or "stdout"
    if output_id in map(_get_file_id, inputs):
        raise UserError(f"{name} is an input too; choose another {flag}")
    for run in filter(None, runs):
        if output_id in map(_get_file_id, run.list_input_files()):
            raise UserError(f"{name} is an input of the run {run.path}; choose another {flag}")
    if output is not None and not os.access(output, os.W_OK):
        raise UserError(f"{output} is read-only; choose another {flag}")


def validate_output_file(
    output: Path | None, flag: str, inputs: Iterable[Input] = (), runs: Runs = ()
) -> None:
    if output is not None and output.is_dir():
        raise UserError(f"{output} is a directory; give {flag} the name of a file")
    validate_output(output, flag, inputs, runs)
