"""The tokenizer interface, and the counting of out-of-vocabulary text."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from conmt_fast.data.corpus import PackedSequences

SOURCE = 0
TARGET = 1
_MAX_REPORTED_CHARACTERS = 8


class SpecialTokens(NamedTuple):
    """The ids around every sentence of one side."""

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def wrap(self, ids: list[int]) -> list[int]:
        return [*self.prefix, *ids, *self.suffix]


class Tokenizer(ABC):
    digest: str
    eos_id: int
    unk_id: int
    special_tokens: tuple[SpecialTokens, SpecialTokens]  # indexed by SOURCE or TARGET
    byte_ids: frozenset[int] = frozenset()  # the byte fallback pieces
    spaces: str = ""  # the special spaces that have a piece
    vocab_size_option: int | None = None  # the --vocab-size that trains this vocabulary, if any

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def tokenize(self, sentences: list[str], side: int) -> list[list[int]]:
        """Return the ids of normalized `sentences`, without special tokens."""

    @abstractmethod
    def decode(self, sentences: list[list[int]]) -> list[str]: ...

    @abstractmethod
    def get_piece(self, token_id: int) -> str: ...

    @abstractmethod
    def get_special_ids(self) -> list[int]:
        """Return `eos_id`, `unk_id` and every other id that represents no text."""

    def encode(self, sentences: list[str], side: int = SOURCE) -> list[list[int]]:
        return list(map(self.special_tokens[side].wrap, self.tokenize(sentences, side)))

    def encode_packed(self, sentences: list[str]) -> PackedSequences:
        """Encode source `sentences`. A subclass may avoid creating a list for each."""
        return PackedSequences.from_lists(self.encode(sentences))

    def decode_packed(self, sentences: PackedSequences) -> list[str]:
        return self.decode(sentences.tolist())


class UnknownTokenCounter:
    """Counts the occurrences of `ids`, and finds the characters that are encoded as them."""

    def __init__(self, tokenizer: Tokenizer, side: int, ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._side = side
        self._ids = list(ids)
        self._characters: Counter[str] = Counter()  # of all sentences that contain one of `ids`
        self.sentence_count = 0
        self.token_count = 0

    def update(self, texts: list[str], encoded: PackedSequences) -> np.ndarray:
        """Count `ids` in `encoded`, after each prefix, and return which sentences contain one."""
        token_indices = np.isin(encoded.ids, self._ids).nonzero()[0]
        sentence_indices = encoded.offsets.searchsorted(token_indices, "right") - 1
        positions = token_indices - encoded.offsets[sentence_indices]
        is_text = positions >= len(self._tokenizer.special_tokens[self._side].prefix)
        has_unknown = np.zeros(len(encoded), bool)
        has_unknown[sentence_indices[is_text]] = True
        self.token_count += int(is_text.sum())
        self.sentence_count += int(has_unknown.sum())
        for index in has_unknown.nonzero()[0]:
            self._characters.update(texts[index])
        return has_unknown

    def count_characters(self) -> Counter[str]:
        """Return the number of occurrences of each out-of-vocabulary character."""
        encoded = self._tokenizer.tokenize(list(self._characters), self._side)
        entries = zip(self._characters.items(), encoded, strict=True)
        return Counter(dict(entry for entry, ids in entries if set(ids).intersection(self._ids)))

    def format_characters(self) -> str:
        """List the most frequent characters, as in `č (U+010D), ř (U+0159) and others`."""
        counts = self.count_characters()
        names = [f"{c} (U+{ord(c):04X})" for c, _ in counts.most_common(_MAX_REPORTED_CHARACTERS)]
        if not names:  # a Marian vocabulary may omit pieces that its SentencePiece model produces
            return "some words"
        return ", ".join(names) + (" and others" if len(counts) > len(names) else "")
