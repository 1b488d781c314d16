"""Fits a run's step counts to `--time-budget`, from one measurement of its speed."""

import re
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conmt_fast.config.defaults import CorpusSize, resolve_config
from conmt_fast.config.options import (
    JOB_OPTIONS,
    REVERSE_SAMPLERS,
    MixingOptions,
    SearchOptions,
    TrainConfig,
)
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.plan import StageSpec, build_plan
from conmt_fast.pipeline.preparation import get_defaults_context, store_config
from conmt_fast.pipeline.self_distillation import add_zero_states, count_teacher_tokens
from conmt_fast.pipeline.stages import create_trainer
from conmt_fast.runtime import distributed
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.loop import get_validation_interval
from conmt_fast.training.methods import get_method

_DURATION = re.compile(r"(\d+(?:\.\d*)?) *([dhms])(?:ays?|ours?|in(?:ute)?s?|ec(?:ond)?s?)? *")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MEASURED_STEPS = range(1, 5)  # they are repeated, so that a GPU replays their graphs
_MEASURING_FRACTION = 0.005  # of the budget, for each method
_MAX_MEASURING_SECONDS = 20
_SEARCH_COST = 0.6  # of generating a hypothesis's token, relative to training on a token
_TEACHER_COST = 1.0  # of a token's translation and state, likewise
_TRANSLATIONS_PER_STAGE = 4  # of the validation text, to select its weights and to score them
_SCALE_RANGE = 1e-6, 1e4


class _Speed(NamedTuple):
    update_seconds: float
    validation_seconds: float


def parse_duration(text: str) -> float:
    """Return the seconds of a duration such as `90s`, `30m` or `1h30m`."""
    normalized = text.strip().lower()
    seconds = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _DURATION.findall(normalized))
    if _DURATION.sub("", normalized) or not seconds:
        raise UserError(f"--time-budget is {text!r}; write a duration such as 90s, 30m or 1h30m")
    return seconds


def _measure_speed(context: RunContext, spec: StageSpec, min_seconds: float) -> _Speed:
    """Train a temporary model. Every rank takes the same steps, and gets rank 0's result."""
    dataset = context.dataset
    train = dataset.get_train_corpora(dataset.train, context.config.get_group(MixingOptions))
    if get_method(str(spec.method)).get_requirements(spec.method_config).teacher_states:
        train = [WeightedCorpus(add_zero_states(context, dataset.train))]
    data = CorpusMixture(*train), CorpusMixture(*dataset.get_valid_corpora())
    trainer = create_trainer(context, replace(spec, initial_stage=None, teacher=None), *data)

    def run_updates() -> None:
        for step in _MEASURED_STEPS:
            metrics, _ = trainer.update(step)
        metrics.values.cpu()  # waits for the device

    for _ in range(1 + context.hardware.cuda_graphs):
        run_updates()
    start_time, step_count = time.perf_counter(), 0
    while distributed.all_reduce_max(
        not step_count or time.perf_counter() < start_time + min_seconds
    ):
        run_updates()
        step_count += len(_MEASURED_STEPS)
    end_time = time.perf_counter()
    trainer.validate()
    speed = _Speed((end_time - start_time) / step_count, time.perf_counter() - end_time)
    return distributed.all_gather(speed)[0]


def _predict_seconds(
    config: ResolvedConfig, size: CorpusSize, valid_tokens: int, speeds: dict[str, _Speed]
) -> float:
    plan, beam_size = build_plan(config), SearchOptions.beam
    stages = [spec for spec in plan.candidates if spec.method and not spec.inherited_from]
    hypothesis_tokens = len(plan.candidates) * _TRANSLATIONS_PER_STAGE * beam_size * valid_tokens
    hypothesis_tokens += beam_size * (
        size.monolingual_tokens + size.target_tokens * bool(config.distil)
    )
    paraphrased_tokens = sum(
        min(spec.schedule.steps * config.update_tokens, size.target_tokens)
        for spec in stages
        if config.sampler in REVERSE_SAMPLERS
        and get_method(str(spec.method)).get_requirements(spec.method_config).needs_pool
    )
    hypothesis_tokens += config.candidates * paraphrased_tokens
    if paraphrased_tokens or size.monolingual_tokens:
        stages.append(plan.reverse)
    token_seconds = min(speed.update_seconds for speed in speeds.values()) / config.update_tokens
    seconds = _SEARCH_COST * hypothesis_tokens * token_seconds
    if config.source_text is not None:
        seconds += _TEACHER_COST * count_teacher_tokens(config, size.target_tokens) * token_seconds
    for spec in stages:
        steps, speed = spec.schedule.steps, speeds[str(spec.method)]
        interval = config.valid_every or get_validation_interval(steps)
        seconds += steps * speed.update_seconds
        seconds += (steps / interval + config.average + 1) * speed.validation_seconds
    return seconds


def fit_time_budget(context: RunContext, options: TrainConfig, start_time: float) -> ResolvedConfig:
    """Scale the default schedule to what is left of the budget, and store the resulting config.

    `options` are those that the new run was resolved from. `start_time` is of `time.monotonic`.
    """
    defaults, world_size = get_defaults_context(context.run, options), distributed.get_world_size()
    budget = parse_duration(str(options.time_budget))

    def resolve(scale: float) -> ResolvedConfig:
        return resolve_config(options, defaults._replace(schedule_scale=scale), world_size)

    low, high = _SCALE_RANGE
    if resolve(low) == resolve(high):  # the user has set every step count
        return context.config
    min_seconds = min(_MEASURING_FRACTION * budget, _MAX_MEASURING_SECONDS)
    # A forward stage comes last, and so stands for its method.
    stages = [spec for spec in context.plan.values() if spec.schedule.steps]
    specs = {spec.method: spec for spec in stages}
    speeds = {
        method: _measure_speed(context, replace(spec, is_reverse=False), min_seconds)
        for method, spec in specs.items()
        if method is not None
    }
    valid_tokens = len(context.dataset.valid.target.ids)
    predict = partial(
        _predict_seconds, size=defaults.size, valid_tokens=valid_tokens, speeds=speeds
    )
    remaining = distributed.all_gather(budget - (time.monotonic() - start_time))[0]
    if (minimum := predict(resolve(low))) > remaining:
        raise UserError(
            f"--time-budget {options.time_budget} is too short: preparation, validation and any "
            f"fixed steps take about {budget - remaining + minimum:.0f} s; raise it"
        )

    def find_scale() -> float:
        low, high = _SCALE_RANGE
        while high > 1.0001 * low:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if predict(resolve(middle)) <= remaining else (low, middle)
        return low

    # The time jumps where the default sampler changes, so the scale is fitted again with it fixed.
    options = replace(options, sampler=resolve(find_scale()).sampler)
    scale = find_scale()
    times = (f"{speed.update_seconds * 1000:.3g} ms for {name}" for name, speed in speeds.items())
    logger.info(f"time budget: an update takes {' and '.join(times)}")
    config = distributed.run_on_main_rank(lambda: store_config(context.run, options, scale))
    return replace(config, **{name: getattr(context.config, name) for name in JOB_OPTIONS})
