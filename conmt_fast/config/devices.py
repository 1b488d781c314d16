"""Resolves `auto` for the device, the precision and the kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from conmt_fast.config.options import DeviceOptions, Precision
from conmt_fast.runtime.devices import Hardware, use_device
from conmt_fast.runtime.errors import UserError
from conmt_kernels import backends
from conmt_kernels.backends.cpu import SIMD_LEVELS
from conmt_kernels.backends.cuda import has_bf16

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun gives each rank a GPU
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each missing device raises another type
        cause = str(error).partition("\n")[0][:120]
        raise UserError(f"--device {name} cannot be used ({cause}); try --device cpu") from None
    return torch.device(name)


def select_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        if has_bf16(device):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device)[0] == 7 else "fp32"
    return "bf16" if device.type == "cpu" and "avx512_bf16" in SIMD_LEVELS else "fp32"


def resolve_hardware(options: DeviceOptions) -> DeviceOptions:
    """Return `options` with each `auto` replaced by its value on this machine."""
    device = _resolve_device(options.device)
    precision = select_precision(device) if options.precision == "auto" else options.precision
    if precision == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise UserError("this GPU has no bf16; use --precision fp16")
    name = None if options.kernels == "auto" else options.kernels
    try:
        kernels = backends.resolve_backend_name(name, device, _DTYPES[precision])
    except ValueError as error:
        raise UserError(str(error) if name is None else f"--kernels {name}: {error}") from None
    values: dict[str, Any] = {"device": str(device), "precision": precision, "kernels": kernels}
    return DeviceOptions(cuda_graphs=options.cuda_graphs, **values)


@contextmanager
def use_hardware(options: DeviceOptions) -> Iterator[Hardware]:
    options = resolve_hardware(options)
    device = torch.device(options.device)
    # The reference back end's attention reads the lengths, which a graph cannot.
    cuda_graphs = (
        options.cuda_graphs and device.type == "cuda" and options.kernels != backends.REFERENCE
    )
    hardware = Hardware(device, _DTYPES[options.precision], cuda_graphs)
    with use_device(hardware.device, options.kernels):
        yield hardware
