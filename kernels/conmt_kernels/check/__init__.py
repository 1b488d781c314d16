"""Compare a backend's kernels with the reference implementation in float64."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from conmt_kernels import backends
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import PRIMITIVES, Matmul
from conmt_kernels.backends.targets import Target
from conmt_kernels.check.cases import DEFAULT_SIZES, TOLERANCE, CheckSizes, run_every_op


def _list_implemented(target: Target, dtype: torch.dtype) -> list[type]:
    backend = backends.BACKENDS.get(target.backend)
    if backend is None:
        return []
    has_native_matmul = backend.has_native_matmul(torch.empty(0, dtype=dtype, device=target.device))
    return [
        p
        for p in PRIMITIVES
        if p not in backend.unsupported_primitives and (p is not Matmul or has_native_matmul)
    ]


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """NVIDIA's containers enable TF32, and its rounding exceeds the tolerance of fp32."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def find_first_mismatch(
    target: Target, dtype: torch.dtype, sizes: CheckSizes = DEFAULT_SIZES
) -> str | None:
    """Describe the first failure on `target`, or return None. An unlaunched kernel is a failure."""
    with backends.default_backend(backends.REFERENCE):
        expected = run_every_op(dtype, torch.device("cpu"), torch.float64, sizes)
    try:
        # On one thread, so that the backward pass's launches are recorded too.
        with target.activate(), _disable_tf32(), torch.autograd.set_multithreading_enabled(False):
            implemented = _list_implemented(target, dtype)
            with record_launches() as launches:
                actual = run_every_op(dtype, target.device, dtype, sizes)
        for (op, results), (_, references) in zip(actual, expected, strict=True):
            for result, reference in zip(results, references, strict=True):
                error = (result.detach().cpu() - reference.detach()).abs().max()
                if not error <= TOLERANCE[dtype] * reference.abs().max():
                    return f"{op} differs from the reference by {float(error):.2g}"
    except Exception as error:  # compiler and driver errors are reported as failures too
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    launched = {type(launch.primitive) for launch in launches}
    missing = [primitive for primitive in implemented if primitive not in launched]
    return f"{missing[0].__name__} was not launched" if missing else None
