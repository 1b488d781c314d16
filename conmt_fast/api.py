"""Train, load, translate and evaluate from Python. A keyword is a flag's name, with `_` for `-`.

Bad input raises `UserError`, with the message that the command would print.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from conmt_fast.config.devices import use_hardware
from conmt_fast.config.options import (
    DeviceOptions,
    PretrainedOptions,
    ScoringOptions,
    SearchOptions,
    TrainConfig,
)
from conmt_fast.config.parsing import parse_keywords
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.readers.lines import validate_raw_lines
from conmt_fast.data.readers.test_sets import read_typing_errors
from conmt_fast.evaluation.metrics import Evaluation, Scores
from conmt_fast.evaluation.robustness import Outputs, PerturbedTestSet
from conmt_fast.evaluation.segments import write_segments
from conmt_fast.inference.translator import Translation
from conmt_fast.pipeline import comparison
from conmt_fast.pipeline.context import get_model_languages, open_model
from conmt_fast.pipeline.opening import open_run
from conmt_fast.pipeline.outputs import validate_output_file
from conmt_fast.pipeline.run_directory import read_config_file
from conmt_fast.pipeline.runner import run_plan
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.functional import meta_step

__all__ = [
    "Model",
    "Scores",
    "Translation",
    "UserError",
    "audit",
    "load",
    "meta_step",
    "score",
    "train",
]

PathLike = str | os.PathLike[str]


class Model:
    """A run's model or a pretrained model, ready to translate. `load` and `train` make one."""

    def __init__(
        self, name: str, search: SearchOptions, pretrained: PretrainedOptions, device: DeviceOptions
    ) -> None:
        self.path = Path(name)
        self._device = device
        self._glossary = search.glossary
        self._languages = get_model_languages(name, pretrained)
        with use_hardware(device) as hardware:
            self._translator = open_model(name, hardware, search, pretrained)

    def translate(self, sentences: Iterable[str]) -> list[str]:
        """Return one translation for each sentence, blank for blank."""
        with use_hardware(self._device):
            return list(self._translator.translate(_validate_list(sentences)))

    def n_best(self, sentences: Iterable[str], count: int) -> list[list[Translation]]:
        """Return up to `count` translations of each sentence, the best first."""
        if not 1 <= count <= self._translator.search.beam_size:
            raise UserError(f"count is {count}; it must be from 1 to the beam's size")
        with use_hardware(self._device):
            return list(self._translator.translate_n_best(_validate_list(sentences), count))

    def evaluate(
        self, wordings: Sequence[Sequence[str]], references: Sequence[Sequence[str]], **options: Any
    ) -> Scores:
        """`wordings[w][i]` is version w of sentence i. The options are those of `score`."""
        translations = [self.translate(sentences) for sentences in wordings]
        return score(translations, references, **{"target_lang": self._languages.target} | options)

    def audit(
        self,
        wordings: Sequence[Sequence[str]],
        references: Sequence[Sequence[str]] = (),
        **options: Any,
    ) -> dict[str, dict[str, Any]]:
        """See the function `audit`."""
        options = {
            "source_lang": self._languages.source,
            "target_lang": self._languages.target,
        } | options
        return _run_audit(
            self._translate_test_sets, wordings, references, self._glossary, **options
        )

    def _translate_test_sets(self, test_sets: list[PerturbedTestSet]) -> Outputs:
        with use_hardware(self._device):
            return comparison.translate_with_model(self._translator.translate_quietly, test_sets)


def train(*, config: PathLike | None = None, **settings: Any) -> Model:
    """Train or resume a run, as in `train(train=("a.de", "a.en"), out="run")`."""
    file_options = read_config_file(None if config is None else Path(config))
    (options,) = parse_keywords([TrainConfig], settings, **file_options)
    with open_run(options) as context:
        run_plan(context)
    return Model(str(context.run.path), SearchOptions(), PretrainedOptions(), context.config)


