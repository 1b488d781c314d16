"""Meaning-preserving perturbations: typos, and changes of case, accents and punctuation."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import pairwise
from random import Random
from typing import NamedTuple

import regex

from conmt_fast.text import casing
from conmt_fast.text.characters import compile_character_set
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.protected_spans import DOTTED_HINT, PROTECTED_SPAN, SPAN_HINT
from conmt_kernels.extension import native

type _Perturbation = Callable[[str, Random, str | None], str]  # the last is the language

PLACEHOLDER = "\0"  # replaces a protected span while the text is perturbed
_MIN_WORD_LENGTH = 3  # of a word that may get a typo or be split
_WORDS_PER_EXTRA_TYPO = 10

# The commonest protected span. `re` matches it much faster than `PROTECTED_SPAN` does.
_PLAIN_NUMBER = re.compile(r"(?<![^ ])[0-9]++(?:[.,][0-9]++)*+(?=[.,]?(?: [A-Za-z]|$))")
_VOWEL = regex.compile("(?i)[aeiouyäöüаеиоуыэюяαεηιουω]")
_LETTER = regex.compile(r"\p{L}\p{M}*")
# One of these is a morpheme or a syllable, so deleting or replacing it would change the meaning.
_SYLLABLE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
# The negations and numerals of scripts in which any edit of them, even a space, can change a fact.
_NEGATION_OR_NUMERAL = regex.compile(
    r"(?:[不没沒無无非未别別勿莫否甭〇零一二两兩三四五六七八九十百千万萬亿億兆半几幾"
    r"壹贰貳叁參肆伍陆陸柒捌玖拾佰仟廿卅안못않없]|な[いかくけ]|ません|ず|아[니닙]|ไม่|ບໍ່|មិន)+[，、]?"
    r"|\0"
)
_UNSPACED_SCRIPT = rf"(?:{_SYLLABLE.pattern}|[\p{{Thai}}\p{{Lao}}\p{{Khmer}}])"
_QUESTION_MARK = regex.compile("[?？؟‽⁇⁈⁉፧⸮﹖]")
_SPACE_BETWEEN_WORDS = regex.compile(r" (?<=[\p{L}\p{M},] )(?=\p{L})")
_FINAL_MARK = regex.compile(r"(?r)( ?\p{Sentence_Terminal}+)([\p{Quotation_Mark})]*)")
_INNER_MARK = regex.compile(
    r"[,;،¿¡，、；](?:(?<=[,;،¿¡])(?![\p{L}\0])|(?<=(?<!\S)[¿¡])|(?<=[，、；])(?!\0))"
)
_APOSTROPHE = regex.compile(r"(?<=\p{L})['’](?=\p{L})")
# In other scripts, such as Devanagari and kana, a combining mark is part of the spelling.
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Hebrew}\p{Arabic}еЕ])\p{Mn}+")

_ASCII_LETTERS = {"ß": "ss", "ø": "o", "ł": "l", "đ": "d", "ı": "i", "œ": "oe"}
_UMLAUT_DIGRAPHS = {"ä": "ae", "ö": "oe", "ü": "ue", "Ä": "Ae", "Ö": "Oe", "Ü": "Ue"}
_ASCII_MARKS = dict(zip("。，、！？：“”„«»‘’–—", '.,,!?:"""""\'\'--', strict=True))
_KEYBOARDS = (
    ("qwertyuiop", "asdfghjkl", "zxcvbnm"),
    ("qwertzuiop", "asdfghjkl", "yxcvbnm"),
    ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю"),
)


def _find_adjacent_keys() -> dict[str, str]:
    key_pairs: set[tuple[str, str]] = set()
    for rows in _KEYBOARDS:
        for row in rows:
            key_pairs.update(pairwise(row))
        for upper, lower in pairwise(rows):
            key_pairs.update(zip(upper, lower, strict=False))
            key_pairs.update(zip(upper[1:], lower, strict=False))
    adjacent: dict[str, str] = {}
    for first, second in sorted(key_pairs):
        adjacent[first] = adjacent.get(first, "") + second
        adjacent[second] = adjacent.get(second, "") + first
    return adjacent


_ADJACENT_KEYS = _find_adjacent_keys()


def _replace_characters(text: str, replacements: dict[str, str]) -> str:
    """Equal to `str.translate`, but without a dictionary lookup per character of `text`."""
    for old, new in replacements.items():
        if old in text:
            text = text.replace(old, new)
    return text


