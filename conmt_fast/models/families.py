"""The families of pretrained models: how each maps its modules onto transformer.py."""

from collections.abc import Callable, Mapping
from itertools import batched
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from conmt_fast.config import registry
from conmt_fast.models.transformer import (
    Attention,
    Embedding,
    FeedForward,
    Layer,
    Norm,
    Projection,
    Stack,
)

# Transformers' names of the activations that have fused kernels.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "silu": "silu",
    "swish": "silu",
}


class Family(NamedTuple):
    map_stack: Callable[[Any, bool], Stack]  # from the network, and whether to map its decoder
    ctranslate2_loader: str
    ctranslate2_config: Mapping[str, bool] = {}
    task_template: str | None = None  # of the source's prefix, from the two languages' names
    has_language_codes: bool = False  # its tokenizer adds one to each source and target
    starts_with_last_id: bool = False  # the decoder's first input is the target's last id
    # Its other formats assume sinusoidal positions and a zero start vector, so neither is trained.
    has_fixed_inputs: bool = False


def get_family(model_type: str) -> Family:
    return resolve_name(registry.FAMILIES[model_type])


def has_adapter(linear: Any) -> bool:
    return "lora_A" in linear._modules


def _map_linear(linear: Any) -> Projection:
    """Map an `nn.Linear`, or PEFT's wrapper of one."""
    if not has_adapter(linear):
        return Projection(linear.weight, linear.bias)
    adapter = linear.lora_A.default.weight, linear.lora_B.default.weight, linear.scaling["default"]
    return Projection(linear.weight, linear.bias, adapter)


def _map_attention(linears: tuple[Any, Any, Any, Any], is_cross: bool) -> Attention:
    query, key, value, out = map(_map_linear, linears)
    if is_cross:
        return Attention([query], out, [key, value])
    return Attention([query, key, value], out)


def _shift_norms(layers: list[Layer], final_norm: Norm) -> tuple[Norm, list[Layer]]:
    """From layers with each norm before its sublayer, return the input norm and shifted layers."""
    input_norm, *norms = [*(norm for layer in layers for norm in layer.norms), final_norm]
    groups = batched(norms, len(layers[0].norms))
    return input_norm, [layer._replace(norms=next(groups)) for layer in layers]


def _map_layer_norm(norm: Any) -> Norm:
    return Norm(norm.weight, norm.bias, norm.eps)


def _map_bart_layer(layer: Any, activation_name: str, is_decoder: bool) -> Layer:
    modules = [(layer.self_attn, layer.self_attn_layer_norm)]
    if is_decoder:
        modules.append((layer.encoder_attn, layer.encoder_attn_layer_norm))
    attentions = [
        _map_attention((m.q_proj, m.k_proj, m.v_proj, m.out_proj), is_cross=index > 0)
        for index, (m, _) in enumerate(modules)
    ]
    activation = _ACTIVATIONS.get(activation_name, layer.activation_fn)
    feed_forward = FeedForward(_map_linear(layer.fc1), _map_linear(layer.fc2), activation)
    norms = [*(norm for _, norm in modules), layer.final_layer_norm]
    return Layer(attentions, feed_forward, list(map(_map_layer_norm, norms)))


def map_token_embedding(stack: Any) -> Embedding:
    table = stack.embed_tokens
    scale = getattr(table, "embed_scale", getattr(stack, "embed_scale", 1.0))
    return Embedding(table.weight, scale, table.padding_idx)


def map_bart_stack(network: Any, is_decoder: bool) -> Stack:
    """Map BART or a descendant. They differ in which modules they have."""
    stack = network.get_decoder() if is_decoder else network.get_encoder()
    positions = stack.embed_positions
    table = positions.weights if hasattr(positions, "weights") else positions.weight
    norm = getattr(stack, "layernorm_embedding", None)
    embedding = map_token_embedding(stack)._replace(
        position_table=table,
        position_offset=getattr(positions, "offset", 0),
        norm=norm and _map_layer_norm(norm),
    )
    activation_name = network.config.activation_function
    layers = [_map_bart_layer(layer, activation_name, is_decoder) for layer in stack.layers]
    input_norm = None
    if hasattr(stack, "layer_norm"):
        input_norm, layers = _shift_norms(layers, _map_layer_norm(stack.layer_norm))
    return Stack(embedding, input_norm, layers, stack.layers[0].self_attn.num_heads, is_decoder)


def _map_rms_norm(norm: Any) -> Norm:
    return Norm(norm.weight, None, norm.variance_epsilon)


def _map_t5_layer(block: Any, config: Any) -> Layer:
    *modules, dense = (next(sublayer.children()) for sublayer in block.layer)
    attentions = [
        _map_attention((m.q, m.k, m.v, m.o), is_cross=index > 0) for index, m in enumerate(modules)
    ]
    is_gated = not hasattr(dense, "wi")
    feed_forward = FeedForward(
        up=_map_linear(dense.wi_0 if is_gated else dense.wi),
        down=_map_linear(dense.wo),
        activation=_ACTIVATIONS.get(config.dense_act_fn, dense.act),
        gate=_map_linear(dense.wi_1) if is_gated else None,
    )
    return Layer(attentions, feed_forward, [_map_rms_norm(s.layer_norm) for s in block.layer])


def map_t5_stack(network: Any, is_decoder: bool) -> Stack:
    stack = network.get_decoder() if is_decoder else network.get_encoder()
    config = network.config
    final_norm = _map_rms_norm(stack.final_layer_norm)
    layers = [_map_t5_layer(block, config) for block in stack.block]
    # All distances beyond the largest share its bias.
    attention = stack.block[0].layer[0].SelfAttention
    span = attention.relative_attention_max_distance + 1
    bias_behind = attention.compute_bias(span, 1)[0, :, :, 0]
    bias_ahead = attention.compute_bias(1, span)[0, :, 0, 1:]
    is_scaled = is_decoder and getattr(config, "scale_decoder_outputs", False)  # mT5 lacks it
    return Stack(
        map_token_embedding(stack),
        *_shift_norms(layers, final_norm),
        head_count=config.num_heads,
        is_causal=is_decoder,
        attention_scale=1.0,
        relative_position_bias=torch.cat([bias_behind.flip(1), bias_ahead], 1).float(),
        residual_dtype=torch.float32 if final_norm.weight.dtype == torch.float16 else None,
        has_output_dropout=True,
        output_scale=config.d_model**-0.5 if is_scaled else 1.0,
    )


# CTranslate2's loader for Marian would drop the last row, and assume a zero start vector.
MARIAN = Family(
    map_bart_stack,
    "BartLoader",
    {"normalize_before": False, "normalize_embedding": False},
    has_fixed_inputs=True,
)
MBART = Family(
    map_bart_stack,
    "BartLoader",
    {"normalize_before": True, "normalize_embedding": True},
    has_language_codes=True,
    starts_with_last_id=True,
)
M2M_100 = Family(map_bart_stack, "M2M100Loader", has_language_codes=True)
T5 = Family(map_t5_stack, "T5Loader", task_template="translate {} to {}: ")
MT5 = T5._replace(ctranslate2_loader="MT5Loader")
