"""No command destroys a file, or presents a wrong model as the trained one."""

import errno
import fcntl
import gzip
import itertools
import json
import shutil
import stat
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import factories
from conmt_fast import train
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.mixture import WeightedCorpus
from conmt_fast.inference.translator import Translator
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.pipeline.synthetic import distill_targets
from conmt_fast.runtime.files import replace_atomically, write_bytes
from conmt_fast.training.meta_optimizer import MetaOptimizer

SMALL_FLAGS = (
    "--width 32 --vocab-size 100 --batch-tokens 64 --max-steps 2 --meta-steps 2 --device cpu"
)
TRAIN = f"train --train a.de a.en {SMALL_FLAGS} --pool-size 1 --candidates 1"


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """Return a directory with a corpus and its finished run, A."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "a.de").write_text("".join(f"Das ist Satz {n}.\n" for n in range(30)))
    (directory / "a.en").write_text("".join(f"This is sentence {n}.\n" for n in range(30)))
    (directory / "x").write_text("Das ist Satz 3.\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        train.main(f"{TRAIN} --out A".split()[1:])
    return directory


@pytest.fixture(autouse=True)
def project(trained_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_project, tmp_path / "project"))


def read_all_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line, message",
    [
        (f"{TRAIN} --train a.en a.de", "other --train data"),
        (f"{TRAIN} --seed 2", "--seed 1, not 2"),
        ("train --example", "other data"),
        (f"{TRAIN} --max-steps 9", "checkpoints of stage base in A are gone"),
    ],
)
def test_a_run_without_checkpoints_is_not_overwritten(conmt, line, message):
    shutil.rmtree("A/checkpoints")
    before = read_all_files()
    assert message in conmt(f"{line} --out A")
    assert read_all_files() == before


@pytest.mark.parametrize(
    "line, message",
    [
        ("augment A --output a.de", "input of the run A"),
        ("augment A --output A/equivalents.jsonl", "belongs to the run"),
        ("translate A --input x --output a.en", "input of the run A"),
        ("translate A --input x --output hard", "is an input too"),
        ("translate A --output x", "is an input too"),
        ("translate A --output A/model.safetensors", "belongs to the run"),
        ("translate A --output soft", "belongs to the run"),
        ("translate A --output B/data/train.lines", "belongs to the run"),
        ("translate A --output B", "is a directory"),
        ("evaluate A --source x --reference x --report A/run.json", "belongs to the run"),
        (f"{TRAIN} --out A/hf", "belongs to the run"),
    ],
)
def test_no_output_replaces_an_input_or_a_runs_file(conmt, monkeypatch, line, message):
    Path("hard").hardlink_to("x")
    Path("soft").symlink_to("A/vocab.model")
    shutil.copytree("A", "B")
    before = read_all_files()
    with Path("x").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert message in conmt(line)
    assert read_all_files() == before


def test_a_training_file_is_recognized_from_another_directory(
    conmt, trained_project, monkeypatch, tmp_path
):
    shutil.move("A", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert "input of the run" in conmt(f"augment moved --output {trained_project}/a.de")


def test_a_user_file_in_a_run_is_replaced_and_keeps_its_mode(conmt):
    output = Path("A/test.out.gz")
    output.write_text("old")
    output.chmod(0o640)
    assert conmt(f"translate A --input x --beam 1 --output {output}") is None
    assert gzip.decompress(output.read_bytes()).count(b"\n") == 1
    assert stat.S_IMODE(output.stat().st_mode) == 0o640


def test_a_stored_config_omits_the_directory_and_the_device(conmt):
    assert not {"out", "device"} & tomllib.loads(Path("A/config.toml").read_text()).keys()
    assert "--out is missing" in conmt("train --config A/config.toml --max-steps 3")


@pytest.mark.parametrize("stage", ["base", "meta"])
def test_without_the_final_model_the_recorded_stage_is_used(conmt, stage):
    run = RunDirectory("A")
    run.update_metadata(final_stage=stage)
    run.model.unlink()
    assert run.find_weights("final") == run.get_checkpoints(stage).final
    assert conmt(f"{TRAIN} --out A") is None
    assert run.model.read_bytes() == run.get_checkpoints(stage).final.read_bytes()
    run.model.unlink()
    run.get_checkpoints(stage).final.unlink()
    assert "model.safetensors is missing" in conmt("translate A --input x")


CORRUPTIONS = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 8 * 4],
    "overwritten": lambda content: b"\xff" * len(content),
    "another file": lambda content: b"[1, 2]\n\n",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "name",
    [
        "scores.json",
        "config.toml",
        "run.json",
        "data/valid.tsv",
        "data/pool.counts",
        "data/train.lines",
        "data/train.source.ids",
    ],
)
def test_a_corrupt_file_is_named_in_one_line(conmt, name, corruption):
    path = Path("A", name)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    more_steps = "--max-steps 3 --base-steps 2 --reverse-steps 1 --meta-steps 3"
    message = conmt(f"{TRAIN} --out A {more_steps if 'pool' in name else ''}")
    assert str(path) in message
    assert "corrupt" in message


@pytest.mark.parametrize(
    "name", ["train.target.ids", "valid.source.ids", "pool.ids", "copying.source.ids", "valid.tsv"]
)
def test_zeros_inside_encoded_data_are_found_on_resuming(conmt, name):
    path = Path("A/data", name)
    content = path.read_bytes()
    path.write_bytes(content[:4] + bytes(8) + content[12:])
    more_steps = "--max-steps 3 --base-steps 2 --reverse-steps 1 --meta-steps 3"
    assert f"{path} is missing or corrupt" in conmt(f"{TRAIN} --out A {more_steps}")


@pytest.mark.parametrize("name", ["out.en", "ü" * 127])
def test_of_overlapping_writers_each_leaves_its_whole_content(name):
    path = Path("new", name)
    with replace_atomically(path) as partial, partial.open("wb") as file:
        file.write(b"slow")
        write_bytes(path, b"fast")
        assert path.read_bytes() == b"fast"
    assert read_all_files("new") == {path: b"slow"}


def test_resuming_removes_the_temporary_files_of_killed_jobs(conmt):
    expected = {*Path("A").rglob("*")}
    names = ["run.json", "model.safetensors", "data/pool.done", "checkpoints/meta/last.safetensors"]
    writers = [replace_atomically(Path("A", name)) for name in names * 2]
    for writer in writers:  # as after a kill, none exits
        writer.__enter__()
    Path("A/.pretrained-x/pretrained").mkdir(parents=True)
    with replace_atomically(Path("A/test.out")):  # a concurrent `translate --output`
        assert conmt(f"{TRAIN} --out A") is None
    assert {*Path("A").rglob("*")} == expected | {Path("A/test.out")}


def test_validation_pairs_are_left_out_of_training(conmt, capsys):
    rows = ["Das ist Satz 3.\tThis is sentence 3.", "das ist Satz 7\tthis is sentence 7!"]
    Path("v.tsv").write_text("\n".join([*rows, "Das ist Satz 9.\tHere is sentence 9."]))
    Path("m.en").write_text("This is sentence 3.\nThis is sentence 33.\n")
    assert conmt(f"{TRAIN} --valid v.tsv --monolingual m.en --meta-steps 0 --out new") is None
    log = capsys.readouterr().err
    assert "left 2 pairs out of training" in log
    assert "1 of the 3 validation sources" in log
    assert np.fromfile("new/data/train.lines", "<i4").tolist() == [
        n for n in range(30) if n not in (3, 7)
    ]
    assert len(PackedSequences.load(Path("new/data/monolingual"))) == 1
    assert "every pair of --train is in --valid" in conmt(f"{TRAIN} --valid a.de a.en --out same")


def test_a_closed_stdin_is_a_one_line_error(conmt, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "stdin is closed" in conmt("translate A")


def test_training_works_on_a_file_system_without_locks(conmt, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    assert conmt(f"{TRAIN} --meta-steps 0 --out new") is None
    assert Path("new/model.safetensors").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--lr 100", "lower --lr than 100"),
        ("--init A --meta-lr 100", "lower --meta-lr than 100"),
        ("--init A --meta-lr 1e30", "lower --meta-lr than 1e+30"),
    ],
)
def test_a_divergent_learning_rate_is_an_error(conmt, flags, message):
    assert message in conmt(f"{TRAIN} {flags} --out new")
    assert not Path("new/model.safetensors").exists()


def test_a_short_stage_whose_updates_are_all_skipped_is_an_error(conmt, monkeypatch):
    step = MetaOptimizer.step

    def step_with_overflow(optimizer):
        optimizer.grads.fill_(torch.inf)
        return step(optimizer)

    monkeypatch.setattr(MetaOptimizer, "step", step_with_overflow)
    assert "not finite in 2 of its 2 updates" in conmt(f"{TRAIN} --out new")


def test_models_of_another_run_are_reused_only_in_the_same_direction(conmt):
    assert "--distil A writes en" in conmt(f"{TRAIN} --train a.en a.de --distil A --out new")
    assert conmt(f"{TRAIN} --train a.en a.de --init A --out new") is None
    assert {entry["stage"] for entry in RunDirectory("new").read_metrics()} == {"reverse", "meta"}


def test_a_blank_or_overlong_distilled_target_falls_back_to_the_reference(monkeypatch):
    translations = itertools.cycle(["", "This is it.", "This " * 300])
    monkeypatch.setattr(
        Translator, "translate", lambda _, lines: [next(translations) for _ in lines]
    )
    context = factories.open_context(RunDirectory("A"))
    real = context.tokenizer.decode(context.dataset.train.target[:3].tolist())
    targets = distill_targets(context, "A").target[:3]
    assert context.tokenizer.decode(targets.tolist()) == [real[0], "This is it.", real[2]]


def test_reverse_corpora_drop_targets_with_the_unknown_id():
    dataset = factories.open_dataset(RunDirectory("A"))
    unk_id = dataset.tokenizer.unk_id
    sources = PackedSequences.from_lists([[5, 0], [unk_id, 6, 0], [7, 0]])
    targets = PackedSequences.from_lists([[8, 0], [9, 0], [10, 0]])
    corpora = [WeightedCorpus(ParallelCorpus(sources, targets))]
    (weighted,) = dataset.reverse_corpora(corpora, keep_unknown=False)
    assert weighted.corpus.source.tolist() == [[8, 0], [10, 0]]
    assert weighted.corpus.target.tolist() == [[5, 0], [7, 0]]


def test_two_tables_are_two_corpora(conmt):
    Path("a.tsv").write_text("de\ten\n" + "".join(f"Satz {n}.\tLine {n}.\n" for n in range(9)))
    Path("b.csv").write_text("en,fr\n" + "".join(f"Row {n}.,Rang {n}.\n" for n in range(12)))
    assert conmt(f"train --train a.tsv b.csv {SMALL_FLAGS} --meta-steps 0 --out new") is None
    run = RunDirectory("new")
    assert (run.read_config().source_lang, run.read_config().target_lang) == ("de,fr", "en")
    assert run.read_metadata()["train_lines"] == [9, 12]
    rows = (run.data / "valid.tsv").read_text().splitlines()
    assert all(row.split("\t")[1][:3] in ("Lin", "Row") for row in rows)


def test_reword_flag_works_on_a_run_with_a_custom_sampler(conmt, capsys):
    Path("identity_sampler.py").write_text(
        "def same(sources, *_):\n    return [[s] for s in sources]\n"
    )
    assert conmt(f"{TRAIN} --sampler identity_sampler:same --out new") is None
    assert not RunDirectory("new").get_checkpoints("reverse").final.exists()
    capsys.readouterr()
    assert conmt("evaluate new --source x --reference x --beam 1 --reword --json") is None
    scores = json.loads(capsys.readouterr().out)
    assert scores["synthetic"]
    assert scores["pair_chrf"] is not None
