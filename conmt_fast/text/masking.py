"""Replaces protected spans with short masks that a model can copy, and restores them."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, filterfalse
from random import Random
from typing import NamedTuple

import regex

from .checks import Source, is_sequential
from .protected_spans import Span, replace_ranges


class MaskFormat(NamedTuple):
    template: str  # of `str.format`, which receives the mask's number
    first: int = 1
    step: int = 1
    inexact_pattern: str | None = None  # matches a mask that the model has copied inexactly

    def generate_masks(self) -> Iterator[str]:
        return map(self.template.format, count(self.first, self.step))


class MaskSet(NamedTuple):
    formats: list[MaskFormat]
    words: list[str]  # tried in combinations, since a small model confuses masks that look alike


NUMERIC_FORMAT = MaskFormat("{}", first=37, step=15, inexact_pattern=r"\d+")
# In order of preference. A model trained with `--copy-share` has learnt the first.
_FORMATS = (
    MaskFormat("{{{}}}", first=0, inexact_pattern=r"\$?\{+\w*\}+"),
    MaskFormat("X{}"),
    NUMERIC_FORMAT,
)
# Names and round numbers, which most training data has on both sides.
_WORDS = ("Tom", "{0}", "20", "Boston", "John", "10", "[1]", "2", "100", "Paris", "30", "Anna")
_LETTER = regex.compile(r"\p{L}")
_DIGIT = regex.compile(r"\d")


def select_masks(is_known: Callable[[str], bool]) -> MaskSet:
    """Return the masks that the model can read and write."""
    formats = [item for item in _FORMATS if is_known(next(item.generate_masks()))]
    return MaskSet(formats, list(filter(is_known, _WORDS)))


class SpanGroup(NamedTuple):
    """Consecutive spans with no letter between them, such as a list of numbers."""

    start: int
    end: int
    spans: list[Span]
    replacement: str  # its text in a translation


def group_spans(source: Source, render: Callable[[Source, Span], str]) -> list[SpanGroup]:
    def is_word(span: Span) -> bool:
        """A term, or a number with a suffix as in `5th`, is a word that the model may move."""
        has_suffix = span.kind == "number" and source.text[span.end : span.end + 1].islower()
        return span.kind == "term" or has_suffix

    runs: list[list[Span]] = []
    for span in source.spans:
        gap = source.text[runs[-1][-1].end : span.start] if runs else None
        if gap is None or _LETTER.search(gap) or is_word(span) or is_word(runs[-1][-1]):
            runs.append([])
        runs[-1].append(span)
    groups = []
    for run in runs:
        start, end = run[0].start, run[-1].end
        edits = [(span.start - start, span.end - start, render(source, span)) for span in run]
        groups.append(SpanGroup(start, end, run, replace_ranges(source.text[start:end], edits)))
    return groups


class MaskedSource:
    def __init__(
        self,
        source: str,
        groups: Sequence[SpanGroup],
        masks: Iterable[str],
        inexact_pattern: str | None = None,
    ) -> None:
        self._source = source
        self._inexact_pattern = inexact_pattern
        self._groups = dict(zip((m for m in masks if m not in source), groups, strict=False))
        # A name may get a genitive ending, but `Tom` is not in `Tomorrow`.
        self._pattern = regex.compile(
            r"( ?)(?<!\d)(\L<masks>)(?!\d|(?<=\p{L})\p{Latin}{2})(?=( ?))", masks=list(self._groups)
        )
        edits = []
        for mask, group in self._groups.items():
            before, after = self._get_padding(group)
            edits.append((group.start, group.end, " " * before + mask + " " * after))
        self.text = replace_ranges(source, edits)

    def _get_padding(self, group: SpanGroup) -> tuple[bool, bool]:
        """Return on which sides a tag touches a word, from which a space must separate its mask."""
        before = self._source[group.start - 1 : group.start] if group.start else ""
        after = self._source[group.end : group.end + 1]
        return (
            group.spans[0].kind == "tag" and bool(before.strip()),
            group.spans[-1].kind == "tag" and after.isalnum(),
        )

    def _find_masks(self, translation: str) -> list[regex.Match]:
        in_ascii = _DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], 0)), translation)
        return list(self._pattern.finditer(in_ascii))

    def replace_lost_masks(
        self, translations: Iterable[str], words: Sequence[str], rng: Random
    ) -> "MaskedSource":
        """Keep the masks of the translation that copied most of them, and draw other `words`."""
        counts = (Counter(match[2] for match in self._find_masks(text)) for text in translations)
        kept = max(({mask for mask, n in c.items() if n == 1} for c in counts), key=len)
        if len(kept) == len(self._groups):  # the translation has another fault
            kept.clear()
        unused = [word for word in words if word not in kept and word not in self._source]
        drawn: Iterator[str] = chain(
            rng.sample(unused, len(unused)), NUMERIC_FORMAT.generate_masks()
        )
        drawn = filterfalse(lambda mask: mask in kept or mask in self._source, drawn)
        masks = [mask if mask in kept else next(drawn) for mask in self._groups]
        return MaskedSource(self._source, list(self._groups.values()), masks)

    def restore_spans(self, translation: str) -> str | None:
        """Return None unless each mask occurs once, with sequential placeholders in order."""
        matches = self._find_masks(translation)
        if sorted(match[2] for match in matches) != sorted(self._groups):
            return None
        groups = [self._groups[match[2]] for match in matches]
        ordered = [group.start for group in groups if any(map(is_sequential, group.spans))]
        if ordered != sorted(ordered):
            return None
        return self._replace_masks(translation, matches, groups)

    def restore_inexact_masks(self, translation: str) -> str | None:
        """If there is something like a mask for each group, restore the groups in order."""
        if self._inexact_pattern is None:
            return None
        matches = list(regex.finditer(rf"( ?)({self._inexact_pattern})(?=( ?))", translation))
        if len(matches) != len(self._groups):
            return None
        return self._replace_masks(translation, matches, list(self._groups.values()))

    def _replace_masks(
        self, translation: str, matches: list[regex.Match], groups: list[SpanGroup]
    ) -> str:
        edits, offset = [], 0
        for match, group in zip(matches, groups, strict=True):
            before, after = self._get_padding(group)
            start = max(match.start() if before else match.start(2), offset)
            offset = match.end() + (len(match[3]) if after else 0)
            edits.append((start, offset, group.replacement))
        return replace_ranges(translation, edits)
