"""What a run takes from the run that `--init` names."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from conmt_fast.config.defaults import fill_unset
from conmt_fast.config.options import PretrainedOptions, TrainConfig
from conmt_fast.config.parsing import format_flag, is_set
from conmt_fast.data.held_out import SourceIndex, TrainingHistory
from conmt_fast.data.languages import is_same_language
from conmt_fast.data.readers.corpora import get_config_languages, group_corpus_files
from conmt_fast.data.statistics import CorpusStatistics
from conmt_fast.data.tokenizers.base import SOURCE, SpecialTokens, Tokenizer
from conmt_fast.data.tokenizers.pretrained import (
    PretrainedSetup,
    PretrainedTokenizer,
    choose_language_tags,
)
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.inference.corrector_files import copy_model
from conmt_fast.models.directions import clear_directions, is_listed
from conmt_fast.models.families import get_family
from conmt_fast.models.pretrained_files import load_family_config, read_directions
from conmt_fast.models.weights import load_tensors
from conmt_fast.pipeline.context import RunContext, load_run_tokenizer
from conmt_fast.pipeline.plan import StageSpec
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import CorruptFileError, UserError

_MODEL_OPTIONS = "arch width norm decoder vocab_size pretrained source_prefix lora"


def inherit_options(options: TrainConfig) -> TrainConfig:
    """Return `options` with the model's options of the run of `--init`, if there is one."""
    if options.init is None:
        return options
    parent = RunDirectory(options.init)
    _find_initial_weights(parent, "base")
    config = parent.read_config()
    inherited = {name: getattr(config, name) for name in _MODEL_OPTIONS.split()}
    conflicts = [k for k, v in inherited.items() if is_set(options, k) and getattr(options, k) != v]
    tokenizer = options.vocab and SentencePieceTokenizer.load(options.vocab)
    if tokenizer and tokenizer.model != parent.tokenizer_file.read_bytes():
        conflicts.append("vocab")
    for name in conflicts:
        raise UserError(f"{format_flag(name)} differs from --init {parent.path}; leave it out")
    options = replace(options, **inherited)
    if options.meta_start == "continue":
        options = fill_unset(options, base_steps=config.base_steps, warmup=config.warmup)
        options = replace(options, optimizer=config.optimizer)  # it takes that run's state
    if options.source_text is not None:
        return _inherit_direction(options, config)
    corpus_count = len((config.source_lang or "").split(","))
    has_no_languages = options.source_lang is None and options.target_lang is None
    if has_no_languages and len(group_corpus_files(options.train)) == corpus_count:
        options = replace(options, source_lang=config.source_lang, target_lang=config.target_lang)
    if config.source_text is not None:  # its rate and its dropout suit no other training
        return options
    return fill_unset(options, dropout=config.dropout, lr=config.lr, optimizer=config.optimizer)


def _inherit_direction(options: TrainConfig, parent: TrainConfig) -> TrainConfig:
    """The parent is the teacher, so it must translate the text's language."""
    for name in ("source_lang", "target_lang"):
        requested, trained = getattr(options, name), getattr(parent, name)
        if (
            requested
            and trained
            and not any(map(partial(is_same_language, requested), trained.split(",")))
        ):
            raise UserError(
                f"--init {options.init} was trained for {trained}, not {requested}; "
                "give --source-text in its source language"
            )
    source_lang = get_config_languages(parent).source
    return fill_unset(options, source_lang=source_lang, target_lang=parent.target_lang)


def _find_initial_weights(parent: RunDirectory, stage: str | None) -> Path:
    """Return the parent's newest weights of `stage`, or else of its final model."""
    paths = parent.list_stage_weights(stage) if stage else []
    return paths[0] if paths else parent.find_weights("final")


def inherit_weights(context: RunContext, spec: StageSpec, parent: RunDirectory) -> bool:
    """Copy the stage's final weights from `parent`. Return False if it has none that fit."""
    final = context.run.get_checkpoints(spec.name).final
    stage = spec.method and spec.name  # a stage that trains nothing is the parent's final model
    if spec.is_reverse:
        weights = parent.get_checkpoints(spec.name).final
        configs = (context.config, parent.read_config()) if weights.exists() else ()
        if len({(config.source_lang, config.target_lang) for config in configs}) != 1:
            return False
    else:
        weights = _find_initial_weights(parent, stage)
    try:
        copy_model(weights, final)
    except FileNotFoundError:  # the parent is training, and has just renamed it
        copy_model(weights := _find_initial_weights(parent, stage), final)
    try:
        load_tensors(final, context.tokenizer)
    except CorruptFileError:
        final.unlink()
        raise CorruptFileError(weights) from None
    logger.info(f"{spec.name}: taken from {weights}")
    return True


def inherit_pretrained(
    options: TrainConfig, parent: RunDirectory, directory: Path
) -> PretrainedSetup:
    """Copy the parent's pretrained model. Its language tags hold unless the languages change."""
    shutil.copytree(parent.pretrained, directory)
    config = parent.read_config()
    tokenizer = cast(PretrainedTokenizer, load_run_tokenizer(parent, config))
    model_config = load_family_config(parent.pretrained, options.max_length)
    family = get_family(model_config.model_type)
    changes = (config.source_lang, options.source_lang), (config.target_lang, options.target_lang)
    if all(new is None or (old and is_same_language(old, new)) for old, new in changes):
        return tokenizer.setup
    languages = options.get_group(PretrainedOptions)
    tags = choose_language_tags(tokenizer.hf_tokenizer, family.task_template, languages)
    if not is_listed(read_directions(directory, tokenizer.hf_tokenizer), languages):
        clear_directions(model_config, tokenizer.hf_tokenizer)
        model_config.save_pretrained(directory)
        tokenizer.hf_tokenizer.save_pretrained(directory)
    return tokenizer.setup._replace(tags=tags)


def _list_ancestor_sources(init: str | None) -> Iterator[tuple[Path, SpecialTokens]]:
    """Yield the encoded sources of `init`, of its own `--init`, and so on, while they exist."""
    visited = set()
    while init is not None and (run := RunDirectory(init)).has_training_data():
        if run.path.resolve() in visited:
            return
        visited.add(run.path.resolve())
        config = run.read_config()
        yield run.data / "train.source", load_run_tokenizer(run, config).special_tokens[SOURCE]
        init = config.init


def load_training_history(
    options: TrainConfig, statistics: CorpusStatistics, tokenizer: Tokenizer
) -> TrainingHistory | None:
    """Return what the model of `--init` was trained on, so that validation can avoid it."""
    if options.init is None or options.source_text is not None:
        return None
    parent = RunDirectory(options.init)
    metadata = parent.read_metadata()
    if not options.valid and not parent.has_training_data():  # only its files' digests are known
        if metadata["request"]["train"] != statistics.digests["train"]:
            logger.warning(f"{parent.data} is gone, so held-out pairs are not checked against it")
        elif metadata["request"]["valid"] is not None:
            raise UserError(f"--init {parent.path} was trained on all these pairs; add --valid")
    valid = parent.data / "valid.tsv"
    is_usable = valid.exists() and len(metadata["train_lines"]) == len(statistics.train_lines)
    sources = SourceIndex(tokenizer, _list_ancestor_sources(options.init))
    return TrainingHistory(str(parent.path), sources, valid if is_usable else None)
