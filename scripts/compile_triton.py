"""Compile the Triton kernels for sm_80 and sm_90 without a GPU, and print their register usage.

The real launchers run on CPU tensors, so the compiled variants are those of real calls. Fails if a
kernel spills registers or has no FMA fusion.
"""

import argparse
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from conmt_kernels.backends.targets import Target
from conmt_kernels.backends.triton import TritonBackend
from conmt_kernels.check.cases import CheckSizes, run_every_op

# (dtype, vocab_size, hidden_size)
CASES = {
    "bf16": (torch.bfloat16, 32_000, 512),
    "fp16": (torch.float16, 9001, 136),
    "fp32": (torch.float32, 100, 1024),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dtypes", nargs="+", choices=CASES, default=list(CASES))
flags = parser.parse_args()
compiled, spills = set(), []


def compile_kernel(kernel, *arguments, grid, warmup, **keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    values |= {name: keywords.pop(name) for name in kernel.arg_names if name in keywords}
    signature, constants, hints = {}, {}, {}
    for param in kernel.params:
        value = values[param.name]
        is_one = isinstance(value, int) and value == 1 and not param.do_not_specialize
        if param.is_constexpr or value is None or is_one:
            signature[param.name], constants[param.name] = "constexpr", value
            continue
        signature[param.name] = mangle_type(value)
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if isinstance(address, int) and address % 16 == 0 and not param.do_not_specialize:
            hints[param.num,] = [["tt.divisibility", 16]]
    variant = str((kernel.__name__, signature, constants, hints))
    if variant in compiled:
        return
    compiled.add(variant)
    for capability in (80, 90):
        binary = triton.compile(
            ASTSource(kernel, signature, constants, hints),
            GPUTarget("cuda", capability, 32),
            keywords | {"debug": bool(kernel.debug)},
        )
        assert binary.metadata.enable_fp_fusion, f"{kernel.__name__} has no FMA fusion"
        registers, stack = read_resource_usage(binary.asm["cubin"])
        spills.append(stack)
        print(f"sm_{capability} {kernel.__name__:26} {registers:3} registers {stack:3} B spilled")


def read_resource_usage(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


JITFunction.run = compile_kernel
TritonBackend.get_unavailable_reason = lambda backend, device: None
with Target("triton", "triton", torch.device("cpu")).activate():
    for name in flags.dtypes:
        dtype, vocab_size, hidden_size = CASES[name]
        run_every_op(dtype, torch.device("cpu"), dtype, CheckSizes([vocab_size], hidden_size))
sys.exit(any(spills))
