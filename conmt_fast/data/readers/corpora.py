"""Readers of parallel, monolingual and paraphrase data, and detection of their languages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, tee, zip_longest
from operator import itemgetter
from pathlib import Path

from conmt_fast.config.defaults import fill_unset
from conmt_fast.config.options import DataOptions
from conmt_fast.data.languages import get_file_language, is_same_language
from conmt_fast.data.readers.columns import SIDES, Languages
from conmt_fast.data.readers.lines import read_lines, validate_raw_lines, validate_single_column
from conmt_fast.data.readers.records import read_json_lines
from conmt_fast.data.readers.table import is_table, open_table
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text

_ANY_LANGUAGES = Languages()


def group_corpus_files(paths: Sequence[str]) -> list[list[str]]:
    """Return the files of each corpus: a source and a target file, or one table."""
    groups, remaining = [], iter(paths)
    for path in remaining:
        groups.append([path] if is_table(path) or len(paths) == 1 else [path, next(remaining, "")])
        if any(not other or is_table(other) for other in groups[-1][1:]):
            remedy = "name a source and a target file for each corpus, or a table such as a .tsv"
            raise UserError(f"{path} is unpaired; {remedy}")
    return groups


def read_side(
    path: str | Path, side: str, languages: Languages = _ANY_LANGUAGES, is_pair: bool = False
) -> Iterator[str]:
    """Return a file's unnormalized lines, or a table's `side`. `is_pair` requires both sides."""
    if not is_table(path):
        return validate_raw_lines(validate_single_column(read_lines(path), path), path)
    sides = SIDES if is_pair else (side,)
    cells = map(itemgetter(sides.index(side)), open_table(path, languages, sides).rows)
    return validate_raw_lines((cell and cell.replace("\n", " ") for cell in cells), path)


def zip_columns(
    columns: Sequence[Iterable[str]], paths: Sequence[str | Path]
) -> Iterator[tuple[str, ...]]:
    """Yield the rows of `columns`, whose lengths may differ only by trailing blank lines."""
    ends: dict[int, int] = {}  # the line count of each column that has ended
    has_surplus = False
    for index, row in enumerate(zip_longest(*columns)):
        if None not in row:
            yield row
            continue
        ends = {column: index for column, line in enumerate(row) if line is None} | ends
        has_surplus = has_surplus or any(normalize_text(line or "") for line in row)
    if has_surplus:
        sizes = [f"{path} has {ends.get(n, index + 1)} lines" for n, path in enumerate(paths)]
        raise UserError(f"{' but '.join(sizes)}; they must match line by line, blank lines too")


def read_pairs(
    paths: Sequence[str | Path], languages: Languages = _ANY_LANGUAGES
) -> Iterator[tuple[str, ...]]:
    """Yield each normalized (source, target) of two files or one table, including blank rows."""
    if len(paths) == 2:
        rows = zip_columns([read_side(paths[0], "source"), read_side(paths[1], "target")], paths)
    else:
        copies = tee(open_table(paths[0], languages).rows)
        sides = (map(itemgetter(index), copy) for index, copy in enumerate(copies))
        rows = zip(*(validate_raw_lines(side, paths[0]) for side in sides), strict=True)
    for source, target in rows:
        yield normalize_text(source), normalize_text(target)


def read_paraphrases(path: str | Path) -> Iterator[list[str]]:
    """Yield the normalized paraphrases of each line. A blank line has none."""
    for number, paraphrases in read_json_lines(path):
        if not isinstance(paraphrases, list) or not all(isinstance(x, str) for x in paraphrases):
            remedy = 'write ["one", "two"] or []'
            raise UserError(f"{path}, line {number}: not a JSON list of strings; {remedy}")
        yield [text for text in map(normalize_text, paraphrases) if text]


def _is_known_match(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and is_same_language(first, second)


def validate_direction(source: str | Path, target: str | Path, languages: Languages) -> None:
    """Raise `UserError` if the suffixes of `source` and `target` are `languages` in reverse."""
    suffixes = get_file_language(target), get_file_language(source)
    if all(map(_is_known_match, suffixes, languages)) and not _is_known_match(*languages):
        direction = f"{languages.source} to {languages.target}"
        raise UserError(f"{source} and {target} are in reverse order for {direction}; swap them")


def get_config_languages(options: DataOptions) -> Languages:
    """Return the languages and columns of resolved `options`. One that varies is None."""
    values = options.source_lang, options.target_lang, options.source_column, options.target_column
    distinct = (set((value or "").split(",")) for value in values)
    return Languages(*(items.pop() or None if len(items) == 1 else None for items in distinct))


def add_column_flags(path: str, languages: Languages, options: DataOptions) -> Languages:
    """A column flag has one value, or a list that repeats over the run's tables in their order."""
    groups = [*group_corpus_files(options.train), *group_corpus_files(options.valid)]
    tables = [files[0] for files in groups if len(files) == 1]
    tables += filter(is_table, [options.monolingual or options.source_text or ""])
    flags = []
    for flag in (options.source_column or "", options.target_column or ""):
        values = flag.split(",") if flag.count(",") < len(tables) else [flag]
        flags.append(dict(zip(tables, cycle(values))).get(path) or None)
    return Languages(languages.source, languages.target, *flags)


