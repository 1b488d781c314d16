"""Case conversion by a language's own rules, where they differ from those of `str`.

A `language` is a base code, such as `tr`.
"""

import unicodedata

import regex

from conmt_fast.text.characters import compile_character_set

_DOTLESS_I_LANGUAGES = frozenset({"az", "crh", "gag", "tr"})  # they pair i with İ, and ı with I
_WORD_START = regex.compile(r"(?<![\p{L}\p{M}'’\0])(\p{Ll})")
_GREEK_ACCENT = regex.compile(r"(?<=\p{Greek}\p{Mn}?)\u0301")


def detect_casing_language(text: str) -> str | None:
    """Return `tr` if the letters of `text`, whose language is unknown, are Turkish."""
    if "ı" in text or "İ" in text:
        return "tr"
    # Romanian is also typed with ş.
    is_turkish = ("ş" in text or "ğ" in text) and set(text.lower()).isdisjoint("ăâîţț")
    return "tr" if is_turkish else None


def convert_to_upper(text: str, language: str | None) -> str:
    upper = (text.replace("i", "İ") if language in _DOTLESS_I_LANGUAGES else text).upper()
    if upper.isascii() or compile_character_set(r"\p{Greek}").find(upper, 0) < 0:
        return upper
    # Greek capitals have no accents.
    return unicodedata.normalize("NFC", _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", upper)))


def convert_to_lower(text: str, language: str | None) -> str:
    if language in _DOTLESS_I_LANGUAGES:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()  # `str.lower` would add a combining dot


def convert_to_title(text: str, language: str | None) -> str:
    """Capitalize the first letter of each word, and leave the other letters as they are."""
    segments = _WORD_START.split(text)
    if language in _DOTLESS_I_LANGUAGES:
        segments[1::2] = [letter.replace("i", "İ") for letter in segments[1::2]]
    segments[1::2] = map(str.title, segments[1::2])
    title = "".join(segments)
    return regex.sub(r"\bIj", "IJ", title) if language == "nl" else title
