"""Run directories that earlier releases wrote: format 1 by 0.1.0, and format 2 by commit 0f45a78.

In each fixture, `stopped` has taken 4 of stage 2's 8 updates, and `finished` is its continuation.
They were trained by `TRAIN` with one layer on each side, and checkpoints that neither needs are
deleted. Format 1 read the header of pairs.tsv as a pair. The format 2 runs use perturbations, case
marks and copy examples.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from conmt_fast import api
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.files import FORMAT

TRAIN = """train --train pairs.tsv --equivalents wordings.jsonl --pool-size 1 --width 32
--vocab-size 64 --batch-tokens 256 --dropout 0 --lr 0.01 --base-steps 300 --meta-steps 8
--meta-lr 0.0002 --device cpu --precision fp32 --log-every 1000"""
SOURCES = ["Der Mann malt ein Haus.", "Das Kind malt ein\u00a0Boot."]
TARGETS = ["The man paints a house.", "The child paints a boat."]


def read_stored_format(run):
    return json.loads(Path(run, "run.json").read_text())["conmt_fast_format"]


@pytest.fixture(autouse=True, params=range(1, FORMAT + 1), ids="format-{}".format)
def unpack_runs(request, tmp_path, monkeypatch):
    archive = Path(__file__).parents[1] / f"fixtures/format-{request.param}.tar.xz"
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert read_stored_format("stopped") == read_stored_format("finished") == request.param


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_a_run_translates_and_exports(conmt, run):
    assert api.load(run).translate(SOURCES) == TARGETS
    transformers = pytest.importorskip("transformers")
    assert conmt(f"export {run} --to hf --out hf") is None
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("hf")
    ids = model.generate(**tokenizer(SOURCES, return_tensors="pt", padding=True))
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == TARGETS


@pytest.mark.parametrize(
    "run, weights",
    [("finished", "model.safetensors"), ("stopped", "checkpoints/base/final.safetensors")],
)
def test_a_run_serves_as_init(conmt, run, weights):
    Path("valid.tsv").write_text("\n".join(map("\t".join, zip(SOURCES, TARGETS, strict=True))))
    flags = "--valid valid.tsv --method rdrop --meta-steps 2 --meta-lr 0.0002 --device cpu"
    assert conmt(f"train --train pairs.tsv --init {run} --out child {flags}") is None
    child = RunDirectory("child")
    assert {entry["stage"] for entry in child.read_metrics()} == {"meta"}
    inherited = load_file(child.get_checkpoints("base").final)
    assert all(torch.equal(inherited[name], w) for name, w in load_file(Path(run, weights)).items())
    assert api.load("child", checkpoint="meta").translate(SOURCES) == TARGETS


def test_a_stopped_run_resumes_to_the_result_of_its_release(conmt):
    for _ in range(2):  # the second time in the current format
        assert conmt(f"{TRAIN} --out stopped") is None
    assert read_stored_format("stopped") == FORMAT
    *_, training, validation = RunDirectory("stopped").read_metrics()
    *_, expected_training, expected_validation = RunDirectory("finished").read_metrics()
    for term in ("L_N", "L_N_i", "L_W"):
        assert training[term] == pytest.approx(expected_training[term], rel=1e-3)
    assert validation["valid_loss"] == pytest.approx(expected_validation["valid_loss"], rel=1e-3)
    assert api.load("stopped", checkpoint="meta").translate(SOURCES) == TARGETS


def test_a_finished_run_logs_its_status_and_raises_on_other_data(conmt, capsys):
    assert conmt(f"{TRAIN} --out finished") is None
    assert "has finished" in capsys.readouterr().err
    Path("pairs.tsv").write_text(Path("pairs.tsv").read_text().replace("Haus", "Heim"))
    Path("wordings.jsonl").write_text("[]\n" * 80)
    assert "other --train data" in conmt(f"{TRAIN} --out finished")


TMX_UNIT = (
    '<tu srclang="en"><tuv lang="de-DE"><seg>{}<ph>{{n}}</ph></seg></tuv>'
    '<tuv lang="en"><seg>{}</seg></tuv></tu>'
)


@pytest.mark.parametrize(
    "name, start, row, end, flags",
    [
        ("a.tsv", "", "news\t{}\t7\t{}\n", "", "--source-column 2 --target-column 4"),
        ("a.csv", "n,satz_1,satz_2\n", "7,{},{}\n", "", "--source-column 2 --target-column 3"),
        ("a.jsonl", "", '{{"a": "{}", "b": "{}"}}\n', "", "--source-column a --target-column b"),
        ("a.csv", "source,target,fuzzy\n", "{},{},True\n", "", ""),
        ("a.tmx", "<tmx><body>", TMX_UNIT, "</body></tmx>", ""),
    ],
    ids=["constants", "header", "keys", "fuzzy", "tmx"],
)
def test_a_run_from_guessed_columns_resumes(conmt, name, start, row, end, flags):
    """Format 2 read each of these tables as the pairs of pairs.tsv."""
    if read_stored_format("finished") != 2:
        pytest.skip("only format 2 guessed columns")
    pairs = [line.split("\t") for line in Path("pairs.tsv").read_text().splitlines()[1:]]
    Path(name).write_text(start + "".join(row.format(*pair) for pair in pairs) + end)
    line = f"{TRAIN.replace('pairs.tsv', name)} --out finished"
    if flags:
        assert "--source-column and --target-column" in conmt(line)
    assert conmt(f"{line} {flags}") is None
    Path(name).write_text(Path(name).read_text().replace("Haus", "Heim"))
    assert conmt(f"{line} {flags}") is not None


def test_column_flags_that_select_the_same_data_are_no_change(conmt):
    assert conmt(f"{TRAIN} --source-column 1 --target-column en --out stopped") is None
    assert RunDirectory("stopped").read_metrics()[-1]["step"] == 8


def test_the_config_of_a_copy_does_not_train_the_original_directory(conmt):
    shutil.copytree("stopped", "copy")
    before = Path("stopped/metrics.jsonl").read_bytes()
    assert "--out is missing" in conmt("train --config copy/config.toml --meta-steps 9")
    assert conmt("train --config copy/config.toml --meta-steps 9 --out copy") is None
    assert RunDirectory("copy").read_metrics()[-1]["step"] == 9
    assert Path("stopped/metrics.jsonl").read_bytes() == before
