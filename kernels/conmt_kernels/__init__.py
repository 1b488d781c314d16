"""Fused losses and weight updates for PyTorch."""

from conmt_kernels.backends import default_backend
from conmt_kernels.losses.functions import (
    cross_entropy,
    kl_loss,
    linear_cross_entropy,
    linear_kl_loss,
)
from conmt_kernels.modules import (
    CrossEntropyLoss,
    InnerUpdate,
    KLLoss,
    LinearCrossEntropyLoss,
    LinearKLLoss,
)
from conmt_kernels.updates.functions import adam_update_, inner_update_
from conmt_kernels.updates.optimizer import FusedAdam, FusedMuon

__all__ = [
    "CrossEntropyLoss",
    "FusedAdam",
    "FusedMuon",
    "InnerUpdate",
    "KLLoss",
    "LinearCrossEntropyLoss",
    "LinearKLLoss",
    "adam_update_",
    "cross_entropy",
    "default_backend",
    "inner_update_",
    "kl_loss",
    "linear_cross_entropy",
    "linear_kl_loss",
]
