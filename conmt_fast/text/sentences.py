"""Splitting of a line into sentences.

One pattern finds the candidate boundaries, and each is classified by the words on its two sides.
sentencex supplies the abbreviations of each language. Its own segmentation is not used, because it
splits neither lower-case text nor quotations, and splits after ordinals.
"""

from collections.abc import Iterator
from functools import lru_cache

import regex
import sentencex

from .protected_spans import PROTECTED_SPAN

WORD_BEFORE_CAPITAL = regex.compile(r"(?<!\S)(\p{L}+\.) +(?=\p{P}?\p{Lu})")
FINAL_MARKS = regex.compile(r"(?r)\s*\p{Sentence_Terminal}+$")

_CONTEXT_LENGTH = 40  # characters before a candidate, which keeps the time linear
_SPACE = r"[\s\u200b]"
_TAG = r"</?\p{L}[^<>]*+>"
_LINE_BREAK = r"<br\s?/?>|\\n"
_BLOCK_END = r"</(?:p|div|li|h[1-6]|t[dh]|d[dt]|title|blockquote)>"
# U+104A is Myanmar's comma.
_TERMINAL = r"[\p{Sentence_Terminal}…។--\u104a]"
# Greek has `;` as its question mark, and Armenian is typed with `:` as its full stop.
_MARK = rf"(?:{_TERMINAL}|(?<=\p{{Greek}});|(?<=\p{{Armenian}}):)"
_CLOSER = rf"""(?:
    [\p{{Pe}}\p{{Pf}}](?<![»›](?=\p{{L}}))
    | (?<=[。！？])["']
    | (?<![。！？])[\p{{Quotation_Mark}}--„‚](?!\p{{Ll}})
    | [*_]{{1,3}}+(?![\p{{L}}\p{{N}}])
    | {_SPACE}[»”"](?![\p{{L}}\p{{N}}])
    | </\p{{L}}[^<>]*+>
    | {_SPACE}?(?:\[\d+(?:[,–-]\ ?\d+)*+\]|<sup>[^<>]*+</sup>)
    | [⁰¹²³⁴-⁹]
)"""
_CANDIDATE = regex.compile(
    rf"""(?P<marks>{_MARK}(?:{_SPACE}?{_TERMINAL})*+|{_BLOCK_END})
    (?P<closers>{_CLOSER}*+)
    (?P<gap>(?:{_SPACE}|{_LINE_BREAK})*+)""",
    regex.VERBOSE | regex.VERSION1,
)
_INNER_MARK = regex.compile(rf"[{_TERMINAL};:<].", regex.VERSION1)
_NEXT_WORD = regex.compile(
    rf"(?P<openers>(?:{_TAG}|[^\p{{L}}\p{{N}}]){{0,8}}+)(?P<word>[\p{{L}}\p{{M}}\p{{N}}]*+)"
)
_PREVIOUS_WORD = regex.compile(r"(?r)(?:[\p{L}\p{M}\p{N}]++(?:[.:,'’]|\.?-))*+[\p{L}\p{M}\p{N}]++")
_FIRST_LETTER = regex.compile(rf"{_TAG}(*SKIP)(*FAIL)|\p{{L}}")
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー]")
_CAPITALIZED_WORD = regex.compile(r"\p{Lu}\p{Ll}++(?![(\d_]|\.\p{Ll})|\p{Lu}[ '’]")
# In a text with no capitals: a whole word after the full stop, and more of its sentence.
_LOWER_CASE_START = regex.compile(r"(?<=[ '’]\p{Ll}{2,40}\.)(?:\p{Ll}{2,}+|i)(?:,? |['’])\p{L}")
_NEEDS_NO_SPACE = regex.compile(r"(?r)[\p{Han}\p{Hiragana}\p{Katakana}。！？][\p{Pe}\p{Pf}]*$")

