"""Runs a stage plan from end to end, and skips each result that the run directory already has."""

from functools import partial

from conmt_fast.data.mixture import CorpusMixture
from conmt_fast.evaluation.metrics import Scores, read_scores, write_scores
from conmt_fast.exporting.transformers import save_transformers
from conmt_fast.inference.corrector_files import copy_model
from conmt_fast.pipeline import paraphrases, validation
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.export import load_bundle
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.self_distillation import load_distillation_data
from conmt_fast.pipeline.stages import run_stage
from conmt_fast.pipeline.synthetic import build_training_mixture
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.distributed import get_world_size, run_on_main_rank
from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.checkpoints import prune_checkpoints


def run_plan(context: RunContext) -> dict[str, Scores]:
    """Return the validation scores after each stage."""
    run, config = context.run, context.config
    context.dataset.read_validation_text()  # a corrupt file is found now, not after training
    if final_stage := run_on_main_rank(lambda: run.read_metadata().get("final_stage")):
        scores = read_scores(run.scores)
        if not context.has_weights(run.model):
            if not context.has_weights(run.get_checkpoints(final_stage).final):
                raise CorruptFileError(run.model)
            run_on_main_rank(lambda: _write_results(context, scores, final_stage))
        logger.info(f"{run.path} has finished training")
        return scores

    model, rank_count = config.pretrained or f"{config.arch} model", get_world_size()
    device = config.device if rank_count == 1 else f"{rank_count} ranks ({config.device})"
    logger.info(f"{model} on {device}, {config.precision}, {config.kernels} kernels")
    results: dict[str, validation.StageValidation] = {}  # on rank 0 alone

    def validate(spec: StageSpec) -> None:
        results[spec.name] = validation.validate_stage(context, spec)

    def finish() -> dict[str, Scores]:
        scores = {title: row for result in results.values() for title, row in result.rows.items()}
        _write_results(context, scores, validation.select_best_stage(results))
        return scores

    # A checkpoint's score on clean text does not count what a run of source text learns.
    scorer = None if config.source_text else partial(validation.score_checkpoint, context)
    for spec in context.plan.candidates:
        run_stage(context, spec, partial(_load_data, context, spec), scorer)
        run_on_main_rank(partial(validate, spec))
    return run_on_main_rank(finish)


def _load_data(
    context: RunContext, spec: StageSpec, requirements: BatchRequirements
) -> tuple[CorpusMixture, CorpusMixture]:
    if requirements.teacher_states:
        return load_distillation_data(context, spec)
    pool = paraphrases.load_pool(context, spec) if requirements.needs_pool else None
    return build_training_mixture(context, pool), CorpusMixture(
        *context.dataset.get_valid_corpora()
    )


def _write_results(context: RunContext, scores: dict[str, Scores], final_stage: str) -> None:
    run, is_pretrained = context.run, context.config.pretrained is not None
    weights = run.get_checkpoints(final_stage).final
    write_scores(run.scores, scores)
    run.update_metadata(final_stage=final_stage)
    if is_pretrained:
        save_transformers(load_bundle(run, context.config, weights), run.transformers_export)
    copy_model(weights, run.model)
    if is_pretrained:  # its files are large
        for name in context.plan:
            prune_checkpoints(run.get_checkpoints(name))
