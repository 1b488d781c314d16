"""The time of each GPU kernel in a step, from torch's profiler."""

import re
from collections import Counter

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_CUBLAS_KERNEL = re.compile(r"gemm|gemv|nvjet|splitKreduce")
_MAX_REPORTED_KERNELS = 25


def measure_matmuls(updates):
    """Profile `updates`, each of which returns its token count."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        token_count = sum(update() for update in updates)
        torch.cuda.synchronize()
    microseconds = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            microseconds[event.name] += event.time_range.elapsed_us()

    matmul_time = sum(time for name, time in microseconds.items() if _CUBLAS_KERNEL.search(name))
    if not matmul_time:
        raise RuntimeError("the profile contains no cuBLAS kernel")
    slowest = microseconds.most_common(_MAX_REPORTED_KERNELS)
    return {
        "product_seconds_per_token": matmul_time / 1e6 / token_count,
        "kernel_ms": [[name[:90], round(time / 1e3 / len(updates), 3)] for name, time in slowest],
    }
