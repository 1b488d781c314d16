"""Kills a small run at random moments, and fills its disk. The results must not change.

Usage: python scripts/kill_check.py [--kills 50] [--small-disk DIRECTORY]
"""

import argparse
import multiprocessing
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import conmt_fast.pipeline.runner  # noqa: F401 (the forked runs need not import it again)
from conmt_fast import train
from conmt_fast.cli.command import run_command
from conmt_fast.data.example import write_example

TRAIN_FLAGS = """--width 32 --vocab-size 200 --batch-tokens 64 --accumulate 2 --pool-size 2
--base-steps 24 --reverse-steps 24 --meta-steps 12 --save-every 3
--valid-every 6 --device cpu"""
RESULT_FILES = ("model.safetensors", "checkpoints/meta/last.safetensors", "equivalents.jsonl")
# The file that marks the end of each phase.
PHASES = {
    "preparation": "config.toml",
    "stage 1": "checkpoints/base/final.safetensors",
    "reverse model": "checkpoints/reverse/final.safetensors",
    "paraphrases": "data/pool.done",
    "stage 2": "model.safetensors",
}


def start_training(directory, run, file_limit=None):
    def run_child():
        sys.stdout = sys.stderr = (directory / "log").open("w", buffering=1)
        if file_limit:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
        files = [str(directory / name) for name in ("train.de", "train.en")]
        run_command(
            lambda: train.main(["--train", *files, "--out", str(run), *TRAIN_FLAGS.split()])
        )

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    return process


def get_phase(run):
    return next((name for name, path in PHASES.items() if not (run / path).exists()), "finished")


def time_phase(process, run, phase):
    """Wait until the run has left `phase`, and return the elapsed seconds."""
    start = time.perf_counter()
    while process.is_alive() and get_phase(run) == phase:
        time.sleep(0.002)
    return time.perf_counter() - start


def wait_for_results(process, directory, run):
    process.join()
    assert process.exitcode == 0, (directory / "log").read_text()
    return [(run / name).read_bytes() for name in RESULT_FILES]


def kill_in_each_phase(directory, run, seconds, kill_count, rng):
    """Kill the run equally often in each phase, at random times. Return the counts by phase."""
    kill_counts = Counter()
    for index, phase in enumerate(PHASES):
        for _ in range(-(-kill_count // len(PHASES))):
            process = start_training(directory, run)
            while process.is_alive() and get_phase(run) in list(PHASES)[:index]:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.6 * seconds[phase]))
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL), (directory / "log").read_text()
            kill_counts[get_phase(run)] += process.exitcode != 0
    del kill_counts["finished"]
    return kill_counts


def fill_disk(directory, run, small_disk):
    """Make a checkpoint write fail after earlier ones succeeded, and return the error message."""
    process = start_training(directory, run)
    while process.is_alive() and not (run / "checkpoints/base/previous.safetensors").exists():
        time.sleep(0.002)
    process.kill()
    process.join()
    padding_file = run.with_name("padding")
    if small_disk:
        padding_file.write_bytes(bytes(shutil.disk_usage(run).free - 200_000))
    process = start_training(directory, run, None if small_disk else 200_000)
    process.join()
    padding_file.unlink(missing_ok=True)
    message = (directory / "log").read_text().splitlines()[-1]
    assert process.exitcode == 1 and "free some space" in message, message
    return message


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument(
        "--small-disk", help="a directory on a 40 MB disk; default: use RLIMIT_FSIZE"
    )
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        tempfile.TemporaryDirectory(dir=args.small_disk) as disk,
    ):
        directory = Path(name)
        write_example(directory)
        for path in directory.glob("train.*"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:400]))
        process = start_training(directory, run := directory / "uninterrupted")
        seconds = {phase: time_phase(process, run, phase) for phase in PHASES}
        expected = wait_for_results(process, directory, run)

        kill_counts, rng, run_count = Counter(), random.Random(0), 0
        while kill_counts.total() < args.kills:
            run, run_count = directory / f"killed-{run_count}", run_count + 1
            kill_counts += kill_in_each_phase(directory, run, seconds, min(args.kills, 10), rng)
            assert wait_for_results(start_training(directory, run), directory, run) == expected, (
                "the results differ"
            )
        summary = f"{kill_counts.total()} kills over {run_count} runs"
        print(f"{summary}, all equal bit for bit: {dict(kill_counts)}")

        message = fill_disk(directory, run := Path(disk) / "full", args.small_disk)
        assert wait_for_results(start_training(directory, run), directory, run) == expected, (
            "the results differ"
        )
        print(f"equal bit for bit after: {message}")


if __name__ == "__main__":
    main()
