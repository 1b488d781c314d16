"""A module's trainable parameters as views of flat buffers."""

import copy

import torch
from torch import Tensor, nn

from conmt_fast.data.tokens import round_up
from conmt_fast.models.weights import get_trainable_parameters

_ALIGNMENT = 64  # elements; tensor cores and vector loads need aligned weights


class FlatWeights:
    """The master weights, and the working copy in the passes' `dtype` if that is lower."""

    def __init__(self, master: Tensor, dtype: torch.dtype) -> None:
        self.master = master
        self.working = master.to(dtype)
        self.low_precision = None if self.working is master else self.working


class FlatLayout[Module: nn.Module]:
    """The offset and the shape of each trainable parameter in a flat buffer."""

    def __init__(self, module: Module, block_counts: dict[str, int]) -> None:
        self._module = module
        self._block_counts = block_counts
        self.spans: dict[str, tuple[int, torch.Size]] = {}
        self.size = 0
        for name, param in get_trainable_parameters(module).items():
            self.spans[name] = self.size, param.shape
            self.size += round_up(param.numel(), _ALIGNMENT)

    def get_views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[offset : offset + shape.numel()].view(shape)
            for name, (offset, shape) in self.spans.items()
        }

    def split_matrices(self, flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return views of the layers' matrices, Q, K and V apart, and flat views of the rest."""
        matrices: list[Tensor] = []
        vectors = []
        for name, view in self.get_views(flat).items():
            if name in self._block_counts:
                matrices += view.chunk(self._block_counts[name])
            else:
                vectors.append(view.view(-1))
        return matrices, vectors

    def bind(self, weights: Tensor, grads: Tensor | None) -> Module:
        """Return a module that reads `weights`, and whose backward pass adds into `grads`."""
        grad_views = {} if grads is None else self.get_views(grads)
        # All bound modules share the frozen parameters and the buffers.
        shared = (*self._module.parameters(), *self._module.buffers())
        replacements = {id(tensor): tensor for tensor in shared}
        for name, weight in self.get_views(weights).items():
            param = nn.Parameter(weight, requires_grad=grads is not None)
            if grads is not None:
                param.grad_dtype = grads.dtype
                param.grad = param.main_grad = grad_views[name]  # type: ignore[attr-defined]
            replacements[id(self._module.get_parameter(name))] = param
        # The bound module is the next template, which frees the original's weights.
        self._module = copy.deepcopy(self._module, replacements)
        return self._module
