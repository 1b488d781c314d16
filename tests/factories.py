"""Small random models, corpora and trainers."""

import numpy as np
import torch

from conmt_fast.config.defaults import CorpusSize, DefaultsContext, MethodDefaults, resolve_config
from conmt_fast.config.options import OptimizerOptions, TrainConfig
from conmt_fast.config.resolved import BatchConfig, MethodConfig, ScheduleConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus, ParaphrasePool
from conmt_fast.models.builtin import Transformer
from conmt_fast.models.config import NO_DROPOUT, ModelConfig
from conmt_fast.models.mask_predict import MaskPredict
from conmt_fast.pipeline.context import RunContext
from conmt_fast.runtime.devices import Hardware
from conmt_fast.training.meta_optimizer import MetaOptimizer
from conmt_fast.training.methods import get_method
from conmt_fast.training.trainer import Stage, Trainer

CPU = torch.device("cpu")
FP32 = Hardware(CPU, torch.float32)


def create_model_config(pre_norm=True, vocab_size=14, **fields):
    sizes = {"hidden_size": 16, "head_count": 2, "ffn_dim": 24}
    return ModelConfig(vocab_size, 2, 2, pre_norm=pre_norm, **sizes | fields)


def perturb_parameters(module):
    """Move biases and norms away from 0 and 1, where errors would not show."""
    with torch.no_grad():
        for param in module.parameters():
            param += 0.1 * torch.randn_like(param)
    return module


def create_config(**options):
    context = DefaultsContext(CorpusSize(pair_count=200, target_tokens=1000), MethodDefaults())
    return resolve_config(TrainConfig(device="cpu", **options), context)


def create_model(config, dropout=NO_DROPOUT):
    return (MaskPredict if config.length_class_count else Transformer)(config, dropout)


def create_random_model(**fields):
    return perturb_parameters(create_model(create_model_config(**fields)))


def create_sequences(count, rng, max_length=9, vocab_size=14):
    lengths = rng.integers(1, max_length, count)
    sequences = [[*rng.integers(2, vocab_size, length).tolist(), 0] for length in lengths]
    return PackedSequences.from_lists(sequences)


def create_corpus(pair_count, paraphrase_count=3):
    rng = np.random.default_rng(0)
    paraphrases = create_sequences(pair_count * paraphrase_count, rng)
    pool = ParaphrasePool(paraphrases, np.full(pair_count, paraphrase_count))
    return ParallelCorpus(
        create_sequences(pair_count, rng), create_sequences(pair_count, rng), pool
    )


def copy_to_float64(tensors):
    return {name: t.detach().double().clone().requires_grad_() for name, t in tensors.items()}


def create_optimizer(student, config, hardware, teacher=None):
    student.model.activation_checkpointing = config.recompute
    return MetaOptimizer(student, config.get_group(OptimizerOptions), hardware, teacher)


def create_trainer(name, config, optimizer, train, valid, perturber=None):
    """The stage has the method and the schedule of `config`'s stage 1 options."""
    schedule = ScheduleConfig(
        steps=config.base_steps, peak_lr=config.lr, warmup=config.warmup, decay=config.schedule
    )
    configs = config.get_group(MethodConfig), config.get_group(BatchConfig), schedule
    stage = Stage(name, get_method(config.method), *configs, train, valid, perturber)
    return Trainer(stage, optimizer)


def open_context(run):
    return RunContext(run, run.read_config(), FP32)


def open_dataset(run):
    return open_context(run).dataset
