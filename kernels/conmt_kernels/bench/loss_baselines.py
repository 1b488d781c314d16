"""Each loss as PyTorch and other libraries compute it: a mean over rows, in fp32."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[..., Tensor]


def _transform_logits(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _compute_kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return functional.kl_div(log_p, log_q, reduction="batchmean", log_target=True)


def _compute_divergence(log_p: Tensor, log_q: Tensor, divergence: str) -> Tensor:
    if divergence == "forward_kl":
        return _compute_kl(log_q, log_p)
    if divergence == "reverse_kl":
        return _compute_kl(log_p, log_q)
    if divergence == "symmetric_kl":
        return (_compute_kl(log_q, log_p) + _compute_kl(log_p, log_q)) / 2
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (_compute_kl(log_p, log_m) + _compute_kl(log_q, log_m)) / 2


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    logit_scale: float = 1,
    softcap: float | None = None,
    z_loss_weight: float = 0,
    class_weight: Tensor | None = None,
) -> Tensor:
    logits = _transform_logits(logits, logit_scale, softcap)
    weight = None if class_weight is None else class_weight.to(logits.dtype)
    loss = functional.cross_entropy(logits, target, weight)
    return loss + z_loss_weight * logits.logsumexp(-1).square().mean() if z_loss_weight else loss


def kl_loss(
    logits: Tensor,
    teacher: Tensor,
    divergence: str = "forward_kl",
    logit_scale: float = 1,
    softcap: float | None = None,
    teacher_logit_scale: float = 1,
    teacher_softcap: float | None = None,
) -> Tensor:
    if teacher.shape != logits.shape:
        teacher = teacher[:, : logits.shape[1]]
    log_p = _transform_logits(logits, logit_scale, softcap).log_softmax(-1)
    log_q = _transform_logits(teacher, teacher_logit_scale, teacher_softcap).log_softmax(-1)
    return _compute_divergence(log_p, log_q, divergence)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return cross_entropy(hidden @ weight.T, target, **options)


def linear_kl_loss(
    hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor, **options: Any
) -> Tensor:
    return kl_loss(hidden @ weight.T, teacher @ teacher_weight.T, **options)


EAGER_LOSSES: dict[str, Loss] = {
    loss.__name__: loss for loss in (cross_entropy, kl_loss, linear_cross_entropy, linear_kl_loss)
}


def _rename_options(options: dict[str, Any], **names: str) -> dict[str, Any]:
    if unsupported := sorted(options.keys() - names.keys()):
        raise NotImplementedError(f"it has no {', '.join(unsupported)}")
    return {names[name]: value for name, value in options.items()}


def _build_torch_chunked(**options: Any) -> Loss:
    options = _rename_options(options, class_weight="weight")
    options["options"] = torch.nn.LinearCrossEntropyOptions()
    return lambda h, w, y: functional.linear_cross_entropy(h, w, y, **options)


def _build_liger_cross_entropy(name: str, weight_name: str, options: dict[str, Any]) -> Loss:
    names = {"softcap": "softcap", "z_loss_weight": "lse_square_scale", "class_weight": weight_name}
    return _build_liger_loss(name, **_rename_options(options, **names))


def _get_liger_beta(divergence: str) -> float:
    """Return the beta at which Liger's generalized JSD is `divergence`."""
    betas = {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}
    if divergence not in betas:
        raise NotImplementedError(f"it has no {divergence}")
    return betas[divergence]


def _build_liger_linear_jsd(divergence: str = "forward_kl") -> Loss:
    loss = _build_liger_loss("LigerFusedLinearJSD", jsd_beta=_get_liger_beta(divergence))
    return lambda *inputs: loss(*inputs, None)


def _build_liger_divergence(divergence: str = "forward_kl") -> Loss:
    if divergence == "forward_kl":
        loss = _build_liger_loss("LigerKLDIVLoss", reduction="batchmean", log_target=True)
    else:
        loss = _build_liger_loss("LigerJSD", beta=_get_liger_beta(divergence))
    return lambda x, t: loss(x.log_softmax(-1), t.log_softmax(-1))


def _build_liger_loss(name: str, **options: Any) -> Loss:
    return getattr(import_module("liger_kernel.transformers"), name)(**options)


def _build_fla_loss(name: str) -> Loss:
    return getattr(import_module("fla.modules"), name)()


def _adapt_loss(loss: Loss, call: Callable[..., Tensor]) -> Loss:
    return lambda *inputs: call(loss, *inputs)


# Each entry is a factory, so that a missing library disables only its baseline. It gets
# the options of the loss, and raises if the baseline lacks one.
TORCH_BASELINES: dict[str, dict[str, Callable[..., Loss]]] = {
    "linear_cross_entropy": {"torch chunked": _build_torch_chunked}
}
GPU_BASELINES: dict[str, dict[str, Callable[..., Loss]]] = {
    "cross_entropy": {
        "liger": lambda **options: _build_liger_cross_entropy(
            "LigerCrossEntropyLoss", "weight", options
        ),
        "fla": lambda: _build_fla_loss("FusedCrossEntropyLoss"),
        "apex": lambda: _adapt_loss(
            import_module("apex.contrib.xentropy").SoftmaxCrossEntropyLoss.apply,
            lambda loss, x, y: loss(x, y, 0.0, -100, True).mean(),
        ),
    },
    "kl_loss": {"liger": _build_liger_divergence},
    "linear_cross_entropy": {
        "liger": lambda **options: _adapt_loss(
            _build_liger_cross_entropy("LigerFusedLinearCrossEntropyLoss", "ce_weight", options),
            lambda loss, h, w, y: loss(w, h, y),
        ),
        "fla": lambda: _adapt_loss(
            _build_fla_loss("FusedLinearCrossEntropyLoss"),
            lambda loss, h, w, y: loss(h[None], y[None], w),
        ),
        "cut-cross-entropy": lambda: import_module("cut_cross_entropy").linear_cross_entropy,
    },
    "linear_kl_loss": {
        "liger": _build_liger_linear_jsd,
        "fla": lambda: _adapt_loss(
            _build_fla_loss("FusedKLDivLoss"), lambda loss, h, w, t, tw: loss(h, t, w, tw)
        ),
    },
}
