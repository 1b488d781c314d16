"""Generates paraphrases with a run's models: for training, for `augment`, and of test sentences."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from conmt_fast.augmentation.pool import PoolBuilder, Sampler, is_pool_complete
from conmt_fast.augmentation.quality import describe_paraphrases
from conmt_fast.augmentation.samplers import create_samplers
from conmt_fast.config.options import (
    BUILT_IN_SAMPLERS,
    REVERSE_SAMPLERS,
    DeviceOptions,
    SearchOptions,
)
from conmt_fast.config.resolved import BatchConfig, SamplerConfig
from conmt_fast.data.corpus import ParaphrasePool
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.tokenizers.base import SOURCE, TARGET
from conmt_fast.pipeline.context import RunContext
from conmt_fast.pipeline.opening import reopen_run
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.pipeline.stages import ensure_reverse_model
from conmt_fast.pipeline.synthetic import build_training_mixture
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.distributed import all_gather, run_on_main_rank
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import write_lines
from conmt_fast.runtime.seeding import create_numpy_rng, seed_torch
from conmt_fast.text.normalization import normalize_text
from conmt_fast.training.trainer import create_batch_sampler

_MAX_DESCRIBED_PAIRS = 500


def create_pool_builder(context: RunContext) -> PoolBuilder:
    config = context.config
    return PoolBuilder(context.dataset, config.pool_size, config.max_length, config.seed)


def load_samplers(context: RunContext, config: SamplerConfig | None = None) -> list[Sampler]:
    """Train the reverse model first, if the samplers need one."""
    config = config or context.config.get_group(SamplerConfig)
    if config.sampler in REVERSE_SAMPLERS:
        ensure_reverse_model(context)
    load_forward, load_reverse = (
        partial(context.load_stage_translator, spec, SearchOptions(beam=1))
        for spec in (context.plan.reference, context.plan.reverse)
    )
    return create_samplers(context.dataset, config, load_forward, load_reverse)


def find_used_pairs(context: RunContext, spec: StageSpec) -> np.ndarray:
    """Return a mask of the training pairs that the stage reads."""
    mixture = build_training_mixture(context)
    sampler = create_batch_sampler(spec.name, mixture, context.config.get_group(BatchConfig))
    reads_all = spec.schedule.steps >= sampler.steps_per_epoch
    is_used = np.full(len(mixture.target_lengths), reads_all)
    for step in range(0 if reads_all else spec.schedule.steps):
        is_used[sampler[step]] = True
    return is_used[: len(context.dataset.pair_lines)]  # synthetic pairs come last


def load_pool(context: RunContext, spec: StageSpec) -> ParaphrasePool:
    complete_paraphrases(context, find_used_pairs(context, spec))
    return create_pool_builder(context).load_encoded(context.run.paraphrases)


def complete_paraphrases(context: RunContext, pair_mask: np.ndarray) -> None:
    """Add the paraphrases of the pairs in `pair_mask` to the run's."""
    path, builder = context.run.paraphrases, create_pool_builder(context)

    def read_known() -> Iterator[list[str]]:
        return builder.read_paraphrases(path) if path.exists() else builder.read_user_paraphrases()

    # The first pass may reuse the shards of a killed job that needed other pairs.
    for _ in range(2):
        missing = pair_mask & builder.find_missing(path)
        if not missing.any() and run_on_main_rank(path.exists):
            return
        run_on_main_rank(builder.invalidate_encoded)
        _write_paraphrases(context, path, read_known, missing)


def _write_paraphrases(
    context: RunContext, path: Path, read_known: Callable[[], Iterator[list[str]]], mask: np.ndarray
) -> None:
    builder = create_pool_builder(context)
    needs_sampler = run_on_main_rank(lambda: builder.needs_sampler(read_known(), mask))
    samplers = load_samplers(context) if needs_sampler else []
    pairs = f"{mask.sum():,} pairs"
    if not mask.all():
        pairs = f"the {mask.sum():,} pairs, of {len(mask):,}, that are read and have none yet"
    logger.info(f"paraphrases: {builder.pool_size} for each of {pairs}")
    builder.write_paraphrases(path, read_known(), mask, samplers)


