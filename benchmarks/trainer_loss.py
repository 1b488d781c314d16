"""The time and memory of `ConsistencyTrainer`'s loss, on an LLM's output layer, on Linux.

The baseline is the same loss in eager PyTorch. Each round runs in a separate process, to isolate
its peak memory.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoConfig

from conmt_kernels.backends.primitives import Objective
from conmt_kernels.losses.call import LogitsInput
from conmt_kernels.losses.output_layer import compute_output_losses

KL_WEIGHT = 1.25


def compute_fused_loss(source_states, paraphrase_states, weight, labels):
    objective = Objective(nll_weight=1.0, teacher_nll_weight=1.0, kl_weight=KL_WEIGHT)
    scale = torch.tensor(1 / len(labels))
    inputs = LogitsInput(paraphrase_states, weight), LogitsInput(source_states, weight)
    return compute_output_losses(*inputs, labels, objective, scale).loss


def compute_eager_loss(source_states, paraphrase_states, weight, labels):
    p = functional.linear(source_states, weight).log_softmax(-1)
    q = functional.linear(paraphrase_states, weight).log_softmax(-1)
    kl = functional.kl_div(q, p, reduction="batchmean", log_target=True)
    return functional.nll_loss(p, labels) + functional.nll_loss(q, labels) + KL_WEIGHT * kl


LOSSES = {"conmt": compute_fused_loss, "PyTorch": compute_eager_loss}


def read_status_mb(name):
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def run_round(name, args):
    config = AutoConfig.from_pretrained(args.model)
    torch.manual_seed(0)
    states = [torch.randn(args.tokens, config.hidden_size, requires_grad=True) for _ in range(2)]
    weight = torch.randn(config.vocab_size, config.hidden_size).div_(24).requires_grad_()
    labels = torch.randint(config.vocab_size, (args.tokens,))
    before = read_status_mb("VmRSS")
    start = time.perf_counter()
    loss = LOSSES[name](*states, weight, labels)
    loss.backward()
    seconds = round(time.perf_counter() - start, 2)
    added = round(read_status_mb("VmHWM") - before)
    print(json.dumps({"name": name, "seconds": seconds, "added_mb": added, "loss": loss.item()}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096, help="target token count")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--turn", dest="implementation", choices=LOSSES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.implementation:
        run_round(args.implementation, args)
        return
    for name in list(LOSSES) * args.rounds:
        subprocess.run([sys.executable, *sys.argv, "--turn", name], check=True)


if __name__ == "__main__":
    main()
