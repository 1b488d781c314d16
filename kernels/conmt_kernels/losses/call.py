"""A validated call of a loss op, in the form that every backend accepts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import Objective, RowTerms

LOSS = RowTerms._fields.index("loss")
VALID_COUNT = RowTerms._fields.index("valid_count")


class LogitsInput(NamedTuple):
    """Logits [row_count, vocab_size], or hidden states with the projection that produces them."""

    activations: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def vocab_size(self) -> int:
        return self.activations.shape[-1] if self.weight is None else self.weight.shape[0]


class LossOptions(NamedTuple):
    objective: Objective
    reduction: str
    ignore_index: int
    dtype: torch.dtype  # of the logits
    backend: str


class Operands(NamedTuple):
    """One entry per student and teacher tensor: the tensor, its gradient, or a needs_grad flag."""

    student: Any = None
    student_weight: Any = None
    student_bias: Any = None
    teacher: Any = None
    teacher_weight: Any = None
    teacher_bias: Any = None

    def get_student(self) -> LogitsInput:
        return LogitsInput(self.student, self.student_weight, self.student_bias)

    def get_teacher(self) -> LogitsInput:
        return LogitsInput(self.teacher, self.teacher_weight, self.teacher_bias)


NO_GRADS = Operands(False, False, False, False, False, False)


class LossCall(NamedTuple):
    student: LogitsInput
    teacher: LogitsInput | None
    labels: Tensor | None  # int64 [row_count]
    mask: Tensor | None  # bool [row_count]
    options: LossOptions
    class_weight: Tensor | None = None  # [vocab_size]; a mean still divides by the valid rows
    # Under `torch.compile`, it may replace `options.objective`. See objective.py.
    objective_values: Tensor | None = None

    def get_operands(self) -> Operands:
        return Operands(*self.student, *(self.teacher or ()))

    def get_tensors(self) -> tuple[Tensor | None, ...]:
        """Return all tensors as a flat tuple, for autograd and the custom ops."""
        return (
            *self.get_operands(),
            self.labels,
            self.mask,
            self.class_weight,
            self.objective_values,
        )

    @staticmethod
    def from_tensors(tensors: Sequence[Any], options: LossOptions) -> "LossCall":
        *operand_tensors, labels, mask, class_weight, objective_values = tensors
        operands = Operands(*operand_tensors)
        teacher = None if operands.teacher is None else operands.get_teacher()
        return LossCall(
            operands.get_student(), teacher, labels, mask, options, class_weight, objective_values
        )

    @property
    def is_linear(self) -> bool:
        return self.student.weight is not None

    def get_needs_grad(self) -> Operands:
        grad_enabled = torch.is_grad_enabled()
        return Operands(
            *[grad_enabled and x is not None and x.requires_grad for x in self.get_operands()]
        )

    def get_valid_mask(self) -> Tensor | None:
        """Return the mask of rows that are neither masked nor ignored, or None if all are valid."""
        if self.labels is None:
            return self.mask
        has_label = self.labels != self.options.ignore_index
        return has_label if self.mask is None else has_label & self.mask

    def get_row_scale(self) -> Tensor | None:
        """Return the factor that the reduction applies to each row's loss, or None for 1."""
        if self.options.reduction != "mean":
            return None
        activations = self.student.activations
        is_valid = self.get_valid_mask()
        if is_valid is None:
            return activations.new_full((), 1 / max(activations.shape[0], 1), dtype=torch.float32)
        return is_valid.sum(dtype=torch.float32).clamp_min_(1).reciprocal_()

    def reduce_terms(self, terms: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the reduced loss, and for a mean also the number of valid rows."""
        if self.options.reduction == "none":
            return terms[:, LOSS].clone(memory_format=torch.contiguous_format), None
        if self.options.reduction == "sum":
            return terms[:, LOSS].sum(), None
        totals = terms.sum(0)
        divisor = totals[VALID_COUNT].clamp_min(1)
        return totals[LOSS] / divisor, divisor
