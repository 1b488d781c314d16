"""Replaces known typed forms, capitals and repeated letters before a model reads a sentence."""

from collections.abc import Mapping, Sequence
from typing import Any

import regex

from .protected_spans import Span, blank_spans, find_spans, replace_ranges

_LETTERS = regex.compile(r"[\p{L}\p{M}]++(?:['’][\p{L}\p{M}]++)*+")
# Not a part of `7b`, `u-turn` or `e.g.`.
_WORD = regex.compile(rf"(?<![\w@#\0]|[\w\0][-.'’]){_LETTERS.pattern}(?![-.]?[\w\0])")
SENTENCE_START = regex.compile(r"(?<=(?:^|[.!?:…]\s|[\"“„«])[^\w\0]{0,4})")
_REPEATED_LETTER = regex.compile(r"(\p{L})\1{2,}")
_NOT_ELONGATED = regex.compile(r"[ivxlc]+|(.)\1+")  # such as `viii` and `www`
_MAX_ACRONYM_LENGTH = 3
_MIN_CAPITALS_FRACTION = 0.6  # of a sentence's words, for it to count as typed in capitals


def get_key(word: str) -> str:
    return word.replace("İ", "i").lower().replace("’", "'")


def is_in_capitals(words: Sequence[str]) -> bool:
    """Return whether most of a sentence's `words` are upper case. One alone may be an acronym."""
    flags = [word.isupper() for word in words if len(word) > 1]
    return sum(flags) > max(_MIN_CAPITALS_FRACTION * len(flags), 1)


class Corrector:
    """It changes only what well-written text does not have, and leaves the rest to the model."""

    def __init__(self, replacements: Mapping[str, str], words: Sequence[str]) -> None:
        """`replacements` are by key. `words` are as inside a sentence, the commonest first."""
        self._replacements = dict(replacements)
        self._words = dict.fromkeys(words)
        # By way of the upper case, `STRASSE` finds `Straße`.
        self._usual_forms = {_get_upper_key(word): word for word in reversed(words)}

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's keywords."""
        return {"replacements": self._replacements, "words": list(self._words)}

    def correct(self, text: str, spans: list[Span] | None = None) -> str:
        """Correct the sentence `text` outside `spans`, which are by default its protected ones."""
        blanked = blank_spans(text, find_spans(text) if spans is None else spans)
        matches = list(_LETTERS.finditer(blanked))
        in_capitals = self._has_words_in_capitals([match[0] for match in matches])
        edits = []
        for match in matches:
            word, start = match[0], match.start()
            if not in_capitals and self._is_known(word):  # the fast path
                continue
            is_first = bool(SENTENCE_START.match(blanked, start))
            form = None
            if _WORD.match(blanked, start):
                form = self._correct_word(word, in_capitals, is_first)
            if form is None and in_capitals and word.isupper():
                form = self._restore_case(word)
            if form is not None:
                is_title = is_first and word[0].isupper()
                edits.append((start, match.end(), form[0].upper() + form[1:] if is_title else form))
        return replace_ranges(text, edits)

    def _is_known(self, word: str) -> bool:
        return word in self._words and get_key(word) not in self._replacements

    def _get_usual_form(self, word: str) -> str | None:
        return self._usual_forms.get(_get_upper_key(word))

    def _has_words_in_capitals(self, words: list[str]) -> bool:
        """A list of acronyms has none."""
        forms = (self._get_usual_form(word) or word for word in words if len(word) > 1)
        return is_in_capitals(words) and not all(map(str.isupper, forms))

    def _restore_case(self, word: str) -> str:
        """An unknown word may be a name, and a short one an acronym."""
        unknown_form = word if len(word) <= _MAX_ACRONYM_LENGTH else word[0] + word[1:].lower()
        return self._get_usual_form(word) or unknown_form

    def _correct_word(self, word: str, in_capitals: bool, is_first: bool) -> str | None:
        key = get_key(word)
        # Any other capital may mark a name or an acronym, as in `plan B`.
        if in_capitals or word.islower() or (is_first and word[1:].islower()):
            if key in self._replacements:
                return self._replacements[key]
            if _REPEATED_LETTER.search(key) and not _NOT_ELONGATED.fullmatch(key):
                forms = (key, *(_REPEATED_LETTER.sub(r"\1" * count, key) for count in (2, 1)))
                return next(filter(None, map(self._get_usual_form, forms)), None)
        elif word.isupper() and len(word) > _MAX_ACRONYM_LENGTH:
            return self._get_usual_form(word)
        return None


def _get_upper_key(word: str) -> str:
    return word.upper().replace("İ", "I").replace("’", "'")
