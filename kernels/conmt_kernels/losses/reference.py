"""The reference implementation of a loss call, which materializes all logits."""

import torch
from torch import Tensor

from conmt_kernels.backends.reference.losses import compute_row_terms
from conmt_kernels.losses.call import LogitsInput, LossCall


def _compute_logits(inputs: LogitsInput, is_valid: Tensor | None, dtype: torch.dtype) -> Tensor:
    activations = inputs.activations
    if is_valid is not None:
        # Selecting, unlike multiplying, keeps a masked row's NaN out of every gradient.
        activations = torch.where(is_valid[:, None], activations, 0)
    if inputs.weight is None:
        return activations.to(dtype)
    bias = None if inputs.bias is None else inputs.bias.to(dtype)
    return torch.nn.functional.linear(activations.to(dtype), inputs.weight.to(dtype), bias)


def compute_reference_terms(call: LossCall) -> Tensor:
    """Return [row_count, RowTerms]."""
    is_valid = call.get_valid_mask()
    dtype = call.options.dtype
    student = _compute_logits(call.student, is_valid, dtype)
    teacher = None if call.teacher is None else _compute_logits(call.teacher, is_valid, dtype)
    labels = call.labels
    if labels is not None and is_valid is not None:
        labels = torch.where(is_valid, labels, 0)
    class_weight = call.class_weight
    if teacher is not None and teacher.shape != student.shape:  # remove the padding
        vocab_size = min(student.shape[1], teacher.shape[1])
        student, teacher = student[:, :vocab_size], teacher[:, :vocab_size]
        class_weight = None if class_weight is None else class_weight[:vocab_size]
    terms = compute_row_terms(student, teacher, labels, class_weight, call.options.objective)
    return terms if is_valid is None else torch.where(is_valid[:, None], terms, 0)


def compute_reference_loss(call: LossCall) -> Tensor:
    loss, _ = call.reduce_terms(compute_reference_terms(call))
    return loss
