"""Starts a run: its tokenizer, its encoded corpus and its resolved config."""

import shutil
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from conmt_fast.config import defaults
from conmt_fast.config.options import DataOptions, PretrainedOptions, TrainConfig
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.encoding import encode_dataset
from conmt_fast.data.example import write_example
from conmt_fast.data.readers.corpora import (
    detect_corpus_languages,
    fill_languages,
    group_corpus_files,
    read_corpora,
)
from conmt_fast.data.readers.table import open_table
from conmt_fast.data.statistics import CorpusStatistics, sample_vocabulary_text
from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.data.tokenizers.pretrained import PretrainedSetup, write_setup
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer, count_alphabet
from conmt_fast.inference.config import (
    InferenceConfig,
    create_pretrained_config,
    measure_inference_config,
    merge_inference_configs,
)
from conmt_fast.models.pretrained_files import load_original, save_network
from conmt_fast.pipeline import inheritance
from conmt_fast.pipeline.context import (
    load_forward_config,
    load_inference_config,
    load_run_tokenizer,
)
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime import distributed
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.files import copy_file, write_bytes
from conmt_fast.training.methods import get_method

# The options on which the tokenizer and the encoded corpus depend.
_ENCODING_OPTIONS = [*(f.name for f in fields(DataOptions)), "init", "pretrained", "source_prefix"]


def start_run(
    run: RunDirectory, options: TrainConfig, statistics: CorpusStatistics, fingerprint: dict
) -> TrainConfig:
    """Return `options` with what the files determine. Those that still apply are reused."""
    options = fill_languages(options)
    corpora = zip(group_corpus_files(options.train), detect_corpus_languages(options), strict=False)
    for (path, *others), languages in corpora:
        if not others:
            columns = open_table(path, languages).columns
            logger.info(f"{path}: the source and the target are the columns {columns}")
    options = inheritance.inherit_options(options)
    encoding_options = {name: fingerprint[name] for name in _ENCODING_OPTIONS}
    if run.read_metadata().get("vocabulary_for") != encoding_options:
        run.write_metadata()
        if options.pretrained is None:
            _store_tokenizer(run, options, statistics)
        else:
            _store_pretrained(run, options, options.pretrained)
        run.write_metadata(vocabulary_for=encoding_options)
    tokenizer = load_run_tokenizer(run, options)
    logger.info(f"vocabulary: {len(tokenizer):,} pieces")
    if "train_lines" not in run.read_metadata():
        _store_dataset(run, options, statistics, tokenizer)
    if options.vocab is None:
        options = defaults.fill_unset(options, vocab_size=tokenizer.vocab_size_option)
    run.update_metadata(request=fingerprint)
    return options


def store_config(run: RunDirectory, options: TrainConfig, scale: float | None) -> ResolvedConfig:
    """Resolve `options`, with the default step counts multiplied by `scale`."""
    run.update_metadata(schedule_scale=scale)
    context = get_defaults_context(run, options)
    config = defaults.resolve_config(options, context, distributed.get_world_size())
    if config.example:  # so that config.toml serves as a --config file
        is_generated = Path(config.equivalents or "").is_relative_to(run.example)
        paraphrases = None if is_generated else config.equivalents
        config = replace(config, train=(), valid=(), equivalents=paraphrases)
    run.write_config(config)
    return config


def _store_tokenizer(run: RunDirectory, options: TrainConfig, statistics: CorpusStatistics) -> None:
    if options.init is not None:
        copy_file(RunDirectory(options.init).tokenizer_file, run.tokenizer_file)
        return
    if options.vocab is not None:
        tokenizer = SentencePieceTokenizer.load(options.vocab)
        pairs = chain.from_iterable(read_corpora(options.train, options))
        tokenizer.validate_targets((target for _, target in pairs), options.vocab)
    else:
        sample = sample_vocabulary_text(options, statistics)
        size = defaults.choose_vocab_size(statistics.pair_count, count_alphabet(sample))
        size = options.vocab_size or size
        tokenizer = SentencePieceTokenizer.train(sample, size, options.case_marks)
    write_bytes(run.tokenizer_file, tokenizer.model)


