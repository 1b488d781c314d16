"""Starting, stopping and resuming runs."""

import gzip
import itertools
import json
import shutil
import signal
import tomllib

import pytest
import torch
from safetensors.torch import load_file

import factories
from conmt_fast import api, augment, train, translate
from conmt_fast.pipeline import validation
from conmt_fast.pipeline.paraphrases import create_pool_builder
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.meta_optimizer import MetaOptimizer
from conmt_fast.training.trainer import Trainer


def list_losses(metrics):
    return [(e["stage"], e["step"], e.get("loss"), e.get("valid_loss")) for e in metrics]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_stopped_in_every_stage_equals_an_uninterrupted_one(
    quick_train, tmp_path, monkeypatch, capsys, precision
):
    flags = ["--precision", precision, "--save-every", 3, "--log-every", 1, "--accumulate", 2]
    flags += ["--device", "cpu", "--width", 32]
    expected = quick_train(tmp_path / "uninterrupted", *flags)

    update, stops = Trainer.update, {("base", 2), ("base", 4), ("reverse", 6), ("meta", 4)}

    def update_or_interrupt(trainer, step):
        if (trainer.stage.name, step) in stops:
            stops.remove((trainer.stage.name, step))
            if step == 4:  # it saves at once; at the other steps, the work since a save is lost
                signal.raise_signal(signal.SIGTERM)
            else:
                raise KeyboardInterrupt
        return update(trainer, step)

    monkeypatch.setattr(Trainer, "update", update_or_interrupt)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            quick_train(tmp_path / "resumed", *flags)
    (tmp_path / "in").write_text("ein Auto\n")
    translate.main(
        [str(tmp_path / "resumed"), f"--input={tmp_path}/in", f"--output={tmp_path}/out"]
    )
    assert (tmp_path / "out").read_text().count("\n") == 1

    assert list_losses(quick_train(tmp_path / "resumed", *flags)) == list_losses(expected)
    for name in ("model.safetensors", "equivalents.jsonl"):
        assert (tmp_path / "resumed" / name).read_bytes() == (
            tmp_path / "uninterrupted" / name
        ).read_bytes()
    capsys.readouterr()
    assert list_losses(quick_train(tmp_path / "resumed", *flags)) == list_losses(expected)
    assert "has finished" in capsys.readouterr().err


