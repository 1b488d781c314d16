"""Compare every available backend with the float64 reference. Exit with 1 on a mismatch."""

import argparse
import sys

import torch

from conmt_kernels import backends
from conmt_kernels.backends.cuda import has_bf16
from conmt_kernels.backends.primitives import PRIMITIVES
from conmt_kernels.backends.targets import list_targets
from conmt_kernels.check import TOLERANCE, find_first_mismatch


def _print_implementations() -> None:
    lines = [["primitive", *backends.BACKENDS]]
    for primitive in PRIMITIVES:
        implementations = [
            backend.unsupported_primitives.get(primitive, "native")
            for backend in backends.BACKENDS.values()
        ]
        lines.append([primitive.__name__, *implementations])
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    for line in lines:
        print("".join(map(str.ljust, line, widths)).rstrip())
    for name, backend in backends.BACKENDS.items():
        if backend.dim_multiple > 1:
            print(f"{name}: layers use the reference unless their size is a multiple of", end=" ")
            print(backend.dim_multiple)
    print()


def main() -> None:
    parser = argparse.ArgumentParser("python -m conmt_kernels.check", description=__doc__)
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="a substring of target names, such as gpu"
    )
    substring = parser.parse_args().only
    targets = [target for target in list_targets() if substring in target.name]
    if not targets:
        parser.error(f"--only ({substring}) matches no available target")

    _print_implementations()
    failed = False
    for target in targets:
        for dtype in TOLERANCE:
            is_gpu = target.device.type == "cuda"
            if dtype == torch.bfloat16 and is_gpu and not has_bf16(target.device):
                continue
            mismatch = find_first_mismatch(target, dtype)
            failed |= mismatch is not None
            name = str(dtype).removeprefix("torch.")
            print(f"{target.name:20}{name:10}{mismatch or 'ok'}", flush=True)
    if torch.cuda.is_available():
        gpu = torch.device("cuda")
        for name in backends.PREFERRED_BACKENDS[gpu.type]:
            if reason := backends.BACKENDS[name].get_unavailable_reason(gpu):
                print(f"{name:20}not available: {reason}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
