"""The ops under autograd's and the compiler's other modes."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import conmt_kernels as ops
import reference
from conmt_kernels.losses import linear as linear_loss
from conmt_kernels.losses.compiled import loss_backward_op, loss_op
from conmt_kernels.updates.call import update_op
from reference import append_grads, assert_close, copy_to_float64


def create_operands():
    hidden, weight = (
        torch.randn(2, 3, 8, requires_grad=True),
        torch.randn(20, 8, requires_grad=True),
    )
    return hidden, weight, torch.tensor([[1, -100, 19], [0, 4, 4]])


def compute_all_losses(hidden, weight, labels):
    logits, teacher = hidden @ weight.T, hidden.flip(-1)
    return (
        ops.cross_entropy(logits, labels, label_smoothing=0.1)
        + 2 * ops.kl_loss(logits, teacher @ weight.T, mask=labels > 0, temperature=2.0)
        + ops.linear_cross_entropy(hidden, weight, labels, reduction="none").square().sum() / 50
        + 3 * ops.linear_kl_loss(hidden, weight, teacher, weight, target=labels, teacher_grad=True)
    )


def compute_reference_losses(hidden, weight, labels):
    logits, teacher = hidden @ weight.T, hidden.flip(-1) @ weight.T
    return (
        reference.compute_loss(logits, None, labels, label_smoothing=0.1)
        + 2 * reference.compute_loss(logits, teacher.detach(), mask=labels > 0, temperature=2.0)
        + reference.compute_loss(logits, None, labels, reduction="none").square().sum() / 50
        + 3 * reference.compute_loss(logits, teacher, labels)
    )


def compute_expected(hidden, weight, labels):
    exact = copy_to_float64(hidden, weight)
    return append_grads(compute_reference_losses(*exact, labels), exact)


def test_second_derivative_is_exact(target):
    def compute_meta_gradient(loss, hidden, weight, labels):
        (inner,) = torch.autograd.grad(loss(hidden, weight, labels), weight, create_graph=True)
        return append_grads(loss(hidden, weight - 0.3 * inner, labels), [hidden, weight])

    hidden, weight, labels = create_operands()
    expected = compute_meta_gradient(
        compute_reference_losses, *copy_to_float64(hidden, weight), labels
    )
    assert_close(compute_meta_gradient(compute_all_losses, hidden, weight, labels), expected)


def test_float64_passes_finite_differences():
    hidden, weight, labels = create_operands()

    def compute_loss(hidden, weight):
        return ops.linear_kl_loss(hidden, weight, -hidden, weight, target=labels, teacher_grad=True)

    assert torch.autograd.gradcheck(compute_loss, copy_to_float64(hidden, weight))
    assert torch.autograd.gradgradcheck(compute_loss, copy_to_float64(hidden, weight))


def test_backward_twice(target):
    hidden, weight, labels = create_operands()
    loss = compute_all_losses(hidden, weight, labels)
    for grad in torch.autograd.grad(loss, [hidden, weight], retain_graph=True):
        grad.zero_()
    assert_close(append_grads(loss, [hidden, weight]), compute_expected(hidden, weight, labels))


def test_func_grad(target):
    inputs = create_operands()
    grads, loss = torch.func.grad_and_value(compute_all_losses, argnums=(0, 1))(*inputs)
    assert_close([loss, *grads], compute_expected(*inputs))


def test_activation_checkpointing(target):
    inputs = create_operands()
    loss = checkpoint(compute_all_losses, *inputs, use_reentrant=False)
    assert_close(append_grads(loss, inputs), compute_expected(*inputs))


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_autocast(target, half_dtype):
    inputs = create_operands()
    with torch.autocast(target.device.type, dtype=half_dtype):
        actual = append_grads(compute_all_losses(*inputs), inputs)
    assert {result.dtype for result in actual} == {torch.float32}
    assert_close(actual, compute_expected(*inputs), half_dtype)


def test_compile_as_one_graph(target):
    torch.compiler.reset()
    # Code generation is the same on all targets of a device, and slow.
    compiler = "inductor" if target.name in ("cpu-baseline", "cuda-gpu0") else "aot_eager"
    compiled = torch.compile(compute_all_losses, fullgraph=True, backend=compiler)
    hidden, weight, labels = create_operands()
    for batch_size in (2, 1):
        inputs = hidden[:batch_size].detach().requires_grad_(), weight, labels[:batch_size]
        assert_close(append_grads(compiled(*inputs), inputs), compute_expected(*inputs))


def test_compile_an_update(target):
    torch.compiler.reset()
    params, grads, low_precision = (
        torch.randn(50),
        torch.randn(50),
        torch.zeros(50, dtype=torch.bfloat16),
    )
    expected = [grads.norm(), params - 0.5 * grads, torch.zeros(50)]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run_update(params, grads, low_precision):
        return ops.inner_update_(params, grads, 0.5, low_precision=low_precision, zero_grads=True)

    assert_close([run_update(params, grads, low_precision), params, grads], expected)
    assert torch.equal(low_precision, params.bfloat16())


@pytest.mark.parametrize("linear", [False, True])
def test_opcheck_loss(target, linear):
    if target.backend == "reference":
        pytest.skip("the reference backend has no custom op")
    weight = torch.randn(8, 8) if linear else None
    tensors = [torch.randn(3, 8), weight, None, torch.randn(3, 8), weight, None]
    tensors += [torch.tensor([0, 1, 7]), torch.tensor([True, False, True]), torch.rand(8), None]
    needs_grad = [True, linear, False, True, False, False]
    options = [1.0, 0.0, 0.5, 0.0, 0.1, 2.0], "mean", -100, torch.float32, target.backend
    torch.library.opcheck(loss_op, (tensors, needs_grad, *options))
    _, softmax_stats, divisor, *_ = loss_op(tensors, needs_grad, *options)
    saved = None if linear else softmax_stats, divisor
    torch.library.opcheck(
        loss_backward_op, (tensors, needs_grad, torch.tensor(2.0), *saved, *options)
    )


def test_opcheck_update(target):
    if target.backend == "reference":
        pytest.skip("the reference backend has no custom op")
    tensors = [torch.randn(9)], [torch.randn(9)], [0, 1, 0, -1, -1, -1, -1, -1]
    scalars = torch.tensor(0.1), None, None, torch.zeros(()), 0.0, 0.0, 1e-8, 0.0, 1.0
    torch.library.opcheck(update_op, (*tensors, *scalars, False, target.backend))


def test_unneeded_matmuls_are_skipped(target, monkeypatch):
    if target.backend == "reference":
        pytest.skip("the reference backend leaves this to autograd")
    shapes, matmul = [], linear_loss.matmul

    def record_matmul(backend, left, right, out, **options):
        shapes.append(out.shape)
        return matmul(backend, left, right, out=out, **options)

    monkeypatch.setattr(linear_loss, "matmul", record_matmul)
    hidden, weight, labels = create_operands()
    with torch.no_grad():
        ops.linear_cross_entropy(hidden, weight, labels)
    # Only the logits. The CPU backend skips the ignored row, and GPU backends pad the vocabulary.
    logits_shape = (5, 20) if target.backend == "cpu" else (6, 64)
    assert shapes == [logits_shape]
    shapes.clear()
    ops.linear_cross_entropy(hidden, weight.detach(), labels.abs() % 20).backward()
    assert shapes == [(6, logits_shape[1]), (6, 8)]


def test_missing_extension_error_suggests_pip_install():
    program = "import sys; sys.modules['conmt_kernels._native'] = None; import conmt_kernels"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install" in result.stderr.splitlines()[-1]


@pytest.fixture
def gpu(target):
    if target.device.type != "cuda":
        pytest.skip("needs a GPU")
    return target


def test_no_host_sync(gpu):
    inputs = create_operands()
    append_grads(compute_all_losses(*inputs), inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = append_grads(compute_all_losses(*inputs), inputs)
        ops.inner_update_(actual[1].clone(), actual[1], 0.1, max_norm=1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, compute_expected(*inputs))


def test_cuda_graph_on_a_side_stream(gpu):
    inputs = create_operands()
    params, grads = torch.zeros(100), torch.ones(100)

    def run_step():
        ops.inner_update_(params, grads, 1.0)
        return append_grads(compute_all_losses(*inputs), inputs)

    with torch.cuda.device(gpu.device):
        side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            run_step()
        # A kernel on any stream but the current one would be missing from the replay.
        with torch.cuda.graph(graph, stream=side_stream):
            actual = run_step()
        inputs[0].detach().normal_()
        graph.replay()
        torch.cuda.synchronize()
    assert_close(actual, compute_expected(*inputs))
    assert params.tolist() == [-2.0] * 100
