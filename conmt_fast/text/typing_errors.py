"""A model of real typing, learned from lines as they were typed and as they were corrected.

A line is a sequence of words and of the separators around them. The model replaces phrases and
separators by their observed forms, misspells other words by observed edits of letters, and takes
its case and its error rate from one observed line.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby
from random import Random
from typing import NamedTuple, Self

from rapidfuzz.distance import Levenshtein

from conmt_fast.text import casing
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.perturbations import (
    PLACEHOLDER,
    apply_random_perturbations,
    mask_fixed_text,
    unmask_fixed_text,
)
from conmt_fast.text.word_alignment import (
    EDGE,
    LINE_START,
    MAX_PHRASE_WORDS,
    SplitLine,
    align_words,
    is_similar,
    is_typed_form,
    split_pairs,
)

_MAX_CONTEXT_LETTERS = 5
_MAX_PROBABILITY = 0.85
_TRAINING_FRACTION = 0.6  # of the perturbed sentences; the others get the built-in kinds
_TRAINING_INTENSITY = 2.0
_OBSERVED_FRACTION = 0.5  # of the perturbations of a corrected line; they are its real typed form

type _Phrase = tuple[str, ...]


class _Style(NamedTuple):
    """The error rates of one typed line."""

    edit_count: int = 0
    word_count: int = 0
    lower_rate: float = 0.0  # of the words that should have a capital
    upper_rate: float = 0.0
    title_rate: float = 0.0  # of the words that should have none


class _Substitutions[Key: Hashable]:
    """The typed forms of each key, and how often the key occurred."""

    def __init__(self) -> None:
        self.forms: dict[Key, list[str]] = defaultdict(list)
        self.counts: Counter[Key] = Counter()

    def get_rate(self, key: Key) -> float:
        return len(self.forms.get(key, ())) / (self.counts[key] + 1)

    def sample(self, key: Key, scale: float, rng: Random) -> str | None:
        if key in self.forms and rng.random() < min(scale * self.get_rate(key), _MAX_PROBABILITY):
            return rng.choice(self.forms[key])
        return None


def _list_contexts(word: str) -> Iterator[tuple[int, str]]:
    """Yield each offset and short substring of a word between `EDGE`s."""
    for length in range(2, _MAX_CONTEXT_LETTERS + 1):
        for offset in range(len(word) - length + 1):
            yield offset, word[offset : offset + length]


def _find_letter_edits(clean: str, typed: str) -> Iterator[tuple[str, str]]:
    """Yield each changed substring and its typed form, with one letter of context on each side."""
    clean, typed = f"{EDGE}{clean}{EDGE}", f"{EDGE}{typed}{EDGE}"
    for is_equal, group in groupby(Levenshtein.opcodes(clean, typed), lambda op: op.tag == "equal"):
        if not is_equal:
            operations = list(group)
            first, last = operations[0], operations[-1]
            yield (
                clean[first.src_start - 1 : last.src_end + 1],
                typed[first.dest_start - 1 : last.dest_end + 1],
            )


def _get_edges(separator: str) -> tuple[bool, bool]:
    return separator.startswith(LINE_START), separator.endswith(EDGE)


def _get_line_key(text: str) -> str:
    """Return the same key after a tokenizer has normalized the spaces or apostrophes."""
    return normalize_text(text).replace("’", "'").replace(" ", "")


def _compute_mean(values: list[bool]) -> float:
    return sum(values) / max(len(values), 1)


class TypingErrors:
    def __init__(self, language: str | None) -> None:
        self._language = language
        self._phrases = _Substitutions[_Phrase]()
        self._separators = _Substitutions[str]()
        self._letters = _Substitutions[str]()
        self._styles: list[_Style] = []
        self._typed_lines: dict[str, str] = {}  # by the key of the corrected line
        self._edit_rate = 0.0  # of words
        self._misspelling_rate = 0.0  # by a form that has not been observed

    @classmethod
    def learn(
        cls, typed_lines: Sequence[str], clean_lines: Sequence[str], language: str | None = None
    ) -> Self:
        """`language` is the base code that selects the rules of case."""
        model = cls(language)
        phrase_edits: Counter[tuple[_Phrase, _Phrase]] = Counter()
        for typed, clean in split_pairs(typed_lines, clean_lines, language):
            phrase_edits.update(model._add_line(typed, clean))
        model._add_phrase_edits(phrase_edits)
        keys, texts = map(_get_line_key, clean_lines), map(normalize_text, typed_lines)
        model._typed_lines = dict(zip(keys, texts, strict=True))
        return model

    def get_observed_form(self, text: str) -> str | None:
        """Return `text` as it was really typed, if it is one of the corrected lines."""
        return self._typed_lines.get(_get_line_key(text))

    def _add_line(self, typed: SplitLine, clean: SplitLine) -> list[tuple[_Phrase, _Phrase]]:
        """Count the line's phrases, separators and case, and return its changed phrases."""
        for size in range(1, MAX_PHRASE_WORDS + 1):
            self._phrases.counts.update(zip(*(clean.keys[i:] for i in range(size)), strict=False))
        edits, word_pairs = [], []
        separator_indices = {(0, 0), (len(clean.words), len(typed.words))}
        for clean_span, typed_span in align_words(clean.keys, typed.keys):
            phrases = tuple(clean.keys[clean_span]), tuple(typed.keys[typed_span])
            if phrases[0] and phrases[0] != phrases[1]:
                edits.append(phrases)
            if all(phrases) and PLACEHOLDER not in phrases[0]:
                word_pairs.append((clean.words[clean_span.start], typed.words[typed_span.start]))
                separator_indices.add((clean_span.stop, typed_span.stop))
        for i, j in sorted(separator_indices):
            expected, actual = clean.separators[i], typed.separators[j]
            self._separators.counts[expected] += 1
            if expected != actual and _get_edges(expected) == _get_edges(actual):
                self._separators.forms[expected].append(actual)
        lower_pairs = [(a, b) for a, b in word_pairs if a.islower()]
        self._styles.append(
            _Style(
                edit_count=len(edits),
                word_count=len(clean.words),
                lower_rate=_compute_mean([b.islower() for a, b in word_pairs if not a.islower()]),
                upper_rate=_compute_mean([b.isupper() for _, b in lower_pairs]),
                title_rate=_compute_mean([b.istitle() and len(b) > 1 for _, b in lower_pairs]),
            )
        )
        return edits

    def _add_phrase_edits(self, edits: Counter[tuple[_Phrase, _Phrase]]) -> None:
        word_count = max(sum(style.word_count for style in self._styles), 1)
        self._edit_rate = edits.total() / word_count
        for (clean, typed), count in edits.items():
            if not is_typed_form(clean, typed, count):
                continue
            self._phrases.forms[clean] += [" ".join(typed)] * count
            if len(clean) == 1 and is_similar(clean, typed):
                # Good-Turing: the forms that occur once have the probability of the unseen ones.
                self._misspelling_rate += (count == 1) / word_count
                for context, form in _find_letter_edits(clean[0], " ".join(typed)):
                    self._letters.forms[context].append(form)
        for phrase in self._phrases.counts:
            if len(phrase) == 1:
                contexts = _list_contexts(f"{EDGE}{phrase[0]}{EDGE}")
                self._letters.counts.update(context for _, context in contexts)
        counts = self._phrases.counts
        self._phrases.counts = Counter({phrase: counts[phrase] for phrase in self._phrases.forms})

    def _misspell(self, key: str, rng: Random) -> str:
        word = f"{EDGE}{key}{EDGE}"
        contexts = [entry for entry in _list_contexts(word) if entry[1] in self._letters.forms]
        if not contexts:
            return key
        [(offset, context)] = rng.choices(
            contexts, [self._letters.get_rate(c) for _, c in contexts]
        )
        form = rng.choice(self._letters.forms[context])
        return (word[:offset] + form + word[offset + len(context) :]).strip(EDGE) or key

    def _sample_phrase(self, keys: list[str], scale: float, rng: Random) -> tuple[int, str]:
        """Return the number of leading `keys` that are replaced, and their typed form."""
        for size in range(len(keys), 0, -1):
            if (form := self._phrases.sample(tuple(keys[:size]), scale, rng)) is not None:
                return size, form
        # Long words are misspelled most. The mean word has about four letters.
        probability = scale * self._misspelling_rate * (len(keys[0]) - 1) / 3
        return 1, self._misspell(keys[0], rng) if rng.random() < probability else keys[0]

    def _apply_case(self, form: str, word: str, style: _Style, rng: Random) -> str:
        """Return `form` in the case of the corrected `word`, unless `style` changes it."""
        if rng.random() < style.upper_rate:
            return casing.convert_to_upper(form, self._language)
        if word.islower():
            is_title = rng.random() < style.title_rate
        else:
            is_title = rng.random() >= style.lower_rate
            if is_title and casing.convert_to_lower(word, self._language).replace("’", "'") == form:
                return word
        return casing.convert_to_title(form[:1], self._language) + form[1:] if is_title else form

    def perturb(self, text: str, rng: Random, intensity: float = 1.0) -> str:
        """Return normalized `text` as it might be typed. `intensity` scales the error rates."""
        masked, originals = mask_fixed_text(text)
        words, keys, separators = SplitLine.parse(masked, self._language)
        style = rng.choice(self._styles or [_Style()])
        scale = intensity * (style.edit_count + 1) / (self._edit_rate * style.word_count + 1)

        def sample_separator(index: int) -> str:
            separator = separators[index]
            # Another mark next to a number or a URL could become a part of it.
            is_fixed = PLACEHOLDER in words[max(index - 1, 0) : index + 1]
            form = None if is_fixed else self._separators.sample(separator, 1.0, rng)
            return separator if form is None else form

        parts, index = [sample_separator(0)], 0
        while index < len(words):
            size, form = self._sample_phrase(keys[index : index + MAX_PHRASE_WORDS], scale, rng)
            parts += [self._apply_case(form, words[index], style, rng)]
            index += size
            parts += [sample_separator(index)]
        return normalize_text(unmask_fixed_text("".join(parts), originals)) or text


def perturb_for_training(
    text: str,
    names: Collection[str],
    rng: Random,
    language: str | None,
    errors: TypingErrors | None,
) -> str:
    """Apply either the learned `errors` or the built-in perturbations `names`."""
    observed = errors and errors.get_observed_form(text)
    if observed and rng.random() < _OBSERVED_FRACTION:
        return observed
    if errors is not None and rng.random() < _TRAINING_FRACTION:
        perturbed = errors.perturb(text, rng, _TRAINING_INTENSITY)
        if perturbed != text:
            return perturbed
    return apply_random_perturbations(text, names, rng, language)
