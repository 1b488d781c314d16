"""Search with the GPU kernels and CUDA graphs, and its device synchronizations."""

import numpy as np
import pytest
import torch

import factories
from conmt_fast.generation.generator import SearchConfig
from conmt_fast.generation.workspace import Workspace
from conmt_fast.runtime.cuda_graphs import Graph, GraphCache
from conmt_kernels.backends import cuda
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.primitives import CachedAttention, TopKLogProbs
from fake_gpu import EMULATED, GPU_TARGETS, FakeGraph


def search_and_sample(
    model, workspace, seed, sentence_count, max_length, beam_size=3, min_length=1
):
    """Return the beam search results and the samples for a random batch."""
    rng = np.random.default_rng(seed)
    sources = factories.create_sequences(sentence_count, rng)
    max_lengths = rng.integers(min_length + 1, max_length + 1, sentence_count)
    token_ids = torch.arange(model.config.padded_vocab_size, device=model.embedding.device)
    mask = (token_ids >= 2) & (token_ids < 14)
    search = SearchConfig(beam_size, 1.0, 0, mask, workspace, min_length=min_length, n_best=2)
    encoding = model.encode(model.pack_source(sources))
    hypotheses = model.search(encoding, max_lengths, search)
    return hypotheses, model.sample(encoding, max_lengths, search, 1.0, rng)


def assert_results_match(actual, expected):
    assert actual[0] == [
        [(pytest.approx(score, rel=1e-4), ids) for score, ids in n_best] for n_best in expected[0]
    ]
    assert actual[1] == expected[1]


@pytest.mark.parametrize("target", GPU_TARGETS, ids=lambda target: target.name)
@torch.no_grad()
def test_gpu_kernels_translate_and_sample_like_the_cpu(target):
    model = factories.create_random_model().eval()
    sizes = {"seed": 0, "sentence_count": 2, "max_length": 5, "beam_size": 2}
    expected = search_and_sample(model, Workspace(factories.CPU), **sizes)
    with target.activate(), record_launches() as launches:
        workspace = Workspace(target.device, GraphCache() if target.device.type == "cuda" else None)
        actual = search_and_sample(model.to(target.device), workspace, **sizes)
    assert_results_match(actual, expected)
    assert {CachedAttention, TopKLogProbs} <= {type(launch.primitive) for launch in launches}


def create_graph_workspace():
    graphs = []

    def capture(step):
        snapshot = [(tensor, tensor.clone()) for tensor in workspace._buffers.values()]
        with record_launches() as launches, FakeGraph(launches) as graph:
            result = step()
        with torch.no_grad():
            for tensor, values in snapshot:  # a real capture runs nothing
                tensor.copy_(values)
        graphs.append(graph)
        return Graph(result, torch.inference_mode()(graph.replay))

    workspace = Workspace(factories.CPU, GraphCache(lambda: capture))
    return workspace, graphs


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
class TestGraphs:
    @torch.no_grad()
    def test_one_graph_serves_many_batches_with_identical_results(self):
        model = factories.create_random_model().eval()
        workspace, graphs = create_graph_workspace()
        counts = []
        for seed, sentence_count in [(0, 10), (1, 9), (0, 10), (1, 9)]:
            sizes = {
                "seed": seed,
                "sentence_count": sentence_count,
                "max_length": 14,
                "beam_size": 2,
            }
            expected = search_and_sample(model, Workspace(factories.CPU), **sizes)
            with EMULATED.activate():
                actual = search_and_sample(model, workspace, **sizes)
            assert_results_match(actual, expected)
            counts.append(len(graphs))
        assert counts[2] == counts[3]
        assert len(graphs) == 2  # of the beam search and of the sampling

    @torch.no_grad()
    def test_a_search_of_30_tokens_reads_the_device_at_most_8_times(self, monkeypatch):
        model = factories.create_random_model().eval()
        mask = torch.arange(model.config.padded_vocab_size) == 2
        search = SearchConfig(2, 1.0, 0, mask, create_graph_workspace()[0], min_length=29)
        reads = []
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: reads.append(tensor) or tensor)
        with EMULATED.activate():
            encoding = model.encode(
                model.pack_source(factories.create_sequences(1, np.random.default_rng(0)))
            )
            ((hypothesis,),) = model.search(encoding, np.array([30]), search)
        assert hypothesis.ids == [2] * 29
        assert len(reads) <= 8  # FakeGraph raises on any read within a step


@pytest.mark.parametrize("target", GPU_TARGETS, ids=lambda target: target.name)
@torch.no_grad()
def test_mask_predict_gives_the_same_translations_from_graphs(target):
    if target.name == "triton-interpreted":
        pytest.skip("the interpreter is too slow for the padded rows")

    def translate(model, workspace, seed):
        sources = factories.create_sequences(2 + seed, np.random.default_rng(seed))
        token_ids = torch.arange(model.config.padded_vocab_size, device=workspace.device)
        search = SearchConfig(2, 0, 0, (token_ids >= 2) & (token_ids < 14), workspace, iterations=2)
        hypotheses = model.search(model.encode(model.pack_source(sources)), sources.lengths, search)
        return [best.ids for best, *_ in hypotheses]

    model = factories.create_random_model(length_class_count=9).eval()
    expected = [translate(model, Workspace(factories.CPU), seed) for seed in range(2)]
    is_cpu = target.device.type == "cpu"
    workspace = create_graph_workspace()[0] if is_cpu else Workspace(target.device, GraphCache())
    with target.activate():
        actual = [translate(model.to(target.device), workspace, seed) for seed in range(2)]
    assert actual == expected
    assert len(workspace.graphs) == 1
