"""`--time-budget`, on a simulated clock."""

from types import SimpleNamespace

import pytest

from conmt_fast import api
from conmt_fast.pipeline import opening, time_budget
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    """An update takes `clock.update_seconds`, and three times that in stage 2."""
    clock = SimpleNamespace(now=0.0, update_seconds=100.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    update = Trainer.update

    def update_and_advance(trainer, step):
        clock.now += clock.update_seconds * (3 if trainer.stage.name == "meta" else 1)
        return update(trainer, step)

    monkeypatch.setattr(Trainer, "update", update_and_advance)
    monkeypatch.setattr(time_budget, "_SEARCH_COST", 0)
    for module in (opening, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def train(texts, shallow_model):
    files = [texts / "train.de", texts / "train.en"]
    common = {
        "width": 32,
        "vocab_size": 200,
        "batch_tokens": 64,
        "max_length": 40,
        "copy_share": 0,
        "device": "cpu",
    }

    def train_run(out, **options):
        api.train(train=files, out=out, **common | options)
        return RunDirectory(out).read_config()

    return train_run


@pytest.mark.parametrize(
    "options", [{"sampler": "back-translation"}, {"base_steps": 5}, {"base_steps": 0}]
)
def test_a_run_fills_its_budget(clock, train, tmp_path, options):
    config = train(tmp_path / "run", time_budget="2h", **options)
    assert 7200 - 500 <= clock.now <= 7200
    assert config.base_steps == options.get("base_steps", config.base_steps)


def test_a_run_resumes_on_its_plan_at_another_speed(clock, train, tmp_path, interrupted_at):
    options = {
        "time_budget": "2h",
        "optimizer": "muon",
        "meta_start": "continue",
        "sampler": "slips",
    }
    expected = train(tmp_path / "uninterrupted", **options)
    for position in (("base", 6), ("meta", 5)):
        with interrupted_at(position):
            train(tmp_path / "resumed", **options)
        clock.update_seconds /= 5
    assert train(tmp_path / "resumed", **options) == expected
    paths = (
        tmp_path / name / "checkpoints/meta/final.safetensors"
        for name in ("resumed", "uninterrupted")
    )
    assert len({path.read_bytes() for path in paths}) == 1
    # One linear schedule spans both stages.
    rates = [e["lr"] for e in RunDirectory(tmp_path / "resumed").read_metrics() if "lr" in e]
    decay_steps = expected.base_steps + expected.meta_steps + 1 - expected.warmup
    assert rates[-1] == pytest.approx(expected.lr / decay_steps)


def test_a_budget_that_is_too_short_raises(clock, train, tmp_path):
    with pytest.raises(UserError, match=r"too short.* about \d+ s"):
        train(tmp_path / "run", time_budget="10m")


@pytest.mark.parametrize(
    "text, seconds",
    [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("1.5 Hours", 5400), ("2d", 172800)],
)
def test_durations(text, seconds):
    assert time_budget.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "1h30", "5ms", "1,5h"])
def test_invalid_durations_raise(text):
    with pytest.raises(UserError, match="--time-budget"):
        time_budget.parse_duration(text)
