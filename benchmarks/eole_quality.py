"""Trains Eole (from `make peers`) with a `tiny` run's vocabulary, and prints its BLEU and time.

Eole gets the run's model size, batch size and weight decay, AdamW and a cosine schedule. The same
command resumes it from its last checkpoint.
"""

import argparse
import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

from corpora import compute_padding_factor
from workers.process import MALLOC_THRESHOLDS

from conmt_fast import api
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.models.config import ARCHITECTURES
from conmt_fast.runtime.files import write_lines

EOLE = Path(__file__).parents[1] / "build/peers/bin/eole"
REPORT_INTERVAL = 50  # in updates


def write_token_ids(tokenizer, text_path, output_path):
    """Write each line's token ids as Eole's words, and return the lengths with EOS."""
    encoded = tokenizer.encode(list(read_lines(text_path)))
    write_lines(output_path, (" ".join(map(str, ids[:-1])) for ids in encoded))
    return [len(ids) for ids in encoded]


def create_training_config(args, tokenizer):
    options = tomllib.loads((args.run / "config.toml").read_text())
    corpus = {"path_src": args.out / "train.source", "path_tgt": args.out / "train.target"}
    sources, targets = map(write_token_ids, [tokenizer] * 2, args.train, corpus.values())
    write_lines(args.out / "vocabulary", (f"{index}\t1" for index in range(len(tokenizer))))
    layers, _, width, heads, feed_forward = ARCHITECTURES["tiny"]
    model = {
        "architecture": "transformer",
        "layers": layers,
        "hidden_size": width,
        "heads": heads,
        "transformer_ff": feed_forward,
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": width, "position_encoding_type": "SinusoidalInterleaved"},
    }
    training = {
        "model_path": args.out / "model",
        "train_steps": args.steps,
        "save_checkpoint_steps": 5 * REPORT_INTERVAL,
        "keep_checkpoint": 2,
        "batch_type": "tokens",
        "batch_size": round(options["batch_tokens"] * compute_padding_factor(sources, targets)),
        "normalization": "tokens",
        "bucket_size": len(targets),
        "num_workers": 0,
        "optim": "adamw",
        "adam_beta2": options["beta2"],
        "weight_decay": options["weight_decay"],
        "learning_rate": args.lr,
        "decay_method": "cosine",
        "warmup_steps": max(args.steps // 10, 1),
        "max_grad_norm": 1.0,
        "label_smoothing": 0.1,
        "dropout": [args.dropout],
        "attention_dropout": [0.0],
        "param_init_method": "xavier_uniform",
        "compute_dtype": "fp32",
        "log_attention_entropy": False,
    }
    if (args.out / "model/config.json").exists():
        training["train_from"] = args.out / "model"
    return {
        "data": {"corpus": corpus},
        "src_vocab": args.out / "vocabulary",
        "share_vocab": True,
        "src_vocab_size": len(tokenizer) + 4,  # Eole adds four special tokens
        "tgt_vocab_size": len(tokenizer) + 4,
        "seed": 1,
        "report_every": REPORT_INTERVAL,
        "model": model,
        "training": training,
    }


def run_eole(command, config, directory):
    path = directory / f"{command}.yaml"
    path.write_text(json.dumps(config, default=str))  # JSON is YAML
    with (directory / f"{command}.log").open("a") as log:
        environment = os.environ | MALLOC_THRESHOLDS
        subprocess.run(
            [EOLE, command, "--config", path], env=environment, stdout=log, stderr=log, check=True
        )


def read_step_seconds(log_path):
    """Return the seconds of each reported interval, by its last step. Start-up is left out."""
    seconds_by_step = {}
    for process_log in log_path.read_text().split("Start training loop"):
        previous = 0
        for step, elapsed in re.findall(r"Step +(\d+)/.*?(\d+) sec;", process_log):
            seconds_by_step[int(step)] = int(elapsed) - previous
            previous = int(elapsed)
    return seconds_by_step


def translate_file(args, tokenizer, path):
    source, output = args.out / "test.source", args.out / "test.output"
    write_token_ids(tokenizer, path, source)
    config = {"model_path": args.out / "model", "src": source, "output": output}
    run_eole("predict", config | {"beam_size": 5, "compute_dtype": "fp32"}, args.out)
    lines = output.read_text().splitlines()
    return tokenizer.decode([[int(word) for word in re.findall(r"\d+", line)] for line in lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--train", type=Path, nargs=2, required=True)
    parser.add_argument("--source", type=Path, nargs="+", required=True)
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--lr", type=float, default=0.004)
    parser.add_argument("--dropout", type=float, default=0.1)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer = SentencePieceTokenizer.load(args.run / "vocab.model")
    if not (args.out / f"model/step_{args.steps}").exists():
        run_eole("train", create_training_config(args, tokenizer), args.out)
    translations = [translate_file(args, tokenizer, path) for path in args.source]
    scores = api.score(translations, [list(read_lines(args.reference))])
    seconds = sum(read_step_seconds(args.out / "train.log").values())
    print(json.dumps({"bleu": scores.bleu, "chrf": scores.chrf, "seconds": seconds}))


if __name__ == "__main__":
    main()
