"""Quality and consistency metrics over source variants: a test set and its paraphrases."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from conmt_fast.config.options import ScoringOptions
from conmt_fast.data.languages import get_base_code, get_english_name
from conmt_fast.runtime.console import escape_control_characters, logger
from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.runtime.files import write_lines
from conmt_fast.text.casing import convert_to_upper

Texts = Sequence[Sequence[str]]  # [source variant or reference][sentence]

METRIC_NAMES = ("bleu", "chrf", "identical", "pair_chrf", "worst_chrf")

_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_HANGUL = regex.compile(r"\p{Hangul}")
_HAN = regex.compile(r"\p{Han}")
_UNSPACED = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_PARSE_ERRORS = (ValueError, TypeError, AttributeError, RecursionError, StopIteration)
_get_casing_language = cache(get_base_code)


class Scores(NamedTuple):
    bleu: float
    chrf: float
    identical: float | None  # percent of the pairs of source variants; None with one variant
    pair_chrf: float | None
    worst_chrf: float
    signature: str  # sacreBLEU's, for `bleu`


class Metric(NamedTuple):
    """A score as a function of statistics summed over sentences, so that it can be resampled."""

    statistics: np.ndarray  # [sentence, statistic]
    compute: Callable[[np.ndarray], float]

    @property
    def value(self) -> float:
        return self.compute(self.statistics.sum(0))


@cache  # a command scores many times
def _warn_of_nonstandard_tokenizer(language_code: str, tokenizer: str) -> None:
    logger.warning(
        f"BLEU uses the tokenizer {tokenizer}, but sacreBLEU's default for "
        f"{get_english_name(language_code)} is {language_code}-mecab; to compare with published "
        "scores, use chrF, or evaluate text that MeCab has split with --tokenize none"
    )


def select_bleu_tokenizer(language: str | None, references: Sequence[str]) -> str:
    """Select by `language` or, since a file suffix may not name one, by the references' script."""
    code = get_base_code(language)
    text = "".join(references[:200])
    if code == "ja" or len(_KANA.findall(text)) > len(text) / 10:
        _warn_of_nonstandard_tokenizer("ja", "char")
        return "char"
    if code == "ko" or len(_HANGUL.findall(text)) > len(text) / 3:
        _warn_of_nonstandard_tokenizer("ko", "13a")
        return "13a"
    if len(_UNSPACED.findall(text)) > len(text) / 3:
        return "char"  # 13a would treat each phrase as one word
    return "zh" if code == "zh" or len(_HAN.findall(text)) > len(text) / 3 else "13a"


def create_bleu(
    options: ScoringOptions, references: Sequence[str], effective_order: bool = False
) -> BLEU:
    tokenize = options.tokenize or select_bleu_tokenizer(options.target_lang, references)
    return BLEU(
        lowercase=options.lowercase, tokenize=tokenize, force=True, effective_order=effective_order
    )


def compute_statistics(metric: Any, translations: Texts, references: Texts) -> np.ndarray:
    """Return sacreBLEU's sufficient statistics, as [source variant, sentence, statistic]."""
    return np.array([metric._extract_corpus_statistics(t, references) for t in translations], float)


def create_scorer(metric: Any) -> Callable[[np.ndarray], float]:
    return lambda totals: float(metric._compute_score_from_stats(totals.tolist()).score)


def is_same_text(first: str, second: str, options: ScoringOptions) -> bool:
    if first == second or not options.lowercase:
        return first == second
    language = _get_casing_language(options.target_lang)
    # Capitals lose distinctions, such as that of ß and ss, so the texts are compared in capitals.
    return convert_to_upper(first, language) == convert_to_upper(second, language)


def score_sentences(metric: Any, statistics: np.ndarray) -> np.ndarray:
    return np.apply_along_axis(create_scorer(metric), -1, statistics)


def _create_mean_metric(values: np.ndarray) -> Metric:
    statistics = np.stack([values, np.ones(len(values))], 1)
    return Metric(statistics, lambda totals: float(totals[0] / totals[1]))


