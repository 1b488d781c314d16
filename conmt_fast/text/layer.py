"""The text layer: normalizes and splits lines, calls an engine, checks its output and retries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from .checks import OutputChecker, Source
from .corrections import Corrector
from .engine import Candidate, Engine
from .faults import Fault, FaultKind, format_warnings
from .glossary import Glossary
from .masking import MaskSet, select_masks
from .normalization import normalize_source, normalize_text, replace_special_spaces
from .numerals import NumberFormat
from .protected_spans import blank_spans, find_spans
from .retries import Outcome, SegmentRetrier, find_decoding_faults, run_procedures
from .segments import (
    SENTENCE_GAP,
    Segment,
    join_translations,
    split_at_line_breaks,
    split_at_separators,
    split_into_chunks,
    strip_outer_spans,
)
from .sentences import split_line

# An export ships these modules. They import only each other, `regex`, `babel` and `sentencex`.
MODULE_NAMES = (
    *("checks", "corrections", "engine", "faults", "glossary", "layer", "masking"),
    *("normalization", "number_matching", "numerals", "phrases", "protected_spans", "retries"),
    *("segments", "sentences", "tag_projection", "units"),
)
CHUNK_LINES = 4096  # the lines that a caller passes to `TextLayer.translate` at a time
_RETRY_CANDIDATE_COUNT = 5


class Language(NamedTuple):
    locale: str | None = None  # such as `de` or `pt_BR`
    number_words: Mapping[str, int] = {}


class TextConfig(NamedTuple):
    source: Language = Language()
    target: Language = Language()
    glossary: Sequence[tuple[str, str]] = ()  # (source term, target term)
    splitter_language: str = "en"
    sentences_per_segment: int = 1
    sentence_final_words: tuple[str, ...] = ()  # they end a sentence, but resemble abbreviations
    spaces: str = ""  # the special spaces that the model reads
    # Whether to copy a word with some unknown characters. One with no known character always is.
    copies_unknown_words: bool = False
    copies_bytes: bool = False  # whether the model has learnt to copy characters that it lacks
    max_source_tokens: int = 255  # of a segment, as `Engine.count_tokens` counts them
    corrector: Corrector | None = None

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"corrector": self.corrector and self.corrector.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`, also after a round trip through JSON."""
        config = cls(**values)
        return config._replace(
            source=Language(*config.source),
            target=Language(*config.target),
            glossary=tuple((source, target) for source, target in config.glossary),
            sentence_final_words=tuple(config.sentence_final_words),
            corrector=Corrector(**values["corrector"]) if values.get("corrector") else None,
        )

    def create_checker(self) -> OutputChecker:
        formats = NumberFormat(*self.source), NumberFormat(*self.target)
        return OutputChecker(*formats, Glossary(self.glossary))


class Translation(NamedTuple):
    text: str
    score: float