# These write an ordinal as a number and a full stop, and the second group a year too.
_DOTTED_YEAR_LANGUAGES = {"bs", "hr", "hu", "lv", "sh", "sr"}
_DOTTED_ORDINAL_LANGUAGES = _DOTTED_YEAR_LANGUAGES | {
    *("cs", "da", "de", "dsb", "et", "eu", "fi", "fo", "gsw", "hsb", "is", "lb", "nb", "nds"),
    *("nn", "no", "pl", "sk", "sl", "tr"),
}
_ORDINAL = regex.compile(r"(?:\d{1,3}\.?-|\d\d?\.)?\d{1,3}|[IVX]{1,5}|[ivx]{2,5}")
# German capitalizes nouns, so only a function word shows that a sentence starts.
_GERMAN_STARTER = regex.compile(
    r"(?i)ich|du|e[rs]|sie|wir|ihr|man|d(?:er|ie|as|ies(?:e[rs]?)?|ann|anach|a|abei|amit|och|ort)"
    r"|(?:[kms]?ein|dein)e?|aber|w(?:er|as|ie|o|ann|arum|enn)|jetzt|nun|heute|hier|bitte"
)

_CONSONANT = "[b-df-hj-np-tv-xzбвгджзклмнпрстфхцчшщ]"
_ACRONYM_OR_INITIAL = regex.compile(r"(?:\p{L}{1,4}\.-?)+\p{L}{1,2}|[\p{Lu}\p{Ll}\p{Arabic}]")
_CONTRACTION = regex.compile(rf"(?i:{_CONSONANT}){_CONSONANT}{{1,3}}(?<!mm|hh|tv)")
_TRUNCATION = regex.compile(rf"(?ir)\b\w{{1,3}}|{_CONSONANT}{{2}}|\.\w+")
# Corrections of sentencex: the abbreviations that it lacks, and the words that it takes for one.
_ABBREVIATIONS = {
    "de": "abb abk anm aufl dipl.-ing ehem einschl evang exkl geb gegr inkl kap kath tel ugs urspr",
    "en": "approx dept incl",
    "es": "aprox dña",
    "fr": "mlle mme mmes ste",
    "hi": "डॉ प्रो",
    "nl": "mevr",
    "pl": "godz",
    "pt": "av",
    "ro": "dna",
    "tr": "alb apt av cad doç doğ mah müh org ör örn sok uzm yrd",
}
_ORDINARY_WORDS = {
    "cs": "kol krk prst trh vln",
    "de": "art bart mag mich",
    "en": "art id ill may me miss no ok",
    "fr": "vol",
    "ro": "alta loc ore sens",
}


@lru_cache(maxsize=1 << 14)
def _is_abbreviation(word: str, next_word: str, language: str) -> bool:
    """Return whether a full stop between the two words belongs to `word`."""
    if word.lower() in _ORDINARY_WORDS.get(language, "").split() and not next_word[:1].isdecimal():
        return False
    if word.lower() in _ABBREVIATIONS.get(language, "").split():
        return True
    if word.endswith("str") and language == "de":  # `Hauptstr.`
        return True
    if word.lower() in ("usw", "etc") and language == "de":
        return not (next_word.istitle() and _GERMAN_STARTER.fullmatch(next_word))

    def is_split(following: str) -> bool:
        return len(sentencex.segment(language, f"One two {word}. {following} three.")) > 1

    if not is_split("Name"):
        # For some languages sentencex knows the words that start a sentence, as in `the U.S. Then`.
        return not (next_word.istitle() and is_split(next_word))
    return bool(_ACRONYM_OR_INITIAL.fullmatch(word) or _CONTRACTION.fullmatch(word))


def _is_ordinal(number: str, next_word: str, language: str) -> bool:
    if language not in _DOTTED_ORDINAL_LANGUAGES:
        return False
    if not _ORDINAL.fullmatch(number):
        return number.isdecimal() and language in _DOTTED_YEAR_LANGUAGES and next_word.islower()
    if language == "de":
        return not _GERMAN_STARTER.fullmatch(next_word)
    # A capital follows an ordinal only in a name. Turkish sentences end in a verb, not a number.
    return not next_word.istitle() or language == "tr" or len(number) == 1 or number.isalpha()