class Evaluation:
    """One system's metrics. `bleu` and `chrf` exclude the last `synthetic_count` variants."""

    def __init__(
        self,
        translations: Texts,
        references: Texts,
        options: ScoringOptions,
        synthetic_count: int = 0,
    ) -> None:
        self.translations = translations
        self.references = references
        self._bleu = create_bleu(options, references[0])
        self._bleu_statistics = compute_statistics(self._bleu, translations, references)
        chrf = CHRF(lowercase=options.lowercase)
        chrf_statistics = compute_statistics(chrf, translations, references)
        real_count = len(translations) - synthetic_count
        self.metrics = {
            "bleu": Metric(self._bleu_statistics[:real_count].sum(0), create_scorer(self._bleu)),
            "chrf": Metric(chrf_statistics[:real_count].sum(0), create_scorer(chrf)),
        }
        if pairs := list(combinations(translations, 2)):
            is_equal = [
                [is_same_text(x, y, options) for x, y in zip(a, b, strict=True)] for a, b in pairs
            ]
            pairs += [pair[::-1] for pair in pairs]  # chrF is asymmetric
            pairwise = np.concatenate([compute_statistics(chrf, [a], [b]) for a, b in pairs])
            pair_chrf = score_sentences(chrf, pairwise).mean(0)
            self.metrics["identical"] = _create_mean_metric(100 * np.mean(is_equal, 0))
            self.metrics["pair_chrf"] = _create_mean_metric(pair_chrf)
        worst_chrf = score_sentences(chrf, chrf_statistics).min(0)
        self.metrics["worst_chrf"] = _create_mean_metric(worst_chrf)

    @property
    def scores(self) -> Scores:
        values = {name: metric.value for name, metric in self.metrics.items()}
        return Scores._make([*map(values.get, METRIC_NAMES), str(self._bleu.get_signature())])

    def compute_expected_bleu(self, rate: float) -> float:
        """Return BLEU of the expected statistics if a fraction `rate` of inputs is paraphrased."""
        totals = self._bleu_statistics.sum(1)
        return create_scorer(self._bleu)((1 - rate) * totals[0] + rate * totals[1:].mean(0))

    def compute_sentence_bleu(self) -> np.ndarray:
        """Return [source variant, sentence] scores, smoothed as by sacreBLEU's `sentence_bleu`."""
        return score_sentences(BLEU(effective_order=True), self._bleu_statistics)


def compute_scores(translations: Texts, references: Texts, language: str | None) -> Scores:
    return Evaluation(translations, references, ScoringOptions(target_lang=language)).scores


def average_scores(scores: Sequence[Scores]) -> Scores:
    columns = list(zip(*scores, strict=True))[: len(METRIC_NAMES)]
    means: list[Any] = [None if None in column else fmean(column) for column in columns]
    return Scores._make([*means, scores[0].signature])


def write_scores(path: Path, scores: dict[str, Scores]) -> None:
    write_lines(path, [json.dumps({name: row._asdict() for name, row in scores.items()})])


def read_scores(path: Path) -> dict[str, Scores]:
    try:
        scores = {name: Scores(**row) for name, row in json.loads(path.read_bytes()).items()}
        format_score_table(scores)  # raises if `scores` is empty or holds a non-numeric value
    except (FileNotFoundError, *_PARSE_ERRORS):
        raise CorruptFileError(path) from None
    return scores


def format_score_table(rows: dict[str, Scores], p_values: dict[str, float] | None = None) -> str:
    """Format one row per system and one column per available metric, then the BLEU signature."""
    signature = next(iter(rows.values())).signature
    names = [n for n in METRIC_NAMES if any(getattr(row, n) is not None for row in rows.values())]
    cells = {"": names}
    for system, scores in rows.items():
        values = [getattr(scores, name) for name in names]
        cells[escape_control_characters(system)] = ["" if v is None else f"{v:.2f}" for v in values]
    if p_values:
        cells["p-value"] = [f"{p_values[name]:.3f}" for name in names]
    width = max(map(len, cells))
    lines = [name.ljust(width) + "".join(f"{c:>12}" for c in row) for name, row in cells.items()]
    return "\n".join([*lines, f"BLEU signature: {signature}"])
