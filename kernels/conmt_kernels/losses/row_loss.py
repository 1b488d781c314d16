"""Launch the `RowLoss` kernel on logits."""

import torch
from torch import Tensor

from conmt_kernels import backends
from conmt_kernels.backends.primitives import RowLoss, RowTerms
from conmt_kernels.losses.call import LossOptions


def allocate_terms(prototype: Tensor) -> Tensor:
    return prototype.new_empty(prototype.shape[0], len(RowTerms._fields), dtype=torch.float32)


def launch_row_loss(
    options: LossOptions,
    *,
    student: Tensor,
    teacher: Tensor | None,
    labels: Tensor | None,
    mask: Tensor | None,
    class_weight: Tensor | None,
    scale: Tensor | None,
    terms: Tensor | None,
    student_grad: Tensor | None,
    teacher_grad: Tensor | None,
    divisor: Tensor | None = None,
    softmax_stats: Tensor | None = None,
) -> None:
    """The arguments are those of `RowLoss`. `scale` is a scalar or [row_count].

    A gradient must have the shape and the strides of its logits. The columns that only one model
    has are padding: they are not read, and their gradient is 0.
    """
    row_count, vocab_size = student.shape
    row_stride = teacher_row_stride = student.stride(0)
    if teacher is not None:
        teacher_row_stride = teacher.stride(0)
        if teacher.shape[1] != vocab_size:
            vocab_size = min(vocab_size, teacher.shape[1])
            for grad in (student_grad, teacher_grad):
                if grad is not None:
                    grad[:, vocab_size:] = 0
    if row_count <= 1:  # the strides are arbitrary
        row_stride = teacher_row_stride = vocab_size
    mean_class_weight = None
    if class_weight is not None and options.objective.smoothing:
        mean_class_weight = class_weight[:vocab_size].mean()
    primitive = RowLoss(
        student=student,
        teacher=teacher,
        labels=labels,
        mask=mask,
        class_weight=class_weight,
        mean_class_weight=mean_class_weight,
        scale=scale,
        divisor=divisor,
        terms=terms,
        softmax_stats=softmax_stats,
        student_grad=student_grad,
        teacher_grad=teacher_grad,
        objective=options.objective,
        row_count=row_count,
        vocab_size=vocab_size,
        row_stride=row_stride,
        teacher_row_stride=teacher_row_stride,
        scale_stride=0 if scale is None else scale.dim(),
        ignore_index=options.ignore_index,
        dtype=student.dtype,
    )
    backends.BACKENDS[options.backend].launch(primitive, student.device)
