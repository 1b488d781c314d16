"""Scores a study's run, and caches each sentence's translation in the run's directory."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from conmt_fast.config.options import ScoringOptions, SearchOptions
from conmt_fast.data.readers.corpora import get_config_languages
from conmt_fast.evaluation.audit import RobustnessEvaluation
from conmt_fast.evaluation.metrics import Evaluation, Texts
from conmt_fast.evaluation.robustness import PerturbedTestSet, translate_test_sets
from conmt_fast.evaluation.study_results import ScoredTestSet
from conmt_fast.inference.text_config import create_text_config
from conmt_fast.inference.translator import Translator
from conmt_fast.pipeline.context import RunContext
from conmt_fast.runtime.files import FORMAT, write_lines
from conmt_fast.text.normalization import normalize_text


class StudyTestSet(NamedTuple):
    sources: Texts
    references: Texts
    perturbed: list[PerturbedTestSet]  # empty without --stress


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class TranslationCache:
    """It has one file for each combination of weights and search options."""

    def __init__(self, context: RunContext, search: SearchOptions) -> None:
        spec = context.plan.get(search.checkpoint)
        is_skipped = spec is not None and spec not in context.plan.candidates
        self._context, self._search = context, search
        self._weights = context.run.find_weights("final" if is_skipped else search.checkpoint)
        files = {
            "checkpoint": _compute_file_digest(self._weights),
            "glossary": search.glossary and _compute_file_digest(Path(search.glossary)),
        }
        key = compute_digest(FORMAT, asdict(search) | files)
        self._path = context.run.path / f"translations-{key}.json"
        self._translations: dict[str, str] = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            self._translations = dict(json.loads(self._path.read_bytes()))

    @cached_property
    def _translator(self) -> Translator:
        return self._context.load_translator(self._search, self._weights)

    def translate(self, lines: Sequence[str], is_synthetic: bool = False) -> list[str]:
        """Synthetic lines are in no input file, so they cause no warnings."""
        sources = list(map(normalize_text, lines))
        if missing := [text for text in dict.fromkeys(sources) if text not in self._translations]:
            translator = self._translator
            translate = translator.translate_quietly if is_synthetic else translator.translate
            self._translations.update(zip(missing, translate(missing), strict=True))
            write_lines(self._path, [json.dumps(self._translations, ensure_ascii=False)])
        return [self._translations[text] for text in sources]


def score_run(
    context: RunContext,
    test_sets: dict[str, StudyTestSet],
    scoring: ScoringOptions,
    search: SearchOptions,
) -> dict[str, ScoredTestSet]:
    cache = TranslationCache(context, search)
    scoring = replace(scoring, target_lang=scoring.target_lang or context.config.target_lang)
    checker = create_text_config(get_config_languages(context.config)).create_checker()
    results = {}
    for name, (sources, references, perturbed) in test_sets.items():
        evaluation = Evaluation(list(map(cache.translate, sources)), references, scoring)
        stress = None
        if perturbed:
            outputs = translate_test_sets(perturbed, lambda lines: cache.translate(lines, True))
            stress = RobustnessEvaluation(
                perturbed, outputs, references, scoring, checker
            ).to_dict()
        results[name] = ScoredTestSet(evaluation.scores, evaluation.metrics, stress)
    return results
