"""In-place weight updates over lists of tensors or flat buffers."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from conmt_kernels.backends.segments import UpdateBuffers, UpdateOptions
from conmt_kernels.updates.call import run_update

Tensors = Tensor | Iterable[Tensor]


def inner_update_(
    params: Tensors,
    grads: Tensors,
    lr: float | Tensor,
    *,
    out: Tensors | None = None,
    low_precision: Tensors | None = None,
    grad_scale: float | Tensor | None = None,
    max_norm: float | None = None,
    second_moment: Tensors | None = None,
    zero_grads: bool = False,
    backend: str | None = None,
) -> Tensor:
    """One SGD step, in two passes over memory. Returns the norm of `grads / grad_scale`.

    The gradient is divided by `grad_scale`, clipped to `max_norm`, and divided by
    sqrt(`second_moment`) + 1e-8. The result goes to `out` (default: `params`), and rounded to
    `low_precision`. If the norm is not finite, the step is zero, but all outputs are still written.
    """
    params = _to_list(params)
    buffers = UpdateBuffers(
        params=params,
        grads=_to_list(grads),
        out=params if out is None else _to_list(out),
        low_precision=_to_list(low_precision),
        second_moments=_to_list(second_moment),
    )
    norm = _to_scalar_tensor(0.0, params)
    options = build_options(
        params, lr, grad_scale=grad_scale, norm=norm, max_norm=max_norm, zero_grads=zero_grads
    )
    run_update(buffers, options, backend)
    return norm


def adam_update_(
    params: Tensors,
    grads: Tensors,
    first_moments: Tensors,
    second_moments: Tensors,
    steps: Tensors,
    lr: float | Tensor,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    low_precision: Tensors | None = None,
    compensations: Tensors | None = None,
    grad_scale: float | Tensor | None = None,
    found_inf: Tensor | None = None,
    max_norm: float | None = None,
    zero_grads: bool = False,
    backend: str | None = None,
) -> Tensor | None:
    """One AdamW step. `steps` holds an fp32 count for each parameter, which it advances.

    With `max_norm` (which may be inf) it returns the unscaled gradient norm, and skips the step if
    that is not finite. A non-zero `found_inf` skips it too. `compensations`, initially zeros,
    carry the rounding error of half-precision `params` from step to step. The rest is as in
    `inner_update_`.
    """
    params = _to_list(params)
    buffers = UpdateBuffers(
        params=params,
        grads=_to_list(grads),
        out=params,
        low_precision=_to_list(low_precision),
        first_moments=_to_list(first_moments),
        second_moments=_to_list(second_moments),
        steps=_to_list(steps),
        compensations=_to_list(compensations),
    )
    for name in ("first_moments", "second_moments"):
        if (count := len(getattr(buffers, name))) != len(params):
            raise ValueError(f"len({name}) ({count}) must equal len(params) ({len(params)})")
    options = build_options(
        params,
        lr,
        grad_scale=grad_scale,
        norm=None if max_norm is None else _to_scalar_tensor(0.0, params),
        max_norm=max_norm,
        zero_grads=zero_grads,
        found_inf=found_inf,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
    )
    run_update(buffers, options, backend)
    return options.norm


def _to_list(tensors: Tensors | None) -> list[Tensor]:
    if tensors is None:
        return []
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _to_scalar_tensor(value: float | Tensor, params: Sequence[Tensor]) -> Tensor:
    """Return `value` on the device of `params`, in their update's compute dtype."""
    device = params[0].device if params else torch.device("cpu")
    dtype = torch.float64 if params and params[0].dtype == torch.float64 else torch.float32
    if isinstance(value, Tensor):
        return value.detach().to(device, dtype, non_blocking=value.is_cpu).reshape(())
    if torch.compiler.is_compiling():  # a constructor's float would be a constant of the graph
        return torch.ones((), dtype=dtype, device=device) * value
    return torch.full((), value, dtype=dtype, device=device)


def build_options(
    params: Sequence[Tensor],
    lr: float | Tensor,
    *,
    grad_scale: float | Tensor | None = None,
    norm: Tensor | None = None,
    max_norm: float | None = None,
    zero_grads: bool = False,
    found_inf: Tensor | None = None,
    betas: tuple[float, float] = (0.0, 0.0),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> UpdateOptions:
    if max_norm is not None and not max_norm > 0:
        raise ValueError(f"max_norm ({max_norm}) must be positive, or None for no clipping")
    if isinstance(lr, Tensor) and lr.requires_grad and torch.is_grad_enabled():
        raise ValueError("lr requires a gradient, but an in-place update has none; detach it")
    return UpdateOptions(
        lr=_to_scalar_tensor(lr, params),
        grad_scale=None if grad_scale is None else _to_scalar_tensor(grad_scale, params),
        found_inf=None if found_inf is None else _to_scalar_tensor(found_inf, params),
        norm=norm,
        beta1=float(betas[0]),
        beta2=float(betas[1]),
        eps=float(eps),
        weight_decay=float(weight_decay),
        max_norm=math.inf if max_norm is None else float(max_norm),
        zero_grads=zero_grads,
    )
