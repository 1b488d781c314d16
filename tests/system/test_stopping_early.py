"""Short runs, lowered step counts, and --init from an unfinished run."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import factories
from conmt_fast import augment
from conmt_fast.data.mixture import CorpusMixture
from conmt_fast.pipeline.run_directory import RunDirectory

SMALL = ["--width", 32, "--device", "cpu"]


def get_last_step(metrics, stage):
    return max((entry["step"] for entry in metrics if entry["stage"] == stage), default=0)


def test_paraphrases_are_generated_only_for_the_pairs_that_are_read(
    quick_train, texts, tmp_path, monkeypatch, capsys
):
    requested, read_indices = [], set()

    def uppercase(sources, targets, counts, rng):
        requested.extend(sources)
        return [[source.upper()] for source in sources]

    get_paraphrases = CorpusMixture.get_paraphrases

    def record_indices(mixture, indices, *draws, **keywords):
        read_indices.update(indices.tolist())
        return get_paraphrases(mixture, indices, *draws, **keywords)

    def decode_read_sources():
        run = RunDirectory(tmp_path / "run")
        dataset = factories.open_dataset(run)
        return sorted(dataset.tokenizer.decode(dataset.train.source[sorted(read_indices)].tolist()))

    monkeypatch.setitem(sys.modules, "custom_sampler", SimpleNamespace(uppercase=uppercase))
    monkeypatch.setattr(CorpusMixture, "get_paraphrases", record_indices)
    flags = [*SMALL, "--sampler", "custom_sampler:uppercase", "--pool-size", 1, "--base-steps", 2]
    flags += ["--copy-share", 0]
    quick_train(tmp_path / "run", *flags, "--meta-steps", 2)
    assert sorted(requested) == decode_read_sources()
    assert f"the {len(requested)} pairs, of 108, that are read" in capsys.readouterr().err
    first_count = len(requested)
    quick_train(tmp_path / "run", *flags, "--meta-steps", 5)
    assert sorted(requested) == decode_read_sources()  # none twice
    assert 0 < first_count < len(requested) < 30


@pytest.mark.slow
def test_augment_writes_the_paraphrases_that_a_short_run_omitted(quick_train, tmp_path):
    def read_groups(path):
        return list(map(json.loads, path.read_text().splitlines()))

    run = tmp_path / "run"
    quick_train(run, *SMALL, "--max-steps", 2, "--pool-size", 1, "--candidates", 1)
    before = read_groups(run / "equivalents.jsonl")
    augment.main([str(run), "--output", str(tmp_path / "all.jsonl")])
    after = read_groups(tmp_path / "all.jsonl")
    assert 0 < sum(map(bool, before)) < sum(map(bool, after)) == 108
    assert all(old == new for old, new in zip(before, after, strict=True) if old)


@pytest.fixture
def stopped_run(quick_train, interrupted_at, tmp_path):
    """Return a run that was stopped after 3 of 1,000 updates, and its flags."""
    flags = [*SMALL, "--method", "rdrop", "--max-steps", 1000]
    with interrupted_at(("base", 3)):
        quick_train(tmp_path / "run", *flags)
    return RunDirectory(tmp_path / "run"), flags


@pytest.mark.parametrize("max_steps, expected_steps", [(2, 3), (5, 5)])
def test_a_stages_steps_may_be_lowered(quick_train, stopped_run, max_steps, expected_steps):
    run, flags = stopped_run
    metrics = quick_train(run.path, *flags, "--max-steps", max_steps)
    assert (get_last_step(metrics, "base"), get_last_step(metrics, "meta")) == (
        expected_steps,
        max_steps,
    )
    assert run.read_config().base_steps == expected_steps
    last = load_file(run.get_checkpoints("base").last)
    assert all(
        torch.equal(last[name], w)
        for name, w in load_file(run.get_checkpoints("base").final).items()
    )
    assert quick_train(run.path, *flags, "--max-steps", max_steps) == metrics


def test_init_takes_the_latest_checkpoint_of_an_unfinished_run(quick_train, stopped_run, tmp_path):
    parent, flags = stopped_run
    metrics = quick_train(tmp_path / "child", *flags, "--init", parent.path, "--max-steps", 2)
    assert (get_last_step(metrics, "base"), get_last_step(metrics, "meta")) == (0, 2)
    start = load_file(RunDirectory(tmp_path / "child").get_checkpoints("base").final)
    assert all(
        torch.equal(start[name], w)
        for name, w in load_file(parent.get_checkpoints("base").last).items()
    )

    shutil.rmtree(tmp_path / "child/checkpoints")  # its final model serves as well
    flags += ["--init", tmp_path / "child", "--meta-steps", 1]
    quick_train(tmp_path / "next", *flags)
    model = (tmp_path / "child/model.safetensors").read_bytes()
    assert RunDirectory(tmp_path / "next").get_checkpoints("base").final.read_bytes() == model
