"""Conversion of our normalization and SentencePiece model to a Hugging Face tokenizer."""

import sys
import unicodedata
from functools import cache
from itertools import groupby
from typing import Any

import regex

from conmt_fast.data.tokenizers.sentencepiece import SentencePieceTokenizer
from conmt_fast.runtime.errors import UserError, import_extra, import_transformers
from conmt_fast.text.case_marks import CAPITAL, CAPITALS, LOWER_START, MARKS
from conmt_fast.text.normalization import build_space_pattern

_SENTINEL = "\x04"  # marks a position for a later rule
type Rules = list[tuple[str, str]]  # (pattern, literal replacement)


def _build_marking_rules(letters: str) -> Rules:
    """Express `CaseMarks.add` without backreferences, which `tokenizers` does not support."""
    capital = rf"{CAPITAL}\p{{L}}"
    return [
        (rf"\A[{letters}][\p{{L}}&&[^{''.join(map(str.upper, letters))}]]*\K", LOWER_START),
        *((letter.upper(), CAPITAL + letter) for letter in letters),
        # Capitals that run to the end of a word get one mark.
        (rf"(?<={capital}){CAPITAL}(?=\p{{L}}(?:{capital})*(?![\p{{L}}{CAPITAL}]))", _SENTINEL),
        (rf"{CAPITAL}(?=\p{{L}}{_SENTINEL})", CAPITALS),
        (rf"{_SENTINEL}|\A{CAPITAL}", ""),
        (f" {CAPITAL}", f"{CAPITAL} "),
        (rf" {CAPITALS}|\A{CAPITALS}", f"{CAPITALS} "),
    ]


def _build_recasing_rules(letters: str) -> Rules:
    """Express `CaseMarks.apply` without backreferences."""
    is_first = rf"(?!\p{{L}}*{LOWER_START})"
    is_marked = f"(?<={CAPITAL}|{CAPITAL} )"
    is_in_capitals = rf"(?=\p{{L}}*{_SENTINEL})"
    return [
        (rf"{CAPITALS} ?\p{{L}}+\K", _SENTINEL),
        *((rf"\A{c}{is_first}|{is_marked}{c}|{c}{is_in_capitals}", c.upper()) for c in letters),
        (f"[{''.join(MARKS)}{_SENTINEL}]", ""),
        (r"\A +", ""),
    ]


def _list_characters() -> str:
    """Return every code point except the surrogates."""
    return "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))


@cache
def _build_letter_class(library: Any) -> str:
    """Return a class for the letters of `regex`, whose Unicode version is newer."""
    letters = regex.sub(r"\P{L}+", "", _list_characters())
    missing = library.normalizers.Replace(library.Regex(r"\p{L}+"), "").normalize_str(letters)
    runs = (list(run) for _, run in groupby(enumerate(missing), lambda x: ord(x[1]) - x[0]))
    return rf"[\p{{L}}{''.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]"


@cache
def _find_missing_compositions(library: Any) -> Rules:
    """Return the NFC compositions that the library's older tables omit, longest first."""
    compose = library.normalizers.NFC().normalize_str
    rules = [
        (decomposed, character)
        for character in filter(unicodedata.decomposition, _list_characters())
        if unicodedata.is_normalized("NFC", character)
        and compose(decomposed := unicodedata.normalize("NFD", character)) != character
    ]
    return sorted(rules, key=lambda rule: -len(rule[0]))


def _compile_rules(library: Any, steps: Any, rules: Rules) -> list[Any]:
    letter_class = _build_letter_class(library)
    expanded = ((pattern.replace(r"\p{L}", letter_class), text) for pattern, text in rules)
    return [steps.Replace(library.Regex(pattern), text) for pattern, text in expanded]


