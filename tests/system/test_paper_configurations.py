"""The paper's other configurations, run through the same commands."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from conmt_fast import api
from conmt_fast.config.options import TrainConfig
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.models.builtin import Transformer
from conmt_fast.models.config import ModelConfig
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.training.trainer import Trainer

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.toml"))


def read_lines(path):
    return path.read_text().splitlines()


@pytest.fixture
def mixtures(monkeypatch):
    """The training mixture of each stage, by stage name."""
    mixtures, initialize = {}, Trainer.__init__

    def record_mixture(self, stage, *args):
        mixtures[stage.name] = stage.train
        initialize(self, stage, *args)

    monkeypatch.setattr(Trainer, "__init__", record_mixture)
    return mixtures


def test_back_translations_are_mixed_with_upsampled_pairs(quick_train, texts, tmp_path, mixtures):
    flags = ["--monolingual", texts / "valid.en", "--upsample", 2, "--tag-synthetic", "--width", 32]
    metrics = quick_train(tmp_path, *flags)
    assert list(dict.fromkeys(e["stage"] for e in metrics)) == ["reverse", "base", "meta"]
    tokenizer = SentencePieceTokenizer.load(RunDirectory(tmp_path).tokenizer_file)
    for stage in ("base", "meta"):
        real, synthetic, _ = mixtures[stage].corpora
        assert (real.repeats, real.tag, synthetic.repeats, synthetic.tag) == (2, (), 1, (0,))
        source, target = (tokenizer.decode(side.tolist()) for side in synthetic.corpus[:2])
        assert (source, target) == (
            read_lines(tmp_path / "data/back-translated.txt"),
            read_lines(texts / "valid.en"),
        )


def test_other_languages_are_used_as_paraphrases(quick_train, texts, tmp_path, capsys, mixtures):
    german, english = read_lines(texts / "train.de"), read_lines(texts / "train.en")
    (tmp_path / "a.nl").write_text("\n".join(text.upper() for text in german[:60]))
    (tmp_path / "a.en").write_text("\n".join(english[:60]))
    files = [texts / "train.de", texts / "train.en", tmp_path / "a.nl", tmp_path / "a.en"]
    run = tmp_path / "run"
    quick_train(run, "--sampling", "uniform", "--width", 32, "--batch-tokens", 1024, files=files)
    assert "stage 2 (caml), nl" in capsys.readouterr().out
    scores = json.loads((run / "scores.json").read_text())
    assert scores["stage 1"]["chrf"] == pytest.approx(
        (scores["stage 1, de"]["chrf"] + scores["stage 1, nl"]["chrf"]) / 2
    )

    held_out = {line.split("\t")[1] for line in read_lines(run / "data/valid.tsv")}
    groups = list(map(json.loads, read_lines(run / "equivalents.jsonl")))
    for index in range(60):  # a held-out sentence is in no language's training text
        is_in_train = english[index] not in held_out
        assert (groups[index], groups[120 + index]) == (
            [german[index].upper()] * is_in_train,
            [german[index]] * is_in_train,
        )
    assert all(len(groups[i]) == (english[i] not in held_out) for i in range(60, 120))
    assert len({corpus.tag for corpus in mixtures["reverse"].corpora}) == 2
    assert len({round(p.repeats * len(p.corpus.target)) for p in mixtures["meta"].corpora[:2]}) == 1


@pytest.mark.slow
def test_mask_predict_learns_the_grammar_from_a_teacher(example_run, tmp_path):
    teacher, run = shutil.copytree(example_run[0], tmp_path / "teacher"), tmp_path / "run"
    options = {"example": True, "decoder": "mask-predict", "distil": teacher, "out": run}
    options |= {"base_steps": 350, "meta_steps": 5, "pool_size": 1, "dropout": 0.0, "width": 64}
    model = api.train(**options)
    sources, targets = (read_lines(run / f"example/valid.{side}") for side in ("de", "en"))
    assert model.evaluate([sources], [targets]).bleu > 80
    teacher_translations = api.load(teacher).translate(read_lines(run / "example/train.de")[:50])
    assert read_lines(run / "data/distilled.txt")[:50] == teacher_translations


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipe_runs_both_stages(recipe, quick_train, texts, tmp_path):
    options = tomllib.loads(recipe.read_text())
    assert not {"train", "valid", "out", "monolingual"} & options.keys()
    flags = ["--config", recipe, "--max-steps", 2, "--accumulate", 1, "--pool-size", 2]
    for name in ("train.de", "train.en"):
        (tmp_path / name).write_text("\n".join(read_lines(texts / name)[:12]))
    files = [tmp_path / "train.de", tmp_path / "train.en"]
    if options.get("source_lang", "").startswith("en"):
        files.reverse()
    if "pretrained" in options:
        pytest.importorskip("transformers")
        import pretrained_factories

        flags += ["--pretrained", pretrained_factories.save("mbart", tmp_path / "m", texts)]
        metrics = quick_train(tmp_path / "run", *flags, files=files, vocab_size=None)
    else:
        metrics = quick_train(tmp_path / "run", *flags, "--width", 32, files=files)
    last = [entry for entry in metrics if "loss" in entry][-1]
    assert (last["stage"], last["step"]) == ("meta", 2)
    assert last["loss"] == pytest.approx(last["L_N"] + 0.5 * (last["L_S"] + last["L_W"]))


@pytest.mark.parametrize("arch, millions", [("big", 207), ("deep", 137)])
def test_parameter_counts_match_the_paper(arch, millions):
    with torch.device("meta"):
        model = Transformer(ModelConfig.from_options(TrainConfig(arch=arch), 32_000))
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(millions * 1e6, rel=0.05)
