import pytest
import sacrebleu

from conmt_fast.evaluation import metrics
from conmt_fast.evaluation.metrics import compute_scores, select_bleu_tokenizer

REFERENCES = ["the cat sat on the mat", "we walked home in the rain"]
FIRST = ["the cat sat on the mat", "we walked home in rain"]
SECOND = ["the cat sat on the mat", "we went home in the rain today"]


def compute_chrf(hypothesis, reference):
    return sacrebleu.sentence_chrf(hypothesis, [reference]).score


def test_each_metric_matches_its_definition():
    scores = compute_scores([FIRST, SECOND], [REFERENCES], "en")
    assert scores.bleu == sacrebleu.corpus_bleu(FIRST + SECOND, [REFERENCES * 2]).score
    assert scores.chrf == sacrebleu.corpus_chrf(FIRST + SECOND, [REFERENCES * 2]).score
    assert scores.identical == 50
    pair_chrf = (compute_chrf(FIRST[1], SECOND[1]) + compute_chrf(SECOND[1], FIRST[1])) / 2
    assert scores.pair_chrf == pytest.approx((100 + pair_chrf) / 2)
    worst_chrf = min(compute_chrf(FIRST[1], REFERENCES[1]), compute_chrf(SECOND[1], REFERENCES[1]))
    assert scores.worst_chrf == pytest.approx((100 + worst_chrf) / 2)


def test_one_source_variant_and_two_references():
    scores = compute_scores([FIRST], [REFERENCES, FIRST], None)
    assert (scores.identical, scores.pair_chrf) == (None, None)
    assert scores.bleu == pytest.approx(100)
    assert "nrefs:2" in scores.signature


@pytest.mark.parametrize(
    "language, reference, expected",
    [
        ("zh", "ok", "zh"),
        ("zh_TW", "ok", "zh"),
        (None, "我很好。", "zh"),
        ("ja", "ok", "char"),
        (None, "私は元気です。", "char"),
        ("cmn_Hans", "ok", "zh"),
        (None, "วันนี้อากาศดีมาก", "char"),
        ("de", "Gut.", "13a"),
    ],
)
def test_bleu_tokenizer_depends_on_target_language(language, reference, expected):
    assert select_bleu_tokenizer(language, [reference]) == expected


@pytest.mark.parametrize(
    "language, reference, default",
    [("ko", "ok", "ko-mecab"), (None, "오늘 날씨가 좋다", "ko-mecab"), ("ja", "ok", "ja-mecab")],
)
def test_a_tokenizer_other_than_sacrebleus_default_is_logged_once(
    language, reference, default, capsys
):
    assert default in sacrebleu.BLEU._TOKENIZER_MAP.values()
    metrics._warn_of_nonstandard_tokenizer.cache_clear()
    for _ in range(2):
        compute_scores([[reference]], [[reference]], language)
    assert capsys.readouterr().err.count(default) == 1
