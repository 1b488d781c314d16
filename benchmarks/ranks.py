"""Tokens per second of two one-thread ranks against one, in interleaved rounds.

Usage: python benchmarks/ranks.py SRC TGT [flags of train]
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

ROUND_COUNT = 3
LAUNCH = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TRAIN_FLAGS = "--method nll --base-steps 100 --meta-steps 0 --log-every 10 --valid-every 100"


def measure_throughput(world_size):
    with TemporaryDirectory() as run:
        train = ["-m", "conmt_fast.train", *TRAIN_FLAGS.split(), "--out", run]
        train += ["--train", *sys.argv[1:]]
        command = [sys.executable, *LAUNCH, "--nproc-per-node", str(world_size), *train]
        subprocess.run(
            command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True
        )
        entries = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        speeds = [entry["tokens_per_second"] for entry in entries if "loss" in entry][1:]
        return len(speeds) / sum(1 / speed for speed in speeds)


if __name__ == "__main__":
    rounds = [(measure_throughput(1), measure_throughput(2)) for _ in range(ROUND_COUNT)]
    for one, two in rounds:
        print(f"one rank {one:,.0f} tokens/s, two ranks {two:,.0f}: {two / one:.2f}×")
    print(f"median: {median(two / one for one, two in rounds):.2f}×")
