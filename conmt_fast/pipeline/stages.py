"""Builds one stage from its `StageSpec`, and trains it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from conmt_fast.config.options import LoopOptions, MixingOptions, ModelOptions
from conmt_fast.config.resolved import BatchConfig
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.mixture import CorpusMixture
from conmt_fast.inference.corrector_files import read_corrector
from conmt_fast.models.base import Model
from conmt_fast.models.builtin import ParallelDecoder
from conmt_fast.models.config import DropoutConfig
from conmt_fast.models.weights import load_model, read_saved_step, save_as_original
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.inheritance import inherit_weights
from conmt_fast.pipeline.migrations import keeps_unknown_targets
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.distributed import run_on_main_rank
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.seeding import seed_torch
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.checkpoints import CheckpointManager, CheckpointScorer
from conmt_fast.training.collator import Perturber
from conmt_fast.training.diagnostics import DivergenceError, validate_kernels
from conmt_fast.training.loop import TrainingLoop
from conmt_fast.training.losses import Student
from conmt_fast.training.meta_optimizer import MetaOptimizer
from conmt_fast.training.methods import get_method
from conmt_fast.training.metrics import MetricsWriter
from conmt_fast.training.trainer import Stage, Trainer

# Returns the training and the validation data. It runs only if the stage must be trained.
DataFactory = Callable[[BatchRequirements], tuple[CorpusMixture, CorpusMixture]]


def create_model(context: RunContext, spec: StageSpec) -> Model:
    config, model_class = context.config, context.get_model_class(spec.is_reverse)
    dropout = DropoutConfig(spec.dropout, config.feed_forward_dropout)
    if spec.initial_stage is None:
        seed_torch(config.seed, spec.name, "weights")
        options = config.get_group(ModelOptions)
        model = model_class.from_options(options, config.max_length, context.tokenizer, dropout)
    else:
        weights = context.run.get_checkpoints(spec.initial_stage).final
        model = load_model(model_class, weights, context.tokenizer, dropout)
    model.activation_checkpointing = config.recompute
    return model


def _create_optimizer(
    context: RunContext, spec: StageSpec, requirements: BatchRequirements
) -> MetaOptimizer:
    student = Student(create_model(context, spec))
    if context.hardware.device.type == "cuda":
        validate_kernels(context.config.kernels, context.hardware, student.model.config)
    teacher = None
    if requirements.frozen_teacher and spec.teacher is not None:
        teacher = context.load_frozen_model(context.run.get_checkpoints(spec.teacher).final)
    if requirements.reconstruction:
        seed_torch(context.config.seed, spec.name, "weights")
        student.reconstructor = ParallelDecoder(student.model.config)
    return MetaOptimizer(student, spec.optimizer, context.hardware, teacher, spec.trainable)


def create_perturber(
    context: RunContext, spec: StageSpec, source_rate: float, paraphrase_rate: float = 0.0
) -> Perturber:
    config = context.config
    return Perturber(
        context.tokenizer,
        config.slips,
        config.max_length,
        source_rate,
        paraphrase_rate,
        get_base_code(config.source_lang),
        context.typing_errors,
        read_corrector(context.run.get_checkpoints(spec.name).final),
    )


def create_trainer(
    context: RunContext, spec: StageSpec, train: CorpusMixture, valid: CorpusMixture
) -> Trainer:
    config, method = context.config, get_method(str(spec.method))
    requirements = method.get_requirements(spec.method_config)
    rates = spec.source_perturbation_rate, spec.paraphrase_perturbation_rate
    if not requirements.needs_pool:  # then only the sources can show the errors of --typed
        rates = rates[0] or config.base_slip_rate * bool(config.typed and rates[1]), 0.0
    perturber = create_perturber(context, spec, *rates) if any(rates) else None
    configs = spec.method_config, config.get_group(BatchConfig), spec.schedule
    stage = Stage(spec.name, method, *configs, train, valid, perturber)
    return Trainer(stage, _create_optimizer(context, spec, requirements))


def _create_loop(context: RunContext, spec: StageSpec, load_data: DataFactory) -> TrainingLoop:
    run, config = context.run, context.config
    data = load_data(get_method(str(spec.method)).get_requirements(spec.method_config))
    initial = context.plan[str(spec.initial_stage)] if spec.continues else None
    # An inherited stage may have stopped short of its plan.
    if initial and (offset := read_saved_step(run.get_checkpoints(initial.name).final)):
        spec = replace(spec, schedule=replace(spec.schedule, offset=offset))
    trainer = create_trainer(context, spec, *data)
    files = run.get_checkpoints(spec.name)
    checkpoints = CheckpointManager(files, trainer.optimizer, context.tokenizer)
    if initial and not files.get_latest().exists():
        files = RunDirectory(initial.inherited_from or run.path).get_checkpoints(initial.name)
        checkpoints.load_optimizer_state(files, read_saved_step(files.get_latest()))
    tensorboard = run.tensorboard if config.tensorboard else None
    metrics = MetricsWriter(run.metrics, run.read_metrics(), spec.name, tensorboard)
    return TrainingLoop(trainer, checkpoints, metrics, config.get_group(LoopOptions))


def run_stage(
    context: RunContext, spec: StageSpec, load_data: DataFactory, scorer: CheckpointScorer | None
) -> None:
    """Write the stage's final weights, unless the run has them."""
    config, final = context.config, context.run.get_checkpoints(spec.name).final
    if spec.method is None and spec.inherited_from is None:
        save = partial(save_as_original, final, tokenizer=context.tokenizer)
        run_on_main_rank(lambda: save(create_model(context, spec).config))
        return
    if context.has_weights(final):
        return
    parent = spec.inherited_from
    if parent and run_on_main_rank(lambda: inherit_weights(context, spec, RunDirectory(parent))):
        return
    loop = _create_loop(context, spec, load_data)
    try:
        loop.run(scorer)
    except DivergenceError as error:
        flag = f"--init {config.out} and a lower --meta-lr"
        has_own_rate = spec.steps_option == "meta_steps" and not spec.continues
        flag = flag if has_own_rate and config.source_text is None else "a lower --lr"
        remedy = f"train into a new directory with {flag} than {spec.schedule.peak_lr:g}"
        if error.is_overflow and config.precision == "fp16":
            remedy = f"resume with --precision fp32, or {remedy}"
        raise UserError(f"stage {spec.name} diverged: {error}; {remedy}") from None


def ensure_reverse_model(context: RunContext) -> None:
    def load_data(_: BatchRequirements) -> tuple[CorpusMixture, CorpusMixture]:
        dataset, keep_unknown = context.dataset, keeps_unknown_targets(context.run.read_metadata())
        train = dataset.get_train_corpora(dataset.train, context.config.get_group(MixingOptions))
        return (
            CorpusMixture(*dataset.reverse_corpora(train, keep_unknown)),
            CorpusMixture(*dataset.reverse_corpora(dataset.get_valid_corpora(), keep_unknown)),
        )

    run_stage(context, context.plan.reverse, load_data, scorer=None)  # sampling needs a low loss
