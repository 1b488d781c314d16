"""Chunked encoding of the input files into a data directory."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, chain, compress, islice, repeat
from pathlib import Path

import numpy as np

from conmt_fast.config.options import DataOptions
from conmt_fast.data import held_out
from conmt_fast.data.corpus import PackedSequences, append_int32
from conmt_fast.data.held_out import HeldOutSet, NumberedPair, TrainingHistory, get_duplicate_key
from conmt_fast.data.readers.corpora import read_corpora, read_monolingual, read_paraphrases
from conmt_fast.data.readers.test_sets import read_typed_pairs
from conmt_fast.data.source_text import select_sentences
from conmt_fast.data.statistics import CorpusStatistics
from conmt_fast.data.tokenizers.base import SOURCE, TARGET, Tokenizer, UnknownTokenCounter
from conmt_fast.runtime.checksums import MANIFEST_SUFFIX, write_manifest
from conmt_fast.runtime.console import logger, show_progress
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import write_lines

_CHUNK_SIZE = 10_000
_MAX_DROPPED_FRACTION = 0.05  # dropping more targets would bias the model
_MIN_DROPPED_LIMIT = 3  # for a tiny corpus
_MAX_UNKNOWN_SOURCE_FRACTION = 0.2
_VOCABULARY_ADVICE = "start from a model that has these characters, or train a new one"


def encode_dataset(
    directory: Path,
    options: DataOptions,
    statistics: CorpusStatistics,
    tokenizer: Tokenizer,
    history: TrainingHistory | None,
) -> list[int]:
    """Replace `directory` with the files that `EncodedDataset` loads, and return `train_lines`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    typed_pairs = read_typed_pairs(*options.typed) if options.typed else []
    if typed_pairs:
        write_lines(directory / "typed.tsv", map("\t".join, typed_pairs))
    if options.source_text is None:
        _encode_parallel_text(directory, options, statistics, tokenizer, history)
        train_lines = statistics.train_lines
    else:
        corrected_lines = [line for _, line in typed_pairs]
        train_lines = _encode_source_text(
            directory, options, statistics, tokenizer, corrected_lines
        )
    write_manifest(directory / f"inputs{MANIFEST_SUFFIX}", directory.iterdir())
    return train_lines


def _encode_source_text(
    directory: Path,
    options: DataOptions,
    statistics: CorpusStatistics,
    tokenizer: Tokenizer,
    corrected_lines: list[str],
) -> list[int]:
    valid = list(_read_numbered_pairs(options.valid, options))
    train, held_out = select_sentences(options, corrected_lines, (pair.source for pair in valid))
    _encode_sources(train, directory / "train", tokenizer, options)
    if valid:
        _encode_pairs(valid, len(valid), directory / "valid", tokenizer, options)
        rows = _format_validation_rows(valid, statistics)
    else:
        held_out = _encode_sources(held_out, directory / "valid", tokenizer, options)
        rows = [f"{source}\t\t0" for source in held_out]
    write_lines(directory / "valid.tsv", rows)
    return [len(train) + len(held_out)]


def _encode_sources(
    sentences: list[str], path_prefix: Path, tokenizer: Tokenizer, options: DataOptions
) -> list[str]:
    """Store and return the usable `sentences`. A copy stands in for each one's target."""
    kept: list[str] = []
    token_count = 0
    unknowns = UnknownTokenCounter(tokenizer, SOURCE, [tokenizer.unk_id])
    for chunk in map(list, batched(sentences, _CHUNK_SIZE)):
        source = PackedSequences.from_lists(tokenizer.encode(chunk, SOURCE))
        unknowns.update(chunk, source)
        token_count += len(source.ids) - len(source) * tokenizer.special_tokens[SOURCE].size
        is_usable = source.lengths <= options.max_length
        kept += compress(chunk, is_usable)
        for side in ("source", "target"):
            source[np.flatnonzero(is_usable)].append_to(Path(f"{path_prefix}.{side}"))
    append_int32(Path(f"{path_prefix}.lines"), np.arange(len(kept)))
    if path_prefix.name == "train":
        validate_source_coverage(unknowns, token_count, str(options.source_text))
    if not kept:
        raise UserError(
            f"{options.source_text}: every {path_prefix.name} sentence is over "
            f"{options.max_length} pieces; split them, or raise --max-length"
        )
    dropped = f"dropped {len(sentences) - len(kept):,} over {options.max_length} pieces"
    logger.info(f"{path_prefix.name}: {len(kept):,} distinct sentences; {dropped}")
    return kept


