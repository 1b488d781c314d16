"""Runs methods × seeds. Those that differ only in stage 2 share stage 1 and the paraphrases."""

import fcntl
import filecmp
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from conmt_fast.config.defaults import CorpusSize, DefaultsContext, is_baseline_run, resolve_config
from conmt_fast.config.options import (
    REVERSE_SAMPLERS,
    MethodOptions,
    SamplingOptions,
    ScoringOptions,
    SearchOptions,
    Stage2Options,
    TrainConfig,
)
from conmt_fast.evaluation.study_results import RunResult
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.opening import open_run
from conmt_fast.pipeline.paraphrases import (
    complete_paraphrases,
    create_pool_builder,
    find_used_pairs,
)
from conmt_fast.pipeline.plan import build_plan
from conmt_fast.pipeline.run_directory import RunDirectory, find_run
from conmt_fast.pipeline.runner import run_plan
from conmt_fast.pipeline.stages import ensure_reverse_model
from conmt_fast.pipeline.study_scoring import StudyTestSet, compute_digest, score_run
from conmt_fast.pipeline.study_timing import (
    compute_training_seconds,
    read_overhead,
    record_overhead,
    write_overhead,
)
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import copy_file
from conmt_fast.training.methods import get_method

_STAGE_2_DEFAULTS: dict[str, Any] = {
    option.name: option.default
    for option in (*fields(Stage2Options), *fields(MethodOptions))
    if option.name != "init"
}
_SAMPLING_OPTIONS = {"equivalents", *(option.name for option in fields(SamplingOptions))}


def _get_directory_name(variant: str) -> str:
    name = re.sub(r"[^\w.]+", "-", variant).strip("-.")
    return name if name == variant else f"{name[:60]}-{compute_digest(variant)}"


def _has_initial_stage(options: TrainConfig) -> bool:
    """The stages of a plan do not depend on the size of the corpus."""
    context = DefaultsContext(CorpusSize(1, 1), get_method(options.method).defaults)
    return any(spec.initial_stage for spec in build_plan(resolve_config(options, context)).values())


def _is_stage_1_independent(options: TrainConfig) -> bool:
    """Return False if the steps or the learning rates of stage 1 depend on stage 2."""
    return not (
        is_baseline_run(options, get_method(options.method).defaults)
        or options.time_budget is not None
        or (options.meta_start == "continue" and options.schedule == "linear")
    )


def _is_finished(run: RunDirectory) -> bool:
    return "final_stage" in run.read_metadata()


@contextmanager
def _wait_for_run(options: TrainConfig) -> Iterator[None]:
    """Keep the study's other processes from the run, where `open_run` would make them fail.

    A process takes a variant's lock before that of the shared stage 1, so none can deadlock.
    """
    path = Path(options.out or "")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        with suppress(OSError):  # `open_run` reports a file system that has no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info(f"study: waiting for the process that is writing {path}")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _train_run(context: RunContext) -> None:
    with nullcontext() if _is_finished(context.run) else record_overhead(context.run, "plan"):
        run_plan(context)


def _warn_of_stale_stage_1(run: RunDirectory, parent: RunDirectory) -> None:
    """Raising the common step counts extends the shared stage 1, but no run's copy of it."""
    weights, parent_weights = (r.get_checkpoints("base").final for r in (run, parent))
    with suppress(FileNotFoundError):
        if not filecmp.cmp(weights, parent_weights, shallow=False):
            logger.warning(
                f"{run.path} started from a shorter stage 1 than {parent.path} has now; "
                "delete it to train it from the current one"
            )


def _share_reverse_model(shared: TrainConfig) -> None:
    with _wait_for_run(shared), open_run(shared) as parent:
        if not parent.run.get_checkpoints(parent.plan.reverse.name).final.exists():
            with record_overhead(parent.run, "reverse"):
                ensure_reverse_model(parent)


