"""Random protected spans for training and evaluation. Names are sampled from `words`."""

import string
from collections.abc import Callable, Sequence
from random import Random

import regex

from conmt_fast.text.protected_spans import EMOJI

type SpanGenerator = Callable[[Sequence[str], Random], str]


def _sample_name(words: Sequence[str], rng: Random) -> str:
    ascii_words = [word.lower() for word in words if word.isascii() and word.isalpha()]
    if ascii_words and rng.random() < 0.6:
        return rng.choice(ascii_words)
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6)))


def _sample_number(words: Sequence[str], rng: Random) -> str:
    integer = rng.randrange(10 ** rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 7]))
    small = rng.randrange(100)
    variants = [
        f"{integer}.{small}",
        f"{integer},{small}",
        f"{integer % 24}:{small % 60:02}",
        f"{small % 31 + 1}.{integer % 12 + 1}.{rng.randrange(1900, 2100)}",
        f"{small:03}-{integer}",
    ]
    return rng.choice(variants) if rng.random() < 0.3 else str(integer)


def _sample_address(words: Sequence[str], rng: Random) -> str:
    country_code = _sample_name([], rng)[:2]
    domain = rng.choice(["com", "com", "org", "net", "de", "io", "co.uk", country_code])
    host = f"{_sample_name(words, rng)}.{domain}"
    if rng.random() < 0.2:
        return f"{_sample_name(words, rng)}@{host}"
    address = rng.choice(["https://", "https://www.", "http://", "www."]) + host
    for _ in range(rng.choice([0, 1, 1, 2])):
        code = "".join(rng.choices(string.ascii_letters + string.digits, k=4))
        names = [_sample_name(words, rng), _sample_name(words, rng)]
        component = rng.choice([*names, str(rng.randrange(3000)), code])
        address += rng.choice(["/", "/", "/", "-", "_", "?id=", "#"]) + component
    return address


def _sample_placeholder(words: Sequence[str], rng: Random) -> str:
    name = _sample_name(words, rng)
    digit = rng.randrange(10)
    key = rng.choice([name, name, name.upper(), f"{name}_{_sample_name(words, rng)}", str(digit)])
    variants = ["{{" + name + "}}", "${" + name + "}", "%s", "%d", f"%{digit}$s", f"<{name}>"]
    return rng.choice(variants) if rng.random() < 0.3 else "{" + key + "}"


_EMOJI_BLOCKS = [range(0x1F600, 0x1F650), range(0x1F300, 0x1F600), range(0x1F680, 0x1F700)]
_EMOJI_BLOCKS += [range(0x1F90C, 0x1FA00), range(0x2600, 0x27C0)]
# Accented Latin, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, symbols, kana, Han and Hangul.
_SCRIPT_BLOCKS = [
    range(0xC0, 0x180),
    range(0x3B1, 0x3CA),
    range(0x430, 0x450),
    range(0x5D0, 0x5EB),
    range(0x627, 0x63B),
    range(0x915, 0x929),
    range(0xE01, 0xE2F),
    range(0x20A0, 0x20C0),
    range(0x2190, 0x2300),
    range(0x3041, 0x3097),
    range(0x4E00, 0xA000),
    range(0xAC00, 0xD7A4),
]


def _sample_emoji(words: Sequence[str], rng: Random) -> str:
    emoji: list[str] = []
    while len(emoji) < rng.choice([1, 1, 1, 2]):
        block = rng.choice(_EMOJI_BLOCKS)
        emoji += regex.findall(EMOJI, chr(rng.choice(block)))
    # The emoji presentation selector, or a skin tone.
    modifier = rng.choice(["\ufe0f", chr(rng.randrange(0x1F3FB, 0x1F400))])
    return "".join(emoji) + (modifier if rng.random() < 0.15 else "")


def _sample_foreign_text(words: Sequence[str], rng: Random) -> str:
    block = rng.choice(_SCRIPT_BLOCKS)
    return "".join(map(chr, rng.choices(block, k=rng.randint(1, 3))))


SPAN_GENERATORS: dict[str, SpanGenerator] = {
    "numbers": _sample_number,
    "addresses": _sample_address,
    "placeholders": _sample_placeholder,
    "emoji": _sample_emoji,
    "foreign characters": _sample_foreign_text,
}


def insert_span(text: str, generate_span: SpanGenerator, rng: Random) -> tuple[str, str]:
    """Return `text` with a new span after one of its words, and that span."""
    words = text.split(" ")
    span = generate_span(words, rng)
    words.insert(rng.randint(1, len(words)), span)
    return " ".join(words), span
