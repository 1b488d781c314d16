import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from conmt_fast import __main__, train
from conmt_fast.cli.command import run_command
from conmt_fast.data.example import write_example
from conmt_fast.models.config import ARCHITECTURES
from conmt_fast.runtime.signals import SignalInterrupt
from conmt_fast.training.trainer import Trainer


@pytest.fixture(scope="session")
def command():
    def run(name, *arguments, stdin=b""):
        line = [sys.executable, "-m", f"conmt_fast.{name}", *map(str, arguments)]
        result = subprocess.run(line, input=stdin, capture_output=True)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        return result

    return run


@pytest.fixture(scope="session")
def example_run(command, tmp_path_factory):
    """A short `train --example` run and its stdout. Each xdist worker gets a copy."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-example"
    stdout_file = shared.with_suffix(".out")
    with shared.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stdout_file.exists():
            steps = ["--base-steps", 60, "--reverse-steps", 50, "--meta-steps", 10]
            result = command("train", "--example", "--out", shared, *steps)
            assert result.returncode == 0, result.stderr
            stdout_file.write_text(result.stdout)
    directory = shutil.copytree(shared, tmp_path_factory.mktemp("example") / "run")
    return directory, stdout_file.read_text().replace(str(shared), str(directory))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """120 pairs of the example corpus, with one paraphrase of each."""
    directory = tmp_path_factory.mktemp("texts")
    write_example(directory)
    for path in directory.glob("train.*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:120]))
    return directory


@pytest.fixture
def shallow_model(request, monkeypatch):
    """Shrink `tiny`, unless the test uses `command`, whose subprocess would not see the patch.

    An untrained model decodes to the length limit, so its layers dominate a test's time.
    """
    if "command" not in request.fixturenames:
        monkeypatch.setitem(ARCHITECTURES, "tiny", (1, 1, 64, 2, 64))


@pytest.fixture
def quick_train(texts, shallow_model):
    """Return a function that trains a few steps in this process, and returns the metrics."""

    def run(out, *flags, files=(texts / "train.de", texts / "train.en"), vocab_size=200):
        default_flags = ["--max-steps", 6, "--meta-steps", 6, "--batch-tokens", 64]
        default_flags += ["--vocab-size", vocab_size] if vocab_size else []
        train.main(list(map(str, ["--train", *files, "--out", out, *default_flags, *flags])))
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    return run


@pytest.fixture
def interrupted_at(monkeypatch):
    """Return a function that raises SIGINT at a (stage, step), and expects the run to stop."""

    def expect_interrupt(position):
        update = Trainer.update

        def update_and_interrupt(trainer, step):
            if (trainer.stage.name, step) == position:
                monkeypatch.setattr(Trainer, "update", update)
                signal.raise_signal(signal.SIGINT)
            return update(trainer, step)

        monkeypatch.setattr(Trainer, "update", update_and_interrupt)
        return pytest.raises(SignalInterrupt)

    return expect_interrupt


@pytest.fixture
def conmt(monkeypatch):
    """Return a function that runs a command line in this process, and returns its error or None."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["conmt", *line.split()])
        monkeypatch.setattr(sys, "path", list(sys.path))
        try:
            run_command(__main__.dispatch_command)
        except SystemExit as exit_error:
            assert exit_error.code.startswith("error: ") and "\n" not in exit_error.code
            return exit_error.code
        return None

    return run