def _is_boundary(
    candidate: regex.Match, is_cased: bool, language: str, final_words: tuple[str, ...]
) -> bool:
    """`is_cased` is whether the sentence before `candidate` starts with a capital."""
    line, (start, end) = candidate.string, candidate.span()
    marks, closers, gap = candidate.groups()
    if marks.startswith("<"):
        return True
    previous = _PREVIOUS_WORD.match(line, max(start - _CONTEXT_LENGTH, 0), start)
    word = previous[0] if previous else ""
    openers, next_word = _NEXT_WORD.match(line, end).groups()
    if line[end] in ",;:，、" or line[start - 1] in "([":
        return False
    if marks[-1] not in ".?!…;:．":  # the other scripts' marks are unambiguous
        return not (closers and not gap and regex.match(r"\p{Hiragana}", next_word))  # `。」と`
    if not (gap or closers.endswith((">", "]")) or openers.startswith("<")):
        if _UNSPACED_SCRIPT.fullmatch(word[-1:]) and _UNSPACED_SCRIPT.match(next_word):
            return marks[-1] != "…" and ".." not in marks
        # Without a space, the mark may be part of a name, as in `java.util.List`.
        is_qualified = "." in word and (word[0].islower() or word[-1].isupper())
        is_word_start = _CAPITALIZED_WORD.match(line, end + len(openers)) or (
            not is_cased and _LOWER_CASE_START.match(line, end)
        )
        if marks[-1] not in "?!" and (is_qualified or not is_word_start):
            return False
        if not next_word or line.startswith("=", end + len(next_word)) or openers.strip('"„“«»¿¡'):
            return False

    is_lower = next_word[:1].islower() and not openers.endswith(("{", "%", "$", "@", "#"))
    is_continued = is_lower or (next_word.isdecimal() and len(next_word) != 4)  # but not a year
    if marks[-1] == "…" or marks.count(".") > 1:
        return not is_continued
    if marks[-1] not in ".．":
        if not is_lower:
            return True
        # The sentence continues in `"Who?" he asked` and in `Yahoo! is`.
        is_quoted = regex.search(r"[\p{Quotation_Mark})]", closers) and not openers
        is_name = marks == "!" and word.istitle()
        return not (is_quoted or (is_cased and (is_name or openers.startswith(("-", "–", "—")))))
    if word[-1:].isdecimal() or _ORDINAL.fullmatch(word):
        if closers:
            return not (is_cased and is_continued)
        if _is_ordinal(word, next_word, language):
            return False
        if not word.isalpha():
            return not (is_cased and is_continued)
    if is_cased and is_continued and (closers or _TRUNCATION.match(word)):
        return False  # probably an unlisted abbreviation, since this writer uses capitals
    if closers or not word or not _is_abbreviation(word, next_word, language):
        return True
    is_final_word = f"{word}." in final_words or f"{word.title()}." in final_words
    return is_final_word and not next_word[:1].isdecimal()


def _find_boundaries(
    line: str, language: str, final_words: tuple[str, ...]
) -> Iterator[tuple[int, int]]:
    """Yield the end of each sentence but the last, and the start of the next."""
    spans = PROTECTED_SPAN.finditer(line)
    span_start = span_end = 0
    first_letter = _FIRST_LETTER.search(line)
    for candidate in _CANDIDATE.finditer(line):
        start, end = candidate.span()
        if first_letter is None or end == len(line):
            return
        if start < first_letter.start():  # the number of a list item
            continue
        if not _is_boundary(candidate, first_letter[0].isupper(), language, final_words):
            continue
        while span_end <= start:
            span_start, span_end = next((span.span() for span in spans), (len(line), len(line)))
        if span_start >= start:
            yield start + len(candidate[0].replace("\u200b", " ").rstrip()), end
            first_letter = _FIRST_LETTER.search(line, end)


def split_line(
    line: str, language: str, sentence_final_words: tuple[str, ...], sentences_per_segment: int
) -> list[str]:
    """Return the segments of `line`. `sentence_final_words` are never treated as abbreviations."""
    segments = []
    start = 0
    if _INNER_MARK.search(line):
        boundaries = list(_find_boundaries(line, language, sentence_final_words))
        for end, next_start in boundaries[sentences_per_segment - 1 :: sentences_per_segment]:
            segments.append(line[start:end])
            start = next_start
    if last := line[start:].rstrip():
        segments.append(last)
    return segments


def needs_space(sentence: str) -> bool:
    """Return whether the script of `sentence` puts a space before the next one."""
    return not _NEEDS_NO_SPACE.match(sentence)
