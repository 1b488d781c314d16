"""Pretrained models: translation, evaluation, distillation and fine-tuning."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import factories
from conmt_fast import api
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.mixture import CorpusMixture, WeightedCorpus
from conmt_fast.models.pretrained import PretrainedModel
from conmt_fast.models.pretrained_files import load_network
from conmt_fast.pipeline import validation
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.training import methods
from conmt_fast.training.batch import BatchRequirements
from conmt_fast.training.collator import Collator, MicroBatchSample
from conmt_fast.training.losses import Student
from reference import compute_relative_error

transformers = pytest.importorskip("transformers")
import pretrained_factories  # noqa: E402

SENTENCES = ["A man in a blue shirt is standing on a ladder.", "Two dogs play in the snow."]
DE_EN = {"source_lang": "de", "target_lang": "en", "precision": "fp32"}


@pytest.fixture
def corpus_options(texts, tmp_path):
    for side in ("de", "en"):
        lines = (texts / f"train.{side}").read_text().splitlines()[:8]
        (tmp_path / f"a.{side}").write_text("\n".join(lines))
    (tmp_path / "valid.tsv").write_text("der Mann\tthe man")
    return {"train": [tmp_path / "a.de", tmp_path / "a.en"], "valid": [tmp_path / "valid.tsv"]}


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_hub_model_gives_the_greedy_output_of_transformers(name, hub_model, conmt, tmp_path):
    (tmp_path / "in").write_text("\n".join(SENTENCES))
    flags = f"--input {tmp_path}/in --output {tmp_path}/out --beam 1 --precision fp32"
    assert "needs its task" in conmt(f"translate {hub_model(name)} {flags}")
    assert conmt(f"translate {name} --source-lang en --target-lang de {flags}") is None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"translate English to German: {text}" for text in SENTENCES]
    ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=60, num_beams=1
    )
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert (tmp_path / "out").read_text().splitlines() == expected


def test_a_pretrained_model_is_evaluated_and_serves_as_baseline_and_teacher(
    texts, corpus_options, tmp_path, conmt, capsys
):
    directory = pretrained_factories.save("nllb", tmp_path / "m", texts, lively=True)
    run = tmp_path / "run"
    api.train(out=run, distil=directory, method="nll", max_steps=1, width=32, **corpus_options)
    sources = (tmp_path / "a.de").read_text().splitlines()
    expected = api.load(directory, source_lang="de", target_lang="en").translate(sources)
    assert (run / "data/distilled.txt").read_text().splitlines() == expected

    (tmp_path / "test.de").write_text("der Mann")
    (tmp_path / "test.en").write_text("the man")
    files = f"--source {tmp_path}/test.de --reference {tmp_path}/test.en --beam 1"
    capsys.readouterr()
    assert conmt(f"evaluate {directory} --baseline {directory} --stress --json {files}") is None
    result = json.loads(capsys.readouterr().out)
    for name, row in result["stress"].items():
        assert set(row.pop("differences").values()) == {0}
        assert set(row.pop("p_values").values()) == {1}
        assert row == result["baseline"]["stress"][name]
    assert result["stress"]["typo"]["sentences"] == 1


def test_a_mistyped_path_is_not_sent_to_the_hub(conmt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/de-enn", "de-enn", "./a/b"):
        assert "is not a run directory" in conmt(f"translate {name} --input {os.devnull}")


class DirectoryCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_weights_load_and_a_pickle_that_calls_a_function_raises(texts, tmp_path):
    directory = pretrained_factories.save("m2m100", tmp_path / "m", texts, lively=True)
    expected = api.load(directory, beam=1, **DE_EN).translate(["der Mann"])
    weights = load_file(directory / "model.safetensors")
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert api.load(directory, beam=1, **DE_EN).translate(["der Mann"]) == expected

    torch.save(
        weights | {"payload": DirectoryCreator(tmp_path / "created")},
        directory / "pytorch_model.bin",
    )
    with pytest.raises(UserError, match="could run code"):
        api.load(directory, **DE_EN)
    assert not (tmp_path / "created").exists()


def test_fine_tuning_needs_no_reverse_model_and_may_select_the_original(
    texts, corpus_options, tmp_path, monkeypatch, hub_model
):
    directory = pretrained_factories.save("marian", tmp_path / "m", texts, lively=True)
    run = RunDirectory(tmp_path / "run")
    monkeypatch.setattr(validation, "select_best_stage", lambda stages: next(iter(stages)))
    options = {
        "pretrained": directory,
        "out": run.path,
        "lr": 0.01,
        "valid_every": 1,
    } | corpus_options
    model = api.train(max_steps=3, precision="fp32", **options)
    assert {entry["stage"] for entry in run.read_metrics()} == {"meta"}
    assert run.read_metadata()["final_stage"] == "original"
    original = load_file(directory / "model.safetensors")
    for name, tensor in load_file(run.transformers_export / "model.safetensors").items():
        assert torch.equal(tensor, original[name])
    tuned = api.load(run.path, checkpoint="meta")
    assert tuned.n_best(["der Mann"], 1) != model.n_best(["der Mann"], 1)

    checkpoint_names = sorted(path.stem for path in (run.checkpoints / "meta").iterdir())
    assert checkpoint_names == ["final", "last", "optimizer-3"]
    api.train(max_steps=5, **options)
    assert [entry["step"] for entry in run.read_metrics() if "loss" in entry] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("family", ["t5", "mbart"])
def test_the_gradient_of_lora_equals_that_of_peft(family, texts, tmp_path):
    peft = pytest.importorskip("peft")
    directory = pretrained_factories.save(family, tmp_path / "m", texts)
    model = PretrainedModel(load_network(directory), adapter_rank=4)
    adapters = {name: p for name, p in model.network.named_parameters() if p.requires_grad}
    assert adapters and all("lora_" in name for name in adapters)
    for param in adapters.values():
        param.detach().normal_(std=0.2)

    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    lora_config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    peft_model = peft.get_peft_model(network, lora_config).double().eval()
    assert not network.load_state_dict(adapters, strict=False).unexpected_keys
    source, target = [5, 9, 6, 12, 2], [7, 8, 20, 2]
    peft_model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss.backward()
    expected = {name: p.grad for name, p in network.named_parameters() if p.requires_grad}

    config = factories.create_config(label_smoothing=0)
    optimizer = factories.create_optimizer(Student(model), config, factories.FP32)
    data = CorpusMixture(
        WeightedCorpus(
            ParallelCorpus(
                PackedSequences.from_lists([source]), PackedSequences.from_lists([target])
            )
        )
    )
    sample = MicroBatchSample(
        Collator(data, optimizer.student.model, BatchRequirements(), 9),
        np.arange(1),
        key=(0,),
        epoch=0,
    )
    methods.backward_nll(optimizer, sample.build_batch(sample.compute_counts()), config)
    grads = optimizer.layout.get_views(optimizer.grads)
    assert len(grads) == len(expected)
    actual = torch.cat([grads[f"model.network.{name}"].flatten() for name in expected])
    assert (
        compute_relative_error(actual, torch.cat([grad.flatten() for grad in expected.values()]))
        < 1e-4
    )
    assert optimizer.teacher.output_weight is optimizer.student.model.output_weight


def test_a_lora_run_stores_adapters_and_exports_merged_weights(
    texts, corpus_options, tmp_path, monkeypatch
):
    pytest.importorskip("peft")
    directory = pretrained_factories.save("t5", tmp_path / "m", texts, lively=True)
    run = tmp_path / "run"
    monkeypatch.setattr(validation, "select_best_stage", lambda stages: "meta")
    model = api.train(pretrained=directory, lora=2, out=run, max_steps=2, lr=0.05, **corpus_options)
    assert all("lora_" in name for name in load_file(run / "model.safetensors"))
    original = load_file(directory / "model.safetensors")
    merged = load_file(run / "hf/model.safetensors")
    assert merged.keys() == original.keys()
    changed = {name for name in merged if not torch.equal(merged[name], original[name])}
    assert changed and not any("norm" in name or "shared" in name for name in changed)
    exported = api.load(run / "hf", source_lang="de", target_lang="en")
    assert exported.translate(["der Mann"])[0][:40] == model.translate(["der Mann"])[0][:40]


@pytest.mark.slow
def test_translate_streams_output_while_stdin_is_open(example_run):
    run, _ = example_run
    sources = (run / "example/valid.de").read_text().splitlines()[:3]
    expected = api.load(run).translate(sources)
    command = [sys.executable, "-m", "conmt_fast.translate", run, "--n-best", "1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["timeout", "120", *command], **pipes) as process:
        for line_number, text in enumerate(["", *sources], start=1):
            print(text, file=process.stdin, flush=True)
            line, _, translation = process.stdout.readline().rstrip("\n").split("\t")
            assert (int(line), translation) == (line_number, ["", *expected][line_number - 1])
    assert process.returncode == 0


@pytest.mark.slow
def test_marian_splits_sentences_by_the_language_of_its_tokenizer(texts, tmp_path):
    directory = pretrained_factories.save("marian", tmp_path / "m", texts, lively=True)
    path = directory / "tokenizer_config.json"
    sentences = ["Heute ist ihr 40. Geburtstag.", "Heute ist ihr 40.", "Geburtstag."]
    for language, is_split in (("de", False), ("en", True)):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"source_lang": language}))
        whole, *parts = api.load(directory, beam=1, precision="fp32").translate(sentences)
        assert (whole == " ".join(parts)) == is_split


@pytest.mark.slow
def test_the_original_checkpoint_of_a_run_gives_the_output_of_its_pretrained_model(
    texts, corpus_options, tmp_path, capsys
):
    directory = pretrained_factories.save("marian", tmp_path / "m", texts, lively=True)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    network.final_logits_bias[0, 1] = 2  # of <unk>, which a model trained from scratch never writes
    network.save_pretrained(directory)
    api.train(pretrained=directory, out=tmp_path / "run", max_steps=1, **corpus_options)
    sources = [*(tmp_path / "a.de").read_text().splitlines()[:3], "der Mann 4,50 😀. die Frau"]
    capsys.readouterr()
    expected = api.load(directory, beam=2, **DE_EN).translate(sources)
    assert "wrote <unk>" in capsys.readouterr().err
    original = api.load(tmp_path / "run", checkpoint="original", beam=2, precision="fp32")
    assert original.translate(sources) == expected
