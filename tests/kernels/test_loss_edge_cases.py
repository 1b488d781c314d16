"""Numerical edge cases that other fused losses get wrong."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import conmt_kernels as ops
import reference
from reference import append_grads, assert_close, compute_relative_error, copy_to_float64


def test_fp16_with_a_loss_scale_is_no_worse_than_eager(target):
    row_count = 4096 if target.name.startswith("cpu") or target.device.type == "cuda" else 16
    vocab_size, scale = 2000, torch.tensor(65536.0 * row_count / 4096)
    hidden = torch.randn(row_count, 16).half().requires_grad_()
    weight = (torch.randn(vocab_size, 16) * 0.05).half().requires_grad_()
    teacher = (hidden + 0.3 * torch.randn_like(hidden)).detach()
    logits, teacher_logits = (
        (hidden @ weight.T).detach().requires_grad_(),
        (teacher @ weight.T).detach(),
    )

    def compute_linear_loss(h, w, dtype):
        return reference.compute_loss(h @ w.T, teacher.to(h) @ w.detach().T, dtype=dtype)

    cases = [
        (
            ops.linear_kl_loss(hidden, weight, teacher, weight),
            [hidden, weight],
            compute_linear_loss,
        ),
        (
            ops.kl_loss(logits, teacher_logits),
            [logits],
            lambda x, dtype: reference.compute_loss(x, teacher_logits, dtype=dtype),
        ),
    ]
    for actual, inputs, reference_loss in cases:
        exact = copy_to_float64(*inputs)
        expected = append_grads(reference_loss(*exact, torch.float64), exact, scale)[1:]
        eager = append_grads(reference_loss(*inputs, torch.float32), inputs, scale)[1:]
        for a, b, e in zip(append_grads(actual, inputs, scale)[1:], eager, expected, strict=True):
            assert compute_relative_error(a, e) <= 1.1 * compute_relative_error(b, e)


def test_inputs_are_unchanged(target, dtype):
    inputs = [torch.randn(4, 4).to(dtype).requires_grad_() for _ in range(4)]
    labels, mask = torch.tensor([0, -100, 2, 3]), torch.tensor([True, True, False, True])
    all_inputs = [*inputs, labels, mask]
    before = [t.detach().clone() for t in all_inputs]
    options = {"target": labels, "mask": mask, "teacher_grad": True}
    (2 * ops.kl_loss(*inputs[:2], **options) + ops.linear_kl_loss(*inputs, **options)).backward()
    assert all(map(torch.equal, all_inputs, before))


@pytest.mark.parametrize("row_count", [0, 3])
def test_loss_and_gradients_are_zero_without_valid_tokens(target, dtype, row_count):
    hidden, weight, bias = (
        torch.randn(s).to(dtype).requires_grad_() for s in ((row_count, 5), (5, 5), 5)
    )
    labels, mask = torch.full((row_count,), -100), torch.zeros(row_count, dtype=torch.bool)
    for loss, inputs in (
        (ops.cross_entropy(hidden, labels), [hidden]),
        (ops.kl_loss(hidden, -hidden, mask=mask), [hidden]),
        (ops.linear_cross_entropy(hidden, weight, labels, bias=bias), [hidden, weight, bias]),
        (ops.linear_kl_loss(hidden, weight, -hidden, weight, mask=mask), [hidden, weight]),
    ):
        results = append_grads(loss, inputs)
        assert [r.shape for r in results[1:]] == [t.shape for t in inputs]
        assert not any(result.any() for result in results)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_nan_in_masked_rows_has_no_effect(target, linear, create_graph):
    activations, weight = torch.randn(2, 4, 6), torch.randn(6, 6, requires_grad=True)
    options = {"mask": torch.tensor([True, False, True, True]), "teacher_grad": True}
    options["target"] = torch.tensor([1, 999, -100, 2])  # a masked label is never read either

    def compute_results(activations):
        student, teacher = (r.clone().requires_grad_() for r in activations)
        if linear:
            loss = ops.linear_kl_loss(student, weight, teacher, weight, **options)
        else:
            loss = ops.kl_loss(student, teacher, **options)
        inputs = [student, teacher] + [weight] * linear
        return [loss, *torch.autograd.grad(loss, inputs, create_graph=create_graph)]

    with_nan = activations.clone()
    with_nan[:, 1:3] = math.nan
    assert all(map(torch.equal, compute_results(with_nan), compute_results(activations)))


@pytest.mark.parametrize("masked_logit", [-math.inf, -1e4, "min"])
def test_zero_probability_tokens_do_not_contribute(target, dtype, masked_logit):
    masked_logit = torch.finfo(dtype).min if masked_logit == "min" else masked_logit
    logits, teacher = torch.randn(2, 2, 5000).to(dtype)
    # Whole blocks of them, before any real logit.
    logits[:, :4500] = teacher[:, :4600] = masked_logit
    inputs, labels = [logits.requires_grad_(), teacher.requires_grad_()], torch.tensor([4999, 4500])
    actual = append_grads(ops.kl_loss(*inputs, target=labels, teacher_grad=True), inputs)

    s, t = exact = copy_to_float64(logits[:, 4500:], teacher[:, 4600:])
    log_q = t.log_softmax(-1)
    kl = (log_q.exp() * (log_q - s.log_softmax(-1)[:, 100:])).sum(-1).mean()
    loss, *grads = append_grads(kl + functional.cross_entropy(s, labels - 4500), exact)
    grads = [functional.pad(grad, (5000 - grad.shape[1], 0)) for grad in grads]
    assert_close(actual, [loss, *grads], dtype)


@pytest.mark.parametrize("nonfinite", [math.nan, math.inf])
@pytest.mark.parametrize("operand_index", [0, 1])
def test_nonfinite_logit_in_a_valid_row_propagates(target, dtype, nonfinite, operand_index):
    pair = torch.randn(2, 2, 100).to(dtype)
    pair[operand_index, 1, 97] = nonfinite
    logits = pair[0].requires_grad_()
    loss, grad = append_grads(ops.kl_loss(logits, pair[1]), [logits])
    assert not loss.isfinite()
    assert not grad[1].isfinite().all()
    assert grad[0].isfinite().all()


def test_kl_is_infinite_if_the_student_probability_is_zero(target):
    logits = torch.tensor([[0.0, -math.inf, 1.0]])
    assert ops.kl_loss(logits, torch.zeros(1, 3)) == math.inf
    labels = torch.tensor([2])
    unweighted = ops.kl_loss(logits, torch.zeros(1, 3), target=labels, kl_weight=0)
    assert unweighted.item() == pytest.approx(math.log(1 + math.exp(-1)))


def test_large_logits(target):
    logits = (torch.randn(3, 40) + 3e4).requires_grad_()
    teacher, labels = torch.randn(3, 40) * 50, torch.tensor([0, 1, 2])
    (exact,) = copy_to_float64(logits)
    actual = append_grads(ops.kl_loss(logits, teacher, target=labels), [logits])
    assert_close(actual, append_grads(reference.compute_loss(exact, teacher, labels), [exact]))


def test_one_tensor_as_both_weights(target):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 6), (4, 6), (9, 6))]
    hidden, teacher, weight = inputs
    h, t, w = exact = copy_to_float64(*inputs)
    expected = append_grads(reference.compute_loss(h @ w.T, t @ w.T), exact)
    for create_graph in (False, True):
        loss = ops.linear_kl_loss(hidden, weight, teacher, weight, teacher_grad=True)
        assert_close(
            [loss, *torch.autograd.grad(loss, inputs, create_graph=create_graph)], expected
        )


@pytest.mark.slow
def test_offsets_past_2_to_the_31(target):
    if target.backend == "reference":
        pytest.skip("the reference backend would page in all 4 GB")
    row_count, vocab_size = 2**31 // 250_027 + 2, 250_027
    # Masked rows are never paged in.
    logits = torch.empty(row_count, vocab_size, dtype=torch.bfloat16)
    logits[-1] = torch.randn(vocab_size)
    labels = torch.full((row_count,), -100)
    labels[-1] = 77
    # Elsewhere the gradient's 4 GB would take minutes, or repeat the same code.
    logits.requires_grad_(target.device.type == "cuda" or target.name == "cpu-baseline")
    loss = ops.cross_entropy(logits, labels)
    (exact,) = copy_to_float64(logits[-1:].detach().requires_grad_())
    expected = append_grads(reference.compute_loss(exact, None, labels[-1:]), [exact])
    assert_close([loss], expected[:1])
    if logits.requires_grad:
        assert_close([torch.autograd.grad(loss, logits)[0][-1:]], expected[1:], torch.bfloat16)


@pytest.mark.parametrize("label", [-1, 5, 2**32 + 1])
def test_label_outside_the_vocabulary(target, label):
    if target.device.type == "cpu":
        with pytest.raises((IndexError, RuntimeError), match=r"outside|out of bounds"):
            ops.cross_entropy(torch.randn(2, 5), torch.tensor([0, label]))
        return
    program = (  # a device assertion invalidates the CUDA context
        "import torch, conmt_kernels as k; torch.set_default_device('cuda');"
        f"x, y = torch.ones(1, 5), torch.tensor([{label}]);"
        f"k.cross_entropy(x, y, backend='{target.backend}').item()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "outside the vocabulary" in result.stderr + result.stdout