def _edit_random_word(text: str, rng: Random, edit: Callable[[list[str]], list[str]]) -> str:
    """Apply `edit` to the letters of one word. A longer word has a higher probability."""
    initials = compile_character_set(r"\p{L}")
    continuations = compile_character_set(r"[\p{L}\p{M}]")
    start, end = native.choose_word(text, initials, continuations, _MIN_WORD_LENGTH, rng.random)
    word = text[start:end]
    letters = list(word) if word.isalpha() else _LETTER.findall(word)
    if len(letters) < 2:
        return text
    return text[:start] + "".join(edit(letters)) + text[end:]


def _add_typo(text: str, rng: Random, language: str | None) -> str:
    def edit_letter(letters: list[str]) -> list[str]:
        index = rng.randrange(len(letters))
        letter = letters[index]
        lower = casing.convert_to_lower(letter, language)
        # For a letter on no known keyboard, sample from the word itself.
        typed = rng.choice(_ADJACENT_KEYS.get(lower) or letters)
        operation = rng.choice(["delete", "repeat", "swap", "replace", "insert"])
        if operation != "swap" and not letter.isascii() and _SYLLABLE.match(letter):
            operation = "repeat"
        if operation == "swap":
            first = min(index, len(letters) - 2)
            letters[first], letters[first + 1] = letters[first + 1], letters[first]
        elif operation == "replace":
            letters[index] = casing.convert_to_upper(typed, language) if letter.isupper() else typed
        elif operation == "delete":
            del letters[index]
        else:
            letters[index] += lower if operation == "repeat" else typed
        return letters

    return _edit_random_word(text, rng, edit_letter)


