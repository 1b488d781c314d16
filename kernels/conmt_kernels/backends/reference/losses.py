"""The reference implementation of `RowLoss`."""

import math

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import Objective, RowTerms
from conmt_kernels.backends.reference import upcast


def _differs(option: float | Tensor, neutral: float) -> bool:
    """An option that is a tensor always applies, so that its value is never read."""
    return isinstance(option, Tensor) or option != neutral


def _scale_logits(logits: Tensor, factor: float | Tensor) -> Tensor:
    if not isinstance(factor, Tensor):
        return logits * factor
    is_finite = logits.isfinite()  # -inf would make the gradient of `factor` NaN
    return torch.where(is_finite, torch.where(is_finite, logits, 0) * factor, logits)


def _transform_logits(logits: Tensor, scale: float, softcap: float) -> Tensor:
    if _differs(softcap, math.inf):
        return softcap * _scale_logits(upcast(logits), scale / softcap).tanh()
    return _scale_logits(upcast(logits), scale) if _differs(scale, 1) else logits


def _compute_smoothed_nll(
    logits: Tensor, labels: Tensor, smoothing: float, class_weight: Tensor | None = None
) -> Tensor:
    log_p = upcast(logits).log_softmax(-1)
    if class_weight is not None:
        log_p = log_p * class_weight
    nll = -log_p.gather(-1, labels[:, None])[:, 0]
    if _differs(smoothing, 0):
        return (1 - smoothing) * nll - smoothing * log_p.mean(-1)
    return nll


def _compute_log_probs(logits: Tensor, temperature: float) -> Tensor:
    if isinstance(temperature, Tensor):
        return _scale_logits(upcast(logits), 1 / temperature).log_softmax(-1)
    return (upcast(logits) / temperature).log_softmax(-1)


def _compute_kl_divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    """Return KL(q ‖ p)."""
    q = log_q.exp()
    return (q * torch.where(q == 0, 0, log_q - log_p)).sum(-1)


def _compute_jsd(log_p: Tensor, log_q: Tensor) -> Tensor:
    # Unlike `logaddexp`, this has finite derivatives of every order if a probability is 0.
    shift = torch.maximum(log_p, log_q).detach().nan_to_num(neginf=0)
    mixture = ((log_p - shift).exp() + (log_q - shift).exp()) / 2
    log_m = torch.where(mixture == 0, 1, mixture).log() + shift
    return (_compute_kl_divergence(log_p, log_m) + _compute_kl_divergence(log_q, log_m)) / 2


def compute_row_terms(
    student: Tensor,
    teacher: Tensor | None,
    labels: Tensor | None,
    class_weight: Tensor | None,
    objective: Objective,
) -> Tensor:
    """Return [row_count, RowTerms] for logits [row_count, vocab_size]."""
    student = _transform_logits(student, objective.logit_scale, objective.softcap)
    zeros = torch.zeros_like(upcast(student[:, 0]))
    nll = teacher_nll = kl = reverse_kl = jsd = zeros

    def compute_log_probs(*models: Tensor) -> list[Tensor]:
        return [_compute_log_probs(logits, objective.temperature) for logits in models]

    if labels is not None and _differs(objective.nll_weight, 0):
        nll = _compute_smoothed_nll(student, labels, objective.smoothing, class_weight)
    if teacher is not None:
        teacher = _transform_logits(
            teacher, objective.teacher_logit_scale, objective.teacher_softcap
        )
        if labels is not None and _differs(objective.teacher_nll_weight, 0):
            teacher_nll = _compute_smoothed_nll(teacher, labels, objective.smoothing)
        if _differs(objective.kl_weight, 0):
            kl = _compute_kl_divergence(*compute_log_probs(teacher, student))
        if _differs(objective.reverse_kl_weight, 0):
            reverse_kl = _compute_kl_divergence(*compute_log_probs(student, teacher))
        if _differs(objective.jsd_weight, 0):
            jsd = objective.jsd_weight * _compute_jsd(*compute_log_probs(student, teacher))
    # If all weights are 0, the loss must still have a zero gradient.
    loss = upcast(student[:, :0]).sum(-1) + jsd
    if _differs(objective.z_loss_weight, 0):
        loss = loss + objective.z_loss_weight * upcast(student).logsumexp(-1).square()
    loss = loss + objective.nll_weight * nll + objective.teacher_nll_weight * teacher_nll
    loss = loss + objective.kl_weight * kl + objective.reverse_kl_weight * reverse_kl
    terms = RowTerms(
        loss=loss,
        valid_count=zeros + 1,
        nll=nll,
        teacher_nll=teacher_nll,
        kl=kl,
        reverse_kl=reverse_kl,
    )
    return torch.stack(tuple(terms), dim=1)
