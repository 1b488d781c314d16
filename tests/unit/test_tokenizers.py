"""SentencePiece tokenizers and language codes."""

import io
import pickle
from functools import cache
from random import Random

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.config.options import TrainConfig
from conmt_fast.data import statistics
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.languages import find_language, find_matching_code, get_file_language
from conmt_fast.data.statistics import scan_inputs
from conmt_fast.data.tokenizers.base import SOURCE, TARGET
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.case_marks import CaseMarks
from conmt_fast.text.normalization import normalize_text

TEXTS = ["你好，世界！", "x² … ﬁn", "Quoi\u202f? 5\xa0€", "ខ្ញុំ\u200bទៅ"]


def test_every_text_round_trips():
    tokenizer = SentencePieceTokenizer.train(TEXTS, 40)
    texts = [*TEXTS, "Tom wohnt in 東京 und zahlt 5\u2009€. 😀"]
    assert tokenizer.decode(tokenizer.encode(list(map(normalize_text, texts)), TARGET)) == texts


def test_a_special_space_without_a_piece_becomes_plain_in_a_source():
    tokenizer = SentencePieceTokenizer.train(TEXTS, 40)
    assert tokenizer.decode(tokenizer.encode(["5\u2009€\xa0!"], SOURCE)) == ["5 €\xa0!"]


def test_the_vocab_size_excludes_the_byte_pieces():
    assert len(SentencePieceTokenizer.train(TEXTS, 35)) == 35 + 256
    with pytest.raises(UserError, match="cannot hold the text's alphabet"):
        SentencePieceTokenizer.train(TEXTS, 10)


def test_characters_outside_the_sample_get_a_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_SAMPLE_PAIRS", 10)
    characters = [chr(0x4E00 + index) for index in range(300)]
    (tmp_path / "a.tsv").write_text("".join(f"a word\t{text}\n" for text in characters[:200]))
    (tmp_path / "more").write_text("\n".join(characters[200:]))
    config = TrainConfig(train=(str(tmp_path / "a.tsv"),), monolingual=str(tmp_path / "more"))
    sample = statistics.sample_vocabulary_text(config, scan_inputs(config))
    processor = sentencepiece.SentencePieceProcessor(
        model_proto=SentencePieceTokenizer.train(sample, 400).model
    )
    assert processor.unk_id() not in processor.piece_to_id(characters)


WORDS = ["der", "die", "straße", "haus", "a", "aaaa", "ёлка", "стоит", "σκύλος"]
WORDS += ["我今天", "没有时间"]
WORDS += ["नहीं", "ไม่มีเวลา", "مرحبا", "𞤀𞤣𞤤𞤢𞤥", "12", ",", ".", "?!", "ﬁn", "§", "¶"]
UNKNOWN_WORDS = ["東京", "😀", "<s>", "ŋ"]
DEFAULT_SPEC = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
# Whether the word cache applies, and the changes to DEFAULT_SPEC.
MODELS = {
    "bpe": (True, {}),
    "symbols": (True, {"user_defined_symbols": ["§", "¶", "?!"]}),
    "no bytes": (True, {"byte_fallback": False}),
    "unigram": (False, {"model_type": "unigram"}),
    "nfkc": (False, {"normalization_rule_name": "nmt_nfkc"}),
    "pieces span spaces": (False, {"split_by_whitespace": False}),
    "no dummy prefix": (False, {"add_dummy_prefix": False}),
    "extra spaces": (False, {"remove_extra_whitespaces": False}),
    "space as suffix": (False, {"treat_whitespace_as_suffix": True}),
}
FRAGMENTS = st.sampled_from([*WORDS, *[" "] * 12, *"aeiёσ"])