def _add_typos(text: str, rng: Random, language: str | None) -> str:
    for _ in range(rng.randint(2, 3) + text.count(" ") // _WORDS_PER_EXTRA_TYPO):
        text = _add_typo(text, rng, language)
    return text


def _elongate_word(text: str, rng: Random, language: str | None) -> str:
    def repeat_letter(letters: list[str]) -> list[str]:
        vowels = [index for index, letter in enumerate(letters) if _VOWEL.match(letter)]
        index = rng.choice(vowels) if vowels and rng.random() < 0.5 else len(letters) - 1
        letters[index] *= rng.randint(3, 5)
        return letters

    return _edit_random_word(text, rng, repeat_letter)


def _emphasize_word(text: str, rng: Random, language: str | None) -> str:
    return _edit_random_word(
        text, rng, lambda letters: [casing.convert_to_upper("".join(letters), language)]
    )


def _split_word(text: str, rng: Random, language: str | None) -> str:
    def insert_space(letters: list[str]) -> list[str]:
        index = rng.randrange(1, len(letters))
        return [*letters[:index], " ", *letters[index:]]

    return _edit_random_word(text, rng, insert_space)


def _join_words(text: str, rng: Random, language: str | None) -> str:
    segments = _SPACE_BETWEEN_WORDS.split(text)
    if len(segments) == 1:
        return text
    index = rng.randrange(1, len(segments))
    return " ".join(segments[:index]) + " ".join(segments[index:])


def _ignore_rng(convert: Callable[[str, str | None], str]) -> _Perturbation:
    return lambda text, _, language: convert(text, language)


def _vary_final_mark(text: str, rng: Random) -> tuple[str, str]:
    """Return `text` without its final punctuation, and with another of the same sentence type."""
    match = _FINAL_MARK.match(text)
    if match is None:
        return text, text
    body, (marks, closers) = text[: match.start()], match.groups()
    if question := _QUESTION_MARK.search(marks):
        mark = question[0]
        kept = "" if marks.endswith(mark) else mark  # `?!` loses only its `!`
        return body + kept + closers, body + rng.choice(
            [mark * 2, f" {mark}", f"{mark}!"]
        ) + closers
    return body + closers, body + rng.choice(["!", "...", "!!", " ."]) + closers


def _perturb_punctuation(text: str, rng: Random, language: str | None) -> str:
    without_final, with_other_final = _vary_final_mark(text, rng)
    stripped = _INNER_MARK.sub("", without_final)
    if "'" in text or "’" in text:
        stripped = _APOSTROPHE.sub("", stripped)
    ascii_marks = text if text.isascii() else _replace_characters(text, _ASCII_MARKS)
    variants = [without_final, stripped, stripped, with_other_final, ascii_marks]
    return rng.choice([variant for variant in variants if variant != text] or [text])


def _strip_accents(text: str, rng: Random, language: str | None) -> str:
    if text.isascii():
        return text
    if rng.random() < 0.5:
        text = _replace_characters(text, _UMLAUT_DIGRAPHS)
    text = _replace_characters(text, _ASCII_LETTERS)
    return _ACCENTS.sub("", unicodedata.normalize("NFD", text))


class PerturbationSpec(NamedTuple):
    apply: _Perturbation
    probability: float  # of this perturbation, in a sentence that is perturbed


# In order of application. Typos are the hardest to learn, so they are the most frequent.
PERTURBATIONS = {
    "accents": PerturbationSpec(_strip_accents, 0.3),
    "typo": PerturbationSpec(_add_typo, 0.6),
    "multiple": PerturbationSpec(_add_typos, 0.05),
    "elongated": PerturbationSpec(_elongate_word, 0.08),
    "emphasis": PerturbationSpec(_emphasize_word, 0.05),
    "joined": PerturbationSpec(_join_words, 0.15),
    "split": PerturbationSpec(_split_word, 0.15),
    "punctuation": PerturbationSpec(_perturb_punctuation, 0.25),
    "title": PerturbationSpec(_ignore_rng(casing.convert_to_title), 0.1),
    "capitals": PerturbationSpec(_ignore_rng(casing.convert_to_upper), 0.12),
    "lower": PerturbationSpec(_ignore_rng(casing.convert_to_lower), 0.2),
}


def scan_protected_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of `PROTECTED_SPAN`, searching from each word with a `SPAN_HINT`."""
    if DOTTED_HINT.search(text):
        return [match.span() for match in PROTECTED_SPAN.finditer(text)]
    hints = compile_character_set(SPAN_HINT)
    spans = []
    end = 0
    while (hint := hints.find(text, end)) >= 0:
        start = max(end, text.rfind(" ", end, hint) + 1)
        match = _PLAIN_NUMBER.match(text, start) or PROTECTED_SPAN.search(text, start)
        if match is None:
            break
        spans.append(match.span())
        end = match.end()
    return spans


def mask_fixed_text(text: str) -> tuple[str, list[str]]:
    """Return `text` with a placeholder for each part that must not change, and those parts."""
    originals, gaps, offset = [], [], 0
    for start, end in scan_protected_spans(text):
        originals.append(text[start:end])
        gaps.append(text[offset:start])
        offset = end
    if originals:
        text = PLACEHOLDER.join([*gaps, text[offset:]])
    if not text.isascii() and compile_character_set(_UNSPACED_SCRIPT).find(text, 0) >= 0:
        span_texts = iter(originals)
        matches = _NEGATION_OR_NUMERAL.findall(text)
        originals = [next(span_texts) if match == PLACEHOLDER else match for match in matches]
        text = _NEGATION_OR_NUMERAL.sub(PLACEHOLDER, text)
    return text, originals


def unmask_fixed_text(masked: str, originals: list[str]) -> str:
    if not originals:
        return masked
    return "".join(map(str.__add__, masked.split(PLACEHOLDER), [*originals, ""]))


def apply_perturbations(
    text: str, names: Iterable[str], rng: Random, language: str | None = None
) -> str:
    """Apply each of `names` to normalized `text`, outside its protected spans.

    `language` is the base code that selects the rules of case.
    """
    language = language or casing.detect_casing_language(text)
    perturbed, originals = mask_fixed_text(text)
    for name in names:
        perturbed = PERTURBATIONS[name].apply(perturbed, rng, language)
    return normalize_text(unmask_fixed_text(perturbed, originals)) or text


@cache
def _select_probabilities(names: tuple[str, ...]) -> dict[str, float]:
    """Return the probability of each of `names`, in order of application."""
    return {name: spec.probability for name, spec in PERTURBATIONS.items() if name in names}


def apply_random_perturbations(
    text: str, names: Collection[str], rng: Random, language: str | None = None
) -> str:
    """Sample each of `names` by its probability, and apply at least one."""
    probabilities = _select_probabilities(tuple(names))
    sampled = [name for name, probability in probabilities.items() if rng.random() < probability]
    return apply_perturbations(text, sampled or [rng.choice(list(probabilities))], rng, language)
