"""Translates a segment again, in other ways, until the output checker accepts the result.

Each procedure is a generator that yields the texts to translate and receives their candidates.
`run_procedures` advances many together, so that the engine gets one batch per round.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain, filterfalse
from random import Random
from typing import NamedTuple

import regex

from .checks import OutputChecker, Source, Verdict, has_loop, is_untranslated, list_words
from .engine import Candidate
from .faults import Fault, FaultKind
from .masking import NUMERIC_FORMAT, MaskedSource, MaskSet, SpanGroup, group_spans
from .normalization import normalize_text
from .protected_spans import blank_spans, find_spans, has_words, replace_ranges
from .sentences import FINAL_MARKS
from .tag_projection import (
    TaggedPhrase,
    estimate_phrase,
    insert_tags,
    locate_phrase,
    remove_tag_pairs,
)

# A retry's letter count, relative to the first translation's and the source's.
_MIN_LENGTH_RATIO = 0.6
_MAX_LENGTH_RATIO = 1.5
_LENGTH_MARGIN = 6
_MAX_MASK_DRAWS = 12
_CURRENCY = regex.compile(r"\p{Sc}")
_FRAGMENT = regex.compile(r"([^\p{L}\p{Ps}\p{Pi}¿¡]*)(.*[\p{L}\p{M}\p{Pe}\p{Pf}])?(.*)")
_QUOTED = regex.compile(r'["„“«»‘「]([^"„“”«»」]+)["“”«»’」]')

type Procedure[Result] = Generator[list[str], list[list[Candidate]], Result]


class Outcome(NamedTuple):
    candidates: list[Candidate]  # best first
    faults: Sequence[Fault] = ()  # of the first


def run_procedures[Result](
    procedures: dict[int, Procedure[Result]],
    generate: Callable[[list[str]], list[list[Candidate]]],
) -> dict[int, Result]:
    results = {}
    replies: dict = dict.fromkeys(procedures)
    while replies:
        requests = {}
        for key, reply in replies.items():
            try:
                requests[key] = procedures[key].send(reply)
            except StopIteration as stop:
                results[key] = stop.value
        texts = list(dict.fromkeys(text for request in requests.values() for text in request))
        candidates = dict(zip(texts, generate(texts), strict=True))
        replies = {key: [candidates[text] for text in request] for key, request in requests.items()}
    return results


def find_decoding_faults(source: str, candidate: Candidate) -> list[Fault]:
    """Return the faults of a candidate that is blank, loops or was cut off."""
    if candidate.is_truncated:
        return [Fault(FaultKind.TRUNCATED)]
    if not candidate.text:
        return [Fault(FaultKind.BLANK)]
    return [Fault(FaultKind.LOOP)] if has_loop(source, candidate.text) else []


def _count_letters(text: str) -> int:
    return sum(map(len, list_words(text)))


def _match_fragment(fragment: str, translation: str, is_first: bool) -> str:
    """Undo the capital and the full stop that a model adds to part of a sentence."""
    first_word = translation.partition(" ")[0]
    if not is_first and fragment[0].islower() and first_word.istitle() and len(first_word) > 1:
        translation = translation[0].lower() + translation[1:]
    return FINAL_MARKS.sub("", translation)


def _restore_texts(
    candidates: list[Candidate], restore: Callable[[str], str | None]
) -> list[Candidate]:
    return [c._replace(text=text) for c in candidates if (text := restore(c.text)) is not None]


def _has_trailing_span(text: str) -> bool:
    """Return whether a span follows the last sentence, where a model puts one that it forgot."""
    spans = [span for span in find_spans(text) if span.kind not in ("tag", "emoji")]
    blanked = blank_spans(text, spans)
    return blanked.endswith("\0") and bool(FINAL_MARKS.match(blanked.rstrip("\0 ")))


class _Attempt(NamedTuple):
    candidates: list[Candidate]
    verdict: Verdict
    decoding_faults: list[Fault]
    has_displaced_span: bool  # this is no fault, but a retry may do better

    @property
    def cost(self) -> tuple[int, int, bool]:
        return len(self.decoding_faults), self.verdict.fault_count, self.has_displaced_span

    @property
    def needs_masks(self) -> bool:
        return bool(self.verdict.fault_count) or self.has_displaced_span


class SegmentRetrier:
    """Holds the best translation of one segment so far, which only a better one replaces."""

    def __init__(
        self,
        source: Source,
        checker: OutputChecker,
        masks: MaskSet,
        parse_source: Callable[[str], Source],
    ) -> None:
        self._source = source
        self._checker = checker
        self._masks = masks
        self._parse_source = parse_source
        self._estimated_tags: Outcome | None = None  # the fallback of `_project_tags`

    def translate(self, first: list[Candidate] | None = None) -> Procedure[Outcome]:
        """`first` is the plain translation of the segment, if it exists already."""
        if outcome := (yield from self._project_tags()):
            return outcome
        if first is None:
            (first,) = yield [self._source.text]
        self._best = self._create_attempt(first)
        self._first_letter_count = _count_letters(first[0].text)
        notes = []
        # A number that the source lacks may be a correct translation of a word.
        has_invented_span = any(span.kind != "number" for span in self._best.verdict.surplus)
        if self._best.decoding_faults or (has_invented_span and not self._source.spans):
            yield from self._retry_decoding()
        if self._source.spans and self._best.needs_masks:
            notes = yield from self._retry_spans()
        candidates, verdict, decoding_faults, _ = self._best
        faults = [*notes, *decoding_faults]
        faults += [Fault(FaultKind.LOST, span.text) for span in verdict.lost]
        faults += [Fault(FaultKind.ADDED, span.text) for span in verdict.surplus]
        return Outcome(candidates, faults)

    def _create_attempt(self, candidates: list[Candidate]) -> _Attempt:
        """Check the first candidate, and drop the others that have more faults in their spans."""
        localize = self._checker.localize_numbers
        first, *others = (c._replace(text=localize(self._source, c.text)) for c in candidates)
        verdict = self._checker.check(self._source, first.text)
        counts = (self._checker.check(self._source, other.text).fault_count for other in others)
        others = [c for c, n in zip(others, counts, strict=True) if n <= verdict.fault_count]
        is_displaced = _has_trailing_span(first.text) and not _has_trailing_span(self._source.text)
        faults = find_decoding_faults(self._source.text, first)
        return _Attempt([first, *others], verdict, faults, is_displaced)

    def _has_plausible_length(self, translation: str) -> bool:
        """Return False if a retry has dropped or invented a large part of the sentence."""
        low, high = sorted([self._first_letter_count, _count_letters(self._source.text)])
        count = _count_letters(translation)
        return (
            count >= max(_MIN_LENGTH_RATIO * low - _LENGTH_MARGIN / 2, 1)
            and count <= _MAX_LENGTH_RATIO * high + _LENGTH_MARGIN
        )

    def _is_untranslated(self, candidate: Candidate) -> bool:
        return is_untranslated(self._source.text, candidate.text)

    def _offer(self, candidates: list[Candidate]) -> bool:
        """Adopt the first of `candidates` with the fewest faults, if it improves on the best."""
        previous = self._best
        for index, candidate in enumerate(candidates):
            if any(self._best.cost) and self._has_plausible_length(candidate.text):
                attempt = self._create_attempt(candidates[index:])
                is_no_worse = attempt.verdict.fault_count <= self._best.verdict.fault_count
                if is_no_worse and attempt.cost < self._best.cost:
                    self._best = attempt
        return self._best is not previous

    def _retry_decoding(self) -> Procedure[None]:
        """A model loops most often on a fragment, so also try it as a complete sentence."""
        text = self._source.text
        if FINAL_MARKS.search(text):
            (candidates,) = yield [text]
        else:
            alternatives, completed = yield [text, f"{text}."]
            candidates = [c._replace(text=FINAL_MARKS.sub("", c.text)) for c in completed]
            candidates += alternatives
        self._offer([c for c in candidates if not find_decoding_faults(text, c)])

    def _retry_spans(self) -> Procedure[list[Fault]]:
        """Return a fault for each span that the layer, and not the model, has positioned."""
        groups = group_spans(self._source, self._checker.render_span)
        untranslated: list[Candidate] = []
        inexact: list[Candidate] = []
        replies: dict[str, list[Candidate]] = {}
        for masked in self._generate_maskings(groups, replies):
            if masked.text in replies:
                continue
            (replies[masked.text],) = yield [masked.text]
            usable = _restore_texts(replies[masked.text], masked.restore_spans)
            inexact += _restore_texts(replies[masked.text], masked.restore_inexact_masks)
            # A mask can make a model copy the whole sentence, which is no translation.
            untranslated += filter(self._is_untranslated, usable)
            self._offer(list(filterfalse(self._is_untranslated, usable)))
            if not self._best.needs_masks:
                return []
        self._offer(self._substitute_spans() + list(filterfalse(self._is_untranslated, inexact)))
        if self._is_untranslated(self._best.candidates[0]):
            self._offer(untranslated)
        if not self._best.verdict.fault_count:
            return []
        if self._estimated_tags:
            self._best = self._create_attempt(self._estimated_tags.candidates)
            return list(self._estimated_tags.faults)
        texts = [span.text for span in self._best.verdict.lost or self._source.spans]
        lost_groups = self._select_lost_groups(groups)
        for selected in filter(None, [lost_groups, groups] if lost_groups != groups else [groups]):
            previous = self._best
            self._offer((yield from self._translate_around(selected)))
            if not self._best.verdict.fault_count:
                return [Fault(FaultKind.INSERTED, text) for text in texts]
            self._best = previous
        return self._append_spans()

    def _select_lost_groups(self, groups: list[SpanGroup]) -> list[SpanGroup]:
        lost = set(self._best.verdict.lost)
        return [group for group in groups if lost.intersection(group.spans)]

    def _generate_maskings(
        self, groups: list[SpanGroup], replies: dict[str, list[Candidate]]
    ) -> Iterator[MaskedSource]:
        """The caller adds the translations of each masked text to `replies`."""
        text, formats = self._source.text, self._masks.formats
        lost_groups = self._select_lost_groups(groups)
        if all(span.kind == "number" for group in lost_groups for span in group.spans):
            formats = sorted(formats, key=lambda mask_format: mask_format != NUMERIC_FORMAT)
        for index, item in enumerate(formats):
            # Mask only the lost spans first, since the others help the model with the grammar.
            for selected in filter(None, [lost_groups if index == 0 else None, groups]):
                yield MaskedSource(text, selected, item.generate_masks(), item.inexact_pattern)
        words, rng = self._masks.words, Random(0)
        masked = MaskedSource(text, groups, chain(words, NUMERIC_FORMAT.generate_masks()))
        for _ in range(_MAX_MASK_DRAWS):
            yield masked
            masked = masked.replace_lost_masks((c.text for c in replies[masked.text]), words, rng)

    def _substitute_spans(self) -> list[Candidate]:
        """If the model wrote a wrong span for each lost one, correct them in order."""
        candidate, (_, lost, surplus) = self._best.candidates[0], self._best.verdict
        if not lost or [span.kind for span in lost] != [span.kind for span in surplus]:
            return []
        # A span with the right text is wrong by its order, or by a currency that follows it.
        texts = {
            text for span in lost for text in (span.text, _CURRENCY.sub("", span.text).strip())
        }
        if any(wrong.text in texts for wrong in surplus):
            return []
        edits = [
            (wrong.start, wrong.end, self._checker.render_span(self._source, span))
            for span, wrong in zip(lost, surplus, strict=True)
        ]
        return [candidate._replace(text=replace_ranges(candidate.text, edits))]

    def _translate_around(self, groups: list[SpanGroup]) -> Procedure[list[Candidate]]:
        """Translate the text between `groups` in fragments, and keep the source's order."""
        text = self._source.text
        bounds = zip(
            [0, *(g.end for g in groups)], [*(g.start for g in groups), len(text)], strict=True
        )
        matches = [_FRAGMENT.fullmatch(text, start, end) for start, end in bounds]
        fragments = [match for match in matches if match[2] and has_words(match[2])]
        replies = yield [match[2] for match in fragments]
        chosen = [
            next((c for c in reply if self._is_clean(match[2], c)), reply[0])
            for match, reply in zip(fragments, replies, strict=True)
        ]
        edits = [(group.start, group.end, group.replacement) for group in groups]
        for match, candidate in zip(fragments, chosen, strict=True):
            translation = _match_fragment(match[2], candidate.text, is_first=match.start() == 0)
            edits.append((match.start(2), match.end(2), translation))
        return [_join_candidates(replace_ranges(text, sorted(edits)), chosen)]

    def _is_clean(self, text: str, candidate: Candidate) -> bool:
        verdict = self._checker.check(self._checker.parse_source(text), candidate.text)
        return not verdict.fault_count and not find_decoding_faults(text, candidate)

    def _append_spans(self) -> list[Fault]:
        """Delete the corrupt spans and append the lost ones, as a last resort."""
        candidate, (_, lost, surplus) = self._best.candidates[0], self._best.verdict
        # A number that the source lacks may be a correct translation of a word.
        deleted = [span for span in surplus if lost or span.kind != "number"]
        text = replace_ranges(candidate.text, [(span.start, span.end, "") for span in deleted])
        appended = [self._checker.render_span(self._source, span) for span in lost]
        text = normalize_text(" ".join([text, *appended]))
        attempt = self._create_attempt([candidate._replace(text=text)])
        has_lost_tag = any(span.kind == "tag" for span in lost)  # empty pairs are still well-formed
        if attempt.verdict.fault_count >= self._best.verdict.fault_count and not has_lost_tag:
            return []
        self._best = attempt
        return [Fault(FaultKind.APPENDED, span.text) for span in lost]

    def _create_retrier(self, text: str) -> "SegmentRetrier":
        source = self._parse_source(normalize_text(text))
        return SegmentRetrier(source, self._checker, self._masks, self._parse_source)

    def _project_tags(self) -> Procedure[Outcome | None]:
        """Translate without the paired tags, then find the translation of each tagged phrase."""
        untagged, phrases = remove_tag_pairs(self._source.text, self._source.spans)
        texts = [untagged[phrase.start : phrase.end].strip() for phrase in phrases]
        if not phrases or not all(texts):
            return None
        outcome = yield from self._create_retrier(untagged).translate()
        # Quotation marks show where the phrase is translated in its context.
        quoted = [
            f'{untagged[: phrase.start]}"{text}"{untagged[phrase.end :]}'
            for phrase, text in zip(phrases, texts, strict=True)
        ]
        replies = yield texts + quoted
        variants = []
        for text, alone, in_context in zip(texts, replies, replies[len(texts) :], strict=False):
            phrase = self._checker.parse_source(text)
            edits = [(s.start, s.end, self._checker.render_span(phrase, s)) for s in phrase.spans]
            forms = [replace_ranges(text, edits)]
            if has_words(text):
                if phrase.spans:
                    alone, _ = yield from self._create_retrier(text).translate(alone)
                forms += _QUOTED.findall(in_context[0].text)[:1] + [c.text for c in alone]
            variants.append([f for f in forms if not self._checker.check(phrase, f).lost])
        candidates = []
        for candidate in outcome.candidates:
            bounds = [
                locate_phrase(candidate.text, forms, phrase, untagged)
                for phrase, forms in zip(phrases, variants, strict=True)
            ]
            candidates += self._insert_tags(candidate, phrases, bounds)
        if candidates:
            return Outcome(candidates, outcome.faults)
        best = outcome.candidates[0]
        bounds = [estimate_phrase(best.text, phrase, untagged) for phrase in phrases]
        if estimated := self._insert_tags(best, phrases, bounds):
            tags = [tag for phrase in phrases for tag in (phrase.opening, phrase.closing)]
            faults = [*outcome.faults, *(Fault(FaultKind.INSERTED, tag) for tag in tags)]
            self._estimated_tags = Outcome(estimated, faults)
        return None

    def _insert_tags(
        self,
        candidate: Candidate,
        phrases: list[TaggedPhrase],
        bounds: list[tuple[int, int] | None],
    ) -> list[Candidate]:
        """Return `candidate` with the tags at `bounds`, or nothing if that fails the check."""
        if None in bounds:
            return []
        tagged = insert_tags(candidate.text, phrases, list(filter(None, bounds)))
        is_faulty = self._checker.check(self._source, tagged).fault_count
        return [] if is_faulty else [candidate._replace(text=tagged)]


def _join_candidates(text: str, parts: Sequence[Candidate]) -> Candidate:
    return Candidate(
        text,
        sum((part.score for part in parts), 0.0),
        any(part.is_truncated for part in parts),
        any(part.has_unknown_token for part in parts),
    )
