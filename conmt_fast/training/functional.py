"""Inner steps as a differentiable function of θ, for any model and the exact meta-gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from conmt_fast.runtime.errors import UserError
from conmt_kernels import default_backend


@contextmanager
def _enable_double_backward() -> Iterator[None]:
    with default_backend("reference"), sdpa_kernel(SDPBackend.MATH):
        yield


def _copy_modules[Module: nn.Module](model: Module, second_order: bool) -> Module:
    """Return a shallow copy of `model` that stays bound to its current weights.

    Gradient checkpointing reruns layers in the backward pass, after `model` is restored to θ.
    """
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    for module, copy in copies.items():
        children = {name: copies.get(child) for name, child in module._modules.items()}  # type: ignore[arg-type]
        vars(copy).update(vars(module), _parameters=dict(module._parameters), _modules=children)
        if second_order:  # a recomputed layer must use the same kernels
            vars(copy)["forward"] = _enable_double_backward()(copy.forward)
    return copies[model]  # type: ignore[return-value]


class _Caller(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any function of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any], Tensor], second_order: bool) -> Tensor:
        return function(_copy_modules(self.model, second_order))


def _validate_checkpointing(loss: Tensor) -> None:
    """Reentrant checkpoints hide their weights from `autograd.grad`, so those would stay at θ."""
    pending = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if node.name() == "CheckpointFunctionBackward":
            raise UserError("meta_step needs gradient checkpointing with use_reentrant=False")
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]


def meta_step[Module: nn.Module](
    model: Module,
    inner_losses: Iterable[Callable[[Module], Tensor]],
    outer_loss: Callable[[Module], Tensor],
    inner_lr: float,
    *,
    second_order: bool = False,
) -> Tensor:
    """Return `outer_loss(model)` at θ', the weights after an SGD step on each of `inner_losses`.

    The model's parameters do not change. A backward pass from the result adds the meta-gradient
    to their `.grad`.
    """
    caller = _Caller(model)
    weights: dict[str, Tensor] = {n: p for n, p in caller.named_parameters() if p.requires_grad}
    for loss in inner_losses:
        with _enable_double_backward() if second_order else torch.enable_grad():
            value = torch.func.functional_call(caller, weights, (loss, second_order))
            _validate_checkpointing(value)
            grads = torch.autograd.grad(
                value, list(weights.values()), create_graph=second_order, allow_unused=True
            )
            weights = {
                name: weight if grad is None else weight - inner_lr * grad
                for (name, weight), grad in zip(weights.items(), grads, strict=True)
            }
    return torch.func.functional_call(caller, weights, (outer_loss, False))
