"""Reads what earlier releases stored. No other file has a branch for an older format.

Format 1 lacked case marks, perturbations and the stored inference config and language tags, and it
read its input files differently. Runs of format 2 that have no column flags in their request read
tables differently: with fuzzy rows, without TMX placeholders, and with a guessed header.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, permutations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conmt_fast.config.options import JOB_OPTIONS, DataOptions, TrainConfig
from conmt_fast.data.languages import find_matching_code, get_english_name, is_same_language
from conmt_fast.data.readers import corpora
from conmt_fast.data.readers.columns import SIDES, Languages, select_columns
from conmt_fast.data.readers.corpora import read_paraphrases, zip_columns
from conmt_fast.data.readers.delimited import read_rows
from conmt_fast.data.readers.lines import SAMPLE_ROWS, read_lines
from conmt_fast.data.readers.records import get_tmx_language, read_json_records, read_xml_units
from conmt_fast.data.readers.table import get_format, open_grid
from conmt_fast.runtime.console import logger
from conmt_fast.text.normalization import normalize_text

if TYPE_CHECKING:  # these import torch, which reading a run's metadata does not need
    from conmt_fast.data.tokenizers.base import Tokenizer
    from conmt_fast.data.tokenizers.pretrained import PretrainedSetup
    from conmt_fast.inference.config import InferenceConfig

Rows = Iterable[Sequence[str]]

# Options that an earlier release did not have, at the values that train as it did.
ADDED_OPTIONS: dict[str, Any] = {
    "case_marks": False,
    "copy_share": 0.0,
    "base_slip_rate": 0.0,
    "slip_rate": 0.0,
    "optimizer": "adamw",
}
# Fixed defaults that have changed since. A run resumes with the values of its config.toml.
_FORMER_DEFAULTS = {
    "tolerance": 0.4,
    "weight_decay": 0.1,
    "slip_rate": 0.5,
    "sampler": "back-translation",
    "slips": ["typo", "lower", "capitals", "title", "punctuation", "accents", "joined", "split"],
}
_MAX_READINGS = 16  # each one is a pass over the files


def migrate_metadata(metadata: dict[str, Any], version: int, is_extended: bool) -> None:
    """Update run.json's entries. `is_extended` says that a finished run's steps were raised."""
    request = metadata.get("request", {})
    for name, value in _FORMER_DEFAULTS.items():
        if request.get(name) == value:  # so that it counts as left at its default
            del request[name]
    if version == 1:
        metadata["digest_format"] = 1
        if is_extended:
            metadata.pop("final_stage", None)
    if "digest_format" in metadata:  # a run with no results encodes its text again
        metadata.pop("vocabulary_for", None)


def migrate_config_file(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored the job's options in config.toml."""
    return {name: value for name, value in values.items() if name not in JOB_OPTIONS}


def keeps_unknown_targets(metadata: dict[str, Any]) -> bool:
    """Return whether the reverse model trains on targets that hold the unknown token."""
    return "digest_format" in metadata


def _compute_digest(*parts: Rows) -> str:
    from conmt_fast.data.statistics import scan_rows

    digest = hashlib.sha256()
    for rows in parts:
        scan_rows(rows, digest)
    return digest.hexdigest()


def _read_parallel_rows(paths: Sequence[str]) -> Rows:
    rows = zip_columns([read_lines(path) for path in paths], paths)
    return ([normalize_text(cell) for cell in row] for row in rows)


def _unquote_cell(cell: str) -> str:
    """Unquote `cell` if it is quoted and contains doubled quotes."""
    is_quoted = re.fullmatch('"(?:[^"]|"")*+"', cell) and '""' in cell[1:-1]
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _read_tsv_rows(path: str, has_header: bool) -> Iterator[Sequence[str]]:
    for line in read_lines(path):
        pair = [_unquote_cell(normalize_text(cell)) for cell in [*line.split("\t"), ""][:2]]
        if has_header and all(pair):
            has_header = False
        else:
            yield pair


def _generate_corpus_digests(paths: Sequence[str]) -> Iterator[str | None]:
    if not paths:
        yield None
    elif len(paths) == 1:  # a TSV file may have been read with its first row or without
        yield from (_compute_digest(_read_tsv_rows(paths[0], header)) for header in (False, True))
    else:
        starts = range(0, len(paths), 2)
        yield _compute_digest(*(_read_parallel_rows(paths[i : i + 2]) for i in starts))


def _extract_tmx_text(element: Any) -> str:
    chunks = [element.text or ""]
    for child in element:
        is_code = child.tag.rpartition("}")[2] in ("bpt", "ept", "it", "ph", "ut")
        chunks += ["" if is_code else _extract_tmx_text(child), child.tail or ""]
    return "".join(chunks)


def _read_tmx_units(path: Path) -> Iterator[dict[str, str]]:
    for unit in read_xml_units(path, "tu"):
        yield {
            get_tmx_language(variant): " ".join(map(_extract_tmx_text, variant.iterfind("{*}seg")))
            for variant in unit.iterfind("{*}tuv")
        }


def _read_table_pairs(path: Path, keys: Sequence[Any], row_count: int) -> Rows:
    """Return the cells `keys` of the last `row_count` rows, which excludes any guessed header."""
    suffix = get_format(path)

    def read_records() -> Iterator[dict]:
        if suffix == ".tmx":
            return _read_tmx_units(path)
        if isinstance(keys[0], str):
            return (cells for _, cells in read_json_records(path))
        return (dict(enumerate(cells)) for _, cells in read_rows(path, suffix == ".csv"))

    records = islice(read_records(), max(sum(1 for _ in read_records()) - row_count, 0), None)
    return ([normalize_text(str(cells.get(key) or "")) for key in keys] for cells in records)


