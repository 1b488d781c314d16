"""Distills a causal language model into a smaller one with the JSD, without the full logits."""

import argparse
import copy
import math
import resource
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from conmt_fast.hf import read_output_layer
from conmt_kernels import FusedAdam, linear_kl_loss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
parser.add_argument("--out", type=Path, help="where to save the student")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=16, help="sequences in a step")
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--eager", action="store_true", help="use plain PyTorch, for comparison")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.teacher)
token_ids = []
with args.text.open(encoding="utf-8-sig") as lines:
    while len(token_ids) < args.steps * args.batch * args.length and (line := lines.readline()):
        token_ids += tokenizer(line, add_special_tokens=False).input_ids
if len(token_ids) < args.length:
    parser.error(f"{args.text} has {len(token_ids)} tokens, fewer than --length ({args.length})")
sequences = torch.tensor(token_ids, device=device).unfold(0, args.length, args.length)

torch.manual_seed(0)
teacher = AutoModelForCausalLM.from_pretrained(args.teacher, dtype="float32").to(device)
config = copy.deepcopy(teacher.config)
config.update({"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2})
config.update({"hidden_size": 128, "intermediate_size": 384, "head_dim": 64})
student = AutoModelForCausalLM.from_config(config).to(device)
student_layer, teacher_layer = read_output_layer(student), read_output_layer(teacher)


def compute_fused_loss(batch):
    with torch.no_grad():
        teacher_hidden = teacher.base_model(batch, use_cache=False).last_hidden_state
    return linear_kl_loss(
        student.base_model(batch, use_cache=False).last_hidden_state,
        student_layer.weight,
        teacher_hidden,
        teacher_layer.weight,
        divergence="jsd",
        **student_layer.options,
        **teacher_layer.teacher_options,
    )


def compute_eager_loss(batch):
    with torch.no_grad():
        log_q = teacher(batch, use_cache=False).logits.log_softmax(-1)
    log_p = student(batch, use_cache=False).logits.log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return sum((x.exp() * (x - log_m)).sum(-1).mean() for x in (log_p, log_q)) / 2


compute_loss = compute_eager_loss if args.eager else compute_fused_loss
optimizer = (torch.optim.AdamW if args.eager else FusedAdam)(student.parameters(), lr=3e-3)
for step in range(args.steps):
    loss = compute_loss(sequences[(step * args.batch + torch.arange(args.batch)) % len(sequences)])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: JSD {loss.item():.6f}", flush=True)

if device == "cuda":
    peak_bytes = torch.cuda.max_memory_allocated()
else:  # of the whole process; Linux counts it in KiB
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes *= 1 if sys.platform == "darwin" else 1024
print(f"peak memory: {peak_bytes / 1e9:.2f} GB")
if args.out:
    student.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
