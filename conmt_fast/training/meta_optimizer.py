"""Holds the weights θ and the fast weights θ'. It hides precision and loss scaling from methods."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor

from conmt_fast.config import registry
from conmt_fast.config.resolved import OptimizerConfig
from conmt_fast.models.base import Model
from conmt_fast.models.weights import get_trainable_parameters
from conmt_fast.runtime.devices import Hardware
from conmt_fast.training.flat_buffers import FlatLayout, FlatWeights
from conmt_fast.training.losses import LossTerms, Student
from conmt_fast.training.optimizers import Optimizer
from conmt_kernels import inner_update_

Loss = Callable[[Student], LossTerms]  # a function of losses.py, with all but the student bound
Backward = Callable[[Loss], None]  # adds a loss's gradient to the update's
REPLICATED_METRICS = ("inner_move", "grad_norm", "skipped")  # the others are summed over ranks
_INITIAL_LOSS_SCALE = 2.0**10
_LOSS_SCALE_RANGE = 2.0**-14, 2.0**24
_LOSS_SCALE_GROWTH_INTERVAL = 500


class StepMetrics(NamedTuple):
    """This rank's values for one update. A skipped update has zeros for all but `skipped`."""

    names: tuple[str, ...]
    values: Tensor

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.values, strict=True))


class LossScale:
    """Dynamic loss scaling for fp16, on the device so that no step waits for it."""

    def __init__(self, is_dynamic: bool, device: torch.device) -> None:
        self.is_dynamic = is_dynamic
        self.value = torch.tensor(_INITIAL_LOSS_SCALE if is_dynamic else 1.0, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        if self.is_dynamic:
            grows = self.good_steps + 1 >= _LOSS_SCALE_GROWTH_INTERVAL
            factor = torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self.value.mul_(factor).clamp_(*_LOSS_SCALE_RANGE)
            self.good_steps.add_(1).masked_fill_(overflowed | grows, 0)


class _InnerLoop:
    """θ' and its gradient. The three modules are views, so a step copies no model."""

    def __init__(
        self, layout: FlatLayout[Student], theta: FlatWeights, outer_grads: Tensor
    ) -> None:
        self.weights = FlatWeights(torch.zeros_like(theta.master), theta.working.dtype)
        self.grads = torch.zeros_like(outer_grads)
        self.first_step = layout.bind(theta.working, self.grads).train()
        self.later_steps = layout.bind(self.weights.working, self.grads)
        self.adapted = layout.bind(self.weights.working, outer_grads)


class MetaOptimizer:
    def __init__(
        self,
        student: Student,
        options: OptimizerConfig,
        hardware: Hardware,
        teacher: Model | None = None,
        trainable: str = "",
    ) -> None:
        self.hardware = hardware
        self._teacher = teacher
        self.frozen_weights = {}  # the parameters whose names `trainable` does not match
        for name, param in get_trainable_parameters(student.model).items():
            if not re.search(trainable, name):
                self.frozen_weights[name] = param.requires_grad_(False).data
        self.layout = FlatLayout(student, student.count_matrix_blocks())
        master_dtype = torch.promote_types(hardware.dtype, torch.float32)
        master = torch.zeros(self.layout.size, device=hardware.device, dtype=master_dtype)
        self.theta = FlatWeights(master, hardware.dtype)
        self.load_weights(_rename_for_files(dict(student.named_parameters())))
        student.to(hardware.device, hardware.dtype)  # for the frozen parameters
        self.grads = torch.zeros_like(master)
        self.student = self.layout.bind(self.theta.working, self.grads)
        optimizer_class = resolve_name(registry.OPTIMIZERS[options.optimizer])
        self.outer: Optimizer = optimizer_class(options, self.layout, self.theta)
        self.lr = master.new_zeros(())
        self.loss_scale = LossScale(hardware.dtype == torch.float16, hardware.device)
        # The update's loss terms so far. Their addresses are fixed, so a graph can add to them.
        self.terms: dict[str, Tensor] = {}

    @cached_property
    def teacher(self) -> Model:
        """The frozen model that was given, or else θ without dropout or gradients."""
        return self._teacher or self.layout.bind(self.theta.working, None).eval().model

    @cached_property
    def _inner(self) -> _InnerLoop:
        return _InnerLoop(self.layout, self.theta, self.grads)

    def _get_term(self, name: str) -> Tensor:
        if name not in self.terms:
            self.terms[name] = torch.zeros_like(self.lr)
        return self.terms[name]

    def _backward_at(self, student: Student, loss: Loss) -> None:
        terms = loss(student)
        terms["loss"].backward(self.loss_scale.value)
        for name, value in terms.items():
            self._get_term(name).add_(value.detach())

    def backward(self, loss: Loss) -> None:
        """Add the gradient of `loss` at θ to the update's."""
        self._backward_at(self.student, loss)

    def adapt(self, losses: Iterable[Loss], lr_ratio: float) -> Backward:
        """Step from θ to θ' by SGD on each loss, and return `backward` for losses at θ'."""
        lr = self.lr * lr_ratio
        inner = self._inner
        student, weights = inner.first_step, self.theta.master
        norms = []
        for loss in losses:
            loss(student)["loss"].backward(self.loss_scale.value)
            norm = inner_update_(
                *(weights, inner.grads, lr),
                out=inner.weights.master,
                low_precision=inner.weights.low_precision,
                grad_scale=self.loss_scale.value,
                zero_grads=True,
            )
            # An overflow becomes a NaN in the outer gradient, so that every rank skips the update.
            self.grads[0].add_(norm * 0)
            student, weights = inner.later_steps, inner.weights.master
            norms.append(norm)
        # The length of a single step is known without another pass over the weights.
        distance = lr * norms[0] if len(norms) == 1 else torch.dist(weights, self.theta.master)
        self._get_term("inner_move").copy_(distance / self.theta.master.norm())
        return partial(self._backward_at, inner.adapted)

    def step(self) -> StepMetrics:
        """Update θ. `grads` must hold the sum over all ranks."""
        norm = self.outer.step(self.grads, self.lr, self.loss_scale.value)
        skipped = ~norm.isfinite()
        self.loss_scale.update(skipped)
        values = torch.stack([*self.terms.values(), norm]).masked_fill(skipped, 0)
        for term in self.terms.values():
            term.zero_()
        names = (*self.terms, "grad_norm", "skipped")
        return StepMetrics(names, torch.cat([values, skipped[None]]))

    def get_weights(self) -> dict[str, Tensor]:
        """Return views of θ, by their names in weight files."""
        return _rename_for_files(self.layout.get_views(self.theta.master))

    @torch.no_grad()
    def load_weights(self, tensors: dict[str, Tensor]) -> None:
        for name, view in self.get_weights().items():
            view.copy_(tensors[name])
        self.theta.working.copy_(self.theta.master)

    def get_state(self) -> dict[str, Tensor]:
        """Return the live tensors that a resumed run needs besides θ."""
        scale = self.loss_scale
        return self.outer.state | {"loss_scale": scale.value, "good_steps": scale.good_steps}


def _rename_for_files(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