def _store_pretrained(run: RunDirectory, options: TrainConfig, name: str) -> None:
    """Copy the model and its tokenizer, so that the run no longer needs the original."""
    # The files of an earlier attempt must not mix with these, and may themselves be the original.
    with TemporaryDirectory(prefix=".pretrained-", dir=run.path) as temporary:
        directory = Path(temporary) / run.pretrained.name
        if options.init is None:
            languages = options.get_group(PretrainedOptions)
            network, hf_tokenizer, tags = load_original(name, languages, options.max_length)
            save_network(network, directory)
            hf_tokenizer.save_pretrained(directory)
            setup = PretrainedSetup(tags, fixed_inputs=True)
        else:
            setup = inheritance.inherit_pretrained(options, RunDirectory(options.init), directory)
        write_setup(directory, setup)
        shutil.rmtree(run.pretrained, ignore_errors=True)
        directory.replace(run.pretrained)


def _store_dataset(
    run: RunDirectory, options: TrainConfig, statistics: CorpusStatistics, tokenizer: Tokenizer
) -> None:
    history = inheritance.load_training_history(options, statistics, tokenizer)
    data_options = options.get_group(DataOptions)
    train_lines = encode_dataset(run.data, data_options, statistics, tokenizer, history)
    habits = _choose_inference_config(run, options, tokenizer).to_stored()
    run.update_metadata(habits=habits, train_lines=train_lines, valid_lines=statistics.valid_lines)


def _choose_inference_config(
    run: RunDirectory, options: TrainConfig, tokenizer: Tokenizer
) -> InferenceConfig:
    parent = None if options.init is None else RunDirectory(options.init)
    if options.source_text is not None:  # the student translates as its teacher does
        if parent is None:
            return create_pretrained_config(options.source_lang)
        return load_forward_config(parent, parent.read_config(), tokenizer)
    train = ParallelCorpus.load(run.data / "train")
    config = measure_inference_config(train, options.source_lang, tokenizer)
    if parent is None:
        return config
    return merge_inference_configs(config, load_inference_config(parent, tokenizer))


def get_defaults_context(run: RunDirectory, options: TrainConfig) -> defaults.DefaultsContext:
    """The run's corpus must be encoded."""
    targets = PackedSequences.load(run.data / "train.target")
    monolingual_tokens = 0
    if any(run.data.glob("monolingual.*")):
        monolingual_tokens = len(PackedSequences.load(run.data / "monolingual").ids)
    metadata = run.read_metadata()
    corpus_count, scale = len(metadata["train_lines"]), metadata.get("schedule_scale", 1.0)
    size = defaults.CorpusSize(len(targets), len(targets.ids), monolingual_tokens, corpus_count)
    return defaults.DefaultsContext(size, get_method(options.method).defaults, scale)


def add_example_corpus(options: TrainConfig, run: RunDirectory) -> TrainConfig:
    """Write the synthetic corpus into the run, and fill in the options that suit it."""
    write_example(run.example)
    is_baseline = defaults.is_baseline_run(options, get_method(options.method).defaults)
    options = defaults.fill_unset(
        options,
        equivalents=str(run.example / "train.equivalents.jsonl"),
        pool_size=2,
        candidates=4,
        dropout=0.1,
        copy_share=0.0,
        base_slip_rate=0.0,
    )
    if options.time_budget is None:
        meta_steps = None if is_baseline else 100
        options = defaults.fill_unset(options, base_steps=200, meta_steps=meta_steps)
    train = str(run.example / "train.de"), str(run.example / "train.en")
    valid = str(run.example / "valid.de"), str(run.example / "valid.en")
    # With a mark before each of its many nouns, the reverse model would need many more updates.
    return replace(options, train=train, valid=valid, case_marks=False)