def _sample_evenly(mask: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(mask)
    return indices[:: max(math.ceil(len(indices) / _MAX_DESCRIBED_PAIRS), 1)]


def augment_run(
    run: RunDirectory, overrides: dict, device: DeviceOptions, output: Path | None
) -> str:
    """Describe the run's paraphrases, and write all of them to `output`.

    With `overrides` of the sampling options, new ones are generated, and the run keeps its own.
    """
    config = replace(run.read_config(), **overrides)
    with reopen_run(run, config, device) as context, ExitStack() as stack:
        builder = create_pool_builder(context)
        all_pairs = np.ones(len(context.dataset.pair_lines), dtype=bool)
        path: Path | None = run.paraphrases

        def is_stored() -> bool:
            return run.paraphrases.exists() and (output is None or is_pool_complete(run.data))

        def create_temporary_path() -> Path:  # in the run's directory, which every rank can read
            directory = stack.enter_context(TemporaryDirectory(prefix=".trial-", dir=run.path))
            return Path(directory) / run.paraphrases.name

        if overrides or not run_on_main_rank(is_stored):
            # The directory may be someone else's, so its config alone must run no code.
            if config.sampler not in BUILT_IN_SAMPLERS and "sampler" not in overrides:
                raise UserError(
                    f"{run.path} names the code {config.sampler}; to run it, give --sampler"
                )
            run_on_main_rank(lambda: stack.enter_context(run.acquire_lock()))
            if output is None:
                path = None
            elif overrides:
                path = run_on_main_rank(create_temporary_path)
                _write_paraphrases(context, path, builder.read_user_paraphrases, all_pairs)
            else:
                complete_paraphrases(context, all_pairs)
        if path is None:
            indices = _sample_evenly(all_pairs)
            given = list(builder.select_pairs(builder.read_user_paraphrases(), indices))
            groups = builder.complete_groups(indices, given, load_samplers(context), 0)
        else:
            if output is not None:
                run_on_main_rank(lambda: write_lines(output, read_lines(path)))
            stored = builder.select_pairs(builder.read_paraphrases(path), np.flatnonzero(all_pairs))
            indices = _sample_evenly(np.fromiter(map(len, stored), int) >= builder.pool_size)
            if not len(indices):
                raise UserError(f"{run.path} has needed no paraphrases yet; --output makes them")
            groups = list(builder.select_pairs(builder.read_paraphrases(path), indices))
        all_gather(None)  # every rank has read the temporary file
        translator = context.load_stage_translator(context.plan.reference, SearchOptions())
        sources, targets = (builder.decode_sentences(side, indices) for side in (SOURCE, TARGET))
        return describe_paraphrases(sources, targets, groups, translator, config.target_lang)


def paraphrase_sources(
    run: RunDirectory, sources: Sequence[str], device: DeviceOptions
) -> list[str]:
    """Return a paraphrase of each source, made from its translation so that no reference leaks."""
    with reopen_run(run, run.read_config(), device) as context:
        if not run.get_checkpoints(context.plan.reverse.name).final.exists():
            logger.info(f"{run.path} has no reverse model to paraphrase with; training one, once")
            with run.acquire_lock():
                ensure_reverse_model(context)
        config = context.config.get_group(SamplerConfig)
        if config.sampler not in REVERSE_SAMPLERS:  # a stored config must run no code
            logger.info(f"paraphrasing by {REVERSE_SAMPLERS[0]}, not by the run's {config.sampler}")
            config = replace(config, sampler=REVERSE_SAMPLERS[0])
        # The samples are ranked, but none is dropped.
        config = replace(config, tolerance=sys.float_info.max, candidates=max(config.candidates, 4))
        translator = context.load_stage_translator(context.plan.reference, SearchOptions())
        targets = list(translator.translate(sources))
        seed_torch("rewording")
        sampler = load_samplers(context, config)[0]
        groups = sampler(list(sources), targets, [1] * len(sources), create_numpy_rng("rewording"))
    pairs = zip(sources, groups, strict=True)
    return [normalize_text(group[0]) if source and group else source for source, group in pairs]