@cache
def train_model(name):
    """Return our tokenizer, and the reference processor of the same model."""
    rng = Random(0)
    lines = [" ".join(rng.choices(WORDS, k=6)) for _ in range(200)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **DEFAULT_SPEC | MODELS[name][1],
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return SentencePieceTokenizer(model.getvalue()), reference


@pytest.mark.parametrize("name", MODELS)
@given(
    texts=st.lists(st.lists(FRAGMENTS, max_size=12).map("".join), min_size=8, max_size=12),
    unknown=st.sampled_from(UNKNOWN_WORDS),
)
def test_encoding_equals_that_of_sentencepiece_on_whole_sentences(name, texts, unknown):
    tokenizer, reference = train_model(name)
    assert (tokenizer._word_cache is not None) == MODELS[name][0]
    texts = [*texts, f"haus{unknown} {unknown} {unknown}{texts[0]}"]
    expected = reference.encode(texts, add_eos=True)
    for _ in ("cold", "cached"):
        assert tokenizer.encode_packed(texts).tolist() == expected


def test_a_space_symbol_in_the_text_is_encoded_as_sentencepiece_does():
    tokenizer, reference = train_model("bpe")
    texts = ["der▁haus▁die"]
    assert tokenizer.encode_packed(texts).tolist() == reference.encode(texts, add_eos=True)


@pytest.mark.parametrize("name", MODELS)
@given(seed=st.integers())
def test_decoding_equals_that_of_sentencepiece(name, seed):
    rng = Random(seed)
    tokenizer, reference = train_model(name)
    ids = range(len(tokenizer))
    weights = [
        0.05 if reference.is_byte(i) else 20 if tokenizer.get_piece(i) == "▁" else 1 for i in ids
    ]
    sentences = [rng.choices(ids, weights, k=rng.randrange(6)) for _ in range(40)]
    assert tokenizer.decode_packed(PackedSequences.from_lists(sentences)) == list(
        map(reference.decode, sentences)
    )


def test_a_full_word_cache_stays_bounded_and_correct(monkeypatch):
    monkeypatch.setattr("conmt_fast.data.tokenizers.sentencepiece._CACHE_CAPACITY", 40)
    original, reference = train_model("bpe")
    tokenizer = pickle.loads(pickle.dumps(original))
    rng = Random(0)
    for _ in range(100):
        texts = [" ".join(rng.choices(WORDS[:-2], k=4)) + rng.choice(WORDS[:-2]) for _ in range(8)]
        expected = [[*reference.encode(text), reference.eos_id()] for text in texts]
        assert tokenizer.encode_packed(texts).tolist() == expected
        assert len(tokenizer._word_cache.entries) <= 40


CODES = ["ace_Arab", "ace_Latn", "arb_Arab", "acm_Arab", "deu_Latn", "est_Latn", "spa_Latn"]
CODES += ["kor_Hang", "nob_Latn", "nno_Latn", "slk_Latn", "slv_Latn", "zho_Hans", "zho_Hant"]


@pytest.mark.parametrize(
    "language, code",
    [
        ("es", "spa_Latn"),
        ("et", "est_Latn"),
        ("sk", "slk_Latn"),
        ("ar", "arb_Arab"),
        ("ko", "kor_Hang"),
        ("no", "nob_Latn"),
        ("zh-TW", "zho_Hant"),
        ("Deutsch", "deu_Latn"),
        ("ace_Arab", "ace_Arab"),
        ("gsw", None),
        ("da", None),
        ("sp", None),
    ],
)
def test_a_language_matches_its_code_or_none(language, code):
    assert find_matching_code(language, CODES) == code


def test_ordinary_words_and_suffixes_name_no_language():
    assert [get_file_language(f"a.{suffix}") for suffix in ("de.GZ", "src", "txt")] == [
        "de",
        None,
        None,
    ]
    assert find_language("German is hard") is None


@cache
def train_with_cased_symbols():
    return SentencePieceTokenizer.train(["Ⅱ. Teil ab", "ⅰ Ⓐ Heinrich Ⅷ"], 60, case_marks=True)


@given(st.text("ⅡⅱⅠⅰⒶⓐⅢaAbB .", max_size=8).map(normalize_text))
def test_cased_symbols_round_trip(text):
    tokenizer = train_with_cased_symbols()
    assert tokenizer.decode(tokenizer.encode([text], TARGET)) == [text]


def test_a_vocabulary_without_the_capital_of_a_symbol_still_marks_it():
    assert CaseMarks("aⅱ").add("a Ⅱ") == "a\x03\x01 ⅱ"


def test_a_vocabulary_that_replaces_target_characters_is_reported(capsys):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ฉันทำน้ำ a b"]),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    tokenizer = SentencePieceTokenizer(model.getvalue())
    with pytest.raises(UserError, match=r"th.model .* 2 of 3 targets.*U\+0E33.*U\+00B2"):
        tokenizer.validate_targets(["ฉันทำน้ำ", "ทำ m²", "a\xa0b"], "th.model")
    tokenizer.validate_targets(["a…", *["a b"] * 30], "th.model")
    assert "… (U+2026)" in capsys.readouterr().err
    SentencePieceTokenizer.train(TEXTS, 40).validate_targets([*TEXTS, "ทำ"], "identity.model")
    assert capsys.readouterr().err == ""
