"""Unicode and whitespace normalization of model input and output."""

import re
import unicodedata

# These can be significant: French uses no-break spaces, and Khmer uses zero-width spaces.
SPECIAL_SPACES = (
    "\u00a0\u1680\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u200b\u202f\u205f\u3000\ufeff"
)
# The plain space, control characters, line breaks, and SentencePiece's space symbol.
_WHITESPACE = r" \u0000-\u001f\u007f-\u009f\u2028\u2029\u2581"
# The soft hyphen and the word joiner only control line breaking.
_LINE_BREAK_HINTS = re.compile("[\u00ad\u2060]")
# Typographic variants of letters. NFKC on all text would also change `m²`, `½`, `™` and Thai.
_PRESENTATION_FORMS = re.compile(
    "["
    "\u0132\u0133\u017f\u01c4-\u01cc\u01f1-\u01f3"  # Latin digraphs and the long s
    "\u2f00-\u2fd5"  # Kangxi radicals, which text from a PDF has instead of ideographs
    "\ufb00-\ufdfb\ufe70-\ufefc"  # ligatures, and Hebrew and Arabic presentation forms
    "\uff66-\uff9f"  # half-width katakana
    "\U0001d400-\U0001d7cb"  # bold, italic and script letters
    "]+"
)


def build_space_pattern(kept: str) -> str:
    """Return the pattern of a run of whitespace, excluding the special spaces in `kept`."""
    replaced = "".join(rf"\u{ord(space):04x}" for space in SPECIAL_SPACES if space not in kept)
    return f"[{_WHITESPACE}{replaced}]+"


_WHITESPACE_RUN = re.compile(build_space_pattern(kept=SPECIAL_SPACES))


def normalize_text(text: str) -> str:
    """Apply NFC, and collapse and strip whitespace. Keep interior special spaces."""
    text = unicodedata.normalize("NFC", text)
    if text.isprintable() and "  " not in text and "\u2581" not in text:  # the fast path
        return text.strip()
    return _WHITESPACE_RUN.sub(" ", text).strip(" " + SPECIAL_SPACES)


def normalize_source(text: str) -> str:
    """Remove soft hyphens, expand presentation forms such as `ﬂ`, and apply NFC.

    Whitespace is unchanged. This is not part of `normalize_text`, on whose output the digests of
    stored runs depend.
    """
    if text.isascii():
        return text
    text = _LINE_BREAK_HINTS.sub("", text)
    text = _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return unicodedata.normalize("NFC", text)


def replace_special_spaces(text: str, kept: str = "") -> str:
    """Replace the special spaces of normalized `text` with plain ones, except those in `kept`."""
    if text.isprintable():  # no special space is printable
        return text
    return re.sub(build_space_pattern(kept), " ", text)
