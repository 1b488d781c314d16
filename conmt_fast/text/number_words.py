"""A language's spelled-out numbers, from CLDR. An export stores them in its `TextConfig`."""

from contextlib import suppress
from functools import cache

from unicode_rbnf import FormatPurpose, RbnfEngine
from unicode_rbnf.engine import RbnfError

_POWERS_OF_TEN = (100, 1_000, 10_000, 10**6, 10**9)
_CARDINALS = (*range(100), *(k * power for power in _POWERS_OF_TEN for k in range(1, 10)))
_ORDINALS = range(1, 32)


@cache
def list_number_words(language: str | None) -> dict[str, int]:
    """Map each form of the common numbers to its value, and the word for "minus" to -1."""
    code = (language or "").partition("_")[0]
    if code not in RbnfEngine.get_supported_languages():
        return {}
    engine = RbnfEngine.for_language(code)

    def spell_number(value: int, purpose: FormatPurpose = FormatPurpose.CARDINAL) -> list[str]:
        with suppress(RbnfError, ValueError):  # some languages have no ordinals
            forms = engine.format_number(value, purpose).text_by_ruleset.values()
            return sorted({form for form in forms if not any(map(str.isdigit, form))})
        return []

    words = {form: n for n in _ORDINALS for form in spell_number(n, FormatPurpose.ORDINAL)}
    words |= {form: n for n in _CARDINALS for form in spell_number(n)}
    # Removing "one" from "one hundred" and "minus one" leaves "hundred" and "minus".
    ones = sorted(spell_number(1), key=len, reverse=True)
    for value in (-1, *_POWERS_OF_TEN):
        for form in spell_number(value):
            if remainder := next((form.replace(one, "", 1) for one in ones if one in form), ""):
                words.setdefault(remainder.strip(), value)
    return words
