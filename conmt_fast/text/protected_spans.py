"""Protected spans: the numbers, addresses, placeholders, tags and emoji that a translation keeps.

Every repetition is possessive or bounded, so that a search takes time linear in the text.
"""

import re
from typing import NamedTuple

import regex

# Scripts in which no space separates a word from a span, or from a particle.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SPACED = rf"[[\p{{L}}\p{{M}}\p{{Nd}}]--[{UNSPACED}]]"

# Unspaced text belongs to a URL only as a whole component, as in `/wiki/北京`.
_URL_PART = rf"(?:[/=#_][{UNSPACED}]+|{_SPACED}|[/#=_~%&+@$-]|\([^\s()<>]*+\)|\{{[\w.]*+\}})"
_URL_TAIL = rf"(?:[.,:;!?*'|]{{0,3}}+{_URL_PART})"
_URL = rf"(?:(?i:https?|s?ftp|file|wss?|ssh|git)://|(?<![A-Za-z])www\.){_URL_TAIL}++"
# The commonest endings of a domain or a file name. Any other may be a word after a full stop.
_NAME_SUFFIX = (
    r"(?:com|org|net|edu|gov|io|eu|ch|cn|de|fr|jp|nl|ru|uk"
    r"|csv|docx?|exe|gz|html?|jpe?g|js|json|md|pdf|png|py|toml|txt|xlsx?|xml|ya?ml|zip)"
)
_NAME = rf"(?:[.-]{{0,3}}+[{_SPACED}_]++)++"
_DOTTED_NAME = (
    rf"(?<![{_SPACED}._-])(?:[{_SPACED}_-]++\.)+{_NAME_SUFFIX}(?!{_SPACED})(?:(?=/){_URL_TAIL}++)?"
)
_PATH = rf"(?<![A-Za-z])[A-Z]:(?:\\{_NAME})++|(?<![^\s(\"'])(?:~|\.\.?)?(?:/{_NAME}){{2,}}+"
_HANDLE = rf"(?<![{_SPACED}_%])@[A-Za-z][A-Za-z0-9_]++"
_EMAIL = rf"(?<![{_SPACED}._+-])[{_SPACED}._+-]++@[{_SPACED}-]++(?:\.[{_SPACED}-]++)++"
_ATTRIBUTE = r"""\s++[\w:@.-]++(?:\s?=\s?(?:"[^"]*+"|'[^']*+'|[^\s<>]++))?+"""
_TAG = rf"</?[A-Za-z0-9][A-Za-z0-9_:.-]*+(?:{_ATTRIBUTE})*+\s*+/?>|<!--[^<>]*+>"
_MAX_NESTING = 5  # of the braces in an ICU message
_BRACES = r"\{(?:[^{}]++|" * _MAX_NESTING + r"\{[^{}]*+\}" + r")*+\}" * _MAX_NESTING
_PRINTF = (
    r"(?<!\d)%(?:\d++\$|\(\w++\))?[-+#0]?(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?(?:hh|ll|[hlLzjt])?"
    r"(?:[sd@]|[iouxXeEfFgGcpr](?![a-z]))"
)
_VARIABLE = r"(?<!\d)%[1-9](?![.,]?\d)|%%|\$[A-Za-z_][A-Za-z0-9_]*+"
# `&quot;` and `&apos;` are the ordinary punctuation of a Moses-tokenized corpus.
_ENTITY = r"&(?!quot|apos)(?:[a-zA-Z]{2,8}|#\d{1,7}|#x[0-9a-fA-F]{1,6});"
_CODE = r"<%[^%<>]++%>|\[\[[\w.]++\]\]|(?<![\w`])`[^`]{1,80}+`(?![\w`])"
_FOOTNOTE = r"\[\d{1,3}\]"
_PLACEHOLDER = (
    rf"[$%#]?{_BRACES}|%[A-Z_]{{2,}}+%|{_PRINTF}|{_VARIABLE}|{_ENTITY}|\\u[0-9a-fA-F]{{4}}"
    rf"|{_CODE}"
)
_ESCAPE = r"\\[nrt]"
_PICTOGRAPH = r"\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*+"
EMOJI = (
    rf"{_PICTOGRAPH}(?:\u200d{_PICTOGRAPH})*+|\p{{Regional_Indicator}}{{1,2}}|[0-9#*]\ufe0f?\u20e3"
)
# Letters before digits (`XY04`, `ABC-12`), a hexadecimal id, or `1e-5`. `10km` is a number.
_IDENTIFIER = (
    r"(?<![A-Za-z0-9])(?:[A-Z]{2,}+-|[A-Za-z]++_?|(?=[0-9a-f]{7})[0-9]++[a-f]++)[0-9][A-Za-z0-9]*+"
    r"(?:[-_.][A-Za-z]*+[0-9][A-Za-z0-9]*+)*+"
    r"|(?<![A-Za-z0-9.,])[0-9]++(?:[.,][0-9]++)?[eE][-+]?[0-9]++(?![A-Za-z])"
)
GROUP_SPACES = " \u00a0\u2009\u202f"
NUMERAL = (
    rf"(?:\d{{1,3}}(?:[{GROUP_SPACES}]\d{{3}}(?!\d))++(?:[.,]\d++)?|\d++(?:[.,'’٫٬]\d++)*+"
    r"|(?<![^\s(\p{Sc}−-])\.\d++(?![.,]\d))"
)
_NUMBER = (
    rf"(?:(?<![{_SPACED}\p{{N}}\p{{Pe}}\p{{Sc}}%°.+–-])(?:(?P<sign>[-−–])|[+±]))?"
    rf"(?:\p{{Sc}}[{GROUP_SPACES}]?)?"
    rf"(?P<digits>{NUMERAL}(?:[:/–-]{NUMERAL})*+)"
    rf"(?:[{GROUP_SPACES}]?[\p{{Sc}}%‰](?![0-9A-Za-z{{(@%]|[-.]\d))?"
)
_PATTERNS = {
    "address": f"{_URL}|{_EMAIL}|{_PATH}|{_DOTTED_NAME}|{_HANDLE}",
    "tag": _TAG,
    "placeholder": _PLACEHOLDER,
    "escape": _ESCAPE,
    "footnote": _FOOTNOTE,
    "emoji": EMOJI,
    "identifier": _IDENTIFIER,
    "number": _NUMBER,
}
PROTECTED_SPAN = regex.compile(
    "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()), regex.V1
)
# Before its first space, a span has either a match of `DOTTED_HINT` or one of these characters.
SPAN_HINT = r"[/@{\[`%<&\\\u20e3\p{Sc}\p{Nd}\p{Extended_Pictographic}\p{Regional_Indicator}]"
DOTTED_HINT = re.compile(rf"\.(?:(?<=www\.)|{_NAME_SUFFIX})")

