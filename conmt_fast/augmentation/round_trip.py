"""The paper's sampling function φ: word replacement, noisy translation, and back-translation."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, count, cycle, islice
from typing import NamedTuple, Self, cast

import numpy as np
import regex
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from conmt_fast.augmentation.aligner import CsrMatrix, align_words, count_types
from conmt_fast.config.resolved import SamplerConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.inference.translator import Translator
from conmt_kernels.extension import native

# Each Han or kana character counts as a word, since those scripts have no spaces.
WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+", regex.V1
)
_MIN_PROBABILITY = 1e-6  # smoothing gives less than this to any co-occurring words
_MAX_COOCCURRENCES = 400_000_000  # of tokens; bounds the aligner's time and memory
_CHUNK_SIZE = 10_000


class ReverseModel(NamedTuple):
    translator: Translator  # from target to source
    tags: Sequence[tuple[int, ...]]  # one for each source language to generate

    def encode(self, targets: list[str]) -> PackedSequences:
        ids = self.translator.tokenizer.encode(targets, self.translator.source_side)
        return PackedSequences.from_lists(ids)


def encode_words(sentences: Iterable[list[str]]) -> tuple[PackedSequences, list[str]]:
    """Return the sentences as word ids, and the word of each id."""
    ids: dict[str, int] = defaultdict(count().__next__)
    chunks = batched(([ids[word] for word in words] for words in sentences), _CHUNK_SIZE)
    return PackedSequences.concatenate(list(map(PackedSequences.from_lists, chunks))), list(ids)


def _train_lexicon(given: PackedSequences, emitted: PackedSequences) -> CsrMatrix:
    """Return p(emitted | given) with a row per given word, without the null word, and pruned."""
    table, type_count = align_words(given, emitted).table, count_types(given)
    weights = cast(Tensor, table.weights)
    emitted_ids = torch.repeat_interleave(table.offsets.diff()).int()
    mask = (weights > _MIN_PROBABILITY) & (table.columns < type_count)
    given_ids, order = table.columns[mask].sort(stable=True)
    offsets = torch.searchsorted(given_ids, torch.arange(type_count + 1, dtype=torch.int32))
    return CsrMatrix(offsets, emitted_ids[mask][order], weights[mask][order])


def find_most_similar(source: PackedSequences, target: PackedSequences, limit: int) -> np.ndarray:
    """Return, for each source word w, the top w' by Σₑ p(e | w) · p(w' | e), padded with -1."""
    forward, backward = _train_lexicon(source, target), _train_lexicon(target, source)
    top_ids = torch.empty(count_types(source), limit, dtype=torch.int32)
    native.find_top_pivot_paraphrases(
        forward.to_native(), forward.weights, backward.to_native(), backward.weights, limit, top_ids
    )
    return top_ids.numpy()


class WordReplacer:
    """Replaces words with others that align to the same translations."""

    def __init__(self, sources: Iterable[str], targets: Iterable[str], limit: int) -> None:
        source, self.words = encode_words(map(WORD.findall, sources))
        self.ids = {word: index for index, word in enumerate(self.words)}
        self.similar = find_most_similar(source, encode_words(map(WORD.findall, targets))[0], limit)
        self.similar_counts = (self.similar >= 0).sum(1)

    @classmethod
    def from_corpus(cls, corpus: ParallelCorpus, tokenizer: Tokenizer, limit: int) -> Self:
        """Train on evenly spaced pairs of `corpus`, with about `_MAX_COOCCURRENCES` at most."""
        cooccurrences = int(corpus.source.lengths.astype(np.int64) @ corpus.target.lengths)
        indices = np.arange(0, len(corpus.source), -(-cooccurrences // _MAX_COOCCURRENCES))

        def decode_side(side: PackedSequences) -> Iterator[str]:
            for start in range(0, len(indices), _CHUNK_SIZE):
                yield from tokenizer.decode(side[indices[start : start + _CHUNK_SIZE]].tolist())

        return cls(decode_side(corpus.source), decode_side(corpus.target), limit)

    def replace_words(self, sentence: str, rate: float, rng: np.random.Generator) -> str:
        """Replace a fraction `rate` of the words, rounded stochastically. Keep the punctuation."""
        word_count = len(WORD.findall(sentence))
        is_selected = iter(rng.permutation(word_count) < int(rate * word_count + rng.random()))

        def replace_match(match: re.Match[str]) -> str:
            word_id = self.ids.get(match[0])
            if not next(is_selected) or word_id is None or not self.similar_counts[word_id]:
                return match[0]
            return self.words[self.similar[word_id, rng.integers(self.similar_counts[word_id])]]

        return WORD.sub(replace_match, sentence)


def score_candidate(candidate: str, target: str) -> float:
    """Return the word edit distance times the fraction of the target's words in `candidate`."""
    words, target_words = WORD.findall(candidate), WORD.findall(target)
    overlap = sum(word in words for word in target_words) / max(len(target_words), 1)
    return Levenshtein.distance(words, target_words) * overlap


def select_candidates(candidates: list[str], target: str, count: int) -> list[str]:
    """Return the `count` top-scoring candidates, repeating some only if too few are distinct."""
    ranked = sorted(dict.fromkeys(candidates), key=lambda text: -score_candidate(text, target))
    return (ranked * count)[:count]


@dataclass
class RoundTripSampler:
    replacer: WordReplacer
    forward: Translator
    reverse: ReverseModel
    config: SamplerConfig

    def __call__(
        self, sources: list[str], targets: list[str], counts: list[int], rng: np.random.Generator
    ) -> list[list[str]]:
        config, tokenizer = self.config, self.forward.tokenizer
        replaced = [self.replacer.replace_words(text, config.replace_rate, rng) for text in sources]
        copies = [ids for ids in tokenizer.encode(replaced) for _ in range(config.candidates)]
        noisy_ids = self.forward.translate_ids(PackedSequences.from_lists(copies), config.noise)
        candidates = iter(tokenizer.decode(noisy_ids))
        pivots = []
        for target, size in zip(targets, counts, strict=True):
            pivots += select_candidates(list(islice(candidates, config.candidates)), target, size)
        backward, tags = self.reverse
        pivot_ids = self.reverse.encode(pivots).tolist()
        tagged = PackedSequences.from_lists([[*t, *ids] for t, ids in zip(cycle(tags), pivot_ids)])
        paraphrases = iter(tokenizer.decode(backward.translate_ids(tagged)))
        return [list(islice(paraphrases, size)) for size in counts]
