"""Writes a CTranslate2 model directory that includes the tokenizer."""

from pathlib import Path

import torch

from conmt_fast.exporting.bundle import ExportBundle
from conmt_fast.exporting.card import write_card
from conmt_fast.exporting.inference import list_tokens
from conmt_fast.exporting.program import write_program
from conmt_fast.runtime.errors import import_extra

_SUPPRESSED_LOGIT = -1e4  # within the range of fp16


def save_ctranslate2(
    bundle: ExportBundle, directory: Path, quantization: str | None = None
) -> None:
    converters = import_extra("ctranslate2.converters.transformers", "ctranslate2")
    model = bundle.model
    vocab_size = len(model.network.get_output_embeddings().weight)
    tokens = list_tokens(model.tokenizer, vocab_size)
    # The bias suppresses tokens, so that no caller has to.
    bias = getattr(model.network, "final_logits_bias", torch.zeros(1, vocab_size))[0].clone()
    bias[model.suppressed_ids] = _SUPPRESSED_LOGIT

    model.network.config.update(dict(model.ctranslate2_config))
    loader = getattr(converters, model.ctranslate2_loader)()
    spec = loader.get_model_spec(model.network)
    # For T5 this sets `requires_float32_activations`, since the residuals overflow fp16.
    loader.set_config(spec.config, model.network, model.tokenizer)
    spec.decoder.projection.bias = bias
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token = spec.config.decoder_start_token = tokens[model.start_id]
    spec.validate()
    spec.optimize(quantization)

    model.tokenizer.save_pretrained(directory)
    spec.save(str(directory))
    write_program(directory, bundle, library="ctranslate2")
    write_card(directory, bundle, library="ctranslate2")
