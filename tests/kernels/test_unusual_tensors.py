"""Tensors whose memory does not hold their values, and modes that trace each operation."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import conmt_kernels as ops
import reference
from reference import append_grads, assert_close, copy_to_float64


class Wrapper(torch.Tensor):
    """Like a DTensor or a quantised weight, it has no storage of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        args, kwargs = tree_map_only(Wrapper, lambda w: w.inner, (args, kwargs or {}))
        return op(*args, **kwargs)


def make_negative_view(tensor):
    return torch.complex(tensor, -tensor).conj().imag


@pytest.mark.parametrize("tensor_wrapper", [Wrapper, make_negative_view])
@pytest.mark.parametrize("operand_index", range(4))
def test_any_operand_may_be_a_wrapper_or_lazy_view(tensor_wrapper, operand_index):
    tensors = [torch.randn(4, 6), torch.randn(9, 6), torch.randn(4, 6), torch.randn(9, 6)]
    operands = [
        tensor_wrapper(x) if index == operand_index else x for index, x in enumerate(tensors)
    ]
    expected = reference.compute_loss(tensors[0] @ tensors[1].T, tensors[2] @ tensors[3].T)
    assert_close([ops.linear_kl_loss(*operands)], [expected])
    assert_close(
        [ops.kl_loss(operands[0], operands[2])], [reference.compute_loss(tensors[0], tensors[2])]
    )


def test_dtensor_weight_raises_as_in_torch():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        weight = distribute_tensor(torch.randn(9, 6), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(RuntimeError, match="DTensor"):
            ops.linear_cross_entropy(torch.randn(4, 6), weight, torch.arange(4))
    finally:
        torch.distributed.destroy_process_group()


def test_zero_tensor_gradient_without_storage():
    params = [torch.ones(5, requires_grad=True) for _ in range(2)]
    for param, optimizer in zip(params, (ops.FusedAdam, torch.optim.AdamW), strict=True):
        torch.sgn(param).sum().backward()
        optimizer([param], lr=0.5).step()
    assert_close(params[:1], params[1:])

    logits = torch.randn(3, 5, requires_grad=True)
    ops.cross_entropy(logits, torch.arange(3), reduction="none").sgn().sum().backward()
    assert logits.grad.abs().sum() == 0


def test_batched_grad_outputs():
    logits, labels = torch.randn(3, 5, requires_grad=True), torch.arange(3)
    (exact,) = copy_to_float64(logits)
    losses = ops.cross_entropy(logits, labels, reduction="none")
    expected = reference.compute_loss(exact, None, labels, reduction="none")
    assert_close(
        torch.autograd.grad(losses, logits, torch.eye(3), is_grads_batched=True),
        torch.autograd.grad(expected, exact, torch.eye(3).double(), is_grads_batched=True),
    )


def test_forward_mode():
    logits, tangent, labels = torch.randn(3, 5), torch.randn(3, 5), torch.arange(3)
    with forward_ad.dual_level():
        loss = ops.cross_entropy(forward_ad.make_dual(logits, tangent), labels)
        derivative = forward_ad.unpack_dual(loss).tangent
    (exact,) = copy_to_float64(logits.requires_grad_())
    assert_close(
        [derivative],
        [(append_grads(reference.compute_loss(exact, None, labels), [exact])[1] * tangent).sum()],
    )


TRACERS = {"make_fx": lambda function, inputs: make_fx(function)(*inputs)}
if torch.__version__ < "2.16":
    TRACERS["jit"] = torch.jit.trace


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_trace_generalizes_to_other_inputs(trace):
    def compute_loss(logits, labels):
        return ops.cross_entropy(logits, labels)

    traced = trace(compute_loss, (torch.randn(3, 5), torch.arange(3)))
    logits, labels = torch.randn(3, 5), torch.tensor([4, -100, 1])
    assert_close([traced(logits, labels)], [reference.compute_loss(logits, None, labels)])


@pytest.mark.parametrize("option", ["maximize", "amsgrad", "differentiable"])
def test_unsupported_group_option_raises(option):
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    with pytest.raises(ValueError, match=option):
        ops.FusedAdam([{"params": [param], option: True}]).step()
    assert param.tolist() == [1, 1, 1]


def test_transformers_integer_mask_and_one_row_bias():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 6), (9, 6), (1, 9))]
    teacher, mask = torch.randn(2, 3, 6), torch.tensor([[1, 1, 0], [1, 0, 0]])
    hidden, weight, bias = exact = copy_to_float64(*inputs)
    teacher_logits = teacher.double() @ weight.detach().T
    expected = reference.compute_loss(hidden @ weight.T + bias, teacher_logits, mask=mask == 1)
    loss = ops.linear_kl_loss(*inputs[:2], teacher, inputs[1], bias=inputs[2], mask=mask)
    assert_close(append_grads(loss, inputs), append_grads(expected, exact))
