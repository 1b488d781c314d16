"""Batch workers, forced on for the CPU: equal results, failures, signals and shared memory."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import factories
from conmt_fast import api
from conmt_fast.config.options import PretrainedOptions, SearchOptions
from conmt_fast.data.corpus import append_int32, map_int32
from conmt_fast.pipeline.context import open_model
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.prefetch import BatchPrefetcher
from conmt_fast.training.trainer import Trainer

# It has no `__main__` guard. At step 12 it prints its workers' ids and waits for a line of input.
SCRIPT = """
import multiprocessing, sys, time
from conmt_fast import api
from conmt_fast.cli.command import run_command
from conmt_fast.training.trainer import Trainer

update = Trainer.update

def update_from_workers(trainer, step):
    prefetcher = trainer._prefetcher
    prefetcher._build_batches = None  # the trainer itself must build no batch
    while not prefetcher._poll_workers() and not prefetcher.failure:
        time.sleep(0.01)
    if step == 12:
        print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
        sys.stdin.readline()
    return update(trainer, step)

Trainer.update = update_from_workers
Trainer.choose_worker_count = lambda trainer: {worker_count}
run_command(lambda: api.train(**{options!r}))
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "(zombie)" not in status or "Threads:\t1\n" not in status


@pytest.fixture(scope="module")
def options(texts):
    files = (str(texts / "train.de"), str(texts / "train.en"))
    sizes = {"width": 32, "vocab_size": 200, "batch_tokens": 64, "accumulate": 2}
    return {"train": files, "sampler": "slips", "base_steps": 0, "meta_steps": 14, **sizes}


def read_weights(run_directory):
    return RunDirectory(run_directory).get_checkpoints("meta").last.read_bytes()


@pytest.fixture(scope="module")
def expected_weights(options, tmp_path_factory):
    """The weights of a run without workers."""
    run_directory = tmp_path_factory.mktemp("reference") / "run"
    api.train(out=str(run_directory), **options)
    return read_weights(run_directory)


@pytest.fixture
def start_trainer(options, tmp_path):
    """Return a function that starts `SCRIPT`, and returns its process and its worker ids."""
    trainers = []

    def start(worker_count=1):
        script = tmp_path / "script.py"
        run_options = options | {"out": str(tmp_path / "run")}
        script.write_text(SCRIPT.format(worker_count=worker_count, options=run_options))
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-W", "always::DeprecationWarning", script]
        trainer = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        trainers.append(trainer)
        worker_ids = list(map(int, trainer.stdout.readline().split()))
        assert len(worker_ids) == worker_count, trainer.communicate("\n")[1]
        return trainer, worker_ids

    yield start
    for trainer in trainers:
        with trainer, suppress(ProcessLookupError):
            os.killpg(trainer.pid, signal.SIGKILL)


@pytest.mark.slow
def test_workers_change_no_result_and_survive_signals_to_the_group(
    start_trainer, options, expected_weights, tmp_path
):
    trainer, worker_ids = start_trainer(worker_count=2)
    run = RunDirectory(tmp_path / "run")
    for pid in worker_ids:
        assert f"{run.data}/train.source.ids" in Path(f"/proc/{pid}/maps").read_text()
        assert run.lock_file not in [path.readlink() for path in Path(f"/proc/{pid}/fd").iterdir()]
    os.killpg(trainer.pid, signal.SIGINT)
    os.killpg(trainer.pid, signal.SIGTERM)
    _, log = trainer.communicate("\n", timeout=120)
    assert trainer.returncode == 128 + signal.SIGTERM, log
    assert log.endswith("meta 12: saved; the same command resumes the run\nstopped by SIGTERM\n")
    assert "Traceback" not in log and "Warning" not in log
    assert not any(map(is_running, worker_ids))
    api.train(out=str(run.path), **options)
    assert read_weights(run.path) == expected_weights


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_with_one_line_and_it_resumes_exactly(
    options, expected_weights, tmp_path, monkeypatch
):
    update = Trainer.update

    def update_and_kill_worker(trainer, step):
        if step == 1:
            wait_until(trainer._prefetcher._poll_workers)
        if step == 3:
            (worker,) = multiprocessing.active_children()
            os.kill(worker.pid, signal.SIGKILL)
            wait_until(lambda: not is_running(worker.pid))
        return update(trainer, step)

    monkeypatch.setattr(Trainer, "update", update_and_kill_worker)
    monkeypatch.setattr(Trainer, "choose_worker_count", lambda trainer: 1)
    message = r"^batch worker \d+ died \(Killed\); step 3 is saved, and the same command .*run$"
    with pytest.raises(UserError, match=message):
        api.train(out=str(tmp_path), **options)
    api.train(out=str(tmp_path), **options)
    assert read_weights(tmp_path) == expected_weights
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_worker(start_trainer):
    trainer, (worker_id,) = start_trainer()
    assert is_running(worker_id)
    trainer.kill()
    wait_until(lambda: not is_running(worker_id))


def test_steps_are_served_before_the_start_out_of_order_and_after_an_exception(tmp_path):
    append_int32(tmp_path / "numbers", np.arange(100))
    rows = map_int32(tmp_path / "numbers")[10:].reshape(30, 3)
    with closing(BatchPrefetcher(partial(getitem, rows), worker_count=1)) as prefetcher:
        assert prefetcher.get_batches(0).tolist() == [10, 11, 12]
        wait_until(prefetcher._poll_workers)
        steps = [*range(1, 20), 5, *range(20, 30)]
        results = [prefetcher.get_batches(step).tolist() for step in steps]
        assert results == [list(range(10 + 3 * step, 13 + 3 * step)) for step in steps]
        assert prefetcher.failure is None
        with pytest.raises(IndexError):
            prefetcher.get_batches(30)
        assert prefetcher.failure.startswith("a batch worker failed (IndexError: index 30")


def test_a_worker_receives_a_pretrained_tokenizer_with_its_language_codes(texts, tmp_path):
    pytest.importorskip("transformers")
    import pretrained_factories

    directory = pretrained_factories.save("mbart", tmp_path / "model", texts)
    options = PretrainedOptions(source_lang="de", target_lang="en")
    tokenizer = open_model(str(directory), factories.FP32, SearchOptions(), options).tokenizer
    received = pickle.loads(pickle.dumps(tokenizer))
    assert received.special_tokens == tokenizer.special_tokens
    assert received.encode(["Der Mann kauft."]) == tokenizer.encode(["Der Mann kauft."])
