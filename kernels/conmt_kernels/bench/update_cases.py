"""The updates' benchmarks, over the tensors of a model or one flat buffer."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import conmt_kernels as ops
from conmt_kernels.backends import list_available_backends
from conmt_kernels.bench.case import Case, Run, require_gpu
from conmt_kernels.updates.muon import MuonOptions, select_dtypes

_LR = 0.1
_SCALE = 4.0
_MAX_NORM = 100.0
_MUON_LAYER_COUNT = 6
Tensors = list[Tensor]


def _get_tensor_sizes(weight_count: int, tensor_count: int) -> list[int]:
    """Return alternating matrix and bias sizes, as in a model."""
    if tensor_count == 1:
        return [weight_count]
    matrix_size = 2 * weight_count // tensor_count
    return [matrix_size - matrix_size // 1000, matrix_size // 1000] * (tensor_count // 2)


def _update_with_foreach(params: Tensors, grads: Tensors, low_precision: Tensors) -> None:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))) / _SCALE
    factor = (_MAX_NORM / (norm + 1e-6)).clamp(max=1) * (-_LR / _SCALE)
    if params[0].is_cpu:  # reading `factor` needs no sync here, and saves a pass
        torch._foreach_add_(params, grads, alpha=float(factor))
    else:
        torch._foreach_mul_(grads, factor)
        torch._foreach_add_(params, grads)
    if low_precision:
        torch._foreach_copy_(low_precision, params)
    torch._foreach_zero_(grads)


def _update_with_loop(params: Tensors, grads: Tensors, low_precision: Tensors) -> None:
    norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt() / _SCALE
    factor = (_MAX_NORM / (norm + 1e-6)).clamp(max=1) * (-_LR / _SCALE)
    for index, grad in enumerate(grads):
        params[index].add_(grad * factor)
        if low_precision:
            low_precision[index].copy_(params[index])
        grad.zero_()


def _update_with_conmt(
    update: Any, params: Tensors, grads: Tensors, low_precision: Tensors
) -> None:
    update(
        params,
        grads,
        _LR,
        low_precision=low_precision,
        grad_scale=_SCALE,
        max_norm=_MAX_NORM,
        zero_grads=True,
    )


def build_update_case(op: str, weight_count: int, tensor_count: int, prototype: Tensor) -> Case:
    """Weights and gradients are fp32; `prototype` has the dtype of the low-precision copy."""
    device = prototype.device
    initial_params, initial_grads = (
        [torch.randn(n, device=device) for n in _get_tensor_sizes(weight_count, tensor_count)]
        for _ in "pg"
    )

    def copy_inputs(dtype: torch.dtype = torch.float32) -> list[Tensors]:
        return [
            [tensor.to(dtype, copy=True) for tensor in tensors]
            for tensors in (initial_params, initial_grads)
        ]

    def build_sgd(update: Callable[..., None], dtype: torch.dtype = torch.float32) -> Run:
        params, grads = copy_inputs(dtype)
        low_precision = (
            []
            if prototype.dtype == torch.float32
            else [param.to(prototype.dtype) for param in params]
        )

        def run() -> Sequence[Tensor]:
            update(params, grads, low_precision)
            return params[:2]

        return run

    def build_adam(optimizer_class: Callable[..., Any], dtype: torch.dtype = torch.float32) -> Run:
        params, grads = copy_inputs(dtype)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = optimizer_class(params, lr=_LR, weight_decay=0.01)
        return lambda: (optimizer.step(), params[:2])[1]

    def build_apex_run() -> Run:
        require_gpu(device)
        return build_adam(import_module("apex.optimizers").FusedAdam)

    implementations: dict[str, Callable[[], Run]] = {}
    if op == "inner_update_":
        for name in list_available_backends(device):
            conmt_update = partial(_update_with_conmt, partial(ops.inner_update_, backend=name))
            implementations[f"conmt {name}"] = partial(build_sgd, conmt_update)
        implementations["conmt module"] = partial(
            build_sgd, partial(_update_with_conmt, ops.InnerUpdate())
        )
        implementations["foreach"] = partial(build_sgd, _update_with_foreach)
        if tensor_count == 1:  # compiling hundreds of tensors takes minutes
            implementations["compiled"] = lambda: build_sgd(
                torch.compile(_update_with_loop, dynamic=False)
            )
        reference = partial(build_sgd, _update_with_loop, torch.float64)
        # Norm; read 2, write 2 and the copy.
        words_per_weight = 5 + (prototype.dtype != torch.float32) / 2
    else:
        for name in list_available_backends(device):
            implementations[f"conmt {name}"] = partial(
                build_adam, partial(ops.FusedAdam, backend=name)
            )
        implementations["foreach"] = partial(build_adam, partial(torch.optim.AdamW, foreach=True))
        implementations["fused"] = partial(build_adam, partial(torch.optim.AdamW, fused=True))
        implementations["apex"] = build_apex_run
        reference = partial(build_adam, torch.optim.AdamW, torch.float64)
        words_per_weight = 7  # read 4, write 3

    a, b = (torch.zeros(weight_count, device=device) for _ in "ab")
    lower_bounds: dict[str, tuple[Callable[[], object], float]] = {
        "memory": (partial(a.add_, b), words_per_weight / 3)
    }
    size = f"{weight_count / 1e6:g}M " + ("flat" if tensor_count == 1 else f"in {tensor_count}")
    return Case(op, size, prototype.dtype, implementations, lambda: reference()(), lower_bounds)


def build_muon_case(hidden_size: int, device: torch.device) -> Case:
    """The matrices are those of `_MUON_LAYER_COUNT` decoder layers, in fp32."""
    square, wide = (hidden_size, hidden_size), (hidden_size, 4 * hidden_size)
    shapes = [*[square] * 8, wide, wide[::-1]] * _MUON_LAYER_COUNT
    grads = [torch.randn(shape, device=device) for shape in shapes]

    def build_run(optimizer_class: Callable[..., Any], dtype: torch.dtype = torch.float32) -> Run:
        params = [torch.zeros_like(grad, dtype=dtype) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(dtype)
        optimizer = optimizer_class(params, lr=_LR)
        return lambda: (optimizer.step(), params[-3:])[1]

    implementations: dict[str, Callable[[], Run]] = {
        f"conmt {name}": partial(build_run, partial(ops.FusedMuon, backend=name))
        for name in list_available_backends(device)
    }
    implementations["eager"] = partial(build_run, torch.optim.Muon)
    reference = partial(build_run, ops.FusedMuon, torch.float64)
    # An iteration costs 3 square products for a square matrix, and 9 for one of the others.
    _, dtype = select_dtypes(grads[0])
    stack = torch.randn(_MUON_LAYER_COUNT * 8, *square, device=device, dtype=dtype)
    product_count = MuonOptions().ns_steps * (8 * 3 + 2 * 9) / 8
    lower_bounds: dict[str, tuple[Callable[[], object], float]] = {
        "matmul": (partial(torch.bmm, stack, stack), product_count)
    }
    size = f"{len(shapes)} of {hidden_size}"
    return Case(
        "FusedMuon", size, torch.float32, implementations, lambda: reference()(), lower_bounds
    )
