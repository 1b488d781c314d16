"""What may change when a run resumes: the hardware, the micro-batch size and the step counts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

from conmt_fast.config.defaults import choose_step_counts
from conmt_fast.config.options import DeviceOptions, LoopOptions, TrainConfig
from conmt_fast.config.parsing import COLUMN_OPTIONS, format_flag
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.models.weights import read_saved_step
from conmt_fast.pipeline.plan import StagePlan, StageSpec, build_plan
from conmt_fast.pipeline.preparation import get_defaults_context
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime import distributed
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import CorruptFileError, UserError
from conmt_fast.runtime.files import copy_file

RESUMABLE_OPTIONS = [option.name for option in (*fields(DeviceOptions), *fields(LoopOptions))]
_STEP_OPTIONS = ("max_steps", "base_steps", "reverse_steps", "meta_steps")
_MICRO_BATCH_OPTIONS = ("batch_tokens", "accumulate")
_FILE_OPTIONS = ("train", "valid", "equivalents", "monolingual", "vocab", "source_text", "typed")


def get_resume_fingerprint(options: TrainConfig, digests: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that bind a run, as JSON values. Files count by their `digests`."""
    values = {k: value for k, value in asdict(options).items() if k not in RESUMABLE_OPTIONS}
    return json.loads(json.dumps({**values, **digests}))


def resume_config(
    run: RunDirectory, options: TrainConfig, requested: dict[str, Any]
) -> ResolvedConfig:
    """Return the stored config with the allowed changes of the fingerprint `requested`."""
    stored, config = run.read_metadata()["request"], run.read_config()
    # A run that started before an option existed has left it at its default.
    original = get_resume_fingerprint(TrainConfig(), {}) | stored
    resolved = get_resume_fingerprint(config, {})
    # Naming the value to which an unset option resolved is no change.
    changed = [
        k for k, v in requested.items() if v != original[k] and (v is None or v != resolved[k])
    ]
    batch_tokens = options.batch_tokens or config.batch_tokens
    micro_batch_count = options.accumulate * distributed.get_world_size()
    keeps_size = abs(micro_batch_count * batch_tokens - config.update_tokens) < micro_batch_count
    for name in sorted(changed, key=_MICRO_BATCH_OPTIONS.__contains__):
        if name in COLUMN_OPTIONS:  # the digests of the data show what they selected
            continue
        if name in _STEP_OPTIONS or (name in _MICRO_BATCH_OPTIONS and keeps_size):
            continue
        old, new = ("unset" if v is None else v for v in (original[name], requested[name]))
        flag = format_flag(name)
        change = f"other {flag} data" if name in _FILE_OPTIONS else f"{flag} {old}, not {new}"
        remedy = "undo that, or choose another --out"
        if name in _MICRO_BATCH_OPTIONS:
            remedy = f"keep --batch-tokens × --accumulate × ranks at {config.update_tokens}"
        raise UserError(f"{run.path} was started with {change}; {remedy}")
    if any(name in _STEP_OPTIONS for name in changed):
        config = _change_step_counts(run, config, options)
        run.write_config(config)
        run.update_metadata(request=stored | {name: requested[name] for name in _STEP_OPTIONS})
    return replace(config, batch_tokens=batch_tokens)


def _change_step_counts(
    run: RunDirectory, config: ResolvedConfig, options: TrainConfig
) -> ResolvedConfig:
    """Return `config` with the steps of `options`. No update is undone."""
    plan = build_plan(config)
    requested = {name: getattr(options, name) for name in (*_STEP_OPTIONS, "warmup")}
    if config.init is not None and config.meta_start == "continue":  # these are that run's
        del requested["base_steps"], requested["warmup"]
    if config.base_steps == 0 and options.base_steps is None:
        requested["base_steps"] = 0
    context = get_defaults_context(run, config)
    steps = choose_step_counts(
        replace(config.to_options(), **requested), context, config.update_tokens
    )
    config = replace(config, max_steps=options.max_steps, **steps._asdict())
    if build_plan(config).keys() != plan.keys():
        raise UserError(f"{run.path} cannot gain or lose its stage 1; choose another --out")
    extended = []
    minimum_steps: dict[str, Any] = {}
    for spec in plan.values():
        if spec.steps_option is None:
            continue
        old_steps, new_steps = spec.schedule.steps, getattr(config, spec.steps_option)
        if _is_finished(run, spec):
            minimum_steps[spec.steps_option] = max(old_steps, new_steps)
            if new_steps > old_steps and _can_extend(run, plan, spec):
                extended.append(spec)
        elif new_steps <= old_steps and 0 < new_steps < (taken := _read_steps_taken(run, spec)):
            logger.info(f"{spec.name}: it has taken {taken:,} updates already, and ends with them")
            minimum_steps[spec.steps_option] = taken
    if extended:
        _supersede_results(run, plan, extended)
    return replace(config, **minimum_steps)


def _is_finished(run: RunDirectory, spec: StageSpec) -> bool:
    is_complete = "final_stage" in run.read_metadata()
    return run.get_checkpoints(spec.name).final.exists() or (is_complete and not spec.is_reverse)


def _read_steps_taken(run: RunDirectory, spec: StageSpec) -> int:
    files = run.get_checkpoints(spec.name)
    for path in (files.last, files.previous):
        with suppress(CorruptFileError):
            return read_saved_step(path) or 0
    return 0


def _can_extend(run: RunDirectory, plan: StagePlan, spec: StageSpec) -> bool:
    if run.get_checkpoints(spec.name).get_latest().exists():
        return True
    if spec.inherited_from is not None:
        return False
    if spec.schedule.steps == 0 and run.get_checkpoints(plan.reference.name).final.exists():
        return True  # it was skipped
    raise UserError(
        f"the checkpoints of stage {spec.name} in {run.path} are gone, so it cannot take more "
        f"steps; train into another --out with --init {run.path}"
    )


def _supersede_results(run: RunDirectory, plan: StagePlan, extended: list[StageSpec]) -> None:
    """Move the `extended` stages' final weights, and all derived from them, to `superseded`."""
    names = {spec.name for spec in extended}
    dependents = [spec for spec in plan.values() if names.intersection(spec.dependencies)]
    stale = [run.model, run.corrector, run.scores, run.transformers_export]
    stale += [run.get_checkpoints(spec.name).directory for spec in reversed(dependents)]
    if dependents:
        stale += [*_list_marked_files(run, "pool"), run.paraphrases, run.paraphrase_shards]
    if any(spec.is_reverse for spec in extended):
        stale += _list_marked_files(run, "back-translated")
    stale += [run.get_checkpoints(name).final for name in names]
    directory = next(path for n in count(1) if not (path := run.superseded / str(n)).exists())
    for path in filter(Path.exists, (run.config_file, run.metrics)):
        copy_file(path, directory / path.name)
    for path in filter(Path.exists, stale):
        destination = directory / path.relative_to(run.path)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.replace(destination)
    run.update_metadata(final_stage=None)
    logger.info(f"training continues; the results of the shorter run are in {directory}")


def _list_marked_files(run: RunDirectory, name: str) -> list[Path]:
    """Return `name.*` with the .done marker first, so that it never outlives any of its data."""
    return sorted(run.data.glob(f"{name}.*"), key=lambda path: path.suffix != ".done")
