"""Measure the time, peak memory and error of each implementation of a case, interleaved."""

import ctypes
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conmt_kernels.bench.case import Case, Run
from conmt_kernels.memory import clear_mapping_cache

ON_GLIBC = platform.libc_ver()[0] == "glibc"


def _time_calls(run: Callable[[], object], call_count: int, device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        run()
    synchronize()
    return (time.perf_counter() - start) / call_count


def run_interleaved(
    runs: Mapping[str, Callable[[], object]], device: torch.device, time_budget: float
) -> dict[str, float]:
    """Return the median seconds per call, over 3 to 25 rounds of at least 10 ms per run."""
    first_round = {name: _time_calls(run, 1, device) for name, run in runs.items()}
    call_counts = {name: math.ceil(0.01 / seconds) for name, seconds in first_round.items()}
    round_seconds = sum(first_round[name] * call_counts[name] for name in runs)
    # Warmup is negligible in a slow first round.
    rounds = [first_round] * (round_seconds > time_budget)
    while len(rounds) < min(max(time_budget / round_seconds, 3), 25) and time_budget:
        rounds.append(
            {name: _time_calls(run, call_counts[name], device) for name, run in runs.items()}
        )
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """Return the peak increase in memory use during `run`, including its results."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    if not ON_GLIBC:
        return None
    clear_mapping_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _read_status_bytes("VmRSS")
    run()
    return max(_read_status_bytes("VmHWM") - before, 0)


def _compute_max_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    pairs = zip(results, references, strict=True)
    return max(
        float(torch.dist(result.detach(), expected) / expected.norm()) for result, expected in pairs
    )


def measure_case(
    case: Case, device: torch.device, time_budget: float, times_only: bool
) -> dict[str, Any]:
    torch.compiler.reset()
    references = None if times_only else case.reference()
    runs: dict[str, Run] = {}
    implementations: dict[str, dict[str, Any]] = {}
    unavailable = {}
    for name, build in case.implementations.items():
        try:
            run = build()
            results = run()
        except Exception as error:
            if name.startswith("conmt"):
                raise
            unavailable[name] = " ".join(str(error).split())[:120]
            continue
        runs[name] = run
        implementations[name] = {}
        if references is not None:
            implementations[name]["error"] = _compute_max_error(results, references)
            del results
            implementations[name]["peak_bytes"] = measure_peak_bytes(run, device)
    del references

    lower_bounds = {name: run for name, (run, _) in case.lower_bounds.items()}
    for run_lower_bound in lower_bounds.values():
        run_lower_bound()
    times = run_interleaved({**runs, **lower_bounds}, device, time_budget)
    for name, entry in implementations.items():
        entry["ms"] = 1000 * times[name]
    bound_seconds = [times[name] * factor for name, (_, factor) in case.lower_bounds.items()]
    return {
        "op": case.op,
        "size": case.size,
        "dtype": str(case.dtype).removeprefix("torch."),
        "floor_ms": 1000 * min(bound_seconds),
        "contenders": implementations,
        "absent": unavailable,
    }
