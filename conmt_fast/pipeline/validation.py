"""Scores a run's weights on its validation text, and selects the final model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from conmt_fast.config.options import ScoringOptions, SearchOptions
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.evaluation.metrics import Evaluation, Scores, average_scores, compute_scores
from conmt_fast.evaluation.significance import Bootstrap
from conmt_fast.inference.translator import Translator
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.self_distillation import (
    TEACHER_SEARCH,
    build_validation_pairs,
    read_teacher_references,
)
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.seeding import create_python_rng
from conmt_fast.text.perturbations import PERTURBATIONS
from conmt_fast.text.typing_errors import perturb_for_training


class StageValidation(NamedTuple):
    """The evaluations cover all corpora together."""

    rows: dict[str, Scores]  # of the run's table
    clean: Evaluation
    perturbed: Evaluation  # its `bleu` is of the perturbed sources; the clean ones are a variant
    teacher_loss: float | None = None  # without references: the NLL of the teacher's translations


class _CorpusResult(NamedTuple):
    translations: list[str]  # of the first source variant
    references: list[str]
    scores: Scores


def has_teacher_references(config: ResolvedConfig) -> bool:
    return config.source_text is not None and not config.valid


def read_validation_text(context: RunContext) -> list[tuple[list[list[str]], list[str]]]:
    """Return each corpus's source variants and references."""
    corpora = context.dataset.read_validation_text()
    if context.config.example:
        corpora[0][0].append(list(read_lines(context.run.example / "valid.reworded.de")))
    if has_teacher_references(context.config):
        return [(corpora[0][0], read_teacher_references(context))]
    return corpora


def _evaluate_corpora(context: RunContext, translator: Translator) -> dict[str, _CorpusResult]:
    """Return each corpus's result, by its source language or else its number."""
    languages = (context.config.source_lang or "").split(",")
    are_distinct = len(set(languages)) == context.dataset.corpus_count
    results = {}
    for index, (variants, references) in enumerate(read_validation_text(context)):
        if references:
            translations = [list(translator.translate(sources)) for sources in variants]
            scores = compute_scores(translations, [references], context.config.target_lang)
            label = languages[index] if are_distinct else str(index + 1)
            results[label] = _CorpusResult(translations[0], references, scores)
    return results


def score_checkpoint(context: RunContext, weights: Path) -> tuple[float, float]:
    results = _evaluate_corpora(context, context.load_translator(SearchOptions(), weights))
    mean = average_scores([result.scores for result in results.values()])
    return mean.bleu, mean.chrf


def validate_stage(context: RunContext, spec: StageSpec) -> StageValidation:
    search = TEACHER_SEARCH if has_teacher_references(context.config) else SearchOptions()
    translator = context.load_stage_translator(spec, search)
    results = _evaluate_corpora(context, translator)
    rows = {f"{spec.title}, {label}": result.scores for label, result in results.items()}
    mean = average_scores(list(rows.values()))
    rng, language = create_python_rng("validation"), get_base_code(context.config.source_lang)
    perturbed_translations = translator.translate_quietly(
        perturb_for_training(source, PERTURBATIONS, rng, language, context.typing_errors)
        for variants, _ in read_validation_text(context)
        for source in variants[0]
    )
    translations = [text for result in results.values() for text in result.translations]
    references = [[text for result in results.values() for text in result.references]]
    scoring = ScoringOptions(target_lang=context.config.target_lang)
    clean = Evaluation([translations], references, scoring)
    perturbed = Evaluation([perturbed_translations, translations], references, scoring, 1)
    bleu = perturbed.scores.bleu
    logger.info(f"{spec.name}: validation BLEU {mean.bleu:.2f}, and {bleu:.2f} with slips")
    rows = rows if context.dataset.corpus_count > 1 else {}
    rows |= {spec.title: mean, f"{spec.title}, with slips": perturbed.scores}
    if not has_teacher_references(context.config):
        return StageValidation(rows, clean, perturbed)
    sources, targets = build_validation_pairs(context, spec, references[0])[:2]
    loss = -float(translator.compute_log_probs(sources, targets).sum()) / len(targets.ids)
    logger.info(f"{spec.name}: loss {loss:.3f} on the original's translations, clean and perturbed")
    return StageValidation(rows, clean, perturbed, loss)


def select_best_stage(stages: dict[str, StageValidation]) -> str:
    """Return the most robust stage whose clean BLEU is within noise of the best one's.

    Without references, return the one that agrees most with the teacher. BLEU cannot measure that,
    since it gives the original 100 on clean text, and counts any other wording as an error.
    """
    losses = {name: s.teacher_loss for name, s in stages.items() if s.teacher_loss is not None}
    if losses:
        return min(losses, key=losses.__getitem__)
    best = max(stages.values(), key=lambda stage: stage.clean.scores.bleu)

    def resample_bleu(stage: StageValidation) -> np.ndarray:
        return Bootstrap([{"bleu": stage.clean.metrics["bleu"]}]).samples["bleu"]

    def is_within_noise(stage: StageValidation) -> bool:
        """Return whether the 95% interval of the difference reaches 0."""
        return stage is best or np.quantile(resample_bleu(stage) - resample_bleu(best), 0.975) >= 0

    ranked = sorted(stages, key=lambda name: -stages[name].perturbed.scores.worst_chrf)
    return next(name for name in ranked if is_within_noise(stages[name]))