def test_resuming_with_changed_options_or_data_raises(quick_train, texts, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(UserError, match="cannot hold"):  # with nothing trained, anything may change
        quick_train(run, "--vocab-size", 8)
    quick_train(run, "--method", "nll")
    with pytest.raises(UserError, match="--seed 1, not 2"):
        quick_train(run, "--method", "nll", "--seed", 2)
    with pytest.raises(UserError, match="other --train data"):
        quick_train(run, "--method", "nll", files=[texts / "train.en", texts / "train.de"])
    moved = [shutil.copy(texts / name, tmp_path) for name in ("train.de", "train.en")]
    quick_train(run, "--method", "nll", "--save-every", 5, files=moved)
    with RunDirectory(run).acquire_lock(), pytest.raises(UserError, match="another job"):
        quick_train(run, "--method", "nll")


def test_init_and_a_full_pool_skip_stage_1_and_the_reverse_model(quick_train, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    metrics = quick_train(first, "--method", "nll", "--meta-steps", 0, "--width", 32)
    assert {e["stage"] for e in metrics} == {"base"}
    augment.main([str(first), "--output", str(tmp_path / "e.jsonl")])
    metrics = quick_train(second, "--init", first, "--equivalents", tmp_path / "e.jsonl")
    assert {e["stage"] for e in metrics} == {"meta"}
    before, after = map(
        load_file, [first / "model.safetensors", RunDirectory(second).get_checkpoints("meta").final]
    )
    assert before.keys() == after.keys()
    assert 0 < (before["embedding"] - after["embedding"]).norm() < 0.1 * before["embedding"].norm()


def test_paraphrases_stay_aligned_when_pairs_are_dropped(quick_train, texts, tmp_path, capsys):
    sources = (texts / "train.de").read_text().splitlines()
    sources[3], sources[5] = "", "sehr " * 300
    (tmp_path / "train.de").write_text("\n".join(sources))
    flags = ["--equivalents", texts / "train.equivalents.jsonl", "--pool-size", 1]
    run = tmp_path / "run"
    quick_train(run, *flags, files=[tmp_path / "train.de", texts / "train.en"])
    assert "dropped 1 blank and 1 over 256" in capsys.readouterr().err

    builder = create_pool_builder(factories.open_context(RunDirectory(run)))
    given = map(json.loads, (texts / "train.equivalents.jsonl").read_text().splitlines())
    paraphrase_by_source = {
        source: paraphrases[0] for source, paraphrases in zip(sources, given, strict=True)
    }
    pool = builder.load_encoded(run / "equivalents.jsonl")
    kept, pooled = (
        builder.dataset.tokenizer.decode(s.tolist())
        for s in (builder.dataset.train.source, pool.sentences)
    )
    assert pooled == [paraphrase_by_source[source] for source in kept]
    held_out = [line.split("\t")[0] for line in (run / "data/valid.tsv").read_text().splitlines()]
    assert sorted([*kept, *held_out, "", sources[5]]) == sorted(sources)


def test_early_stopping_and_averaging(quick_train, tmp_path, monkeypatch):
    # The first loss, five validations, then the averages of the best one, two and three snapshots.
    scripted_losses = iter([6.0, 5.0, 3.0, 2.0, 2.5, 4.0, 2.0, 1.5, 1.8])
    monkeypatch.setattr(Trainer, "validate", lambda trainer: next(scripted_losses))
    # A tie selects the average.
    monkeypatch.setattr(validation, "score_checkpoint", lambda context, weights: (0.0, 0.0))
    flags = ["--method", "nll", "--meta-steps", 0, "--valid-every", 1]
    assert quick_train(tmp_path, *flags, "--patience", 2, "--average", 3)[-1]["step"] == 5
    snapshots = {p.name: load_file(p) for p in tmp_path.glob("checkpoints/base/step-*")}
    assert sorted(snapshots) == [f"step-{step}.safetensors" for step in (2, 3, 4)]
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        mean = (snapshots["step-3.safetensors"][name] + snapshots["step-4.safetensors"][name]) / 2
        assert torch.equal(tensor, mean)


@pytest.mark.parametrize("zero_last_weights", [False, True])
def test_when_the_validation_loss_rises_the_better_translator_is_kept(
    quick_train, tmp_path, monkeypatch, zero_last_weights
):
    rising_losses, update = itertools.count(1.0), Trainer.update

    def update_and_zero(trainer, step):
        metrics = update(trainer, step)
        if zero_last_weights and step == 60:
            weights = trainer.optimizer.get_weights()
            trainer.optimizer.load_weights({name: 0 * w for name, w in weights.items()})
        return metrics

    monkeypatch.setattr(Trainer, "validate", lambda trainer: next(rising_losses))
    monkeypatch.setattr(Trainer, "update", update_and_zero)
    first = 50 if zero_last_weights else 1
    flags = ["--method", "nll", "--meta-steps", 0, "--max-steps", 60, "--average", 1]
    quick_train(tmp_path, *flags, "--valid-every", first, "--batch-tokens", 128, "--width", 64)
    directory = tmp_path / "checkpoints/base"
    expected = load_file(
        directory / ("step-50.safetensors" if zero_last_weights else "last.safetensors")
    )
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(tensor, expected[name])
    assert not (directory / "average.safetensors").exists()


def test_a_diverging_run_stops_with_advice(quick_train, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*lower --lr"):
        quick_train(tmp_path, "--lr", 1e30)


BASELINE = ["--method", "nll", "--meta-steps", 0, "--width", 32, "--device", "cpu"]


@pytest.mark.parametrize("name", ["last", "optimizer-4"])
@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:900], lambda b: b[:-5] + bytes([b[-5] ^ 1]) + b[-4:]]
)
def test_a_corrupt_checkpoint_is_named_and_resuming_uses_the_previous_one(
    quick_train, tmp_path, interrupted_at, capsys, name, corrupt
):
    flags, run = [*BASELINE, "--save-every", 1], tmp_path / "run"
    quick_train(tmp_path / "uninterrupted", *flags)
    with interrupted_at(("base", 4)):
        quick_train(run, *flags)
    kept = {path.stem for path in run.glob("checkpoints/base/*")}
    assert kept == {"last", "previous", "optimizer-3", "optimizer-4"}
    path = run / f"checkpoints/base/{name}.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    if name == "last":  # only resuming falls back to the previous checkpoint
        with pytest.raises(UserError, match=r"last\.safetensors is missing or corrupt"):
            api.load(run)
        with pytest.raises(UserError, match=r"last\.safetensors is missing or corrupt"):
            quick_train(tmp_path / "child", *flags, "--init", run)
    else:
        assert api.load(run).translate(["ein Auto"]) != [""]
    quick_train(run, *flags)
    assert f"{path} is corrupt; resuming from step 3" in capsys.readouterr().err
    assert (run / "model.safetensors").read_bytes() == (
        tmp_path / "uninterrupted/model.safetensors"
    ).read_bytes()


