"""The test sets of a robustness evaluation: the sources, and perturbed copies of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple, get_args

from conmt_fast.config.options import PerturbationName, ScoringOptions
from conmt_fast.evaluation.metrics import Texts
from conmt_fast.text.faults import Fault
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.perturbations import apply_perturbations
from conmt_fast.text.synthetic_spans import SPAN_GENERATORS, insert_span
from conmt_fast.text.typing_errors import TypingErrors

CLEAN = "clean"
PERTURBATION_ROWS = get_args(PerturbationName)
ALL_PERTURBATIONS = "all slips"
TYPED = "typed"
SPAN_ROWS = {f"added {name}": generate_span for name, generate_span in SPAN_GENERATORS.items()}

_UPPERCASE_ROWS = ("capitals", "emphasis")


class PerturbedTestSet(NamedTuple):
    name: str
    sources: dict[int, str]  # by index; only the modified sentences, unless `is_variant`
    inserted_spans: dict[int, str] | None = None
    is_variant: bool = False  # whether it is one of the user's source files

    @property
    def preserves_meaning(self) -> bool:
        return self.inserted_spans is None

    def get_scoring(self, options: ScoringOptions) -> ScoringOptions:
        """Uppercase output is valid for uppercase input."""
        return replace(options, lowercase=True) if self.name in _UPPERCASE_ROWS else options


class Output(NamedTuple):
    translation: str
    faults: Sequence[Fault] | None = None  # the text layer's; None for an external system


type Outputs = dict[str, dict[int, Output]]  # by the test set's name and the sentence's index


def get_variant_name(index: int) -> str:
    return f"wording {index + 1}" if index else CLEAN


def create_variant_test_sets(source_variants: Texts) -> list[PerturbedTestSet]:
    return [
        PerturbedTestSet(get_variant_name(index), dict(enumerate(normalized)), is_variant=True)
        for index, normalized in enumerate(map(normalize_text, t) for t in source_variants)
    ]


def _perturb_sources(
    name: str, originals: dict[int, str], perturb: Callable[..., str]
) -> PerturbedTestSet:
    rng = Random(name)
    perturbed = ((index, perturb(text, rng=rng)) for index, text in originals.items())
    return PerturbedTestSet(name, {i: new for i, new in perturbed if "" != originals[i] != new})


def _insert_spans(originals: dict[int, str]) -> Iterator[PerturbedTestSet]:
    """Yield one test set per type of protected span, assigning the sentences round-robin."""
    for offset, (name, generate_span) in enumerate(SPAN_ROWS.items()):
        rng = Random(name.removeprefix("added "))
        sources, spans = {}, {}
        for index in range(offset, len(originals), len(SPAN_ROWS)):
            if originals[index]:
                sources[index], spans[index] = insert_span(originals[index], generate_span, rng)
        yield PerturbedTestSet(name, sources, spans)


def create_perturbed_test_sets(
    source_variants: Texts, language: str | None = None, typing_errors: TypingErrors | None = None
) -> list[PerturbedTestSet]:
    """Return the clean test set, followed by each other one that has any sentence."""
    clean, *paraphrases = create_variant_test_sets(source_variants)
    test_sets = [clean]
    for name in PERTURBATION_ROWS:
        perturb = partial(apply_perturbations, names=[name], language=language)
        test_sets.append(_perturb_sources(name, clean.sources, perturb))
    if typing_errors is not None:
        test_sets.append(_perturb_sources(TYPED, clean.sources, typing_errors.perturb))
    test_sets += [*paraphrases, *_insert_spans(clean.sources)]
    return [test_set for test_set in test_sets if test_set.sources]


def translate_test_sets(
    test_sets: list[PerturbedTestSet],
    translate: Callable[[Sequence[str]], Sequence[str]],
    faults: Mapping[str, Sequence[Fault]] | None = None,
) -> Outputs:
    """Call `translate` once, with each distinct source. It may fill `faults`, by source."""
    sources = list(dict.fromkeys(text for each in test_sets for text in each.sources.values()))
    outputs = {
        source: Output(translation, None if faults is None else faults.get(source, ()))
        for source, translation in zip(sources, translate(sources), strict=True)
    }
    return {each.name: {i: outputs[text] for i, text in each.sources.items()} for each in test_sets}
