"""Model inputs as int32 tensors with one entry per packed row, and their transfer to a device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conmt_fast.data.corpus import PackedSequences
from conmt_kernels.layers import PackedLayout, VarlenMetadata
from conmt_kernels.losses import output_layer

PAD_ID = -1  # embedded as a zero vector
MASK_ID = -2  # embedded as the model's mask vector
IGNORE_INDEX = output_layer.IGNORE_INDEX
MAX_POSITIONS = 8448  # covers the translation of a source of the largest --max-length

_BUCKETS_PER_OCTAVE = 32
_ALIGNMENT = 4  # in int32 elements; Triton compiles a kernel for each distinct misalignment


class PackedTokens(NamedTuple):
    ids: Tensor
    varlen: VarlenMetadata
    labels: Any = None  # of a target; IGNORE_INDEX in rows that have no loss
    sequence_indices: Tensor | None = None  # for a model with one prediction per sequence


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def round_up_to_power_of_two(count: int, minimum: int = 1) -> int:
    return max(1 << (count - 1).bit_length(), minimum)


def pad_token_count(token_count: int, device: torch.device) -> int:
    """Round up to a bucket size, since each row count needs its own oneDNN kernel or CUDA graph."""
    min_step = 8 if device.type == "cpu" else 64
    step = round_up_to_power_of_two(token_count) // (2 * _BUCKETS_PER_OCTAVE)
    return round_up(token_count, max(step, min_step))


def create_layout(sequences: PackedSequences, row_count: int) -> PackedLayout:
    if (length := sequences.lengths.max()) > MAX_POSITIONS:
        raise ValueError(f"sequence length ({length}) must be at most {MAX_POSITIONS}")
    return PackedLayout(sequences.lengths, row_count)


def pack_tokens(
    layout: PackedLayout, ids: np.ndarray, labels: np.ndarray | None = None
) -> PackedTokens:
    """Return `ids` and `labels` as host tensors, padded to `layout.row_count`."""
    padded_labels = None if labels is None else layout.pad_to_row_count(labels, IGNORE_INDEX)
    return PackedTokens(layout.pad_to_row_count(ids, PAD_ID), layout.build_varlen(), padded_labels)


def pack_source(sequences: PackedSequences, row_count: int) -> PackedTokens:
    return pack_tokens(create_layout(sequences, row_count), sequences.ids)


def _collect_leaves(tree: Any, leaves: dict[int, Tensor]) -> dict[int, Tensor]:
    if isinstance(tree, Tensor):
        leaves[id(tree)] = tree
    elif tree is not None:
        for child in tree:
            _collect_leaves(child, leaves)
    return leaves


def _replace_leaves(tree: Any, replacements: dict[int, Any]) -> Any:
    """Rebuild `tree` from `replacements`, keyed by `id`. A shared subtree stays shared."""
    if tree is not None and id(tree) not in replacements:
        children = [_replace_leaves(child, replacements) for child in tree]
        replacements[id(tree)] = tree._make(children) if hasattr(tree, "_make") else tuple(children)
    return replacements.get(id(tree))


class PinnedBatchBuffer[Tree]:
    """One host buffer for a tree: nested tuples, named or not, of int32 vectors and Nones."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._slices: dict[int, slice] = {}
        leaves = _collect_leaves(tree, {})
        self.shapes = tuple(leaf.shape[0] for leaf in leaves.values())
        size = sum(round_up(length, _ALIGNMENT) for length in self.shapes)
        # torch reuses pinned memory only after the copy from it, so the host need not synchronize.
        self.buffer = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        array = self.buffer.numpy()
        offset = 0
        for (key, leaf), length in zip(leaves.items(), self.shapes, strict=True):
            self._slices[key] = slice(offset, offset + length)
            array[self._slices[key]] = leaf.numpy()
            offset += round_up(length, _ALIGNMENT)

    def unpack(self, buffer: Tensor) -> Tree:
        """Return the tree as views of `buffer`, which is a copy of `self.buffer`."""
        views = {key: buffer[span] for key, span in self._slices.items()}
        return _replace_leaves(self._tree, views)


def move_to_device[Tree](tree: Tree, device: torch.device) -> Tree:
    if device.type == "cpu":
        return tree
    pinned = PinnedBatchBuffer(tree, device)
    return pinned.unpack(pinned.buffer.to(device, non_blocking=True))
