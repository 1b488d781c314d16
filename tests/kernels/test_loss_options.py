"""The output-layer options and the divergences, against float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import conmt_kernels as ops
from conmt_kernels.backends.primitives import RowLoss
from reference import append_grads, assert_close, compute_relative_error, copy_to_float64

DIVERGENCES = ["forward_kl", "reverse_kl", "symmetric_kl", "jsd"]
STUDENT_OPTIONS = {"logit_scale": 0.3, "softcap": 2.5, "z_loss_weight": 0.02}
TEACHER_OPTIONS = {"teacher_logit_scale": 1.7, "teacher_softcap": 4.0}


def transform_logits(logits, scale, softcap):
    return logits * scale if softcap is None else softcap * torch.tanh(logits * scale / softcap)


def compute_divergence(p, q, divergence):
    """`p` is the student's distribution. Classes of probability 0 are left out of each sum."""

    def compute_kl(a, b):
        return (a * (a.where(a > 0, 1) / b.where(a > 0, 1)).log()).sum(-1)

    match divergence:
        case "forward_kl":
            return compute_kl(q, p)
        case "reverse_kl":
            return compute_kl(p, q)
        case "symmetric_kl":
            return (compute_kl(q, p) + compute_kl(p, q)) / 2
    return (compute_kl(p, (p + q) / 2) + compute_kl(q, (p + q) / 2)) / 2


def compute_expected(logits, teacher=None, target=None, **options):
    """Return the loss of [row_count, vocab_size] logits, of which at least one row is valid."""
    get, reduction = options.get, options.get("reduction", "mean")
    vocab_size = min(logits.shape[1], (logits if teacher is None else teacher).shape[1])
    student = transform_logits(logits[:, :vocab_size], get("logit_scale", 1), get("softcap"))
    rows = get("z_loss_weight", 0) * student.logsumexp(-1) ** 2
    if teacher is not None:
        teacher = transform_logits(
            teacher[:, :vocab_size], get("teacher_logit_scale", 1), get("teacher_softcap")
        )
        p, q = ((x / get("temperature", 1)).softmax(-1) for x in (student, teacher))
        rows = rows + get("kl_weight", 1) * compute_divergence(
            p, q, get("divergence", "forward_kl")
        )
    is_valid = torch.ones(len(logits), dtype=torch.bool) if target is None else target != -100
    loss = rows * is_valid
    if reduction != "none":
        loss = loss.sum() / (is_valid.sum() if reduction == "mean" else 1)
    if target is None:
        return loss
    weight = None if get("class_weight") is None else get("class_weight")[:vocab_size].double()
    return loss + get("nll_weight", 1) * functional.cross_entropy(
        student, target, weight, reduction=reduction, label_smoothing=get("label_smoothing", 0.0)
    )


def randn(*shape, dtype=torch.float32, scale=2.0):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_()


def assert_kl_loss_matches(inputs, dtype=torch.float32, grad_output=None, **options):
    exact = copy_to_float64(*inputs)
    actual = append_grads(ops.kl_loss(*inputs, teacher_grad=True, **options), inputs, grad_output)
    assert_close(
        actual, append_grads(compute_expected(*exact, **options), exact, grad_output), dtype
    )


@pytest.mark.parametrize("name", [*STUDENT_OPTIONS, "class_weight"])
def test_each_cross_entropy_option(target, dtype, expect_launches, name):
    logits, labels = randn(4, 4203, dtype=dtype), torch.tensor([0, 4202, -100, 77])
    options = {name: STUDENT_OPTIONS.get(name, torch.rand(4203)), "label_smoothing": 0.1}
    (exact,) = copy_to_float64(logits)
    for grad_output in (torch.tensor(256.0), None):  # without and with precomputed gradients
        with expect_launches(RowLoss):
            loss = ops.cross_entropy(logits, labels, **options)
            actual = append_grads(loss, [logits], grad_output)
        expected = compute_expected(exact, None, labels, **options)
        assert_close(actual, append_grads(expected, [exact], grad_output), dtype, atol=1e-5)