def _encode_parallel_text(
    directory: Path,
    options: DataOptions,
    statistics: CorpusStatistics,
    tokenizer: Tokenizer,
    history: TrainingHistory | None,
) -> None:
    line_count = sum(statistics.train_lines)
    read_train = partial(_read_numbered_pairs, options.train, options)
    if options.valid:
        valid = list(_read_numbered_pairs(options.valid, options))
        train = _warn_of_overlap(_exclude_validation_pairs(read_train(), valid), valid, history)
    else:
        held_out_set = held_out.select_held_out(read_train, options.train[0], statistics, history)
        valid = held_out_set.pairs
        train = _exclude_held_out(read_train(), held_out_set)
    _encode_pairs(train, line_count, directory / "train", tokenizer, options)
    _encode_pairs(valid, len(valid), directory / "valid", tokenizer, options)
    write_lines(directory / "valid.tsv", _format_validation_rows(valid, statistics))
    if options.equivalents is not None:
        groups = islice(chain(read_paraphrases(options.equivalents), repeat([])), line_count)
        write_lines(directory / "given.jsonl", map(partial(json.dumps, ensure_ascii=False), groups))
    if options.monolingual is not None:
        excluded_keys = {get_duplicate_key(pair.target) for pair in valid}
        _encode_monolingual(options.monolingual, excluded_keys, directory, tokenizer, options)


def _read_numbered_pairs(paths: Sequence[str], options: DataOptions) -> Iterator[NumberedPair]:
    pairs = chain.from_iterable(read_corpora(paths, options))
    return (NumberedPair(line, source, target) for line, (source, target) in enumerate(pairs))


def _exclude_held_out(train: Iterable[NumberedPair], valid: HeldOutSet) -> Iterator[NumberedPair]:
    valid_pairs = set(valid.pairs)
    duplicate_count = 0
    for pair in train:
        if not valid.has_duplicate(pair):
            yield pair
        elif pair not in valid_pairs:
            duplicate_count += 1
    suffix = f", and {duplicate_count:,} duplicates of a side" if duplicate_count else ""
    logger.info(f"held out {len(valid_pairs):,} pairs for validation{suffix}")


def _exclude_validation_pairs(
    train: Iterable[NumberedPair], valid: list[NumberedPair]
) -> Iterator[NumberedPair]:
    """Yield the pairs of `train` that do not duplicate both sides of a pair of `valid`."""
    target_keys = defaultdict(set)  # by source key
    for pair in valid:
        if pair.has_text:
            target_keys[get_duplicate_key(pair.source)].add(get_duplicate_key(pair.target))
    excluded_count = kept_count = 0
    for pair in train:
        keys = target_keys.get(get_duplicate_key(pair.source))
        if keys and get_duplicate_key(pair.target) in keys:
            excluded_count += 1
        else:
            kept_count += pair.has_text
            yield pair
    if excluded_count and not kept_count:
        raise UserError("every pair of --train is in --valid too; leave out --valid, or change it")
    if excluded_count:
        logger.warning(f"left {excluded_count:,} pairs out of training, since --valid has them too")


def _warn_of_overlap(
    train: Iterable[NumberedPair], valid: list[NumberedPair], history: TrainingHistory | None
) -> Iterator[NumberedPair]:
    """Yield `train`, then log how many sources of `valid` occur in it or in `history`."""
    sources = [pair.source for pair in valid if pair.has_text]
    unseen = sources if history is None else compress(sources, ~history.sources.contains(sources))
    unseen_keys = set(map(get_duplicate_key, unseen))
    for pair in train:
        unseen_keys.discard(get_duplicate_key(pair.source))
        yield pair
    if overlap := sum(get_duplicate_key(source) not in unseen_keys for source in sources):
        logger.warning(
            f"{overlap:,} of the {len(sources):,} validation sources occur in the training text "
            "too, so the validation scores will be too high"
        )


def _format_validation_rows(valid: list[NumberedPair], statistics: CorpusStatistics) -> list[str]:
    """Return each pair's source, target and corpus index, separated by tabs."""
    ends = np.cumsum(statistics.valid_lines or statistics.train_lines)
    pairs = (pair for pair in valid if pair.has_text)
    return [f"{source}\t{target}\t{ends.searchsorted(i, 'right')}" for i, source, target in pairs]


