"""`nn.Module` wrappers of the ops: options go to the constructor, tensors to the call."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from conmt_kernels.losses import functions as losses
from conmt_kernels.updates import functions as updates


class _OpModule(nn.Module):
    op: ClassVar[Callable[..., Tensor]]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(type(self).op).bind_partial(**options)  # a misspelt option fails here
        if "class_weight" in options:  # a buffer follows the module to its device
            self.register_buffer("class_weight", options.pop("class_weight"), persistent=False)
        self.options = options

    def forward(self, *arguments: Any, **call_options: Any) -> Tensor:
        return type(self).op(*arguments, **(self.options | self._buffers | call_options))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class CrossEntropyLoss(_OpModule):
    """`cross_entropy` as a module."""

    op = losses.cross_entropy


class LinearCrossEntropyLoss(_OpModule):
    """`linear_cross_entropy` as a module."""

    op = losses.linear_cross_entropy


class KLLoss(_OpModule):
    """`kl_loss` as a module."""

    op = losses.kl_loss


class LinearKLLoss(_OpModule):
    """`linear_kl_loss` as a module."""

    op = losses.linear_kl_loss


class InnerUpdate(_OpModule):
    """`inner_update_` as a module."""

    op = updates.inner_update_