def load(run: PathLike, **options: Any) -> Model:
    """Load a run, a pretrained model or a CTranslate2 directory, with `translate`'s options."""
    return Model(
        os.fspath(run), *parse_keywords([SearchOptions, PretrainedOptions, DeviceOptions], options)
    )


def score(
    translations: Sequence[Sequence[str]], references: Sequence[Sequence[str]], **options: Any
) -> Scores:
    """Score any translations. The options are `target_lang`, `tokenize` and `lowercase`."""
    hypotheses = [_read_scored_lines(texts, "translations") for texts in translations]
    targets = [_read_scored_lines(texts, "references") for texts in references]
    _validate_lengths(hypotheses, targets)
    return Evaluation(hypotheses, targets, *parse_keywords([ScoringOptions], options)).scores


def audit(
    translate: Callable[[list[str]], Iterable[str]],
    wordings: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]] = (),
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Return the rows of `evaluate --stress`, for any function that translates sentences.

    The options are those of `score`, and `source_lang`, `typed`, `baseline` and `segments`.
    """
    system = comparison.create_function_system(translate)
    return _run_audit(system, wordings, references, None, **options)


def _run_audit(
    system: comparison.System,
    wordings: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    glossary_path: str | None,
    /,
    *,
    source_lang: str | None = None,
    typed: Sequence[PathLike] | None = None,
    baseline: Model | Callable[[list[str]], Iterable[str]] | PathLike | None = None,
    segments: PathLike | None = None,
    **keywords: Any,
) -> dict[str, dict[str, Any]]:
    sources = [_read_scored_lines(texts, "sources") for texts in wordings]
    targets = [_read_scored_lines(texts, "references") for texts in references]
    _validate_lengths(sources, targets or sources)
    (scoring,) = parse_keywords([ScoringOptions], keywords)
    are_paths = isinstance(typed, list | tuple) and all(
        isinstance(path, str | os.PathLike) for path in typed
    )
    if typed is not None and not (are_paths and len(typed) == 2):
        raise UserError("typed must be two paths: the text as typed, and its correction")
    systems = {"model": system}
    inputs: list[str | Path | None] = [glossary_path, *(Path(path) for path in typed or ())]
    match baseline:
        case Model():
            systems["baseline"] = baseline._translate_test_sets
        case str() | os.PathLike() if Path(baseline).is_file():
            systems["baseline"] = comparison.create_segments_system(Path(baseline))
            inputs.append(Path(baseline))
        case _ if callable(baseline):
            systems["baseline"] = comparison.create_function_system(baseline)
        case _ if baseline is not None:
            raise UserError("baseline must be a Model, a function, or a file that segments saved")
    if segments is not None:
        validate_output_file(Path(segments), "--segments", inputs)
    options = comparison.ComparisonOptions(
        scoring,
        Languages(source_lang, scoring.target_lang),
        glossary_path,
        has_stress=True,
        typing_errors=read_typing_errors(*map(Path, typed)) if typed else None,
    )
    result = comparison.compare_systems(systems, sources, targets, options)
    if segments is not None:
        write_segments(Path(segments), result.robustness)
    return result.describe_rows()


def _validate_lengths(texts: list[list[str]], references: list[list[str]]) -> None:
    lengths, reference_lengths = list(map(len, texts)), list(map(len, references))
    if not texts or not references or len({*lengths, *reference_lengths}) > 1 or 0 in lengths:
        raise UserError(
            "the sentence lists and the references must have the same nonzero length; "
            f"got {lengths} and {reference_lengths}"
        )


def _read_scored_lines(sentences: Iterable[str], name: str) -> list[str]:
    return [line.strip() for line in validate_raw_lines(_validate_list(sentences), name)]


def _validate_list(sentences: Iterable[str]) -> Iterable[str]:
    if isinstance(sentences, str):  # it would count as one sentence for each character
        raise UserError("got one string in place of a list of sentences; put it in a list")
    return sentences