@pytest.mark.parametrize("name", [*STUDENT_OPTIONS, *TEACHER_OPTIONS])
def test_each_kl_option(target, name):
    option = {name: (STUDENT_OPTIONS | TEACHER_OPTIONS)[name]}
    assert_kl_loss_matches([randn(3, 131), randn(3, 131)], temperature=2.0, **option)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_each_divergence_alone_and_with_every_option(target, dtype, divergence):
    inputs, labels = [randn(3, 9001, dtype=dtype) for _ in "st"], torch.tensor([9000, -100, 5])
    scale = torch.tensor(256.0)
    assert_kl_loss_matches(inputs, dtype, scale, divergence=divergence)
    assert_kl_loss_matches([inputs[0], inputs[1].detach()], dtype, scale, divergence=divergence)
    options = STUDENT_OPTIONS | TEACHER_OPTIONS | {"temperature": 0.7, "label_smoothing": 0.2}
    options |= {"target": labels, "class_weight": torch.rand(9001), "divergence": divergence}
    assert_kl_loss_matches(inputs, dtype, scale, **options)


@given(data=st.data())
def test_random_combinations(target, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    vocab_size, row_count = draw(st.integers(1, 300)), draw(st.integers(1, 4))
    padded_size = vocab_size + 64 - vocab_size % 64
    sizes = draw(st.permutations([vocab_size, vocab_size, padded_size]))[:2]
    candidates = STUDENT_OPTIONS | TEACHER_OPTIONS | {"temperature": 2.0, "kl_weight": 0.6}
    if draw(st.booleans()):
        labels = torch.randint(vocab_size, (row_count,))
        labels[1:2] = -100
        candidates |= {"class_weight": 0.1 + torch.rand(sizes[0]), "label_smoothing": 0.3}
        candidates["nll_weight"] = draw(st.sampled_from([0.0, 0.4]))
    else:
        labels = None
    options = {name: value for name, value in candidates.items() if draw(st.booleans())}
    options |= {"target": labels, "divergence": draw(st.sampled_from(DIVERGENCES))}
    options["reduction"] = draw(st.sampled_from(["mean", "sum", "none"]))
    if draw(st.booleans()):
        inputs = [randn(*s, scale=0.7) for v in sizes for s in ((row_count, 6), (v, 6), (v,))]
        h, w, b, th, tw, tb = inputs
        actual = ops.linear_kl_loss(h, w, th, tw, b, tb, teacher_grad=True, **options)
        exact = copy_to_float64(*inputs)
        logits = functional.linear(*exact[:3]), functional.linear(*exact[3:])
    else:
        inputs = [randn(row_count, size) for size in sizes]
        actual = ops.kl_loss(*inputs, teacher_grad=True, **options)
        logits = exact = copy_to_float64(*inputs)
    grad_output = torch.rand(actual.shape) if draw(st.booleans()) else None
    expected = append_grads(compute_expected(*logits, **options), exact, grad_output)
    assert_close(append_grads(actual, inputs, grad_output), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"logit_scale": 1e-3}, {"logit_scale": 300.0}, {}])
def test_linear_fp16_gradients_neither_overflow_nor_vanish(target, options, monkeypatch):
    monkeypatch.setattr("conmt_kernels.losses.linear.get_chunk_size", lambda *_, **__: 4)
    factor = options.get("logit_scale", 1) ** -0.5
    inputs = [randn(rows, 8, dtype=torch.float16, scale=0.5 * factor) for rows in (6, 200)]
    options = options or {"class_weight": 900 * torch.rand(200), "z_loss_weight": 50.0}
    labels, exact = torch.randint(200, (6,)), copy_to_float64(*inputs)
    actual = ops.linear_cross_entropy(*inputs, labels, reduction="sum", **options)
    expected = compute_expected(exact[0] @ exact[1].T, None, labels, reduction="sum", **options)
    assert_close(append_grads(actual, inputs), append_grads(expected, exact), torch.float16)


@pytest.mark.parametrize("divergence", ["reverse_kl", "jsd"])
@pytest.mark.parametrize("masked_logit", [-math.inf, -1e4])
def test_classes_of_probability_zero(target, divergence, masked_logit):
    logits, teacher = torch.randn(2, 2, 5000)
    logits[:, :4600] = teacher[:, :4500] = masked_logit
    if divergence == "jsd":  # it is finite even if the student has classes that the teacher lacks
        teacher[:, 4900:] = masked_logit
    inputs = [logits.requires_grad_(), teacher.requires_grad_()]
    assert_kl_loss_matches(inputs, divergence=divergence, logit_scale=0.5)


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("operand_index", [0, 1])
def test_nan_shows_only_in_a_valid_row(target, divergence, operand_index):
    pair = torch.randn(2, 3, 100)
    pair[operand_index, 1:, 97] = math.nan
    logits, mask = pair[0].requires_grad_(), torch.tensor([True, True, False])
    options = STUDENT_OPTIONS | TEACHER_OPTIONS | {"divergence": divergence, "reduction": "none"}
    loss, grad = append_grads(ops.kl_loss(logits, pair[1], mask=mask, **options), [logits])
    assert loss.isnan().tolist() == grad.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6])
