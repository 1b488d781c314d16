"""The corrector of a run of source text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu import corpus_bleu

from conmt_fast.data.readers.test_sets import read_typed_pairs
from conmt_fast.inference.corrector_files import CORRECTOR_FILE, copy_model, read_corrector
from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.text.correction_learning import learn_corrector
from conmt_fast.text.layer import TextConfig, TextLayer
from conmt_fast.text.protected_spans import find_spans

PAIRS = [
    *[("idk if u can b there", "I don't know if you can be there.")] * 2,
    *[("ill go in a week", "I'll go in a week.")] * 3,
    ("one moth later", "One month later."),
]
SENTENCES = [
    *(clean for _, clean in PAIRS),
    *["So I think he is ill, and the good NASA team in Paris is really so slow."] * 2,
    "They said that the Straße was named for Henry VII and the EU.",
]
CORRECTOR = learn_corrector(SENTENCES, PAIRS, "en")


@pytest.mark.parametrize(
    "text, expected",
    [
        ("idk if u can", "I don't know if you can"),
        ("Go. Idk.", "Go. I don't know."),
        ("THE NASA TEAM IN PARIS IS SLOW. U CAN GO", "The NASA team in Paris is slow. You can go"),
        ("I THINK NVIDIA IS IN THE STRASSE AT IBM", "I think Nvidia is in the Straße AT IBM"),
        ("he is REALLY slow", "he is really slow"),
        ("Goooood, he is sooo slowwww", "Good, he is so slow"),
        ("THE TEAM IS AT https://A.ORG/U {TEAM}", "The team is AT https://A.ORG/U {TEAM}"),
    ],
)
def test_typed_forms_are_corrected(text, expected):
    assert CORRECTOR.correct(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *SENTENCES,
        "a moth is ill",
        "plan B is a u-turn in row 7b, b.c. or #u",
        "NASA EU",
        "B is good.",
        "it is SO slow in Henry viii",
        "the Good Team",
        "www and zzz",
        "",
    ],
)
def test_text_that_may_be_right_is_unchanged(text):
    assert CORRECTOR.correct(text) == text


WORDS = ["u", "U", "IDK", "TEAM", "sooo", "SLOW", "7", "%s", "<b>", "a@b.org", "{u}", "-", "."]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join))
def test_protected_spans_are_unchanged(text):
    actual, expected = ([s.text for s in find_spans(t)] for t in (CORRECTOR.correct(text), text))
    assert actual == expected


class EchoEngine:
    def count_tokens(self, texts):
        return [len(text.split()) for text in texts]

    def find_unknown_characters(self, characters):
        return []

    def generate_candidates(self, texts, count):
        return [[(text, 0.0, False, False)] for text in texts]


def test_a_stored_text_layer_corrects_all_but_glossary_terms():
    config = TextConfig(glossary=[("u boat", "u boat")], corrector=CORRECTOR)
    config = TextConfig.from_dict(json.loads(json.dumps(config.to_dict())))
    [[translation]] = TextLayer(EchoEngine(), config).translate(["u have a u boat"])
    assert translation.text == "you have a u boat"


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"words": []}', '{"replacements": {}, "words": [1]}']
    + [json.dumps({"replacements": {"u": value}, "words": []}) for value in ("", 1)],
)
def test_a_corrupt_file_is_reported(tmp_path, text):
    (tmp_path / CORRECTOR_FILE).write_text(text)
    with pytest.raises(CorruptFileError, match=CORRECTOR_FILE):
        read_corrector(tmp_path / "model.safetensors")


def test_a_copied_model_does_not_get_an_earlier_corrector(tmp_path):
    (weights := tmp_path / "stage/final").parent.mkdir()
    weights.write_text("weights")
    (tmp_path / CORRECTOR_FILE).write_text(json.dumps(CORRECTOR.to_dict()))
    copy_model(weights, tmp_path / "model")
    assert read_corrector(tmp_path / "model") is None


@pytest.mark.parametrize("corpus, language", [("rocs-mt", "en"), ("typed-de", "de")])
def test_unseen_lines_come_closer_to_their_corrections(shared_data, corpus, language):
    train, test = (
        read_typed_pairs(*(shared_data / corpus / f"{split}{n}.{language}" for n in (".typed", "")))
        for split in ("train", "test")
    )
    corrector = learn_corrector([clean for _, clean in train], train, language)
    typed, clean = zip(*test, strict=True)
    before, after, unchanged = (
        corpus_bleu(list(lines), [clean]).score
        for lines in (typed, map(corrector.correct, typed), map(corrector.correct, clean))
    )
    assert after > before + 1 and unchanged > 98
