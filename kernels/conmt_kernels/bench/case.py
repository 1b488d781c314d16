"""The definition of one benchmark case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Run = Callable[[], Sequence[Tensor]]  # one call; returns the results whose error is measured


@dataclass
class Case:
    op: str
    size: str
    dtype: torch.dtype
    # Each builds its `Run`, or raises if it is unavailable. This package's are named "conmt ...".
    implementations: dict[str, Callable[[], Run]]
    reference: Run  # the results of the first call, in float64
    lower_bounds: dict[str, tuple[Callable[[], object], float]]  # the bound is min(time × factor)


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise RuntimeError("it requires a GPU")
