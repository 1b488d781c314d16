"""`conmt study`: its figures, its files, and what its runs share."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conmt_fast import evaluate, study, train
from conmt_fast.augmentation.pool import PoolBuilder
from conmt_fast.config.options import TrainConfig
from conmt_fast.evaluation.figures import plot_study, render_figure
from conmt_fast.evaluation.study_table import escape_latex, format_latex_table, format_study_table
from conmt_fast.inference.translator import Translator
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.training.trainer import Trainer

VARIANT = "mtl --kl-weight 3"


def run_main(module, *flags):
    with redirect_stdout(StringIO()) as stdout:
        module.main(list(map(str, flags)))
    return stdout.getvalue()


def run_json(module, *flags):
    return json.loads(run_main(module, *flags, "--json"))


@pytest.fixture(scope="module")
def files(texts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study-texts")
    for name in ("train.de", "train.en", "valid.de", "valid.reworded.de", "valid.en"):
        lines = (texts / name).read_text().splitlines(keepends=True)
        (directory / name).write_text("".join(lines[: 40 if "train" in name else 6]))
    return directory


@pytest.fixture(scope="module")
def train_flags(files):
    flags = ["--train", files / "train.de", files / "train.en"]
    flags += ["--valid", files / "valid.de", files / "valid.en", "--copy-share", 0]
    return [*flags, "--max-steps", 3, "--width", 32, "--vocab-size", 200, "--slips", "typo"]


@pytest.fixture(scope="module")
def scoring_flags(files):
    sources = [files / "valid.de", files / "valid.reworded.de"]
    return ["--source", *sources, "--reference", files / "valid.en", "--beam", 1]


@pytest.fixture(scope="module")
def finished(train_flags, scoring_flags, tmp_path_factory):
    """The flags and the rows of a study with two methods and two seeds."""
    flags = [*train_flags, *scoring_flags, "--out", tmp_path_factory.mktemp("study")]
    flags += ["--seeds", 1, 2, "--methods", "simcut", VARIANT]
    return flags, run_json(study, *flags, "--stress")


@pytest.fixture
def run_study(train_flags, scoring_flags, tmp_path):
    """Return a function that runs seed 1, and returns each method's entry for it."""

    def run(*methods, flags=()):
        flags = [*train_flags, *scoring_flags, "--out", tmp_path, "--seeds", 1, *flags]
        rows = run_json(study, *flags, "--methods", *methods)
        return [row["seeds"]["1"] for row in rows.values()]

    return run


def list_stages(entry):
    return {line["stage"] for line in RunDirectory(entry["run"]).read_metrics()}


def test_rows_have_the_mean_and_deviation_of_evaluate(finished, scoring_flags):
    row = finished[1][VARIANT]
    runs = [entry["run"] for entry in row["seeds"].values()]
    expected = [run_json(evaluate, run, *scoring_flags, "--stress") for run in runs]
    for name in ("bleu", "chrf", "identical", "pair_chrf", "worst_chrf"):
        values = [result[name] for result in expected]
        assert (row[name], row["std"][name]) == pytest.approx((fmean(values), stdev(values)))
        assert 0 < row["p_values"][name] <= 1
    assert list(row["stress"]) == list(expected[0]["stress"])
    for kind in ("typo", "capitals", "all slips"):
        for name in ("bleu", "changed"):
            values = [result["stress"][kind][name] for result in expected]
            actual = row["stress"][kind][name], row["stress"][kind]["std"][name]
            assert actual == pytest.approx((fmean(values), stdev(values)))
    assert {"signature", "final_stage", "seconds"} < row["seeds"]["1"].keys()
    assert finished[1]["simcut"]["p_values"] is None
    assert list_stages(row["seeds"]["1"]) == {"meta"}
    configs = [RunDirectory(run).read_config() for run in runs]
    assert [(config.seed, config.kl_weight) for config in configs] == [(1, 3), (2, 3)]


