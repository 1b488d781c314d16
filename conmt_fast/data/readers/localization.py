"""The records of gettext PO and XLIFF files, each with a source, a target and a `fuzzy` status."""

import gettext
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from babel.messages.pofile import PoFileError, read_po

from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.readers.records import Record, extract_text, read_xml_units
from conmt_fast.runtime.errors import UserError, summarize_error

_PO_LINE = re.compile(r'#.*|(?:(msg[\w\[\]]+)\s*)?("(?:[^"\\]|\\.)*+")|')
_PO_SCRIPTS = {"latin": "-Latn", "cyrillic": "-Cyrl"}  # the modifier of a locale like sr@latin
_PLURAL_COUNTS = (1, 5)  # 5 has the general plural in Arabic and Slovenian, which have a dual
_UNFINISHED_STATE = re.compile("new|initial|needs-.*")


def _name_column(role: str, language: str | None) -> str:
    return f"{role} ({language})" if language else role


def _read_po_lines(path: Path) -> Iterator[str]:
    """Babel drops a string's first and last character without checking that they are quotes."""
    for number, line in enumerate(read_lines(path), start=1):
        if not (match := _PO_LINE.fullmatch(line.strip())):
            raise UserError(f'{path}, line {number}: not valid PO; write it as msgstr "text"')
        yield f"{match[1]} {match[2]}" if match[1] else line


@lru_cache(maxsize=8)  # Babel parses the whole file, which a run opens many times
def _parse_po(path: Path, *_version: int) -> list[Record]:
    try:
        catalog = read_po(_read_po_lines(path), ignore_obsolete=True, abort_invalid=True)
        get_form_index = gettext.c2py(catalog.plural_expr)
        form_indices = [get_form_index(count) for count in _PLURAL_COUNTS]
    except (PoFileError, ValueError, LookupError, ArithmeticError) as error:
        line = f", line {error.lineno + 1}" if isinstance(error, PoFileError) else ""
        cause = summarize_error(error).rsplit(" on ", 1)[0]
        raise UserError(f"{path}{line}: not valid PO ({cause}); check it with msgfmt") from None
    locale, _, modifier = (catalog.locale_identifier or "").partition("@")
    base, separator, region = locale.replace("_", "-").partition("-")
    target_name = _name_column("msgstr", base + _PO_SCRIPTS.get(modifier, "") + separator + region)
    records: list[Record] = []
    for message in filter(lambda message: message.id, catalog):  # the header has no id
        pairs: Any = [(message.id, message.string)]
        if message.pluralizable:
            forms = dict(enumerate(message.string or ()))
            pairs = zip(message.id, map(forms.get, form_indices), strict=False)
        for source, target in pairs:
            cells = {"msgid": source, target_name: target, "fuzzy": message.fuzzy or not target}
            records.append((message.lineno or 0, cells))
    return records


def read_po_records(path: Path) -> Iterator[Record]:
    """A message with a plural has two records."""
    status = path.stat()
    return iter(_parse_po(path.absolute(), status.st_mtime_ns, status.st_size))


def _find_inherited(element: Any, *names: str) -> str | None:
    """Return the nearest attribute of one of `names`, on `element` or on an ancestor."""
    nodes = (element, *element.iterancestors())
    return next(filter(None, (node.get(name) for node in nodes for name in names)), None)


def read_xliff_records(path: Path) -> Iterator[Record]:
    """Yield each `trans-unit` of XLIFF 1, or each `segment` of XLIFF 2."""
    for unit in read_xml_units(path, "trans-unit", "unit"):
        is_po_header = unit.get("restype") == "x-gettext-domain-header"
        if is_po_header or _find_inherited(unit, "translate") == "no":
            continue
        source_name = _name_column("source", _find_inherited(unit, "source-language", "srcLang"))
        target_name = _name_column("target", _find_inherited(unit, "target-language", "trgLang"))
        codes = {data.get("id"): data.text for data in unit.iterfind("{*}originalData/{*}data")}
        for placeholder in unit.iterfind(".//{*}ph[@dataRef]"):
            placeholder.text = codes.get(placeholder.get("dataRef"))
        for segment in unit.findall("{*}segment") or [unit]:
            sources, targets = segment.findall("{*}source"), segment.findall("{*}target")
            source, target = ("".join(map(extract_text, side)) for side in (sources, targets))
            states = [element.get("state", "") for element in (segment, *targets)]
            is_fuzzy = not target.strip() or any(map(_UNFINISHED_STATE.fullmatch, states))
            yield segment.sourceline, {source_name: source, target_name: target, "fuzzy": is_fuzzy}
