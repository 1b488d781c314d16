"""Invalid input causes a one-line error and a nonzero exit status, and creates no run directory."""

import sys

import pytest

from conmt_fast import train
from conmt_fast.cli.command import run_command

FILES = {
    "a.de": b"eins\nzwei\ndrei\n",
    "a.en": b"one\ntwo\nthree\n",
    "a.fr": b"un\ndeux\ntrois\n",
    "split.de": b"ei@@ ns\nzwei\ndr@@ ei\n",
    "short.en": b"one\ntwo\n",
    "latin.de": b"eins\nf\xfcnf\ndrei\n",
    "empty": b"",
    "blank": b"\n \n\n",
    "e.jsonl": b"[]\n",
    "wide.tsv": b"news\teins\tone\nnews\tzwei\ttwo\n",
    "c.toml": b"dropuot = 0.1\n",
}


@pytest.fixture
def get_train_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["train", *flags.split()])
        with pytest.raises(SystemExit) as exit_info:
            run_command(train.main)
        assert "\n" not in exit_info.value.code
        return exit_info.value.code

    return run


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--train a.de missing.en", "missing.en: no such file"),
        ("--train a.de short.en", "a.de has 3 lines but short.en has 2 lines"),
        ("--train a.de a.en --valid short.en a.de", "short.en has 2 lines but a.de has 3 lines"),
        ("--train latin.de a.en", "latin.de, line 2: not UTF-8"),
        ("--train empty empty", "empty and empty: empty"),
        ("--train a.de blank", "needs text on both sides"),
        ("--train . a.en", "is a directory or a pipe"),
        (
            "--train a.de a.en --equivalents e.jsonl",
            "e.jsonl has 1 lines but the training text has 3",
        ),
        ("--train a.de a.en --vocab a.de", "a.de is not a SentencePiece model"),
        ("--train a.de a.en --vocab empty", "empty is not a SentencePiece model"),
        ("--train a.de a.en --config c.toml", "unknown key 'dropuot'; did you mean dropout?"),
        (
            "--train a.de a.en --max-step 3",
            "unknown argument --max-step; did you mean --max-steps?",
        ),
        ("--train a.de a.en --max-steps 0", "--max-steps is 0; it must be at least 1"),
        ("--train a.de a.en --device gpu", "--device gpu cannot be used"),
        ("--train a.de a.en --device cpu --kernels cuda", "CUDA tensors only"),
        ("--train a.de a.en --init .", "is not a run directory"),
        ("--train a.de a.en --example", "either --train"),
        ("--train a.de a.en a.de", "a.de is unpaired"),
        ("--train a.en a.de a.en a.fr", "targets in de and in fr"),
        ("--train a.en a.de a.en a.fr --target-lang de", "targets in de and in fr"),
        ("--train a.en a.de --target-lang de,fr", "takes one language"),
        ("--train a.de a.en --valid a.en a.de", "in reverse order for de to en"),
        ("--train a.de a.en --source-lang en --target-lang de", "in reverse order"),
        ("--train a.de a.en --monolingual a.de", "is in the source language"),
        ("--train split.de a.en", "split.de, line 1: the text is split into subwords"),
        ("--train wide.tsv", "1='news', 2='eins', 3='one'; choose by --source-column"),
        ("--train wide.tsv --source-column 2 --target-column 4", "no unique column '4'"),
        ("--train a.de a.en --lr 1e39", "--lr is 1e+39; it must be"),
        ("--train a.de a.en --vocab-size 3000000000", "--vocab-size is 3000000000; it must be"),
    ],
)
def test_invalid_input_fails_before_anything_is_written(get_train_error, tmp_path, flags, message):
    assert message in get_train_error(f"{flags} --out run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("out", [".", "a.de"])
def test_other_files_are_never_overwritten(get_train_error, tmp_path, out):
    assert "choose another --out" in get_train_error(f"--train a.de a.en --out {out}")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == FILES


def test_the_process_prints_one_line(command, tmp_path):
    result = command("train", "--train", tmp_path / "no\nfile", "x", "--out", tmp_path / "run")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
