"""Training pairs with synthetic protected spans on both sides, which teach a model to copy them."""

from collections.abc import Iterator
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import numpy as np

from conmt_fast.augmentation.aligner import align_words
from conmt_fast.augmentation.round_trip import WORD, encode_words
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.synthetic_spans import SPAN_GENERATORS

Span = tuple[int, int]


class _AlignedPair(NamedTuple):
    source: str
    target: str
    links: list[tuple[Span, Span]]  # aligned words, by ascending source word frequency


def _split_lowercase(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(text)]


def _align_pairs(sources: list[str], targets: list[str]) -> Iterator[_AlignedPair]:
    """Yield each pair with the intersection of its alignments in both directions."""
    source_words, _ = encode_words(map(_split_lowercase, sources))
    target_words, _ = encode_words(map(_split_lowercase, targets))
    to_target = align_words(target_words, source_words).links
    to_source = align_words(source_words, target_words).links
    frequencies = np.bincount(source_words.ids)[source_words.ids]
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        tokens = slice(*source_words.offsets[index : index + 2])
        forward, counts = to_target[tokens].tolist(), frequencies[tokens].tolist()
        backward = to_source[slice(*target_words.offsets[index : index + 2])].tolist()
        links = [(counts[i], i, j) for i, j in enumerate(forward) if j >= 0 and backward[j] == i]
        source_spans = [word.span() for word in WORD.finditer(source)]
        target_spans = [word.span() for word in WORD.finditer(target)]
        spans = [(source_spans[i], target_spans[j]) for _, i, j in sorted(links)]
        yield _AlignedPair(source, target, spans)


def _apply_edits(text: str, edits: list[tuple[Span, str]]) -> str:
    for (start, end), replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return normalize_text(text)


def _create_edit(anchor: Span, position: str, text: str) -> tuple[Span, str]:
    start, end = anchor
    if position == "before":
        return (start, start), f"{text} "
    return ((end, end), f" {text}") if position == "after" else (anchor, text)


def _create_example(pair: _AlignedPair, rng: Random) -> tuple[str, str]:
    words = WORD.findall(f"{pair.source} {pair.target}")
    links = pair.links[:3]  # rare words are mostly names and nouns, as protected spans are
    rng.shuffle(links)
    source_edits, target_edits = [], []
    for _ in range(rng.choice([1, 1, 2])):
        text = rng.choice(list(SPAN_GENERATORS.values()))(words, rng)
        position = rng.choices(["word", "after", "before", "end", "start"], [8, 3, 2, 6, 1])[0]
        if position in ("start", "end") or not links:
            source_anchor, target_anchor = (0, len(pair.source)), (0, len(pair.target))
            position = "before" if position == "start" else "after"
        else:
            source_anchor, target_anchor = links.pop()
        source_edits.append(_create_edit(source_anchor, position, text))
        target_edits.append(_create_edit(target_anchor, position, text))
    return _apply_edits(pair.source, source_edits), _apply_edits(pair.target, target_edits)


def generate_copy_examples(
    sources: list[str], targets: list[str], count: int, rng: Random
) -> Iterator[tuple[str, str]]:
    pairs = islice(cycle(_align_pairs(sources, targets)), count)
    return (_create_example(pair, rng) for pair in pairs)
