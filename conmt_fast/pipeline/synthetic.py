"""A run's synthetic pairs: back-translations, a teacher's targets, and examples of copying."""

import math
from itertools import batched
from pathlib import Path

from conmt_fast.augmentation.copy_examples import generate_copy_examples
from conmt_fast.config.options import MixingOptions, PretrainedOptions, SearchOptions
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus, ParaphrasePool
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.data.readers.corpora import get_config_languages
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.tokenizers.base import SOURCE, TARGET
from conmt_fast.pipeline.context import RunContext, open_model
from conmt_fast.pipeline.stages import ensure_reverse_model
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.distributed import run_on_main_rank
from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.runtime.seeding import create_python_rng
from conmt_fast.runtime.shards import SHARD_LINES, append_once, write_in_shards
from conmt_fast.text.normalization import normalize_text

_COPY_EXAMPLE_EPOCHS = 30  # before an example recurs, on average
_MAX_COPY_EXAMPLES = 200_000
_MAX_ALIGNED_PAIRS = 50_000


def build_training_mixture(
    context: RunContext, pool: ParaphrasePool | None = None
) -> CorpusMixture:
    """Return the forward stages' data, and first generate any synthetic pairs that it lacks."""
    config, dataset = context.config, context.dataset
    mixing = config.get_group(MixingOptions)
    pairs = dataset.train if config.distil is None else distill_targets(context, config.distil)
    corpora = dataset.get_train_corpora(pairs._replace(pool=pool), mixing)
    if config.monolingual is not None:
        corpora = dataset.add_synthetic(corpora, back_translate(context), mixing)
    if config.copy_share:
        corpora += _load_copy_examples(context, pairs)
    return CorpusMixture(*corpora)


def _load_sequences(context: RunContext, path_prefix: Path) -> PackedSequences:
    return PackedSequences.load(path_prefix).validate_ids(path_prefix, len(context.tokenizer))


def _load_copy_examples(context: RunContext, pairs: ParallelCorpus) -> list[WeightedCorpus]:
    """Each epoch draws its examples from a larger stored set."""
    config, tokenizer = context.config, context.tokenizer
    path_prefix = context.run.data / "copying"
    side_prefixes = path_prefix.with_suffix(".source"), path_prefix.with_suffix(".target")
    epoch_size = config.copy_share * len(pairs.source)

    def write_examples() -> None:
        sample = slice(0, None, math.ceil(len(pairs.source) / _MAX_ALIGNED_PAIRS))
        examples = generate_copy_examples(
            tokenizer.decode(pairs.source[sample].tolist()),
            tokenizer.decode(pairs.target[sample].tolist()),
            min(math.ceil(_COPY_EXAMPLE_EPOCHS * epoch_size), _MAX_COPY_EXAMPLES),
            create_python_rng(config.seed, "copying"),
        )
        for chunk in batched(examples, SHARD_LINES):
            sides = (
                tokenizer.encode([pair[side] for pair in chunk], side) for side in (SOURCE, TARGET)
            )
            usable = [
                pair
                for pair in zip(*sides, strict=True)
                if all(
                    len(ids) <= config.max_length and tokenizer.unk_id not in ids for ids in pair
                )
            ]
            for side, prefix in enumerate(side_prefixes):
                PackedSequences.from_lists([pair[side] for pair in usable]).append_to(prefix)

    append_once(path_prefix, path_prefix.with_suffix(".done"), write_examples)
    count, _ = (len(_load_sequences(context, prefix)) for prefix in side_prefixes)
    if count == 0:  # all are too long or out of vocabulary
        return []
    return [WeightedCorpus(ParallelCorpus.load(path_prefix), repeats=epoch_size / count)]


def split_into_shards(sequences: PackedSequences) -> list[slice]:
    return [slice(start, start + SHARD_LINES) for start in range(0, len(sequences), SHARD_LINES)]


def encode_output(
    context: RunContext, path: Path, side: int, count: int, fallback: PackedSequences | None = None
) -> PackedSequences:
    """Return a model's output lines as ids.

    `fallback` replaces one that is blank, too long or out of vocabulary. Without it, a line that is
    too long is truncated.
    """
    path_prefix, tokenizer = path.with_suffix(".encoded"), context.tokenizer
    special_tokens = tokenizer.special_tokens[side]
    max_pieces = context.config.max_length - special_tokens.size

    def encode_lines() -> None:
        for index, chunk in enumerate(batched(read_lines(path), SHARD_LINES)):
            sequences = []
            for line, ids in enumerate(tokenizer.tokenize(list(chunk), side), index * SHARD_LINES):
                if fallback is None or (0 < len(ids) <= max_pieces and tokenizer.unk_id not in ids):
                    sequences.append(special_tokens.wrap(ids[:max_pieces]))
                else:
                    sequences += fallback[line : line + 1].tolist()
            PackedSequences.from_lists(sequences).append_to(path_prefix)

    append_once(path_prefix, path.with_suffix(".done"), encode_lines)
    sequences = _load_sequences(context, path_prefix)
    if len(sequences) != count:
        raise CorruptFileError(f"{path} or {path_prefix}.*")
    return sequences


def back_translate(context: RunContext) -> ParallelCorpus:
    """Pair the monolingual text with the reverse model's translations of it."""
    ensure_reverse_model(context)
    targets = _load_sequences(context, context.run.data / "monolingual")
    path = context.run.data / "back-translated.txt"
    if not run_on_main_rank(path.exists):
        logger.info(f"back-translating {len(targets):,} lines")
        translator = context.load_stage_translator(context.plan.reverse, SearchOptions())

        def translate_shard(_: int, shard: slice) -> list[str]:
            ids = translator.translate_ids(
                targets[shard].prepend(context.dataset.get_reverse_tag(0))
            )
            return list(map(normalize_text, context.tokenizer.decode(ids)))

        write_in_shards(path, split_into_shards(targets), len(targets), translate_shard)
    return ParallelCorpus(encode_output(context, path, SOURCE, len(targets)), targets)


def distill_targets(context: RunContext, teacher: str) -> ParallelCorpus:
    """Pair the training sources with the translations of the model `teacher`."""
    sources, targets = context.dataset.train[:2]
    path = context.run.data / "distilled.txt"
    if not run_on_main_rank(path.exists):
        logger.info(f"translating the {len(sources):,} training sources with {teacher}")
        source_lang, target_lang = get_config_languages(context.config)
        options = PretrainedOptions(source_lang=source_lang, target_lang=target_lang)
        translator = open_model(teacher, context.hardware, SearchOptions(), options)

        def translate_shard(_: int, shard: slice) -> list[str]:
            return list(translator.translate(context.tokenizer.decode(sources[shard].tolist())))

        write_in_shards(path, split_into_shards(sources), len(sources), translate_shard)
    return ParallelCorpus(sources, encode_output(context, path, TARGET, len(sources), targets))
