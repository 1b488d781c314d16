"""`train --source-text` and `--typed`."""

import json
from itertools import product
from string import ascii_lowercase

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import factories
from conmt_fast import api
from conmt_fast.config.options import DataOptions, TrainConfig
from conmt_fast.config.parsing import parse_keywords
from conmt_fast.data.source_text import select_sentences
from conmt_fast.pipeline import self_distillation, stages
from conmt_fast.pipeline.opening import preview_run
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.protected_spans import find_spans
from conmt_fast.training.collator import Perturber
from conmt_fast.training.losses import compute_distillation_loss

transformers = pytest.importorskip("transformers")
import pretrained_factories  # noqa: E402

SHORT = {"batch_tokens": 64, "precision": "fp32", "valid_every": 100}


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def source(texts, tmp_path):
    return write_lines(tmp_path / "log.de", (texts / "train.de").read_text().splitlines()[:20])


@pytest.fixture
def typed(texts, tmp_path):
    """Here `der` is always typed as `dä`."""
    clean = (texts / "train.de").read_text().splitlines()[20:40]
    lines = [line.replace("der ", "dä ").replace("Der ", "Dä ") for line in clean]
    return [write_lines(tmp_path / "typed.de", lines), write_lines(tmp_path / "clean.de", clean)]


@pytest.fixture
def toy_options(texts, source, tmp_path):
    directory = pretrained_factories.save("t5", tmp_path / "original", texts, lively=True)
    return {"pretrained": directory, "source_text": source, "source_prefix": "der ", **SHORT}


def read_weights(run):
    return load_file(RunDirectory(run).get_checkpoints("meta").final)


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_the_loss_is_the_kl_divergence_of_transformers(family, texts, source, tmp_path):
    directory = pretrained_factories.save(family, tmp_path / "original", texts, lively=True)
    run = tmp_path / "run"
    api.train(
        pretrained=directory, source_text=source, source_prefix="", out=run, max_steps=1, **SHORT
    )
    context = factories.open_context(RunDirectory(run))
    train, valid = self_distillation.load_distillation_data(context, context.plan["meta"])
    trainer = stages.create_trainer(context, context.plan["meta"], train, valid)
    [sample] = trainer.collator.split(np.arange(len(train.target_lengths)), 1, ("test",))
    batch = sample.build_batch(sample.compute_counts())
    actual = compute_distillation_loss(batch, trainer.optimizer.student)["loss"]

    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).double().eval()
    clean_sources = train.get_sources(np.arange(len(sample.x))).tolist()
    assert clean_sources != sample.x.tolist()
    total = 0.0
    for clean, perturbed, target in zip(
        clean_sources, sample.x.tolist(), sample.y.tolist(), strict=True
    ):
        teacher, student = (
            network(torch.tensor([ids]), labels=torch.tensor([target])).logits.log_softmax(-1)
            for ids in (clean, perturbed)
        )
        total += (teacher.exp() * (teacher - student)).sum().item()
    assert actual.item() == pytest.approx(total / len(sample.y.ids), rel=5e-3)


def test_only_the_encoder_s_layers_change_and_resuming_is_exact(
    toy_options, tmp_path, interrupted_at
):
    api.train(out=tmp_path / "whole", meta_steps=4, **toy_options)
    with interrupted_at(("meta", 2)):
        api.train(out=tmp_path / "resumed", meta_steps=4, **toy_options)
    api.train(out=tmp_path / "resumed", meta_steps=4, **toy_options)
    expected, actual = read_weights(tmp_path / "whole"), read_weights(tmp_path / "resumed")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    original = load_file(toy_options["pretrained"] / "model.safetensors")
    changed = {k for k, v in original.items() if not v.equal(actual.get(f"network.{k}", v))}
    assert changed == {name for name in original if name.startswith("encoder.")}


@pytest.mark.slow
def test_the_teacher_translates_each_sentence_once(toy_options, tmp_path, monkeypatch):
    translated, translate = [], self_distillation._translate

    def record_sources(teacher, sources):
        translated.extend(sources)
        return translate(teacher, sources)

    monkeypatch.setattr(self_distillation, "_translate", record_sources)
    api.train(out=tmp_path / "run", meta_steps=1, **toy_options)
    short_count = len(translated)
    api.train(
        out=tmp_path / "run",
        meta_steps=1000,
        patience=1,
        lr=None,
        **toy_options | {"valid_every": 1},
    )
    assert (
        short_count
        < len(translated)
        == len(set(toy_options["source_text"].read_text().splitlines()))
    )


