"""The SentencePiece tokenizer, with a word cache for models that encode words independently."""

import hashlib
import io
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import sentencepiece

from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokenizers.base import SOURCE, SpecialTokens, Tokenizer
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.case_marks import MARKS, CaseMarks, list_cased_symbols
from conmt_fast.text.normalization import SPECIAL_SPACES, replace_special_spaces
from conmt_kernels.extension import native

SPACE_SYMBOL = "▁"  # SentencePiece's escape for a space
_CACHE_CAPACITY = 1 << 18  # words, or about 12 MB; a full cache is cleared
_SPECIAL_PIECE_COUNT = 2  # EOS and unknown
_BYTE_PIECE_COUNT = 256
_MAX_ALTERED_FRACTION = 0.05  # of the targets that normalization rules may change
_UNDECODED = "\0"  # the placeholder of a piece whose text only SentencePiece can determine

# Field numbers and values of sentencepiece_model.proto.
_TRAINER_SPEC, _NORMALIZER_SPEC, _DENORMALIZER_SPEC = 2, 3, 5
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX, _BPE = 3, 24, 2
_CHARACTER_MAP, _WHITESPACE_FLAGS = 2, (3, 4, 5)


def _read_varint(message: bytes, index: int) -> tuple[int, int]:
    """Return the value at `index`, and the index after it."""
    value = shift = 0
    while message[index] & 0x80:
        value |= (message[index] & 0x7F) << shift
        index += 1
        shift += 7
    return value | message[index] << shift, index + 1


