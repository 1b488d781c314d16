"""Allocate large CPU tensors without page faults, which cost more than the kernels' writes."""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CAN_ADVISE = hasattr(mmap, "MADV_HUGEPAGE")  # only Linux has it
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # conda-forge's Python is built without this constant

# The mappings of freed tensors. The OS may reclaim their pages at any time.
_cached_mappings: deque[mmap.mmap] = deque(maxlen=6)


def allocate_tensor(prototype: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return `prototype.new_empty(shape)`, backed by cached huge pages if it is large."""
    dtype = dtype or prototype.dtype
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < 2 * _HUGE_PAGE or not prototype.is_cpu or not _CAN_ADVISE:
        return prototype.new_empty(shape, dtype=dtype)
    mapping = _acquire_mapping(byte_count)
    owner = np.frombuffer(mapping, np.uint8, byte_count)
    weakref.finalize(owner, _release_mapping, mapping).atexit = False
    return torch.from_numpy(owner).view(dtype).view(shape).detach()


def _acquire_mapping(byte_count: int) -> mmap.mmap:
    for mapping in reversed(list(_cached_mappings)):
        if byte_count <= len(mapping) <= 2 * byte_count:
            with suppress(ValueError):  # another thread acquired it first
                _cached_mappings.remove(mapping)
                return mapping
    # The next batch may be larger.
    capacity = -(-(byte_count + byte_count // 8) // _HUGE_PAGE) * _HUGE_PAGE
    mapping = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # huge pages are unsupported
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _release_mapping(mapping: mmap.mmap) -> None:
    with suppress(OSError):  # MADV_FREE is unsupported: unmap instead
        mapping.madvise(_MADV_FREE)
        _cached_mappings.append(mapping)


def clear_mapping_cache() -> None:
    _cached_mappings.clear()
