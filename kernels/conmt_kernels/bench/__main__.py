"""Time each op against its baselines, with peak memory, error against float64 and a lower bound.

On a CPU with glibc, everything runs a second time with malloc's thresholds raised, which removes
the baselines' page faults. Each ratio is the worse of the two runs.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from conmt_kernels.backends import cpu
from conmt_kernels.bench import report
from conmt_kernels.bench.case import Case
from conmt_kernels.bench.loss_cases import FORMS, LOSS_MODULES, build_loss_case
from conmt_kernels.bench.measure import ON_GLIBC, measure_case
from conmt_kernels.bench.update_cases import build_muon_case, build_update_case

_OPS = (*LOSS_MODULES, "inner_update_", "FusedAdam", "FusedMuon")
_FORMS = list(dict.fromkeys(form for forms in FORMS.values() for form in forms))
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# (row_count, vocab_size, hidden_size), and for models (weight_count, tensor_count)
_SHAPES = [(64, 4000, 128), (4096, 8000, 128)]
_FULL_SHAPES = [
    (64, 32_000, 512),
    (1500, 12_345, 128),
    (32_768, 4000, 128),
    (300, 250_000, 128),
    (2048, 32_000, 512),
]
_MODELS = [(60_000_000, 1)]
_FULL_MODELS = [(60_000_000, 200), (2_000_000, 100)]
_RAISED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**36), "MALLOC_TRIM_THRESHOLD_": str(2**36)}
_EAGER_BYTES_PER_LOGIT = 44


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m conmt_kernels.bench", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--save", type=Path, metavar="DIR", help="write the table, the JSON and a plot there")
    add("--full", action="store_true", help="64 to 32,768 rows, vocab_size 4,000 to 250,000")
    add("--shape", type=int, nargs=3, action="append", metavar=("ROWS", "VOCAB", "HIDDEN"))
    add("--model", type=int, nargs=2, action="append", metavar=("WEIGHTS", "TENSORS"))
    add("--ops", nargs="+", choices=_OPS, default=_OPS)
    add("--forms", nargs="+", choices=[*_FORMS, "all"], default=["plain"], help="of the losses")
    add("--peers", nargs="+", metavar="NAME", help="run only these baselines, such as eager")
    add("--dtypes", nargs="+", choices=_DTYPES, default=["fp32", "bf16"])
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=1.5, help="per case, at least 3 rounds; 0: 1 round")
    add("--raised-malloc", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if any(n < 1 for sizes in (flags.shape or []) + (flags.model or []) for n in sizes):
        parser.error("the values of --shape and --model must be positive")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch found none; use --device cpu")
    if flags.save and not find_spec("matplotlib"):
        parser.error("--save needs matplotlib (pip install matplotlib)")
    return flags


def _generate_cases(
    flags: argparse.Namespace, device: torch.device
) -> Iterator[Callable[[], Case]]:
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shapes = flags.shape or sorted(_SHAPES + _FULL_SHAPES * flags.full, key=lambda s: s[0] * s[1])
    for op in flags.ops:
        prototypes = [torch.empty(0, dtype=_DTYPES[name], device=device) for name in flags.dtypes]
        if op == "FusedMuon":
            hidden_sizes = sorted({hidden_size for _, _, hidden_size in shapes})
            if device.type == "cpu":  # torch's bf16 products would take minutes at larger sizes
                hidden_sizes = hidden_sizes[:1]
            yield from (partial(build_muon_case, size, device) for size in hidden_sizes)
            continue
        if op not in LOSS_MODULES:
            prototypes = prototypes if op == "inner_update_" else [prototypes[0].float()]
            for weight_count, tensor_count in flags.model or _MODELS + _FULL_MODELS * flags.full:
                yield from (
                    partial(build_update_case, op, weight_count, tensor_count, prototype)
                    for prototype in prototypes
                )
            continue
        for row_count, vocab_size, hidden_size in shapes:
            if row_count * vocab_size * _EAGER_BYTES_PER_LOGIT > 0.7 * memory_bytes:
                print(f"skipped {op} {row_count}x{vocab_size}: not enough memory", file=sys.stderr)
                continue
            yield from (
                partial(build_loss_case, op, form, row_count, vocab_size, hidden_size, prototype)
                for form in FORMS[op]
                if form in flags.forms or "all" in flags.forms
                for prototype in prototypes
            )


def _run_case(
    flags: argparse.Namespace, device: torch.device, make_case: Callable[[], Case]
) -> report.Result:
    torch.manual_seed(0)
    case = make_case()
    for name in list(case.implementations) if flags.peers else ():
        if name not in (*flags.peers, next(iter(case.implementations))):
            del case.implementations[name]
    return measure_case(case, device, time_budget=flags.seconds, times_only=flags.raised_malloc)


def _describe_machine(device: torch.device) -> str:
    host = f"{platform.machine()} {cpu.SIMD_LEVELS[0]}, {torch.get_num_threads()} threads"
    processor = torch.cuda.get_device_name() if device.type == "cuda" else host
    return f"{processor}, torch {torch.__version__}"


def main() -> None:
    flags = _parse_flags()
    device = torch.device(flags.device)
    machine = _describe_machine(device)
    runs_twice = device.type == "cpu" and ON_GLIBC

    results = []
    for make_case in _generate_cases(flags, device):
        result = _run_case(flags, device, make_case)
        if runs_twice:  # its ratios need the second run
            results.append(result)
            print("measured {op} {size} {dtype}".format(**result), file=sys.stderr)
            continue
        # Save after each case, so that an interrupted run keeps its results.
        results.append(report.add_summary(result, raised_malloc=None))
        print(report.format_table(results[-1:]), file=sys.stderr)
        if flags.save:
            report.save_results(results, machine, flags.save)
    if flags.raised_malloc:
        print(json.dumps(results))
        return

    if runs_twice:
        command = [sys.executable, "-m", "conmt_kernels.bench", *sys.argv[1:], "--raised-malloc"]
        second_results = json.loads(
            subprocess.check_output(command, env=os.environ | _RAISED_MALLOC)
        )
        results = [report.add_summary(*runs) for runs in zip(results, second_results, strict=True)]
    print(
        report.format_json(results, machine) if flags.json else report.format_text(results, machine)
    )
    if flags.save:
        report.save_results(results, machine, flags.save)
        report.plot_results(results, machine, flags.save / "ops.png")


if __name__ == "__main__":
    main()
