"""Divides an input into the segments that a model translates, and the text that is copied."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import regex

from .normalization import SPECIAL_SPACES
from .protected_spans import Span, blank_spans, find_spans, get_tag_name, has_words, pair_tags
from .sentences import FINAL_MARKS, needs_space

_ROW = regex.compile(r"[^\n]+|\n+")
_EDGE_SPACES = " \t\n\r" + SPECIAL_SPACES.replace("\ufeff", "")
_BLOCK_TAGS = frozenset(
    {"blockquote", "br", "caption", "dd", "div", "dl", "dt", "hr", "li", "ol", "option", "p"}
    | {"table", "td", "th", "title", "tr", "ul", "h1", "h2", "h3", "h4", "h5", "h6"}
)
_CHUNK_UNIT = regex.compile(r"[^ ]+ *")
_CHARACTER = regex.compile(r"\0+ *|\P{M}\p{M}{0,8} *|.")


class Segment(NamedTuple):
    text: str
    is_copied: bool = False


SENTENCE_GAP = Segment("", is_copied=True)  # becomes a space if the target script has spaces


def _strip_edges(text: str) -> Iterator[Segment]:
    """Yield `text` without the spaces at its edges, and those spaces as copied segments."""
    core = text.strip(_EDGE_SPACES)
    leading, _, trailing = text.partition(core) if core else (text, "", "")
    for index, part in enumerate((leading, core, trailing)):
        if part:
            yield Segment(part, is_copied=index != 1)


def split_at_line_breaks(text: str) -> Iterable[Segment]:
    """The line breaks, and the spaces at the edges of each row, are copied, unless all is blank."""
    if not text.strip(_EDGE_SPACES):
        return []
    if text.isprintable() and text == text.strip():  # the fast path
        return [Segment(text)]
    return (segment for row in _ROW.findall(text) for segment in _strip_edges(row))


def _is_separator(span: Span) -> bool:
    return span.kind == "escape" or (span.kind == "tag" and get_tag_name(span.text) in _BLOCK_TAGS)


def split_at_separators(line: str) -> Iterator[Segment]:
    r"""Split `line` at block-level tags and at a written `\n`, which are copied."""
    offset = 0
    for span in filter(_is_separator, find_spans(line)):
        yield from _strip_edges(line[offset : span.start])
        yield Segment(span.text, is_copied=True)
        offset = span.end
    yield from _strip_edges(line[offset:]) if offset else [Segment(line)]


def strip_outer_spans(sentence: str) -> list[Segment]:
    """Separate the tags at both ends, except those whose partner is between the words.

    Emoji and footnote marks are separated too, if they are outside a complete sentence.
    """
    spans = find_spans(sentence)
    if not spans:
        return [Segment(sentence, is_copied=not any(map(str.isalpha, sentence)))]
    tags = [span for span in spans if span.kind == "tag"]
    untagged = blank_spans(sentence, tags)
    plain = blank_spans(sentence, [s for s in spans if s.kind in ("tag", "emoji", "footnote")])
    head = plain if plain.lstrip("\0 ")[:1].isupper() else untagged
    tail = plain if FINAL_MARKS.match(plain.rstrip("\0 ")) else untagged
    start, end = len(head) - len(head.lstrip("\0 ")), len(tail.rstrip("\0 "))
    for opening, closing in pair_tags(tags):
        if start < closing.start < end:
            start = min(start, opening.start)
        elif start < opening.start < end:
            end = max(end, closing.end)
    if not has_words(sentence[start:end]):
        return [Segment(sentence, is_copied=True)]
    parts = sentence[:start], sentence[start:end], sentence[end:]
    return [Segment(part, is_copied=index != 1) for index, part in enumerate(parts) if part]


def split_into_chunks(
    text: str, count_tokens: Callable[[list[str]], list[int]], max_tokens: int
) -> list[str]:
    """Split `text` between words, or else between characters, and never inside a protected span."""
    blanked = blank_spans(text, find_spans(text))

    def measure_units(pattern: regex.Pattern, start: int, end: int) -> list[tuple[int, int, int]]:
        bounds = [match.span() for match in pattern.finditer(blanked, start, end)]
        sizes = count_tokens([text[slice(*bound)].strip() for bound in bounds])
        return [(start, end, size) for (start, end), size in zip(bounds, sizes, strict=True)]

    starts, total = [0], 0
    for word in measure_units(_CHUNK_UNIT, 0, len(text)):
        units = [word] if word[2] <= max_tokens else measure_units(_CHARACTER, *word[:2])
        for start, _, size in units:
            if total and total + size > max_tokens:
                starts.append(start)
                total = 0
            total += size
    return [text[a:b].strip() for a, b in zip(starts, [*starts[1:], len(text)], strict=True)]


def join_translations(segments: list[Segment], texts: list[str]) -> str:
    """Concatenate `texts`, one per segment, and join sentences as their script requires."""
    chunks = []
    for index, (segment, text) in enumerate(zip(segments, texts, strict=True)):
        if segment != SENTENCE_GAP:
            chunks.append(text)
        elif texts[index - 1] and needs_space(texts[index - 1]):
            chunks.append(" ")
    return "".join(chunks)
