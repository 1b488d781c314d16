"""Perturbations, protected spans, copy examples and case marks."""

import sys
import unicodedata
from random import Random
from typing import get_args

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

from conmt_fast.augmentation.copy_examples import generate_copy_examples
from conmt_fast.config.options import PerturbationName
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.base import TARGET
from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.text.case_marks import MARKS, CaseMarks
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.perturbations import (
    PERTURBATIONS,
    apply_perturbations,
    apply_random_perturbations,
    scan_protected_spans,
)
from conmt_fast.text.protected_spans import PROTECTED_SPAN
from conmt_fast.text.synthetic_spans import SPAN_GENERATORS
from conmt_fast.training.collator import Perturber

SENTENCES = [
    "Über den Fluss fährt er nicht, glaube ich.",
    "Ёлка стоит там, где она была.",
    "Ο σκύλος τρέχει στον κήπο.",
    "我今天没有时间，对不起。",
    "मैं आज नहीं आऊँगा।",
    "ฉันไม่มีเวลาวันนี้",
    "𐌰𐍄𐍄𐌰 𐌿𐌽𐍃𐌰𐍂",
]
SPANS = ["3,5", "030-1234", "https://Ex.com/A_b?x=1", "a.B@c.de", "{userName}", "%1$s", "👍🏽"]


def sample_variants(text, name, language=None):
    return {apply_perturbations(text, [name], Random(seed), language) for seed in range(60)}


def test_the_option_lists_every_perturbation():
    assert set(get_args(PerturbationName)) == set(PERTURBATIONS)


@pytest.mark.parametrize(
    "name, text, variants",
    [
        ("lower", "Er ruft {Name} an.", {"er ruft {Name} an."}),
        ("capitals", "Die Straße, www.a.de", {"DIE STRASSE, www.a.de"}),
        ("capitals", "siehe example.com", {"SIEHE example.com"}),
        ("title", "wie geht's dir", {"Wie Geht's Dir"}),
        ("accents", "Füße, café", {"Fusse, cafe", "Fuesse, cafe"}),
        ("accents", "Știu că e așa", {"Stiu ca e asa"}),
        ("accents", "नहीं がぎ й", {"नहीं がぎ й"}),
        ("joined", "ab cd 5 ef", {"abcd 5 ef"}),
        ("emphasis", "Das ist {so} 5", {"DAS ist {so} 5", "Das IST {so} 5"}),
        (
            "elongated",
            "gut 5",
            {"guuut 5", "guuuut 5", "guuuuut 5", "guttt 5", "gutttt 5", "guttttt 5"},
        ),
        ("split", "a abc 123", {"a a bc 123", "a ab c 123"}),
        ("punctuation", "Ja, 3,5?", {"Ja, 3,5", "Ja 3,5", "Ja, 3,5??", "Ja, 3,5 ?", "Ja, 3,5?!"}),
    ],
)
def test_each_perturbation_generates_the_expected_variants(name, text, variants):
    assert sample_variants(text, name) == variants


@pytest.mark.parametrize(
    "name, language, text, expected",
    [
        ("capitals", "tr", "Annem kiviyi pişirdi.", "ANNEM KİVİYİ PİŞİRDİ."),
        ("capitals", None, "Annem kiviyi pişirdi.", "ANNEM KİVİYİ PİŞİRDİ."),
        ("capitals", "az", "bir qız", "BİR QIZ"),
        ("capitals", None, "Ştiu că vii şi tu", "ŞTIU CĂ VII ŞI TU"),
        ("capitals", "el", "Ο σκύλος, ταΐζω", "Ο ΣΚΥΛΟΣ, ΤΑΪΖΩ"),
        ("lower", "tr", "Irmak", "ırmak"),
        ("lower", None, "İzmir Irmak", "izmir ırmak"),
        ("lower", "de", "In İzmir", "in izmir"),
        ("title", "tr", "iki ırmak", "İki Irmak"),
        ("title", "nl", "het ijs", "Het IJs"),
    ],
)
def test_case_follows_the_rules_of_the_language(name, language, text, expected):
    assert sample_variants(text, name, language) == {expected}


def test_the_perturber_passes_its_language():
    tokenizer = SentencePieceTokenizer.train(["bir kivi", "BİR KİVİ"], 40, case_marks=True)
    perturber = Perturber(tokenizer, ["capitals"], 50, source_rate=1.0, language="tr")
    perturbed = perturber.perturb_sources(Random(0), tokenizer.encode_packed(["bir kivi"]))
    assert tokenizer.decode_packed(perturbed) == ["BİR KİVİ"]


@pytest.mark.parametrize("text", ["Du kommst?!", "„Du kommst?...“", "你来？！", "أنت قادم؟!"])
def test_a_question_with_several_marks_stays_a_question(text):
    variants = sample_variants(text, "punctuation")
    assert len(variants) > 2 and all(set(variant) & set("?？؟") for variant in variants)


@pytest.mark.parametrize(
    "text, fixed",
    [
        ("我不喜欢你。", ["不"]),
        ("他们有三百二十个朋友和{n}条小狗。", ["三百二十", "{n}"]),
        ("不，我明天去。", ["不，"]),
        ("わたしは行きません。", ["ません"]),
        ("오늘은 가지않았어요", ["않"]),
        ("ฉันไม่มีเวลาวันนี้", ["ไม่"]),
    ],
)
def test_negations_and_numerals_stay_intact(text, fixed):
    variants = {apply_random_perturbations(text, PERTURBATIONS, Random(n)) for n in range(200)}
    assert len(variants) > 5
    assert all(variant.count(part) == 1 for variant in variants for part in fixed)


def test_a_typo_removes_no_ideograph():
    assert all(set(variant) == set("我喜欢你") for variant in sample_variants("我喜欢你", "typo"))


