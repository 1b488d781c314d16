"""Each extension point takes one new module and one entry in config/registry.py."""

import sys
from textwrap import dedent

import pytest
import torch
from safetensors.torch import load_file

import factories
from conmt_fast import api
from conmt_fast.config import registry
from conmt_fast.config.options import SearchOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.pipeline.run_directory import RunDirectory
from reference import compute_relative_error

SMALL = ["--width", 32, "--device", "cpu", "--precision", "fp32", "--max-steps", 2]


@pytest.fixture
def write_extension(tmp_path, monkeypatch):
    """Return a function that makes its argument the source of the module `extension`."""

    def write_module(source):
        (tmp_path / "extension.py").write_text(dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    yield write_module
    sys.modules.pop("extension", None)


def test_a_stage_plan(write_extension, quick_train, interrupted_at, tmp_path, monkeypatch):
    write_extension("""
        from dataclasses import replace

        from conmt_fast.pipeline.plan import plan_two_stages

        def plan_decoder_tuning(config):
            *earlier, meta = plan_two_stages(config)
            decoder = replace(
                meta,
                name="decoder",
                title="decoder only",
                steps_option=None,
                initial_stage="meta",
                trainable="^decoder[.]",
                dependencies=("meta",),
            )
            return [*earlier, meta, decoder]
    """)
    monkeypatch.setattr(registry, "PLANS", ["extension:plan_decoder_tuning", *registry.PLANS])
    run, flags = RunDirectory(tmp_path / "run"), [*SMALL, "--pool-size", 1, "--candidates", 1]
    with interrupted_at(("decoder", 1)):
        quick_train(run.path, *flags)
    assert len(api.load(run.path).translate(["der Mann"])) == 1  # from the stage's checkpoint
    metrics = quick_train(run.path, *flags)

    stages = list(dict.fromkeys(entry["stage"] for entry in metrics))
    assert stages == ["base", "reverse", "meta", "decoder"]
    assert "decoder only" in run.scores.read_text()
    before, after = (load_file(run.get_checkpoints(name).final) for name in ("meta", "decoder"))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("decoder.")}
    assert set() < changed < before.keys()
    assert len(api.load(run.path).translate(["der Mann"])) == 1


def test_a_method(write_extension, quick_train, tmp_path, monkeypatch):
    write_extension("""
        from conmt_fast.training.losses import compute_nll_loss
        from conmt_fast.training.methods import Method

        def backward_squared_nll(optimizer, batch, config):
            def compute_loss(student):
                nll = compute_nll_loss(batch.x, batch, config.label_smoothing, student)["loss"]
                return {"loss": nll**2, "L_N": nll}

            optimizer.backward(compute_loss)

        SQUARED_NLL = Method(backward_squared_nll)
    """)
    monkeypatch.setitem(registry.METHODS, "squared-nll", "extension:SQUARED_NLL")
    metrics = quick_train(tmp_path / "run", *SMALL, "--method", "squared-nll", "--log-every", 1)
    updates = [entry for entry in metrics if entry["stage"] == "meta" and "loss" in entry]
    assert len(updates) == 2
    for entry in updates:
        assert entry["loss"] == pytest.approx(entry["L_N"] ** 2, rel=1e-5)
        assert entry["L_N"] > 2 and entry["grad_norm"] > 0


def test_an_optimizer(write_extension, quick_train, tmp_path, monkeypatch):
    write_extension("""
        import torch

        from conmt_fast.training.optimizers import Optimizer

        class SignSGD(Optimizer):
            def __init__(self, options, layout, weights):
                super().__init__(options, layout, weights)
                self.state = {"sign_steps": weights.master.new_zeros(())}

            def step(self, grads, lr, grad_scale):
                norm = grads.norm() / grad_scale
                self.weights.master.sub_(torch.where(norm.isfinite(), lr * grads.sign(), 0))
                self.weights.working.copy_(self.weights.master)
                self.state["sign_steps"].add_(norm.isfinite())
                grads.zero_()
                return norm
    """)
    monkeypatch.setitem(registry.OPTIMIZERS, "sign-sgd", "extension:SignSGD")
    flags = ["--optimizer", "sign-sgd", "--method", "nll", "--meta-steps", 0, "--save-every", 1]
    metrics = quick_train(tmp_path / "run", *SMALL, *flags)
    files = RunDirectory(tmp_path / "run").get_checkpoints("base")
    assert load_file(files.get_optimizer_state(2))["sign_steps"] == 2
    before, after = load_file(files.previous), load_file(files.last)
    distances = torch.cat([(after[name] - before[name]).flatten().abs() for name in before])
    nonzero = distances[distances > 0]
    assert len(nonzero) > 0.9 * len(distances)
    assert torch.allclose(nonzero, torch.tensor(metrics[-2]["lr"]), rtol=1e-3)


def test_a_pretrained_family(write_extension, quick_train, texts, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    import pretrained_factories

    write_extension("""
        from conmt_fast.models.families import Family, map_bart_stack

        BART = Family(map_bart_stack, "BartLoader")
    """)
    directory = pretrained_factories.save("bart", tmp_path / "model", texts)
    run = RunDirectory(tmp_path / "run")
    (tmp_path / "valid.tsv").write_text("der Mann\tthe man")
    flags = ["--pretrained", directory, "--valid", tmp_path / "valid.tsv", "--method", "nll"]
    flags += ["--meta-steps", 0, "--max-steps", 2, "--lr", 0.001, "--precision", "fp32"]
    with pytest.raises(api.UserError, match="is a bart"):
        quick_train(run.path, *flags, vocab_size=None)
    monkeypatch.setitem(registry.FAMILIES, "bart", "extension:BART")
    quick_train(run.path, *flags, vocab_size=None)

    weights = run.get_checkpoints("base").final
    translator = factories.open_context(run).load_translator(SearchOptions(), weights)
    model = translator.model
    source, target = translator.tokenizer.encode(["der Mann"]), [[9, 5, 7, 0]]
    encoding = model.encode(model.pack_source(PackedSequences.from_lists(source)))
    hidden_states = model.decode(encoding, model.pack_target(PackedSequences.from_lists(target)))
    actual = model.project_output(hidden_states)[: len(target[0])]
    inputs = {"input_ids": torch.tensor(source), "labels": torch.tensor(target)}
    assert isinstance(model.network, transformers.BartForConditionalGeneration)
    assert compute_relative_error(actual, model.network(**inputs).logits[0]) < 1e-5
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    assert compute_relative_error(actual, original(**inputs).logits[0]) > 1e-3
