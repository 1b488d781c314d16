"""Validates the user's options, and then starts a run or resumes the one in `--out`."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from conmt_fast.augmentation.samplers import import_sampler
from conmt_fast.config.devices import resolve_hardware, use_hardware
from conmt_fast.config.options import (
    BUILT_IN_SAMPLERS,
    SOURCE_TEXT_METHOD,
    DeviceOptions,
    TrainConfig,
    list_input_files,
)
from conmt_fast.config.parsing import format_flag, is_set
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.languages import is_same_language
from conmt_fast.data.readers.corpora import fill_languages, group_corpus_files
from conmt_fast.data.statistics import scan_inputs
from conmt_fast.pipeline.context import RunContext, validate_pretrained_name
from conmt_fast.pipeline.inheritance import inherit_options
from conmt_fast.pipeline.migrations import match_stored_digests
from conmt_fast.pipeline.outputs import find_owning_run, validate_output
from conmt_fast.pipeline.preparation import add_example_corpus, start_run, store_config
from conmt_fast.pipeline.resuming import RESUMABLE_OPTIONS, get_resume_fingerprint, resume_config
from conmt_fast.pipeline.run_directory import RunDirectory, find_run
from conmt_fast.pipeline.time_budget import fit_time_budget, parse_duration
from conmt_fast.runtime import distributed
from conmt_fast.runtime.errors import UserError, import_extra, import_transformers
from conmt_fast.training.methods import get_method

_BUILT_IN_MODEL_OPTIONS = ("arch", "width", "decoder", "vocab", "vocab_size", "tag_synthetic")
_PARALLEL_TEXT_OPTIONS = (
    *("method", "equivalents", "monolingual", "distil", "base_steps", "copy_share", "meta_start"),
)


def validate_corpora(options: TrainConfig) -> None:
    input_count = sum(map(bool, (options.train, options.source_text, options.example)))
    if input_count != 1 or (options.example and options.valid):
        raise UserError("give either --train SRC TGT, --source-text FILE or --example")
    if len(options.typed) not in (0, 2):
        raise UserError("--typed takes two files: the lines as typed, and then as corrected")
    corpus_count = len(group_corpus_files(options.train)) or 1
    if options.source_lang is not None and len(options.source_lang.split(",")) != corpus_count:
        raise UserError("--source-lang must name a language for each corpus, such as de,fr,cs")
    if "," in (options.target_lang or ""):
        raise UserError("--target-lang takes one language; train a run for each")
    for name in ("monolingual", "pretrained"):
        if corpus_count > 1 and is_set(options, name):
            raise UserError(f"{format_flag(name)} takes one corpus; join or drop the others")


def _validate_model(options: TrainConfig) -> None:
    if options.pretrained is not None:
        import_transformers()
        if options.lora is not None:
            import_extra("peft", "lora")
        for name in _BUILT_IN_MODEL_OPTIONS:
            if is_set(options, name):
                raise UserError(f"{format_flag(name)} does not apply to --pretrained; leave it out")
    elif options.lora is not None and options.init is None:
        raise UserError("--lora adapts a trained model; add --pretrained, or leave it out")
    if options.arch == "deep" and options.norm == "post":
        raise UserError("--arch deep is pre-norm; leave out --norm post")
    if options.width is not None and options.width % 32 != 0:
        raise UserError(f"--width ({options.width}) must be a multiple of 32")


def _validate_source_text(options: TrainConfig) -> None:
    if options.source_text is None:
        if options.method == SOURCE_TEXT_METHOD:
            raise UserError(f"--method {options.method} needs --source-text in place of --train")
        return
    if options.pretrained is None and options.init is None:
        raise UserError("--source-text improves a trained model; add --pretrained or --init")
    if is_set(options, "decoder"):
        raise UserError(f"--source-text cannot train a {options.decoder} model; use --train")
    if options.meta_steps == 0 or options.slip_rate == 0:
        raise UserError("--source-text needs --meta-steps and --slip-rate above 0; raise them")
    for name in _PARALLEL_TEXT_OPTIONS:
        if is_set(options, name) and getattr(options, name) not in (0, SOURCE_TEXT_METHOD):
            raise UserError(f"{format_flag(name)} does not apply to --source-text; leave it out")


def _validate_training(options: TrainConfig) -> None:
    if options.sampler is not None and options.sampler not in BUILT_IN_SAMPLERS:
        import_sampler(options.sampler)
    if options.time_budget is not None:
        parse_duration(options.time_budget)
    if options.tensorboard:
        import_extra("torch.utils.tensorboard", "tensorboard")
    requirements = get_method(options.method).get_requirements(options)
    if options.kl_weight == 0 and not requirements.reconstruction:
        raise UserError("--kl-weight 0 leaves no consistency term; raise it, or --sentence-weight")
    if options.sampler == "slips" and options.slip_rate == 0:
        raise UserError("--sampler slips has nothing to draw at --slip-rate 0; raise it")
    if options.equivalent_cutoff and options.sentence_weight:
        raise UserError(
            f"--equivalent-cutoff ({options.equivalent_cutoff}) must be 0 when --sentence-weight "
            f"({options.sentence_weight}) is positive"
        )
    if options.base_steps != 0 or options.init is not None:
        return
    if options.meta_steps == 0:
        raise UserError("--base-steps 0 and --meta-steps 0 leave nothing to train; raise one")
    flags = {"--meta-start continue": options.meta_start == "continue"}
    if options.pretrained is None:  # a pretrained original serves as stage 1
        flags["--teacher base"] = options.teacher == "base"
        flags["--sampler paper"] = options.sampler == "paper"
        flags["--tolerance"] = options.tolerance not in (None, math.inf)
    for flag in filter(flags.get, flags):
        raise UserError(f"{flag} needs a stage 1; leave it out, or raise --base-steps")


def _validate_distillation(options: TrainConfig, name: str) -> None:
    teacher = find_run(name)
    if teacher is None:
        return validate_pretrained_name(name)
    teacher.find_weights("final")
    actual, expected = teacher.read_config().target_lang, fill_languages(options).target_lang
    if actual and expected and not is_same_language(actual, expected):
        raise UserError(
            f"--distil {name} writes {actual}, and this run {expected}; "
            "name a run of the same direction"
        )


def _validate_paths(run: RunDirectory, options: TrainConfig, is_started: bool) -> None:
    """The run must overwrite no other run, and none of its own inputs."""
    validate_output(run.path, "--out")
    if is_started:
        if options.example != run.read_config().example:
            raise UserError(f"{run.path} was started with other data; choose another --out")
        if not run.data.is_dir():
            raise UserError(
                f"{run.data} is gone, so the run cannot resume; "
                f"train into another --out, with --init {run.path} to start from its model"
            )
        return
    for name in filter(None, [*list_input_files(options), options.pretrained]):
        owner = find_owning_run(name)
        is_inside = owner is not None and owner.path.resolve() == run.path.resolve()
        if is_inside and not Path(name).resolve().is_relative_to(run.example.resolve()):
            raise UserError(f"{name} would be overwritten by the run; choose another --out")


def _start_or_resume(
    run: RunDirectory, options: TrainConfig, stack: ExitStack
) -> tuple[ResolvedConfig, TrainConfig | None]:
    """Return the config and, for a new run, the options that it was resolved from.

    All validation comes before anything is written. Until something is trained, the run is new.
    """
    run.validate_writable()
    is_started = run.has_results()
    validate_corpora(options)
    # The other runs that a started run names may be gone by now.
    effective_options = options if is_started else inherit_options(options)
    for validate in (validate_corpora, _validate_source_text, _validate_model, _validate_training):
        validate(effective_options)
    _validate_paths(run, options, is_started)
    if options.example:
        stack.enter_context(run.acquire_lock())
        options = add_example_corpus(options, run)
    statistics = None
    digests = match_stored_digests(options, run.read_metadata()) if is_started else None
    if digests is None:
        statistics = scan_inputs(options)
        digests = statistics.digests
    if options.distil is not None and not is_started:
        _validate_distillation(options, options.distil)
    if not options.example:
        stack.enter_context(run.acquire_lock())

    fingerprint = get_resume_fingerprint(options, digests)
    if statistics is not None and not run.has_results():
        new_options = start_run(run, options, statistics, fingerprint)
        config = store_config(run, new_options, scale=None)
    else:
        new_options, config = None, resume_config(run, options, fingerprint)
    inputs = [str(Path(name).resolve()) for name in list_input_files(options)]
    if inputs != run.read_metadata().get("inputs") and not options.example:
        run.update_metadata(inputs=inputs)
    resumable = {name: getattr(options, name) for name in RESUMABLE_OPTIONS}
    return replace(config, **resumable), new_options


@contextmanager
def open_run(options: TrainConfig) -> Iterator[RunContext]:
    """Yield the run, with its directory locked and its data encoded."""
    start_time = time.monotonic()
    options = replace(options, **asdict(resolve_hardware(options)))
    with distributed.join_process_group(options.device), ExitStack() as stack:
        if options.out is None:
            raise UserError("--out is missing; name a directory for the run")
        run = RunDirectory(options.out)
        config, new_options = distributed.run_on_main_rank(
            lambda: _start_or_resume(run, options, stack)
        )
        if distributed.all_reduce_max(not run.config_file.exists()):
            raise UserError(f"{run.path} is not on every host; choose an --out that they share")
        config = replace(config, device=options.device, kernels=options.kernels)  # of this rank
        with use_hardware(config) as hardware:
            context = RunContext(run, config, hardware)
            if new_options is not None and new_options.time_budget is not None:
                config = fit_time_budget(context, new_options, start_time)
                context = RunContext(run, config, hardware)
            yield context


@contextmanager
def reopen_run(
    run: RunDirectory, config: ResolvedConfig, device: DeviceOptions
) -> Iterator[RunContext]:
    """Yield the run from its stored data, without the user's files or the lock."""
    config = replace(config, out=str(run.path), **asdict(resolve_hardware(device)))
    with distributed.join_process_group(config.device), use_hardware(config) as hardware:
        yield RunContext(run, config, hardware)


def preview_run(options: TrainConfig) -> ResolvedConfig:
    """Resolve the defaults, which follow the encoded corpus, in a temporary directory."""
    with TemporaryDirectory() as directory, open_run(replace(options, out=directory)) as context:
        names = ("out", "equivalents", "device", "precision", "kernels")
        return replace(context.config, **{name: getattr(options, name) for name in names})
