"""Compares the paired bootstrap with sacreBLEU's, and simulates the test over seeds."""

import numpy as np
import pytest
import sacrebleu
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from conmt_fast.config.options import ScoringOptions
from conmt_fast.evaluation.metrics import Evaluation, Metric
from conmt_fast.evaluation.significance import Bootstrap, average_bootstraps, compute_p_value

RNG = np.random.default_rng(0)
WORDS = RNG.integers(50, size=(80, 9))


def generate_sentences(error_rate):
    words = np.where(RNG.random(WORDS.shape) < error_rate, 99, WORDS)
    return [" ".join(f"w{n}" for n in row) for row in words]


REFERENCES, WORSE, BETTER = (
    [generate_sentences(0), generate_sentences(0.3)],
    generate_sentences(0.2),
    generate_sentences(0.23),
)


def create_bootstrap(*translations):
    return Bootstrap([Evaluation(translations, REFERENCES, ScoringOptions()).metrics])


def test_single_variant_matches_sacrebleu_p_values_and_intervals():
    metrics, systems = {"bleu": BLEU(), "chrf": CHRF()}, [("worse", WORSE), ("better", BETTER)]
    expected = PairedTest(systems, metrics, REFERENCES, "bs", n_samples=1000)()[1]
    actual = create_bootstrap(BETTER)
    for name, key in (("bleu", "BLEU"), ("chrf", "chrF2")):
        assert 0.002 < expected[key][1].p_value < 0.5
        assert actual.compute_p_values(create_bootstrap(WORSE))[name] == pytest.approx(
            expected[key][1].p_value
        )
        assert actual.compute_intervals()[name] == pytest.approx(expected[key][1].ci, rel=1e-4)


def test_duplicate_variant_does_not_change_p_values():
    once = create_bootstrap(BETTER).compute_p_values(create_bootstrap(WORSE))
    twice = create_bootstrap(BETTER, BETTER).compute_p_values(create_bootstrap(WORSE, WORSE))
    assert twice["bleu"] == once["bleu"]
    assert twice["identical"] == 1


def test_expected_bleu_and_sentence_bleu_match_sacrebleu():
    evaluation = Evaluation([BETTER, WORSE], REFERENCES, ScoringOptions())
    for rate, texts in ((0, BETTER), (1, WORSE)):
        expected = sacrebleu.corpus_bleu(texts, REFERENCES).score
        assert evaluation.compute_expected_bleu(rate) == pytest.approx(expected)
    sentence_scores = [
        sacrebleu.sentence_bleu(t, r).score for t, *r in zip(WORSE, *REFERENCES, strict=True)
    ]
    assert evaluation.compute_sentence_bleu()[1].tolist() == pytest.approx(sentence_scores)


def test_synthetic_paraphrase_is_excluded_from_bleu():
    scores = Evaluation([BETTER, WORSE], REFERENCES, ScoringOptions(), synthetic_count=1).scores
    assert scores.bleu == pytest.approx(sacrebleu.corpus_bleu(BETTER, REFERENCES).score)
    assert scores.identical == pytest.approx(100 * np.mean(np.array(BETTER) == np.array(WORSE)))


def create_seed_bootstrap(scores):
    """`scores` is [seed, sentence], and the metric is their mean."""
    statistics = np.stack([scores, np.ones_like(scores)], -1)
    return Bootstrap(
        [{"chrf": Metric(s, lambda totals: totals[0] / totals[1])} for s in statistics]
    )


def create_scores(means, rng):
    noise = rng.normal(0, 0.3, (len(means), 200))
    return np.array(means)[:, None] + noise - noise.mean(1, keepdims=True)


def test_one_outlying_seed_is_not_significant():
    rng = np.random.default_rng(0)
    first, second = (
        create_seed_bootstrap(create_scores(means, rng)) for means in ([1.73, 1.68], [1.70, 1.09])
    )
    # The paired t-test has t = 0.31 / 0.28, and its distribution is Cauchy's.
    expected = 1 - 2 / np.pi * np.arctan(0.31 / 0.28)
    assert second.compute_p_values(first)["chrf"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("seed_count", "critical_t"), [(2, 12.706), (3, 4.303), (5, 2.776)])
def test_without_sentence_variance_it_is_the_paired_t_test(seed_count, critical_t):
    by_seed = np.arange(seed_count, dtype=float)
    by_seed += critical_t * by_seed.std(ddof=1) / np.sqrt(seed_count) - by_seed.mean()
    p_value = compute_p_value(by_seed, np.full(1000, by_seed.mean()))
    assert p_value == pytest.approx(0.05, abs=0.005)


def simulate_p_values(seed_count, deviations, effect=0.0, trial_count=400):
    """Each trial draws new seeds and sentences. `deviations` are of the scores' differences."""
    rng, size = np.random.default_rng(seed_count), 100
    weights = rng.multinomial(size, np.full(size, 1 / size), 200) / size
    shapes = (seed_count, 1), (1, size), (seed_count, size)
    p_values = []
    for _ in range(trial_count):
        differences = effect + sum(map(rng.normal, (0, 0, 0), deviations, shapes))
        p_values.append(compute_p_value(differences.mean(1), weights @ differences.mean(0)))
    return np.array(p_values)


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize(
    ("deviations", "min_rate"),
    [((1, 0.5, 0.5), 0.025), ((0.01, 10, 0.1), 0.025), ((1, 5, 5), 0), ((0, 0, 10), 0)],
    ids=["seeds", "sentences", "mixed", "interaction"],
)
def test_null_hypothesis_is_rejected_at_most_at_the_nominal_rate(seed_count, deviations, min_rate):
    rate = (simulate_p_values(seed_count, deviations) <= 0.05).mean()
    assert min_rate <= rate <= 0.075  # the rate's standard error is 0.011


@pytest.mark.parametrize(("seed_count", "effect"), [(2, 20), (3, 6), (5, 3.5)])
def test_real_difference_is_detected(seed_count, effect):
    assert (simulate_p_values(seed_count, (1, 5, 5), effect, 100) <= 0.05).mean() > 0.8


def test_mean_of_test_sets_equals_one_test_set_of_mean_scores():
    scores = np.random.default_rng(0).normal(size=(2, 2, 3, 50))  # system, language, seed, sentence
    actual = [average_bootstraps(list(map(create_seed_bootstrap, system))) for system in scores]
    expected = [create_seed_bootstrap(system.mean(0)) for system in scores]
    assert actual[0].values == pytest.approx(expected[0].values)
    assert actual[0].compute_p_values(actual[1]) == pytest.approx(
        expected[0].compute_p_values(expected[1])
    )


def test_undefined_samples_are_ignored():
    samples = np.append(np.random.default_rng(0).normal(0.1, 1, 999), np.nan)
    assert compute_p_value(np.array([0.1]), samples) > 0.3
