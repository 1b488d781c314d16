"""The device, the precision and the CPU threads of this process."""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from conmt_kernels import default_backend

_CGROUP = Path("/sys/fs/cgroup")


@cache
def read_cpu_quota(cgroup: Path = _CGROUP) -> float:
    """Return the container's CPU quota in cores, from cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def count_usable_threads() -> int:
    """torch counts the machine's cores, but threads beyond the quota are throttled."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(round(min(torch.get_num_threads(), read_cpu_quota())), 1)


def count_spare_cores() -> int:
    """Return the cores available to this rank, minus the one that it runs on."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    core_count = round(min(len(os.sched_getaffinity(0)), read_cpu_quota()))
    return max(core_count // local_world_size - 1, 0)


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of activations and of the weights that the passes read
    cuda_graphs: bool = False  # for updates and decoding steps


@contextmanager
def use_device(device: torch.device, kernels: str) -> Iterator[None]:
    _retain_freed_memory()
    gc.freeze()  # each full collection would otherwise walk all of torch's own objects
    device_guard = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    # cuDNN's attention builds a plan for each new shape, and decoding has one at every token.
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    thread_count = torch.get_num_threads()
    if count_usable_threads() != thread_count:
        torch.set_num_threads(count_usable_threads())
    try:
        with device_guard, default_backend(kernels):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        gc.unfreeze()


@cache
def _retain_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 1 << 30)
