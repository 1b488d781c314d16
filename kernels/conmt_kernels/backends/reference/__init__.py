"""Eager PyTorch, differentiable to any order: for other devices, float64 and second derivatives."""

import torch
from torch import Tensor


def upcast(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
