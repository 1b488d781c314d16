"""Trains the example, and fails unless it learns.

Flags that are not listed here go to `conmt train`.
"""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = ["-m", "conmt_fast.train"]
ONE_RANK = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", *TRAIN]
# A V100 has no Triton, and so no torch.compile. It also lacks flash attention.
AS_V100 = [
    "-c",
    "import runpy, sys, torch; "
    "sys.modules['triton'] = None; "
    "torch.backends.cuda.enable_flash_sdp(False); "
    "runpy.run_module('conmt_fast.train', run_name='__main__')",
]
WEIGHT_FILES = ("model.safetensors", "checkpoints/meta/last.safetensors")


def run_to_completion(command):
    """Run `command`, and return its stderr with whitespace collapsed."""
    log = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            print(line, end="", flush=True)
            log += line
    log = " ".join(log.split())
    if process.returncode:
        sys.exit(f"training ended with status {process.returncode}")
    return log


def stop_in_stage(stage, command, run):
    """Run `command` until `stage` has logged an update, and then send SIGTERM."""
    metrics = run / "metrics.jsonl"
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if metrics.exists() and f'"stage": "{stage}"' in metrics.read_text():
                process.terminate()
                break
            time.sleep(0.005)
    if process.returncode != 128 + signal.SIGTERM:
        sys.exit(f"expected SIGTERM in stage {stage}; got exit status {process.returncode}")
    if (run / "checkpoints" / stage / "final.safetensors").exists():
        sys.exit(f"stage {stage} ended before it could be stopped; give it more steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--one-rank", dest="launcher", action="store_const", const=ONE_RANK, help="under torchrun")
    add("--as-v100", dest="launcher", action="store_const", const=AS_V100, help="without Triton")
    add("--resume", action="store_true", help="also stop and resume in each stage, and compare")
    add("--least-bleu", dest="min_bleu", type=float, default=90)
    args, train_flags = parser.parse_known_args()
    command = [sys.executable, *(args.launcher or TRAIN), "--example", *train_flags, "--out"]

    with tempfile.TemporaryDirectory() as directory:
        uninterrupted = Path(directory, "uninterrupted")
        log = run_to_completion([*command, uninterrupted])
        scores = [float(score) for score in re.findall(r"validation BLEU (\d+\.\d+)", log)]
        if not scores or min(scores) < args.min_bleu:
            sys.exit(f"BLEU is {scores}, but each stage must reach {args.min_bleu}")
        if not args.resume:
            return

        resumed = Path(directory, "resumed")
        for stage in ("base", "meta"):
            stop_in_stage(stage, [*command, resumed], resumed)
        run_to_completion([*command, resumed])
        for name in WEIGHT_FILES:
            if (resumed / name).read_bytes() != (uninterrupted / name).read_bytes():
                sys.exit(f"the resumed run's {name} differs from the uninterrupted run's")
        print("stopped twice and resumed, it equals the uninterrupted run bit for bit")


if __name__ == "__main__":
    main()
