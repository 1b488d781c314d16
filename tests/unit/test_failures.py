"""The audit's failure checks, its statistics of proportions, and the gate's parser."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conmt_fast.evaluation.failures import FAILURE_KINDS, find_constant_translations, find_failures
from conmt_fast.evaluation.requirements import Requirement, RequirementResult
from conmt_fast.evaluation.significance import Proportion
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.faults import Fault, FaultKind

SOURCE = "Meine Schwester arbeitet seit drei Jahren im Krankenhaus."
TARGET = "My sister has been working at the hospital for three years."


@pytest.mark.parametrize(
    "source, translation, expected",
    [
        (SOURCE, TARGET, ""),
        (SOURCE, "", "blank"),
        (SOURCE, " \u200b\t", "blank"),
        (SOURCE, "...", "blank"),
        ("?", "?", ""),
        ("", "", ""),
        (SOURCE, f"{TARGET} {TARGET}", "repeated"),
        (SOURCE, "My sister works" + " at the" * 9 + ".", "repeated"),
        (SOURCE, "the the the the the the the the the.", "repeated"),
        (SOURCE, "S" + "s" * 70, "repeated truncated"),
        ("Nein, nein, nein, nein, nein!", "No, no, no, no, no!", ""),
        (SOURCE, SOURCE, "untranslated"),
        (SOURCE.upper(), SOURCE.replace("drei", "three"), "untranslated"),
        ("我姐姐在医院工作。", "我姐姐在医院工作。", "untranslated"),
        ("Tom Hanks", "Tom Hanks", ""),
        ("Microsoft Visual Studio Code öffnen", "Open Microsoft Visual Studio Code", ""),
        (SOURCE, "My sister.", "truncated"),
        (SOURCE, "My sister has been working at the", "truncated"),
        (f"{SOURCE} Sie fährt jeden Morgen mit dem Fahrrad dorthin.", TARGET, "truncated"),
        ("Ich kann 190.60 nicht einfach nichts tun.", "I can't just do anything. 190.60", ""),
        (TARGET, "我姐姐在医院工作三年了。", ""),
        (TARGET, "언니는 3년째 병원에서 일해요.", ""),
        (TARGET, "พี่สาวของฉันทำงานที่โรงพยาบาลมาสามปีแล้ว", ""),
        ("我姐姐在医院工作三年了。", "My sister.", "truncated"),
        ("Neeeeeeeeeeeeeeeeeeeeeeeeeeein!", "No!", ""),
    ],
)
def test_failures_are_found_from_the_source_alone(source, translation, expected):
    assert find_failures(source, translation) == tuple(expected.split())


def test_a_translation_at_the_length_limit_is_truncated():
    assert find_failures(SOURCE, TARGET, [Fault(FaultKind.TRUNCATED)]) == ("truncated",)


@given(st.text(min_size=1), st.text())
def test_any_text_gives_known_kinds_in_order(source, translation):
    failures = find_failures(source, translation)
    assert failures == tuple(kind for kind in FAILURE_KINDS if kind in failures)


def test_a_constant_translation_is_found_and_paraphrases_are_not():
    pairs = [(f"Satz {number}", f"sentence {number}") for number in range(100)]
    pairs += [
        (f"{words}?", "Are you coming?") for words in ("Kommst du", "Kommt ihr", "Kommen Sie")
    ]
    pairs += [
        (text, "Thanks") for text in ("danke", "Danke", "DANKE", "danke!", "danke.", "Danke!")
    ]
    pairs += [(f"Zeile {number}", "Service unavailable") for number in range(5)]
    assert find_constant_translations(pairs) == {"Service unavailable"}


@pytest.mark.parametrize(
    "names",
    [
        ("tatoeba-de-en/test.de", "tatoeba-de-en/test.en"),
        ("wmt/newstest2017.zh-en.en", "wmt/newstest2017.zh-en.zh"),
    ],
)
def test_human_translations_rarely_fail(names, shared_data):
    sides = [(shared_data / name).read_text().split("\n")[:2000:4] for name in names]
    for sources, translations in (sides, sides[::-1]):
        assert sum(map(bool, map(find_failures, sources, translations))) <= 5


def create_proportion(counts, totals=None):
    return Proportion(np.array(counts), np.array(totals or [1] * len(counts)))


@pytest.mark.parametrize(
    "count, total, expected",
    # The first four are those of Newcombe (1998), Table I.
    [
        (81, 263, (25.53, 36.62)),
        (15, 148, (6.24, 16.05)),
        (0, 20, (0, 16.11)),
        (1, 29, (0.61, 17.18)),
        (1, 1, (20.65, 100)),
        (11, 12, (64.61, 98.51)),
    ],
)
def test_bounds_are_wilsons(count, total, expected):
    proportion = create_proportion([1] * count + [0] * (total - count))
    assert proportion.compute_bounds() == pytest.approx(expected, abs=0.006)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=30), st.integers(2, 9))
def test_copies_of_an_item_do_not_narrow_the_interval(counts, factor):
    copies = create_proportion([factor * count for count in counts], [factor] * len(counts))
    assert copies.compute_bounds() == pytest.approx(create_proportion(counts).compute_bounds())


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=9))
def test_p_value_is_that_of_all_permutations(pairs):
    differences = np.array([first - second for first, second in pairs])
    signs = np.array(list(product((1, -1), repeat=len(pairs))))
    expected = np.mean(abs(signs @ differences) >= abs(differences.sum()))
    first, second = (create_proportion(side, [4] * len(pairs)) for side in zip(*pairs, strict=True))
    assert first.compute_p_value(second) == pytest.approx(expected)


def test_p_value_of_many_sentences_is_mcnemars():
    counts = [1] * 1050 + [0] * 950
    expected = 2 * sum(math.comb(2000, count) for count in range(951)) / 2**2000
    first, second = create_proportion(counts), create_proportion([1 - c for c in counts])
    assert first.compute_p_value(second) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("stress.typo.changed<=40", ("stress.typo.changed", "<=", 40)),
        (" stress.all slips.changed <= 40.5 % ", ("stress.all slips.changed", "<=", 40.5)),
        ("differences.bleu>=-.5", ("differences.bleu", ">=", -0.5)),
        ("p_values.bleu<=5e-2", ("p_values.bleu", "<=", 0.05)),
    ],
)
def test_requirement_is_parsed(text, expected):
    assert Requirement.parse(text) == expected


@pytest.mark.parametrize(
    "text", ["bleu", "bleu<3", "bleu=>3", "bleu>=", ">=3", "bleu>=2,5", "bleu>=nan", "bleu<=1e999"]
)
def test_malformed_requirement_raises_user_error(text):
    with pytest.raises(UserError, match="is not KEY<=NUMBER"):
        Requirement.parse(text)


def test_unmet_value_is_not_rounded_to_its_limit():
    result = RequirementResult(Requirement.parse("changed<=40"), 40.001)
    assert (result.is_met, result.format_value()) == (False, "40.001")
