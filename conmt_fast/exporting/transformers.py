"""Writes a model directory that Transformers loads without custom code."""

import shutil
from pathlib import Path

from conmt_fast.exporting.bundle import ExportBundle
from conmt_fast.exporting.card import write_card
from conmt_fast.exporting.program import write_program
from conmt_fast.runtime.errors import import_transformers


def save_transformers(bundle: ExportBundle, directory: Path) -> None:
    model = bundle.model
    prefix_length = 1 + len(model.forced_ids)
    # A pretrained model's config may force another language, or stop after 20 tokens.
    model.network.generation_config = import_transformers().GenerationConfig(
        num_beams=bundle.translator.search.beam_size,
        min_length=prefix_length + 1,
        max_length=prefix_length + bundle.max_target_length - 1,
        decoder_start_token_id=model.start_id,
        forced_bos_token_id=model.forced_ids[0] if model.forced_ids else None,
        # Unlike `suppress_tokens`, these can still be forced.
        bad_words_ids=[model.forced_ids] if model.forced_ids else None,
        suppress_tokens=model.suppressed_ids,
        eos_token_id=model.tokenizer.eos_token_id,
        pad_token_id=model.tokenizer.pad_token_id,
    )
    model.save(directory)
    model.tokenizer.save_pretrained(directory)
    write_program(directory, bundle, library="transformers")
    write_card(directory, bundle, library="transformers")
    for path in directory.glob("*.safetensors"):  # the library ignores the umask
        shutil.copymode(directory / "config.json", path)
