"""The losses' benchmarks: a forward and a backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import conmt_kernels as ops
from conmt_kernels.backends import get_default_backend, list_available_backends
from conmt_kernels.bench.case import Case, Run, require_gpu
from conmt_kernels.bench.loss_baselines import EAGER_LOSSES, GPU_BASELINES, TORCH_BASELINES, Loss
from conmt_kernels.losses.linear import get_chunk_size
from conmt_kernels.matmul import matmul

LOSS_MODULES = {
    "cross_entropy": ops.CrossEntropyLoss,
    "kl_loss": ops.KLLoss,
    "linear_cross_entropy": ops.LinearCrossEntropyLoss,
    "linear_kl_loss": ops.LinearKLLoss,
}

# The options of each form. A KL loss gives the teacher the student's scale and cap too.
_COMMON_FORMS: dict[str, dict[str, Any]] = {
    "plain": {},
    "logit_scale": {"logit_scale": 0.5},
    "softcap": {"softcap": 30.0},
}
_NLL_FORMS = _COMMON_FORMS | {"z_loss": {"z_loss_weight": 1e-4}, "class_weight": {}}
_KL_FORMS: dict[str, dict[str, Any]] = (
    {
        form: options | {f"teacher_{name}": value for name, value in options.items()}
        for form, options in _COMMON_FORMS.items()
    }
    | {name: {"divergence": name} for name in ("reverse_kl", "symmetric_kl", "jsd")}
    | {"padded_teacher": {}}
)
FORMS = {op: _KL_FORMS if "kl" in op else _NLL_FORMS for op in LOSS_MODULES}
_TEACHER_PADDING = 128


def _create_inputs(
    op: str, form: str, row_count: int, vocab_size: int, hidden_size: int, prototype: Tensor
) -> list[Tensor]:
    def create_operands(vocab_size: int) -> list[Tensor]:
        if op.startswith("linear"):
            weight = prototype.new_empty(vocab_size, hidden_size).normal_(std=2 * hidden_size**-0.5)
            return [prototype.new_empty(row_count, hidden_size).normal_(), weight]
        return [prototype.new_empty(row_count, vocab_size).normal_(std=2)]

    student = [tensor.requires_grad_() for tensor in create_operands(vocab_size)]
    labels = torch.randint(vocab_size, (row_count,), device=prototype.device)
    if form == "padded_teacher":
        vocab_size += _TEACHER_PADDING - vocab_size % _TEACHER_PADDING
    return student + (create_operands(vocab_size) if "kl" in op else [labels])


def _build_forward_backward(loss: Loss, inputs: list[Tensor]) -> Run:
    grad_inputs = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs), grad_inputs)


def _compute_reference_grads(
    op: str, inputs: list[Tensor], options: dict[str, Any]
) -> Sequence[Tensor]:
    """Compute the float64 gradients in chunks of rows, so that the logits fit in memory."""
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    row_count = len(inputs[0])
    linear = op.startswith("linear")
    size = max(2**26 // len(inputs[1]), 1) if linear else row_count
    row_weights = exact[0].new_ones(row_count)
    if "class_weight" in options:
        row_weights = options["class_weight"][inputs[-1]].double()
    for start in range(0, row_count, size):
        chunk = [x if linear and i % 2 else x[start : start + size] for i, x in enumerate(exact)]
        fraction = row_weights[start : start + size].sum() / row_weights.sum()
        (EAGER_LOSSES[op](*chunk, **options) * fraction).backward()
    return [x.grad for x in exact if x.grad is not None]


def _build_matmul_run(inputs: list[Tensor], chunk_size: int, use_torch: bool) -> Callable[[], None]:
    """Return a function that runs only the op's matmuls, on preallocated buffers."""
    hidden, weight, *other_inputs = (tensor.detach() for tensor in inputs)
    logits_buffer = hidden.new_empty(min(chunk_size, len(hidden)), len(weight))
    grad_dtype = hidden.dtype if use_torch else torch.float32
    hidden_grad, weight_grad = (torch.empty_like(x, dtype=grad_dtype) for x in (hidden, weight))
    projections = [other_inputs, [hidden, weight]] if len(other_inputs) == 2 else [[hidden, weight]]
    backend = None if use_torch else get_default_backend(hidden)

    def run_matmul(left: Tensor, right: Tensor, out: Tensor) -> None:
        if backend is None:
            torch.mm(left, right, out=out)
        else:
            matmul(backend, left, right, out=out)

    def run() -> None:
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = logits_buffer[: len(hidden[chunk])]
            for hidden_states, matrix in projections:
                run_matmul(hidden_states[chunk], matrix[: len(weight)].T, logits)
            run_matmul(logits, weight, hidden_grad[chunk])
            run_matmul(logits.T, hidden[chunk], weight_grad)

    return run


def build_loss_case(
    op: str, form: str, row_count: int, vocab_size: int, hidden_size: int, prototype: Tensor
) -> Case:
    inputs = _create_inputs(op, form, row_count, vocab_size, hidden_size, prototype)
    device = prototype.device
    options = FORMS[op][form]
    if form == "class_weight":
        options = {"class_weight": 0.5 + torch.rand(vocab_size, device=device)}

    def wrap_loss(build: Callable[..., Loss]) -> Callable[[], Run]:
        return lambda: _build_forward_backward(build(**options), inputs)

    def build_gpu_baseline(build: Callable[..., Loss]) -> Run:
        require_gpu(device)
        # Some baselines overwrite their logits.
        return _build_forward_backward(
            build(**options), [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        )

    implementations: dict[str, Callable[[], Run]] = {
        f"conmt {name}": partial(
            _build_forward_backward, partial(getattr(ops, op), backend=name, **options), inputs
        )
        for name in list_available_backends(device)
    }
    implementations["conmt module"] = wrap_loss(LOSS_MODULES[op])
    implementations["eager"] = wrap_loss(partial(partial, EAGER_LOSSES[op]))
    implementations["compiled"] = wrap_loss(
        lambda **options: partial(torch.compile(EAGER_LOSSES[op], dynamic=False), **options)
    )
    implementations |= {
        name: wrap_loss(build) for name, build in TORCH_BASELINES.get(op, {}).items()
    }
    implementations |= {
        name: partial(build_gpu_baseline, build) for name, build in GPU_BASELINES[op].items()
    }

    lower_bounds: dict[str, tuple[Callable[[], object], float]]
    if op.startswith("linear"):
        size = f"{row_count}x{vocab_size}x{hidden_size}"
        chunk_size = get_chunk_size(row_count, vocab_size, hidden_size, prototype.is_cpu)
        torch_chunk_size = max(chunk_size, 2**26 // vocab_size)
        lower_bounds = {
            "native": (_build_matmul_run(inputs, chunk_size, use_torch=False), 1.0),
            "torch": (_build_matmul_run(inputs, torch_chunk_size, use_torch=True), 1.0),
        }
    else:  # the minimum memory traffic: read each input once, write the gradient once
        size = f"{row_count}x{vocab_size}"
        logits = inputs[0].detach()
        out = torch.empty_like(inputs[0])
        memory_bound_op = (
            partial(torch.add, logits, inputs[1][:, :vocab_size], out=out)
            if "kl" in op
            else partial(torch.neg, logits, out=out)
        )
        lower_bounds = {"memory": (memory_bound_op, 1.0)}
    reference = partial(_compute_reference_grads, op, inputs, options)
    return Case(
        op if form == "plain" else f"{op} {form}",
        size,
        prototype.dtype,
        implementations,
        reference,
        lower_bounds,
    )
