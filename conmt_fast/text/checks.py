"""The output checker: compares a translation with its source."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import regex

from .glossary import Glossary, count_target_term
from .number_matching import Side, match_numbers
from .numerals import NumberFormat
from .protected_spans import (
    NUMERAL,
    UNSPACED,
    Span,
    blank_spans,
    find_spans,
    pair_tags,
    replace_ranges,
)

# A model leaves these behind when it corrupts a placeholder, a tag or an emoji.
_DELIMITERS = "{}<>\ufe0f" + "".join(map(chr, range(0x1F3FB, 0x1F400)))
_SEQUENTIAL = regex.compile(r"%(?!%|\d+\$|\d$|[({]|[A-Z_]+%).+|\{(?:[:!][^{}]*)?\}")
_DIGITS = regex.compile(r"\d+")
_NUMERAL = regex.compile(NUMERAL)
_VERSION = regex.compile(r"\d+\.\d\d?")
_QT_PLACEHOLDER = regex.compile(r"%\d")
_WORD_OR_SYMBOL = regex.compile(
    rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|[\p{{L}}\p{{S}}\p{{N}}]\p{{M}}*", regex.V1
)
_WORD = regex.compile(rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|\p{{L}}\p{{M}}*", regex.V1)
_LOOP = regex.compile(r"(.{1,4}?)\1{5}|(.{5,12}?)\2{3}|(.{13,60}?)\3{2}")
_REPETITION = regex.compile(r"(.{2,60}?)\1{2}")  # in a source, which justifies a loop
_MIN_LOOP_LENGTH = 16
_MAX_WORD_LENGTH = 24
_MIN_TRANSLATED_WORDS = 3  # fewer may be the same in both languages
_MAX_COPIED_FRACTION = 0.8  # of a translation's words, since names are copied


class Source(NamedTuple):
    text: str
    spans: list[Span]  # sorted and disjoint
    target_terms: dict[Span, str]


class Verdict(NamedTuple):
    checked: list[Span]  # the source's spans, except small numbers that cannot be verified
    lost: list[Span]  # missing, altered, repeated, out of order or wrongly nested
    surplus: list[Span]  # the translation's spans and delimiters that the source does not justify

    @property
    def fault_count(self) -> int:
        return len(self.lost) + len(self.surplus)


def is_sequential(span: Span) -> bool:
    """Return whether a placeholder takes its argument by position, as `%s` and `{}` do."""
    return span.kind == "placeholder" and bool(_SEQUENTIAL.fullmatch(span.text))


def has_loop(source: str, translation: str) -> bool:
    """Return whether `translation` repeats a short text many times, and `source` does not."""
    if len(translation) < _MIN_LOOP_LENGTH:
        return False
    words = translation.split()
    if len(set(words)) > len(words) - 3 and max(map(len, words)) <= _MAX_WORD_LENGTH:
        return False  # the fast path

    def has_match(pattern: regex.Pattern, text: str) -> bool:
        return any(not match[0].isdigit() for match in pattern.finditer(f"{text.lower()} "))

    is_longer = len(translation) > len(source)
    return is_longer and has_match(_LOOP, translation) and not has_match(_REPETITION, source)


def list_words(text: str) -> list[str]:
    """Return the words outside protected spans. In an unspaced script, each letter is a word."""
    return _WORD.findall(blank_spans(text, find_spans(text)))


def is_untranslated(source: str, translation: str) -> bool:
    """Return whether nearly all words of `translation` are copied from `source`, in any case."""
    source_words, words = (Counter(map(str.casefold, list_words(t))) for t in (source, translation))
    copied_count = (source_words & words).total()
    is_mostly_copied = copied_count > _MAX_COPIED_FRACTION * words.total()
    return copied_count >= _MIN_TRANSLATED_WORDS and is_mostly_copied


def _describe_nesting(text: str, spans: list[Span]) -> tuple[Counter, list]:
    """Return each pair's tags, depth and emptiness, and the order of the unpaired tags."""
    partners = dict(pair_tags(spans))
    closing_tags = set(partners.values())
    pairs: Counter[tuple] = Counter()
    unpaired, stack = [], [""]
    for span in spans:
        if span in partners:
            is_empty = regex.match(r"\s*", text, pos=span.end).end() == partners[span].start
            pairs[stack[-1], span.text, is_empty] += 1
            stack.append(span.text)
        elif span in closing_tags:
            stack.pop()
        elif span.kind == "tag" and not span.text.endswith("/>"):
            unpaired.append((stack[-1], span.text))
    return pairs, unpaired


def _select_spans(spans: Iterable[Span], *kinds: str) -> list[Span]:
    return [span for span in spans if span.kind in kinds]


