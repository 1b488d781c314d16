"""Tests of the GPU backends that need no GPU: compilation, and the self-check."""

import os
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from conmt_kernels import backends, check
from conmt_kernels.backends import cuda, primitives
from conmt_kernels.backends.targets import Target
from conmt_kernels.extension import native


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_extension_includes_the_gpu_build():
    assert "gpu" in native.cuda_builds


ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_build_skips_unsupported_architectures(tmp_path):
    pybind11 = pytest.importorskip("pybind11")
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    command = [cmake, "-S", ROOT, "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}"]
    command.append(f"-Dpybind11_DIR={pybind11.get_cmake_dir()}")

    def run_cmake(architectures):
        environment = os.environ | {"TORCH_CUDA_ARCH_LIST": architectures}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "architectures: 75-real;86-real;90\n" in run_cmake("5.2 6.1 7.5 8.6 9.0+PTX 99.0").stdout
    assert "names no GPU" in run_cmake("6.0;6.1").stderr


KERNEL_NAMES = (
    *("row_loss", "prepare", "step", "add_partial_sums", "cached_attention", "topk_log_probs"),
    *("attention", "add_norm", "activation", "embedding"),
    *("attention_backward", "add_norm_backward", "activation_backward", "embedding_backward"),
)


def compile_without_spills(command, environment):
    """Return the (architecture, kernel) pairs that the script reports without spills."""
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return set(re.findall(r"^(sm_\d+) (\w+)_kernel.* 0 B spilled$", result.stdout, re.MULTILINE))


@pytest.mark.slow
def test_triton_compiles_for_ampere_and_hopper():
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # the default from Triton 3.10 on
    command = [sys.executable, ROOT / "scripts/compile_triton.py", "--dtypes", "bf16"]
    compiled = compile_without_spills(command, environment)
    assert compiled == set(product(("sm_80", "sm_90"), KERNEL_NAMES))


@pytest.mark.skipif(
    not (os.environ.get("NVCC") or shutil.which("micromamba")), reason="needs CUDA 12's nvcc"
)
@pytest.mark.slow
def test_cuda_compiles_from_volta_to_hopper():
    compiled = compile_without_spills([ROOT / "scripts/compile_cuda.sh"], os.environ)
    kernel_names = (
        *KERNEL_NAMES,
        "warp_attention",
        "warp_attention_backward",
        "beam_step",
        "empty",
    )
    assert compiled == set(product(("sm_70", "sm_75", "sm_80", "sm_90"), kernel_names))


def test_check_passes(target, dtype):
    assert check.find_first_mismatch(target, dtype) is None


EMULATED = Target("cuda", "cuda", torch.device("cpu"), cuda.enable_emulation)


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
def test_check_detects_an_incorrect_kernel(monkeypatch):
    run = cuda.CudaBackend.run

    def run_without_causal_mask(backend, primitive, device):
        if isinstance(primitive, primitives.Attention):
            primitive = primitive._replace(causal=False)
        run(backend, primitive, device)

    monkeypatch.setattr(cuda.CudaBackend, "run", run_without_causal_mask)
    assert "causal attention differs" in check.find_first_mismatch(EMULATED, torch.float32)


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
def test_check_detects_a_fallback_to_the_reference(monkeypatch):
    monkeypatch.setattr(backends, "select_backend", lambda *_: None)
    assert check.find_first_mismatch(EMULATED, torch.float32) == "AddNorm was not launched"
