"""The four losses against float64, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import conmt_kernels as ops
import reference
from reference import append_grads, assert_close, copy_to_float64


def randn(*shape, dtype=torch.float32, scale=2.0):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_()


@pytest.mark.parametrize("vocab_size", [1, 7, 32_001, 250_027])
def test_any_vocab_size(target, dtype, vocab_size):
    logits, teacher = randn(2, vocab_size, dtype=dtype), randn(2, vocab_size, dtype=dtype)
    labels = torch.tensor([vocab_size - 1, 0])
    options = {"target": labels, "label_smoothing": 0.1, "temperature": 2.0}
    grad_output = torch.tensor(256.0)  # keeps fp16 gradients normal
    actual = ops.kl_loss(logits, teacher, teacher_grad=True, **options)
    exact = copy_to_float64(logits, teacher)
    expected = append_grads(reference.compute_loss(*exact, **options), exact, grad_output)
    assert_close(append_grads(actual, [logits, teacher], grad_output), expected, dtype, atol=2e-5)
    assert actual.dtype == torch.float32


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_equals_torch(target, dtype, reduction, smoothing):
    logits, labels = randn(2, 3, 130, dtype=dtype), torch.tensor([[0, 5, 129], [9, 5, 64]])
    options = {"ignore_index": 5, "label_smoothing": smoothing, "reduction": reduction}
    (exact,) = copy_to_float64(logits)
    expected = functional.cross_entropy(exact.transpose(1, 2), labels, **options)
    actual = ops.cross_entropy(logits, labels, **options)
    assert_close(append_grads(actual, [logits]), append_grads(expected, [exact]), dtype)


@given(data=st.data())
def test_random_shapes_strides_masks_and_options(target, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    token_shape = draw(st.lists(st.integers(0, 3), max_size=2))
    vocab_size, linear = draw(st.integers(1, 300)), draw(st.booleans())

    def draw_operand(*shape):
        layout = draw(st.sampled_from(["dense", "sliced", "transposed", "shifted", "expanded"]))
        values = torch.randn(shape)
        if layout == "sliced":
            values = torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2]
        elif layout == "transposed":
            values = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
        elif layout == "shifted":
            values = torch.randn(values.numel() + 1)[1:].view(shape)
        elif layout == "expanded":
            values = torch.randn(shape[-1]).expand(shape)
        return values.requires_grad_()

    options = {
        "mask": torch.rand(token_shape) < 0.7 if draw(st.booleans()) else None,
        "target": torch.randint(-1, vocab_size, token_shape) if draw(st.booleans()) else None,
        "ignore_index": -1,
        "temperature": draw(st.sampled_from([1.0, 0.5, 3.0])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.2, 1.0])),
        "nll_weight": draw(st.sampled_from([1.0, 0.3, 0.0])),
        "kl_weight": draw(st.sampled_from([1.0, 2.5])),
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
    }
    if linear:
        hidden_sizes = draw(st.integers(1, 9)), draw(st.integers(1, 9))
        inputs = [
            draw_operand(*s)
            for w in hidden_sizes
            for s in ((*token_shape, w), (vocab_size, w), (vocab_size,))
        ]
        h, w, b, th, tw, tb = inputs
        actual = ops.linear_kl_loss(
            h, w, th, tw, bias=b, teacher_bias=tb, teacher_grad=True, **options
        )
        exact = copy_to_float64(*inputs)
        expected = reference.compute_loss(
            functional.linear(*exact[:3]), functional.linear(*exact[3:]), **options
        )
    else:
        inputs = [draw_operand(*token_shape, vocab_size) for _ in range(2)]
        actual = ops.kl_loss(*inputs, teacher_grad=True, **options)
        exact = copy_to_float64(*inputs)
        expected = reference.compute_loss(*exact, **options)
    grad_output = torch.rand(actual.shape) if draw(st.booleans()) else None
    assert_close(
        append_grads(actual, inputs, grad_output),
        append_grads(expected, exact, grad_output),
        atol=3e-5,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_losses_over_several_chunks(target, dtype, reduction, monkeypatch):
    monkeypatch.setattr("conmt_kernels.losses.linear.get_chunk_size", lambda *_, **__: 4)
    hidden, teacher_hidden = randn(11, 24, dtype=dtype), randn(11, 8, dtype=dtype).detach()
    weight, bias = randn(70, 24, dtype=dtype, scale=0.1), randn(70, dtype=dtype, scale=0.5)
    teacher_weight = randn(70, 8, dtype=dtype, scale=0.1).detach()
    labels = torch.tensor([1, 2, -100, 69, 0, 5, 5, -100, 8, 9, 10])
    inputs, exact = [hidden, weight, bias], copy_to_float64(hidden, weight, bias)
    grad_output = torch.rand(11) if reduction == "none" else torch.tensor(3.0)

    actual = ops.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction=reduction)
    expected = reference.compute_loss(functional.linear(*exact), None, labels, reduction=reduction)
    assert_close(
        append_grads(actual, inputs, grad_output), append_grads(expected, exact, grad_output), dtype
    )

    options = {"mask": labels >= 0, "reduction": reduction}
    actual = ops.linear_kl_loss(
        hidden, weight, teacher_hidden, teacher_weight, bias=bias, **options
    )
    teacher = teacher_hidden.double() @ teacher_weight.double().T
    expected = reference.compute_loss(functional.linear(*exact), teacher, **options)
    assert_close(
        append_grads(actual, inputs, grad_output), append_grads(expected, exact, grad_output), dtype
    )


@pytest.mark.parametrize(
    "row_count, vocab_size, hidden_size", [(1100, 9000, 40), (300, 40_000, 160)]
)
def test_linear_loss_with_default_chunk_size(dtype, row_count, vocab_size, hidden_size):
    hidden, weight = (
        randn(row_count, hidden_size, dtype=dtype),
        randn(vocab_size, hidden_size, dtype=dtype, scale=0.1),
    )
    labels, grad_output = torch.randint(vocab_size, (row_count,)), torch.tensor(1024.0)
    actual = ops.linear_cross_entropy(hidden, weight, labels)
    exact = copy_to_float64(hidden, weight)
    expected = append_grads(
        reference.compute_loss(functional.linear(*exact), None, labels), exact, grad_output
    )
    assert_close(append_grads(actual, [hidden, weight], grad_output), expected, dtype)


def test_teacher_gets_no_gradient_by_default(target):
    logits, teacher, weight = randn(3, 9), randn(3, 9), randn(5, 9)
    teacher_weight, teacher_bias = randn(5, 9), randn(5)
    ops.kl_loss(logits, teacher).backward()
    ops.linear_kl_loss(
        logits, weight, teacher, teacher_weight, teacher_bias=teacher_bias
    ).backward()
    assert teacher.grad is teacher_weight.grad is teacher_bias.grad is None
    assert logits.grad.abs().sum() > 0


def test_teacher_with_a_different_dtype(target):
    logits, teacher = randn(3, 50, dtype=torch.bfloat16), randn(3, 50).detach()
    (exact,) = copy_to_float64(logits)
    actual = append_grads(ops.kl_loss(logits, teacher), [logits])
    assert_close(
        actual, append_grads(reference.compute_loss(exact, teacher), [exact]), torch.bfloat16
    )
    assert_close(actual[:1], [reference.compute_loss(exact, teacher)])


def test_modules_match_the_functions():
    hidden, weight, labels = randn(4, 6), randn(9, 6), torch.tensor([0, 8, 3, 3])
    logits, mask = hidden @ weight.T, torch.tensor([True, False, True, True])
    actual = [
        ops.CrossEntropyLoss(label_smoothing=0.1)(logits, labels),
        ops.LinearCrossEntropyLoss(label_smoothing=0.1)(hidden, weight, labels),
        ops.KLLoss(temperature=2.0)(logits, -logits, mask=mask),
        ops.LinearKLLoss(temperature=2.0)(hidden, weight, -hidden, weight, mask=mask),
    ]
    hard = reference.compute_loss(logits, None, labels, label_smoothing=0.1)
    soft = reference.compute_loss(logits, -logits, mask=mask, temperature=2.0)
    assert_close(actual, [hard, hard, soft, soft])
    with pytest.raises(TypeError, match="temprature"):
        ops.KLLoss(temprature=2.0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ops.kl_loss(x, x[:, :3]), "must be equal"),
        (lambda x: ops.kl_loss(x, x, mask=torch.ones(3)), "must be torch.bool"),
        (lambda x: ops.kl_loss(x, x, temperature=0), "positive"),
        (lambda x: ops.kl_loss(x, x, reduction="batchmean"), "must be 'mean'"),
        (lambda x: ops.kl_loss(x, x, backend="gpu"), "unknown backend"),
        (lambda x: ops.kl_loss(x, x, backend="cuda"), "CUDA tensors only"),
        (lambda x: ops.kl_loss(x.long(), x), "floating point"),
        (lambda x: ops.cross_entropy(x, torch.zeros(4).long()), "last dimension"),
        (lambda x: ops.cross_entropy(x, torch.zeros(3)), "must be torch.int64"),
        (lambda x: ops.linear_cross_entropy(x, x.T, torch.zeros(3).long()), r"\[vocab_size, 4\]"),
        (lambda x: ops.linear_kl_loss(x, x, x, x, bias=x[0]), r"shape \[3\]"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(3, 4))
