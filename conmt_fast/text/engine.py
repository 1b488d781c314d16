"""The interface through which the text layer calls a translation model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Candidate(NamedTuple):
    """One decoded hypothesis."""

    text: str  # without special tokens
    score: float
    is_truncated: bool = False  # whether it reached the length limit
    has_unknown_token: bool = False  # whether the model wrote <unk>, which `text` omits


class Engine(Protocol):
    """A model with its tokenizer. No method is called with an empty list."""

    def count_tokens(self, texts: list[str]) -> list[int]:
        """Return the token count of each source text, without special tokens or a task prefix."""

    def find_unknown_characters(self, characters: list[str]) -> list[str]:
        """Return those `characters` whose encoding has a token that the model cannot read."""

    def generate_candidates(self, texts: list[str], count: int) -> Sequence[Sequence[tuple]]:
        """Return 1 to `min(count, beam size)` hypotheses of each text, best first.

        Each has the fields of a `Candidate`.
        """
