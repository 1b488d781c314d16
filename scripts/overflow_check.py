"""Trains the example on two ranks in fp16, forcing overflows on one of them, and then in fp32.

Both ranks must skip the same updates, and the scores must agree. Usage:
python scripts/overflow_check.py [flags of train]
"""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

LAUNCH = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# Stage, update and pass. A CAML update has an inner pass, and then the outer one.
FORCED_OVERFLOWS = [
    ("base", 2, 0),
    ("base", 90, 0),
    ("meta", 2, 0),
    ("meta", 4, 1),
    ("meta", 30, 0),
]


def run_rank():
    from conmt_fast import train
    from conmt_fast.training.meta_optimizer import MetaOptimizer
    from conmt_fast.training.trainer import Trainer

    update, adapt, backward_at = Trainer.update, MetaOptimizer.adapt, MetaOptimizer._backward_at
    current, skipped = {}, []

    def update_and_record(trainer, step):
        current.update(step=(trainer.stage.name, step), passes=count())
        metrics, token_count = update(trainer, step)
        skipped.extend([current["step"]] * int(metrics.to_dict()["skipped"]))
        return metrics, token_count

    def inject_overflow(optimizer, loss):
        is_forced = (*current["step"], next(current["passes"])) in FORCED_OVERFLOWS
        is_forced &= os.environ["RANK"] == "1" and optimizer.loss_scale.is_dynamic
        factor = 1e30 if is_forced else 1
        return lambda student: {name: factor * term for name, term in loss(student).items()}

    def adapt_with_overflow(optimizer, losses, lr_ratio):
        return adapt(optimizer, (inject_overflow(optimizer, loss) for loss in losses), lr_ratio)

    def backward_with_overflow(optimizer, student, loss):
        backward_at(optimizer, student, inject_overflow(optimizer, loss))

    Trainer.update = update_and_record
    MetaOptimizer.adapt = adapt_with_overflow
    MetaOptimizer._backward_at = backward_with_overflow
    train.main(sys.argv[1:])
    Path(sys.argv[-1], f"skipped-{os.environ['RANK']}").write_text(json.dumps(skipped))


def train_and_score(precision):
    with TemporaryDirectory() as run:
        flags = ["--example", "--device", "cpu", "--precision", precision, *sys.argv[1:]]
        command = [sys.executable, *LAUNCH.split(), __file__, *flags, "--out", run]
        result = subprocess.run(command, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        *skipped, scores = (
            json.loads(Path(run, name).read_text())
            for name in ("skipped-0", "skipped-1", "scores.json")
        )
    assert skipped[0] == skipped[1], skipped
    bleu = [round(stage["bleu"], 2) for stage in scores.values()]
    print(f"{precision}: BLEU {bleu} after stages 1 and 2; both ranks skipped {skipped[0]}")
    return bleu


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank()
    else:
        scores = zip(train_and_score("fp16"), train_and_score("fp32"), strict=True)
        assert all(fp16 > fp32 - 1 for fp16, fp32 in scores)