def test_a_run_becomes_robust_to_its_users_typing(example_run, tmp_path):
    parent, _ = example_run
    clean = (parent / "example/train.de").read_text().splitlines()[:400]
    lines = [line.replace("e", "ä") for line in clean]
    typed = [
        write_lines(tmp_path / "t.de", lines[:150]),
        write_lines(tmp_path / "c.de", clean[:150]),
    ]
    options = {"source_text": write_lines(tmp_path / "log.de", clean[150:300]), "typed": typed}
    model = api.train(
        init=parent, out=tmp_path / "run", meta_steps=60, lr=0.02, valid_every=30, **options
    )
    original = api.load(parent)
    references = [original.translate(clean[300:])]
    before, after = (m.evaluate([lines[300:]], references).bleu for m in (original, model))
    assert after > before + 20
    assert RunDirectory(tmp_path / "run").read_metadata()["final_stage"] == "meta"
    kept = api.load(tmp_path / "run", checkpoint="original")
    assert kept.translate(clean[300:]) == references[0]

    # The corrector is a part of the trained model, wherever that is copied.
    capitals = [line.upper() for line in clean[300:310]]
    expected = model.translate(clean[300:310])
    assert kept.translate(capitals) != expected
    assert model.translate(capitals) == expected
    options["source_text"] = write_lines(tmp_path / "next.de", clean[:20])
    api.train(init=tmp_path / "run", out=tmp_path / "next", meta_steps=1, **options)
    assert api.load(tmp_path / "next", checkpoint="original").translate(capitals) == expected


def test_a_student_that_drifts_loses_to_the_original(example_run, source, tmp_path):
    api.train(init=example_run[0], source_text=source, out=tmp_path / "run", meta_steps=2, lr=0.5)
    assert RunDirectory(tmp_path / "run").read_metadata()["final_stage"] == "original"


def test_validation_pairs_replace_the_teacher_s(toy_options, tmp_path):
    valid = write_lines(tmp_path / "valid.tsv", ["der Mann\tthe man"])
    api.train(out=tmp_path / "run", valid=[valid], meta_steps=1, lora=2, **toy_options)
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert scores["original"]["chrf"] < 50
    assert not (tmp_path / "run/data/teacher-valid.txt").exists()


@pytest.mark.slow
def test_a_time_budget_sets_the_steps(toy_options):
    [options] = parse_keywords([TrainConfig], toy_options | {"time_budget": "100s"})
    assert preview_run(options).meta_steps > 100


def test_some_sentences_gain_a_protected_span_but_no_corrected_line_does(tmp_path):
    lines = [f"The {a} {b} sleeps." for a, b in product(ascii_lowercase, "abcde")]
    (path := tmp_path / "logs.en").write_text("\n".join(lines[30:]))
    options = DataOptions(source_text=str(path), source_lang="en")
    train, _ = select_sentences(options, lines[:30], [])
    assert set(train[:30]) == set(lines[:30])
    altered = [text for text in train if text not in lines]
    assert len(altered) == 90 // 16
    for text in altered:
        assert find_spans(text)
        words = text.split()
        assert any(" ".join(words[:i] + words[i + 1 :]) in lines for i in range(len(words)))


def test_lines_are_split_and_duplicates_are_dropped(tmp_path):
    lines = ["It is late. We go home.", "it is late", "", "12 345", "Thanks!", "We go home."]
    options = DataOptions(source_text=str(write_lines(tmp_path / "a.en", lines)))
    train, held_out = select_sentences(options, ["Corrected.", "Thanks!"], [])
    assert sorted(train[:2]) == ["Corrected.", "Thanks!"] and len(held_out) == 1
    assert sorted(train[2:] + held_out) == ["It is late.", "We go home."]


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"pretrained": None, "source_prefix": None}, "add --pretrained or --init"),
        ({"example": True}, "give either"),
        ({"method": "rdrop"}, "--method does not apply"),
        ({"base_steps": 5}, "--base-steps does not apply"),
        ({"source_lang": "en", "target_lang": "de"}, "in the target language"),
        ({"typed": ["one"]}, "two files"),
    ],
)
def test_conflicting_options_are_rejected(toy_options, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        api.train(out=tmp_path / "run", **toy_options | changes)


@pytest.mark.slow
def test_a_run_of_source_text_makes_no_paraphrases(toy_options, tmp_path, conmt):
    api.train(out=tmp_path / "run", meta_steps=1, **toy_options)
    assert "cannot make paraphrases" in conmt(f"augment {tmp_path}/run")
    assert conmt(f"train --config {tmp_path}/run/config.toml --out {tmp_path}/copy") is None


@pytest.mark.parametrize(
    "flags", ["--method nll", "--method rdrop --base-steps 0", "--sampler slips --base-steps 0"]
)
def test_every_kind_of_training_draws_the_typed_errors(
    flags, quick_train, typed, tmp_path, monkeypatch
):
    perturbed, perturb = [], Perturber.perturb_text

    def record_text(*arguments):
        perturbed.append(perturb(*arguments))
        return perturbed[-1]

    monkeypatch.setattr(Perturber, "perturb_text", record_text)
    quick_train(tmp_path / "run", "--typed", *typed, "--width", 32, *flags.split())
    assert any("dä " in text.lower() for text in perturbed)
    typed[0].write_text(typed[0].read_text().replace("ä", "ö"))
    with pytest.raises(UserError, match="other --typed data"):
        quick_train(tmp_path / "run", "--typed", *typed, "--width", 32, *flags.split())
