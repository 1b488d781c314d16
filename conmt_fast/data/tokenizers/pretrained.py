"""Hugging Face tokenizers, and the language codes or source prefix of a pretrained model."""

import hashlib
import json
import re
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from conmt_fast.config.options import PretrainedOptions
from conmt_fast.data.languages import find_model_code, get_english_name, is_variety_of
from conmt_fast.data.tokenizers.base import SOURCE, TARGET, SpecialTokens, Tokenizer
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import CorruptFileError, UserError, import_extra, import_transformers
from conmt_fast.runtime.files import write_lines
from conmt_fast.text.normalization import replace_special_spaces

SETUP_FILE = "conmt_fast.json"  # in the model's directory

# Marian's `>>deu<<` or MADLAD-400's `<2de>`. The latter also has such tags for regions and tasks.
_TARGET_TAG = re.compile(r">>(.+)<<|<2([a-z]{2,3}(?:_\w+)?)>")
_T5_UNK_ID = 2


class LanguageTags(NamedTuple):
    source_code: str | None
    target_code: str | None
    prefix: str
    separator: str = ""  # between the stripped `prefix` and the source

    def describe(self) -> str:
        if self.source_code is None or self.target_code is None:
            return f"the model reads {self.prefix!r} before each source"
        source = f"{self.source_code} ({get_english_name(self.source_code)})"
        target = f"{self.target_code} ({get_english_name(self.target_code)})"
        return f"language codes: {source} to {target}"


def get_target_tags(hf_tokenizer: Any) -> dict[str, str]:
    """Return the tags that select a target language from before the source, by their code."""
    vocabulary = hf_tokenizer.get_vocab()
    tags = sorted(filter(_TARGET_TAG.fullmatch, vocabulary), key=vocabulary.get)
    return {_TARGET_TAG.sub(r"\1\2", tag): tag for tag in tags}


def get_language_codes(hf_tokenizer: Any) -> list[str]:
    """Return the language codes of an mBART, M2M-100 or NLLB tokenizer."""
    if not hasattr(hf_tokenizer, "src_lang"):
        return []
    tokens = getattr(hf_tokenizer, "lang_code_to_id", hf_tokenizer.all_special_tokens)
    return [token for token in tokens if not token.startswith("<")]


def _select_code(language: str | None, codes: list[str], flag: str) -> str:
    code = None if language is None else find_model_code(language, codes)
    if code is None:
        similar = [code for code in codes if language and code[0] == language[0].lower()]
        similar.sort(key=lambda code: not is_variety_of(language or "", code.partition("_")[0]))
        examples = ", ".join((similar or codes)[:16])
        raise UserError(f"{flag} must be one of this model's languages, such as {examples}")
    return code


def _choose_prefix(hf_tokenizer: Any, task_template: str | None, options: PretrainedOptions) -> str:
    if options.source_prefix is not None:
        return options.source_prefix
    if tags := get_target_tags(hf_tokenizer):
        return tags[_select_code(options.target_lang, list(tags), "--target-lang")] + " "
    if task_template and options.source_lang and options.target_lang:
        names = map(get_english_name, (options.source_lang, options.target_lang))
        return task_template.format(*names)
    return ""


def choose_language_tags(
    hf_tokenizer: Any, task_template: str | None, options: PretrainedOptions
) -> LanguageTags:
    """Choose and log the tags. `task_template` is like `translate {} to {}: `."""
    prefix = _choose_prefix(hf_tokenizer, task_template, options)
    codes = get_language_codes(hf_tokenizer)
    source_code = _select_code(options.source_lang, codes, "--source-lang") if codes else None
    target_code = _select_code(options.target_lang, codes, "--target-lang") if codes else None
    tags = LanguageTags(source_code, target_code, prefix, " " if prefix.strip() else "")
    if any(tags):
        logger.info(tags.describe())
    return tags


class PretrainedSetup(NamedTuple):
    """The settings of a pretrained model that are fixed when fine-tuning starts."""

    tags: LanguageTags
    fixed_inputs: bool  # whether Marian's position embeddings and start vector are frozen


def read_setup(directory: Path) -> PretrainedSetup | None:
    path = directory / SETUP_FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        return PretrainedSetup(LanguageTags(**stored["marks"]), stored["fixed_inputs"])
    except (ValueError, KeyError, TypeError):
        raise CorruptFileError(path) from None


def write_setup(directory: Path, setup: PretrainedSetup) -> None:
    stored = {"marks": setup.tags._asdict(), "fixed_inputs": setup.fixed_inputs}
    write_lines(directory / SETUP_FILE, [json.dumps(stored, indent=1)])


