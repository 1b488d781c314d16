"""Translates with a run, a pretrained or a CTranslate2 model: one line out for each line in."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from conmt_fast.cli.command import run_command
from conmt_fast.cli.parser import ArgumentParser
from conmt_fast.config.options import ColumnOptions, DeviceOptions, PretrainedOptions, SearchOptions
from conmt_fast.config.parsing import parse_flags, validate_column_flags
from conmt_fast.pipeline.outputs import validate_output_file
from conmt_fast.pipeline.run_directory import find_run
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import write_lines

if TYPE_CHECKING:
    from conmt_fast.data.readers.columns import Languages
    from conmt_fast.inference.text_translator import TextTranslator
    from conmt_fast.text.layer import Translation

LineSource = Callable[[Callable[[], None] | None], Iterator[str]]  # takes a callback for pauses


def _format_lines(
    results: Iterable[list["Translation"]], n_best: int | None, line_offset: int = 0
) -> Iterator[str]:
    for number, translations in enumerate(results, start=line_offset + 1):
        if n_best is None:
            yield translations[0].text
        else:
            yield from (f"{number}\t{score:.4f}\t{text}" for text, score in translations)


def _open_input(path: Path | None, languages: "Languages", columns: ColumnOptions) -> LineSource:
    from conmt_fast.data.readers.columns import SIDES
    from conmt_fast.data.readers.corpora import read_side
    from conmt_fast.data.readers.lines import read_lines, validate_raw_lines
    from conmt_fast.data.readers.table import is_table, open_table

    if path is None and sys.stdin is None:
        raise UserError("stdin is closed; send the text to it, or give --input")
    validate_column_flags(columns, has_table=is_table(path or ""))
    if path is not None and is_table(path):
        request = replace(languages, **asdict(columns))  # never the columns of a run's training
        is_pair = bool(columns.target_column)
        table = open_table(path, request, SIDES if is_pair else ["source"])
        logger.info(f"{path}: reading the column{'s' * is_pair} {table.columns}")
        cells = partial(read_side, path, "source", request, is_pair)
        return lambda _: (cell.replace("\n", " ") for cell in cells())  # one line for each cell
    return lambda on_pause: validate_raw_lines(read_lines(path, on_pause), path or "stdin")


def _translate_to_stdout(
    translator: "TextTranslator", read: LineSource, n_best: int | None
) -> None:
    """Flush whenever the input pauses, since its writer may be waiting for the output."""
    from conmt_fast.text.layer import CHUNK_LINES

    reader = translator.create_line_reader()
    pending: list[str] = []

    def flush() -> None:
        line_offset = reader.line_count
        results = reader.translate(pending, count=n_best or 1)
        for line in _format_lines(results, n_best, line_offset):
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()
        pending.clear()

    def flush_and_log() -> None:
        if pending:
            flush()
        reader.log_warnings()

    for line in read(flush_and_log):
        pending.append(line)
        if len(pending) == CHUNK_LINES:
            flush()
    flush_and_log()


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("translate", __doc__, "MODEL [options]")
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="Use this run, CTranslate2 directory, or pretrained model's name or directory.",
    )
    add("--input", type=Path, metavar="FILE", help="Read this file in place of stdin.")
    add("--output", type=Path, metavar="FILE", help="Write this file in place of stdout.")
    add("--n-best", type=int, metavar="N", help="Write the N best, as line number, score and text.")
    parser.add_options(ColumnOptions, SearchOptions, PretrainedOptions, DeviceOptions)
    flags = parser.parse(argv)
    search = parse_flags(SearchOptions, vars(flags))
    pretrained = parse_flags(PretrainedOptions, vars(flags))
    device = parse_flags(DeviceOptions, vars(flags))
    columns = parse_flags(ColumnOptions, vars(flags))
    run = find_run(flags.model)
    validate_output_file(flags.output, "--output", [flags.input or sys.stdin], [run])
    if flags.n_best is not None and not 1 <= flags.n_best <= search.beam:
        raise UserError(f"--n-best is {flags.n_best}; it must be from 1 to --beam ({search.beam})")

    from conmt_fast.config.devices import use_hardware
    from conmt_fast.pipeline.context import get_model_languages, open_model

    read = _open_input(flags.input, get_model_languages(flags.model, pretrained), columns)
    with use_hardware(device) as hardware:
        translator = open_model(flags.model, hardware, search, pretrained)
        if flags.output:
            results = translator.translate_n_best(read(None), count=flags.n_best or 1)
            write_lines(flags.output, _format_lines(results, flags.n_best))
        else:
            _translate_to_stdout(translator, read, flags.n_best)


if __name__ == "__main__":
    run_command(main)
