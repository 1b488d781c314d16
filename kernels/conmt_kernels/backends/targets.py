"""The combinations of backend, device and instruction set that are available on this machine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch

from conmt_kernels import backends
from conmt_kernels.backends import cpu, cuda


class Target(NamedTuple):
    name: str
    backend: str
    device: torch.device
    context: Callable[[], AbstractContextManager] = nullcontext

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run the ops on this target within the context."""
        with self.context(), backends.default_backend(self.backend):
            yield


def list_host_targets() -> list[Target]:
    host = torch.device("cpu")
    targets = [
        Target(f"cpu-{level}", "cpu", host, partial(cpu.use_simd_level, level))
        for level in cpu.SIMD_LEVELS
    ]
    if cuda.CAN_EMULATE:
        targets.append(Target("cuda-emulated", "cuda", host, cuda.enable_emulation))
    if backends.BACKENDS["triton"].get_unavailable_reason(host) is None:
        targets.append(Target("triton-interpreted", "triton", host))
    return targets


def list_gpu_targets() -> list[Target]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [
        Target(f"{name}-gpu{gpu.index}", name, gpu)
        for gpu in gpus
        for name in backends.list_available_backends(gpu)
    ]


def list_targets() -> list[Target]:
    return [*list_host_targets(), *list_gpu_targets()]
