"""Inference settings measured on the training data, so that inputs resemble that data."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from conmt_fast.data.corpus import ParallelCorpus
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.tokenizers.base import SOURCE, Tokenizer, UnknownTokenCounter
from conmt_fast.text.normalization import SPECIAL_SPACES
from conmt_fast.text.sentences import WORD_BEFORE_CAPITAL, split_line

MAX_LENGTH_OFFSET = 20  # a translation has up to max_length_ratio * source length + this

_PRETRAINED_LENGTH_RATIO = 3  # its tokenizer may split the target much finer than the source
_SAMPLE_LINE_COUNT = 10_000
_SPLIT_LINE_COUNT = 2_000  # enough to estimate the sentences per line
_SENTENCE_COUNT_QUANTILE = 0.75  # a model learns a sentence count that 25% of the lines reach
_LENGTH_RATIO_QUANTILE = 0.999
_MIN_LINE_FRACTION = 0.01  # in which a character must occur to count as common
_STORED_KEYS = {
    "sentences_per_segment": "sentences",
    "sentence_final_words": "last_words",
    "can_copy": "copies",
    "max_length_ratio": "growth",
}


class InferenceConfig(NamedTuple):
    language: str = "en"  # of the sentence splitter
    sentences_per_segment: int = 1
    sentence_final_words: tuple[str, ...] = ()  # they end a sentence, but resemble abbreviations
    spaces: str = ""  # the special spaces that are common in the sources
    reads_bytes: bool = False  # whether byte fallback tokens are common in the sources
    writes_bytes: bool = True  # whether they occur in the targets
    writes_unknown: bool = False  # a pretrained model may have been trained to predict <unk>
    can_copy: bool = False  # whether a word with an out-of-vocabulary character is copied
    max_length_ratio: int = 2

    def to_stored(self) -> dict[str, Any]:
        return {_STORED_KEYS.get(name, name): value for name, value in self._asdict().items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "InferenceConfig":
        """Invert `to_stored`. Raise `TypeError` if `stored` is corrupt."""
        names = {key: name for name, key in _STORED_KEYS.items()}
        config = cls(**{names.get(key, key): value for key, value in {**stored}.items()})
        return config._replace(sentence_final_words=tuple(config.sentence_final_words))


def select_language(source_lang: str | None) -> str:
    return get_base_code((source_lang or "").split(",")[0]) or InferenceConfig().language


def create_pretrained_config(source_lang: str | None) -> InferenceConfig:
    return InferenceConfig(
        select_language(source_lang),
        writes_unknown=True,
        can_copy=True,
        max_length_ratio=_PRETRAINED_LENGTH_RATIO,
    )


def describe_pretrained_model(
    hf_tokenizer: Any, requested: Languages
) -> tuple[Languages, InferenceConfig]:
    """No setting comes from a run, so that the same weights always give the same text."""
    # Only Marian's tokenizer names its languages.
    source = requested.source or getattr(hf_tokenizer, "source_lang", None)
    target = requested.target or getattr(hf_tokenizer, "target_lang", None)
    return Languages(source, target), create_pretrained_config(source)


def _find_sentence_final_words(lines: list[str], language: str) -> tuple[str, ...]:
    """Return words such as the German `mich.`, which sentencex takes for an abbreviation."""
    final_counts = Counter(line.rpartition(" ")[2] for line in lines)
    inner_counts = Counter(WORD_BEFORE_CAPITAL.findall("\n".join(lines)))
    return tuple(
        word
        for word, count in sorted(final_counts.items())
        if count > inner_counts[word] and word.endswith(".") and word[:-1].isalpha()
        if len(split_line(f"One two {word} Three four.", language, (), 1)) == 1
    )


def measure_inference_config(
    train: ParallelCorpus, source_lang: str | None, tokenizer: Tokenizer
) -> InferenceConfig:
    sample = slice(None, None, math.ceil(len(train.source) / _SAMPLE_LINE_COUNT))
    sources = train.source[sample]
    lines = tokenizer.decode(sources.tolist())
    language = select_language(source_lang)
    final_words = _find_sentence_final_words(lines, language)
    stride = math.ceil(len(lines) / _SPLIT_LINE_COUNT)
    counts = [len(split_line(line, language, final_words, 1)) for line in lines[::stride]]
    sentence_count = int(np.quantile(counts, _SENTENCE_COUNT_QUANTILE, method="lower"))
    min_count = _MIN_LINE_FRACTION * len(lines)
    spaces = [char for char in SPECIAL_SPACES if sum(char in line for line in lines) >= min_count]
    has_bytes = UnknownTokenCounter(tokenizer, SOURCE, tokenizer.byte_ids).update(lines, sources)
    ratios = (train.target.lengths[sample] - MAX_LENGTH_OFFSET) / sources.lengths
    ratio = math.ceil(np.quantile(ratios, _LENGTH_RATIO_QUANTILE, method="lower"))
    return InferenceConfig(
        language=language,
        sentences_per_segment=max(sentence_count, 1),
        sentence_final_words=final_words,
        spaces="".join(spaces),
        reads_bytes=bool(has_bytes.mean() >= _MIN_LINE_FRACTION),
        writes_bytes=bool(np.isin(train.target[sample].ids, list(tokenizer.byte_ids)).any()),
        max_length_ratio=max(ratio, InferenceConfig().max_length_ratio),
    )


def merge_inference_configs(config: InferenceConfig, parent: InferenceConfig, /) -> InferenceConfig:
    """Return a config that suits both, since an `--init` run may select its parent's model."""
    final_words = {*config.sentence_final_words, *parent.sentence_final_words}
    return config._replace(
        sentences_per_segment=min(config.sentences_per_segment, parent.sentences_per_segment),
        sentence_final_words=tuple(sorted(final_words)),
        writes_bytes=config.writes_bytes or parent.writes_bytes,
        max_length_ratio=max(config.max_length_ratio, parent.max_length_ratio),
    )
