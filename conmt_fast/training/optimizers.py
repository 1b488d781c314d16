"""The update rules, over flat buffers."""

import math
from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from torch import Tensor

from conmt_fast.config.resolved import OptimizerConfig
from conmt_fast.training.flat_buffers import FlatLayout, FlatWeights
from conmt_kernels import adam_update_
from conmt_kernels.updates.muon import MuonOptions, MuonUpdate

_MIN_RMS = 1e-3  # so that a tensor of zeros can learn


class Optimizer(ABC):
    state: dict[str, Tensor]  # what a checkpoint stores, by its names there

    def __init__(self, options: OptimizerConfig, layout: FlatLayout, weights: FlatWeights) -> None:
        self.options = options
        self.layout = layout
        self.weights = weights

    @abstractmethod
    def step(self, grads: Tensor, lr: Tensor, grad_scale: Tensor) -> Tensor:
        """Update the weights by `grads / grad_scale`, zero `grads`, and return their norm.

        A norm that is not finite must leave the weights and the state unchanged. A GPU replays
        this call as a graph, so it may read no tensor's values.
        """

    def _clip(self, grads: Tensor, grad_scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the whole gradient's norm, and the keywords that clip an update of a part."""
        norm = grads.dot(grads).sqrt() / grad_scale
        clipped_scale = grad_scale * (norm / (self.options.clip_norm or math.inf)).clamp(min=1)
        return norm, {
            "grad_scale": clipped_scale,
            "found_inf": ~norm.isfinite(),
            "zero_grads": True,
        }


class AdamW(Optimizer):
    def __init__(self, options: OptimizerConfig, layout: FlatLayout, weights: FlatWeights) -> None:
        super().__init__(options, layout, weights)
        self.state = {
            "first_moment": torch.zeros_like(weights.master),
            "second_moment": torch.zeros_like(weights.master),
            "adam_steps": torch.zeros((), device=weights.master.device),
        }

    def step(self, grads: Tensor, lr: Tensor, grad_scale: Tensor) -> Tensor:
        first_moment, second_moment, step_count = self.state.values()
        norm = adam_update_(
            *(self.weights.master, grads, first_moment, second_moment, step_count, lr),
            betas=(self.options.beta1, self.options.beta2),
            weight_decay=self.options.weight_decay,
            low_precision=self.weights.low_precision,
            grad_scale=grad_scale,
            max_norm=self.options.clip_norm or math.inf,
            zero_grads=True,
        )
        return cast(Tensor, norm)


class RelativeAdam(AdamW):
    """AdamW with each tensor's rate multiplied by its initial RMS, as Adafactor scales its steps.

    The RMS of a pretrained model's tensors can differ a hundredfold.
    """

    def __init__(self, options: OptimizerConfig, layout: FlatLayout, weights: FlatWeights) -> None:
        super().__init__(options, layout, weights)
        views = layout.get_views(weights.master).values()
        scales = torch.stack([view.square().mean().sqrt() for view in views])
        self.state["adam_steps"] = torch.zeros_like(scales, dtype=torch.float32)
        self.state["lr_scales"] = scales.clamp(min=_MIN_RMS)

    def step(self, grads: Tensor, lr: Tensor, grad_scale: Tensor) -> Tensor:
        first_moment, second_moment, step_counts, scales = self.state.values()
        master, low_precision = self.weights.master, self.weights.low_precision
        norm, keywords = self._clip(grads, grad_scale)
        rows = zip(self.layout.spans.values(), step_counts, lr * scales, strict=True)
        for (offset, shape), step_count, tensor_lr in rows:
            span = slice(offset, offset + shape.numel())
            adam_update_(
                *(master[span], grads[span], first_moment[span], second_moment[span]),
                *(step_count, tensor_lr),
                betas=(self.options.beta1, self.options.beta2),
                weight_decay=self.options.weight_decay,
                low_precision=None if low_precision is None else low_precision[span],
                **keywords,
            )
        return norm


class Muon(Optimizer):
    """Muon on the layers' matrices, with the RMS of AdamW's steps, and AdamW on all else."""

    def __init__(self, options: OptimizerConfig, layout: FlatLayout, weights: FlatWeights) -> None:
        super().__init__(options, layout, weights)
        matrices, vectors = layout.split_matrices(weights.master)
        self._vector_sizes = [len(vector) for vector in vectors]
        self._update_matrices = MuonUpdate(matrices)
        self.state = {
            "first_moment": torch.zeros_like(weights.master),
            "second_moment": weights.master.new_zeros(sum(self._vector_sizes)),
            "adam_steps": torch.zeros(len(vectors), device=weights.master.device),
        }

    def step(self, grads: Tensor, lr: Tensor, grad_scale: Tensor) -> Tensor:
        options, split = self.options, self.layout.split_matrices
        matrices, vectors = split(self.weights.master)
        matrix_grads, vector_grads = split(grads)
        momenta, first_moments = split(self.state["first_moment"])
        low_precision = self.weights.low_precision
        matrix_copies, vector_copies = ([], []) if low_precision is None else split(low_precision)
        norm, keywords = self._clip(grads, grad_scale)
        adam_update_(
            vectors,
            vector_grads,
            first_moments,
            self.state["second_moment"].split(self._vector_sizes),
            self.state["adam_steps"].unbind(),
            lr,
            betas=(options.beta1, options.beta2),
            weight_decay=options.weight_decay,
            low_precision=vector_copies,
            **keywords,
        )
        rule = MuonOptions(options.weight_decay, adjust_lr_fn="match_rms_adamw")
        lr = lr * options.muon_lr_ratio
        self._update_matrices(
            matrices, matrix_grads, momenta, lr, rule, low_precision=matrix_copies, **keywords
        )
        return norm
