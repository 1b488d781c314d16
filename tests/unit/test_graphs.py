"""Training with the GPU kernels and CUDA graphs matches eager training on the CPU."""

import gc
import os
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import factories
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.models.builtin import ParallelDecoder
from conmt_fast.models.config import DropoutConfig
from conmt_fast.models.pretrained import PretrainedModel
from conmt_fast.models.pretrained_files import load_network
from conmt_fast.runtime.cuda_graphs import Graph, GraphCache
from conmt_fast.runtime.devices import Hardware
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.collator import Collator, MicroBatchSample, Perturber
from conmt_fast.training.losses import Student
from conmt_fast.training.metrics import MetricsAccumulator
from conmt_kernels import default_backend
from conmt_kernels.backends import cuda
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import (
    PRIMITIVES,
    BeamStep,
    CachedAttention,
    Matmul,
    TopKLogProbs,
)
from fake_gpu import EMULATED, GPU_TARGETS, FakeGraph
from reference import compute_relative_error

DROPOUT = DropoutConfig(0.1, 0.1)
PAPER_OPTIONS = {"teacher": "base", "inner_teacher": "equivalent", "sentence_weight": 0.5}
OPTIONS = {
    "caml": {},
    "accumulated": {"accumulate": 2, "recompute": True},
    "paper": PAPER_OPTIONS | {"inner_share": 1.0},
    "rdrop": {"method": "rdrop", "norm": "post"},
    "simcut": {"method": "simcut", "arch": "deep"},
    "mask-predict": {"decoder": "mask-predict"},
}