@pytest.mark.parametrize("text", SENTENCES)
def test_a_typo_is_one_edit_in_any_script(text):
    def extract_letters(variant):
        return [c for c in variant.lower() if not unicodedata.category(c).startswith("M")]

    variants = sample_variants(text, "typo")
    assert len(variants) > 6
    assert all(
        OSA.distance(extract_letters(variant), extract_letters(text)) <= 1 for variant in variants
    )


@settings(max_examples=200)
@given(st.sampled_from(SENTENCES), st.lists(st.sampled_from(SPANS), max_size=3), st.integers())
def test_perturbation_preserves_spans_and_is_deterministic(text, spans, seed):
    words = text.split(" ")
    source = " ".join([*words[:2], *spans, *words[2:]])
    result = apply_random_perturbations(source, PERTURBATIONS, Random(seed))
    assert result == normalize_text(result)
    assert result == apply_random_perturbations(source, PERTURBATIONS, Random(seed))
    assert all(span in result for span in spans)


@given(st.text(max_size=30), st.integers())
def test_any_text_can_be_perturbed(text, seed):
    text = normalize_text(text)
    assert bool(apply_perturbations(text, PERTURBATIONS, Random(seed))) == bool(text)


def test_protected_spans_are_matched_completely():
    text = f"Siehe {', '.join(SPANS)}. 50%s (www.a.de)"
    assert [match[0] for match in PROTECTED_SPAN.finditer(text)] == [*SPANS, "50", "www.a.de"]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*SPANS, *"a1 .,-%s<>{}@€", "500", " a", "www.", "www.a", "<b>"])).map(
        "".join
    )
)
def test_the_search_by_hints_equals_a_full_search(text):
    assert scan_protected_spans(text) == [match.span() for match in PROTECTED_SPAN.finditer(text)]


def test_every_digit_and_emoji_is_a_hint():
    characters = "".join(map(chr, range(sys.maxunicode + 1)))
    pattern = r"[\p{Nd}\p{Extended_Pictographic}\p{Regional_Indicator}]"
    assert [c for c in regex.findall(pattern, characters) if not scan_protected_spans(c)] == []


def test_batch_perturbation_equals_per_sentence_perturbation():
    tokenizer = SentencePieceTokenizer.train(SENTENCES, 200, case_marks=True)
    max_length = 20
    sources = SENTENCES * 6
    texts = [*SENTENCES, *(text[::-1] for text in sources[len(SENTENCES) :])]
    rng = Random(0)
    mask = [rng.random() < 0.5 or text in SENTENCES for text in texts]
    expected = []
    for text, is_selected in zip(texts, mask, strict=True):
        (original,) = tokenizer.encode([text])
        (ids,) = tokenizer.encode(
            [apply_random_perturbations(text, PERTURBATIONS, rng) if is_selected else text]
        )
        expected.append(ids if len(ids) <= max_length else original)
    batches = (PackedSequences.from_lists(tokenizer.encode(batch)) for batch in (texts, sources))
    perturber = Perturber(tokenizer, PERTURBATIONS, max_length, paraphrase_rate=0.5)
    assert perturber.perturb_paraphrases(Random(0), *batches).tolist() == expected


@pytest.mark.parametrize("name", [name for name in SPAN_GENERATORS if name != "foreign characters"])
def test_synthetic_spans_are_protected_spans(name):
    spans = [SPAN_GENERATORS[name](["Haus"], Random(seed)) for seed in range(200)]
    assert all(PROTECTED_SPAN.sub("", span) == "" for span in spans)


def test_a_synthetic_span_replaces_aligned_words():
    rng = Random(0)
    sentences = [rng.sample(range(12), 4) for _ in range(300)]
    sources = [" ".join(f"q{chr(97 + n)}" for n in words) for words in sentences]
    # The second and third words are swapped.
    targets = [" ".join(f"z{chr(97 + w[n])}" for n in (0, 2, 1, 3)) for w in sentences]
    replaced_count = 0
    for source, target in generate_copy_examples(sources, targets, 300, rng):
        translated = [
            w.replace("q", "z") if w in " ".join(sources).split() else w for w in source.split()
        ]
        assert sorted(translated) == sorted(target.split())
        replaced_count += len(translated) == 4
    assert replaced_count > 50


@settings(max_examples=300)
@given(st.text("aAbBßıIİΣσς ,1\u0308", max_size=12).map(normalize_text))
def test_case_marks_round_trip(text):
    marks = CaseMarks("abiıßσς")
    marked = marks.add(text)
    assert not set(marked) & set("ABIΣ")
    assert marks.apply(marked) == text


def test_case_mark_positions_match_stored_models():
    expected = {
        "Ab Ba": "ab\x01 ba",
        "ab BA, B": "ab\x03\x02 ba,\x01 b",
        "AB aBBa": "\x02 ab a\x01b\x01ba",
        "aBB (Ab)": "a\x03\x02bb (\x01ab)",
    }
    assert {text: CaseMarks("ab").add(text) for text in expected} == expected


def test_a_word_has_the_same_pieces_in_every_case():
    tokenizer = SentencePieceTokenizer.train(["Ich habe keine Zeit."] * 9, 60, case_marks=True)
    variants = ["Ich habe Zeit", "ich habe zeit", "ICH HABE ZEIT", "Ich Habe Zeit"]
    encoded = tokenizer.encode(variants, TARGET)
    assert tokenizer.decode(encoded) == variants
    for ids in encoded:
        pieces = [piece for piece in map(tokenizer.get_piece, ids) if piece not in (*MARKS, "▁")]
        assert pieces == ["▁ich", "▁habe", "▁zeit", "</s>"]