def test_softcap_is_precise_from_tiny_to_saturated_logits(target, softcap):
    values = torch.logspace(-3, 3, 60)
    logits = torch.stack([torch.cat([values, -values]), torch.zeros(120)], 1)
    labels = torch.ones(120, dtype=torch.int64)
    actual = ops.cross_entropy(logits, labels, softcap=softcap, reduction="none")
    expected = functional.softplus(transform_logits(logits[:, 0].double(), 1, softcap), 1, 50)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=3e-7)


def test_class_weights_of_zero_give_a_loss_of_zero(target):
    logits, class_weight = randn(2, 3), torch.tensor([0.0, 0.0, 1.0])
    loss = ops.cross_entropy(logits, torch.tensor([0, 1]), class_weight=class_weight)
    assert not any(result.any() for result in append_grads(loss, [logits]))


def test_class_weight_follows_its_module():
    module = ops.CrossEntropyLoss(class_weight=torch.rand(5)).double()
    logits, labels = torch.randn(3, 5), torch.arange(3)
    assert module.class_weight.dtype == torch.float64
    expected = functional.cross_entropy(logits.double(), labels, module.class_weight)
    assert_close([module(logits, labels)], [expected])


def create_operands():
    return randn(4, 8, scale=1), randn(21, 8, scale=1), randn(24, 8, scale=1)


def compute_all_losses(hidden, weight, teacher_weight, is_expected=False):
    """Return a sum of the four losses, with every option and every divergence."""
    labels = torch.tensor([1, -100, 20, 4], device=hidden.device)
    class_weight = torch.linspace(0.5, 2, 21, device=hidden.device)
    options = STUDENT_OPTIONS | {"class_weight": class_weight, "label_smoothing": 0.1}
    kl_options = options | TEACHER_OPTIONS | {"teacher_grad": True, "temperature": 2.0}
    logits, teacher = hidden @ weight.T, hidden @ teacher_weight.T
    if is_expected:
        loss = 2 * compute_expected(logits, None, labels, **options)
    else:
        loss = ops.cross_entropy(logits, labels, **options)
        loss = loss + ops.linear_cross_entropy(hidden, weight, labels, **options)
    for index, divergence in enumerate(DIVERGENCES):
        kl_options |= {"divergence": divergence, "target": labels}
        if is_expected:
            loss = loss + compute_expected(logits, teacher, **kl_options)
        elif index % 2:
            loss = loss + ops.kl_loss(logits, teacher, **kl_options)
        else:
            loss = loss + ops.linear_kl_loss(hidden, weight, hidden, teacher_weight, **kl_options)
    return loss


def test_second_derivatives_are_exact(target):
    def compute_second_derivatives(inputs, is_expected):
        loss = compute_all_losses(*inputs, is_expected)
        grads = torch.autograd.grad(loss, inputs, create_graph=True)
        return append_grads(sum(grad.square().sum() for grad in grads), inputs)

    inputs = create_operands()
    expected = compute_second_derivatives(copy_to_float64(*inputs), True)
    assert_close(compute_second_derivatives(inputs, False), expected)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_options_compile_as_one_graph(compiler):
    torch.compiler.reset()
    inputs = create_operands()
    exact = copy_to_float64(*inputs)
    actual = torch.compile(compute_all_losses, fullgraph=True, backend=compiler)(*inputs)
    assert_close(
        append_grads(actual, inputs), append_grads(compute_all_losses(*exact, True), exact)
    )


