"""Learns a `Corrector` from well-written text, and from lines as typed and as corrected."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from conmt_fast.text.corrections import SENTENCE_START, Corrector, get_key, is_in_capitals
from conmt_fast.text.perturbations import PLACEHOLDER, mask_fixed_text
from conmt_fast.text.word_alignment import SplitLine, align_words, is_typed_form, split_pairs

_MAX_WORDS = 50_000
_MIN_ERROR_COUNT = 2  # an error that occurs once is often a rare word too, as `moth` for `month` is
_MIN_ERROR_RATIO = 2  # of a word's occurrences as an error to those in well-written text


def _has_own_case(line: SplitLine, index: int) -> bool:
    """Return False for a word whose capital may only mark the start of a sentence."""
    word, separator = line.words[index], line.separators[index]
    is_first = not index or SENTENCE_START.match(f"a{separator}", len(separator) + 1)
    return not (is_first and word[0].isupper() and not word[1:].isupper())


def _count_words(sentences: Iterable[str], language: str | None) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sentence in sentences:
        line = SplitLine.parse(mask_fixed_text(sentence)[0], language)
        if not is_in_capitals(line.words):
            counts.update(word for i, word in enumerate(line.words) if _has_own_case(line, i))
    del counts[PLACEHOLDER]
    return counts


def _find_replacements(
    pairs: Sequence[Sequence[str]], word_counts: Counter[str], language: str | None
) -> dict[str, str]:
    """Return the correction of each word that is more often an error than it is right."""
    usual_forms = {get_key(word): word for word, _ in reversed(word_counts.most_common())}
    typed_counts: Counter[str] = Counter()
    phrases: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for typed, clean in split_pairs([a for a, _ in pairs], [b for _, b in pairs], language):
        typed_counts.update(word for word in typed.words if word.islower())
        for clean_span, typed_span in align_words(clean.keys, typed.keys):
            words, keys = typed.words[typed_span], clean.keys[clean_span]
            if len(words) == 1 and keys and words[0].islower():
                phrases[words[0]][tuple(keys)] += 1
    replacements = {}
    for word, counts in phrases.items():
        [(phrase, count)], key = counts.most_common(1), get_key(word)
        is_usual = 2 * count > typed_counts[word] and count > _MIN_ERROR_RATIO * word_counts[word]
        if is_usual and count >= _MIN_ERROR_COUNT and is_typed_form(phrase, [key], count):
            text = " ".join(usual_forms.get(part, part) for part in phrase)
            if text.replace("’", "'") != key:
                replacements[key] = text
    return replacements


def learn_corrector(
    sentences: Iterable[str], typed_pairs: Sequence[Sequence[str]], language: str | None
) -> Corrector:
    """`sentences` must include the corrected lines of `typed_pairs`."""
    counts = _count_words(sentences, language)
    words = [word for word, _ in counts.most_common(_MAX_WORDS)]
    return Corrector(_find_replacements(typed_pairs, counts, language), words)