def test_raising_the_steps_extends_a_run_and_keeps_its_old_results(quick_train, tmp_path):
    flags = ["--schedule", "inverse-sqrt", "--warmup", 2, "--average", 1]
    flags += ["--width", 32, "--device", "cpu"]
    uninterrupted, run = tmp_path / "uninterrupted", tmp_path / "run"
    quick_train(uninterrupted, *flags)
    quick_train(run, *flags, "--max-steps", 3)
    short_run_weights = (run / "model.safetensors").read_bytes()
    quick_train(run, *flags, "--max-steps", 2, "--meta-steps", 1)  # too late to stop early
    assert (run / "model.safetensors").read_bytes() == short_run_weights
    metrics = quick_train(run, *flags)
    assert [e["step"] for e in metrics if e["stage"] == "base" and "loss" in e] == [3, 6]
    assert (run / "superseded/1/model.safetensors").read_bytes() == short_run_weights
    actual, expected = (
        load_file(RunDirectory(r).get_checkpoints("base").last) for r in (run, uninterrupted)
    )
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    assert metrics[-1]["step"] == 6


def test_running_out_of_memory_names_flags_that_fit_and_resume(quick_train, tmp_path, monkeypatch):
    backward_at, calls = MetaOptimizer._backward_at, iter(range(10**6))

    def backward_with_memory_limit(optimizer, student, loss):
        (x, *_) = loss.args
        if len(x.ids) > 200 and next(calls) >= 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return backward_at(optimizer, student, loss)

    monkeypatch.setattr(MetaOptimizer, "_backward_at", backward_with_memory_limit)
    flags = [*BASELINE, "--save-every", 1, "--batch-tokens", 512]
    flags += ["--copy-share", 0, "--no-case-marks"]
    with pytest.raises(UserError, match="out of memory; add --batch-tokens 128 --accumulate 4"):
        quick_train(tmp_path, *flags)
    with pytest.raises(UserError, match="× ranks at 512"):
        quick_train(tmp_path, *flags, "--batch-tokens", 128)
    assert quick_train(tmp_path, *flags, "--batch-tokens", 128, "--accumulate", 4)[-1]["step"] == 6


def test_a_collapsing_loss_scale_stops_with_advice(quick_train, tmp_path, monkeypatch):
    step = MetaOptimizer.step
    monkeypatch.setattr(
        MetaOptimizer, "step", lambda self: (self.grads.fill_(torch.inf), step(self))[1]
    )
    with pytest.raises(UserError, match="resume with --precision fp32"):
        quick_train(tmp_path, *BASELINE, "--precision", "fp16", "--max-steps", 60)


@pytest.mark.parametrize("best_stage", ["base", "meta"])
def test_the_final_model_is_the_chosen_stage(
    quick_train, tmp_path, monkeypatch, capsys, best_stage
):
    monkeypatch.setattr(validation, "select_best_stage", lambda stages: best_stage)
    quick_train(tmp_path, "--method", "rdrop", "--width", 32)
    expected = RunDirectory(tmp_path).get_checkpoints(best_stage).final.read_bytes()
    assert (tmp_path / "model.safetensors").read_bytes() == expected
    assert ("the final model is stage 1" in capsys.readouterr().out) == (best_stage == "base")


