"""A first pass that validates and counts the input files before anything is written."""

import hashlib
import math
import sys
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conmt_fast.config.options import DataOptions, list_input_files
from conmt_fast.data.readers import corpora
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.readers.test_sets import read_typed_pairs
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer, count_alphabet
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text, replace_special_spaces

_MAX_SAMPLE_PAIRS = 250_000
_MAX_PIECE_LENGTH = 16  # SentencePiece's limit, in characters
_CHUNK_SIZE = 2_000


class CorpusStatistics(NamedTuple):
    train_lines: list[int]  # the line count of each corpus
    valid_lines: list[int]
    pair_count: int  # training lines with text on both sides
    digests: dict[str, str | None]  # of each input's content, by option name


class RowCounts(NamedTuple):
    total: int
    trimmed: int  # without trailing blank rows
    complete: int  # rows with no blank cell


def scan_inputs(options: DataOptions) -> CorpusStatistics:
    for path in list_input_files(options):
        if Path(path).exists() and not Path(path).is_file():
            raise UserError(f"{path} is a directory or a pipe; name a file (.gz works)")
    valid_groups = corpora.group_corpus_files(options.valid)
    if len(valid_groups) not in (0, len(corpora.group_corpus_files(options.train)) or 1):
        raise UserError("--valid must name as many corpora as --train, in the same order")
    train, train_digest = _scan_corpora(options.train, options)
    pair_count = sum(counts.complete for counts in train)
    if options.train and not options.valid and pair_count < 2:
        raise UserError(f"{options.train[0]} has one pair, so none can be held out; add more text")
    valid, valid_digest = _scan_corpora(options.valid, options)
    corpus_languages = corpora.detect_corpus_languages(options)
    for files, languages in zip(valid_groups, corpus_languages, strict=False):
        if len(files) == 2:
            corpora.validate_direction(files[0], files[1], languages)
    vocab = options.vocab
    digests = {
        "train": train_digest,
        "valid": valid_digest if options.valid else None,
        "equivalents": _scan_paraphrases(options.equivalents, train),
        "monolingual": None,
        "vocab": None if vocab is None else SentencePieceTokenizer.load(vocab).digest,
    }
    if (text := options.monolingual) is not None:
        digests["monolingual"] = _scan_text(corpora.read_monolingual(text, options), text)
    if options.source_text is not None:
        digests["source_text"] = _scan_text(corpora.read_source_text(options), options.source_text)
    if options.typed:
        scan_rows(read_typed_pairs(*options.typed), digest := hashlib.sha256())
        digests["typed"] = digest.hexdigest()
    return CorpusStatistics([c.total for c in train], [c.total for c in valid], pair_count, digests)


def scan_rows(rows: Iterable[Sequence[str]], digest: "hashlib._Hash") -> RowCounts:
    """Count `rows` and update `digest`, which ignores trailing blank rows and special spaces."""
    total = trimmed = complete = 0
    for total, row in enumerate(rows, start=1):
        if any(row):
            digest.update("\t".join((str(total), *map(replace_special_spaces, row), "\n")).encode())
            trimmed = total
            complete += all(row)
    return RowCounts(total, trimmed, complete)


def _scan_corpora(paths: Sequence[str], options: DataOptions) -> tuple[list[RowCounts], str]:
    digest = hashlib.sha256()
    counts = []
    groups = corpora.group_corpus_files(paths)
    for files, pairs in zip(groups, corpora.read_corpora(paths, options), strict=True):
        counts.append(scan_rows(pairs, digest))
        if not counts[-1].complete:
            raise UserError(f"{' and '.join(files)}: empty; a line needs text on both sides")
    return counts, digest.hexdigest()


def _scan_text(lines: Iterable[str], path: str) -> str:
    digest = hashlib.sha256()
    if not scan_rows(zip(lines), digest).complete:
        raise UserError(f"{path} is empty; give a file with one sentence on each line")
    return digest.hexdigest()


def _scan_paraphrases(path: str | None, train: list[RowCounts]) -> str | None:
    if path is None:
        return None
    digest = hashlib.sha256()
    scan_rows(corpora.read_paraphrases(path), digest)
    counts = scan_rows(zip(map(normalize_text, read_lines(path))), hashlib.sha256())
    line_count = sum(corpus.total for corpus in train)
    # Either file may have more trailing blank lines than the other.
    trailing_blank_count = train[-1].total - train[-1].trimmed
    if counts.trimmed > line_count or counts.total < line_count - trailing_blank_count:
        raise UserError(
            f"{path} has {counts.total} lines but the training text has {line_count}; "
            "write one list for each training line, [] where there is no paraphrase"
        )
    return digest.hexdigest()


def _count_characters(sentences: Iterable[str], counts: np.ndarray) -> None:
    histogram = np.bincount(np.frombuffer("".join(sentences).encode("utf-32-le"), "<u4"))
    counts[: len(histogram)] += histogram


def sample_vocabulary_text(options: DataOptions, statistics: CorpusStatistics) -> list[str]:
    """Return a strided sample of both training sides, followed by the characters that it omits."""
    max_characters = options.max_length * _MAX_PIECE_LENGTH
    stride = math.ceil(statistics.pair_count / _MAX_SAMPLE_PAIRS)
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    sample: list[str] = []
    pairs = filter(all, chain.from_iterable(corpora.read_corpora(options.train, options)))
    for chunk in batched(pairs, stride * math.ceil(_CHUNK_SIZE / stride)):
        _count_characters(chain.from_iterable(chunk), counts)
        sample += [sentence[:max_characters] for pair in chunk[::stride] for sentence in pair]
    if options.monolingual is not None:  # only its characters, so that it cannot dominate BPE
        for lines in batched(corpora.read_monolingual(options.monolingual, options), _CHUNK_SIZE):
            _count_characters(lines, counts)

    alphabet = {" "}.union(*sample)
    code_points = counts.nonzero()[0]
    by_frequency = map(chr, code_points[(-counts[code_points]).argsort(kind="stable")])
    missing = [character for character in by_frequency if character not in alphabet]
    if options.vocab_size is not None:  # reserve half for merges; byte fallback covers the rest
        missing = missing[: max(options.vocab_size - count_alphabet(sample), 0) // 2]
    return sample + missing
