"""AdamW and Muon as `torch.optim.Optimizer`s, with one fused update for each group and device."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from conmt_kernels.updates.functions import adam_update_
from conmt_kernels.updates.muon import LR_FACTORS, MuonOptions, MuonUpdate

_MUON_DEFAULTS = MuonOptions()
_HALF_DTYPES = (torch.bfloat16, torch.float16)


def _validate_nonnegative(**values: float | Tensor) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} ({value}) must not be negative")


class _FusedOptimizer(torch.optim.Optimizer):
    """Half-precision weights get an fp32 state, which includes their "compensation".

    That is what rounding has lost of each weight. Each step adds it back (Kahan summation).
    """

    # GradScaler then sets `grad_scale` and `found_inf`, and leaves the unscaling to the kernel.
    _step_supports_amp_scaling = True
    _state_names: tuple[str, ...]  # of the tensors that have their parameter's shape

    def _validate_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _update(self, group: dict[str, Any], params: list[Tensor], **keywords: Any) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._validate_group(group)
        for group in self.param_groups:
            batches = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    batches[param.device, param.dtype in _HALF_DTYPES].append(param)
            for (_, is_half), params in batches.items():
                self._update(
                    group,
                    params,
                    compensations=self._get_state(params, "compensation") if is_half else (),
                    grad_scale=getattr(self, "grad_scale", None),
                    found_inf=getattr(self, "found_inf", None),
                    backend=group.get("backend"),
                )
        return loss

    def _get_state(self, params: list[Tensor], name: str) -> list[Tensor]:
        return [
            (state if name in (state := self.state[param]) else self._init_state(param))[name]
            for param in params
        ]

    def _init_state(self, param: Tensor) -> dict[str, Tensor]:
        """Add zeros for the tensors that the state of `param` lacks."""
        dtype = torch.promote_types(param.dtype, torch.float32)
        state = self.state[param]
        for name in self._state_names + ("compensation",) * (param.dtype in _HALF_DTYPES):
            if name not in state:
                state[name] = param.new_zeros(param.shape, dtype=dtype)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also accepts torch's state. Its own loader would round it to the weights' dtype."""
        for group in state_dict["param_groups"]:
            self._validate_group(group)
        super().load_state_dict(state_dict | {"state": {}})
        saved = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        for key, param in zip(saved, params, strict=True):
            if state_dict["state"].get(key):
                saved_state = {"compensation": 0.0} | state_dict["state"][key]
                for name, tensor in self._init_state(param).items():
                    tensor.copy_(torch.as_tensor(saved_state[name]))


class FusedAdam(_FusedOptimizer):
    """Equal to `torch.optim.AdamW`, but as precise as fp32 for half-precision weights too.

    `foreach`, `capturable` and `fused` select among torch's implementations, and have no effect.
    """

    _state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        backend: str | None = None,
    ) -> None:
        _validate_nonnegative(lr=lr, eps=eps, weight_decay=weight_decay)
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas ({betas}) must each be in [0, 1)")
        self._validate_group(
            {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"backend": backend})

    def _validate_group(self, group: dict[str, Any]) -> None:
        """A parameter group may hold any of torch's options."""
        for option in ("amsgrad", "maximize", "differentiable"):
            if group.get(option):
                raise ValueError(f"FusedAdam does not support {option}=True; use torch.optim.AdamW")
        if group.get("decoupled_weight_decay") is False and group.get("weight_decay"):
            raise ValueError(
                "FusedAdam does not support decoupled_weight_decay=False with "
                f"weight_decay={group['weight_decay']}; use torch.optim.Adam"
            )

    def _init_state(self, param: Tensor) -> dict[str, Tensor]:
        self.state[param].setdefault("step", param.new_zeros((), dtype=torch.float32))
        return super()._init_state(param)

    def _update(self, group: dict[str, Any], params: list[Tensor], **keywords: Any) -> None:
        grads: list[Any] = [param.grad for param in params]
        first, second, steps = (self._get_state(params, n) for n in (*self._state_names, "step"))
        keywords |= {name: group[name] for name in ("betas", "eps", "weight_decay")}
        adam_update_(params, grads, first, second, steps, group["lr"], **keywords)


class FusedMuon(_FusedOptimizer):
    """`torch.optim.Muon`, for matrices. Its products are in bf16 only where that is fast."""

    _state_names = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = _MUON_DEFAULTS.weight_decay,
        momentum: float = _MUON_DEFAULTS.momentum,
        nesterov: bool = _MUON_DEFAULTS.nesterov,
        ns_coefficients: tuple[float, float, float] = _MUON_DEFAULTS.ns_coefficients,
        eps: float = _MUON_DEFAULTS.eps,
        ns_steps: int = _MUON_DEFAULTS.ns_steps,
        adjust_lr_fn: str | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        _validate_nonnegative(lr=lr, weight_decay=weight_decay, momentum=momentum)
        options = MuonOptions(
            weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        )
        super().__init__(params, {"lr": lr, **options._asdict(), "backend": backend})
        for group in self.param_groups:
            self._validate_group(group)
            for param in group["params"]:
                if param.ndim != 2:
                    raise ValueError(f"FusedMuon needs matrices; got shape {list(param.shape)}")

    def _validate_group(self, group: dict[str, Any]) -> None:
        if group["adjust_lr_fn"] not in LR_FACTORS:
            names = ", ".join(filter(None, LR_FACTORS))
            raise ValueError(f"adjust_lr_fn ({group['adjust_lr_fn']!r}) must be one of {names}")

    def _update(self, group: dict[str, Any], params: list[Tensor], **keywords: Any) -> None:
        # The attribute is not pickled. Its buffers serve until other parameters have gradients.
        updates = vars(self).setdefault("_updates", {})
        slot = id(group["params"][0]), params[0].device, params[0].dtype in _HALF_DTYPES
        signature = [(param.shape, param.dtype) for param in params]
        if slot not in updates or updates[slot][0] != signature:
            updates[slot] = signature, MuonUpdate(params)
        grads = [param.grad for param in params]
        momenta = self._get_state(params, "momentum_buffer")
        options = MuonOptions(*(group[name] for name in MuonOptions._fields))
        updates[slot][1](params, grads, momenta, group["lr"], options, **keywords)