def _list_readings(
    files: Sequence[str], request: Languages, row_count: int
) -> list[Callable[[], Rows]]:
    """Return a reader for each way in which format 2 may have read the corpus `files`."""
    if len(files) == 2:
        return [partial(corpora.read_pairs, files)]
    path = Path(files[0])
    labels = open_grid(path, request).labels
    chosen = select_columns(labels, request, SIDES, path)
    names = [labels[chosen[side]].name for side in SIDES]
    candidates: list[Sequence[Any]] = [[chosen[side] for side in SIDES]]
    if get_format(path) in (".jsonl", ".ndjson", ".json", ".tmx"):
        candidates = [names]
    if get_format(path) == ".tmx" and not any(map(request.get_flag, SIDES)):
        # It matched a language's code exactly, and could miss the direction that `srclang` gave.
        codes = {code for unit in islice(_read_tmx_units(path), SAMPLE_ROWS) for code in unit}
        variants = [code for code in sorted(codes) if any(is_same_language(code, n) for n in names)]
        candidates += permutations(variants, 2)
    return [partial(_read_table_pairs, path, keys, row_count) for keys in candidates]


def _generate_table_digests(
    paths: Sequence[str], options: DataOptions, row_counts: list[int]
) -> Iterator[str | None]:
    groups = corpora.group_corpus_files(paths)
    if len(groups) != len(row_counts):
        return
    inputs = zip(groups, corpora.detect_corpus_languages(options), row_counts, strict=False)
    readings = [
        _list_readings(files, corpora.add_column_flags(files[0], languages, options), row_count)
        for files, languages, row_count in inputs
    ]
    for readers in islice(product(*readings), _MAX_READINGS):
        yield _compute_digest(*(read() for read in readers)) if readers else None


def match_stored_digests(
    options: DataOptions, metadata: dict[str, Any]
) -> dict[str, str | None] | None:
    """Return the files' digests as an earlier release computed them, if it started the run."""
    from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer

    is_format_1, request = metadata.get("digest_format") == 1, metadata["request"]
    groups = [*map(corpora.group_corpus_files, (options.train, options.valid))]
    has_table = any(len(files) == 1 for group in groups for files in group)
    if not is_format_1 and ("source_column" in request or not has_table):
        return None
    stored = {name: request.get(name) for name in ("train", "valid")}
    for name, digest in stored.items():
        paths = getattr(options, name)
        digests = _generate_corpus_digests(paths)
        if not is_format_1:
            digests = _generate_table_digests(paths, options, metadata[f"{name}_lines"])
        if digest not in digests:
            return None
    paraphrases, monolingual = options.equivalents, options.monolingual
    if monolingual and is_format_1:
        monolingual = _compute_digest(_read_parallel_rows([monolingual]))
    elif monolingual:
        monolingual = _compute_digest(zip(corpora.read_monolingual(monolingual, options)))
    return stored | {
        "equivalents": paraphrases and _compute_digest(read_paraphrases(paraphrases)),
        "monolingual": monolingual,
        "vocab": options.vocab and SentencePieceTokenizer.load(options.vocab).digest,
    }


def read_inference_config(
    metadata: dict[str, Any], train: Path | None, source_lang: str | None, tokenizer: "Tokenizer"
) -> "InferenceConfig":
    """If none is stored, measure it on the encoded pairs with the path prefix `train`."""
    from conmt_fast.data.corpus import ParallelCorpus
    from conmt_fast.inference import config

    if "habits" in metadata:
        return config.InferenceConfig.from_stored(metadata["habits"])
    if train is None:
        return config.InferenceConfig(config.select_language(source_lang))
    return config.measure_inference_config(ParallelCorpus.load(train), source_lang, tokenizer)


def read_pretrained_setup(
    directory: Path, hf_tokenizer: Any, model_type: str, options: TrainConfig
) -> "PretrainedSetup":
    """Format 1 chose language tags by their first letters, and a model must keep its own."""
    from conmt_fast.data.tokenizers import pretrained

    def find_code(language: str | None) -> str | None:
        codes = pretrained.get_language_codes(hf_tokenizer)
        return min((c for c in codes if c.startswith(language or "")), key=len, default=None)

    def get_name(language: str) -> str:
        return get_english_name(language) if language in ("en", "de", "fr", "ro") else language

    source, target, prefix = options.source_lang, options.target_lang, options.source_prefix
    if prefix is None and model_type == "t5" and source and target:
        prefix = f"translate {get_name(source)} to {get_name(target)}: "
    setup = pretrained.read_setup(directory) or pretrained.PretrainedSetup(
        pretrained.LanguageTags(find_code(source), find_code(target), prefix or ""), False
    )
    if setup.tags.source_code and setup.tags.target_code:
        _warn_of_wrong_code(directory.parent, source, setup.tags.source_code)
        _warn_of_wrong_code(directory.parent, target, setup.tags.target_code)
    return setup


@cache  # a command loads its tokenizer many times
def _warn_of_wrong_code(run: Path, language: str | None, code: str) -> None:
    if language is not None and find_matching_code(language, [code]) is None:
        logger.warning(
            f"{run} was trained with the code {code} ({get_english_name(code)}) for "
            f"{get_english_name(language)}, and keeps it; a new run gets the right one"
        )
