"""The host-side description of a packed batch."""

import numpy as np
import torch
from torch import Tensor

from conmt_kernels.backends.primitives import VarlenMetadata


class PackedLayout:
    """Concatenated sequences, followed by padding rows."""

    def __init__(self, lengths: np.ndarray, row_count: int | None = None) -> None:
        self.lengths = lengths
        self.cu_seqlens = np.zeros(len(lengths) + 1, np.int32)
        lengths.cumsum(out=self.cu_seqlens[1:])
        self.token_count = int(self.cu_seqlens[-1])
        self.row_count = self.token_count if row_count is None else row_count
        if self.row_count < self.token_count:
            raise ValueError(f"row_count ({row_count}) must be >= token_count ({self.token_count})")
        if lengths.min(initial=1) < 1:
            raise ValueError(f"lengths must be positive; got {lengths.min()}")
        self.sequence_ids = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        sequence_starts = self.cu_seqlens[:-1].repeat(lengths)
        self.positions = np.arange(self.token_count, dtype=np.int32) - sequence_starts

    @classmethod
    def from_varlen(cls, varlen: VarlenMetadata) -> "PackedLayout":
        """Copy `varlen` to the host, which synchronizes with the device."""
        lengths = np.diff(varlen.cu_seqlens.cpu().numpy())
        return cls(lengths[lengths > 0], row_count=len(varlen.positions))

    def __len__(self) -> int:
        return len(self.lengths)

    def pad_to_row_count(self, values: np.ndarray, padding_value: int) -> Tensor:
        """Return the per-token `values` as an int32 tensor, padded to `row_count`."""
        return _pad_array(values, self.row_count, padding_value)

    def build_varlen(self, device: torch.device | None = None) -> VarlenMetadata:
        """Return the metadata on `device`, by default on the host."""
        varlen = VarlenMetadata(
            sequence_ids=self.pad_to_row_count(self.sequence_ids, padding_value=len(self)),
            cu_seqlens=_pad_array(self.cu_seqlens, self.row_count + 2, self.token_count),
            positions=self.pad_to_row_count(self.positions, padding_value=0),
        )
        if device is None:
            return varlen
        return VarlenMetadata(*(tensor.to(device) for tensor in varlen))


def _pad_array(values: np.ndarray, size: int, padding_value: int) -> Tensor:
    array = np.empty(size, np.int32)
    array[: len(values)] = values
    array[len(values) :] = padding_value
    return torch.from_numpy(array)
