"""The cross-entropy L_N, the KL divergence L_W and the reconstruction loss L_S, on the fused ops.

A method binds a loss's data with `partial`, and `MetaOptimizer` supplies the student. A loss
returns its terms, each a mean over `Batch.counts`, and their weighted sum as "loss".
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from conmt_fast.data.tokens import PackedTokens
from conmt_fast.models.base import Model
from conmt_fast.models.builtin import ParallelDecoder
from conmt_fast.models.transformer import EncoderOutput
from conmt_fast.training.batch import Batch
from conmt_kernels.backends.primitives import Objective
from conmt_kernels.losses.call import LogitsInput
from conmt_kernels.losses.output_layer import compute_output_losses

LossTerms = dict[str, Tensor]


class Student(nn.Module):
    """All that is trained: the translation model and, for L_S, a parallel decoder."""

    def __init__(self, model: Model, reconstructor: ParallelDecoder | None = None) -> None:
        super().__init__()
        self.model = model
        self.reconstructor = reconstructor

    def count_matrix_blocks(self) -> dict[str, int]:
        """Return the number of projections in each linear layer's weight, except the output's."""
        return {
            f"{name}.weight": getattr(module, "block_count", 1)
            for name, module in self.named_modules()
            if isinstance(module, nn.Linear) and module.weight is not self.model.output_weight
        }


class LossWeights(NamedTuple):
    """The weights of the terms on a paraphrase. A term of weight 0 is not computed."""

    kl: float  # L_W
    reconstruction: float  # L_S
    nll: float  # L_N(xᵢ, y)
    smoothing: float


def _bind_output_layer(model: Model, hidden_states: Tensor) -> LogitsInput:
    """The loss computes the logits, one chunk at a time."""
    return LogitsInput(hidden_states, model.output_weight, model.output_bias)


def compute_logits(model: Model, x: PackedTokens, y: PackedTokens) -> LogitsInput:
    return _bind_output_layer(model, model.decode(model.encode(x), y))


def compute_nll_loss(
    x: PackedTokens, batch: Batch, smoothing: float, student: Student, weight: float = 1.0
) -> LossTerms:
    """Return `weight` · L_N(x, y), Eq. 2."""
    logits = compute_logits(student.model, x, batch.y)
    objective = Objective(nll_weight=weight, smoothing=smoothing)
    terms = compute_output_losses(logits, None, batch.y.labels, objective, 1 / batch.counts[0])
    return {"loss": terms.loss, "L_N": terms.loss}


def compute_distillation_loss(batch: Batch, student: Student) -> LossTerms:
    """Return L_W from the teacher's stored states. Both models have the same output layer."""
    logits = compute_logits(student.model, batch.x, batch.y)
    states = batch.teacher_states.view(torch.float16).view(len(batch.y.ids), -1)
    teacher = _bind_output_layer(student.model, states.to(student.model.output_weight.dtype))
    objective = Objective(nll_weight=0.0, kl_weight=1.0)
    terms = compute_output_losses(logits, teacher, batch.y.labels, objective, 1 / batch.counts[0])
    return {"loss": terms.loss, "L_W": terms.kl}


def compute_rdrop_loss(batch: Batch, weights: LossWeights, student: Student) -> LossTerms:
    """Return the mean of L_N + weight · KL over both orders of two dropout passes."""
    first = compute_logits(student.model, batch.x, batch.y)
    second = compute_logits(student.model, batch.x, batch.y)
    objective = Objective(
        nll_weight=0.5,
        teacher_nll_weight=0.5,
        kl_weight=weights.kl / 2,
        reverse_kl_weight=weights.kl / 2,
        smoothing=weights.smoothing,
    )
    terms = compute_output_losses(first, second, batch.y.labels, objective, 1 / batch.counts[0])
    nll = (terms.nll + terms.teacher_nll) / 2
    return {"loss": terms.loss, "L_N": nll, "L_W": (terms.kl + terms.reverse_kl) / 2}


def _encode_and_reconstruct(batch: Batch, student: Student) -> tuple[EncoderOutput, Tensor | None]:
    """Return the encoding of `other_x` and, if the batch has its inputs, L_S, in one pass.

    Eq. 7: predict the tokens that b shares with a from the encoding of a, and the reverse.
    """
    model = student.model
    if batch.reconstruction is None or student.reconstructor is None:
        return model.encode(batch.other_x), None
    a_then_b, b_then_a, count_indices = batch.reconstruction
    encoding = model.encode(a_then_b)
    logits = _bind_output_layer(model, student.reconstructor(model, encoding, b_then_a))
    row_weights = 1 / batch.counts.index_select(0, count_indices)
    objective = Objective(nll_weight=1.0)
    loss = compute_output_losses(logits, None, b_then_a.labels, objective, row_weights).loss
    return EncoderOutput(encoding.states[: len(batch.other_x.ids)], batch.other_x.varlen), loss


def compute_paraphrase_losses(
    batch: Batch,
    teacher: LogitsInput,
    weights: LossWeights,
    student: Student,
    teacher_nll: float = 0.0,
) -> LossTerms:
    """Return L_S, L_W (Eq. 8) and L_N of `other_x`. A teacher that requires grad is trained too."""
    encoding, reconstruction = _encode_and_reconstruct(batch, student)
    losses: LossTerms = {}
    if weights.kl or weights.nll or teacher_nll:
        y = batch.y if batch.cut_y is None else batch.cut_y
        logits = _bind_output_layer(student.model, student.model.decode(encoding, y))
        objective = Objective(weights.nll, teacher_nll, weights.kl, smoothing=weights.smoothing)
        used = teacher if weights.kl or teacher_nll else None
        terms = compute_output_losses(logits, used, batch.y.labels, objective, 1 / batch.counts[0])
        losses["loss"] = terms.loss
        if teacher_nll:
            losses["L_N"] = terms.teacher_nll
        if weights.nll:
            losses["L_N_i"] = terms.nll
        if weights.kl:
            losses["L_W"] = terms.kl
    if reconstruction is not None:
        losses["loss"] = losses.get("loss", 0) + weights.reconstruction * reconstruction
        losses["L_S"] = reconstruction
    return losses


def compute_mutual_losses(
    batch: Batch, weights: LossWeights, theta: Student, student: Student
) -> LossTerms:
    """Return L_N(x, y; θ), and the paraphrase losses with that same pass as a trained teacher."""
    teacher = compute_logits(theta.model, batch.x, batch.y)
    return compute_paraphrase_losses(batch, teacher, weights, student, teacher_nll=1.0)
