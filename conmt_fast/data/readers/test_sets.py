"""The files that `evaluate` and `study` score."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Indel

from conmt_fast.data.languages import get_base_code, get_file_language
from conmt_fast.data.readers.columns import SIDES, Languages
from conmt_fast.data.readers.corpora import read_side, validate_direction, zip_columns
from conmt_fast.data.readers.table import FuzzyText, is_table, open_table
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text, replace_special_spaces
from conmt_fast.text.typing_errors import TypingErrors

_MAX_TYPED_LINES = 20_000  # more would add time, and few new errors
_MIN_LINE_SIMILARITY = 0.5  # on average, between a typed line and its correction
_MIN_WORD_TYPE_RATIO = 0.97  # typed text has more distinct words than its correction


class EvaluationFiles(NamedTuple):
    """One file per source variant, reference or translation."""

    sources: Sequence[str]
    references: Sequence[str]
    translations: Sequence[str] = ()
    baseline_translations: Sequence[str] = ()


def fill_file_languages(languages: Languages, files: EvaluationFiles) -> Languages:
    """Fill unset `languages` from the suffixes or headers of `files`."""
    source, target = (next(iter(paths), "") for paths in (files.sources, files.references))
    declared = Languages(get_file_language(source), get_file_language(source and target))
    if is_table(source):
        sides = SIDES if source in files.references else ["source"]
        declared = open_table(source, languages, sides).languages
    source_lang, target_lang = (a or b for a, b in zip(languages, declared, strict=True))
    return replace(languages, source=source_lang, target=target_lang)


def read_test_set(files: EvaluationFiles, languages: Languages) -> list[list[Sequence[str]]]:
    """Return each file's unnormalized lines, except fuzzy ones and those blank in every file."""
    if files.sources and files.references:
        validate_direction(files.sources[0], files.references[0], languages)
    if files.sources and is_table(files.sources[0]):  # every table is read in its direction
        languages = replace(languages, target=fill_file_languages(languages, files).target)
    # --target-column names the reference if that is in a table, and else the translations.
    tables = {Path(path).resolve(): path for path in filter(is_table, files.references)}
    output_side = "target" if languages.target_column and not tables else "prediction"
    paths, readers = [], []
    for side, group in zip((*SIDES, output_side, output_side), files, strict=True):
        for path in group:
            if side == "prediction" and Path(path).resolve() in tables:
                names = {open_table(path, languages, [s]).columns for s in ("target", side)}
                if len(names) == 1:
                    raise UserError(f"{path} is the reference too; add a column named prediction")
            is_pair = side in SIDES and path in files.sources and path in files.references
            paths.append(path)
            readers.append(read_side(path, side, languages, is_pair))
    complete = (row for row in zip_columns(readers, paths) if FuzzyText not in map(type, row))
    rows = [[line.strip() for line in row] for row in complete if any(map(normalize_text, row))]
    columns = iter(zip(*rows, strict=True))
    texts: list[list[Sequence[str]]] = [[next(columns, ()) for _ in group] for group in files]
    for path, lines in zip(paths, chain.from_iterable(texts), strict=True):
        if not lines or (path in tables.values() and not any(lines)):
            column = " in the chosen column" if lines else ""
            raise UserError(f"{path} is empty{column}; there is nothing to score")
    return texts


def read_typed_pairs(typed_path: str | Path, clean_path: str | Path) -> list[list[str]]:
    """Return the normalized lines of `--typed`, as typed and as corrected."""
    paths = typed_path, clean_path
    rows = zip_columns([read_side(path, "source") for path in paths], paths)
    normalized = ([replace_special_spaces(normalize_text(line)) for line in row] for row in rows)
    pairs = list(islice(filter(all, normalized), _MAX_TYPED_LINES))
    names = f"{typed_path} and {clean_path}"
    if all(typed == clean for typed, clean in pairs):
        raise UserError(f"{names} differ in no line; --typed needs typed lines and corrections")
    similarity = fmean(Indel.normalized_similarity(a, b, processor=str.lower) for a, b in pairs)
    if similarity < _MIN_LINE_SIMILARITY:
        raise UserError(f"{names} have unrelated lines; line n of CLEAN must correct that of TYPED")
    sides = (" ".join(lines).lower() for lines in zip(*pairs, strict=True))
    typed_count, clean_count = (len(set(re.findall(r"\w+", text))) for text in sides)
    if typed_count < _MIN_WORD_TYPE_RATIO * clean_count:
        logger.warning(f"{names} may be in reverse order; --typed takes TYPED, and then CLEAN")
    return pairs


def read_typing_errors(typed_path: str | Path, clean_path: str | Path) -> TypingErrors:
    language = get_base_code(get_file_language(clean_path))
    typed, clean = zip(*read_typed_pairs(typed_path, clean_path), strict=True)
    return TypingErrors.learn(typed, clean, language)
