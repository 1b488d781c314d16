"""Counts the kernel launches and CUDA graphs of training, without a GPU.

It counts the launches of an update on torch's meta device, where any read of a value would fail. It
then builds the batches of many updates, and counts the CUDA graphs that their shapes would need.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from corpora import CORPUS_FILES, prepare_corpus
from implementations import PAPER_STEP
from torch.utils._python_dispatch import TorchDispatchMode

from conmt_fast.config.defaults import CorpusSize, DefaultsContext, resolve_config
from conmt_fast.config.options import OptimizerOptions, TrainConfig
from conmt_fast.config.resolved import BatchConfig, MethodConfig, ScheduleConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus, ParaphrasePool
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.data.tokens import PinnedBatchBuffer
from conmt_fast.models.builtin import ParallelDecoder, Transformer
from conmt_fast.models.config import DropoutConfig, ModelConfig
from conmt_fast.runtime.devices import Hardware
from conmt_fast.training.collator import Perturber
from conmt_fast.training.losses import Student
from conmt_fast.training.meta_optimizer import MetaOptimizer
from conmt_fast.training.methods import get_method
from conmt_fast.training.trainer import Stage, Trainer
from conmt_kernels import default_backend
from conmt_kernels.backends.cuda import CudaBackend
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import Update

META = Hardware(torch.device("meta"), torch.bfloat16)
STEPS = {
    "plain": {"method": "nll"},
    "default CAML, less its slips": {"slip_rate": 0},
    "default CAML": {},
    "the paper's CAML": {name.replace("-", "_"): value for name, value in PAPER_STEP.items()},
}


class OperatorCounter(TorchDispatchMode):
    """Counts torch's operators that do work on the device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) else result
        on_device = getattr(first, "is_meta", False)
        if on_device and not op.is_view and "empty" not in op.__name__:
            self.counts[op.overloadpacket.__name__] += 1
        return result


def load_mixture(directory, tokenizer):
    source, target, lines = (
        (directory / name).read_text().splitlines()
        for name in ("train.source", "train.target", "equivalents.jsonl")
    )
    groups = [json.loads(line) for line in lines]
    source, target, pool = (
        PackedSequences.from_lists(tokenizer.encode(texts))
        for texts in (source, target, [text for group in groups for text in group])
    )
    counts = np.array([len(group) for group in groups])
    return CorpusMixture(
        WeightedCorpus(ParallelCorpus(source, target, ParaphrasePool(pool, counts)))
    )


def create_trainer(data, tokenizer, overrides, args):
    options = TrainConfig(arch="base", batch_tokens=args.batch_tokens, **overrides)
    method = get_method(options.method)
    size = CorpusSize(data.epoch_pair_count, data.epoch_token_count)
    config = resolve_config(options, DefaultsContext(size, method.defaults))
    model_config = ModelConfig.from_options(config, args.vocabulary)
    with META.device:
        decoder = ParallelDecoder(model_config) if config.sentence_weight else None
        student = Student(Transformer(model_config, DropoutConfig(0.1)), decoder)
    perturber = None
    if (rate := config.slip_rate) and method.get_requirements(config).needs_pool:
        perturber = Perturber(tokenizer, config.slips, config.max_length, paraphrase_rate=rate)
    groups = config.get_group(MethodConfig), config.get_group(BatchConfig)
    schedule = ScheduleConfig(steps=args.updates, peak_lr=1e-3, warmup=1, decay=config.schedule)
    stage = Stage("meta", method, *groups, schedule, data, data, perturber)
    return Trainer(stage, MetaOptimizer(student, config.get_group(OptimizerOptions), META))


def count_launches(trainer):
    trainer.update(1)  # allocates the persistent buffers
    with record_launches() as launches, OperatorCounter() as operators:
        trainer.update(2)
    counts = Counter(type(launch.primitive).__name__ for launch in launches)
    counts[Update.__name__] *= 2  # the norm, and the step
    return counts + operators.counts


def iterate_pass_sizes(batch):
    """Yield (row_count, token_count) of each model pass over `batch`."""
    reconstruction = batch.reconstruction[:2] if batch.reconstruction else ()
    for tokens in (batch.x, batch.y, batch.other_x, *reconstruction):
        if tokens is not None:
            yield len(tokens.ids), int(tokens.varlen.cu_seqlens[-1])
    for inner_batch in batch.inner:
        yield from iterate_pass_sizes(inner_batch)


def measure_batches(trainer, updates, cold_cache):
    perturber = trainer.stage.perturber
    shapes, seconds, sizes = set(), [], []
    for step in range(1, updates + 1):
        if cold_cache and perturber is not None:
            perturber.tokenizer._word_cache.entries.clear()
        start = time.process_time()
        (batch,) = trainer.get_batches(step)
        buffer = PinnedBatchBuffer(batch, META.device)
        seconds.append(time.process_time() - start)
        shapes.add(buffer.shapes)
        sizes += iterate_pass_sizes(batch)
    row_count, token_count = np.sum(sizes, axis=0)
    return len(shapes), 1 - token_count / row_count, statistics.mean(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the corpus directory that docs/development.md describes")
    add("--corpus", choices=CORPUS_FILES, default="wmt")
    add("--updates", type=int, default=2000)
    add("--batch-tokens", type=int, default=8192)
    add("--vocabulary", type=int, default=32_000)
    add("--cold-cache", action="store_true", help="empty the word cache before each batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary, args.corpus)
        prepare_corpus(args.data, args.corpus, directory, args.vocabulary, case_marks=True)
        tokenizer = SentencePieceTokenizer.load(directory / "vocab.model")
        data = load_mixture(directory, tokenizer)

    CudaBackend.get_unavailable_reason = CudaBackend.run = lambda *_: None
    print("| `base` | launches | graphs | padding rows | CPU time for a batch |")
    print("|---|---|---|---|---|")
    launch_counts = {}
    for name, overrides in STEPS.items():
        with default_backend("cuda"):
            trainer = create_trainer(data, tokenizer, overrides, args)
            launch_counts[name] = count_launches(trainer)
        graph_count, padding, seconds = measure_batches(trainer, args.updates, args.cold_cache)
        total = launch_counts[name].total()
        print(f"| {name} | {total:,} | {graph_count} | {padding:.1%} | {1000 * seconds:.2f} ms |")
    counts = launch_counts["plain"].most_common()
    print("\nA baseline update:", ", ".join(f"{count} {name}" for name, count in counts))


if __name__ == "__main__":
    main()
