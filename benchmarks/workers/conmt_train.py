"""Times `conmt train`, and the matmuls of its step."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import RoundTimer

from conmt_fast import train
from conmt_fast.training.trainer import Trainer

MAX_PROFILED_STEPS = 16
NEVER = 10**6

timer = RoundTimer()
job = timer.job
update = Trainer.update
if job.checkout and not Path(train.__file__).is_relative_to(job.checkout):
    raise SystemExit(f"{job.checkout} does not contain the imported conmt_fast")


def run_update(trainer, step):
    _, token_count = update(trainer, step)
    return token_count


def get_details(trainer, last_step, round_step_count):
    """Rerun the last steps of the round, to measure their matmul time."""
    if job.device == "cuda":
        from gpu_matmuls import measure_matmuls

        details = {"graphs": len(trainer.runner.graphs)}
    else:
        from cpu_matmuls import measure_matmuls

        details = {}
    steps = range(last_step, last_step - min(round_step_count, MAX_PROFILED_STEPS), -1)
    try:
        return details | measure_matmuls([partial(run_update, trainer, n) for n in steps])
    except RuntimeError as error:  # a host may forbid profiling, but the throughput is still valid
        return details | {"products_failed": str(error)}


def run_timed_update(trainer, step):
    metrics, token_count = update(trainer, step)
    if trainer.stage.name == job.stage:
        # Matmuls are measured only for the main checkout.
        timer.record_step(
            token_count, get_details=None if job.checkout else partial(get_details, trainer, step)
        )
    return metrics, token_count


Trainer.update = run_timed_update
if hasattr(job, "pretrained"):
    model = {"pretrained": job.pretrained, "source-prefix": ""}
else:
    model = {"arch": job.arch, "vocab": f"{job.data}/vocab.model"}
settings = {
    **model,
    "out": job.scratch,
    "equivalents": f"{job.data}/equivalents.jsonl",
    "base-steps": NEVER if job.stage == "base" else 1,
    "meta-steps": NEVER,
    "valid-every": NEVER,
    "precision": job.precision,
    "device": job.device,
    "kernels": job.kernels if job.device == "cuda" else "auto",
    "batch-tokens": job.batch_tokens,
    "dropout": job.dropout,
    "feed-forward-dropout": job.dropout,
    "meta-dropout": job.dropout,
    "optimizer": "adamw",
    "pool-size": 2,
    "copy-share": 0,
    "base-slip-rate": 0,
    **job.method,
}
if job.checkout:  # it may predate some of these flags
    help_text = subprocess.check_output(
        [sys.executable, "-P", "-m", "conmt_fast.train", "--help"], text=True
    )
    settings = {name: value for name, value in settings.items() if f"--{name} " in help_text}
flags = [
    word
    for split in ("train", "valid")
    for word in (f"--{split}", *(f"{job.data}/{split}.{side}" for side in ("source", "target")))
]
train.main(flags + [f"--{name}={value}" for name, value in settings.items()])
