"""The choice of a pretrained model's language code."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.data.languages import find_model_code, is_same_language

NLLB = """srp_Cyrl hrv_Latn bos_Latn zho_Hans zho_Hant yue_Hant kor_Hang jpn_Jpan por_Latn pbt_Arab
quy_Latn fuv_Latn kas_Arab kas_Deva uzn_Latn aka_Latn twi_Latn sat_Beng arb_Arab arz_Arab"""
CASES = [
    ("pt-BR", "por pob spa", "pob"),
    ("Brazilian Portuguese", "por pob spa", "pob"),
    ("pt", "por pob spa", "por"),
    ("pt-PT", "por pob spa", "por"),
    ("pt-BR", "pt pt_br pt_PT", "pt_br"),
    ("pt-BR", "pt_XX es_XX", "pt_XX"),
    ("es-MX", "es es_AR", "es"),
    ("fr-CA", "fr fr_CA fr_BE", "fr_CA"),
    ("sr-Latn", "srp_Cyrl srp_Latn", "srp_Latn"),
    ("sr", "srp_Cyrl srp_Latn", "srp_Cyrl"),
    ("sr-Latn", "sr hr", None),
    ("ru-Latn", "ru ru_Latn", "ru_Latn"),
    ("ru", "ru ru_Latn", "ru"),
    ("zh-TW", "zh_CN", None),
    ("zh-TW", "zhs zht", "zht"),
    ("zh-TW", "cmn_Hans cmn_Hant", "cmn_Hant"),
    ("ar", "ar_AR", "ar_AR"),
    ("sr-Latn", NLLB, None),
    ("uz-Cyrl", NLLB, None),
    ("sr-RS", NLLB, "srp_Cyrl"),
    ("zh-HK", NLLB, "zho_Hant"),
    ("zh", NLLB, "zho_Hans"),
    ("ko", NLLB, "kor_Hang"),
    ("ko-KR", NLLB, "kor_Hang"),
    ("ja-JP", NLLB, "jpn_Jpan"),
    ("ks-Deva", NLLB, "kas_Deva"),
    ("ar", NLLB, "arb_Arab"),
    ("tw", NLLB, "twi_Latn"),
    ("sat", NLLB, "sat_Beng"),
    ("ps", NLLB, "pbt_Arab"),
    ("pbt", NLLB, "pbt_Arab"),
    ("Quechua", NLLB, "quy_Latn"),
    ("ff", NLLB, "fuv_Latn"),
    ("ff-Adlm", NLLB, None),
    ("??", NLLB, None),
]


@pytest.mark.parametrize("language, codes, expected", CASES, ids=[case[0] for case in CASES])
def test_a_model_code_has_the_requested_region_and_script(language, codes, expected):
    assert find_model_code(language, codes.split()) == expected


@given(st.sampled_from(CASES), st.data())
def test_the_order_of_the_codes_does_not_matter(case, data):
    language, codes, expected = case
    assert find_model_code(language, data.draw(st.permutations(codes.split()))) == expected


def test_two_scripts_of_one_language_differ():
    assert not is_same_language("sr-Latn", "srp_Cyrl")
    assert is_same_language("sr-Latn", "srp_Latn")
