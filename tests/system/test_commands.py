"""The commands, as a user runs them, on a model that has learned the example grammar."""

import json
import os
import re
import select
import shutil
import subprocess
import sys

import pytest
import sacrebleu

import factories
from conmt_fast import api, augment, evaluate
from conmt_fast.config.options import SearchOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.pipeline.run_directory import RunDirectory


def read_lines(path):
    return path.read_text().splitlines()


def test_the_example_trains_both_stages(example_run):
    run, stdout = example_run
    scores = json.loads((run / "scores.json").read_text())
    for stage in ("stage 1", "stage 2 (caml)"):
        assert scores[stage]["bleu"] > 95 and scores[stage]["identical"] > 90
        assert 20 < scores[f"{stage}, with slips"]["bleu"] < scores[stage]["bleu"]
    assert "synthetic" in stdout
    assert f"python -m conmt_fast.translate {run}" in stdout
    training = [e for e in map(json.loads, read_lines(run / "metrics.jsonl")) if "loss" in e]
    assert list(dict.fromkeys(e["stage"] for e in training)) == ["base", "reverse", "meta"]
    assert all(e["tokens_per_second"] > 0 for e in training)
    last, config = training[-1], RunDirectory(run).read_config()
    assert last["loss"] == pytest.approx(
        last["L_N"] + config.kl_weight * last["L_W"] + last["L_N_i"]
    )
    assert last["inner_move"] > 0


def test_translate_preserves_lines_and_truncates_nothing(command, example_run):
    run, _ = example_run
    sources, targets = read_lines(run / "example/valid.de"), read_lines(run / "example/valid.en")
    with_separators = sources[1].replace(" ", "\u2028", 1).replace(" ", "\r", 1)
    text = f"\ufeff{sources[0]}\r\n\n  \n{with_separators}\n{' '.join(sources[:60])}\n{'a' * 600}"
    result = command("translate", run, stdin=text.encode())
    *known, long, unbroken, end = result.stdout.split("\n")
    assert (known, end) == ([targets[0], "", "", targets[1]], "")
    assert sacrebleu.sentence_bleu(long, [" ".join(targets[:60])]).score > 95
    assert unbroken
    assert "exceeds the model's maximum length: line 6" in result.stderr


@pytest.mark.slow
def test_evaluate_scores_what_translate_writes(command, example_run, tmp_path):
    run, _ = example_run
    source, reference = tmp_path / "source", run / "example/valid.en"
    source.write_text("\n".join(line[:45] for line in read_lines(run / "example/valid.de")))
    assert not command("translate", run, "--input", source, "--output", tmp_path / "out").stdout
    flags = ["--source", source, source, "--reference", reference, "--baseline", run, "--json"]
    scores = json.loads(command("evaluate", run, *flags).stdout)
    expected = sacrebleu.corpus_bleu(read_lines(tmp_path / "out"), [read_lines(reference)]).score
    assert 5 < expected < 95
    assert (scores["bleu"], scores["identical"]) == (pytest.approx(expected), 100)
    assert scores["baseline"].items() < scores.items()
    assert set(scores["p_values"].values()) == {1}


@pytest.mark.slow
def test_augment_writes_user_paraphrases_before_sampled_ones(command, example_run, tmp_path):
    run, _ = example_run
    assert command("augment", run, "--output", tmp_path / "e.jsonl").returncode == 0
    groups = list(map(json.loads, read_lines(tmp_path / "e.jsonl")))
    user_groups = list(map(json.loads, read_lines(run / "example/train.equivalents.jsonl")))
    assert [paraphrases[:1] for paraphrases in groups] == user_groups
    assert {len(paraphrases) for paraphrases in groups} == {2}
    sources, targets = read_lines(run / "example/train.de"), read_lines(run / "example/train.en")
    sampled = [paraphrases[1] for paraphrases in groups][:300]
    assert sum(map(str.__ne__, sampled, sources)) > 200
    assert api.load(run).evaluate([sampled], [targets[:300]]).bleu > 90


@pytest.mark.slow
def test_augment_shows_that_the_papers_sampler_keeps_less_meaning(example_run, capsys):
    before, scores = (example_run[0] / "equivalents.jsonl").read_bytes(), []
    for flags in ([], ["--sampler", "paper"]):
        augment.main([str(example_run[0]), *flags])
        scores.append(
            float(re.search(r"(\S+)  BLEU of stage 1 on the equiv", capsys.readouterr().out)[1])
        )
    assert 30 < scores[1] < scores[0] - 3
    assert (example_run[0] / "equivalents.jsonl").read_bytes() == before


@pytest.mark.slow
def test_synthetic_paraphrases_are_labelled(example_run, tmp_path, capsys):
    run, _ = example_run
    flags = [run, "--source", run / "example/valid.de", "--reference", run / "example/valid.en"]
    flags += ["--reword", "--json", "--report", tmp_path / "r.html"]
    evaluate.main(list(map(str, [*flags, "--segments", segments := tmp_path / "s.jsonl"])))
    scores = json.loads(capsys.readouterr().out)
    assert scores["synthetic"] and scores["identical"] > 50
    sources = [json.loads(line)["source"] for line in segments.read_text().splitlines()]
    assert len(set(sources)) > 0.75 * len(sources)  # most paraphrases differ from their sources
    assert "is synthetic" in (tmp_path / "r.html").read_text()
    assert "Training curves" in (tmp_path / "r.html").read_text()


