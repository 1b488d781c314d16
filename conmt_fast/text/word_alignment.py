"""Aligns the words of a line as it was typed with those of its correction."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple, Self

import regex
from rapidfuzz.distance import Indel

from conmt_fast.text import casing
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.perturbations import PLACEHOLDER, mask_fixed_text

EDGE = "\n"  # ends a line's last separator, and surrounds a word's letters
LINE_START = "\t"
MAX_PHRASE_WORDS = 4

_WORD = regex.compile(r"(\0|[\p{Han}\p{Hiragana}]|[\p{L}\p{M}]+(?:['’][\p{L}\p{M}]+)*)")
_MAX_BLOCK_WORDS = 12  # a longer mismatch is a rewrite, and not a typing error
# The numbers of corrected and of typed words that can correspond.
_PHRASE_SIZES = ((1, 1), (1, 0), (0, 1), (1, 2), (2, 1), (3, 1), (MAX_PHRASE_WORDS, 1))
_UNMATCHED_COST = 0.45  # of a word that one side lacks
_MIN_SIMILARITY = 0.5
_MIN_DISSIMILAR_COUNT = 3  # a rarer omission or dissimilar form may be a misalignment


class SplitLine(NamedTuple):
    words: list[str]
    keys: list[str]  # the words in lower case, with plain apostrophes
    separators: list[str]  # before each word, and after the last

    @classmethod
    def parse(cls, masked: str, language: str | None) -> Self:
        parts = _WORD.split(f"{LINE_START}{masked}{EDGE}")
        keys = [casing.convert_to_lower(word, language).replace("’", "'") for word in parts[1::2]]
        return cls(parts[1::2], keys, parts[::2])


def split_pairs(
    typed_lines: Iterable[str], clean_lines: Iterable[str], language: str | None
) -> Iterator[tuple[SplitLine, SplitLine]]:
    """Yield the pairs in which neither line is blank, with their protected spans masked."""
    for texts in zip(typed_lines, clean_lines, strict=True):
        typed, clean = (mask_fixed_text(normalize_text(text))[0] for text in texts)
        if typed and clean:
            yield SplitLine.parse(typed, language), SplitLine.parse(clean, language)


def _compute_similarity(clean: Sequence[str], typed: Sequence[str]) -> float:
    """An abbreviation, such as `tbh` or `ppl`, is similar to what it stands for."""
    full, short = "".join(clean), "".join(typed)
    if len(clean) > 1 and short == "".join(word[0] for word in clean):
        return 1.0
    similarity = Indel.normalized_similarity(full, short)
    is_subsequence = short and Indel.distance(full, short) == len(full) - len(short)
    return max(similarity, _MIN_SIMILARITY) if is_subsequence and len(clean) == 1 else similarity


def is_similar(clean: Sequence[str], typed: Sequence[str]) -> bool:
    return _compute_similarity(clean, typed) >= _MIN_SIMILARITY


def is_typed_form(clean: Sequence[str], typed: Sequence[str], count: int) -> bool:
    """Return whether phrases that were aligned `count` times stand for each other."""
    is_plausible = count >= _MIN_DISSIMILAR_COUNT or is_similar(clean, typed)
    return is_plausible and PLACEHOLDER not in (*clean, *typed)


def _align_block(clean: list[str], typed: list[str]) -> tuple[tuple[int, int], ...]:
    """Return the sizes of the corresponding phrases that differ least."""

    @cache
    def align_rest(i: int, j: int) -> tuple[float, tuple[tuple[int, int], ...]]:
        options = []
        for m, n in _PHRASE_SIZES:
            if i + m <= len(clean) and j + n <= len(typed):
                difference = 1 - _compute_similarity(clean[i : i + m], typed[j : j + n])
                cost = difference * (m + n) / 2 if m and n else _UNMATCHED_COST
                rest_cost, sizes = align_rest(i + m, j + n)
                options.append((cost + rest_cost, ((m, n), *sizes)))
        return min(options, default=(0.0, ()))

    return align_rest(0, 0)[1]


def align_words(clean: list[str], typed: list[str]) -> Iterator[tuple[slice, slice]]:
    """Yield the corresponding phrases. One of the two may be empty."""
    for is_equal, group in groupby(Indel.opcodes(clean, typed), lambda op: op.tag == "equal"):
        operations = list(group)
        i, j = operations[0].src_start, operations[0].dest_start
        blocks = clean[i : operations[-1].src_end], typed[j : operations[-1].dest_end]
        if is_equal or max(map(len, blocks)) <= _MAX_BLOCK_WORDS:
            for m, n in [(1, 1)] * len(blocks[0]) if is_equal else _align_block(*blocks):
                yield slice(i, i + m), slice(j, j + n)
                i, j = i + m, j + n