class TextLayer:
    """Translates one stream of lines, which it numbers from 1."""

    def __init__(
        self, engine: Engine, config: TextConfig, checker: OutputChecker | None = None
    ) -> None:
        """Several layers may share the `checker` of their `config`."""
        self.engine = engine
        self.config = config
        self.line_count = 0
        self.faults: list[tuple[int, Fault]] = []  # with their line numbers
        self._checker = checker or config.create_checker()
        self._seen_characters = {" "}
        self._unknown_characters: set[str] = set()

    def translate(self, lines: Sequence[str], count: int = 1) -> list[list[Translation]]:
        """Return 1 to `count` distinct translations of each line, best first."""
        numbers = range(self.line_count + 1, self.line_count + len(lines) + 1)
        self.line_count += len(lines)
        line_segments = [list(map(self._correct, self._split_line(line))) for line in lines]
        sizes = self._count_tokens(_list_texts(line_segments))
        line_segments = [
            list(self._limit_length(segments, sizes, number))
            for number, segments in zip(numbers, line_segments, strict=True)
        ]
        outcomes = iter(self._translate_segments(_list_texts(line_segments), count))
        results = []
        for number, segments in zip(numbers, line_segments, strict=True):
            n_best_lists = []
            for text, is_copied in segments:
                outcome = Outcome([Candidate(text, 0.0)]) if is_copied else next(outcomes)
                self.faults += [(number, fault) for fault in outcome.faults]
                n_best_lists.append(outcome.candidates)
            results.append(_join_n_best_lists(segments, n_best_lists, count))
        return results

    def pop_warnings(self) -> list[str]:
        """Return a message for each kind of fault since the last call, with the line numbers."""
        faults, self.faults = self.faults, []
        return format_warnings(faults)

    def _correct(self, segment: Segment) -> Segment:
        if segment.is_copied or self.config.corrector is None:
            return segment
        spans = self._checker.parse_source(segment.text).spans
        return segment._replace(text=self.config.corrector.correct(segment.text, spans))

    def _split_line(self, line: str) -> Iterator[Segment]:
        for row in split_at_line_breaks(line):
            if row.is_copied:
                yield row
                continue
            text = normalize_text(normalize_source(row.text))
            for block in split_at_separators(replace_special_spaces(text, self.config.spaces)):
                if block.is_copied:
                    yield block
                else:
                    yield from self._split_sentences(block.text, self.config.sentences_per_segment)

    def _split_sentences(self, text: str, sentence_count: int) -> Iterator[Segment]:
        language, final_words = self.config.splitter_language, self.config.sentence_final_words
        offset = 0
        for sentence in split_line(text, language, final_words, sentence_count):
            start = text.index(sentence, offset)
            if offset:
                is_attached = start == offset and text[start - 1] == ">"
                yield from [] if is_attached else [SENTENCE_GAP]
            yield from strip_outer_spans(sentence)
            offset = start + len(sentence)

    def _count_tokens(self, texts: list[str]) -> dict[str, int]:
        return dict(zip(texts, self.engine.count_tokens(texts), strict=True)) if texts else {}

    def _limit_length(
        self, segments: Iterable[Segment], sizes: dict[str, int], line_number: int
    ) -> Iterator[Segment]:
        """Split an overlong segment into sentences, and an overlong sentence into chunks."""
        limit = self.config.max_source_tokens
        for segment in segments:
            if segment.is_copied or sizes[segment.text] <= limit:
                yield segment
                continue
            for sentence in self._split_sentences(segment.text, 1):
                if sentence.is_copied or self.engine.count_tokens([sentence.text])[0] <= limit:
                    yield sentence
                    continue
                self.faults.append((line_number, Fault(FaultKind.OVERLONG)))
                chunks = split_into_chunks(sentence.text, self.engine.count_tokens, limit)
                for index, chunk in enumerate(chunks):
                    yield from [SENTENCE_GAP] * bool(index) + strip_outer_spans(chunk)

    def _find_unknown_characters(self, text: str) -> set[str]:
        if new := sorted(set(text) - self._seen_characters):
            self._seen_characters.update(new)
            self._unknown_characters.update(self.engine.find_unknown_characters(new))
        return self._unknown_characters.intersection(text)

    def _parse_source(self, text: str) -> Source:
        unknown = self._unknown_characters
        if unknown.isdisjoint(text):
            return self._checker.parse_source(text)
        if self.config.copies_unknown_words:
            return self._checker.parse_source(text, lambda word: not unknown.isdisjoint(word))
        return self._checker.parse_source(text, unknown.issuperset)

    @cached_property
    def _masks(self) -> MaskSet:
        copies_bytes = self.config.copies_bytes
        return select_masks(lambda mask: copies_bytes or not self._find_unknown_characters(mask))

    def _generate(self, texts: list[str], count: int) -> list[list[Candidate]]:
        results = self.engine.generate_candidates(texts, count) if texts else []
        return [
            [_clean_candidate(Candidate(*fields), text) for fields in n_best]
            for text, n_best in zip(texts, results, strict=True)
        ]

    def _translate_segments(self, texts: list[str], count: int) -> list[Outcome]:
        self._find_unknown_characters("".join(texts))
        outcomes, procedures, notes = {}, {}, {}
        for index, (text, n_best) in enumerate(
            zip(texts, self._generate(texts, count), strict=True)
        ):
            source, best = self._parse_source(text), n_best[0]
            if not self._unknown_characters.isdisjoint(text):
                notes[index] = _list_unknown_characters(source, self._unknown_characters)
            if source.spans or find_spans(best.text) or find_decoding_faults(text, best):
                retrier = SegmentRetrier(source, self._checker, self._masks, self._parse_source)
                procedures[index] = retrier.translate(n_best)
            else:
                outcomes[index] = Outcome(n_best)
        retry_count = max(count, _RETRY_CANDIDATE_COUNT)
        outcomes |= run_procedures(procedures, lambda batch: self._generate(batch, retry_count))
        for index, (candidates, faults) in outcomes.items():
            if candidates[0].has_unknown_token or index in notes:
                faults = [*faults, *notes.get(index, ())]
                faults += [Fault(FaultKind.UNKNOWN_TOKEN)] * candidates[0].has_unknown_token
                outcomes[index] = Outcome(candidates, faults)
        return [outcomes[index] for index in range(len(texts))]


def _clean_candidate(candidate: Candidate, source: str) -> Candidate:
    """Byte tokens that are not UTF-8 decode to U+FFFD, which is omitted like <unk>."""
    text, score, is_truncated, has_unknown_token = candidate
    if "\ufffd" in text and "\ufffd" not in source:
        text, has_unknown_token = text.replace("\ufffd", ""), True
    return Candidate(normalize_text(text), score, is_truncated, has_unknown_token)


def _list_unknown_characters(source: Source, unknown: set[str]) -> list[Fault]:
    """Those in a placeholder or another span that is never translated are harmless."""
    text = blank_spans(source.text, [span for span in source.spans if span.kind != "word"])
    return [Fault(FaultKind.UNKNOWN_CHARACTER, char) for char in text if char in unknown]


def _list_texts(line_segments: list[list[Segment]]) -> list[str]:
    return [text for segments in line_segments for text, is_copied in segments if not is_copied]


def _join_n_best_lists(
    segments: list[Segment], n_best_lists: list[list[Candidate]], count: int
) -> list[Translation]:
    """Join the segments' translations rank by rank. A shorter list repeats its last entry."""
    scores: dict[str, float] = {}
    for rank in range(max(map(len, n_best_lists), default=1)):
        parts = [n_best[min(rank, len(n_best) - 1)] for n_best in n_best_lists]
        text = join_translations(segments, [part.text for part in parts])
        scores.setdefault(text, sum((part.score for part in parts), 0.0))
        if len(scores) == count:
            break
    return list(map(Translation, scores, scores.values()))