def create_trainer(hardware, model=None, **options):
    torch.manual_seed(0)
    inner = {"inner_steps": 1, "inner_share": 0.5, "inner_lr_ratio": 30.0}
    schedule = {"base_steps": 100, "lr": 1e-3, "warmup": 1}
    config = factories.create_config(batch_tokens=50, kl_weight=0.5, **inner | schedule | options)
    model_config = factories.create_model_config(
        pre_norm=config.norm == "pre",
        use_dlcl=config.arch == "deep",
        length_class_count=12 if config.decoder == "mask-predict" else 0,
    )
    model_config = replace(model_config, encoder_layers=1, decoder_layers=1)
    model = (
        model()
        if model
        else factories.perturb_parameters(factories.create_model(model_config, DROPOUT))
    )
    decoder = None
    if config.sentence_weight:
        decoder = factories.perturb_parameters(ParallelDecoder(model_config, layer_count=1))
    teacher = None
    if config.teacher == "base":
        teacher = (
            factories.create_model(model_config)
            .to(hardware.device, hardware.dtype)
            .requires_grad_(False)
        )
    data = CorpusMixture(WeightedCorpus(factories.create_corpus(200)))
    optimizer = factories.create_optimizer(Student(model, decoder), config, hardware, teacher)
    trainer = factories.create_trainer("meta", config, optimizer, data, data)
    trainer.collator.get_row_count = lambda count: -(-count // 96) * 96  # few shapes, as on a GPU
    return trainer


def run_updates(trainer, steps):
    results = (trainer.update(step)[0] for step in range(1, steps + 1))
    return torch.stack([metrics.to_dict()["loss"].clone() for metrics in results])


def compare_moments(*optimizers):
    return compute_relative_error(*(x.get_state()["first_moment"] for x in optimizers))


def create_pretrained_factory(family, directory):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 16, "d_model": 16, "pad_token_id": 1, "decoder_start_token_id": 0}
    if family == "t5":
        sizes = {"d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes, **common)
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        config = transformers.MBartConfig(**sizes, **common)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(directory)
    return lambda: PretrainedModel(load_network(directory), DROPOUT)


@pytest.mark.parametrize("name", ["caml", "paper"])
@pytest.mark.parametrize("target", GPU_TARGETS, ids=lambda target: target.name)
def test_gpu_kernels_produce_the_weights_of_the_cpu(target, name):
    steps = 3 if name == "caml" else 1
    options = OPTIONS[name] | {"optimizer": "adamw"}  # a GPU's Muon computes in 16 bits
    expected = create_trainer(factories.FP32, **options)
    start = expected.optimizer.theta.master.clone()
    expected_losses = run_updates(expected, steps)
    with target.activate(), torch.autograd.set_multithreading_enabled(False):
        trainer = create_trainer(Hardware(target.device, torch.float32), **options)
        with record_launches() as launches:
            assert compute_relative_error(run_updates(trainer, steps), expected_losses) < 1e-5
    launched = {type(launch.primitive) for launch in launches}
    assert launched == set(PRIMITIVES) - {Matmul, CachedAttention, TopKLogProbs, BeamStep}

    actual, baseline = trainer.optimizer, expected.optimizer
    assert compare_moments(actual, baseline) < 1e-4
    # Adam amplifies the rounding error of a gradient that is exactly 0, such as a key bias's.
    is_nonzero = baseline.get_state()["second_moment"] > 1e-14
    actual_change, expected_change = (
        (x.theta.master.cpu() - start)[is_nonzero] for x in (actual, baseline)
    )
    assert compute_relative_error(actual_change, expected_change) < 1e-3


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_update_reads_nothing_from_the_device(monkeypatch, dtype, name):
    monkeypatch.setattr(cuda.CudaBackend, "get_unavailable_reason", lambda *_: None)
    monkeypatch.setattr(cuda.CudaBackend, "run", lambda *_: None)
    with default_backend("cuda"):
        trainer = create_trainer(Hardware(torch.device("meta"), dtype), **OPTIONS[name])
        accumulator = MetricsAccumulator()
        accumulator.add(*trainer.update(1))  # meta tensors have no values, so any read would raise
    with pytest.raises(NotImplementedError, match="meta tensor"):
        accumulator.compute_means()


def install_fake_graphs(trainer):
    """Make `trainer` capture into `FakeGraph`s, and return the list that collects them."""
    optimizer, graphs = trainer.optimizer, []

    def capture(function):
        state = [optimizer.theta.master, optimizer.theta.working, optimizer.grads]
        state += [*optimizer.get_state().values(), *optimizer.terms.values()]
        snapshot = [tensor.clone() for tensor in state]
        with record_launches() as launches, FakeGraph(launches) as graph:
            result = function()
        with _disable_current_modes():
            torch._foreach_copy_(state, snapshot)  # a real capture runs nothing
        graphs.append(graph)
        return Graph(result, graph.replay)

    trainer.runner.graphs = GraphCache(lambda: capture)
    return graphs


def assert_replay_equals_eager(hardware, **options):
    with EMULATED.activate():
        eager, replayed = (create_trainer(hardware, **options) for _ in range(2))
        graphs = install_fake_graphs(replayed)
        assert torch.equal(run_updates(replayed, 6), run_updates(eager, 6))
    assert torch.equal(replayed.optimizer.theta.master, eager.optimizer.theta.master)
    assert max(graph.replay_count for graph in graphs) > 1
    return replayed


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
class TestReplay:
    @pytest.mark.parametrize("name", OPTIONS)
    def test_replayed_updates_equal_eager_ones(self, name):
        dtype = torch.float16 if name == "accumulated" else torch.float32
        assert_replay_equals_eager(Hardware(factories.CPU, dtype), **OPTIONS[name])

    @pytest.mark.parametrize("family", ["t5", "mbart"])
    def test_replayed_updates_of_a_pretrained_model_equal_eager_ones(self, family, tmp_path):
        options = {"model": create_pretrained_factory(family, tmp_path), "method": "nll"}
        replayed = assert_replay_equals_eager(factories.FP32, **options)
        on_cpu = create_trainer(factories.FP32, **options)
        run_updates(on_cpu, 6)
        assert compare_moments(replayed.optimizer, on_cpu.optimizer) < 1e-4


def test_on_a_gpu_the_source_row_count_determines_the_paraphrase_row_count():
    texts = [f"Der Mann kauft heute {word} Haus." for word in ("ein", "das", "kein", "sein")] * 50
    tokenizer = SentencePieceTokenizer.train(texts, 60)
    sentences = PackedSequences.from_lists(tokenizer.encode(texts))
    config = factories.create_config()
    perturber = Perturber(tokenizer, config.slips, config.max_length, paraphrase_rate=0.5)
    data = CorpusMixture(WeightedCorpus(ParallelCorpus(sentences, sentences)))
    collator = Collator(
        data,
        factories.create_random_model().to("meta"),
        BatchRequirements(paraphrase=True),
        1000,
        perturber,
    )
    samples = [
        MicroBatchSample(collator, np.arange(100 + 5 * n), key=(n,), epoch=0) for n in range(20)
    ]
    batches = [sample.build_batch(sample.compute_counts()) for sample in samples]
    shapes = {(len(batch.x.ids), len(batch.other_x.ids)) for batch in batches}
    assert len(dict(shapes)) == len(shapes)
    assert all(other_row_count > 1.1 * row_count for row_count, other_row_count in shapes)


def test_a_failed_capture_raises_an_error_that_names_the_flag():
    def fail_capture(function):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nmore")

    trainer = create_trainer(factories.FP32)
    trainer.runner.graphs = GraphCache(lambda: fail_capture)
    with pytest.raises(UserError, match=r"stream is capturing\); add --no-cuda-graphs$"):
        run_updates(trainer, 2)


@pytest.mark.parametrize("name", ["caml", "accumulated"])
def test_graphs_and_optimizer_are_freed_without_garbage_collection(name):
    trainer = create_trainer(factories.FP32, **OPTIONS[name])
    trainer.runner.graphs = GraphCache(lambda: lambda function: Graph(function(), lambda: None))
    gc.disable()
    try:
        run_updates(trainer, 3)
        assert len(trainer.runner.graphs) > 0
        references = [weakref.ref(x) for x in (trainer.runner.graphs, trainer.optimizer.grads)]
        del trainer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


FAILING_CAPTURE = """
import torch
from conmt_fast.cli.command import run_command
from conmt_fast.runtime.cuda_graphs import GraphCache

graphs, value = GraphCache(), torch.ones((), device="cuda")
run_command(lambda: [graphs.run(lambda: (value + 1).item(), "name", "shape") for _ in range(2)])
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu0:
    @pytest.mark.parametrize("name", OPTIONS)
    @pytest.mark.parametrize("kernels", ["cuda", "triton"])
    def test_graphs_equal_eager_updates_and_never_synchronize(self, kernels, name):
        hardware = Hardware(torch.device("cuda", 0), torch.float16)
        with default_backend(kernels):
            eager = create_trainer(hardware, **OPTIONS[name])
            graphed = create_trainer(hardware._replace(cuda_graphs=True), **OPTIONS[name])
            assert torch.equal(run_updates(graphed, 8), run_updates(eager, 8))
            assert len(graphed.runner.graphs) > 0
            assert torch.equal(graphed.optimizer.theta.master, eager.optimizer.theta.master)
            torch.cuda.set_sync_debug_mode("error")
            try:
                graphed.update(8)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    def test_a_capture_that_fails_halfway_ends_the_command_with_one_line(self):
        # It leaks its pool and corrupts the random generator, so it runs in a subprocess.
        environment = os.environ | {"PYTHONWARNINGS": "ignore"}
        command = [sys.executable, "-c", FAILING_CAPTURE]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 1
        (line,) = result.stderr.splitlines()
        assert line.endswith("add --no-cuda-graphs")

    def test_a_graph_outlives_the_pool_of_an_earlier_one(self):
        # This matmul is split along its long inner dimension, so it uses cuBLAS's workspace.
        left, right = (torch.randn(64, 65536, device="cuda").half() for _ in range(2))
        first, second = GraphCache(), GraphCache()
        for graphs in (first, first, second, second):
            expected = graphs.run(lambda: left @ right.T, "name", "shape").clone()
        first.clear()
        torch.cuda.empty_cache()
        canaries = [torch.ones(1 << 23, device="cuda") for _ in range(8)]
        assert torch.equal(second.run(None, "name", "shape"), expected)
        assert all((canary == 1).all() for canary in canaries)