def _parse_fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the fields of a protobuf message. The `protobuf` package is an optional dependency."""
    index = 0
    while index < len(message):
        tag, index = _read_varint(message, index)
        number, wire_type = divmod(tag, 8)
        size = {1: 8, 5: 4}.get(wire_type)
        if size is None:
            size, index = _read_varint(message, index)
        if wire_type == 0:
            yield number, size
        else:
            yield number, message[index : index + size]
            index += size


def is_word_separable(model: bytes, pieces: Sequence[str]) -> bool:
    """Return whether the ids of a sentence are always the concatenated ids of its words.

    That requires no normalization rules, the default whitespace handling, no piece that spans a
    space, and BPE: a unigram model breaks ties by the rounding of the whole sentence's score.
    """
    specs = {
        number: dict(_parse_fields(value))
        for number, value in _parse_fields(model)
        if number in (_TRAINER_SPEC, _NORMALIZER_SPEC, _DENORMALIZER_SPEC)
        and isinstance(value, bytes)
    }
    trainer = specs.get(_TRAINER_SPEC, {})
    return (
        trainer.get(_MODEL_TYPE) == _BPE
        and not trainer.get(_WHITESPACE_AS_SUFFIX)
        and not specs.get(_NORMALIZER_SPEC, {}).get(_CHARACTER_MAP)
        and not specs.get(_DENORMALIZER_SPEC, {}).get(_CHARACTER_MAP)
        and all(specs.get(_NORMALIZER_SPEC, {}).get(flag, True) for flag in _WHITESPACE_FLAGS)
        and SPACE_SYMBOL in pieces
        and not any(SPACE_SYMBOL in piece[1:] for piece in pieces)
    )


class WordCache:
    """Encodes sentences as `encode` does, and passes it only the words that are not cached."""

    def __init__(self, encode: Callable[[str], list[int]], pieces: Sequence[str]) -> None:
        self._encode = encode
        merged = {SPACE_SYMBOL}.union(*(piece[1:] for piece in pieces))
        self.entries = native.WordCache(
            is_word_start=[piece.startswith(SPACE_SYMBOL) for piece in pieces],
            suffix_ids={ord(p): i for i, p in enumerate(pieces) if len(p) == 1 and p not in merged},
            capacity=_CACHE_CAPACITY,
        )
        self._lock = threading.Lock()  # `encode` may release the GIL

    def encode(self, texts: list[str], end_ids: Sequence[int]) -> PackedSequences:
        """Return the ids of each text, followed by `end_ids`."""
        texts = [text.replace(SPACE_SYMBOL, " ") for text in texts]
        with self._lock:
            return PackedSequences(*self.entries.encode(texts, end_ids, self._encode))


class SentencePieceTokenizer(Tokenizer):
    """One SentencePiece model for both languages."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        self.eos_id = self._processor.eos_id()
        self.unk_id = self._processor.unk_id()
        self.special_tokens = SpecialTokens((), (self.eos_id,)), SpecialTokens((), (self.eos_id,))
        get_id = self._processor.piece_to_id
        byte_ids = (get_id(f"<0x{byte:02X}>") for byte in range(_BYTE_PIECE_COUNT))
        self.byte_ids = frozenset(filter(self._processor.is_byte, byte_ids))
        self.vocab_size_option = len(self) - len(self.byte_ids)
        self.spaces = "".join(space for space in SPECIAL_SPACES if get_id(space) != self.unk_id)
        has_marks = self.unk_id not in get_id(list(MARKS))
        self.case_marks = CaseMarks(self._list_pieces()) if has_marks else None

    def __reduce__(self) -> tuple:
        return type(self), (self.model,)

    def _list_pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self))))

    @cached_property
    def _word_cache(self) -> WordCache | None:
        pieces = self._list_pieces()
        is_separable = is_word_separable(self.model, pieces)
        return WordCache(self._processor.encode, pieces) if is_separable else None

    @cached_property
    def _piece_table(self) -> Any:
        replacements = dict.fromkeys(self.get_special_ids(), "")
        replacements |= dict.fromkeys([self.unk_id, *self.byte_ids], _UNDECODED)
        texts = (piece.replace(SPACE_SYMBOL, " ") for piece in self._list_pieces())
        return native.PieceTable([replacements.get(i, text) for i, text in enumerate(texts)])

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            tokenizer = cls(Path(path).read_bytes())
        except (RuntimeError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model; name its .model file") from None
        if tokenizer.eos_id < 0:
            raise UserError(f"{path} has no end-of-sentence piece; train it with an eos_id")
        return tokenizer

    @classmethod
    def train(cls, sentences: list[str], size: int, case_marks: bool = False) -> Self:
        """Train up to `size` pieces that cover every character, plus 256 byte pieces."""
        if case_marks:
            characters = set().union(*sentences)
            symbols = list_cased_symbols(characters)
            marks = CaseMarks([*map(str.lower, characters), *symbols])
            sentences = [*map(marks.add, sentences), " ".join(["a", *MARKS, *symbols])]
        min_size = count_alphabet(sentences)
        if size < min_size:
            raise UserError(f"--vocab-size {size} cannot hold the text's alphabet; use {min_size}+")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=size + _BYTE_PIECE_COUNT,
            byte_fallback=True,
            user_defined_symbols=list(MARKS) if case_marks else [],
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # NFKC would rewrite Chinese punctuation, ² and …
            eos_id=0,
            unk_id=1,
            bos_id=-1,
            max_sentence_length=1 << 21,
            num_threads=1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def validate_targets(self, targets: Iterable[str], path: str) -> None:
        """Report the characters of `targets` that the model's normalization rules would replace."""

        @cache
        def is_replaced(character: str) -> bool:
            normalized = self._processor.normalize(character).strip(SPACE_SYMBOL)
            return normalized != character and character not in f" {SPECIAL_SPACES}"

        counts: Counter[str] = Counter()
        target_count = altered_count = 0
        for target in targets:
            replaced = sorted(filter(is_replaced, set(target)))
            counts.update(replaced)
            altered_count += bool(replaced)
            target_count += 1
        if not altered_count:
            return
        names = ", ".join(f"{c} (U+{ord(c):04X})" for c, _ in counts.most_common(8))
        message = (
            f"--vocab {path} replaces characters in {altered_count:,} of {target_count:,} targets, "
            f"so no translation can contain them: {names}; leave out --vocab, or train it with "
            "--normalization_rule_name=identity"
        )
        if altered_count > _MAX_ALTERED_FRACTION * target_count:
            raise UserError(message)
        logger.warning(message)

    def _preprocess(self, sentences: list[str], side: int) -> list[str]:
        # A special space without a piece becomes a plain one, except as bytes in a target.
        if side == SOURCE or not self.byte_ids:
            sentences = [replace_special_spaces(text, kept=self.spaces) for text in sentences]
        return sentences if self.case_marks is None else list(map(self.case_marks.add, sentences))

    def _postprocess(self, texts: list[str]) -> list[str]:
        return texts if self.case_marks is None else list(map(self.case_marks.apply, texts))

    def tokenize(self, sentences: list[str], side: int) -> list[list[int]]:
        sentences = self._preprocess(sentences, side)
        if len(sentences) < 100:  # the thread pool's startup would dominate
            return [self._processor.encode(sentence) for sentence in sentences]
        return self._processor.encode(sentences)

    def decode(self, sentences: list[list[int]]) -> list[str]:
        return self._postprocess([self._processor.decode(ids) for ids in sentences])

    def encode_packed(self, sentences: list[str]) -> PackedSequences:
        if self._word_cache is None:
            return super().encode_packed(sentences)
        return self._word_cache.encode(self._preprocess(sentences, SOURCE), end_ids=[self.eos_id])

    def decode_packed(self, sentences: PackedSequences) -> list[str]:
        if self._word_cache is None:
            return super().decode_packed(sentences)
        # Without normalization rules, a text is its concatenated pieces less leading spaces.
        texts = self._piece_table.join(sentences.ids, sentences.lengths.tolist())
        for index, text in enumerate(texts):
            if _UNDECODED in text:
                texts[index] = self._processor.decode(sentences.view(index, index + 1).ids.tolist())
            else:
                texts[index] = text.lstrip(" ")
        return self._postprocess(texts)

    def get_piece(self, token_id: int) -> str:
        return self._processor.id_to_piece(token_id)

    def get_special_ids(self) -> list[int]:
        ids = list(range(len(self)))
        is_control, is_unknown = self._processor.is_control(ids), self._processor.is_unknown(ids)
        return [i for i in ids if is_control[i] or is_unknown[i]]


def count_alphabet(sentences: list[str]) -> int:
    """Return the minimum vocabulary size that covers every character of `sentences`."""
    return len({" "}.union(*sentences)) + _SPECIAL_PIECE_COUNT