def _encode_pairs(
    pairs: Iterable[NumberedPair],
    pair_count: int,
    path_prefix: Path,
    tokenizer: Tokenizer,
    options: DataOptions,
) -> None:
    """Append the ids and the line indices of the usable `pairs` to `path_prefix`.*."""
    split = path_prefix.name
    counts: Counter[str] = Counter()
    source_unknowns = UnknownTokenCounter(tokenizer, SOURCE, [tokenizer.unk_id])
    target_unknowns = UnknownTokenCounter(tokenizer, TARGET, [tokenizer.unk_id])
    with show_progress(f"encoding {split}", pair_count) as advance:
        for chunk in batched(pairs, _CHUNK_SIZE):
            nonblank = [pair for pair in chunk if pair.has_text]
            sources = [pair.source for pair in nonblank]
            targets = [pair.target for pair in nonblank]
            source = PackedSequences.from_lists(tokenizer.encode(sources, SOURCE))
            target = PackedSequences.from_lists(tokenizer.encode(targets, TARGET))
            is_usable = np.maximum(source.lengths, target.lengths) <= options.max_length
            counts.update(blank=len(chunk) - len(nonblank), overlong=int((~is_usable).sum()))
            if split == "train":
                source_unknowns.update(sources, source)
                is_usable &= ~target_unknowns.update(targets, target)
            (kept,) = is_usable.nonzero()
            append_int32(Path(f"{path_prefix}.lines"), np.array([p.line for p in nonblank])[kept])
            source[kept].append_to(Path(f"{path_prefix}.source"))
            target[kept].append_to(Path(f"{path_prefix}.target"))
            token_count = len(source.ids) - len(source) * tokenizer.special_tokens[SOURCE].size
            counts.update(nonblank=len(nonblank), kept=len(kept), source_tokens=token_count)
            advance(len(chunk))

    files = options.train if split == "train" else options.valid or options.train
    names = files if len(files) <= 2 else ["--train"]
    validate_target_coverage(target_unknowns, counts["nonblank"], names[-1])
    validate_source_coverage(source_unknowns, counts["source_tokens"], names[0])
    if not counts["kept"]:
        raise UserError(
            f"{files[0]}: every {split} pair is blank or over {options.max_length} pieces; "
            "put one sentence on each line, or raise --max-length"
        )
    logger.info(
        f"{split}: {counts['kept']:,} pairs; dropped {counts['blank']:,} blank and "
        f"{counts['overlong']:,} over {options.max_length} pieces{_format_dropped(target_unknowns)}"
    )


def _format_dropped(unknowns: UnknownTokenCounter) -> str:
    if not unknowns.sentence_count:
        return ""
    return f", and {unknowns.sentence_count:,} out of vocabulary: {unknowns.format_characters()}"


def validate_target_coverage(unknowns: UnknownTokenCounter, target_count: int, name: str) -> None:
    limit = min(max(_MAX_DROPPED_FRACTION * target_count, _MIN_DROPPED_LIMIT), target_count / 2)
    if unknowns.sentence_count > limit:
        raise UserError(
            f"{name}: {unknowns.sentence_count:,} of {target_count:,} targets are out of "
            f"vocabulary: {unknowns.format_characters()}; {_VOCABULARY_ADVICE}"
        )


def validate_source_coverage(unknowns: UnknownTokenCounter, token_count: int, name: str) -> None:
    if not unknowns.sentence_count:
        return
    characters = unknowns.format_characters()
    message = f"{unknowns.sentence_count:,} sources are out of vocabulary: {characters}"
    if unknowns.token_count > _MAX_UNKNOWN_SOURCE_FRACTION * token_count:
        raise UserError(f"{name}: {message}; {_VOCABULARY_ADVICE}")
    logger.warning(message)


def _encode_monolingual(
    path: str, excluded_keys: set[str], directory: Path, tokenizer: Tokenizer, options: DataOptions
) -> None:
    """Encode the usable lines of `path` whose duplicate key is not in `excluded_keys`."""
    counts: Counter[str] = Counter()
    unknowns = UnknownTokenCounter(tokenizer, TARGET, [tokenizer.unk_id])
    for chunk in batched(read_monolingual(path, options), _CHUNK_SIZE):
        texts = [text for text in chunk if text and get_duplicate_key(text) not in excluded_keys]
        encoded = PackedSequences.from_lists(tokenizer.encode(texts, TARGET))
        is_usable = (encoded.lengths <= options.max_length) & ~unknowns.update(texts, encoded)
        encoded[is_usable.nonzero()[0]].append_to(directory / "monolingual")
        counts.update(lines=len(chunk), texts=len(texts), kept=int(is_usable.sum()))
    validate_target_coverage(unknowns, counts["texts"], path)
    if not counts["kept"]:
        raise UserError(
            f"{path}: every line is held out or over {options.max_length} pieces; split them"
        )
    dropped_count = counts["lines"] - counts["kept"] - unknowns.sentence_count
    logger.info(
        f"monolingual: {counts['kept']:,} lines; dropped {dropped_count:,} blank, overlong or "
        f"held out{_format_dropped(unknowns)}"
    )
