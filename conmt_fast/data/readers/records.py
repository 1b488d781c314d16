"""The records of JSON lines and TMX files, whose cells have names."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lxml import etree

from conmt_fast.data.languages import find_matching_code, get_base_code
from conmt_fast.data.readers.columns import SIDES, Languages, find_header_language, parse_labels
from conmt_fast.data.readers.delimited import Grid, Row
from conmt_fast.data.readers.lines import SAMPLE_ROWS, open_binary, read_lines
from conmt_fast.runtime.errors import UserError

Record = tuple[int, dict[str, Any]]  # (line number, cells)

_MAX_KEYS = 1000  # pandas' default JSON has a key for each row
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_INLINE_CODES = {"bpt", "ept", "it", "ut", "ph", "x"}
_SEPARATING_MARKUP = re.compile(r"</?(br|hr|p|div|li|t[dhr]|h\d|img)\b|/>|\\(line|par|tab)\b", re.I)


def _flatten_json(value: dict[str, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        if isinstance(child, dict) and prefix.count(".") < 10:  # bounds the recursion
            yield from _flatten_json(child, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", child


def read_json_lines(path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value: [] if it is blank, and None if it is invalid."""
    for number, line in enumerate(read_lines(path), start=1):
        try:
            value = json.loads(line.strip() or "[]")
            if "\\u" in line:  # reject a lone surrogate
                json.dumps(value, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            value = None
        yield number, value


def read_json_records(path: Path) -> Iterator[Record]:
    """Name a nested key like `translation.de`, and a list's cells by their number."""
    for number, value in read_json_lines(path):
        is_row = isinstance(value, list) and not any(isinstance(x, dict | list) for x in value[:1])
        cells = dict(_flatten_json(value)) if is_row or isinstance(value, dict) else None
        if cells is None or len(cells) > _MAX_KEYS:
            remedy = 'write one on each line, such as {"de": "Hallo", "en": "Hello"}'
            raise UserError(f"{path}, line {number}: not one JSON object for one pair; {remedy}")
        yield number, cells


def read_xml_units(path: Path, *tags: str) -> Iterator[Any]:
    """Yield the elements named `tags`, and free each one afterwards."""
    try:
        with open_binary(path) as stream:
            options = {"resolve_entities": "internal", "remove_comments": True, "remove_pis": True}
            for _, unit in etree.iterparse(stream, tag=[f"{{*}}{tag}" for tag in tags], **options):
                yield unit
                unit.clear()
                while unit.getprevious() is not None and unit.getparent() is not None:
                    del unit.getparent()[0]
    except etree.XMLSyntaxError as error:
        cause = f"not valid XML ({' '.join(error.msg.split())[:160]})"
        raise UserError(f"{path}, line {error.lineno or 1}: {cause}; correct it there") from None


def extract_text(element: Any) -> str:
    """Keep placeholders, and drop formatting codes or replace them by a space."""
    chunks = [element.text or ""]
    for child in element:
        tag, text = etree.QName(child).localname, extract_text(child)
        if tag in _INLINE_CODES:
            code = text or child.get("equiv-text") or child.get("disp") or child.get("equiv", "")
            is_placeholder = tag in ("ph", "x") and not re.match(r"\s*(<|\{?\\\w\w)", code)
            text = code or " " if is_placeholder else " " * bool(_SEPARATING_MARKUP.search(code))
        chunks += [text, child.tail or ""]
    return "".join(chunks)


def get_tmx_language(variant: Any) -> str:
    return (variant.get(_XML_LANG) or variant.get("lang", "")).strip().lower()


def read_tmx_records(path: Path) -> Iterator[Record]:
    """Yield one record per translation unit, keyed by language, with its `srclang` first."""
    default, find_code = "", lru_cache(find_matching_code)
    for unit in read_xml_units(path, "header", "tu"):
        if etree.QName(unit).localname == "header":
            default = unit.get("srclang", "")
            continue
        cells = {}
        for variant in unit.iterfind("{*}tuv"):
            segments = map(extract_text, variant.iterfind("{*}seg"))
            cells[get_tmx_language(variant)] = " ".join(segments)
        source = find_code(unit.get("srclang", default).lower(), tuple(cells))
        yield unit.sourceline, dict(sorted(cells.items(), key=lambda cell: cell[0] != source))


def _find_variant(name: str, keys: tuple[str, ...]) -> str | None:
    """Return `name` if it is in `keys`, or else the key of the closest language variant."""
    codes, language = {find_header_language(k) or "": k for k in keys}, find_header_language(name)
    code = language and find_matching_code(language, codes)
    return name if name in keys else code and codes[code]


def align_records(records: Iterator[Record], path: Path, request: Languages, is_json: bool) -> Grid:
    """Except in JSON, a language's variants share a column, unless a flag names the columns."""
    sample = list(islice(records, SAMPLE_ROWS))
    # The largest record determines the order, so that a missing key cannot swap the sides.
    key_sets = sorted(dict.fromkeys(tuple(cells) for _, cells in sample), key=len, reverse=True)
    largest, names = (*key_sets, ())[0], list(dict.fromkeys(chain.from_iterable(key_sets)))
    bases = {get_base_code(find_header_language(name)) for name in names} - {None}
    is_exact = is_json or len(bases) < 2 or any(map(request.get_flag, SIDES))
    for name in () if is_exact else names[len(largest) :][::-1]:
        if _find_variant(name, tuple(names[: names.index(name)])):
            names.remove(name)
    labels = parse_labels(names, [*request])
    text_keys = {label.name for label in labels if label.role != "metadata"}.intersection(largest)

    @lru_cache
    def map_keys(keys: tuple[str, ...]) -> list[Any] | None:
        is_renamed = not text_keys <= {*keys} and not {*keys} <= {*largest}
        has_new_language = any(map(find_header_language, {*keys}.difference(names)))
        if (is_json and (is_renamed or has_new_language)) or (keys and not names):
            return None
        return names if is_exact else [_find_variant(name, keys) for name in names]

    def generate_rows() -> Iterator[Row]:
        for number, cells in chain(sample, records):
            if (keys := map_keys(tuple(cells))) is None:
                remedy = "write the same keys in every record, with null for a missing text"
                raise UserError(f"{path}, line {number}: the keys change; {remedy}")
            yield number, ["" if cells.get(key) is None else cells[key] for key in keys]

    return Grid(labels, generate_rows(), True)
