"""The stage plan: the one description of what a run trains, and in which order."""

import math
from dataclasses import dataclass, replace
from pkgutil import resolve_name

from conmt_fast.config import registry
from conmt_fast.config.defaults import halve_dropout
from conmt_fast.config.resolved import MethodConfig, OptimizerConfig, ResolvedConfig, ScheduleConfig
from conmt_fast.runtime.errors import UserError

# The encoder's layers. Its embeddings are often the output layer too.
_ENCODER_LAYERS = r"\bencoder\.(?!embed_)"


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    name: str  # of its checkpoint directory, and in metrics.jsonl
    title: str = ""  # of its row in the validation table
    method: str | None  # None keeps the initial weights unchanged
    method_config: MethodConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig  # a stage of 0 steps is skipped
    steps_option: str | None = None  # the option by which a resumed run may change its steps
    dropout: float
    trainable: str = ""  # a regular expression; parameters whose names have no match are frozen
    initial_stage: str | None = None  # whose final weights it starts from, if not from a new model
    continues: bool = False  # it also takes that stage's optimizer state
    inherited_from: str | None = None  # a run whose weights are copied in place of training
    teacher: str | None = None  # the stage that a method's frozen teacher comes from
    source_perturbation_rate: float = 0.0
    paraphrase_perturbation_rate: float = 0.0
    # It translates targets to sources, is trained on demand, and is never the final model.
    is_reverse: bool = False
    dependencies: tuple[str, ...] = ()  # if one of these stages is extended, this one restarts


class StagePlan(dict[str, StageSpec]):
    """The stages by name, in their order."""

    @property
    def candidates(self) -> list[StageSpec]:
        """The stages that every run goes through. Validation selects the final model among them."""
        return [spec for spec in self.values() if spec.schedule.steps and not spec.is_reverse]

    @property
    def reference(self) -> StageSpec:
        """The model that filters paraphrases: the first trained before the last stage, if any."""
        forward = [spec for spec in self.values() if not spec.is_reverse]
        return next((spec for spec in forward[:-1] if spec.method), forward[0])

    @property
    def reverse(self) -> StageSpec:
        for spec in self.values():
            if spec.is_reverse:
                return spec
        raise UserError("this run cannot make paraphrases; use one that has --train pairs")


def build_plan(config: ResolvedConfig) -> StagePlan:
    plans = (resolve_name(name)(config) for name in registry.PLANS)
    return StagePlan({spec.name: spec for spec in next(filter(None, plans))})


def _restart_schedule(config: ResolvedConfig) -> ScheduleConfig:
    steps, warmup = config.meta_steps, math.ceil(config.meta_steps / 10)
    return ScheduleConfig(steps=steps, peak_lr=config.meta_lr, warmup=warmup, decay=config.schedule)


def plan_self_distillation(config: ResolvedConfig) -> list[StageSpec] | None:
    """Train the encoder to give the original's predictions for perturbed source text."""
    if config.source_text is None:
        return None
    student = StageSpec(
        name="meta",
        title="trained",
        method=config.method,
        method_config=replace(config.get_group(MethodConfig), label_smoothing=0.0),
        optimizer=config.get_group(OptimizerConfig),
        schedule=_restart_schedule(config),
        steps_option="meta_steps",
        dropout=config.meta_dropout,
        trainable=_ENCODER_LAYERS,
        initial_stage=config.init and "original",
        source_perturbation_rate=config.slip_rate,
    )
    original = replace(
        student,
        name="original",
        title="original",
        method=None,
        schedule=replace(student.schedule, steps=1),
        steps_option=None,
        initial_stage=None,
        inherited_from=config.init,
    )
    return [original, student]


def plan_two_stages(config: ResolvedConfig) -> list[StageSpec]:
    """Algorithm 1: plain training, and then the run's method."""
    schedule = ScheduleConfig(
        steps=config.base_steps, peak_lr=config.lr, warmup=config.warmup, decay=config.schedule
    )
    nll = StageSpec(
        name="base",
        method="nll",
        method_config=config.get_group(MethodConfig),
        optimizer=config.get_group(OptimizerConfig),
        schedule=schedule,
        dropout=config.dropout,
    )
    reverse_warmup = min(config.warmup, math.ceil(config.reverse_steps / 4))
    reverse = replace(
        nll,
        name="reverse",
        schedule=replace(schedule, steps=config.reverse_steps, warmup=reverse_warmup),
        steps_option="reverse_steps",
        dropout=halve_dropout(config.dropout),
        inherited_from=config.init,
        is_reverse=True,
    )
    earlier = []
    steps, continues = config.meta_steps, config.meta_start == "continue"
    if config.pretrained is not None and config.init is None:  # so that fine-tuning does no harm
        once = replace(schedule, steps=1)
        earlier.append(replace(nll, name="original", title="original", method=None, schedule=once))
    has_stage_1 = config.base_steps > 0 or config.init is not None
    if has_stage_1:
        base = replace(
            nll,
            title="stage 1",
            schedule=replace(schedule, later_steps=steps if continues else 0),
            steps_option="base_steps",
            inherited_from=config.init,
            source_perturbation_rate=config.base_slip_rate,
            dependencies=() if config.monolingual is None else ("reverse",),
        )
        earlier.append(base)
    restarted = _restart_schedule(config)
    meta = replace(
        nll,
        name="meta",
        title=f"stage 2 ({config.method})",
        method=config.method,
        schedule=replace(schedule, steps=steps, offset=schedule.steps) if continues else restarted,
        steps_option="meta_steps",
        dropout=config.meta_dropout,
        initial_stage="base" if has_stage_1 else None,
        continues=continues,
        teacher=earlier[-1].name if earlier else None,
        paraphrase_perturbation_rate=config.slip_rate,
        dependencies=("base", "reverse"),
    )
    return [reverse, *earlier, meta]