def test_copied_study_with_other_flags_recomputes_nothing(
    finished, scoring_flags, tmp_path, monkeypatch
):
    flags, rows = finished
    run = rows[VARIANT]["seeds"]["2"]["run"]
    expected = run_json(evaluate, run, *scoring_flags, "--per-language")
    copy = shutil.copytree(Path(run).parents[1], tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.delattr(Translator, "search_ids")
    monkeypatch.delattr(Trainer, "update")
    flags = [*flags, "--out", copy, "--latex", tmp_path / "a.tex", "--plot", tmp_path / "a.png"]
    row = run_json(study, *flags, "--per-language")[VARIANT]
    assert row["seconds"] == rows[VARIANT]["seconds"]
    assert row["seeds"]["2"]["chrf"] == pytest.approx(expected["chrf"])
    assert list(row["languages"]) == list(expected["languages"])
    for name, language in row["languages"].items():
        assert language["seeds"]["2"]["chrf"] == pytest.approx(expected["languages"][name]["chrf"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "a.tex").read_text().count(r"mtl -{}-kl-weight 3 & ") == 3
    row = run_json(study, *flags, "--seeds", 2, "--methods", VARIANT, "--stress")[VARIANT]
    assert row["seeds"]["2"]["stress"] == rows[VARIANT]["seeds"]["2"]["stress"]
    assert row["std"]["bleu"] is None


def test_tables_show_the_deviation_and_keep_names_as_text(finished):
    row = finished[1][VARIANT]
    rows = {"simcut": finished[1]["simcut"], "a|b_c & 5% $x$\n": row}
    chrf = f"{row['chrf']:.2f} ± {row['std']['chrf']:.2f}"
    header, _, _, line, *_ = (line.split(" | ") for line in format_study_table(rows).splitlines())
    cells = dict(zip(header, line, strict=True))
    assert (cells["| method"], cells["chrf"]) == (r"| a\|b\_c \& 5% \$x\$\\n", chrf)
    assert cells["changed %"].startswith(f"{row['stress']['all slips']['changed']:.2f} ± ")
    *_, cells, rule, _ = (line.split(" & ") for line in format_latex_table(rows).splitlines())
    assert cells[0] == r"a\textbar{}b\_c \& 5\% \$x\$\textbackslash{}n"
    assert (cells[2], rule) == ("$" + chrf.replace("±", r"\pm") + "$", [r"\bottomrule"])


@settings(derandomize=True, max_examples=50)
@given(st.text("ab -#$%&_{}~^\\<>|"))
def test_escaped_latex_has_no_active_character(text):
    rest = escape_latex(text).replace("-{}", "-.")
    commands = [
        "textbackslash",
        "textasciitilde",
        "textasciicircum",
        "textless",
        "textgreater",
        "textbar",
    ]
    for escape in [*(f"\\{name}{{}}" for name in commands), *(f"\\{c}" for c in "#$%&_{}")]:
        rest = rest.replace(escape, "?")
    assert "--" not in rest
    assert rest.replace(".", "") == "".join(char if char in "ab -" else "?" for char in text)


def test_variants_that_differ_in_budget_form_one_line(finished):
    variants = {
        "caml --time-budget=1h --kl-weight 2": TrainConfig(time_budget="1h", kl_weight=2),
        "caml --base-steps 9 --meta-steps 3": TrainConfig(base_steps=9, meta_steps=3),
        "caml --kl-weight 2 --max-steps 5": TrainConfig(max_steps=5, kl_weight=2),
    }
    first, second, third = variants
    expected = {"caml --kl-weight 2": [first, third], "caml": [second]}
    assert study.group_by_budget(variants) == expected

    rows = [
        row | {"seconds": s, "bleu": s / 60, "std": row["std"] | {"bleu": 0.5}}
        for row, s in zip(finished[1].values(), (6000, 60), strict=True)
    ]
    figure = plot_study({r"a $\undefined$": rows})
    assert len(figure.axes) == 4
    line, _, (_, error_bars) = figure.axes[0].containers[0]
    assert line.get_xydata().tolist() == [[1, 1], [100, 100]]
    assert error_bars.get_segments()[0].tolist() == [[1, 0.5], [1, 1.5]]
    assert render_figure(figure, "pdf").startswith(b"%PDF")


@pytest.mark.slow
def test_stage_1_that_depends_on_stage_2_is_not_shared(run_study, tmp_path):
    entries = run_study("simcut --meta-start continue", "simcut --time-budget 1m")
    assert [list_stages(entry) for entry in entries] == [{"base", "meta"}] * 2
    assert not (tmp_path / "seed-1/stage-1").exists()


@pytest.mark.slow
def test_continued_inverse_sqrt_schedule_shares_stage_1(run_study):
    (entry,) = run_study("simcut --meta-start continue", flags=["--schedule", "inverse-sqrt"])
    assert list_stages(entry) == {"meta"}


def test_stored_run_keeps_the_stage_1_that_it_shared(run_study, train_flags, tmp_path):
    parent, run = tmp_path / "seed-1/stage-1", tmp_path / "seed-1/simcut"
    run_main(train, *train_flags, "--out", parent, "--meta-steps", 0)
    flags = ["--meta-start", "continue"]
    run_main(train, *train_flags, *flags, "--out", run, "--init", parent, "--method", "simcut")
    (entry,) = run_study("simcut", flags=flags)
    lines = RunDirectory(parent).read_metrics() + RunDirectory(run).read_metrics()
    assert entry["seconds"] == pytest.approx(sum(line.get("seconds", 0) for line in lines))


@pytest.mark.slow
def test_seconds_count_what_each_run_needed(run_study, monkeypatch):
    """A shifted clock gives each task a duration from which the sum can be decoded."""
    durations = {"base": 1e3, "meta": 1e4, "reverse": 1e5, "paraphrases": 1e6}
    elapsed, perf_counter = [], time.perf_counter
    update, write_paraphrases = Trainer.update, PoolBuilder.write_paraphrases

    def update_slowly(trainer, step):
        elapsed.append(durations[trainer.stage.name] * (step == 1))
        return update(trainer, step)

    def write_slowly(*arguments):
        elapsed.append(durations["paraphrases"])
        write_paraphrases(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + sum(elapsed))
    monkeypatch.setattr(Trainer, "update", update_slowly)
    monkeypatch.setattr(PoolBuilder, "write_paraphrases", write_slowly)
    methods = "mtl", "caml", "simcut", "mtl --sampler slips", "mtl --pool-size 1"
    actual = [entry["seconds"] // 1000 for entry in run_study(*methods, flags=["--meta-steps", 3])]
    assert actual == [1111, 1111, 11, 1011, 1111]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot figure.txt", "must end in one of .pdf"),
        ("--plot a.pdf --latex a.pdf", "both name"),
        ("--latex {files}/train.de", "is an input too"),
        ("--latex {files}", "is a directory"),
        ("--per-language --reference a b c", "one for each source"),
    ],
)
def test_bad_flags_fail_before_training(
    flags, message, conmt, files, train_flags, scoring_flags, tmp_path
):
    common = " ".join(map(str, [*train_flags, *scoring_flags, "--out", tmp_path / "study"]))
    assert message in conmt(f"study {common} {flags.format(files=files)}")
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_processes_share_one_study(finished, tmp_path, monkeypatch):
    flags, expected = [*finished[0], "--out", tmp_path], finished[1]
    command = [sys.executable, "-m", "conmt_fast.study", *map(str, flags)]
    subsets = ["--methods", "simcut"], ["--methods", VARIANT], ["--seeds", "1"]
    processes = [subprocess.Popen([*command, *subset]) for subset in subsets]
    assert [process.wait() for process in processes] == [0, 0, 0]
    monkeypatch.delattr(Translator, "search_ids")
    monkeypatch.delattr(Trainer, "update")
    for name, row in run_json(study, *flags).items():
        assert (row["chrf"], row["p_values"]) == (
            expected[name]["chrf"],
            expected[name]["p_values"],
        )
