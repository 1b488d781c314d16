"""The buffers and the recorded steps that searches reuse across batches."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conmt_fast.runtime.cuda_graphs import GraphCache
from conmt_kernels.layers import PackedLayout, VarlenMetadata

Step = Callable[[], None]

_MAX_REPLAYS = 64
_DOUBLING_LIMIT = 1 << 22  # elements; a smaller buffer is allocated at twice the requested size


class Workspace:
    """Maps each name to a fixed address, so that a recorded step stays valid for later batches."""

    def __init__(self, device: torch.device, graphs: GraphCache | None = None) -> None:
        self.device = device
        self.graphs = graphs
        self._buffers: dict[Hashable, Tensor] = {}
        self._replays: dict[Hashable, Step] = {}  # CPU only; in least recently used order

    def clear(self) -> None:
        self._discard_recordings()
        self._buffers.clear()

    def _discard_recordings(self) -> None:
        self._replays.clear()
        if self.graphs is not None:
            self.graphs.clear()

    def _reserve(
        self, name: Hashable, size: int, dtype: torch.dtype, create: Callable = torch.empty
    ) -> Tensor:
        """Return the whole buffer, which has at least `size` elements."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            if self._buffers.pop(name, None) is not None:
                self._discard_recordings()
            capacity = size + max(min(size, _DOUBLING_LIMIT), size // 16)
            self._buffers[name] = create(capacity, dtype=dtype, device=self.device)
        return self._buffers[name]

    def allocate(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        return self._reserve(name, size, dtype)[:size].view(*shape)

    def store(self, name: Hashable, values: Tensor) -> Tensor:
        return self.allocate(name, values.shape, values.dtype).copy_(values, non_blocking=True)

    def store_fields(self, name: str, tensors: Any) -> Any:
        """Store each tensor of a named tuple."""
        fields = zip(tensors._fields, tensors, strict=True)
        return tensors._make(self.store((name, field), tensor) for field, tensor in fields)

    def store_sources(
        self, key_values: list[Tensor], lengths: np.ndarray
    ) -> tuple[list[Tensor], VarlenMetadata]:
        """Store each layer's cross-attention `key_values`, and the metadata for source `lengths`.

        Rows past the end of `key_values` are arbitrary. The results span their whole buffers, so
        that one recorded step serves sources of any length.
        """
        row_size = key_values[0].shape[1]
        size = int(lengths.sum()) * row_size
        stored = []
        for layer, key_value in enumerate(key_values):
            # Attention may multiply unused rows by 0, so they must not hold NaN.
            buffer = self._reserve(("key_value", layer), size, key_value.dtype, create=torch.zeros)
            rows = buffer[: len(buffer) // row_size * row_size].view(-1, row_size)
            rows[: len(key_value)] = key_value
            stored.append(rows)
        varlen = PackedLayout(lengths, len(stored[0])).build_varlen()
        return stored, self.store_fields("sources", varlen)

    def get_replay(self, key: Hashable, record: Callable[[], Step]) -> Step:
        """`key` must identify everything that the step depends on, except buffer contents."""
        step = self._replays.pop(key, None) or record()
        self._replays[key] = step
        if len(self._replays) > _MAX_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return step
