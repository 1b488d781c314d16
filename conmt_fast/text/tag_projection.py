"""Puts a source's inline tags around the corresponding words of an untagged translation."""

from collections.abc import Sequence
from typing import NamedTuple

from .phrases import TOKEN, fold_case
from .protected_spans import Span, blank_spans, find_spans, pair_tags, replace_ranges

_MIN_SIMILARITY = 0.55
_RANK_PENALTY = 0.02  # per rank of a phrase's translation
_DISTANCE_PENALTY = 0.05  # for the distance from the phrase's relative position in the source


class TaggedPhrase(NamedTuple):
    opening: str
    closing: str
    start: int  # in the untagged source
    end: int


def remove_tag_pairs(text: str, spans: list[Span]) -> tuple[str, list[TaggedPhrase]]:
    """Return `text` without its paired tags, and the phrases, inner ones first."""
    pairs = pair_tags(spans)
    tags = sorted(tag for pair in pairs for tag in pair)
    offsets, removed = {}, 0
    for tag in tags:
        offsets[tag] = tag.start - removed
        removed += len(tag.text)
    phrases = [TaggedPhrase(a.text, b.text, offsets[a], offsets[b]) for a, b in pairs]
    return replace_ranges(text, [(tag.start, tag.end, "") for tag in tags]), phrases


def _list_trigrams(text: str) -> set[str]:
    padded = f"  {fold_case(text)} "
    return {padded[index : index + 3] for index in range(len(padded) - 2)}


def _list_words(text: str) -> list[tuple[int, int]]:
    """Return the bounds of the words and protected spans."""
    spans = find_spans(text)
    tokens = TOKEN.finditer(blank_spans(text, spans))
    words = [match.span() for match in tokens if match[0][0].isalnum()]
    return sorted(words + [(span.start, span.end) for span in spans])


def locate_phrase(
    translation: str, forms: Sequence[str], tagged: TaggedPhrase, source: str
) -> tuple[int, int] | None:
    """Return the bounds of the words that are most similar to one of `forms`, if any are.

    `forms` are translations of the phrase `tagged`, whose offsets refer to `source`.
    """
    words = _list_words(translation)
    if words and not _list_words(f"{source[: tagged.start]} {source[tagged.end :]}"):
        return words[0][0], words[-1][1]
    position = tagged.start / len(source)
    trigrams = [_list_trigrams(translation[start:end]) for start, end in words]
    best_score, best = _MIN_SIMILARITY, None
    for rank, phrase in enumerate(forms):
        phrase_words = [_list_trigrams(phrase[start:end]) for start, end in _list_words(phrase)]
        expected = set().union(*phrase_words)
        for size in range(max(len(phrase_words) - 2, 1), len(phrase_words) + 2):
            for first in range(len(words) - size + 1):
                actual = set().union(*trigrams[first : first + size])
                start, end = words[first][0], words[first + size - 1][1]
                score = 2 * len(expected & actual) / (len(expected) + len(actual))
                score -= _RANK_PENALTY * rank
                score -= _DISTANCE_PENALTY * abs(start / len(translation) - position)
                if score > best_score:
                    best_score, best = score, (start, end)
    return best


def estimate_phrase(translation: str, tagged: TaggedPhrase, source: str) -> tuple[int, int] | None:
    """Return the bounds of the words at the relative position that `tagged` has in `source`."""
    words, source_words = _list_words(translation), _list_words(source)
    if not words or not source_words:
        return None
    first, last = (
        sum(end <= offset for _, end in source_words) * len(words) // len(source_words)
        for offset in (tagged.start, tagged.end)
    )
    first = min(first, len(words) - 1)
    return words[first][0], words[max(first, last - 1)][1]


def insert_tags(
    translation: str, phrases: list[TaggedPhrase], bounds: list[tuple[int, int]]
) -> str:
    """Insert each phrase's tags at its `bounds`. Of two with equal bounds, the first is inner."""
    tags = []
    for index, (phrase, (start, end)) in enumerate(zip(phrases, bounds, strict=True)):
        tags += [(start, 1, -index, phrase.opening), (end, 0, index, phrase.closing)]
    return replace_ranges(translation, [(offset, offset, tag) for offset, *_, tag in sorted(tags)])