def test_n_best_scores_are_mean_log_probabilities(command, example_run):
    run, _ = example_run
    source = read_lines(run / "example/valid.de")[0]
    result = command(
        "translate", run, "--n-best", 3, "--precision", "fp32", stdin=f"\n{source}".encode()
    )
    blank, *rows = (line.split("\t") for line in result.stdout.splitlines())
    assert (blank, [row[0] for row in rows]) == (["1", "0.0000", ""], ["2"] * 3)
    translator = factories.open_context(RunDirectory(run)).load_translator(SearchOptions())
    x, y = (
        PackedSequences.from_lists(translator.tokenizer.encode([text]))
        for text in (source, rows[0][2])
    )
    scores = [float(row[1]) for row in rows]
    assert scores[0] == pytest.approx(translator.compute_log_probs(x, y)[0] / len(y.ids), abs=1e-3)
    assert scores == sorted(set(scores), reverse=True)


@pytest.mark.slow
def test_a_terminal_is_answered_line_by_line(example_run):
    run, (controller_fd, terminal_fd) = example_run[0], os.openpty()
    line = [sys.executable, "-m", "conmt_fast", "translate", run]
    with subprocess.Popen(line, stdin=terminal_fd, stdout=subprocess.PIPE, text=True) as process:
        pairs = zip(
            *(read_lines(run / f"example/valid.{side}")[:2] for side in ("de", "en")), strict=True
        )
        for source, target in pairs:
            os.write(controller_fd, f"{source}\n".encode())
            assert select.select([process.stdout], [], [], 60)[0] or process.kill()
            assert process.stdout.readline() == f"{target}\n"
        os.write(controller_fd, b"\x04")
    assert process.returncode == 0


def test_column_flags_select_the_text_in_every_command(conmt, texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sources, targets = (read_lines(texts / f"train.{side}")[:12] for side in ("de", "en"))
    rows = [f"{target}\tnews\t{source}" for source, target in zip(sources, targets, strict=True)]
    (tmp_path / "a.tsv").write_text("\n".join(rows))
    (tmp_path / "a.en").write_text("\n".join(targets))
    options = {"train": "a.tsv", "out": "run", "max_steps": 1, "width": 32, "method": "nll"}
    api.train(source_column=3, target_column=1, **options)
    source, target, _ = read_lines(tmp_path / "run/data/valid.tsv")[0].split("\t")
    assert (source, target) in zip(sources, targets, strict=True)
    api.train(source_column="3", target_column="1", **options)
    with pytest.raises(api.UserError, match="other --train data"):
        api.train(source_column=1, target_column=3, **options)

    translate = "translate run --beam 1 --output out --input"
    assert "choose by --source-column" in conmt(f"{translate} a.tsv")
    assert "--source-column applies to a table" in conmt(f"{translate} a.en --source-column 1")
    assert conmt(f"{translate} a.tsv --source-column 3") is None
    assert read_lines(tmp_path / "out") == api.load("run", beam=1).translate(sources)

    for flags in (
        "--command cat --source a.tsv --source-column 1 --reference a.en",
        "--translations a.en --reference a.tsv --target-column 1",
        "--translations a.tsv --reference a.en --target-column 1",
    ):
        capsys.readouterr()
        assert conmt(f"evaluate --json {flags}") is None
        assert json.loads(capsys.readouterr().out)["bleu"] == pytest.approx(100)

    line = "study --train a.tsv --source a.tsv --reference a.tsv --out study --methods nll"
    line += " --seeds 1 --max-steps 1 --width 32 --beam 1"
    assert "choose by --source-column" in conmt(line)
    assert conmt(f"{line} --source-column 3 --target-column 1") is None


def test_the_api_raises_on_ambiguous_arguments(example_run):
    with pytest.raises(api.UserError, match="did you mean beam"):
        api.load(example_run[0], beams=2)
    with pytest.raises(api.UserError, match="put it in a list"):
        api.load(example_run[0]).evaluate(["ein Satz"], [["a sentence"]])


@pytest.mark.slow
def test_a_corrupt_run_file_is_named(command, example_run, tmp_path):
    run = shutil.copytree(example_run[0], tmp_path / "run")
    model = run / "model.safetensors"
    model.write_bytes(model.read_bytes()[:5000])
    assert "model.safetensors is missing or corrupt" in command("translate", run).stderr
    assert command("translate", run, "--checkpoint", "base", stdin=b"Auto").stdout.strip()
    shutil.copy(run / "checkpoints/base/final.safetensors", model)
    (run / "vocab.model").write_bytes(SentencePieceTokenizer.train(["ab ba"], 8).model)
    assert "another vocabulary" in command("translate", run).stderr
    (run / "run.json").write_text('{"conmt_fast_format": 99}')
    assert "format 99" in command("translate", run).stderr


@pytest.mark.parametrize("name", ["train", "translate", "evaluate", "augment", "study", "export"])
def test_help_does_not_load_torch(name):
    line = [sys.executable, "-X", "importtime", "-m", f"conmt_fast.{name}", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--version" in result.stdout
    assert " torch" not in result.stderr