@pytest.mark.parametrize(
    "compiler, name, create_value",
    [
        ("aot_eager", "kl_weight", float),
        ("aot_eager", "kl_weight", torch.tensor),
        *(
            pytest.param("inductor", name, float, marks=pytest.mark.slow)
            for name in ("kl_weight", "temperature", "label_smoothing", "softcap")
        ),
    ],
)
def test_a_scheduled_option_compiles_at_most_twice(compiler, name, create_value):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    hidden, weight, teacher = randn(3, 4), randn(9, 4), torch.randn(3, 4)
    labels = torch.arange(3)

    @torch.compile(fullgraph=True, backend=counter)
    def compute_loss(hidden, value):
        options = {"target": labels, "divergence": "symmetric_kl", name: value}
        loss = ops.linear_kl_loss(hidden, weight, teacher, weight, **options)
        return loss + ops.kl_loss(hidden, teacher, **options)

    for value in [0.25, 0.5, 1.0, 0.75, 0.125] + [0.0] * (name == "kl_weight"):
        h, w, t = exact = copy_to_float64(hidden, weight, teacher)
        options = {"target": labels, "divergence": "symmetric_kl", name: value}
        expected = compute_expected(h @ w.T, t @ w.detach().T, **options)
        expected = append_grads(expected + compute_expected(h, t, **options), exact)
        actual = compute_loss(hidden, create_value(value))
        assert_close(append_grads(actual, [hidden, weight]), expected, atol=1e-5)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("name", ["temperature", "kl_weight", "logit_scale", "softcap"])
def test_an_option_that_requires_a_gradient(name):
    logits, teacher, value = torch.randn(3, 9), torch.randn(3, 9), torch.tensor(1.5)
    expected = compute_expected(logits.double(), teacher.double(), **{name: 1.5})
    for constant in (value, np.float32(1.5)):
        assert_close([ops.kl_loss(logits, teacher, **{name: constant})], [expected])
    with pytest.raises(ValueError, match=f"{name} requires a gradient"):
        ops.kl_loss(logits, teacher, **{name: value.requires_grad_()})
    (exact,) = copy_to_float64(value)
    expected = compute_expected(logits.double(), teacher.double(), **{name: exact})
    actual = ops.kl_loss(logits, teacher, backend="reference", **{name: value})
    assert_close(append_grads(actual, [value]), append_grads(expected, [exact]))


@pytest.mark.parametrize("linear", [False, True])
def test_inputs_from_inference_mode(target, linear):
    hidden, weight = randn(3, 5), randn(5, 5)
    with torch.inference_mode():
        teacher, teacher_weight, labels = torch.randn(3, 5), torch.randn(5, 5), torch.arange(3)
    h, w, t, tw = exact = copy_to_float64(hidden, weight, teacher, teacher_weight)
    if linear:
        actual = ops.linear_kl_loss(hidden, weight, teacher, teacher_weight, target=labels)
    else:
        actual = ops.kl_loss(hidden @ weight.T, teacher, target=labels)
    expected = compute_expected(h @ w.T, t @ tw.T if linear else t, labels.clone())
    expected = append_grads(expected, exact, torch.tensor(2.0))
    with torch.inference_mode():
        teacher.zero_()  # autograd cannot detect this
    assert_close(append_grads(actual, [hidden, weight], torch.tensor(2.0)), expected)


def test_a_positional_bias_and_an_ignore_index_of_none():
    hidden, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    labels = torch.tensor([4, -100, 0])
    actual = ops.linear_cross_entropy(hidden, weight, labels, bias, ignore_index=None)
    expected = functional.cross_entropy(functional.linear(hidden, weight, bias), labels)
    assert compute_relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(
    "options, message",
    [
        ({"divergence": "kl"}, "must be one of forward_kl, reverse_kl, symmetric_kl, jsd"),
        ({"logit_scale": -1.0}, r"logit_scale \(-1.0\) must be positive"),
        ({"logit_scale": None}, r"logit_scale \(None\) must be a number"),
        ({"teacher_softcap": 0}, r"teacher_softcap \(0\) must be positive, or None"),
        ({"temperature": torch.tensor(0.0)}, "must be positive"),
        ({"kl_weight": torch.ones(3)}, "kl_weight must have 1 element"),
        ({"class_weight": torch.ones(4)}, "needs a target"),
        ({"class_weight": torch.ones(5), "target": torch.arange(3)}, r"shape \[4\]"),
        ({"class_weight": [1.0] * 4, "target": torch.arange(3)}, "must be a tensor; got list"),
        ({"target": [0, 1, 2]}, "target must be a tensor; got list"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.kl_loss(torch.randn(3, 4), torch.randn(3, 4), **options)


@pytest.mark.parametrize("sizes", [(100, 101), (32_000, 49_152)])
def test_a_different_vocabulary_is_not_taken_for_padding(sizes):
    with pytest.raises(ValueError, match="must be equal, or the larger"):
        ops.kl_loss(*(torch.randn(1, size) for size in sizes))
