"""Finds a glossary's source terms in a source, and its target terms in a translation."""

from collections.abc import Iterable

import regex

from .phrases import PhraseTable, fold_case
from .protected_spans import UNSPACED, Span

_MIN_INFLECTED_LENGTH = 4  # a shorter term must be a whole word
_MAX_SUFFIX_LENGTH = 2
_LETTER = rf"[\p{{L}}--[{UNSPACED}]]"


class Glossary:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        self._table = PhraseTable((source, (source, target)) for source, target in entries)

    def find_terms(self, text: str) -> dict[Span, str]:
        """Map each source term in `text` to its target term.

        The entry with the same case has priority. An acronym such as `US` matches no other case.
        """
        terms = {}
        for start, end, entries in self._table.find_phrases(text):
            term = text[start:end]
            targets = [target for source, target in entries if source == term]
            targets += [target for source, target in entries if not source.isupper()]
            if targets:
                terms[Span(start, end, "term", term)] = targets[0]
        return terms


def count_target_term(term: str, translation: str) -> int:
    """Count `term` as written, capitalized or in upper case. It may have a short suffix."""
    forms = {term, term[0].upper() + term[1:], term.upper()}
    if fold_case(term) not in fold_case(translation):
        return 0
    suffix_length = _MAX_SUFFIX_LENGTH if len(term) >= _MIN_INFLECTED_LENGTH else 0
    start = f"(?<!{_LETTER})" if regex.match(f"(?V1){_LETTER}", term) else ""
    end = (
        f"(?!{_LETTER}{{{suffix_length + 1}}})" if regex.match(f"(?V1){_LETTER}", term[-1]) else ""
    )
    alternatives = "|".join(map(regex.escape, sorted(forms)))
    return len(regex.findall(f"(?V1){start}(?:{alternatives}){end}", translation))
