"""Validates, loads and saves the files of a Hugging Face model."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from conmt_fast.config import registry
from conmt_fast.config.options import PretrainedOptions
from conmt_fast.data.languages import is_same_language
from conmt_fast.data.tokenizers.pretrained import (
    LanguageTags,
    choose_language_tags,
    get_language_codes,
    load_tokenizer,
)
from conmt_fast.models.directions import Direction, clear_directions, is_listed, list_directions
from conmt_fast.models.families import Family, get_family
from conmt_fast.runtime import errors
from conmt_fast.runtime.errors import CorruptFileError, UserError, import_extra, import_transformers


def is_ctranslate2_model(name: str) -> bool:
    return Path(name, "model.bin").is_file()


def _read_network(name: str | Path) -> tuple[Any, list[str]]:
    """Return the network, and the names of the weights that its files lack."""
    network, report = import_transformers().AutoModelForSeq2SeqLM.from_pretrained(
        name,
        weights_only=True,  # a pickle may hold tensors, and may call nothing
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
    )
    return network, sorted(report["missing_keys"])


def load_network(directory: Path) -> Any:
    """Load a copy that `save_network` wrote."""
    try:
        return _read_network(directory)[0]
    except (OSError, ValueError, SafetensorError):
        raise CorruptFileError(directory) from None


def get_position_tables(network: Any) -> list[Any]:
    return [network.get_encoder().embed_positions, network.get_decoder().embed_positions]


def save_network(network: Any, directory: Path) -> None:
    if get_family(network.config.model_type).has_fixed_inputs:
        tables = get_position_tables(network)
        if not all(torch.equal(table.weight, table.create_weight()) for table in tables):
            # Transformers would omit the tables, and load sinusoids in their place.
            network._keys_to_ignore_on_save = None
    network.save_pretrained(directory)


def load_family_config(name: str | Path, max_length: int | None) -> Any:
    """Return the config of a supported model with at least `max_length` positions."""
    config = import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in registry.FAMILIES:
        raise UserError(
            f"{name} is a {config.model_type}; use mBART, Marian, M2M-100, NLLB, T5 or mT5, or "
            "audit it through evaluate --command"
        )
    limit = getattr(config, "max_position_embeddings", None)
    if limit and max_length and max_length > limit:
        raise UserError(f"{name} reads up to {limit} pieces; add --max-length {limit}")
    return config


def _read_json(name: str | Path, filename: str) -> dict[str, Any]:
    """Return the entries of a model's JSON file, or none if it lacks that file."""
    find_file = import_transformers().utils.cached_file
    path = find_file(name, filename, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}


def read_directions(name: str | Path, tokenizer: Any) -> list[Direction]:
    return list_directions(
        _read_json(name, "config.json"), _read_json(name, "generation_config.json"), tokenizer
    )


def _find_base_model(name: str) -> str:
    """Return the model that `name` adapts if it holds only a PEFT adapter, and otherwise `name`."""
    adapter = {} if _read_json(name, "config.json") else _read_json(name, "adapter_config.json")
    if not adapter:
        return name
    if adapter.get("num_virtual_tokens"):
        raise UserError(f"{name} is a learned prompt; use an adapter that can be merged, as LoRA")
    if not adapter.get("base_model_name_or_path"):
        raise UserError(f"{name}/adapter_config.json lacks base_model_name_or_path; add it")
    import_extra("peft", "lora")
    return adapter["base_model_name_or_path"]


def _merge_adapter(network: Any, name: str) -> Any:
    adapted = import_extra("peft", "lora").PeftModel.from_pretrained(network, name)
    return adapted.merge_and_unload().requires_grad_()


def _validate_tokenizer(
    name: str, tokenizer: Any, family: Family, options: PretrainedOptions
) -> None:
    if getattr(tokenizer, "separate_vocabs", False):
        raise UserError(
            f"{name} has a vocabulary for each language (separate_vocabs); "
            "use a Marian model whose languages share one"
        )
    if getattr(tokenizer, "legacy_behaviour", False):
        raise UserError(
            f"{name} has a tokenizer with legacy_behaviour, which gives the decoder no target "
            "language; set it to false in tokenizer_config.json"
        )
    lacks_codes = family.has_language_codes and not get_language_codes(tokenizer)
    if lacks_codes and options.source_prefix is None:
        raise UserError(
            f"{name} has a tokenizer with no language codes, so --target-lang would have no "
            "effect; restore its tokenizer or, if it needs no codes, add --source-prefix ''"
        )


