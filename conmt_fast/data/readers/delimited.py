"""The rows of TSV and CSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from functools import lru_cache
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from conmt_fast.data.readers.columns import SIDES, Label, Languages, is_header, parse_labels
from conmt_fast.data.readers.lines import MAX_LINE_BYTES, SAMPLE_ROWS, read_lines
from conmt_fast.runtime.errors import UserError

Row = tuple[int, list[Any]]  # (first line number, cells)

_MAX_HEADER_ROW = 5
_DELIMITERS = "\t;|,"  # by increasing frequency in sentences
_QUOTED_CELL = re.compile('"(?:[^"]|"")*+"')
_RAW_CELL = re.compile(f" *({_QUOTED_CELL.pattern}|[^\t]*)(?:\t|\\Z)")


class Grid(NamedTuple):
    labels: list[Label]
    rows: Iterator[Row]  # without the header
    has_header: bool


def _parse_rows(lines: Iterable[str], delimiter: str, name: object) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    # To the csv module, a CR inside a line would end the row.
    terminated = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(terminated, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cause = f"{name}, line {number}: a cell's quotes do not match ({error})"
        raise UserError(f"{cause}; quote the whole cell, and double its inner quotes") from None


def _compute_consistency(lines: list[str], delimiter: str) -> float:
    """Return the fraction of rows that `delimiter` splits into the most common cell count."""
    cell_counts: Counter[int] = Counter()
    try:
        for _, cells in _parse_rows(lines, delimiter, None):
            cell_counts[len(cells)] += bool(cells)
    except UserError:  # the wrong delimiter, or the sample ends inside a cell
        cell_counts[0] += 1
    modal_count = max((count for size, count in cell_counts.items() if size > 1), default=0)
    return modal_count / max(cell_counts.total(), 1)


def _read_csv_rows(path: Path) -> Iterator[Row]:
    """Detect the delimiter, which depends on the spreadsheet's locale, and yield the rows."""
    sample = list(islice(read_lines(path), SAMPLE_ROWS))
    if sample and (declaration := re.fullmatch("sep=(.)", sample[0])):
        return islice(_parse_rows(read_lines(path), declaration[1], path), 1, None)
    scores = {delimiter: _compute_consistency(sample, delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return _parse_rows(read_lines(path), best if scores[best] >= 0.5 else ",", path)


def _split_cells(line: str) -> list[str]:
    """Split at tabs. Quotes are part of the text unless a word starts with a doubled quote."""
    cells = line.split("\t")
    for index, cell in enumerate(cells) if '""' in line else ():
        # Chinese puts two quotations side by side with no space: "A""B".
        if _QUOTED_CELL.fullmatch(cell) and re.search('^"""| ""', cell):
            cells[index] = cell[1:-1].replace('""', '"')
    return cells


@lru_cache(maxsize=64)
def _is_quoted_by_spreadsheet(path: Path, *_version: int) -> bool:
    """Return whether the quotes around cells follow a spreadsheet's rules throughout the file."""
    counts: Counter[str] = Counter()
    row, quote_count = "", 0
    for line in read_lines(path) if any('"' in line for line in read_lines(path)) else ():
        row, quote_count = f"{row}{line}\n", quote_count + line.count('"')
        if quote_count % 2 and len(row) < MAX_LINE_BYTES:  # the line ends inside a cell
            continue
        for cell in _RAW_CELL.findall(row[:-1]):
            spans_cells = "\t" in cell and ("\n" in cell or cell == row.strip())
            if spans_cells or ('"' in cell and not _QUOTED_CELL.fullmatch(cell)):
                return False
            if cell.startswith('"'):
                kind = "quoted comma" if re.search(r'[,;]|^"\s|\s"$', cell) else "quoted"
                counts["needs quotes" if re.search('["\n\t]', cell[1:-1]) else kind] += 1
            elif any(map(str.isalpha, cell)):
                counts["bare comma" if "," in cell else "bare"] += 1
        row = ""
    quotes_all_text = counts["quoted"] + counts["quoted comma"] > 2 and not counts["bare"]
    quotes_commas = counts["quoted comma"] > 0 and not counts["quoted"]
    is_consistent = (quotes_all_text or quotes_commas) and not counts["bare comma"]
    return not row and (counts["needs quotes"] > 0 or is_consistent)


def read_rows(path: Path, is_csv: bool) -> Iterator[Row]:
    if is_csv:
        return _read_csv_rows(path)
    if _is_quoted_by_spreadsheet(path.resolve(), path.stat().st_mtime_ns, path.stat().st_size):
        return _parse_rows(read_lines(path), "\t", path)
    return enumerate(map(_split_cells, read_lines(path)), start=1)


def split_header(rows: Iterator[Row], requested: Languages, path: Path) -> Grid:
    """Titles, which have one cell, and blank rows may precede the header."""
    sample = list(islice(rows, SAMPLE_ROWS))
    stripped = enumerate([cell.strip().strip('" ') for cell in cells] for _, cells in sample)
    if not (nonblank := [(index, cells) for index, cells in stripped if any(cells)]):
        return Grid([], chain(sample, rows), False)
    width = Counter(len(cells) for _, cells in nonblank).most_common(1)[0][0]
    declared = {*filter(None, astuple(requested))}
    wide = (n for n, (_, x) in enumerate(nonblank) if sum(map(bool, x)) > 1 or declared & {*x})
    leading = [*nonblank[next(wide, 0) if width > 1 else 0 :][:_MAX_HEADER_ROW], (0, [])]
    for (start, names), (_, below) in pairwise(leading):
        if start == leading[0][0] and is_header(names, below, declared):
            return Grid(parse_labels(names, [*requested]), chain(sample[start + 1 :], rows), True)
        if is_header(names, below, ()) and not any(map(requested.get_flag, SIDES)):
            remedy = "delete the rows above it, or start the file with a header"
            raise UserError(f"{path}, line {sample[start][0]} may be a header; {remedy}")
    used = max(i + 1 for _, cells in nonblank for i, cell in enumerate(cells) if cell)
    names = [*leading[0][1], *[""] * width][: min(width, max(used, 2))]  # without blank padding
    return Grid(list(map(Label, names)), chain(sample, rows), False)
