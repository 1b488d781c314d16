"""Several ranks on this machine, over gloo."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from conmt_fast.runtime import distributed
from conmt_fast.runtime.errors import UserError
from reference import compute_relative_error

FLAGS = """--width 32 --vocab-size 200 --batch-tokens 50 --device cpu --precision fp32 --lr 0.001
--pool-size 2 --log-every 1 --base-steps 5 --reverse-steps 5 --meta-steps 5"""

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(texts):
    """Start ranks like torchrun, but without its supervisor that stops them after a failure."""
    processes = []

    def run(count, out, *flags, program=("-m", "conmt_fast.train")):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        files = [texts / "train.de", texts / "train.en"]
        command = [sys.executable, *program, "--train", *files, "--out", out]
        command += [*FLAGS.split(), *flags]
        for rank in range(count):
            env = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(list(map(str, command)), env=env, **pipes))
        return processes[-count:]

    yield run
    for process in processes:
        process.kill()


def wait_for_exit(processes, *codes):
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [p.returncode for p in processes] == list(codes or [0] * len(processes)), outputs
    return outputs


@pytest.fixture
def shallow_model():
    """Keep the full `tiny`, which the ranks' processes train."""


def train_in_process(quick_train, out, *flags):
    return quick_train(out, *FLAGS.split(), "--max-steps", 10**6, *flags)


def compare_moments(one, other, stage):
    """Return the relative error of the runs' Adam moments, which average the gradients."""
    a, b = (
        load_file(max(run.glob(f"checkpoints/{stage}/optimizer-*"), key=os.path.getmtime))
        for run in (one, other)
    )
    return compute_relative_error(a["first_moment"], b["first_moment"])


def wait_for_steps(run, processes):
    while not (run / "metrics.jsonl").exists() or not (run / "metrics.jsonl").stat().st_size:
        assert processes[0].poll() is None, processes[0].communicate()
        time.sleep(0.02)


def test_two_ranks_under_torchrun_equal_one_that_accumulates(quick_train, texts, tmp_path):
    flags = ["--sentence-weight", 0.5, "--inner-lr-ratio", 30]
    expected = train_in_process(quick_train, tmp_path / "one", "--accumulate", 2, *flags)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", *torchrun, "--nproc-per-node", 2, "-m", "conmt_fast.train"]
    command += ["--train", texts / "train.de", texts / "train.en", "--out", tmp_path / "two"]
    result = subprocess.run(list(map(str, [*command, *FLAGS.split(), *flags])), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.count(b"Validation scores") == result.stderr.count(b"meta: done") == 1

    actual = list(map(json.loads, (tmp_path / "two/metrics.jsonl").read_text().splitlines()))
    for entry, expected_entry in zip(actual, expected, strict=True):
        for key in {"loss", "L_S", "L_W", "valid_loss", "grad_norm"} & expected_entry.keys():
            assert entry[key] == pytest.approx(expected_entry[key], rel=1e-3)
    for stage in ("base", "reverse", "meta"):
        assert compare_moments(tmp_path / "one", tmp_path / "two", stage) < 1e-3


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_and_the_run_resumes_on_fewer(launch, quick_train, tmp_path):
    flags = ["--method", "nll", "--meta-steps", 0, "--base-steps", 150, "--lr", 1e-5]
    run = tmp_path / "two"
    processes = launch(2, run, *flags)
    wait_for_steps(run, processes)
    processes[1].terminate()
    (_, log), _ = wait_for_exit(processes, 143, 143)
    assert "saved; the same command resumes" in log
    wait_for_exit(launch(1, run, *flags))
    steps = [e["step"] for e in map(json.loads, (run / "metrics.jsonl").open()) if "loss" in e]
    assert steps == list(range(1, 151))
    train_in_process(quick_train, tmp_path / "one", "--accumulate", 2, *flags)
    assert compare_moments(tmp_path / "one", run, "base") < 1e-3


@pytest.mark.slow
def test_a_killed_rank_ends_the_other(launch, tmp_path):
    processes = launch(2, tmp_path, "--base-steps", 10**6)
    wait_for_steps(tmp_path, processes)
    processes[1].kill()
    (_, log), _ = wait_for_exit(processes, 1, -signal.SIGKILL)
    assert log.splitlines()[-1].startswith("error: rank 0 stops, since another rank was killed")


@pytest.mark.slow
def test_a_failing_rank_reports_its_error_to_the_other(launch, tmp_path):
    failing = """
import atexit, os, pathlib, runpy
from conmt_fast.training.trainer import Trainer
if os.environ["RANK"] == "1":
    Trainer.validate = lambda _: 1 / 0
threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print(*map(pathlib.Path.read_text, threads.glob("*/comm"))))
runpy.run_module("conmt_fast.train", run_name="__main__")"""
    (threads, log), (other_threads, _) = wait_for_exit(
        launch(2, tmp_path, program=("-c", failing)), 1, 1
    )
    assert "gloo" not in threads + other_threads  # left running at exit, they can abort the process
    assert log.splitlines()[-1] == "error: rank 0 stops, since rank 1 failed: division by zero"


@pytest.mark.parametrize("failing", ["init_process_group", "all_reduce"])
def test_an_nccl_initialization_failure_raises_on_joining(monkeypatch, failing):
    def fail(*_, **__):
        raise dist.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected")

    zeros = torch.zeros
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch, "zeros", lambda size, device: zeros(size))
    monkeypatch.setattr(dist, failing, fail)
    with (
        pytest.raises(UserError, match=r"NCCL failed to start.*Duplicate GPU"),
        distributed.join_process_group("cuda:0"),
    ):
        pytest.fail("the context was entered")


