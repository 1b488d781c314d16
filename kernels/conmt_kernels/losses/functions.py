"""The public losses. The vocabulary is the last dimension; leading dimensions are arbitrary."""

from typing import Literal

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.backends.primitives import Objective
from conmt_kernels.losses.autocast import is_autocast_enabled
from conmt_kernels.losses.autograd import compute_differentiable_loss
from conmt_kernels.losses.call import LogitsInput, LossCall, LossOptions
from conmt_kernels.losses.checks import validate_class_weight, validate_loss_arguments
from conmt_kernels.losses.objective import (
    Divergence,
    Scalar,
    build_divergence_objective,
    build_nll_objective,
    resolve_objective,
)
from conmt_kernels.storage import are_kernel_compatible

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    reduction: Reduction = "mean",
    logit_scale: Scalar = 1.0,
    softcap: Scalar | None = None,
    z_loss_weight: Scalar = 0.0,
    class_weight: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """torch's cross-entropy over the last dimension, in fp32. It is 0 if no token is valid.

    The logits are multiplied by `logit_scale`, and then capped as softcap * tanh(x / softcap).
    `z_loss_weight` weights the square of their logsumexp. `class_weight` is torch's `weight`.
    """
    student = LogitsInput(logits)
    objective = build_nll_objective(label_smoothing, z_loss_weight, logit_scale, softcap)
    return _compute_loss(
        student, None, target, None, class_weight, ignore_index, objective, reduction, backend
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    reduction: Reduction = "mean",
    logit_scale: Scalar = 1.0,
    softcap: Scalar | None = None,
    z_loss_weight: Scalar = 0.0,
    class_weight: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`cross_entropy` of `hidden @ weight.T + bias`, without materializing all logits."""
    student = LogitsInput(hidden, weight, bias)
    objective = build_nll_objective(label_smoothing, z_loss_weight, logit_scale, softcap)
    return _compute_loss(
        student, None, target, None, class_weight, ignore_index, objective, reduction, backend
    )


def kl_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    divergence: Divergence = "forward_kl",
    mask: Tensor | None = None,
    temperature: Scalar = 1.0,
    reduction: Reduction = "mean",
    target: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    nll_weight: Scalar = 1.0,
    kl_weight: Scalar = 1.0,
    logit_scale: Scalar = 1.0,
    softcap: Scalar | None = None,
    z_loss_weight: Scalar = 0.0,
    class_weight: Tensor | None = None,
    teacher_logit_scale: Scalar = 1.0,
    teacher_softcap: Scalar | None = None,
    teacher_grad: bool = False,
    backend: str | None = None,
) -> Tensor:
    """kl_weight * divergence, plus nll_weight * cross-entropy if there is a `target`.

    "forward_kl" is KL(teacher ‖ student), and "symmetric_kl" the mean of both directions. A token
    is valid where `mask` is true and its label is not `ignore_index`. The temperature applies only
    to the divergence, with no T² factor. The classes that pad the larger vocabulary are left out.
    """
    student = LogitsInput(logits)
    teacher = LogitsInput(teacher_logits if teacher_grad else teacher_logits.detach())
    objective = build_divergence_objective(
        divergence,
        kl_weight,
        nll_weight,
        label_smoothing,
        temperature,
        z_loss_weight,
        (logit_scale, teacher_logit_scale),
        (softcap, teacher_softcap),
    )
    return _compute_loss(
        student, teacher, target, mask, class_weight, ignore_index, objective, reduction, backend
    )


def linear_kl_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    divergence: Divergence = "forward_kl",
    mask: Tensor | None = None,
    temperature: Scalar = 1.0,
    reduction: Reduction = "mean",
    target: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: Scalar = 0.0,
    nll_weight: Scalar = 1.0,
    kl_weight: Scalar = 1.0,
    logit_scale: Scalar = 1.0,
    softcap: Scalar | None = None,
    z_loss_weight: Scalar = 0.0,
    class_weight: Tensor | None = None,
    teacher_logit_scale: Scalar = 1.0,
    teacher_softcap: Scalar | None = None,
    teacher_grad: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`kl_loss` of two projections, without materializing all logits. Hidden sizes may differ."""
    if not teacher_grad:
        teacher_hidden = teacher_hidden.detach()
        teacher_weight = teacher_weight.detach()
        teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    student = LogitsInput(hidden, weight, bias)
    teacher = LogitsInput(teacher_hidden, teacher_weight, teacher_bias)
    objective = build_divergence_objective(
        divergence,
        kl_weight,
        nll_weight,
        label_smoothing,
        temperature,
        z_loss_weight,
        (logit_scale, teacher_logit_scale),
        (softcap, teacher_softcap),
    )
    return _compute_loss(
        student, teacher, target, mask, class_weight, ignore_index, objective, reduction, backend
    )


def _compute_loss(
    student: LogitsInput,
    teacher: LogitsInput | None,
    target: Tensor | None,
    mask: Tensor | None,
    class_weight: Tensor | None,
    ignore_index: int | None,
    objective: Objective,
    reduction: str,
    backend: str | None,
) -> Tensor:
    validate_loss_arguments(student, teacher, target, mask, reduction)
    if class_weight is not None:
        validate_class_weight(class_weight, student, target)
    dtype = _get_logit_dtype(student, teacher)
    backend = backends.resolve_backend_name(backend, student.activations.device, dtype)
    tensors = [x for x in (*student, *(teacher or ()), target, mask, class_weight) if x is not None]
    if not are_kernel_compatible(tensors):
        backend = backends.REFERENCE
    objective, objective_values = resolve_objective(objective, backend == backends.REFERENCE)
    ignore_index = -100 if ignore_index is None else ignore_index
    call = LossCall(
        _flatten_input(student),
        None if teacher is None else _flatten_input(teacher),
        _flatten_per_row(target, torch.int64),
        _flatten_per_row(mask, torch.bool),
        LossOptions(objective, reduction, ignore_index, dtype, backend),
        None,
        objective_values,
    )
    if teacher is not None and target is not None and _is_teacher_unused(call):
        call = call._replace(teacher=None)
    if class_weight is not None:
        call = call._replace(class_weight=_normalize_class_weight(class_weight, call))
    loss = compute_differentiable_loss(call)
    return loss.reshape(student.activations.shape[:-1]) if reduction == "none" else loss


def _is_teacher_unused(call: LossCall) -> bool:
    objective = call.options.objective
    for weight in (objective.kl_weight, objective.reverse_kl_weight, objective.jsd_weight):
        if isinstance(weight, Tensor) or weight != 0:
            return False
    # A smaller vocabulary still removes the student's padding.
    return call.teacher is None or call.teacher.vocab_size >= call.student.vocab_size


def _normalize_class_weight(class_weight: Tensor, call: LossCall) -> Tensor:
    """Scale it so that a mean over the valid rows equals torch's, over their labels' weights."""
    weights = class_weight.detach().to(torch.promote_types(call.options.dtype, torch.float32))
    is_valid = call.get_valid_mask()
    if call.options.reduction != "mean" or call.labels is None or is_valid is None:
        return weights.contiguous()
    # The backend reports a label outside the vocabulary.
    total = torch.where(is_valid, weights[call.labels.clamp(0, len(weights) - 1)], 0).sum()
    return weights * torch.where(total == 0, 0, is_valid.sum() / total)


def _flatten_per_row(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if values is None:
        return None
    if values.dim() != 1 or values.dtype != dtype:
        values = values.reshape(-1).to(dtype)
    return values.contiguous()


def _flatten_input(inputs: LogitsInput) -> LogitsInput:
    activations, weight, bias = inputs
    if activations.dim() != 2:
        activations = activations.reshape(-1, activations.shape[-1])
    if bias is not None and bias.dim() != 1:
        bias = bias.reshape(-1)
    return LogitsInput(activations, weight, bias)


def _get_logit_dtype(student: LogitsInput, teacher: LogitsInput | None) -> torch.dtype:
    """Return the operands' promoted dtype, or the autocast dtype for a projection."""
    dtype = student.activations.dtype
    for tensor in (*student[1:], *(teacher or ())):
        if tensor is not None and tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    if student.weight is not None and dtype != torch.float64:
        device_type = student.activations.device.type
        if is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return dtype