def _derive_merges(pieces: Any) -> list[tuple[str, str]]:
    """Return every split of every piece, since SentencePiece merges by the result's score."""
    scores = {p.piece: p.score for p in pieces if p.type == p.NORMAL}
    return [
        (piece[:index], piece[index:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for index in range(1, len(piece))
        if piece[:index] in scores and piece[index:] in scores
    ]


def _validate_convertible(proto: Any) -> None:
    spec = proto.trainer_spec
    has_default_spaces = (
        proto.normalizer_spec.add_dummy_prefix
        and spec.split_by_whitespace
        and not spec.treat_whitespace_as_suffix
    )
    is_supported_type = spec.model_type in (spec.BPE, spec.UNIGRAM)
    has_user_symbols = not set(spec.user_defined_symbols) <= set(MARKS)
    if not has_default_spaces or not is_supported_type or has_user_symbols:
        raise UserError(
            "--vocab has no exact Hugging Face equivalent; export needs a BPE or unigram model "
            "with the default whitespace handling and no user-defined symbols"
        )


def _build_model(library: Any, proto: Any, padded_vocab_size: int) -> Any:
    spec = proto.trainer_spec
    names = [piece.piece for piece in proto.pieces]
    names += [f"<unused{index}>" for index in range(padded_vocab_size - len(names))]
    names += ["<pad>" if "<pad>" not in names else "<padding>"]
    if spec.model_type == spec.BPE:
        return library.models.BPE(
            vocab={name: index for index, name in enumerate(names)},
            merges=_derive_merges(proto.pieces),
            unk_token=names[spec.unk_id],
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
        )
    # A unigram model matches every name against the text, so non-text names get a space.
    scored = [(f"{name} ", 0.0) for name in names]
    for index, piece in enumerate(proto.pieces):
        if piece.type in (piece.NORMAL, piece.BYTE):  # the fallback looks bytes up by name
            scored[index] = (piece.piece, piece.score)
    return library.models.Unigram(scored, spec.unk_id, byte_fallback=spec.byte_fallback)


def _build_normalizer(library: Any, rules: bytes, tokenizer: SentencePieceTokenizer) -> Any:
    steps = library.normalizers
    spaces = tokenizer.spaces
    collapse_spaces = steps.Replace(library.Regex(build_space_pattern(kept=spaces)), " ")
    edge = f"[ {spaces}]+"
    strip = steps.Replace(library.Regex(rf"\A{edge}|{edge}\z"), "")
    model_rules = [steps.Precompiled(rules), collapse_spaces] if rules else []
    marking = []
    if tokenizer.case_marks is not None:
        marking = _compile_rules(library, steps, _build_marking_rules(tokenizer.case_marks.letters))
    composing = _compile_rules(library, steps, _find_missing_compositions(library))
    return steps.Sequence([steps.NFC(), *composing, collapse_spaces, *model_rules, strip, *marking])


def _build_decoder(library: Any, tokenizer: SentencePieceTokenizer) -> Any:
    steps = library.decoders
    recasing = []
    if tokenizer.case_marks is not None:
        rules = _build_recasing_rules(tokenizer.case_marks.letters)
        recasing = [steps.Fuse(), *_compile_rules(library, steps, rules)]
    return steps.Sequence([steps.ByteFallback(), steps.Metaspace(), *recasing])


def _build_pre_tokenizer(library: Any, spec: Any) -> Any:
    steps = library.pre_tokenizers
    if spec.model_type == spec.BPE or not spec.byte_fallback:
        return steps.Metaspace()
    # A unigram model would encode the text `<0x41>` as the byte piece of that name.
    byte_name = library.Regex("<(?=0x[0-9A-F]{2}>)")
    return steps.Sequence([steps.Metaspace(), steps.Split(byte_name, "merged_with_previous")])


def convert_tokenizer(
    tokenizer: SentencePieceTokenizer, padded_vocab_size: int, max_length: int
) -> Any:
    """Keep the ids, and append unused tokens up to `padded_vocab_size`, then the padding token."""
    library = import_extra("tokenizers", "hf")
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "hf")
    proto = messages.ModelProto.FromString(tokenizer.model)
    _validate_convertible(proto)

    converted = library.Tokenizer(_build_model(library, proto, padded_vocab_size))
    eos = converted.id_to_token(tokenizer.eos_id)
    rules = proto.normalizer_spec.precompiled_charsmap
    converted.normalizer = _build_normalizer(library, rules, tokenizer)
    converted.pre_tokenizer = _build_pre_tokenizer(library, proto.trainer_spec)
    converted.decoder = _build_decoder(library, tokenizer)
    converted.post_processor = library.processors.TemplateProcessing(
        single=["$A", eos], special_tokens=[(eos, tokenizer.eos_id)]
    )
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=converted,
        eos_token=eos,
        unk_token=converted.id_to_token(tokenizer.unk_id),
        pad_token=converted.id_to_token(padded_vocab_size),
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # "</s>" in a sentence is text
        clean_up_tokenization_spaces=False,
    )
