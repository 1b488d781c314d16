import math
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.config.defaults import CorpusSize, DefaultsContext, resolve_config
from conmt_fast.config.options import TrainConfig
from conmt_fast.training.methods import get_method

SMALL = CorpusSize(pair_count=40_000, target_tokens=409_600)  # 200 updates an epoch


def resolve(options, size):
    return resolve_config(options, DefaultsContext(size, get_method(options.method).defaults))


def summarize_stages(size=SMALL, **options):
    config = resolve(TrainConfig(device="cpu", **options), size)
    return (
        (config.base_steps, config.lr, config.dropout),
        (config.meta_steps, config.meta_lr, config.meta_dropout),
    )


def test_a_baseline_run_is_twice_as_long_and_ends_at_half_the_dropout():
    assert summarize_stages() == ((20_000, 0.007, 0.25), (5000, 0.0035, 0.125))
    summarize = partial(summarize_stages, method="nll", optimizer="adamw")
    assert summarize() == ((40_000, 0.004, 0.3), (1000, 0.001, 0.15))
    assert summarize(max_steps=400) == ((400, 0.004, 0.3), (10, 0.001, 0.15))
    assert summarize(meta_steps=7) == ((40_000, 0.004, 0.3), (7, 0.001, 0.15))


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ("muon", 0.25, "back-translation")),
        ({"max_steps": 50}, ("muon", 0.25, "back-translation")),
        ({"base_steps": 400}, ("muon", 0.05, "slips")),
        ({"base_steps": 8000}, ("muon", 0.16, "slips")),
        ({"base_steps": 4000, "accumulate": 2}, ("muon", 0.16, "slips")),
        ({"base_steps": 400, "reverse_steps": 10}, ("muon", 0.05, "back-translation")),
        ({"base_steps": 400, "slip_rate": 0.0}, ("muon", 0.05, "back-translation")),
        ({"base_steps": 400, "arch": "base"}, ("muon", 0.3, "slips")),
        ({"pretrained": "t5"}, ("adamw", 0.1, "slips")),
    ],
)
def test_the_dropout_and_the_sampler_follow_the_schedule(options, expected):
    config = resolve(TrainConfig(device="cpu", **options), SMALL)
    assert (config.optimizer, config.dropout, config.sampler) == expected


def test_nll_with_init_gets_the_same_stage_2_as_other_methods():
    assert summarize_stages(method="nll", init="run") == summarize_stages(
        method="rdrop", init="run"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.1},
        {"meta_dropout": 0.3},
        {"pretrained": "t5"},
        {"size": CorpusSize(10**6, 10**7)},
    ],
)
def test_a_baseline_stage_2_with_unchanged_dropout_is_skipped(options):
    assert summarize_stages(method="nll", **options)[1][0] == 0


@given(st.integers(1, 10**7), st.sampled_from(["nll", "caml"]), st.none() | st.integers(1, 10**5))
def test_resolution_is_idempotent_and_respects_max_steps(pair_count, method, max_steps):
    size = CorpusSize(pair_count, 12 * pair_count)
    config = resolve(TrainConfig(device="cpu", method=method, max_steps=max_steps), size)
    assert resolve(config.to_options(), size) == config
    assert config.meta_steps <= config.base_steps <= (max_steps or config.base_steps)
    unlimited = resolve(TrainConfig(device="cpu", method=method), size)
    assert config.meta_steps <= unlimited.meta_steps


@pytest.mark.parametrize(
    "device, pair_count, expected",
    [
        ("cuda", 40_000, ("tiny", None, 0.007, 0.4, 4)),
        ("cuda", 129_391, ("base", 256, 0.002, math.inf, 8)),
        ("cuda", 4_500_000, ("base", None, 0.001, math.inf, 6)),
        ("cpu", 129_391, ("tiny", None, 0.007, math.inf, 8)),
    ],
)
def test_the_model_and_the_filter_follow_the_corpus(device, pair_count, expected):
    config = resolve(TrainConfig(device=device), CorpusSize(pair_count, 11 * pair_count))
    actual = config.arch, config.width, config.lr, config.tolerance, config.pool_size
    assert actual == expected


def test_without_stage_1_the_second_takes_its_length_and_rate():
    assert summarize_stages(base_steps=0) == (
        (0, 0.007, 0.25),
        (20_000, 0.007, pytest.approx(0.25 * 2 / 3)),
    )
    assert summarize_stages(pretrained="t5") == ((0, 0.0001, 0.1), (800, 0.0001, 0.1))