def test_stage_2_can_continue_the_optimizer_state_and_schedule_of_stage_1(quick_train, tmp_path):
    flags = ["--schedule", "inverse-sqrt", "--warmup", 3, "--lr", 0.001, "--meta-start", "continue"]
    metrics = quick_train(tmp_path, "--method", "nll", "--width", 32, *flags)
    assert metrics[-2]["lr"] == pytest.approx(0.001 * (3 / 12) ** 0.5)
    state = load_file(tmp_path / "checkpoints/meta/optimizer-6.safetensors")
    assert set(state["adam_steps"].tolist()) == {12}


def test_a_custom_sampler_generates_the_paraphrases(quick_train, texts, tmp_path, monkeypatch):
    code = (
        "def uppercase(sources, targets, counts, rng):\n    return [[s.upper()] for s in sources]\n"
    )
    (tmp_path / "custom_sampler.py").write_text(
        code + "def return_strings(*_):\n    return ['text']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run, flags = tmp_path / "run", ["--pool-size", 2, "--width", 32, "--batch-tokens", 1024]
    assert {
        e["stage"] for e in quick_train(run, "--sampler", "custom_sampler:uppercase", *flags)
    } == {
        "base",
        "meta",
    }
    generated = map(json.loads, (run / "equivalents.jsonl").read_text().splitlines())
    pairs = [
        p
        for p in zip((texts / "train.de").read_text().splitlines(), generated, strict=True)
        if p[1]
    ]
    assert len(pairs) == 108
    assert all(paraphrases == [source.upper(), source] for source, paraphrases in pairs)
    with pytest.raises(UserError, match="names the code custom_sampler:uppercase"):
        augment.main([str(run), "--pool-size", "3"])
    with pytest.raises(UserError, match="must return a list of strings"):
        augment.main([str(run), "--sampler", "custom_sampler:return_strings"])


def test_print_config_is_what_a_run_resolves(quick_train, texts, tmp_path, capsys):
    files = [str(texts / "train.de"), str(texts / "train.en")]
    flags = ["--train", *files, "--out", str(tmp_path / "run"), "--max-steps=1", "--method=nll"]
    train.main([*flags, "--print-config"])
    output = capsys.readouterr().out
    assert output.startswith("# stage base: 1 updates of nll\n")
    printed = tomllib.loads(output)
    assert not (tmp_path / "run").exists()
    train.main(flags)
    stored = tomllib.loads((tmp_path / "run/config.toml").read_text())
    job_options = dict.fromkeys(["device", "precision", "kernels"], "auto")
    assert printed == stored | job_options | {"out": str(tmp_path / "run")}


def test_tensorboard_has_the_metrics(quick_train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    metrics = quick_train(tmp_path, *BASELINE, "--tensorboard", "--log-every", 2)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard/base")).Reload().Scalars("loss")
    expected = [(e["step"], pytest.approx(e["loss"])) for e in metrics if "loss" in e]
    assert [(event.step, event.value) for event in logged] == expected


@pytest.mark.slow
def test_gzip_bom_crlf_and_blank_rows_do_not_change_training(quick_train, texts, tmp_path):
    names = "train.de", "train.en", "train.equivalents.jsonl"
    sources, targets, paraphrases = ((texts / name).read_text().splitlines() for name in names)
    rows = ["de\ten", *(f"{s} \t{t}\t" for s, t in zip(sources, targets, strict=True)), "", "\t"]
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress("\r\n".join(rows).encode("utf-8-sig")))
    flags = ["--width", 32, "--pool-size", 1, "--device", "cpu", "--equivalents"]
    expected = list_losses(quick_train(tmp_path / "clean", *flags, texts / names[2]))
    for blank_count in (0, 5):
        (tmp_path / "e").write_text(
            "\r\n".join(paraphrases + [""] * blank_count), encoding="utf-8-sig"
        )
        actual = quick_train(
            tmp_path / str(blank_count), *flags, tmp_path / "e", files=[tmp_path / "a.tsv.gz"]
        )
        assert list_losses(actual) == expected
