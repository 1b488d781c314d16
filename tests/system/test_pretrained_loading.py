"""What a pretrained model's files say: its languages, its tokenizer and its adapter."""

import json
import shutil

import pytest
import sentencepiece
import torch

import factories
from conmt_fast import api
from conmt_fast.config.options import PretrainedOptions, SearchOptions
from conmt_fast.data.tokenizers.base import SOURCE, TARGET
from conmt_fast.data.tokenizers.pretrained import read_setup
from conmt_fast.models.pretrained_files import load_original
from conmt_fast.pipeline.context import open_model
from conmt_fast.runtime.errors import UserError

transformers = pytest.importorskip("transformers")
import pretrained_factories  # noqa: E402

T5_TASKS = {"task_specific_params": {"summarization": {}, "translation_en_to_de": {}}}


@pytest.fixture
def save_model(texts, tmp_path):
    return lambda family: pretrained_factories.save(family, tmp_path / "m", texts)


def update_json(path, entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def load_tokenizer(directory, source=None, target=None, **options):
    options = PretrainedOptions(source_lang=source, target_lang=target, **options)
    return open_model(str(directory), factories.FP32, SearchOptions(), options).tokenizer


def save_one_direction(family, directory, texts):
    """Save a model whose files say that it translates English to German."""
    pretrained_factories.save(family, directory, texts)
    find_id = transformers.AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids
    name, entries = {
        "t5": ("config", T5_TASKS),
        "marian": ("tokenizer_config", {"source_lang": "en", "target_lang": "deu"}),
        "mbart": ("config", {"decoder_start_token_id": find_id("de_DE")}),
        "m2m100": ("generation_config", {"forced_bos_token_id": find_id("__de__")}),
    }[family]
    update_json(directory / f"{name}.json", entries)
    return directory


@pytest.mark.parametrize("family", ["t5", "marian", "mbart", "m2m100"])
def test_a_direction_that_the_files_do_not_list_raises(family, texts, tmp_path):
    directory = save_one_direction(family, tmp_path / "m", texts)
    load_tokenizer(directory, "en-GB", "German")
    with pytest.raises(UserError, match=r"translates only .* to German;"):
        load_tokenizer(directory, "en", "es")
    if family in ("t5", "marian"):
        with pytest.raises(UserError, match="translates only English to German;"):
            load_tokenizer(directory, "fr", "de")
    if family == "t5":
        assert load_tokenizer(directory, "en", "es", source_prefix="a: ").setup.tags.prefix == "a: "


@pytest.mark.slow
@pytest.mark.parametrize("family, has_parent", [("marian", False), ("mbart", False), ("t5", True)])
def test_fine_tuning_teaches_a_direction_that_its_export_accepts(
    family, has_parent, texts, tmp_path
):
    start = {"pretrained": save_one_direction(family, tmp_path / "m", texts)}
    (tmp_path / "train.tsv").write_text("der Mann\tthe man\nder Arzt\tthe doctor")
    (tmp_path / "valid.tsv").write_text("Mann\tman")
    options = {"train": [tmp_path / "train.tsv"], "valid": [tmp_path / "valid.tsv"]}
    options |= {"method": "nll", "max_steps": 1, "source_lang": "en"}
    if has_parent:
        api.train(out=tmp_path / "parent", target_lang="de", **start, **options)
        start = {"init": tmp_path / "parent"}
    api.train(out=tmp_path / "run", target_lang="es", **start, **options)
    tags = load_tokenizer(tmp_path / "run/hf", "en", "es").setup.tags
    assert tags == read_setup(tmp_path / "run/pretrained").tags


@pytest.mark.parametrize("group", ["mul", "ROMANCE", "roa", "tai", "es+fr"])
def test_a_marian_language_group_accepts_its_members(group, save_model):
    directory = save_model("marian-tags")
    update_json(directory / "tokenizer_config.json", {"source_lang": group, "target_lang": "gem"})
    assert load_tokenizer(directory, "fr", "de").setup.tags.prefix == ">>deu<< "


def test_translate_logs_the_chosen_codes(save_model, conmt, tmp_path, capsys):
    (tmp_path / "in").write_text("\n")
    line = f"translate {save_model('nllb')} --input {tmp_path}/in --source-lang ps --target-lang"
    assert conmt(f"{line} qu") is None
    assert "pbt_Arab" in (log := capsys.readouterr().err) and "to quy_Latn" in log
    assert "such as srp_Cyrl" in conmt(f"{line} sr-Latn")


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"legacy_behaviour": True}, "legacy_behaviour"),
        ({"extra_special_tokens": []}, "no language codes"),
    ],
)
def test_a_tokenizer_that_ignores_the_target_language_raises(entries, message, save_model):
    directory = save_model("nllb")
    update_json(directory / "tokenizer_config.json", entries)
    with pytest.raises(UserError, match=message):
        load_tokenizer(directory, "de", "en")


def test_madlad_has_the_ids_of_its_sentencepiece_model(save_model, tmp_path):
    directory = save_model("madlad")
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "m-pieces/spiece.model"))
    tokenizer = load_tokenizer(directory, target="zh-TW")
    tokenizer.hf_tokenizer.save_pretrained(directory)
    saved = transformers.AutoTokenizer.from_pretrained(directory)
    for text in ("der Mann", "der 🦙 Mann ž", "<0x41>"):
        expected = reference.encode(f"<2zh_Hant> {text}", add_eos=True)
        assert tokenizer.encode([text], SOURCE) == [expected]
        assert saved(f"<2zh_Hant> {text}").input_ids == expected
        assert tokenizer.decode(tokenizer.encode([text], TARGET)) == [text]
    assert reference.piece_to_id("<2de>") in tokenizer.get_special_ids()
    with pytest.raises(UserError, match=r"--target-lang must be one of .* de, en, zh, zh_Hant$"):
        load_tokenizer(directory, "en", "fr")


def test_byt5_reads_the_space_after_its_prefix(save_model):
    (ids,) = load_tokenizer(save_model("byt5"), "de", "en").encode(["Tür"])
    assert ids == [byte + 3 for byte in "translate German to English: Tür".encode()] + [1]


def test_an_adapter_is_merged_into_its_base_model(texts, tmp_path):
    peft = pytest.importorskip("peft")
    base = save_one_direction("t5", tmp_path / "m", texts)
    config = peft.LoraConfig(r=2, task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    options = PretrainedOptions(source_lang="de", target_lang="en")
    network, _, _ = load_original(str(tmp_path / "adapter"), options)
    inputs = {"input_ids": torch.tensor([[5, 9, 1]]), "labels": torch.tensor([[7, 8, 1]])}
    expected = adapted.eval()(**inputs).logits
    torch.testing.assert_close(network(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert all(param.requires_grad for param in network.parameters())
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"m, the base model of .*adapter, cannot be loaded"):
        load_original(str(tmp_path / "adapter"), options)


def test_a_gated_model_asks_for_a_login(tmp_path, monkeypatch):
    def raise_gated_error(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raise_gated_error)
    with pytest.raises(UserError, match=r"is gated; .* hf auth login"):
        load_original(str(tmp_path), PretrainedOptions())
