"""Selection of the sentences of `--source-text`, which has no translations."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random

from conmt_fast.config.options import DataOptions
from conmt_fast.data.held_out import get_duplicate_key
from conmt_fast.data.languages import get_base_code
from conmt_fast.data.readers.corpora import read_source_text
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.sentences import split_line
from conmt_fast.text.synthetic_spans import SPAN_GENERATORS, insert_span

_MAX_SENTENCES = 1_000_000
_MAX_HELD_OUT_SENTENCES = 128
_SPAN_INTERVAL = 16  # in sentences
_SPAN_KINDS = ("numbers", "addresses")  # a pretrained vocabulary may lack the others' characters


def _split_sentences(lines: Iterable[str], options: DataOptions) -> Iterator[str]:
    """A model reads one sentence at a time, and none without a letter."""
    language = get_base_code(options.source_lang) or "en"
    for line in lines:
        yield from (s for s in split_line(line, language, (), 1) if any(map(str.isalpha, s)))


def _hash_sentence(sentence: str) -> bytes:
    return hashlib.blake2b(get_duplicate_key(sentence).encode(), digest_size=8).digest()


def _sample_distinct(sentences: Iterable[str]) -> dict[bytes, str]:
    """Return the distinct sentences of the lowest hashes, in that order."""
    sample: dict[bytes, str] = {}
    for sentence in sentences:
        sample.setdefault(_hash_sentence(sentence), sentence)
        if len(sample) == 2 * _MAX_SENTENCES:
            sample = dict(heapq.nsmallest(_MAX_SENTENCES, sample.items()))
    return dict(heapq.nsmallest(_MAX_SENTENCES, sample.items()))


def _add_spans(sentences: list[str], start: int) -> None:
    """Without spans to copy, a student learns to ignore them as it does typing errors."""
    rng = Random("spans")
    for index in range(start + _SPAN_INTERVAL - 1, len(sentences), _SPAN_INTERVAL):
        generate_span = SPAN_GENERATORS[rng.choice(_SPAN_KINDS)]
        sentences[index], _ = insert_span(sentences[index], generate_span, rng)


def select_sentences(
    options: DataOptions, corrected_lines: Iterable[str], valid_sources: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Return the distinct training sentences, and those that are held out if there is no --valid.

    A short run reads only the first. They are the `corrected_lines` of --typed, whose words have
    known errors, and then the source text in a pseudorandom order, with some added spans.
    """
    corrected = _sample_distinct(_split_sentences(corrected_lines, options))
    sample = _sample_distinct(_split_sentences(read_source_text(options), options))
    held_out = []
    if not options.valid:
        count = min(max(len(sample) // 10, 1), _MAX_HELD_OUT_SENTENCES)
        # The errors of a corrected line are known, so it would be too easy.
        held_out = list(islice(sorted(sample, key=corrected.__contains__), count))
    excluded = {*held_out, *map(_hash_sentence, _split_sentences(valid_sources, options))}
    train = [text for key, text in (corrected | sample).items() if key not in excluded]
    if not train or not sample:
        raise UserError(
            f"{options.source_text} has too few distinct sentences, besides those for validation; "
            "add more text"
        )
    _add_spans(train, start=len(corrected))
    return train, [sample[key] for key in held_out]
