"""Times Eole's trainer."""

from pathlib import Path

import torch
from eole import train_single
from eole.bin.run.train import train
from eole.config.run import TrainConfig
from eole.trainer import Trainer
from timing import RoundTimer

NEVER = 10**6


def create_config(job):
    vocab_path = Path(job.scratch) / "vocabulary"
    pieces = Path(job.data, "pieces").read_text().split("\n")[4:-1]  # Eole adds four special tokens
    vocab_path.write_text("".join(f"{piece}\t1\n" for piece in pieces))
    corpus = {
        "path_src": f"{job.data}/train.source.pieces",
        "path_tgt": f"{job.data}/train.target.pieces",
    }
    model = {
        "architecture": "transformer",
        "layers": job.layers,
        "hidden_size": job.width,
        "heads": job.heads,
        "transformer_ff": job.feed_forward,
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": job.width, "position_encoding_type": "SinusoidalConcat"},
    }
    training = {
        "model_path": f"{job.scratch}/model",
        "train_steps": NEVER,
        "valid_steps": NEVER,
        "save_checkpoint_steps": NEVER,
        "gpu_ranks": [0] if job.device == "cuda" else [],
        "batch_type": "tokens",
        "batch_size": round(job.batch_tokens * job.padding_factor),
        "normalization": "tokens",
        "bucket_size": job.pairs,
        "num_workers": job.loaders,
        "optim": "adam",
        "learning_rate": 1e-4,
        "max_grad_norm": 1.0,
        "label_smoothing": 0.1,
        "dropout": [job.dropout],
        "attention_dropout": [0.0],
        "param_init_method": "xavier_uniform",
        "compute_dtype": job.precision,
        "use_amp": job.autocast,
        "torch_compile": job.compiled,
        "log_attention_entropy": False,
    }
    return TrainConfig(
        data={"corpus": corpus},
        src_vocab=str(vocab_path),
        share_vocab=True,
        src_vocab_size=job.vocabulary,
        tgt_vocab_size=job.vocabulary,
        seed=1,
        model=model,
        training=training,
    )


def main():
    timer = RoundTimer()
    train_step = Trainer._train_step

    def run_timed_step(trainer, batches, normalization, *arguments, **options):
        before = trainer.optim.training_step
        train_step(trainer, batches, normalization, *arguments, **options)
        if trainer.optim.training_step == before:
            raise MemoryError("Eole skipped an update, which would count as a fast one")
        # `normalization` counts all tokens except EOS. Recounting would synchronize the GPU.
        timer.record_step(normalization + sum(len(batch["tgt"]) for batch in batches))

    Trainer._train_step = run_timed_step
    if timer.job.cudnn_attention:
        # By default, Eole disables all attention kernels except the memory-efficient one.
        train_single.configure_cuda_backends = lambda: torch.backends.cuda.enable_cudnn_sdp(True)
    train(create_config(timer.job))


if __name__ == "__main__":  # its data loaders import this file again
    main()
