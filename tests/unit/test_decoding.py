"""Search strategies and the KV cache, against reference searches on a float64 model."""

import math
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import factories
from conmt_fast.generation.generator import SearchConfig
from conmt_fast.generation.workspace import Workspace
from conmt_fast.models.builtin import Transformer
from conmt_kernels import default_backend
from conmt_kernels.backends import cuda
from conmt_kernels.layers import can_replay, linear, make_replayable
from reference_model import ReferenceModel

EOS = 0


def run_reference_search(model, source, allowed_ids, max_length, search):
    beam_size, alpha = search.beam_size, search.length_penalty
    active, finished = [(0.0, [])], []
    for length in range(1, max_length + 1):
        candidates = [
            (score + log_probs[token], [*prefix, token])
            for score, prefix in active
            for log_probs in [model.log_probs(source, [*prefix, EOS])[-1].tolist()]
            for token in [*allowed_ids, EOS]
            if prefix or token != EOS
        ]
        candidates.sort(reverse=True)
        ranked = candidates if length == max_length else candidates[:beam_size]
        finished += [(score / length**alpha, ids[:-1]) for score, ids in ranked if ids[-1] == EOS]
        finished = sorted(finished, reverse=True)[: search.n_best]
        active = [c for c in candidates if c[1][-1] != EOS][:beam_size]
        bound = active[0][0] / min(length + 4, max_length) ** alpha
        if len(finished) == search.n_best and (beam_size == 1 or bound <= finished[-1][0]):
            break
    return finished


def create_mask(model, allowed_ids):
    return torch.isin(torch.arange(model.config.padded_vocab_size), torch.tensor(allowed_ids))


def create_reference(model):
    return ReferenceModel(factories.copy_to_float64(model.state_dict()), model.config)


@pytest.mark.parametrize(
    "beam_size, alpha, pre_norm, backend, n_best",
    [
        (1, 0.6, True, "cpu", 1),
        (3, 0.6, False, "cpu", 1),
        (4, 1.5, True, "cpu", 4),
        (3, 1.0, True, "reference", 2),
        (3, 1.0, True, "cuda", 2),
        (90, 2.0, True, "cpu", 3),
    ],
)
def test_beam_search(beam_size, alpha, pre_norm, backend, n_best):
    rng = np.random.default_rng(beam_size)
    model, allowed_ids = factories.create_random_model(pre_norm=pre_norm).eval(), [2, 3, 4]
    sources = factories.create_sequences(9, rng)
    max_lengths = rng.integers(2, 5 if beam_size == 90 else 12, len(sources))  # 90 is exhaustive
    search = SearchConfig(
        beam_size,
        alpha,
        EOS,
        create_mask(model, allowed_ids),
        Workspace(factories.CPU),
        n_best=n_best,
    )
    with torch.no_grad(), default_backend(backend), cuda.enable_emulation():
        actual = model.search(model.encode(model.pack_source(sources)), max_lengths, search)
        expected = [
            run_reference_search(create_reference(model), source, allowed_ids, max_length, search)
            for source, max_length in zip(sources.tolist(), max_lengths, strict=True)
        ]
    assert actual == [
        [(pytest.approx(s, rel=1e-4), ids) for s, ids in n_best_list] for n_best_list in expected
    ]
    assert len({tuple(n_best_list[0][1]) for n_best_list in expected}) > 1


def search_sample(model, **options):
    sources = factories.create_sequences(3, np.random.default_rng(0))
    search = SearchConfig(
        2, 1.0, EOS, create_mask(model, [2, 3, 4]), Workspace(factories.CPU), **options
    )
    return model.search(model.encode(model.pack_source(sources)), np.full(3, 8), search)


