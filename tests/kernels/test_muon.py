"""`FusedMuon` against a float64 transcription of Muon, and against torch's."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import conmt_kernels as ops
from conmt_kernels.updates.muon import select_dtypes

SHAPES = [(24, 24), (7, 33), (40, 9), (24, 24), (1, 5)]


def create_params(shapes=SHAPES, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def compute_direction(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def assert_same_steps(actual, expected, initial, tolerance):
    for new, reference, old in zip(actual, expected, initial, strict=True):
        assert (new - reference).norm() <= tolerance * (reference - old).norm()


def set_random_grads(*param_lists):
    for params in zip(*param_lists, strict=True):
        grad = torch.randn(params[0].shape)
        for param in params:
            param.grad = grad.to(param.dtype, copy=True)


@given(
    nesterov=st.booleans(),
    momentum=st.sampled_from([0.0, 0.95]),
    matches_adamw=st.booleans(),
    is_transposed=st.booleans(),
)
def test_steps_equal_float64(target, nesterov, momentum, matches_adamw, is_transposed):
    params = [param.detach().T if is_transposed else param for param in create_params()]
    initial = [param.detach().double() for param in params]
    expected, momenta = copy.deepcopy(initial), [0.0] * len(params)
    adjust_lr_fn = "match_rms_adamw" if matches_adamw else None
    optimizer = ops.FusedMuon(params, 0.05, 0.3, momentum, nesterov, adjust_lr_fn=adjust_lr_fn)
    for _ in range(2):
        set_random_grads(params)
        optimizer.step()
        for index, param in enumerate(params):
            grad, (rows, columns) = param.grad.double(), param.shape
            momenta[index] = momentum * momenta[index] + (1 - momentum) * grad
            update = grad.lerp(momenta[index], momentum) if nesterov else momenta[index]
            factor = (
                0.2 * max(rows, columns) ** 0.5 if matches_adamw else max(1, rows / columns) ** 0.5
            )
            expected[index] = 0.985 * expected[index] - 0.05 * factor * compute_direction(update)
    is_exact = select_dtypes(params[0])[1] == torch.float32
    assert_same_steps(params, expected, initial, 1e-4 if is_exact else 0.08)


@pytest.mark.parametrize("adjust_lr_fn", [None, "original", "match_rms_adamw"])
def test_it_resumes_from_the_state_of_torch(target, adjust_lr_fn):
    expected = create_params()
    reference = torch.optim.Muon(expected, lr=0.02, momentum=0.8, adjust_lr_fn=adjust_lr_fn)
    set_random_grads(expected)
    reference.step()
    params, initial = copy.deepcopy(expected), copy.deepcopy(expected)
    optimizer = ops.FusedMuon(params)
    optimizer.load_state_dict(reference.state_dict())
    set_random_grads(params, expected)
    optimizer.step()
    reference.step()
    assert_same_steps(params, expected, initial, 0.1)  # torch's products are in bf16
    for param, other in zip(params, expected, strict=True):
        momenta = (
            o.state[p]["momentum_buffer"] for o, p in ((optimizer, param), (reference, other))
        )
        torch.testing.assert_close(*momenta)


def test_loss_scaling_unscales_and_skips(target):
    params = create_params()
    expected, initial = copy.deepcopy(params), copy.deepcopy(params)
    optimizer, reference = ops.FusedMuon(params), ops.FusedMuon(expected)
    scaler = torch.amp.GradScaler(target.device.type, init_scale=1024)
    for factor in (math.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(sum(param.sin().sum() for param in params) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert all(map(torch.equal, params, initial)) == (factor == math.inf)
    sum(param.sin().sum() for param in expected).backward()
    reference.step()
    assert all(map(torch.equal, params, expected))


def test_parameters_without_gradients_are_unchanged(target):
    params = create_params()
    optimizer = ops.FusedMuon(params, weight_decay=0)
    for skipped in range(3):
        initial = copy.deepcopy(params)
        set_random_grads(params)
        params[skipped].grad = None
        optimizer.step()
        assert list(map(torch.equal, params, initial)) == [i == skipped for i in range(len(params))]


def test_a_zero_gradient_only_decays_the_weights(target):
    (param,) = create_params([(4, 6)])
    param.grad, expected = torch.zeros_like(param), 0.9 * param.detach()
    ops.FusedMuon([param], lr=1.0).step()
    torch.testing.assert_close(param.detach(), expected)


@pytest.mark.parametrize(
    "shape, options, message",
    [
        ((3,), {}, "needs matrices"),
        ((3, 3), {"lr": -1}, "lr"),
        ((3, 3), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
    ],
)
def test_invalid_arguments_raise(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ops.FusedMuon(create_params([shape]), **options)