_HINT_PATTERN = regex.compile(SPAN_HINT)
_PLAIN_SENTENCE = re.compile(r"""[A-Za-zÀ-ž ,'"?!-]*+\.?""")  # `re` is faster than `regex`
_LETTER = regex.compile(r"\p{L}")


class Span(NamedTuple):
    start: int
    end: int
    kind: str  # a group of `PROTECTED_SPAN`, "term", or "word" for one that is out of vocabulary
    text: str


def find_spans(text: str) -> list[Span]:
    if _PLAIN_SENTENCE.fullmatch(text):  # the fast path
        return []
    if not _HINT_PATTERN.search(text) and not DOTTED_HINT.search(text):
        return []
    return [Span(m.start(), m.end(), str(m.lastgroup), m[0]) for m in PROTECTED_SPAN.finditer(text)]


def replace_ranges(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Apply the sorted, disjoint `(start, end, replacement)` edits."""
    chunks, offset = [], 0
    for start, end, replacement in edits:
        chunks += [text[offset:start], replacement]
        offset = end
    return "".join(chunks) + text[offset:]


def blank_spans(text: str, spans: list[Span]) -> str:
    """Overwrite the sorted `spans` with NUL characters, which keeps every offset valid."""
    return replace_ranges(text, [(s.start, s.end, "\0" * (s.end - s.start)) for s in spans])


def has_words(text: str) -> bool:
    """Return whether `text` has a letter outside its protected spans."""
    return bool(_LETTER.search(blank_spans(text, find_spans(text))))


def get_tag_name(tag: str) -> str:
    return tag.strip("</>").split(maxsplit=1)[0].lower()


def pair_tags(spans: list[Span]) -> list[tuple[Span, Span]]:
    """Return each opening tag with its closing tag, by ascending end. The pairs nest properly."""
    stack: list[Span] = []
    depths: dict[str, list[int]] = {}  # the stack indices of each name's open tags
    pairs = []
    for tag in spans:
        if tag.kind != "tag" or tag.text.endswith("/>"):
            continue
        open_depths = depths.setdefault(get_tag_name(tag.text), [])
        if not tag.text.startswith("</"):
            open_depths.append(len(stack))
            stack.append(tag)
        elif open_depths:
            depth = open_depths[-1]
            pairs.append((stack[depth], tag))
            while len(stack) > depth:
                depths[get_tag_name(stack.pop().text)].pop()
    return pairs