@torch.inference_mode()
def test_a_model_with_a_torch_op_in_its_step_is_searched_correctly():
    class ScaledTransformer(Transformer):
        def compute_next_logits(self, ids, state):
            return 2 * super().compute_next_logits(ids, state)

    model = factories.create_random_model().eval()
    scaled = ScaledTransformer(model.config).eval()
    scaled.load_state_dict(model.state_dict())
    with default_backend("reference"):  # which never replays
        expected = search_sample(scaled)
    assert search_sample(scaled) == [
        [(pytest.approx(s, rel=1e-4), ids)] for ((s, ids),) in expected
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_built_in_step_is_replayed(mode, dtype, pre_norm):
    model = factories.create_random_model(pre_norm=pre_norm).eval().to(dtype)
    if not can_replay(model.output_weight):
        pytest.skip("this CPU uses torch's matmul")
    model.compute_next_logits = Mock(wraps=model.compute_next_logits)
    with mode():
        search_sample(model, min_length=8)
    assert model.compute_next_logits.call_count == 1


TORCH_OPS = {
    "none": lambda x: x.view(4, 8)[:, :].contiguous().float(),
    "out of place": torch.tanh,
    "in place": lambda x: x.mul_(2),
    "contiguous": lambda x: x.view(8, 4).T.contiguous(),
    "reshape": lambda x: x.T.reshape(4, 8),
    "cast": lambda x: x.double().float(),
    "item": lambda x: x[:1] if x[0, 0].item() > 0 else x[1:2],
    "numpy": lambda x: torch.from_numpy(np.tanh(x.numpy())),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_replayable_function_follows_its_input(name, mode):
    x, weight, op = torch.empty(4, 8), torch.randn(8, 8), TORCH_OPS[name]
    function = make_replayable(lambda: linear(op(linear(x, weight, None)), weight, None), x)
    with mode():
        for _ in range(6):
            x.normal_()
            assert torch.allclose(function(), op(x @ weight.T) @ weight.T, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_samples_follow_the_model_distribution():
    rng, allowed_ids, count = np.random.default_rng(0), [2, 3], 1500
    model = factories.create_random_model().eval()
    sources, max_lengths = factories.create_sequences(3, rng), np.array([2, 4, 3])
    encoding = model.encode(model.pack_source(sources))
    search = SearchConfig(count, 0, EOS, create_mask(model, allowed_ids), Workspace(factories.CPU))
    samples = model.sample(encoding, max_lengths, search, 2.0, rng)
    for source, max_length, group in zip(sources.tolist(), max_lengths, samples, strict=True):
        for ids, frequency in Counter(map(tuple, group)).items():
            assert 0 < len(ids) < max_length
            probability, target = 1.0, [*ids, EOS][: max_length - 1]
            for position, row in enumerate(create_reference(model).log_probs(source, target)):
                choices = [*allowed_ids, EOS][: 2 + (position > 0)]
                probability *= (row[choices] / 2).softmax(0)[choices.index(target[position])].item()
            assert frequency / count == pytest.approx(probability, abs=0.04)


def run_reference_mask_predict(model, source, allowed_ids, search):
    offset = model.config.vocab_size
    length_log_probs = model.length_log_probs(source)[
        offset : offset + model.config.length_class_count
    ]
    lengths = 1 + length_log_probs[1:].argsort()
    n_best_list = []
    for length in lengths[-search.beam_size :].tolist():
        tokens, log_probs = [EOS] * (length + 1), [-math.inf] * length
        for iteration in range(search.iterations):
            count = length * (search.iterations - iteration) // search.iterations
            masked_indices = sorted(range(length), key=log_probs.__getitem__)[:count]
            masked = torch.tensor([index in masked_indices for index in range(length + 1)])
            rows = model.filled_log_probs("filler", source, tokens, masked)[:, allowed_ids]
            for index in masked_indices:
                tokens[index] = allowed_ids[rows[index].argmax()]
                log_probs[index] = rows[index].max().item()
        mean = (sum(log_probs) + length_log_probs[length].item()) / (length + 1)
        n_best_list.append((pytest.approx(mean, rel=1e-4), tokens[:-1]))
    return sorted(n_best_list, key=lambda entry: -entry[0].expected)[: search.n_best]


@pytest.mark.parametrize(
    "backend, iterations", [("cpu", 1), ("cpu", 4), ("reference", 10), ("cuda", 3)]
)
@torch.no_grad()
def test_mask_predict(backend, iterations):
    model, allowed_ids = factories.create_random_model(length_class_count=9).eval(), [2, 3, 4, 5, 6]
    sources = factories.create_sequences(5, np.random.default_rng(0))
    search = SearchConfig(
        3,
        0,
        EOS,
        create_mask(model, allowed_ids),
        Workspace(factories.CPU),
        n_best=2,
        iterations=iterations,
    )
    with default_backend(backend), cuda.enable_emulation():
        actual = model.search(model.encode(model.pack_source(sources)), sources.lengths, search)
    assert actual == [
        run_reference_mask_predict(create_reference(model), x, allowed_ids, search)
        for x in sources.tolist()
    ]


@torch.no_grad()
def test_mask_predict_with_a_torch_op_in_its_pass():
    model, allowed_ids = factories.create_random_model(length_class_count=9).eval(), [2, 3, 4, 5, 6]
    model.frozen_decoder = model.frozen_decoder._replace(output_scale=2.0)
    search = SearchConfig(2, 0, EOS, create_mask(model, allowed_ids), Workspace(factories.CPU))
    sources = factories.create_sequences(3, np.random.default_rng(0))
    encoding = model.encode(model.pack_source(sources))
    with default_backend("reference"):  # which never replays
        expected = model.search(encoding, sources.lengths, search)
    for _ in range(2):  # the second search is not inspected
        actual = model.search(encoding, sources.lengths, search)
        assert actual == [[(pytest.approx(s, rel=1e-4), ids)] for ((s, ids),) in expected]