def _validate_direction(
    name: str, directions: list[Direction], family: Family, options: PretrainedOptions
) -> None:
    """Raise `UserError` unless the model translates between the languages of `options`."""
    if is_listed(directions, options) or (
        family.task_template and options.source_prefix is not None
    ):
        return
    remedy = "name another model, or fine-tune this one"
    if family.task_template:
        remedy = "if it knows another task, give that as --source-prefix"
    listed = ", ".join(direction.describe() for direction in directions)
    raise UserError(f"{name} translates only {listed}; {remedy}")


def _validate_not_reversed(name: str, tokenizer: Any, options: PretrainedOptions) -> None:
    source, target = (getattr(tokenizer, key, None) for key in ("source_lang", "target_lang"))
    if not (source and target and options.source_lang and options.target_lang):
        return
    reads_target = is_same_language(source, options.target_lang)
    writes_source = is_same_language(target, options.source_lang)
    if reads_target and writes_source and not is_same_language(source, target):
        raise UserError(
            f"{name} translates {source} to {target} only; swap the files, or name a "
            "model of the other direction"
        )


def select_direction(
    name: str,
    tokenizer: Any,
    family: Family,
    directions: list[Direction],
    options: PretrainedOptions,
    is_training: bool = False,
) -> LanguageTags:
    """Return the tags for the languages of `options`. Training may add to the `directions`."""
    _validate_tokenizer(name, tokenizer, family, options)
    if directions:
        _validate_not_reversed(name, tokenizer, options)
    if not is_training:
        _validate_direction(name, directions, family, options)
    tags = choose_language_tags(tokenizer, family.task_template, options)
    has_task = tags.prefix or options.source_prefix is not None
    if family.task_template and not is_training and not has_task:
        raise UserError(f"{name} needs its task; give --source-lang and --target-lang")
    return tags


def load_original(
    name: str, options: PretrainedOptions, max_length: int | None = None
) -> tuple[Any, Any, LanguageTags]:
    """Return the network, its tokenizer and its language tags.

    Training passes `max_length`, and may use a direction that the model does not list.
    """
    if is_ctranslate2_model(name):
        raise UserError(
            f"{name} is a CTranslate2 model, which can only translate; "
            "name the run or the model that it was made from"
        )
    is_training = max_length is not None
    base = name
    try:
        base = _find_base_model(name)
        family = get_family(load_family_config(base, max_length).model_type)
        has_tokenizer = base == name or _read_json(name, "tokenizer_config.json")
        tokenizer = load_tokenizer(name if has_tokenizer else base)
        directions = read_directions(base, tokenizer)
        required = directions if base == name else []  # an adapter may have any direction
        tags = select_direction(name, tokenizer, family, required, options, is_training)
        network, missing = _read_network(base)
        if base != name:
            network = _merge_adapter(network, name)
        if not is_listed(directions, options):
            clear_directions(network.config, tokenizer)
    except pickle.UnpicklingError:
        raise UserError(
            f"{name} has a pickle that holds more than weights, and could run code; get its "
            "weights as safetensors"
        ) from None
    except (OSError, ValueError, EOFError, SafetensorError, RuntimeError) as error:
        if errors.is_out_of_memory(error):
            raise
        subject = name if base == name else f"{base}, the base model of {name},"
        if "gated repo" in str(error):
            raise UserError(
                f"{subject} is gated; accept its terms on its page of the hub, and log in with: "
                "hf auth login"
            ) from None
        raise UserError(
            f"{subject} cannot be loaded ({errors.summarize_error(error)}); check the name or the "
            "path, and that the model has its weights, a tokenizer and no custom code"
        ) from None
    if missing:  # Transformers initializes them at random
        raise UserError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}; name a complete model"
        )
    return network, tokenizer, tags
