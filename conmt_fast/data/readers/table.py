"""The source and target columns of a table in any format."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from conmt_fast.data.languages import is_same_language
from conmt_fast.data.readers.columns import SIDES, Languages, create_column_error, select_columns
from conmt_fast.data.readers.delimited import Grid, read_rows, split_header
from conmt_fast.data.readers.localization import read_po_records, read_xliff_records
from conmt_fast.data.readers.records import align_records, read_json_records, read_tmx_records
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import strip_compression_suffix

_RECORD_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_records),
    **dict.fromkeys((".po", ".pot"), read_po_records),
    **dict.fromkeys((".xliff", ".xlf", ".sdlxliff"), read_xliff_records),
    ".tmx": read_tmx_records,
}
_log_once = cache(logger.info)  # a run reads each file many times


class FuzzyText(str):
    """The blank that replaces a target which its file marks as unfinished."""


class Table(NamedTuple):
    rows: Iterator[list[str]]  # a cell for each requested side, including blank rows
    languages: Languages  # from the header
    columns: str  # the selected columns, for the log


def get_format(path: str | Path) -> str:
    return strip_compression_suffix(Path(path)).suffix.lower()


def is_table(path: str | Path) -> bool:
    return get_format(path) in (".tsv", ".csv", *_RECORD_READERS)


def open_grid(path: Path, requested: Languages) -> Grid:
    """Read an unknown suffix as TSV."""
    if reader := _RECORD_READERS.get(get_format(path)):
        return align_records(reader(path), path, requested, reader is read_json_records)
    return split_header(read_rows(path, get_format(path) == ".csv"), requested, path)


def open_table(path: str | Path, requested: Languages, sides: Sequence[str] = SIDES) -> Table:
    """Each of `sides` is "source", "target" or "prediction"."""
    labels, rows, has_header = grid = open_grid(Path(path), requested)
    if not labels:
        return Table(([""] * len(sides) for _ in rows), Languages(), "")
    if len(labels) < len(sides):
        remedy = "name a source and a target file, or a table; only a .csv is split at commas"
        raise UserError(f"{path} has one column; {remedy}")
    is_unnamed_csv = get_format(path) == ".csv" and not has_header
    if is_unnamed_csv and len(sides) == 1 < len(labels) and not requested.get_flag(sides[0]):
        raise create_column_error(path, "no header (if it is plain text, name it .txt)", labels)
    chosen = select_columns(labels, requested, sides, path)
    selected = {side: chosen[side] for side in sides}
    languages = Languages(*(labels[chosen[s]].language if s in chosen else None for s in SIDES))
    names = " and ".join(labels[i].name if has_header else str(i + 1) for i in selected.values())
    return Table(_select_cells(grid, selected, requested, path), languages, names)


def _select_cells(
    grid: Grid, selected: dict[str, int], requested: Languages, path: object
) -> Iterator[list[str]]:
    labels, indices, width = grid.labels, list(selected.values()), len(grid.labels)
    has_status = grid.has_header and "target" in selected
    fuzzy_columns = [i for i, x in enumerate(labels) if has_status and x.name.lower() == "fuzzy"]
    expected = {  # the language that a column such as `src_lang` must hold in every row
        column: getattr(requested, side, None)
        for side, index in selected.items()
        for column, x in enumerate(labels)
        if x.role == "language" and x.side and x.side == labels[index].side and column != index
    }
    is_match, fuzzy_count = cache(is_same_language), 0
    for number, cells in grid.rows:
        if (count := len(cells)) != width:
            if "".join(cells if count <= max(indices) else cells[width:]).strip():
                cause = f"{path}, line {number}: {count} cell(s), expected {width}"
                raise UserError(f"{cause}; fix the row, or quote each cell that has the delimiter")
            cells += [""] * width
        for column in expected:
            code = str(cells[column]).strip()[:40]
            expected[column] = language = expected[column] or code
            if code and not is_match(code, language):
                cause = f"{labels[column].name} is {code!r}, expected {language!r}"
                raise UserError(f"{path}, line {number}: {cause}; keep one direction in a file")
        for column in fuzzy_columns:
            if str(cells[column]).strip().lower() not in ("", "false", "falsch", "0", "no"):
                cells[selected["target"]], fuzzy_count = FuzzyText(), fuzzy_count + 1
        for index in indices:
            if not isinstance(cells[index], str):
                raise UserError(f"{path}, line {number}: {labels[index].name} is not a string")
        yield [cells[index] for index in indices]
    if fuzzy_count:
        _log_once(f"{path}: dropped {fuzzy_count:,} fuzzy or untranslated entries")
