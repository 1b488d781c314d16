"""Float64 reference formulas that share no code with the packages under test."""

import torch
from torch.nn import functional


def compute_loss(
    logits,
    teacher=None,
    target=None,
    *,
    mask=None,
    temperature=1.0,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    nll_weight=1.0,
    kl_weight=1.0,
    dtype=torch.float64,
):
    is_valid = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    if mask is not None:
        is_valid &= mask
    if target is not None:
        is_valid &= target != ignore_index
    student = logits[is_valid].to(dtype)
    values = student.new_zeros(len(student))
    if target is not None and len(student):
        values = values + nll_weight * functional.cross_entropy(
            student, target[is_valid], label_smoothing=label_smoothing, reduction="none"
        )
    if teacher is not None:
        log_p = (student / temperature).log_softmax(-1)
        log_q = (teacher[is_valid].to(dtype) / temperature).log_softmax(-1)
        divergence = functional.kl_div(log_p, log_q, log_target=True, reduction="none")
        values = values + kl_weight * divergence.sum(-1)
    values = values + 0 * student[:, 0].nan_to_num(neginf=0)  # a graph even with no tokens
    if reduction == "none":
        return values.new_zeros(is_valid.shape).masked_scatter(is_valid, values)
    return values.sum() / (max(len(values), 1) if reduction == "mean" else 1)


def copy_to_float64(*tensors):
    return [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]


def append_grads(value, inputs, grad_output=None):
    """Return `value`, followed by its gradient for each input that requires one."""
    inputs = [t for t in inputs if t.requires_grad]
    grad_output = torch.ones_like(value) if grad_output is None else grad_output.to(value)
    return [value, *torch.autograd.grad(value, inputs, grad_output)]


def compute_relative_error(actual, expected):
    """Return the norm of the difference, relative to the norm of `expected`."""
    assert actual.shape == expected.shape
    difference = actual.detach().cpu().double() - expected.detach().cpu().double()
    return float(difference.norm() / expected.detach().double().norm().clamp_min(1e-30))


TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_close(actual, expected, dtype=torch.float32, atol=1e-6):
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        norm = float(e.detach().double().norm())
        absolute_error = compute_relative_error(a, e) * max(norm, 1e-30)
        assert absolute_error <= TOLERANCE[dtype] * norm + atol, f"result {index}"
