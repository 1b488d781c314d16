"""Writes an export's `inference.py`, with its settings and the text layer's modules."""

import json
import shutil
from pathlib import Path

from conmt_fast.data.tokenizers.base import SOURCE
from conmt_fast.exporting import inference
from conmt_fast.exporting.bundle import ExportBundle
from conmt_fast.inference.config import MAX_LENGTH_OFFSET
from conmt_fast.runtime.files import write_lines
from conmt_fast.text import layer


def _create_settings(bundle: ExportBundle, library: str) -> inference.Settings:
    model, translator = bundle.model, bundle.translator
    source_tokens = translator.tokenizer.special_tokens[SOURCE]
    # A CTranslate2 export suppresses the others through its output layer's bias.
    suppressed_ids = model.suppressed_ids if library == "transformers" else []
    return inference.Settings(
        library=library,
        source_lang=translator.languages.source,
        target_lang=translator.languages.target,
        beam_size=translator.search.beam_size,
        length_penalty=translator.search.length_penalty,
        max_length_ratio=translator.config.max_length_ratio,
        max_length_offset=MAX_LENGTH_OFFSET,
        max_source_length=translator.model.max_source_length,
        max_target_length=bundle.max_target_length,
        source_prefix_ids=list(source_tokens.prefix),
        source_suffix_ids=list(source_tokens.suffix),
        decoder_prefix_ids=[model.start_id, *model.forced_ids],
        suppressed_ids=[*suppressed_ids, *model.forced_ids],
        unknown_ids=translator.unknown_ids,
        escapes_special_tokens=model.prefix is not None,
        text_config=translator.text_config.to_dict(),
    )


def write_program(directory: Path, bundle: ExportBundle, library: str) -> None:
    shutil.copyfile(inference.__file__, directory / "inference.py")
    settings = _create_settings(bundle, library)
    write_lines(directory / inference.SETTINGS_FILE, [json.dumps(settings._asdict())])
    package = directory / inference.TEXT_DIRECTORY
    package.mkdir(exist_ok=True)
    for name in ("__init__", *layer.MODULE_NAMES):
        shutil.copyfile(Path(layer.__file__).with_name(f"{name}.py"), package / f"{name}.py")
