"""The perturbations that are learned from typed lines and their corrections."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu import corpus_chrf

from conmt_fast.data.readers.test_sets import read_typed_pairs, read_typing_errors
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.normalization import normalize_text
from conmt_fast.text.protected_spans import PROTECTED_SPAN
from conmt_fast.text.typing_errors import TypingErrors, perturb_for_training

PAIRS = [
    ("idk wat u mean", "I don’t know what you mean."),
    ("we r walkin home, 5 km", "We are walking home, 5 km."),
    ("WHY NOT??", "Why not?"),
    ("see www.a.org tmrw", "See www.a.org tomorrow."),
]
ERRORS = TypingErrors.learn(*zip(*PAIRS, strict=True))


def sample_variants(errors, text, count=400):
    rng = Random(0)
    return [errors.perturb(text, rng) for _ in range(count)]


def test_phrases_take_their_own_forms_within_a_longer_mismatch():
    variants = sample_variants(ERRORS, "I don't know, are you there?")
    assert "idk, r u there??" in {variant.lower() for variant in variants}


def test_an_edit_of_letters_carries_over_to_other_words():
    assert "singin" in sample_variants(ERRORS, "singing")


def test_a_form_has_its_observed_rate():
    errors = TypingErrors.learn(["u"] * 100 + ["you"] * 300, ["you"] * 400)
    assert sample_variants(errors, "you", 4000).count("u") / 4000 == pytest.approx(0.25, abs=0.04)


def test_a_line_takes_the_case_of_one_observed_line():
    clean = ["Tom met Anna today"] * 3
    errors = TypingErrors.learn([clean[0], clean[0].lower(), clean[0].upper()], clean)
    expected = {"NASA hired McCoy now", "nasa hired mccoy now", "NASA HIRED MCCOY NOW"}
    assert set(sample_variants(errors, "NASA hired McCoy now")) == expected


def test_a_rare_omission_or_an_unrelated_word_is_not_learned():
    errors = TypingErrors.learn(["it is good", "a big cat"], ["it is not good", "a big dog"])
    assert set(sample_variants(errors, "not a dog")) == {"not a dog"}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(["3,5", "{name}", "%s", "https://a.b/C", "👍"]), st.integers())
def test_protected_spans_survive_any_text(text, span, seed):
    text = normalize_text(f"you, {span}. {text}")
    perturbed = ERRORS.perturb(text, Random(seed), intensity=5)
    assert perturbed == normalize_text(perturbed) == ERRORS.perturb(text, Random(seed), 5)
    assert all(match[0] in perturbed for match in PROTECTED_SPAN.finditer(text))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.text("ab I’,.5\n我")] * 2), min_size=1), st.integers())
def test_any_pairs_can_be_learned(pairs, seed):
    errors = TypingErrors.learn(*zip(*pairs, strict=True))
    assert "7" in errors.perturb("I ab, 7 ba.", Random(seed), intensity=5)


@pytest.mark.parametrize(
    "typed, clean, cause",
    [
        ("u\nr\n", "you\n", "has 2 lines"),
        ("you\n", "you\n", "differ in no line"),
        ("", "", "differ in no line"),
        ("good morning\n", "Wie spät ist es?\n", "unrelated lines"),
    ],
)
def test_unusable_files_are_rejected(tmp_path, typed, clean, cause):
    (tmp_path / "typed").write_text(typed)
    (tmp_path / "clean").write_text(clean)
    with pytest.raises(UserError, match=cause):
        read_typed_pairs(tmp_path / "typed", tmp_path / "clean")


@pytest.mark.parametrize("corpus, language", [("rocs-mt", "en"), ("typed-de", "de")])
def test_unseen_lines_become_as_noisy_as_real_typing(shared_data, corpus, language):
    def get_paths(split):
        return (shared_data / corpus / f"{split}{name}.{language}" for name in (".typed", ""))

    errors, rng = read_typing_errors(*get_paths("train")), Random(0)
    typed, clean = zip(*read_typed_pairs(*get_paths("test")), strict=True)
    perturbed = [errors.perturb(line, rng) for line in clean]
    actual, expected = (100 - corpus_chrf(lines, [clean]).score for lines in (perturbed, typed))
    assert 0.5 * expected < actual < 1.5 * expected


def test_training_draws_the_real_form_of_a_corrected_line():
    errors, rng = TypingErrors.learn(["gr8 2 c u"], ["It’s great to see you."], "en"), Random(0)
    texts = [
        perturb_for_training("It's great to see you.", ["typo"], rng, "en", errors)
        for _ in range(400)
    ]
    assert texts.count("gr8 2 c u") == pytest.approx(200, abs=30)
    assert errors.get_observed_form("It's great to see you?") is None
