"""The optimizers keep updates that are smaller than the resolution of half-precision weights."""

import copy
import math

import pytest
import torch

import conmt_kernels as ops
from reference import compute_relative_error

OPTIMIZERS = pytest.mark.parametrize("optimizer_class", [ops.FusedAdam, ops.FusedMuon])


def run_steps(optimizer, grads):
    for grad in grads:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = grad.to(param.dtype)
        optimizer.step()


def test_adam_moves_bf16_weights_at_a_rate_of_1e_5():
    weight = (0.02 * torch.randn(64, 64)).bfloat16()
    initial, exact = weight.clone(), weight.double()
    grads = (1 + 0.1 * torch.randn(100, 64, 64)).bfloat16()
    run_steps(ops.FusedAdam([weight], lr=1e-5), grads)
    run_steps(torch.optim.AdamW([exact], lr=1e-5), grads)
    assert (weight != initial).all()
    assert (weight == exact.bfloat16()).float().mean() > 0.99


@OPTIMIZERS
@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_follow_fp32_ones(target, optimizer_class, half_dtype):
    weight = torch.randn(33, 7).to(half_dtype).T  # not contiguous
    initial, fp32_weight = weight.float(), weight.float()
    optimizer = optimizer_class([weight, fp32_weight], lr=1e-4)
    run_steps(optimizer, torch.randn(7, 33).to(half_dtype).expand(4, 7, 33))
    total = weight + optimizer.state[weight]["compensation"]
    assert compute_relative_error(total - initial, fp32_weight - initial) < 1e-3
    assert torch.equal(total.to(half_dtype), weight)
    assert "compensation" not in optimizer.state[fp32_weight]


@OPTIMIZERS
def test_resuming_is_exact(optimizer_class):
    weight, grads = torch.randn(8, 40).bfloat16(), torch.randn(6, 8, 40)
    optimizer = optimizer_class([weight], lr=1e-3)
    run_steps(optimizer, grads[:3])
    resumed_weight = weight.clone()
    resumed = optimizer_class([resumed_weight])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(optimizer, grads[3:])
    run_steps(resumed, grads[3:])
    assert torch.equal(resumed_weight, weight)
    torch.testing.assert_close(
        resumed.state[resumed_weight], optimizer.state[weight], rtol=0, atol=0
    )


def test_a_state_without_compensation_loads():
    weight = torch.randn(40).bfloat16()
    adamw = torch.optim.AdamW([weight])
    run_steps(adamw, torch.randn(1, 40))
    optimizer = ops.FusedAdam([weight])
    optimizer.load_state_dict(adamw.state_dict())
    assert torch.equal(optimizer.state[weight]["compensation"], torch.zeros(40))


def test_a_skipped_step_keeps_the_compensation_and_an_infinite_weight_stays(target):
    weight = torch.tensor([1.0, 2.0, -math.inf]).bfloat16()
    optimizer = ops.FusedAdam([weight], lr=1e-4)
    run_steps(optimizer, torch.ones(2, 3))
    before = copy.deepcopy(optimizer.state[weight])
    optimizer.found_inf = torch.ones(())
    run_steps(optimizer, torch.full((1, 3), math.nan))
    torch.testing.assert_close(optimizer.state[weight], before, rtol=0, atol=0)
    assert weight.tolist() == [1, 2, -math.inf]
