"""Loads a CTranslate2 directory, with the engine that an export's `inference.py` uses.

No code in the directory is run.
"""

import json
from pathlib import Path
from typing import Any

import torch

from conmt_fast.config.options import PretrainedOptions, SearchOptions, TrainConfig
from conmt_fast.data.readers.columns import Languages
from conmt_fast.data.tokenizers.pretrained import (
    PretrainedSetup,
    PretrainedTokenizer,
    load_tokenizer,
)
from conmt_fast.exporting.inference import SETTINGS_FILE, CTranslate2Engine, Settings
from conmt_fast.inference.config import MAX_LENGTH_OFFSET, describe_pretrained_model
from conmt_fast.inference.text_config import create_model_text_config, read_glossary
from conmt_fast.inference.text_translator import TextTranslator
from conmt_fast.models.directions import list_directions
from conmt_fast.models.families import MARIAN, T5
from conmt_fast.models.pretrained_files import select_direction
from conmt_fast.runtime.errors import CorruptFileError, UserError, import_extra, summarize_error
from conmt_fast.text.layer import TextConfig

_MAX_POSITIONS = 1024  # of mBART, M2M-100 and NLLB, whose tokenizers may name no limit
_MIN_SHARED_TOKEN_FRACTION = 0.95  # a converter may drop or rename some special tokens


class CTranslate2Translator(CTranslate2Engine, TextTranslator):
    def __init__(
        self, directory: Path, settings: Settings, tokenizer: Any, device: torch.device
    ) -> None:
        options = {"device_index": device.index or 0, "intra_threads": torch.get_num_threads()}
        CTranslate2Engine.__init__(self, directory, settings, tokenizer, device.type, **options)
        TextTranslator.__init__(self, TextConfig.from_dict(settings.text_config), settings)


def read_export_settings(directory: Path) -> Settings | None:
    """Return None unless `directory` is an export of conmt-fast."""
    path = directory / SETTINGS_FILE
    try:
        return Settings.read(directory) if path.exists() else None
    except (ValueError, TypeError):
        raise CorruptFileError(path) from None


def _load_tokenizer(directory: Path) -> Any:
    if not any((directory / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
        raise UserError(
            f"{directory} is a CTranslate2 model with no Transformers tokenizer; add the original "
            "model's, with AutoTokenizer.from_pretrained(ORIGINAL).save_pretrained(DIRECTORY)"
        )
    return load_tokenizer(directory)


def _read_vocabulary(directory: Path) -> set[str]:
    """Return the target tokens. CTranslate2 stores them as JSON, or as one token on each line."""
    paths = [*directory.glob("shared_vocabulary.*"), *directory.glob("target_vocabulary.*")]
    if not paths:
        raise CorruptFileError(directory / "shared_vocabulary.json")
    text = paths[0].read_text("utf-8")
    return set(json.loads(text) if paths[0].suffix == ".json" else text.split("\n"))


def _derive_settings(directory: Path, hf_tokenizer: Any, options: PretrainedOptions) -> Settings:
    """Return the settings that the original of a converted model would have."""
    config = json.loads((directory / "config.json").read_bytes())
    vocabulary, pieces = _read_vocabulary(directory), hf_tokenizer.get_vocab()
    if len(vocabulary.intersection(pieces)) < _MIN_SHARED_TOKEN_FRACTION * len(vocabulary):
        raise UserError(
            f"{directory} has a tokenizer whose vocabulary is not the model's; "
            "replace it with the original model's tokenizer"
        )
    # A lone tokenizer.json does not say which tokens these are.
    hf_tokenizer.eos_token, hf_tokenizer.unk_token = config["eos_token"], config["unk_token"]
    family = T5 if "<extra_id_0>" in vocabulary else MARIAN  # only T5 needs a task
    directions = list_directions({}, {}, hf_tokenizer)
    tags = select_direction(str(directory), hf_tokenizer, family, directions, options)
    tokenizer = PretrainedTokenizer(hf_tokenizer, PretrainedSetup(tags, False), directory)
    source_tokens, target_tokens = tokenizer.special_tokens
    requested = Languages(options.source_lang, options.target_lang)
    languages, inference_config = describe_pretrained_model(hf_tokenizer, requested)
    position_count = min(hf_tokenizer.model_max_length, _MAX_POSITIONS)
    max_source_tokens = min(TrainConfig.max_length, position_count) - source_tokens.size
    # The model has its own start token, except for mBART, which starts with a target's last id.
    decoder_prefix_ids = [target_tokens.suffix[-1], *target_tokens.prefix]
    special_ids = set(tokenizer.get_special_ids()) - {tokenizer.eos_id, tokenizer.unk_id}
    return Settings(
        library="ctranslate2",
        source_lang=languages.source,
        target_lang=languages.target,
        beam_size=SearchOptions.beam,
        length_penalty=SearchOptions.length_penalty,
        max_length_ratio=inference_config.max_length_ratio,
        max_length_offset=MAX_LENGTH_OFFSET,
        max_source_length=position_count,
        max_target_length=position_count - len(decoder_prefix_ids),
        source_prefix_ids=list(source_tokens.prefix),
        source_suffix_ids=[] if config.get("add_source_eos") else list(source_tokens.suffix),
        decoder_prefix_ids=decoder_prefix_ids,
        suppressed_ids=sorted(i for i in special_ids if tokenizer.get_piece(i) in vocabulary),
        unknown_ids=[tokenizer.unk_id],
        escapes_special_tokens=True,
        text_config=create_model_text_config(
            languages, inference_config, max_source_tokens
        ).to_dict(),
    )


def load_ctranslate2(
    directory: Path, device: torch.device, search: SearchOptions, options: PretrainedOptions
) -> TextTranslator:
    """The model computes in the type in which it is stored, as it does where it is deployed."""
    import_extra("ctranslate2", "ctranslate2")
    try:
        tokenizer = _load_tokenizer(directory)
        settings = read_export_settings(directory) or _derive_settings(
            directory, tokenizer, options
        )
        settings = settings._replace(beam_size=search.beam, length_penalty=search.length_penalty)
        if search.glossary is not None:
            languages = Languages(settings.source_lang, settings.target_lang)
            glossary = {"glossary": read_glossary(search.glossary, languages)}
            settings = settings._replace(text_config=settings.text_config | glossary)
        return CTranslate2Translator(directory, settings, tokenizer, device)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{directory} cannot be loaded on {device} ({summarize_error(error)}); check that it "
            "is a complete CTranslate2 translation model with its tokenizer"
        ) from None
