"""Exports of pretrained models, and CTranslate2 directories as the model of a command."""

import json
import shutil

import pytest

import exported
from conmt_fast import api
from conmt_fast.data.tokenizers.pretrained import load_tokenizer
from conmt_fast.runtime.errors import UserError

transformers = pytest.importorskip("transformers")
converters = pytest.importorskip("ctranslate2.converters")
import pretrained_factories  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")

LANGUAGES = {"source_lang": "de", "target_lang": "en"}
LANGUAGE_FLAGS = "--source-lang de --target-lang en"
SOURCES = ["der Mann", "die Frau sieht den Hund </s>"]
SLOW_FAMILIES = ["mbart", "mbart50", "t5-untied", "madlad"]
FAMILIES = [
    *("t5", "marian", "nllb"),
    *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW_FAMILIES),
]


def translate_greedily(model, **options):
    return api.load(model, beam=1, precision="fp32", **options).translate(SOURCES)


def save_convertible_model(family, directory, texts):
    """Add the properties of the published models on which CTranslate2's converter relies."""
    pretrained_factories.save(family, directory, texts, lively=True)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    padding_rows = slice(len(load_tokenizer(directory)) - (family == "marian"), None)
    network.get_output_embeddings().weight.detach()[padding_rows] = 0
    network.config.update({"normalize_before": True, "normalize_embedding": True})
    if family.startswith("mbart"):
        network.resize_token_embeddings(padding_rows.start)
        transformers.AutoTokenizer.from_pretrained(directory, bos_token="<s>").save_pretrained(
            directory
        )
    network.save_pretrained(directory)
    return directory


def convert_with_ctranslate2(original, directory):
    converters.TransformersConverter(str(original)).convert(str(directory))
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def converted_run(example_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted") / "export"
    return exported.export_run(example_run[0], "ctranslate2", directory)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_conversion_of_a_pretrained_model_gives_its_output(family, texts, tmp_path, conmt):
    original = save_convertible_model(family, tmp_path / "m", texts)
    expected = translate_greedily(original, **LANGUAGES)
    assert len(set(expected)) == len(SOURCES)
    for to in ("hf", "ctranslate2"):
        assert conmt(f"export {original} --to {to} --out {tmp_path / to} {LANGUAGE_FLAGS}") is None
        assert exported.translate_lines(tmp_path / to, SOURCES) == expected
    assert "no further training" in (tmp_path / "hf/README.md").read_text()
    assert translate_greedily(tmp_path / "ctranslate2") == expected
    converted = convert_with_ctranslate2(original, tmp_path / "converted")
    assert translate_greedily(converted, **LANGUAGES) == expected


def test_a_language_code_does_not_count_in_the_score(texts, tmp_path, conmt):
    original = pretrained_factories.save("mbart50", tmp_path / "m", texts, lively=True)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(original)
    network.final_logits_bias[
        0, len(transformers.AutoTokenizer.from_pretrained(original)) - 54 :
    ] = -30
    network.final_logits_bias[0, :4] = -30  # CTranslate2 omits suppressed tokens from the softmax
    network.final_logits_bias[0, network.config.eos_token_id] = 3
    network.save_pretrained(original)
    conmt(f"export {original} --to ctranslate2 --out {tmp_path}/out {LANGUAGE_FLAGS}")
    ((expected,),) = api.load(original, precision="fp32", **LANGUAGES).n_best(SOURCES[:1], 1)
    ((actual,),) = api.load(tmp_path / "out").n_best(SOURCES[:1], 1)
    assert actual.text == expected.text
    assert actual.score == pytest.approx(expected.score, rel=0.05)


def test_commands_give_the_output_of_an_int8_export(
    example_run, converted_run, conmt, tmp_path, capsys
):
    run, directory = example_run[0], tmp_path / "int8"
    assert conmt(f"export {run} --to ctranslate2 --quantization int8 --out {directory}") is None
    sizes = [(path / "model.bin").stat().st_size for path in (directory, converted_run)]
    assert sizes[0] < 0.4 * sizes[1]
    sources = [*(run / "example/valid.de").read_text().splitlines()[:20], "", "§ 4"]
    expected = exported.load_translator(directory).translate(sources)
    assert len(set(expected)) > 10
    (directory / "inference.py").write_text("raise SystemExit('the directory was run')")

    (tmp_path / "in.de").write_text("\n".join(sources))
    assert conmt(f"translate {directory} --input {tmp_path}/in.de --output {tmp_path}/out") is None
    assert (tmp_path / "out").read_text().splitlines() == expected
    capsys.readouterr()
    files = f"--source {tmp_path}/in.de --reference {tmp_path}/out"
    assert conmt(f"evaluate {directory} {files} --json") is None
    assert json.loads(capsys.readouterr().out)["bleu"] == pytest.approx(100)


def test_search_options_apply_to_an_export(example_run, converted_run, tmp_path):
    source = (example_run[0] / "example/valid.de").read_text().splitlines()[0]
    (tmp_path / "terms.tsv").write_text(f"{source.split()[1]}\tzebra\n")
    assert (
        "zebra" in api.load(converted_run, glossary=tmp_path / "terms.tsv").translate([source])[0]
    )
    options = {"beam": 3, "length_penalty": 0.5, "precision": "fp32"}
    (expected,) = api.load(example_run[0], **options).n_best([source], 2)
    (actual,) = api.load(converted_run, **options).n_best([source], 2)
    assert [text for text, _ in actual] == [text for text, _ in expected]
    # CTranslate2 omits the suppressed tokens from its softmax, which raises a score a little.
    assert expected[0].score <= actual[0].score < 0.8 * expected[0].score


@pytest.mark.parametrize(
    "line, message",
    [
        ("translate {export} --target-lang fr", "trained for en, not fr"),
        ("translate {export} --checkpoint base", "leave out --checkpoint"),
        ("export {export} --to hf --out {out}", "is a CTranslate2 model"),
        ("export {run} --to hf --out {out} --quantization int8", "needs --to ctranslate2"),
        ("export {run} --to hf --out {out} --target-lang fr", "trained for en, not fr"),
        ("export {out}/missing --to hf --out {out}", "is not a run directory"),
    ],
)
def test_contradictory_flags_raise(line, message, example_run, converted_run, conmt, tmp_path):
    paths = {"export": converted_run, "run": example_run[0], "out": tmp_path / "out"}
    assert message in conmt(line.format(**paths))
    assert not paths["out"].exists()


@pytest.mark.parametrize(
    "contents, message",
    [
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "no Transformers tokenizer"),
        ({"inference.json": None, "shared_vocabulary.json": '["x", "y"]'}, "not the model's"),
        ({"inference.json": "{}"}, "inference.json is missing or corrupt"),
        ({"model.bin": ""}, "cannot be loaded"),
        ({"tokenizer.json": "{}"}, "cannot be loaded"),
    ],
)
def test_an_incomplete_directory_raises(contents, message, converted_run, tmp_path):
    directory = shutil.copytree(converted_run, tmp_path / "copy")
    for name, text in contents.items():
        (directory / name).unlink()
        if text is not None:
            (directory / name).write_text(text)
    with pytest.raises(UserError, match=message) as raised:
        api.load(directory)
    assert "\n" not in str(raised.value)
