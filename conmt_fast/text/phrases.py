"""Case-insensitive lookup of many phrases in a text, in time linear in the text."""

from collections.abc import Iterable, Iterator

import regex

from .protected_spans import UNSPACED

# A word, or one character of an unspaced script or of punctuation.
TOKEN = regex.compile(rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+|\S", regex.V1)


def fold_case(text: str) -> str:
    """Apply `str.casefold`, and merge the Turkish dotted and dotless i and both apostrophes."""
    return text.replace("İ", "i").casefold().replace("ı", "i").replace("’", "'")


class PhraseTable[Value]:
    def __init__(self, entries: Iterable[tuple[str, Value]]) -> None:
        self._values: dict[tuple[str, ...], list[Value]] = {}
        self._max_lengths: dict[str, int] = {}  # in tokens, by first token
        for phrase, value in entries:
            if key := tuple(map(fold_case, TOKEN.findall(phrase))):
                self._values.setdefault(key, []).append(value)
                self._max_lengths[key[0]] = max(len(key), self._max_lengths.get(key[0], 0))

    def find_phrases(self, text: str) -> Iterator[tuple[int, int, list[Value]]]:
        """Yield the start, end and values of the leftmost longest matches of whole tokens."""
        matches = list(TOKEN.finditer(text)) if self._values else []
        tokens = [fold_case(match[0]) for match in matches]
        next_index = 0
        for index, token in enumerate(tokens):
            if index < next_index:
                continue
            for end in range(min(index + self._max_lengths.get(token, 0), len(tokens)), index, -1):
                if values := self._values.get(tuple(tokens[index:end])):
                    yield matches[index].start(), matches[end - 1].end(), values
                    next_index = end
                    break
