"""Applies the rules of `train --pretrained` for out-of-vocabulary text to a `Trainer`'s dataset."""

from itertools import batched
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.encoding import validate_source_coverage, validate_target_coverage
from conmt_fast.data.tokenizers.base import SOURCE, TARGET, UnknownTokenCounter
from conmt_fast.data.tokenizers.pretrained import LanguageTags, PretrainedSetup, PretrainedTokenizer
from conmt_fast.hf.collator import read_pair
from conmt_fast.runtime.console import logger

_CHUNK_SIZE = 10_000


def get_unknown_id(hf_tokenizer: Any) -> int | None:
    """A byte-level tokenizer may name its EOS or BOS as the unknown token, which it never needs."""
    unk_id = hf_tokenizer.unk_token_id
    return None if unk_id in (hf_tokenizer.eos_token_id, hf_tokenizer.bos_token_id) else unk_id


def drop_unknown_targets(dataset: Any, hf_tokenizer: Any) -> Any:
    """Return `dataset` without its out-of-vocabulary targets. Too many raise `UserError`."""
    if (unk_id := get_unknown_id(hf_tokenizer)) is None:
        return dataset
    setup = PretrainedSetup(LanguageTags(None, None, ""), fixed_inputs=False)
    tokenizer = PretrainedTokenizer(hf_tokenizer, setup, Path())
    source_unknowns = UnknownTokenCounter(tokenizer, SOURCE, [unk_id])
    target_unknowns = UnknownTokenCounter(tokenizer, TARGET, [unk_id])
    kept: list[int] = []
    token_count = 0
    for indices in batched(range(len(dataset)), _CHUNK_SIZE):
        sources, targets = map(list, zip(*(read_pair(dataset[i]) for i in indices), strict=True))
        source = PackedSequences.from_lists(tokenizer.encode(sources, SOURCE))
        target = PackedSequences.from_lists(tokenizer.encode(targets, TARGET))
        source_unknowns.update(sources, source)
        has_unknown = target_unknowns.update(targets, target)
        kept += (indices[0] + (~has_unknown).nonzero()[0]).tolist()
        token_count += len(source.ids) - len(source) * tokenizer.special_tokens[SOURCE].size
    validate_target_coverage(target_unknowns, len(dataset), "train_dataset")
    validate_source_coverage(source_unknowns, token_count, "train_dataset")
    if len(kept) == len(dataset):
        return dataset
    logger.warning(
        f"train_dataset: dropped {target_unknowns.sentence_count:,} of {len(dataset):,} examples, "
        f"whose targets are out of vocabulary: {target_unknowns.format_characters()}"
    )
    return Subset(dataset, kept)
