"""The tensors of an update, and the segment table that describes them to `Update`."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import Update
from conmt_kernels.extension import DTYPE_CODES, native


class UpdateBuffers(NamedTuple):
    """One tensor per parameter in each field. Unused fields are empty."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    out: Sequence[Tensor]
    low_precision: Sequence[Tensor]
    first_moments: Sequence[Tensor] = ()  # present for Adam
    second_moments: Sequence[Tensor] = ()
    steps: Sequence[Tensor] = ()  # Adam's fp32 step counts
    # What rounding has lost of each parameter. It is added back before the step, and then replaced.
    compensations: Sequence[Tensor] = ()


class UpdateOptions(NamedTuple):
    """The options of an update, named as in `Update`. Its tensors are scalars."""

    lr: Tensor
    grad_scale: Tensor | None
    found_inf: Tensor | None
    norm: Tensor | None
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_norm: float
    zero_grads: bool


# The int64 fields of `Segment` in csrc/common/update.h: size, first chunk, then an address and a
# dtype code for each field of `UpdateBuffers`.
SEGMENT_FIELDS = 2 + 2 * len(UpdateBuffers._fields)

# A CUDA graph copies its tables again on every replay, so they must never be freed.
_CAPTURED_TABLES: list[Tensor] = []


def build_update_primitive(buffers: UpdateBuffers, options: UpdateOptions) -> Update:
    """The buffers must be contiguous, and must outlive the launch."""
    sizes = [param.numel() for param in buffers.params]
    chunk_counts = (max(-(-size // native.UPDATE_CHUNK), 1) for size in sizes)
    *first_chunks, chunk_count = accumulate(chunk_counts, initial=0)
    table = array("q", bytes(8 * SEGMENT_FIELDS * len(sizes)))
    table[0::SEGMENT_FIELDS] = array("q", sizes)
    table[1::SEGMENT_FIELDS] = array("q", first_chunks)
    for field, tensors in enumerate(buffers, start=1):
        if tensors:
            codes = [DTYPE_CODES[tensor.dtype] for tensor in tensors]
            table[2 * field :: SEGMENT_FIELDS] = array("q", map(Tensor.data_ptr, tensors))
            table[2 * field + 1 :: SEGMENT_FIELDS] = array("q", codes)
    return Update(
        **options._asdict(),
        segments=_copy_to_device(table, options.lr.device),
        workspace=options.lr.new_empty(native.NORM_BLOCKS + len(sizes)),
        segment_count=len(sizes),
        chunk_count=chunk_count,
        adam=bool(buffers.first_moments),
        has_second_moment=bool(buffers.second_moments),
        has_low_precision=bool(buffers.low_precision),
        has_compensation=bool(buffers.compensations),
    )


def _copy_to_device(table: array, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return torch.frombuffer(table, dtype=torch.int64).to(device)
    pinned = _pin_table(table.tobytes())
    if torch.cuda.is_current_stream_capturing():
        _CAPTURED_TABLES.append(pinned)
    return pinned.to(device, non_blocking=True)


@lru_cache(maxsize=64)
def _pin_table(table: bytes) -> Tensor:
    return torch.frombuffer(bytearray(table), dtype=torch.int64).pin_memory()
