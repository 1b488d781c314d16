"""What is wrong with a translation, judged from its source alone and for any system."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from conmt_fast.text.checks import OutputChecker, has_loop, is_untranslated, list_words
from conmt_fast.text.faults import Fault, FaultKind
from conmt_fast.text.normalization import normalize_source, normalize_text

FAILURE_KINDS = ("blank", "repeated", "untranslated", "truncated")

NOT_COPIED = (FaultKind.INSERTED, FaultKind.APPENDED)
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{N}]")
_NGRAM_SIZE = 2
_MIN_REPEATED_NGRAMS = 2
_MAX_REPEATED_FRACTION = 0.35  # of a translation's n-grams, beyond the source's fraction
_MIN_SHARING_SOURCES = 5  # fewer may be paraphrases of each other
_MIN_SHARING_FRACTION = 0.005
# How many Latin letters a character is worth, in scripts that are denser.
_LETTER_WEIGHTS = {
    regex.compile(r"\p{Han}"): 3.2,
    regex.compile(r"[\p{Hangul}\p{Ethiopic}]"): 2.2,
    regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Hebrew}\p{Arabic}]"): 1.25,
}
_DIGIT = regex.compile(r"\d")
_LETTER_RUN = regex.compile(r"(\p{L})\1{2,}+")
# A translation's minimum length is `ratio * source length - _LENGTH_MARGIN`, in letters.
_MIN_LENGTH_RATIO = 0.5
_MIN_MERGED_LENGTH_RATIO = 0.65  # if it has fewer sentences than its source
_MIN_UNFINISHED_LENGTH_RATIO = 0.9  # if it lacks the final punctuation that its source has
_LENGTH_MARGIN = 5
# The full stop of an ordinal or a short abbreviation, such as `3.` or `Dr.`, ends no sentence.
_SENTENCE_END = regex.compile(
    r"(?<!(?<![\p{L}\p{N}])(?:\p{L}{1,2}|\p{N}+)(?=\. \S))\p{Sentence_Terminal}++"
    r"(?:(?<=[。！？])|(?![\p{L}\p{N}]))"
)
_FINAL_PUNCTUATION = regex.compile(r"(?r)[\p{Sentence_Terminal}…][^\p{L}\p{N}]*")
_FINAL_WORD = regex.compile(r"(?r)[\p{L}\p{M}\p{N},]")
_UNPUNCTUATED_SCRIPT = regex.compile(r"[\p{Thai}\p{Lao}\p{Tibetan}]")


class SpanChecks(NamedTuple):
    """Whether a translation keeps each span. A span that it adds counts as one that is not kept."""

    protected: list[bool]
    terms: list[bool]


def check_spans(
    checker: OutputChecker,
    source: str,
    translation: str,
    faults: Sequence[Fault] = (),
    inserted: str | None = None,
) -> SpanChecks:
    """With `inserted`, check only that part of `source`. `faults` are those of the text layer."""
    parsed = checker.parse_source(source)
    if not parsed.spans and inserted is None:
        return SpanChecks([], [])
    verdict = checker.check(parsed, translation)
    lost = set(verdict.lost)
    not_copied = {fault.text for fault in faults if fault.kind in NOT_COPIED}
    results = {span: span not in lost and span.text not in not_copied for span in verdict.checked}
    terms = [is_kept for span, is_kept in results.items() if span.kind == "term"]
    if inserted is None:
        protected = [is_kept for span, is_kept in results.items() if span.kind != "term"]
        added_count = max(len(verdict.surplus) - protected.count(False), 0)
        return SpanChecks(protected + [False] * added_count, terms)
    start = f" {source} ".find(f" {inserted} ")
    spans = [s for s in parsed.spans if s.start < start + len(inserted) and s.end > start]
    if not spans:  # foreign characters
        is_copied = not any(text in inserted for text in not_copied)
        is_present = normalize_source(inserted) in normalize_source(translation)
        return SpanChecks([is_copied and is_present], terms)
    checked = [results[span] for span in spans if span in results]
    return SpanChecks([all(checked)] if checked else [], terms)


def _measure_repetition(words: list[str]) -> tuple[int, float]:
    """Return the number and the fraction of the n-grams that equal an earlier one."""
    ngrams = list(zip(*(words[start:] for start in range(_NGRAM_SIZE)), strict=False))
    count = len(ngrams) - len(set(ngrams))
    return count, count / max(len(ngrams), 1)


def _measure_length(text: str, words: list[str]) -> float:
    """Return the equivalent number of Latin letters. `sooooo` has those of `soo`."""
    letters = _LETTER_RUN.sub(r"\1\1", " ".join(words)).replace(" ", "")
    length: float = len(letters) + len(_DIGIT.findall(text))
    if letters.isascii():
        return length
    return length + sum((w - 1) * len(s.findall(letters)) for s, w in _LETTER_WEIGHTS.items())


def _get_min_length_ratio(source: str, translation: str) -> float:
    has_fewer_ends = len(_SENTENCE_END.findall(translation)) < len(_SENTENCE_END.findall(source))
    if not has_fewer_ends or _UNPUNCTUATED_SCRIPT.search(translation):
        return _MIN_LENGTH_RATIO
    is_unfinished = _FINAL_PUNCTUATION.match(source) and _FINAL_WORD.match(translation)
    return _MIN_UNFINISHED_LENGTH_RATIO if is_unfinished else _MIN_MERGED_LENGTH_RATIO


def find_failures(
    source: str, translation: str, faults: Sequence[Fault] = (), is_constant: bool = False
) -> tuple[str, ...]:
    """Return those of `FAILURE_KINDS` that apply. `faults` are those of the text layer."""
    if not source:
        return ()
    translation = normalize_text(translation)
    source_words, words = ([w.casefold() for w in list_words(t)] for t in (source, translation))
    if not translation or (source_words and not _ALPHANUMERIC.search(translation)):
        return ("blank",)
    repeated_count, repeated_fraction = _measure_repetition(words)
    is_repetitive = (
        repeated_count >= _MIN_REPEATED_NGRAMS
        and repeated_fraction - _measure_repetition(source_words)[1] > _MAX_REPEATED_FRACTION
    )
    length = _measure_length(translation, words) + _LENGTH_MARGIN
    min_length = _get_min_length_ratio(source, translation) * _measure_length(source, source_words)
    results = {
        "repeated": is_constant or is_repetitive or has_loop(source, translation),
        "untranslated": is_untranslated(source, translation),
        "truncated": length < min_length or Fault(FaultKind.TRUNCATED) in faults,
    }
    return tuple(kind for kind, is_found in results.items() if is_found)


def find_constant_translations(pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Return the translations that many distinct sources share, such as an error message."""
    sources: dict[str, set[str]] = defaultdict(set)
    for source, translation in pairs:
        sources[translation].add("".join(_ALPHANUMERIC.findall(source)).casefold())
    source_count = len(set().union(*sources.values()))
    min_count = max(_MIN_SHARING_SOURCES, _MIN_SHARING_FRACTION * source_count)
    min_count = min(min_count, max(source_count, 3))  # in a small test set, all of its sources
    return {translation for translation, group in sources.items() if len(group) >= min_count}
