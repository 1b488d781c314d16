"""Batching for the PyTorch baselines."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch

from conmt_fast.data.mixture import split_by_tokens

PAD_ID = -1


class TokenSelection(NamedTuple):
    """Tokens of a padded batch, precomputed because mask indexing would synchronize the GPU."""

    indices: torch.Tensor  # into the flattened batch
    ids: torch.Tensor


def select_tokens(ids, mask):
    return TokenSelection(indices=mask.flatten().nonzero().squeeze(1), ids=ids[mask])


def pad_sequences(sentences, device):
    ids = np.full((len(sentences), max(map(len, sentences))), PAD_ID)
    for row, sentence in zip(ids, sentences, strict=True):
        row[: len(sentence)] = sentence
    return torch.from_numpy(ids).to(device)


def read_text(job):
    """Return the sources, the targets, and two paraphrases of each source."""
    sources, targets, pool = (
        Path(job.data, name).read_text().splitlines()
        for name in ("train.source", "train.target", "equivalents.jsonl")
    )
    return sources, targets, [json.loads(line) for line in pool]


def read_ids(job):
    """Return `read_text(job)` encoded with the shared tokenizer."""
    tokenizer = sentencepiece.SentencePieceProcessor(f"{job.data}/vocab.model", add_eos=True)
    sources, targets, pool = read_text(job)
    pool = [tokenizer.encode(group, num_threads=1) for group in pool]
    return tokenizer.encode(sources), tokenizer.encode(targets), pool


def create_batches(targets, groups, token_count):
    """Return shuffled batches with minimal padding, sorted by each group's longest sequence."""
    lengths = np.array([len(ids) for ids in targets])
    max_lengths = [max(map(len, group)) for group in groups]
    batches = split_by_tokens(
        np.lexsort((lengths, max_lengths)), lengths, lengths.sum() // token_count
    )
    np.random.default_rng(0).shuffle(batches)
    return batches