@pytest.mark.parametrize("device, expected", [("cuda:1", torch.device("cuda", 1)), ("cpu", None)])
def test_nccl_binds_to_the_requested_device_not_to_the_local_rank(monkeypatch, device, expected):
    initialize = Mock(side_effect=RuntimeError("no peer"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(dist, "init_process_group", initialize)
    monkeypatch.setattr(torch, "zeros", lambda size, device: Mock(device=torch.device(device)))
    with pytest.raises(UserError, match="no peer"), distributed.join_process_group(device):
        pass
    assert initialize.call_args.kwargs["device_id"] == expected


SLURM_COMMANDS = {
    "srun": """while [[ $1 != bash ]]; do shift; done
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & echo $! >>tasks; done; wait""",
    "scancel": "kill -TERM $(cat tasks)",
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >requeued; fi',
    "ip": "echo default via 127.0.0.1 dev lo proto static",
    "conmt": f'exec {sys.executable} -m conmt_fast "$@" --width 32 --device cpu --log-every 1',
}


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues(texts, tmp_path):
    script = re.search("```bash\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)[1]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = script.replace("29500", str(probe.getsockname()[1]))
    for name, body in SLURM_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for side in ("de", "en"):
        shutil.copy(texts / f"train.{side}", tmp_path / f"a.{side}")
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "1"}
    env = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-c", script], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True
    ) as batch:
        wait_for_steps(tmp_path / "RUN", [batch])
        batch.send_signal(signal.SIGUSR1)
        assert "saved; the same command resumes" in batch.communicate(timeout=120)[1]
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert (tmp_path / "RUN/checkpoints/base/last.safetensors").exists()


def run_script(*command):
    env = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT, env=env
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_an_overflow_on_one_rank_skips_the_update_on_both():
    flags = ["--max-steps", 5, "--width", 32, "--pool-size", 1]
    half, full = run_script(sys.executable, "scripts/overflow_check.py", *flags).splitlines()
    assert half.endswith("skipped [['base', 2], ['meta', 2], ['meta', 4]]")
    assert full.endswith("skipped []")


@pytest.mark.slow
def test_kills_and_a_full_disk_change_nothing():
    stdout = run_script(sys.executable, "scripts/kill_check.py", "--kills", 5)
    assert stdout.count("bit for bit") == 2


@pytest.mark.slow
def test_two_hosts():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs iproute2, and permission to create network namespaces")
    stdout = run_script("scripts/two_hosts.sh")
    assert "bit for bit" in stdout
    assert "another rank was killed" in stdout
