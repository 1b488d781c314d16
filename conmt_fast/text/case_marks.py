"""Inline casing: lower-case text with marks, so that `Zeit`, `zeit` and `ZEIT` share pieces.

A mark precedes the space before its word. An unmarked text starts with an upper-case letter.
The marks are control characters, which normalized text never contains.
"""

from collections.abc import Iterable

from conmt_fast.text.characters import compile_character_set
from conmt_kernels.extension import native

CAPITAL = "\x01"  # the next letter is upper case
CAPITALS = "\x02"  # the rest of the word is upper case
LOWER_START = "\x03"  # after the first word: its first letter is lower case
MARKS = (CAPITAL, CAPITALS, LOWER_START)


def _is_case_reversible(letter: str) -> bool:
    """Return whether `letter` has a one-to-one upper case, unlike ß or the Turkish ı."""
    capital = letter.upper()
    return len(letter) == len(capital) == 1 and capital != letter and capital.lower() == letter


def list_cased_symbols(characters: Iterable[str]) -> list[str]:
    """Return both cases of those `characters` that have case but are not letters, such as Ⅱ."""
    symbols = {c.lower() for c in characters if not c.isalpha() and _is_case_reversible(c.lower())}
    return sorted({*symbols, *map(str.upper, symbols)})


class CaseMarks:
    """Marks the case of the lower-case letters in `characters`, and of no others.

    A mark restores the case only of a letter, so a symbol such as ⅱ takes none if `characters` has
    its capital too.
    """

    def __init__(self, characters: Iterable[str]) -> None:
        known = {"a", *characters}
        reversible = filter(_is_case_reversible, known)
        self.letters = "".join(
            sorted(c for c in reversible if c.isalpha() or c.upper() not in known)
        )
        capitals = "".join(map(str.upper, self.letters))
        self._native = native.CaseMarks(self.letters, capitals, compile_character_set(r"\p{L}"))

    def add(self, text: str) -> str:
        return self._native.add(text)

    def apply(self, marked: str) -> str:
        """Invert `add`. Drop a mark that applies to no letter."""
        return self._native.apply(marked)
