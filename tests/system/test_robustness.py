"""Robustness evaluation of systems with known behavior, and selection of the final stage."""

import json
import shlex
import sys

import pytest
import sacrebleu

from conmt_fast import api, evaluate
from conmt_fast.config.options import ScoringOptions
from conmt_fast.evaluation.metrics import Evaluation
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.pipeline.validation import StageValidation, select_best_stage
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.perturbations import PERTURBATIONS
from conmt_fast.training.trainer import Trainer


@pytest.fixture
def sources(texts):
    return (texts / "valid.de").read_text().splitlines()[:60]


def test_scores_of_a_system_that_ignores_case_and_drops_digits(sources):
    def translate(sentences):
        return ["".join(c for c in text.casefold() if not c.isdigit()) for text in sentences]

    references = [text.casefold().replace("ein", "the") for text in sources]
    paraphrases = [*sources[:50], *(f"{text} ja" for text in sources[50:])]
    rows = api.audit(translate, [sources, paraphrases], [references])
    clean = sacrebleu.corpus_bleu(translate(sources), [references]).score
    assert rows["clean"]["bleu"] == pytest.approx(clean)
    for name in ("lower", "capitals", "title"):
        assert (rows[name]["changed"], rows[name]["drop"]) == (0, 0)
    assert rows["split"]["changed"] == 100
    assert rows["split"]["drop"] == pytest.approx(clean - rows["split"]["bleu"])
    assert 0 < rows["split"]["intervals"]["drop"] < rows["split"]["drop"]
    perturbed_rows = [rows[name] for name in PERTURBATIONS]
    changed = sum(row["changed"] * row["sentences"] for row in perturbed_rows)
    assert rows["all slips"]["changed"] == pytest.approx(changed / rows["all slips"]["sentences"])

    paraphrase_bleu = sacrebleu.corpus_bleu(translate(paraphrases[50:]), [references[50:]]).score
    assert (rows["wording 2"]["sentences"], rows["wording 2"]["bleu"]) == (
        10,
        pytest.approx(paraphrase_bleu),
    )
    assert (rows["added numbers"]["kept"], rows["added emoji"]["kept"]) == (0, 100)


def test_the_audit_compares_numbers_by_value():
    sources = ["Es kostet 4,50 Dollar.", "Es sind ٣٥٠ Katzen."]
    outputs = dict(zip(sources, ["It costs 450 dollars.", "There are 350 cats."], strict=True))
    rows = api.audit(lambda texts: [outputs.get(text, text) for text in texts], [sources])
    assert rows["clean"]["kept"] == 50


def test_term_accuracy_is_reported(tmp_path, capsys):
    (tmp_path / "test.de").write_text("Das Haus ist alt.\nDie Tür und das Haus.\nGuten Tag.\n")
    (tmp_path / "terms.tsv").write_text("Haus\tvilla\nTür\tgate\n")
    flags = ["--source", str(tmp_path / "test.de"), "--glossary", str(tmp_path / "terms.tsv")]
    evaluate.main(["--command", "sed s/Haus/villa/", *flags, "--stress", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert (results["term_accuracy"], results["term_count"]) == (pytest.approx(200 / 3), 3)
    assert results["stress"]["clean"]["terms"] == pytest.approx(200 / 3)
    assert results["stress"]["lower"]["terms"] == 0


def test_command_is_evaluated_without_references(tmp_path, capsys):
    injection = f"<script>alert(1)</script> $(touch {tmp_path}/injected) und so weiter."
    (tmp_path / "a").write_text(
        f"Ich habe 3 Äpfel.\r\nJa doch.\nNein danke.\nGut so.\n\n{injection}\n"
    )
    flags = ["--command", "cat", f"--source={tmp_path}/a", "--stress"]
    evaluate.main([*flags, "--json", f"--report={tmp_path}/r.html"])
    rows = json.loads(capsys.readouterr().out)["stress"]
    assert (rows["lower"]["changed"], rows["capitals"]["changed"]) == (100, 0)
    assert (rows["clean"]["bleu"], rows["clean"]["kept"]) == (None, 100)
    assert rows["clean"]["bounds"]["kept"]["high"] == 100
    assert not (tmp_path / "injected").exists()
    page = (tmp_path / "r.html").read_text()
    assert (
        page.index("worst failure")
        < page.index('audit-picture" src')
        < page.index("worst examples")
    )
    assert "<script" not in page and "<mark>ich</mark>" in page
    evaluate.main(flags)
    assert "BLEU" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "code, message",
    [
        ("print('one')", "wrote 1 lines for 2"),
        ("raise SystemExit(3)", "status 3"),
        ("import os; os.write(1, bytes([255, 10, 10]))", "not UTF-8"),
    ],
)
def test_failing_command_raises_user_error(code, message, tmp_path):
    (tmp_path / "a").write_text("eins\nzwei")
    command = shlex.join([sys.executable, "-c", code])
    with pytest.raises(UserError, match=message):
        evaluate.main(["--command", command, f"--source={tmp_path}/a", f"--reference={tmp_path}/a"])


def test_function_must_return_one_translation_per_sentence():
    with pytest.raises(UserError, match="one string for each"):
        api.audit(lambda sentences: sentences[1:], [["eins zwei"]])


@pytest.mark.parametrize("error_count, expected", [(0, "meta"), (1, "meta"), (30, "base")])
def test_more_robust_stage_is_selected_unless_clean_bleu_is_significantly_lower(
    sources, error_count, expected
):
    def create_validation(clean_error_count, perturbed_error_count):
        clean, perturbed = (
            ["no"] * n + sources[n:] for n in (clean_error_count, perturbed_error_count)
        )
        scoring = ScoringOptions()
        combined = Evaluation([perturbed, clean], [sources], scoring, synthetic_count=1)
        return StageValidation({}, Evaluation([clean], [sources], scoring), combined)

    assert (
        select_best_stage(
            {"base": create_validation(0, 50), "meta": create_validation(error_count, 35)}
        )
        == expected
    )
    assert (
        select_best_stage({"base": create_validation(0, 50), "meta": create_validation(0, 50)})
        == "base"
    )


def test_perturbation_sampler_needs_no_reverse_model_and_resamples_each_epoch(
    quick_train, tmp_path, monkeypatch, capsys
):
    paraphrase_ids = []
    get_batches = Trainer.get_batches

    def record_batches(trainer, step):
        (batch,) = get_batches(trainer, step)
        paraphrase_ids.append(batch.other_x.ids.tolist())
        return [batch]

    monkeypatch.setattr(Trainer, "get_batches", record_batches)
    flags = ["--sampler", "slips", "--base-steps", 0, "--width", 32, "--batch-tokens", 9000]
    metrics = quick_train(tmp_path, *flags, "--copy-share", 0, "--equivalent-cutoff", 0.1)
    assert {entry["stage"] for entry in metrics} == {"meta"}
    assert len(set(map(tuple, paraphrase_ids))) == 6  # each update is an epoch
    assert "with slips" in capsys.readouterr().err
    assert RunDirectory(tmp_path).read_metadata()["final_stage"] == "meta"
