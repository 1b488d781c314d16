"""The model and the metadata from which every export format is written."""

from typing import NamedTuple

from conmt_fast.config.options import ModelOptions
from conmt_fast.inference.translator import Translator
from conmt_fast.models.base import TransformersExport


class ExportBundle(NamedTuple):
    model: TransformersExport
    max_target_length: int  # including EOS
    translator: Translator
    source_lang: str | None  # may list several, unlike `translator.languages`
    method: str | None  # of the stage that produced the weights; None for a pretrained model's own


def create_bundle(
    translator: Translator, options: ModelOptions, source_lang: str | None, method: str | None
) -> ExportBundle:
    lengths = translator.max_length, int(translator.get_max_lengths(translator.max_length))
    tokenizer, search = translator.tokenizer, translator.search
    model = translator.model.export_transformers(tokenizer, options, search, lengths)
    return ExportBundle(model, lengths[1], translator, source_lang, method)