def _repair_t5_tokenizer(tokenizer: Any) -> Any:
    """Transformers gives every T5 vocabulary the original's unknown id, and no byte fallback.

    The result has the generic class, whose saved files load unchanged.
    """
    has_bytes = tokenizer.backend_tokenizer.token_to_id("<0xFF>") is not None
    if tokenizer.unk_token_id == _T5_UNK_ID and not has_bytes:
        return tokenizer
    library = import_extra("tokenizers", "hf")
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["model"] |= {"unk_id": tokenizer.unk_token_id, "byte_fallback": has_bytes}
    backend = library.Tokenizer.from_str(json.dumps(state))
    # Otherwise the text `<0x41>` would be encoded as the byte piece of that name.
    split = library.pre_tokenizers.Split(library.Regex("<(?=0x..>)"), "merged_with_previous")
    backend.pre_tokenizer = library.pre_tokenizers.Sequence([backend.pre_tokenizer, split])
    backend.decoder = library.decoders.Sequence([library.decoders.ByteFallback(), backend.decoder])
    return import_transformers().TokenizersBackend(
        tokenizer_object=backend,
        **tokenizer.special_tokens_map,
        extra_special_tokens=tokenizer.extra_special_tokens,
        model_max_length=tokenizer.model_max_length,
        model_input_names=tokenizer.model_input_names,
    )


def load_tokenizer(name: str | Path) -> Any:
    transformers = import_transformers()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*sacremoses")  # Marian's tokenizer ignores it
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    is_t5 = isinstance(tokenizer, transformers.T5Tokenizer)
    return _repair_t5_tokenizer(tokenizer) if is_t5 else tokenizer


class PretrainedTokenizer(Tokenizer):
    def __init__(self, hf_tokenizer: Any, setup: PretrainedSetup, directory: Path) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.setup = setup
        self.directory = directory
        self.eos_id = hf_tokenizer.eos_token_id
        self.unk_id = hf_tokenizer.unk_token_id
        vocabulary = json.dumps(hf_tokenizer.get_vocab(), sort_keys=True)
        self.digest = hashlib.sha256(vocabulary.encode()).hexdigest()
        if setup.tags.source_code and setup.tags.target_code:
            hf_tokenizer.src_lang = setup.tags.source_code
            hf_tokenizer.tgt_lang = setup.tags.target_code
        source, target = map(self._detect_special_tokens, (SOURCE, TARGET))
        prefix_ids = self._encode_prefix(setup.tags)
        self.special_tokens = source._replace(prefix=(*source.prefix, *prefix_ids)), target

        # `</s>` in a sentence would be encoded as EOS, so `tokenize` inserts a space into it.
        alternatives = "|".join(map(re.escape, hf_tokenizer.all_special_tokens))
        self._special_start = re.compile(f"(?={alternatives})(.)")

    def __reduce__(self) -> tuple:
        """Unpickle through `load_tokenizer`, which suppresses a spurious warning."""
        return _restore_tokenizer, (self.setup, self.directory)

    def _encode_raw(self, texts: list[str], side: int, wrap: bool = False) -> list[list[int]]:
        if not texts:
            return []
        inputs = {"text" if side == SOURCE else "text_target": texts}
        flags = {"add_special_tokens": wrap, "return_attention_mask": False, "verbose": False}
        return self.hf_tokenizer(**inputs, **flags)["input_ids"]

    def _encode_prefix(self, tags: LanguageTags) -> list[int]:
        """The separator has an id of its own in ByT5, and elsewhere belongs to the next word."""
        texts = [tags.prefix.strip(), f"a{tags.separator}a", "a"]
        prefix_ids, joined_ids, word_ids = self._encode_raw(texts, SOURCE)
        return prefix_ids + (joined_ids[len(word_ids) : -len(word_ids)] if tags.separator else [])

    def _detect_special_tokens(self, side: int) -> SpecialTokens:
        (ids,) = self._encode_raw(["a"], side)
        (wrapped,) = self._encode_raw(["a"], side, wrap=True)
        start = wrapped.index(ids[0])
        return SpecialTokens(tuple(wrapped[:start]), tuple(wrapped[start + len(ids) :]))

    def __len__(self) -> int:
        # The length of M2M-100's tokenizer excludes its language codes.
        code_ids = getattr(self.hf_tokenizer, "lang_code_to_id", {}).values()
        return max(len(self.hf_tokenizer), max(code_ids, default=0) + 1)

    def tokenize(self, sentences: list[str], side: int) -> list[list[int]]:
        texts = map(replace_special_spaces, sentences)
        return self._encode_raw([self._special_start.sub(r"\1 ", text) for text in texts], side)

    def _strip_prefix(self, ids: list[int]) -> list[int]:
        """`skip_special_tokens` removes neither a task prefix nor every M2M-100 language code."""
        for prefix, _ in self.special_tokens:
            if prefix and tuple(ids[: len(prefix)]) == prefix:
                return ids[len(prefix) :]
        return ids

    def decode(self, sentences: list[list[int]]) -> list[str]:
        # The clean-up would remove the space in the French "Quoi ?".
        flags = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self.hf_tokenizer.decode(self._strip_prefix(ids), **flags) for ids in sentences]

    def get_piece(self, token_id: int) -> str:
        return self.hf_tokenizer.convert_ids_to_tokens(token_id)

    @cached_property
    def _tag_ids(self) -> list[int]:
        tags = get_target_tags(self.hf_tokenizer).values()
        return self.hf_tokenizer.convert_tokens_to_ids(list(tags))

    def get_special_ids(self) -> list[int]:
        code_ids = range(len(self.hf_tokenizer), len(self))
        return [*self.hf_tokenizer.all_special_ids, *self._tag_ids, *code_ids]


def _restore_tokenizer(setup: PretrainedSetup, directory: Path) -> PretrainedTokenizer:
    return PretrainedTokenizer(load_tokenizer(directory), setup, directory)
