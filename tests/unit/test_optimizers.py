"""The trainer's flat optimizers against separate optimizers over separate tensors."""

import math

import pytest
import torch

import factories
from conmt_fast.runtime.devices import Hardware
from conmt_fast.training.losses import Student
from conmt_kernels import FusedMuon

BLOCK_COUNTS = {"query_key_value": 3, "key_value": 2}


def create_muon(dtype=torch.float32, **options):
    config = factories.create_config(optimizer="muon", muon_lr_ratio=3.0, **options)
    student = Student(factories.create_random_model(use_dlcl=True))
    optimizer = factories.create_optimizer(student, config, Hardware(factories.CPU, dtype))
    optimizer.lr.fill_(0.01)
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("clip_norm", [0.0, 50.0])
def test_matrices_take_muon_and_the_rest_adamw(dtype, clip_norm):
    optimizer = create_muon(dtype, clip_norm=clip_norm)
    expected = factories.copy_to_float64(optimizer.get_weights())
    block_counts = {
        name: BLOCK_COUNTS.get(name.split(".")[-2], 1)
        for name, weight in expected.items()
        if weight.ndim == 2 and name.endswith(".weight")
    }
    blocks = {name: expected[name].detach().chunk(n) for name, n in block_counts.items()}
    matrices = [block for group in blocks.values() for block in group]
    muon = FusedMuon(matrices, lr=0.03, adjust_lr_fn="match_rms_adamw")
    others = [weight for name, weight in expected.items() if name not in blocks]
    adam = torch.optim.AdamW(others, lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
    grads = optimizer.layout.get_views(optimizer.grads).values()
    for magnitude in (1.0, 0.2, 3.0):
        for weight, grad in zip(expected.values(), grads, strict=True):
            weight.grad = magnitude * torch.randn_like(weight)
            grad.copy_(weight.grad * optimizer.loss_scale.value)
        norm = torch.nn.utils.clip_grad_norm_(expected.values(), clip_norm or math.inf)
        for name, group in blocks.items():
            for block, grad in zip(group, expected[name].grad.chunk(len(group)), strict=True):
                block.grad = grad
        muon.step()
        adam.step()
        assert optimizer.step().to_dict()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for name, weight in optimizer.get_weights().items():
        tolerance = 4e-3 if name in blocks else 1e-5  # the products may be in bf16
        torch.testing.assert_close(weight.double(), expected[name], rtol=0, atol=tolerance)
    assert torch.equal(optimizer.theta.working, optimizer.theta.master.to(dtype))
    assert not optimizer.grads.any()


@pytest.mark.parametrize("name", ["model.embedding", "model.decoder.layers.1.attention.out.weight"])
def test_an_overflow_anywhere_skips_the_whole_update(name):
    optimizer = create_muon(torch.float16)
    tensors = [optimizer.theta.master, optimizer.theta.working, *optimizer.outer.state.values()]
    expected = [tensor.clone() for tensor in tensors]
    grads = optimizer.layout.get_views(optimizer.grads)
    for grad in grads.values():
        grad.normal_()
    grads[name][0, 0] = math.inf
    assert optimizer.step().to_dict()["skipped"] == 1
    assert all(map(torch.equal, tensors, expected))
    assert not optimizer.grads.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_relative_adam_scales_each_rate_by_the_initial_rms(dtype):
    config = factories.create_config(optimizer="relative-adam", clip_norm=50.0)
    student = Student(factories.create_random_model())
    optimizer = factories.create_optimizer(student, config, Hardware(factories.CPU, dtype))
    optimizer.lr.fill_(0.01)
    expected = factories.copy_to_float64(optimizer.get_weights())
    rates = [0.01 * weight.square().mean().sqrt().item() for weight in expected.values()]
    groups = [{"params": [w], "lr": lr} for w, lr in zip(expected.values(), rates, strict=True)]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.1)
    grads = optimizer.layout.get_views(optimizer.grads).values()
    for magnitude in (1.0, 0.2, 3.0):
        for weight, grad in zip(expected.values(), grads, strict=True):
            weight.grad = magnitude * torch.randn_like(weight)
            grad.copy_(weight.grad * optimizer.loss_scale.value)
        torch.nn.utils.clip_grad_norm_(expected.values(), 50.0)
        adam.step()
        optimizer.step()
    actual = factories.copy_to_float64(optimizer.get_weights())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert torch.equal(optimizer.theta.working, optimizer.theta.master.to(dtype))
