"""The numeric options of a loss, each a number or a tensor, as an `Objective`.

The kernels take them as numbers. Under `torch.compile`, a number in a custom op's call is a
constant of the graph, so options that change between calls go to the op as one CPU tensor.
"""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from conmt_kernels.backends.primitives import Objective

Divergence = Literal["forward_kl", "reverse_kl", "symmetric_kl", "jsd"]
Scalar = float | Tensor

_NUMBER_TYPES = frozenset((float, int))
# The public names of the fields that have another one.
_OPTION_NAMES = {
    "smoothing": "label_smoothing",
    "reverse_kl_weight": "kl_weight",
    "jsd_weight": "kl_weight",
}


def build_nll_objective(
    label_smoothing: Any, z_loss_weight: Any, logit_scale: Any, softcap: Any
) -> Objective:
    return Objective(
        nll_weight=1.0,
        smoothing=label_smoothing,
        z_loss_weight=z_loss_weight,
        logit_scale=logit_scale,
        softcap=math.inf if softcap is None else softcap,
    )


def build_divergence_objective(
    divergence: str,
    kl_weight: Any,
    nll_weight: Any,
    label_smoothing: Any,
    temperature: Any,
    z_loss_weight: Any,
    logit_scales: tuple[Any, Any],
    softcaps: tuple[Any, Any],
) -> Objective:
    """The pairs hold the student's value and the teacher's."""
    forward = reverse = jsd = 0.0
    if divergence == "forward_kl":
        forward = kl_weight
    elif divergence == "reverse_kl":
        reverse = kl_weight
    elif divergence == "symmetric_kl":
        forward = reverse = kl_weight / 2
    elif divergence == "jsd":
        jsd = kl_weight
    else:
        names = ", ".join(get_args(Divergence))
        raise ValueError(f"divergence ({divergence!r}) must be one of {names}")
    softcap, teacher_softcap = softcaps
    return Objective(  # by position, which is faster
        nll_weight,
        0.0,
        forward,
        reverse,
        label_smoothing,
        temperature,
        jsd,
        z_loss_weight,
        logit_scales[0],
        math.inf if softcap is None else softcap,
        logit_scales[1],
        math.inf if teacher_softcap is None else teacher_softcap,
    )


def validate_objective(objective: Objective) -> None:
    """Its fields must be numbers."""
    if not 0 <= objective.smoothing <= 1:
        raise ValueError(f"label_smoothing ({objective.smoothing}) must be in [0, 1]")
    for name in ("temperature", "logit_scale", "teacher_logit_scale"):
        if not 0 < (value := getattr(objective, name)) < math.inf:
            raise ValueError(f"{name} ({value}) must be positive and finite")
    for name in ("softcap", "teacher_softcap"):
        if not (value := getattr(objective, name)) > 0:
            raise ValueError(f"{name} ({value}) must be positive, or None for no cap")


def _is_constant(value: Any) -> bool:
    if isinstance(value, Tensor):
        return False
    if not torch.compiler.is_compiling():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return has_static_value(value)


def _convert_option(field: str, value: Any, is_reference: bool) -> Scalar:
    name = _OPTION_NAMES.get(field, field)
    if not isinstance(value, Tensor):
        if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
            raise TypeError(f"{name} ({value!r}) must be a number or a tensor")
        return value if isinstance(value, (int, float)) else float(value)
    if value.numel() != 1:
        raise ValueError(f"{name} must have 1 element; got shape {list(value.shape)}")
    if not is_reference and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which the kernels do not compute; "
            "detach it, or pass backend='reference'"
        )
    if is_reference or torch.compiler.is_compiling():
        return value.reshape(())
    return float(value.item())


def resolve_objective(objective: Objective, is_reference: bool) -> tuple[Objective, Tensor | None]:
    """Validate `objective`. Return it, or a placeholder and a tensor of its values if they vary.

    Only the reference backend gets an objective with tensors in it.
    """
    if not torch.compiler.is_compiling() and _NUMBER_TYPES.issuperset(map(type, objective)):
        validate_objective(objective)
        return objective, None
    values: list[Any] = [
        _convert_option(field, value, is_reference)
        for field, value in zip(Objective._fields, objective, strict=True)
    ]
    is_constant = [_is_constant(value) for value in values]
    # The custom op validates the other values when it runs.
    constants = zip(values, is_constant, Objective(), strict=True)
    validate_objective(
        Objective(*[x if is_known else default for x, is_known, default in constants])
    )
    if is_reference or all(is_constant):
        return Objective(*values), None
    # Dynamo keeps a float symbolic in a product, but not in a tensor's constructor.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    factors = [x.detach().cpu() if isinstance(x, Tensor) else x for x in values]
    placeholder = Objective(nll_weight=math.nan, kl_weight=math.nan)
    return placeholder, torch.stack([one * x for x in factors])
