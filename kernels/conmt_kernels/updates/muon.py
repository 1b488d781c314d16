"""Muon (Jordan et al. 2024): momentum, orthogonalized by a Newton-Schulz iteration.

Its elementwise steps are launches of the `Update` primitive over all matrices at once, and its
matrix products are batched by shape.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from conmt_kernels.backends.cpu import SIMD_LEVELS
from conmt_kernels.backends.cuda import has_bf16
from conmt_kernels.backends.segments import UpdateBuffers
from conmt_kernels.updates.call import run_update
from conmt_kernels.updates.functions import build_options

# What multiplies the rate of a [row_count, column_count] matrix, by torch's `adjust_lr_fn`.
LR_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class MuonOptions(NamedTuple):
    """The options of `torch.optim.Muon`, except the rate."""

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None


def select_dtypes(param: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the directions and of the products: 16 bits where they are fast."""
    if param.dtype == torch.float64:
        return torch.float64, torch.float64
    if has_bf16(param.device) if param.is_cuda else param.is_cpu and "avx512_bf16" in SIMD_LEVELS:
        return torch.bfloat16, torch.bfloat16
    # fp16 can hold a direction only after it is normalized.
    has_fp16 = param.is_cuda and torch.cuda.get_device_capability(param.device)[0] == 7
    return torch.float32, torch.float16 if has_fp16 else torch.float32


def _iterate(x: Tensor, a: float, b: float, c: float) -> Tensor:
    """Return (aI + bG + cG²)x, where G is the Gram matrix of the shorter side of x."""
    is_tall = x.shape[1] > x.shape[2]
    gram = x.mT @ x if is_tall else x @ x.mT
    if x.itemsize == 2 or c == 0:
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        return torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a)
    # Completing the square saves the copies of `baddbmm`, but in 16 bits it would double the error.
    gram.diagonal(dim1=1, dim2=2).add_(b / (2 * c))
    polynomial = torch.empty_like(gram).baddbmm_(gram, gram, beta=0, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a - b * b / (4 * c))
    return x @ polynomial if is_tall else polynomial @ x


def orthogonalize_(stack: Tensor, options: MuonOptions, dtype: torch.dtype) -> None:
    """Move the singular values of each matrix in `stack` near 1, and apply `adjust_lr_fn`."""
    _, row_count, column_count = stack.shape
    norm_dtype = torch.promote_types(stack.dtype, torch.float32)
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=norm_dtype)
    x = stack.div_(norms.clamp_(min=options.eps)).to(dtype)
    for _ in range(options.ns_steps):
        x = _iterate(x, *options.ns_coefficients)
    torch.mul(x, LR_FACTORS[options.adjust_lr_fn](row_count, column_count), out=stack)


class MuonUpdate:
    """The update of matrices like `params`. Its buffers keep their addresses, for CUDA graphs."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        indices_by_shape = defaultdict(list)
        for index, param in enumerate(params):
            if param.ndim != 2:
                raise ValueError(f"Muon needs matrices; params[{index}] is {list(param.shape)}")
            indices_by_shape[param.shape].append(index)
        widest = max(params, key=lambda param: param.itemsize, default=torch.empty(0))
        dtype, self._product_dtype = select_dtypes(widest)
        self._stacks = []
        self._directions = list(params)
        for shape, indices in indices_by_shape.items():
            self._stacks.append(params[0].new_empty(len(indices), *shape, dtype=dtype))
            for index, direction in zip(indices, self._stacks[-1], strict=True):
                self._directions[index] = direction

    @torch.no_grad()
    def __call__(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        momenta: Sequence[Tensor],
        lr: float | Tensor,
        options: MuonOptions,
        *,
        low_precision: Sequence[Tensor] = (),
        compensations: Sequence[Tensor] = (),
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        zero_grads: bool = False,
        backend: str | None = None,
    ) -> None:
        """The keywords are those of `adam_update_`."""
        if not params:
            return

        def interpolate(out: Sequence[Tensor], copies: Sequence[Tensor], is_last: bool) -> None:
            """out = momentum · momenta + (1 - momentum) · grads, as SGD with weight decay."""
            rule = build_options(
                params,
                options.momentum - 1,
                weight_decay=-1.0,
                grad_scale=grad_scale,
                found_inf=found_inf,
                zero_grads=zero_grads and is_last,
            )
            run_update(UpdateBuffers(momenta, grads, out, copies), rule, backend)

        if options.nesterov:
            interpolate(momenta, (), is_last=False)
            interpolate(self._directions, (), is_last=True)
        else:
            interpolate(momenta, self._directions, is_last=True)
        device_type = "cpu" if params[0].is_meta else params[0].device.type  # meta has no autocast
        with torch.autocast(device_type, enabled=False):
            for stack in filter(Tensor.numel, self._stacks):
                orthogonalize_(stack, options, self._product_dtype)
        rule = build_options(params, lr, weight_decay=options.weight_decay, found_inf=found_inf)
        buffers = UpdateBuffers(
            params, self._directions, params, low_precision, compensations=compensations
        )
        run_update(buffers, rule, backend)