def detect_corpus_languages(options: DataOptions) -> list[Languages]:
    """Return each training corpus's languages, from the flags or else from its files."""
    groups = group_corpus_files(options.train or options.valid)
    sources = options.source_lang.split(",") if options.source_lang else [None] * len(groups)
    target, first_target, corpora = options.target_lang, None, []
    for files, source in zip(groups, sources, strict=False):
        requested = add_column_flags(files[0], Languages(source, target), options)
        if len(files) == 1:
            declared = open_table(files[0], requested).languages
        else:
            validate_direction(files[0], files[1], requested)
            declared = Languages(*map(get_file_language, files))
        first_target = first_target or declared.target
        if declared.target and not _is_known_match(declared.target, first_target):
            cause = f"--train has targets in {first_target} and in {declared.target} ({files[-1]})"
            raise UserError(f"{cause}; a model writes one language, so train a run for each")
        target = target or declared.target
        corpora.append(replace(requested, source=source or declared.source))
    return [replace(languages, target=target) for languages in corpora]


def _get_source_text_request(path: str, options: DataOptions) -> Languages:
    return add_column_flags(path, Languages(options.source_lang, options.target_lang), options)


def fill_languages[Options: DataOptions](options: Options) -> Options:
    """Fill unset languages from the suffixes or headers of the training files."""
    if (path := options.source_text) is not None:
        declared = Languages(get_file_language(path))
        if is_table(path):
            declared = open_table(
                path, _get_source_text_request(path, options), ["source"]
            ).languages
        options = fill_unset(options, source_lang=declared.source)
    if not options.train and not options.valid:
        return options
    languages = detect_corpus_languages(options)
    sources = [corpus.source or "" for corpus in languages]
    source = ",".join(sources) if all(sources) else None
    return fill_unset(options, source_lang=source, target_lang=languages[0].target)


def read_corpora(paths: Sequence[str], options: DataOptions) -> list[Iterator[tuple[str, ...]]]:
    """Return the pairs of each corpus in `paths`, which is `options.train` or `options.valid`."""
    corpora = zip(group_corpus_files(paths), detect_corpus_languages(options), strict=False)
    return [read_pairs(files, add_column_flags(files[0], x, options)) for files, x in corpora]


def read_source_text(options: DataOptions) -> Iterator[str]:
    """Return the normalized lines of --source-text."""
    path = str(options.source_text)
    suffix, source = get_file_language(path), options.source_lang
    if _is_known_match(suffix, options.target_lang) and not _is_known_match(suffix, source):
        raise UserError(f"{path} is in the target language; --source-text takes source-side text")
    return map(normalize_text, read_side(path, "source", _get_source_text_request(path, options)))


def read_monolingual(path: str, options: DataOptions) -> Iterator[str]:
    """Return the normalized target-language lines of `path`."""
    languages = detect_corpus_languages(options)[0]
    suffix = get_file_language(path)
    if _is_known_match(suffix, languages.source) and not _is_known_match(suffix, languages.target):
        raise UserError(f"{path} is in the source language; --monolingual takes target-side text")
    request = add_column_flags(path, languages, options)
    return map(normalize_text, read_side(path, "target", request))