class OutputChecker:
    def __init__(self, source: NumberFormat, target: NumberFormat, glossary: Glossary) -> None:
        self.source_format = source
        self.target_format = target
        self._glossary = glossary

    def _find_spans(self, text: str) -> list[Span]:
        spans = find_spans(text)
        formats = self.source_format, self.target_format
        for index, span in enumerate(spans):
            if _QT_PLACEHOLDER.fullmatch(span.text) and any(f.has_percent_prefix for f in formats):
                spans[index] = span._replace(kind="number")
        return spans

    def parse_source(self, text: str, is_unknown: Callable[[str], bool] | None = None) -> Source:
        """Find the protected spans, the terms, and the words for which `is_unknown` is true."""
        spans = self._find_spans(text)
        # A term may contain a number or an identifier, as `Windows 11` does.
        opaque = [span for span in spans if span.kind not in ("number", "identifier")]
        terms = self._glossary.find_terms(blank_spans(text, opaque))
        if terms:
            ordered = sorted([*terms, *spans], key=lambda span: (span.start, -span.end))
            spans = []
            for span in ordered:
                if not spans or span.start >= spans[-1].end:
                    spans.append(span)
        if is_unknown:
            words = _WORD_OR_SYMBOL.finditer(blank_spans(text, spans))
            spans = sorted(
                spans + [Span(m.start(), m.end(), "word", m[0]) for m in words if is_unknown(m[0])]
            )
        return Source(text, spans, terms)

    def render_span(self, source: Source, span: Span) -> str:
        """Return the text that `span` has in a correct translation."""
        if span.kind == "number":
            return self.source_format.convert_number(span.text, self.target_format)
        return source.target_terms.get(span, span.text)

    def localize_numbers(self, source: Source, translation: str) -> str:
        """Convert the separators of numbers that the model copied in the source's format.

        A decimal point stays unless the number is an amount, since `3.12` may be a version.
        """
        numbers = _select_spans(source.spans, "number")
        numerals = {text for span in numbers for text in _NUMERAL.findall(span.text)}
        converted = {
            text: self.source_format.convert_number(text, self.target_format) for text in numerals
        }
        correct = set(converted.values())
        if numerals <= correct:
            return translation
        edits = []
        for span in _select_spans(self._find_spans(translation), "number"):
            for match in _NUMERAL.finditer(translation, span.start, span.end):
                if (
                    match[0] in converted
                    and match[0] not in correct
                    and not _VERSION.fullmatch(span.text)
                ):
                    edits.append((match.start(), match.end(), converted[match[0]]))
        return replace_ranges(translation, edits)

    def check(self, source: Source, translation: str) -> Verdict:
        found = self._find_spans(translation)
        lost, surplus = _compare_literals(source, translation, found)
        # `G 20` may become `G20`, so a new identifier counts only by its digits.
        numbers = _select_spans(found, "number")
        identifiers = {span.text for span in _select_spans(source.spans, "identifier")}
        for span in _select_spans(found, "identifier"):
            if span.text not in identifiers:
                digits = _DIGITS.finditer(translation, span.start, span.end)
                numbers += [
                    Span(match.start(), match.end(), "number", match[0]) for match in digits
                ]
        match = match_numbers(
            Side(source.text, _select_spans(source.spans, "number"), self.source_format),
            Side(translation, sorted(numbers), self.target_format),
        )
        lost += match.lost + _find_lost_words(source, translation)
        terms = " ".join(set(source.target_terms.values()))
        in_terms = {*_DIGITS.findall(terms), *(span.text for span in find_spans(terms))}
        surplus = [span for span in surplus + match.added if span.text not in in_terms]
        surplus += _find_stray_delimiters(source, blank_spans(translation, found))
        unverified = set(match.unverified)
        checked = [span for span in source.spans if span not in unverified]
        return Verdict(checked, sorted(lost), sorted(surplus))


def _compare_literals(
    source: Source, translation: str, found: list[Span]
) -> tuple[list[Span], list[Span]]:
    """Return the lost and the surplus spans, of the kinds that must be copied exactly."""
    literals = [span for span in source.spans if span.kind not in ("number", "term", "word")]
    found = [span for span in found if span.kind != "number"]
    expected, actual = (Counter(span.text for span in spans) for spans in (literals, found))
    wrong = {text for text in expected if expected[text] != actual[text]}
    sequences = [[s.text for s in spans if is_sequential(s)] for spans in (literals, found)]
    if sequences[0] != sequences[1]:
        wrong.update(sequences[0])
    if _describe_nesting(source.text, literals) != _describe_nesting(translation, found):
        wrong.update(span.text for span in _select_spans(literals, "tag"))
    new = {span.text for span in found if span.text not in expected and span.kind != "identifier"}
    lost = [span for span in literals if span.text in wrong]
    return lost, [span for span in found if span.text in wrong or span.text in new]


def _find_lost_words(source: Source, translation: str) -> list[Span]:
    """Return the terms and the out-of-vocabulary words that `translation` lacks."""
    counts: dict[str, int] = {}
    lost = []
    for span in _select_spans(source.spans, "term", "word"):
        text = source.target_terms.get(span, span.text)
        if text not in counts:
            is_term = span.kind == "term"
            counts[text] = (
                count_target_term(text, translation) if is_term else translation.count(text)
            )
        counts[text] -= 1
        if counts[text] < 0:
            lost.append(span)
    return lost


def _find_stray_delimiters(source: Source, unprotected: str) -> list[Span]:
    """Return the delimiters outside the translation's spans, if the source has none there."""
    if not source.spans:
        return []
    allowed = blank_spans(source.text, [s for s in source.spans if s.kind not in ("word", "term")])
    allowed += "".join(source.target_terms.values())
    stray = {char for char in _DELIMITERS if char in unprotected and char not in allowed}
    indices = [index for index, char in enumerate(unprotected) if char in stray] if stray else []
    return [Span(index, index + 1, "delimiter", unprotected[index]) for index in indices]
