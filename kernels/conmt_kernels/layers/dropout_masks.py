"""The random state of dropout.

A mask is a hash of a seed on the device, the number of earlier masks, and the element index. A
replayed graph therefore draws new masks from a new seed, and all backends draw identical masks.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from conmt_kernels.backends.primitives import NO_DROPOUT, DropoutMask

_SALT_STEP = 0x632BE5AB  # odd, so that salts do not repeat


class _DropoutState(threading.local):
    seed: Tensor | None = None
    mask_count = 0


_state = _DropoutState()


@contextmanager
def use_dropout_seed(seed: Tensor, mask_count: int = 0) -> Iterator[None]:
    """Derive masks from `seed`, int32 [2], within the context. Otherwise torch draws the seeds."""
    previous = _state.seed, _state.mask_count
    _state.seed = seed
    _state.mask_count = mask_count
    try:
        yield
    finally:
        _state.seed, _state.mask_count = previous


def draw_dropout_mask(rate: float, device: torch.device) -> DropoutMask:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout ({rate}) must be in [0, 1)")
    if rate == 0:
        return NO_DROPOUT
    if _state.seed is None:
        seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)
        salt = 0
    else:
        _state.mask_count += 1
        seed = _state.seed
        salt = _state.mask_count * _SALT_STEP % 2**31
    return DropoutMask(
        seed=seed, salt=salt, threshold=int(rate * 2**31), dropout_scale=1 / (1 - rate)
    )


def checkpoint_activations[Result](function: Callable[..., Result], *inputs: Any) -> Result:
    """Return `function(*inputs)`, recomputed in the backward pass with the same dropout masks."""
    if _state.seed is None:
        return checkpoint(function, *inputs, use_reentrant=False)
    recompute_context = use_dropout_seed(_state.seed, _state.mask_count)
    return checkpoint(
        function,
        *inputs,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), recompute_context),
    )
