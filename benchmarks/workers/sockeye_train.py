"""Times Sockeye's trainer, which supports only fp32 on a CPU."""

import json
import sys
from pathlib import Path

from sockeye import constants, train
from sockeye.training import EarlyStoppingTrainer
from timing import RoundTimer

timer = RoundTimer()
job, step = timer.job, EarlyStoppingTrainer._step


def run_timed_step(trainer, batch):
    result = step(trainer, batch)
    timer.record_step(int(batch.labels[constants.TARGET_LABEL_NAME].ne(constants.PAD_ID).sum()))
    return result


EarlyStoppingTrainer._step = run_timed_step
vocab_path = Path(job.scratch) / "vocabulary.json"
pieces = [*constants.VOCAB_SYMBOLS, *Path(job.data, "pieces").read_text().split("\n")[4:-1]]
vocab_path.write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
settings = {
    "source": f"{job.data}/train.source.pieces",
    "target": f"{job.data}/train.target.pieces",
    "validation-source": f"{job.data}/valid.source.pieces",
    "validation-target": f"{job.data}/valid.target.pieces",
    "source-vocab": vocab_path,
    "target-vocab": vocab_path,
    "output": f"{job.scratch}/model",
    "num-layers": job.layers,
    "num-embed": job.width,
    "transformer-model-size": job.width,
    "transformer-attention-heads": job.heads,
    "transformer-feed-forward-num-hidden": job.feed_forward,
    "transformer-dropout-attention": 0,
    "transformer-dropout-act": job.dropout,
    "transformer-dropout-prepost": job.dropout,
    "weight-tying-type": "src_trg_softmax",
    "batch-type": "word",
    "batch-size": job.batch_tokens,
    "bucket-width": 2,
    "max-seq-len": 255,
    "max-updates": 10**6,
    "checkpoint-interval": 10**6,
    "decode-and-evaluate": 0,
}
sys.argv[1:] = ["--use-cpu", "--shared-vocab", *(f"--{k}={v}" for k, v in settings.items())]
train.main()
