"""Converts the built-in Transformer to Transformers: Marian if post-norm, Pegasus if pre-norm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from conmt_fast.models.base import Model
from conmt_fast.runtime.errors import UserError, import_transformers

# A sublayer's built-in name, its prefix and norm in Transformers, and its projections in both.
_SELF_ATTENTION = (
    "attention",
    "self_attn.",
    "self_attn_layer_norm",
    {"query_key_value": ("q_proj", "k_proj", "v_proj"), "out": ("out_proj",)},
)
_CROSS_ATTENTION = (
    "cross_attention",
    "encoder_attn.",
    "encoder_attn_layer_norm",
    {"query": ("q_proj",), "key_value": ("k_proj", "v_proj"), "out": ("out_proj",)},
)
_FEED_FORWARD = "feed_forward", "", "final_layer_norm", {"up": ("fc1",), "down": ("fc2",)}
_PAD_LOGIT = -1e4  # the padding token's logit; fp16 can hold it


def _map_module_names(
    stack: str, layer_count: int, pre_norm: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each built-in module's name, and the Transformers modules that share its rows."""
    source_names = [f"{stack}.opening"] if pre_norm else []
    target_names = []
    for layer in (f"{stack}.layers.{index}" for index in range(layer_count)):
        for name, prefix, norm, projections in (
            (_SELF_ATTENTION, _FEED_FORWARD)
            if stack == "encoder"
            else (_SELF_ATTENTION, _CROSS_ATTENTION, _FEED_FORWARD)
        ):
            for projection, targets in projections.items():
                yield (
                    f"{layer}.{name}.{projection}",
                    [f"{layer}.{prefix}{target}" for target in targets],
                )
            source_names.append(f"{layer}.after_{name}")
            target_names.append(f"{layer}.{norm}")
    # With pre-norm, the norm after one sublayer is the one before the next.
    if pre_norm:
        target_names.append(f"{stack}.layer_norm")
    yield from (
        (source_name, [target_name])
        for source_name, target_name in zip(source_names, target_names, strict=True)
    )


def _convert_weights(model: Model) -> dict[str, Tensor]:
    config = model.config
    state = model.state_dict()
    weights: dict[str, Tensor] = {}
    for stack, layer_count in (
        ("encoder", config.encoder_layers),
        ("decoder", config.decoder_layers),
    ):
        for source_name, target_names in _map_module_names(stack, layer_count, config.pre_norm):
            for suffix in ("weight", "bias"):
                chunks = state[f"{source_name}.{suffix}"].chunk(len(target_names))
                named_chunks = zip(target_names, chunks, strict=True)
                weights |= {f"model.{n}.{suffix}": p for n, p in named_chunks}
    # The decoder starts from the padding token, whose vector must be zero.
    weights["model.shared.weight"] = torch.nn.functional.pad(state["embedding"], (0, 0, 0, 1))
    weights["final_logits_bias"] = torch.nn.functional.pad(
        torch.zeros(1, config.padded_vocab_size), (0, 1), value=_PAD_LOGIT
    )
    return weights


def convert_network(
    model: Model, eos_id: int, max_target_length: int, dropout: float | None
) -> Any:
    transformers = import_transformers()
    config = model.config
    if config.use_dlcl:
        raise UserError("Transformers and CTranslate2 have no DLCL encoder; use conmt translate")
    network_class = (
        transformers.PegasusForConditionalGeneration
        if config.pre_norm
        else transformers.MarianMTModel
    )
    pad_id = config.padded_vocab_size
    network_config = network_class.config_class(
        vocab_size=pad_id + 1,
        d_model=config.hidden_size,
        encoder_layers=config.encoder_layers,
        decoder_layers=config.decoder_layers,
        encoder_attention_heads=config.head_count,
        decoder_attention_heads=config.head_count,
        encoder_ffn_dim=config.ffn_dim,
        decoder_ffn_dim=config.ffn_dim,
        activation_function="relu",
        scale_embedding=True,
        max_position_embeddings=max(max_target_length + 1, 1024),
        dropout=dropout,
        pad_token_id=pad_id,
        decoder_start_token_id=pad_id,
        eos_token_id=eos_id,
        forced_eos_token_id=None,
        # CTranslate2's converter reads these two.
        normalize_before=config.pre_norm,
        normalize_embedding=False,
    )
    network = network_class(network_config).eval()
    # The network creates its own sinusoids, and ties its other tables to the shared one.
    weights = _convert_weights(model)
    for name, tensor in network.state_dict().items():
        if "embed_positions" in name:
            weights[name] = tensor
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weights[name] = weights["model.shared.weight"]
    network.load_state_dict(weights, strict=True)
    return network
