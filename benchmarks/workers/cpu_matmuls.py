"""A lower bound on the time of a CPU step: the time of its matmuls alone."""

import math
import time
from collections import Counter
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conmt_kernels.backends import BACKENDS
from conmt_kernels.backends.primitives import Matmul
from conmt_kernels.matmul import native_matmul

_BACKEND = BACKENDS["cpu"]
_TORCH_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)


class MatmulSpec(NamedTuple):
    dtype: torch.dtype
    is_left_row_major: bool
    is_right_row_major: bool
    sizes: tuple  # row_count, inner_size, column_count


class _MatmulCounter(TorchDispatchMode):
    """Counts torch's matmuls, and the native ones that pass through `launch`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._launch = _BACKEND.launch

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if op.overloadpacket in _TORCH_MATMULS:
            left, right = args[-2:]
            spec = MatmulSpec(
                dtype=left.dtype,
                is_left_row_major=left.stride(1) == 1,
                is_right_row_major=right.stride(1) == 1,
                sizes=(*left.shape, right.shape[1]),
            )
            self.counts[spec] += 1
        return op(*args, **(kwargs or {}))

    def launch(self, primitive, device):
        if isinstance(primitive, Matmul):
            spec = MatmulSpec(
                dtype=primitive.dtype,
                is_left_row_major=primitive.left.inner_stride == 1,
                is_right_row_major=primitive.right.outer_stride == 1,
                sizes=(primitive.row_count, primitive.inner_size, primitive.column_count),
            )
            self.counts[spec] += 1
        self._launch(primitive, device)


def measure_matmuls(updates):
    """Run `updates`, each of which returns its token count, and time their matmuls."""
    # `record_launches` would keep all of a step's tensors alive.
    with _MatmulCounter() as counter, patch.object(_BACKEND, "launch", counter.launch):
        token_count = sum(update() for update in updates)

    # Shapes within 6% of each other are timed once, and scaled by their FLOP count.
    examples = {}
    flops = Counter()
    for spec, count in counter.counts.items():
        if 0 not in spec.sizes:
            rounded = tuple(round(16 * math.log(size)) for size in spec.sizes)
            example = examples.setdefault(spec._replace(sizes=rounded), spec)
            flops[example] += count * math.prod(spec.sizes)
    seconds = sum(
        _time_matmul(example) * flops[example] / math.prod(example.sizes) for example in flops
    )
    return {"product_seconds_per_token": seconds / token_count}


def _time_matmul(spec):
    """Return the seconds of the faster of torch and the native kernel, on warm operands."""
    row_count, inner_size, column_count = spec.sizes
    left = _create_matrix(row_count, inner_size, spec.dtype, is_row_major=spec.is_left_row_major)
    right = _create_matrix(
        inner_size, column_count, spec.dtype, is_row_major=spec.is_right_row_major
    )
    out = left.new_empty(row_count, column_count)
    run_native = partial(native_matmul, _BACKEND, left, right, out=out)
    run_torch = partial(torch.mm, left, right, out=out)
    return min(_time_call(run_native), _time_call(run_torch))


def _create_matrix(row_count, column_count, dtype, is_row_major):
    matrix = torch.ones(row_count, column_count, dtype=dtype)
    return matrix if is_row_major else matrix.view(column_count, row_count).T


def _time_call(function):
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