def _share_paraphrases(context: RunContext, shared: TrainConfig) -> None:
    """Copy the shared paraphrases, and charge the run for the fraction of them that it reads."""
    pair_mask = find_used_pairs(context, [*context.plan.values()][-1])
    with _wait_for_run(shared), open_run(shared) as parent:
        builder, path = create_pool_builder(parent), parent.run.paraphrases
        if not path.exists() or (pair_mask & builder.find_missing(path)).any():
            with record_overhead(parent.run, "paraphrases"):
                complete_paraphrases(parent, pair_mask)
        fraction = int(pair_mask.sum()) / max(int((~builder.find_missing(path)).sum()), 1)
        seconds = fraction * read_overhead(parent.run, "paraphrases")
        write_overhead(context.run, "paraphrases", seconds)
        copy_file(path, context.run.paraphrases)


@dataclass
class Study:
    common: TrainConfig
    test_sets: dict[str, StudyTestSet]
    scoring: ScoringOptions
    search: SearchOptions

    def run(
        self, variants: dict[str, TrainConfig], seeds: list[int]
    ) -> dict[str, dict[int, RunResult]]:
        """Return the results by variant, and then by seed."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("a study runs in one process; start one for each seed, not torchrun")
        results: dict[str, dict[int, RunResult]] = {name: {} for name in variants}
        for seed in seeds:
            root = Path(self.common.out or "") / f"seed-{seed}"
            shared = replace(self.common, **_STAGE_2_DEFAULTS, seed=seed, out=str(root / "stage-1"))
            for name, options in variants.items():
                logger.info(f"study: seed {seed}, {name}")
                changed = {k for k, v in asdict(options).items() if v != getattr(self.common, k)}
                options = replace(options, seed=seed, out=str(root / _get_directory_name(name)))
                with _wait_for_run(options):
                    results[name][seed] = self._run_variant(options, changed, shared)
        return results

    def _choose_init(
        self, options: TrainConfig, changed: set[str], shared: TrainConfig
    ) -> str | None:
        """Return the path of the shared stage 1 if the variant starts from it, or else its own."""
        run = find_run(options.out)
        if run and run.has_results():  # a started run keeps its stage 1
            stored = run.read_config().init
            is_shared = stored and Path(stored).parts[-2:] == Path(shared.out or "").parts[-2:]
            if is_shared and not _is_stage_1_independent(options):
                logger.warning(
                    f"{run.path} keeps the shared stage 1 from which it started; "
                    "delete it to train it with a stage 1 of its own"
                )
            return stored if is_shared else options.init
        if not changed <= {*_STAGE_2_DEFAULTS, *_SAMPLING_OPTIONS}:
            return options.init
        can_share = _is_stage_1_independent(options) and _has_initial_stage(shared)
        return shared.out if can_share else options.init

    def _run_variant(
        self, options: TrainConfig, changed: set[str], shared: TrainConfig
    ) -> RunResult:
        """`changed` names the options in which the variant differs from the common ones."""
        init = self._choose_init(options, changed, shared)
        shares_stage_1 = init != options.init
        shared = replace(shared, meta_steps=0)
        if shares_stage_1:
            with _wait_for_run(shared), open_run(shared) as parent:
                _train_run(parent)
            _warn_of_stale_stage_1(RunDirectory(options.out or ""), parent.run)
        with open_run(replace(options, init=init)) as context:
            run, config = context.run, context.config
            needs_pool = get_method(options.method).get_requirements(options).needs_pool
            needs_pool = needs_pool and config.meta_steps > 0
            samples_in_reverse = needs_pool and config.sampler in REVERSE_SAMPLERS
            if shares_stage_1 and needs_pool and not run.paraphrases.exists():
                if not changed & _SAMPLING_OPTIONS:
                    _share_paraphrases(context, shared)
                elif samples_in_reverse:
                    _share_reverse_model(shared)
            _train_run(context)
            scores = score_run(context, self.test_sets, self.scoring, self.search)
        inits = shared.out if shares_stage_1 else None, options.init
        ancestors = list(filter(None, map(find_run, inits)))
        uses_reverse = samples_in_reverse or config.monolingual is not None
        seconds = compute_training_seconds(run, ancestors, context.plan, uses_reverse)
        return RunResult(scores, run.read_metadata()["final_stage"], seconds, str(run.path))
