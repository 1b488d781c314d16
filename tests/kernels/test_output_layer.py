"""The trainer's loss: four terms and student and teacher gradients from one pass."""

import pytest
import torch

import reference
from conmt_kernels.backends.primitives import Objective, RowLoss
from conmt_kernels.losses.call import LogitsInput
from conmt_kernels.losses.output_layer import compute_output_losses
from reference import append_grads, assert_close, copy_to_float64


@pytest.mark.parametrize(
    "weights", [(1.0, 1.0, 1.25, 0.0), (0.5, 0.5, 0.75, 0.75), (0.0, 1.0, 1.0, 0.0), (1, 0, 2, 0)]
)
@pytest.mark.parametrize("vocab_size", [64, 9001])
def test_terms_and_gradients(target, dtype, expect_launches, weights, vocab_size):
    shapes = (5, 8), (5, 8), (vocab_size, 8), vocab_size
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    labels, row_weights = torch.tensor([0, vocab_size - 1, -100, 9, 3]), torch.rand(5)

    hidden, teacher_hidden, weight, bias = exact = copy_to_float64(*inputs)
    student, teacher = hidden @ weight.T + bias, teacher_hidden @ weight.T + bias
    row_losses = [
        reference.compute_loss(student, None, labels, label_smoothing=0.1, reduction="none"),
        reference.compute_loss(teacher, None, labels, label_smoothing=0.1, reduction="none"),
        reference.compute_loss(student, teacher, mask=labels >= 0, reduction="none"),
        reference.compute_loss(teacher, student, mask=labels >= 0, reduction="none"),
    ]
    terms = [
        (values * row_weights).sum() * (w != 0)
        for values, w in zip(row_losses, weights, strict=True)
    ]
    loss = sum(w * term for w, term in zip(weights, terms, strict=True))

    with expect_launches(RowLoss):
        logits_inputs = (LogitsInput(values, *inputs[2:]) for values in inputs[:2])
        actual = compute_output_losses(
            *logits_inputs, labels, Objective(*weights, smoothing=0.1), row_weights
        )
        grads = append_grads(actual.loss, inputs, torch.tensor(8.0))
    assert_close([actual.nll, actual.teacher_nll, actual.kl, actual.reverse_kl], terms, dtype)
    for grad, expected in zip(grads, append_grads(loss, exact, torch.tensor(8.0)), strict=True):
        # The logits themselves are rounded to the dtype, and here they reach 15.
        assert reference.compute_relative_error(grad, expected) < 3 * reference.TOLERANCE[dtype]
