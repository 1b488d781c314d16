"""Query autocast in a way that Dynamo can trace."""

import torch


def _is_available(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


# torch 2.11 cannot trace that call. `torch.compiler.assume_constant_result` sets this attribute
# too, but takes a second to import the compiler.
_is_available._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_autocast_enabled(device_type: str) -> bool:
    return _is_available(device_type) and torch.is_autocast_enabled(device_type)
