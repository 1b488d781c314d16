import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_kl_loss_makes_a_torch_transformer_robust_to_paraphrases():
    train = runpy.run_path(Path(__file__).parents[2] / "examples/stock_transformer.py")["train"]
    assert train(0.0) < 0.4
    assert train(0.5) > 0.95


@pytest.mark.slow
def test_benchmark_implementations_match_the_reference(tmp_path):
    pytest.importorskip("matplotlib")
    flags = "--shape 9 50 8 --model 9000 4 --dtypes fp32 --seconds 0.01 --json --save"
    command = [sys.executable, "-m", "conmt_kernels.bench", *flags.split(), tmp_path]
    results = json.loads(subprocess.check_output(command))["results"]
    assert len(results) == 7
    for result in results:
        is_muon = result["op"] == "FusedMuon"  # its only baseline multiplies in bf16
        assert len(result["contenders"]) >= (2 if is_muon else 3)
        tolerance = 3e-2 if is_muon else 1e-2
        assert all(entry["error"] < tolerance for entry in result["contenders"].values())
    assert (tmp_path / "ops.png").read_bytes().startswith(b"\x89PNG")
