"""`inner_update_` against float64, and `FusedAdam` against torch's AdamW."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import conmt_kernels as ops
from reference import assert_close


@given(
    sizes=st.lists(st.sampled_from([0, 1, 17, 8192, 20_003]), min_size=1, max_size=3),
    flags=st.lists(st.booleans(), min_size=7, max_size=7),
    grad_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    layout=st.sampled_from([slice(1, None, 2), slice(0, None, 1), slice(1, None, 1)]),
)
def test_inner_update(target, sizes, flags, grad_dtype, layout):
    separate, copies, scaled, clipped, preconditioned, zero_grads, tensor_lr = flags

    def create_tensors(dtype=torch.float32):
        return [torch.randn(2 * n + 1).to(dtype)[layout][:n] for n in sizes]

    params, grads, moments = (
        create_tensors(),
        create_tensors(grad_dtype),
        [t.abs() + 0.01 for t in create_tensors()],
    )
    out, low_precision = create_tensors() if separate else params, create_tensors(torch.bfloat16)
    old_params, old_grads = torch.cat(params).double(), torch.cat(grads).double()
    norm = ops.inner_update_(
        params,
        grads,
        torch.tensor(0.25) if tensor_lr else 0.25,
        out=out if separate else None,
        low_precision=low_precision if copies else None,
        grad_scale=torch.tensor([8.0]) if scaled else None,
        max_norm=0.5 if clipped else None,
        second_moment=moments if preconditioned else None,
        zero_grads=zero_grads,
    )

    direction = old_grads / (8 if scaled else 1)
    expected_norm = direction.norm()
    if clipped:
        direction = direction * min(1, 0.5 / (expected_norm + 1e-6))
    if preconditioned:
        direction = direction / torch.cat(moments).double().sqrt()
    assert_close([norm, torch.cat(out)], [expected_norm, old_params - 0.25 * direction])
    assert torch.equal(torch.cat(grads).double(), 0 * old_grads if zero_grads else old_grads)
    assert not separate or torch.equal(torch.cat(params).double(), old_params)
    assert not copies or torch.equal(torch.cat(low_precision), torch.cat(out).bfloat16())


@pytest.mark.parametrize("nonfinite", [math.nan, math.inf])
def test_nonfinite_gradient_skips_the_step_but_writes_outputs(target, nonfinite):
    params, grads, out, low_precision = (
        torch.randn(70),
        torch.randn(70),
        torch.zeros(70),
        torch.zeros(70).half(),
    )
    grads[69] = nonfinite
    norm = ops.inner_update_(
        params, grads, 1.0, out=out, low_precision=low_precision, zero_grads=True
    )
    assert not norm.isfinite()
    assert torch.equal(out, params)
    assert torch.equal(low_precision, params.half())
    assert not grads.any()


def test_the_gradient_is_unscaled_before_it_is_squared(target):
    norm = ops.inner_update_(torch.zeros(4), torch.full((4,), 2.0**70), 1.0, grad_scale=2.0**70)
    assert norm.item() == 2


def test_small_steps_accumulate_in_fp32_weights(target):
    params, low_precision = torch.ones(20), torch.ones(20, dtype=torch.bfloat16)
    for _ in range(8):  # each step is a quarter of bf16's resolution
        ops.inner_update_(params, torch.ones(20), 2.0**-10, low_precision=low_precision)
    assert low_precision.tolist() == [1 - 2.0**-7] * 20


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_exact_for_every_half_precision_value(target, half_dtype):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(half_dtype)
    upcast = torch.empty(len(all_values))
    ops.inner_update_(all_values, torch.zeros(len(all_values)), 0.0, out=upcast)
    torch.testing.assert_close(upcast, all_values.float(), rtol=0, atol=1e-37, equal_nan=True)
    halfway = (upcast[:-1].double() + upcast[1:].double()).div(2).float()
    values = torch.cat([halfway, halfway * 1.0001, torch.tensor([65519.0, 65520.0, 3.4e38])])
    downcast = torch.empty(len(values), dtype=half_dtype)
    ops.inner_update_(values, torch.zeros(len(values)), 0.0, low_precision=downcast)
    torch.testing.assert_close(downcast, values.to(half_dtype), rtol=0, atol=1e-37, equal_nan=True)


def test_update_increments_the_autograd_version(target):
    weight = torch.randn(3, requires_grad=True)
    stale = weight.square().sum()
    ops.inner_update_(weight, torch.ones(3), 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_an_autocast_block_reads_the_new_weights(target):
    layer, x = torch.nn.Linear(4, 1, bias=False), torch.ones(1, 4)
    with torch.autocast(target.device.type, dtype=torch.bfloat16):
        layer(x)
        ops.InnerUpdate(lr=1.0)([layer.weight], [layer.weight.detach().clone()])
        assert layer(x).item() == 0


@pytest.mark.parametrize(
    "grads, message",
    [([], r"len\(grads\) \(0\)"), ([torch.ones(4)], "must be equal"), ([None], "dense tensor")],
)
def test_mismatched_lists_raise(grads, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.inner_update_([torch.ones(3)], grads, 0.1)


def create_optimizer_pair(**options):
    fused_params = [torch.randn(shape, requires_grad=True) for shape in ((9000,), (), (5, 3))]
    fused_params[2] = fused_params[2].detach().T.requires_grad_()
    reference_params = [p.detach().double().requires_grad_() for p in fused_params]

    def make_groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.3, "weight_decay": 0.0}]

    return (
        fused_params,
        reference_params,
        ops.FusedAdam(make_groups(fused_params), **options),
        torch.optim.AdamW(make_groups(reference_params), **options),
    )


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "betas": (0.0, 0.98), "weight_decay": 0.2}])
def test_fused_adam_equals_adamw(target, options):
    fused_params, reference_params, fused, adamw = create_optimizer_pair(**options)
    for step in range(5):
        for index, (a, b) in enumerate(zip(fused_params, reference_params, strict=True)):
            skip = index == 1 and step < 2  # this parameter's step count must lag
            a.grad = None if skip else torch.randn_like(a)
            b.grad = None if skip else a.grad.double()
        fused.step()
        adamw.step()
    assert_close(fused_params, reference_params)
    for a, b in zip(fused_params, reference_params, strict=True):
        keys = ("step", "exp_avg", "exp_avg_sq")
        assert_close([fused.state[a][k] for k in keys], [adamw.state[b][k] for k in keys])


@pytest.mark.parametrize("unscale_first", [False, True])
def test_fused_adam_with_a_grad_scaler(target, unscale_first):
    # This eps makes the scale matter.
    fused_params, reference_params, fused, adamw = create_optimizer_pair(lr=0.1, eps=0.5)
    scaler = torch.amp.GradScaler(target.device.type, init_scale=1024)
    for factor in (1.0, math.inf, 2.0):
        fused.zero_grad()
        scaler.scale(sum(p.square().sum() for p in fused_params) * factor).backward()
        if unscale_first:
            scaler.unscale_(fused)
        scaler.step(fused)
        scaler.update()
        if math.isfinite(factor):
            adamw.zero_grad()
            (sum(p.square().sum() for p in reference_params) * factor).backward()
            adamw.step()
    assert scaler.get_scale() == 512
    assert_close(fused_params, reference_params)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_fused_adam_resumes_from_its_own_state_and_from_adamw():
    for dtype, optimizer_class in (
        (torch.bfloat16, ops.FusedAdam),
        (torch.float32, torch.optim.AdamW),
    ):
        param = torch.randn(40).to(dtype).requires_grad_()
        param.grad = torch.randn_like(param)
        first = optimizer_class([param], lr=0.1)
        first.step()
        param_copy = param.detach().clone().requires_grad_()
        param_copy.grad = param.grad = torch.randn_like(param)
        second = ops.FusedAdam([param_copy])
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        first.step()
        second.step()
        assert_close(
            [param_copy, second.state[param_copy]["exp_avg"]],
            [param, first.state[param]["exp_avg"]],
        )


def test_fused_adam_accepts_the_arguments_of_adamw():
    options = {"maximize": False, "foreach": None, "capturable": True, "fused": True}
    param = torch.ones(3)
    param.grad = torch.ones(3)
    ops.FusedAdam([param], 0.5, (0.9, 0.99), 1e-8, 0.0, False, **options).step()
    assert_close([param], [torch.full((3,), 0.5)])
    with pytest.raises(ValueError, match="amsgrad=True"):
        ops.FusedAdam([param], amsgrad=True)


def test_a_rate_that_requires_a_gradient_raises():
    with pytest.raises(ValueError, match="lr requires a gradient"):
        ops.inner_update_(torch.ones(3), torch.ones(3), torch.tensor(0.1, requires_grad=True))


def test_a_scheduled_rate_compiles_at_most_twice():
    torch.compiler.reset()
    counter, params = CompileCounterWithBackend("aot_eager"), torch.zeros(3)
    update = torch.compile(ops.inner_update_, fullgraph=True, backend=counter)
    for lr in (0.5, 0.25, 2.0, 1.0):
        update(params, torch.ones(3), lr)
    assert params.tolist() == [-3.75] * 3
    assert counter.frame_count <= 2
