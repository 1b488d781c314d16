"""The Triton kernels, for sm_80 and up. With TRITON_INTERPRET=1 they accept CPU tensors.

Triton is optional and slow to import, so the kernels load on first use.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from conmt_kernels.backends import primitives
from conmt_kernels.backends.cuda import CudaBackend
from conmt_kernels.backends.interface import REFERENCE_FALLBACK, Backend


@cache
def _get_unavailable_reason(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None if device.type == "cpu" else "TRITON_INTERPRET is set (unset it)"
    if device.type != "cuda":
        return "it accepts CUDA tensors only, unless TRITON_INTERPRET=1"
    return None if torch.cuda.get_device_capability(device)[0] >= 8 else "Triton needs sm_80 or up"


@cache
def _load_launchers() -> dict[type, Callable[[Any], None]]:
    from conmt_kernels.backends.triton import (
        activation,
        add_norm,
        attention,
        decoding,
        embedding,
        partial_sums,
        row_loss,
        update,
    )

    return {
        primitives.RowLoss: row_loss.launch,
        primitives.Update: update.launch,
        primitives.AddNorm: add_norm.launch,
        primitives.AddNormBackward: add_norm.launch_backward,
        primitives.Activation: activation.launch,
        primitives.ActivationBackward: activation.launch_backward,
        primitives.AddPartialSums: partial_sums.launch,
        primitives.Attention: attention.launch,
        primitives.AttentionBackward: attention.launch_backward,
        primitives.Embedding: embedding.launch,
        primitives.EmbeddingBackward: embedding.launch_backward,
        primitives.CachedAttention: decoding.launch_cached_attention,
        primitives.TopKLogProbs: decoding.launch_topk_log_probs,
    }


class TritonBackend(Backend):
    unsupported_primitives = MappingProxyType(
        {
            **CudaBackend.unsupported_primitives,
            primitives.BeamStep: f"{REFERENCE_FALLBACK}, inside the step's graph",
        }
    )

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        return _get_unavailable_reason(device)

    def run(self, primitive: tuple, device: torch.device) -> None:
        # The interpreter computes in numpy, which warns about infinities that the kernels handle.
        with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
            _load_launchers()[type(primitive)](primitive)
