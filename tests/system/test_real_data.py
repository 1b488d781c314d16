"""Tests on real corpora, which skip without CONMT_DATA, and on a realistic synthetic one."""

import runpy
import subprocess
import sys
from itertools import batched, chain, islice
from pathlib import Path

import pytest

from conmt_fast.config.options import TrainConfig
from conmt_fast.data.readers.corpora import read_pairs
from conmt_fast.data.readers.lines import read_lines
from conmt_fast.pipeline.context import load_inference_config
from conmt_fast.pipeline.opening import open_run
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.text.sentences import split_line


@pytest.mark.parametrize("pair, fast_align_error_rate", [("en-fr", 25.0), ("ro-en", 39.1)])
def test_the_aligner_is_within_two_points_of_fast_align(shared_data, pair, fast_align_error_rate):
    """benchmarks/aligner.py measures `fast_align_error_rate`, with systran-align 3.5."""
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/aligner.py")
    sides = [benchmark["load_side"](shared_data, pair, language) for language in pair.split("-")]
    gold = list(read_lines(shared_data / f"word-alignment/{pair}.gold"))
    _, links = benchmark["run_conmt_aligner"](sides, len(gold))
    assert benchmark["compute_error_rate"](links, gold) < fast_align_error_rate + 2


def test_control_characters_do_not_misalign_lines(shared_data):
    pairs = list(read_pairs([shared_data / f"multi30k/train.{side}" for side in ("de", "en")]))
    assert len(pairs) == 29_000
    assert (pairs[16509][0], pairs[16663][0]) == ("@@", "@@")
    assert not any("\t" in source for source, _ in pairs)


def test_a_script_without_spaces_trains_both_stages(shared_data, quick_train, tmp_path, capsys):
    for side in ("zh", "en"):
        lines = list(read_lines(shared_data / f"tatoeba-zh-en/all.{side}"))[::100]
        (tmp_path / f"a.{side}").write_text("\n".join(lines))
    metrics = quick_train(
        tmp_path / "run",
        "--vocab-size",
        1200,
        "--sampler",
        "paper",
        files=[tmp_path / "a.en", tmp_path / "a.zh"],
    )
    assert {entry["stage"] for entry in metrics} == {"base", "reverse", "meta"}
    assert "tok:zh" in capsys.readouterr().out


def test_three_sentences_on_a_line_are_split(shared_data, tmp_path):
    directory = shared_data / "tatoeba-de-en"
    files = [tmp_path / "train.de", tmp_path / "train.en"]
    for path in files:
        path.write_text("\n".join(islice(read_lines(directory / path.name), 10_000)))
    options = TrainConfig(train=tuple(map(str, files)), out=str(tmp_path / "run"), device="cpu")
    with open_run(options) as context:
        config = load_inference_config(context.run, context.tokenizer)

    def split_segments(line):
        final_words = config.sentence_final_words
        return split_line(line, config.language, final_words, config.sentences_per_segment)

    groups = list(batched(read_lines(directory / "test.de"), 3))
    mismatches = [
        group
        for group in groups
        if split_segments(" ".join(group)) != list(chain(*map(split_segments, group)))
    ]
    assert len(mismatches) < 0.005 * len(groups)


@pytest.mark.slow
def test_the_scale_benchmark_reaches_its_first_step(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/scale.py"
    subprocess.run([sys.executable, script, tmp_path, "--pairs", "2000"], check=True)
    assert len(set(read_lines(tmp_path / "2000.de"))) == 2000
    assert RunDirectory(tmp_path / "run-2000").read_metrics()[0]["step"] == 1
