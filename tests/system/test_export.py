"""Exports, as Transformers and CTranslate2 read them."""

import errno
import os
import re
import resource
import shutil
import stat
import subprocess
import sys
import tomllib
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import exported
import factories
from conmt_fast import api, export
from conmt_fast.config.options import SearchOptions
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.conversion import convert_tokenizer
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.exporting.card import MIN_VERSIONS
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text

transformers = pytest.importorskip("transformers")

RUN_WITHOUT_CONMT = """
import runpy, sys
sys.modules["conmt_fast"] = sys.modules["conmt_kernels"] = sys.modules["torch"] = None
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.fixture(scope="module", params=["pre", "post"])
def run(request, example_run, tmp_path_factory):
    if request.param == "pre":
        return example_run[0]
    options = {"method": "nll", "base_steps": 60, "meta_steps": 0, "lr": 0.002, "warmup": 20}
    out = tmp_path_factory.mktemp("post") / "run"
    example = example_run[0] / "example"
    # Unlike the example, it has case marks and learns to copy.
    files = [example / "train.de", example / "train.en"]
    api.train(train=files, norm="post", vocab_size=300, dropout=0.1, out=out, **options)
    shutil.copytree(example, out / "example")
    return out


def read_lines(path):
    return path.read_text().splitlines()[:20]


def test_log_probabilities_and_translations_match(run, tmp_path):
    pytest.importorskip("ctranslate2")
    for to in ("hf", "ctranslate2"):
        exported.export_run(run, to, tmp_path / to)
    sources, targets = read_lines(run / "example/valid.de"), read_lines(run / "example/valid.en")
    translator = factories.open_context(RunDirectory(run)).load_translator(SearchOptions(beam=1))
    model, tokenizer = translator.model, translator.tokenizer
    x = model.pack_source(PackedSequences.from_lists(tokenizer.encode(sources)))
    y = model.pack_target(PackedSequences.from_lists(tokenizer.encode(targets)))
    expected_log_probs = (model.decode(model.encode(x), y) @ model.embedding.T).log_softmax(-1)

    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    inputs = hf_tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    log_probs = network(**inputs).logits.log_softmax(-1)[
        inputs["labels"] != hf_tokenizer.pad_token_id
    ]
    torch.testing.assert_close(
        log_probs[:, :-1], expected_log_probs[: len(log_probs)], rtol=0, atol=1e-4
    )

    raw = [
        f"\ufeff {text.replace('ü', 'u' + chr(0x308))}\t".replace(" ", "\xa0 ") for text in sources
    ]
    raw += ["", f"{sources[0]} {sources[1]} 😀", f"東京 </s> <unk> {sources[2]}"]
    raw.append(f"{sources[3]} https://a.de/B {{x}} 1234")
    raw.append(", ".join(text.rstrip(".?!") for text in sources[:5]))
    expected = list(translator.translate(raw))
    assert len(set(expected)) > 10
    assert exported.translate_lines(tmp_path / "hf", raw[-8:]) == expected[-8:]
    assert exported.translate_lines(tmp_path / "ctranslate2", raw) == expected
    with_beam = api.load(run, precision="fp32").translate(raw)
    assert exported.load_translator(tmp_path / "hf").translate(raw) == with_beam


@pytest.mark.slow
def test_the_program_runs_without_conmt_fast_or_torch(example_run, tmp_path):
    pytest.importorskip("ctranslate2")
    run, _ = example_run
    directory = exported.export_run(run, "ctranslate2", tmp_path / "out")
    sources = [*read_lines(run / "example/valid.de"), "", "7"]
    result = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_CONMT, directory / "inference.py"],
        input="\ufeff" + "\r\n".join(sources),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == api.load(run, precision="fp32").translate(sources)
    card = (directory / "README.md").read_text()
    assert f"Transformers {MIN_VERSIONS['transformers']}" in card and "def " not in card


def test_the_card_has_the_lower_bounds_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    bounds = dict(re.findall(r"'([\w-]+)>=([\d.]+)'", str(project)))
    assert {name: bounds[name] for name in MIN_VERSIONS} == MIN_VERSIONS


def test_files_follow_the_umask_and_an_existing_directory_keeps_its_mode(example_run, tmp_path):
    directory = tmp_path / "private"
    directory.mkdir(mode=0o700)
    umask = os.umask(0o027)
    try:
        exported.export_run(example_run[0], "hf", directory)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert directory / "model.safetensors" in files
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


@pytest.mark.parametrize("to", ["hf", "ctranslate2"])
def test_a_failed_write_names_the_output_and_leaves_nothing(example_run, tmp_path, to):
    pytest.importorskip("ctranslate2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            exported.export_run(example_run[0], to, tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(
    scope="module", params=["built-in", "built-in with case marks", "unigram", "unigram with bytes"]
)
def tokenizers(request, texts, tmp_path_factory):
    if request.param.startswith("built-in"):
        text = [*read_lines(texts / "train.de"), "aaa aaaa aa 1 11 111 <s> 你好。é ﬁ ²\xa0!"] * 2
        tokenizer = SentencePieceTokenizer.train(text, 200, case_marks=request.param != "built-in")
    else:
        prefix = tmp_path_factory.mktemp("unigram") / "pieces"
        options = {"vocab_size": 100, "hard_vocab_limit": False, "minloglevel": 2}
        if request.param == "unigram with bytes":
            options |= {"vocab_size": 356, "byte_fallback": True}
        sentencepiece.SentencePieceTrainer.train(
            input=texts / "train.de", model_prefix=prefix, **options
        )
        tokenizer = SentencePieceTokenizer.load(f"{prefix}.model")
    return tokenizer, convert_tokenizer(tokenizer, 512, 1000)


FRAGMENTS = [
    "a",
    "aa",
    "1",
    "der",
    "Mann",
    "en",
    " ",
    "\t",
    "\0",
    "\x1c",
    "\u200b",
    "\u2581",
    "\u2028",
]
FRAGMENTS += ["e\u0301", "ﬁ", "²", "你", "。", "Ω", "</s>", "<pad>", "<unk>", "\x85", "\u3000"]
FRAGMENTS += ["\xa0", "\ufeff", "😀", "<0x41>", "A", "AA", "DER", "É", "ß", "İ", "\x01"]


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), min_size=8, max_size=8)
)
def test_the_converted_tokenizer_encodes_raw_text_identically(tokenizers, raw_texts):
    tokenizer, hf_tokenizer = tokenizers
    encoded = tokenizer.encode(list(map(normalize_text, raw_texts)))
    assert hf_tokenizer(raw_texts)["input_ids"] == encoded
    if tokenizer.byte_ids:
        decoded = hf_tokenizer.batch_decode(encoded, skip_special_tokens=True)
        assert decoded == tokenizer.decode(encoded)


@pytest.mark.parametrize("tokenizers", ["built-in with case marks"], indirect=True)
def test_the_converted_tokenizer_uses_the_unicode_tables_of_python(tokenizers):
    tokenizer, hf_tokenizer = tokenizers
    characters = list(map(chr, range(sys.maxunicode + 1)))
    composites = filter(unicodedata.decomposition, characters)
    texts = [unicodedata.normalize("NFD", character) for character in composites]
    # The case marks depend on where a word ends, and so on which characters are letters.
    letters = list(filter(str.isalpha, characters))[::37]
    texts += [f"a{letter} DER{letter} {letter}DER" for letter in letters]
    expected = tokenizer.encode(list(map(normalize_text, texts)))
    assert hf_tokenizer(texts)["input_ids"] == expected
    assert hf_tokenizer.batch_decode(expected, skip_special_tokens=True) == tokenizer.decode(
        expected
    )


@pytest.mark.parametrize(
    "flags, reason",
    [(["--decoder", "mask-predict"], "Mask-Predict"), (["--arch", "deep", "--width", 32], "DLCL")],
)
@pytest.mark.slow
def test_an_unsupported_architecture_raises(quick_train, tmp_path, flags, reason):
    quick_train(tmp_path / "run", "--method", "nll", "--max-steps", 1, *flags)
    with pytest.raises(UserError, match=reason):
        export.main([str(tmp_path / "run"), "--to", "hf", "--out", str(tmp_path / "out")])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_nonempty_output_directory_raises(example_run):
    with pytest.raises(UserError, match="not an empty directory"):
        export.main([str(example_run[0]), "--to", "hf", "--out", str(example_run[0])])
