"""Weight files: safetensors, with one JSON header that describes them."""

import json
import zlib
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.models.base import Model
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig, ModelConfig
from conmt_fast.runtime.devices import Hardware
from conmt_fast.runtime.errors import CorruptFileError, UserError
from conmt_fast.runtime.files import FORMAT, validate_format, write_bytes

_HEADER_KEY = "conmt_fast"
# The stored names of the fields of `ModelConfig`, in its order.
_CONFIG_KEYS = (
    *("vocabulary", "encoder_layers", "decoder_layers", "width", "heads", "feed_forward"),
    *("pre_norm", "dense", "lengths", "adapter_rank"),
)


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]


def create_header(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    shape = dict(zip(_CONFIG_KEYS, astuple(config), strict=True))
    return {"shape": shape, "vocabulary": tokenizer.digest}


def _compute_checksum(tensors: dict[str, Tensor], header: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().data, zlib.crc32(name.encode(), checksum))
    return checksum


def serialize_tensors(tensors: dict[str, Tensor], header: dict[str, Any]) -> bytes:
    # Views of one flat buffer would count as shared memory, which safetensors rejects.
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    header = header | {"format": FORMAT}
    header["crc32"] = _compute_checksum(copies, header)
    return safetensors.torch.save(copies, {_HEADER_KEY: json.dumps(header)})


def save_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    write_bytes(path, serialize_tensors(tensors, header))


def _read_tensor_file(path: Path) -> TensorFile:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        validate_format(header["format"], path)
        stored_checksum = header.pop("crc32", None)
        if stored_checksum is not None and stored_checksum != _compute_checksum(tensors, header):
            raise CorruptFileError(path)
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, ValueError, TypeError):
        raise CorruptFileError(path) from None
    return TensorFile(tensors, header)


def load_tensors(path: Path, tokenizer: Tokenizer) -> TensorFile:
    stored = _read_tensor_file(path)
    if stored.header.get("vocabulary") != tokenizer.digest:
        raise UserError(f"{path} was trained with another vocabulary; restore its vocab.model")
    return stored


def read_saved_step(path: Path) -> int | None:
    """Return the step at which these weights were saved, or None for a stage's final weights."""
    return _read_tensor_file(path).header.get("progress", {}).get("step")


def save_as_original(path: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Write a file with no tensors, which stands for the unchanged pretrained model."""
    save_tensors(path, {}, create_header(config, tokenizer) | {"is_original": True})


def get_trainable_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def load_model(
    model_class: type[Model], path: Path, tokenizer: Tokenizer, dropout: DropoutConfig = NO_DROPOUT
) -> Model:
    """Load in fp32 on the CPU, without the decoder of L_S that a checkpoint may hold."""
    tensors, header = load_tensors(path, tokenizer)
    config = ModelConfig(*(header["shape"].get(key, 0) for key in _CONFIG_KEYS))
    model = model_class.from_config(config, tokenizer, dropout)
    if header.get("is_original"):
        return model
    for name, param in get_trainable_parameters(model).items():
        if name not in tensors:
            raise UserError(f"{path} holds another model than config.toml names; restore it")
        param.detach().copy_(tensors[name])
    return model


def freeze_model(model: Model, hardware: Hardware) -> Model:
    model.requires_grad_(False).eval()
    model.prepare_for_inference()
    return model.to(hardware.device, hardware.dtype)
