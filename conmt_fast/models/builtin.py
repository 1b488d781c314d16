"""The parameters of the models that are trained from scratch (Vaswani et al. 2017).

The attributes' names are the tensors' names in weight files, and their order is that of the stored
optimizer state.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from conmt_fast.config.options import ModelOptions
from conmt_fast.data.tokenizers.conversion import convert_tokenizer
from conmt_fast.data.tokens import MASK_ID, PackedTokens
from conmt_fast.generation.generator import SearchConfig
from conmt_fast.models.base import Model, TransformersExport
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig, ModelConfig
from conmt_fast.models.conversion import convert_network
from conmt_fast.models.transformer import (
    Attention,
    Embedding,
    EncoderOutput,
    FeedForward,
    Layer,
    Norm,
    Projection,
    Stack,
)


class LinearWeights(nn.Linear):
    """`block_count` projections of the same input, stacked in one matrix."""

    def __init__(self, in_features: int, out_features: int, block_count: int = 1) -> None:
        super().__init__(in_features, block_count * out_features)
        self.block_count = block_count

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)


def _create_linears(**shapes: tuple[int, ...]) -> nn.ModuleDict:
    return nn.ModuleDict({name: LinearWeights(*shape) for name, shape in shapes.items()})


def _map_linears(linears: Any) -> list[Projection]:
    return [Projection(linear.weight, linear.bias) for linear in linears.values()]


def _map_norm(norm: Any) -> Norm:
    return Norm(norm.weight, norm.bias)


def create_feed_forward(config: ModelConfig) -> nn.ModuleDict:
    size, ffn_dim = config.hidden_size, config.ffn_dim
    return _create_linears(up=(size, ffn_dim), down=(ffn_dim, size))


def map_feed_forward(linears: nn.ModuleDict) -> FeedForward:
    up, down = _map_linears(linears)
    return FeedForward(up, down)


class LayerWeights(nn.Module):
    def __init__(self, config: ModelConfig, is_decoder: bool) -> None:
        super().__init__()
        size = config.hidden_size
        self.is_decoder = is_decoder
        self.attention = _create_linears(query_key_value=(size, size, 3), out=(size, size))
        self.after_attention = nn.LayerNorm(size)
        if is_decoder:
            self.cross_attention = _create_linears(
                query=(size, size), key_value=(size, size, 2), out=(size, size)
            )
            self.after_cross_attention = nn.LayerNorm(size)
        self.feed_forward = create_feed_forward(config)
        self.after_feed_forward = nn.LayerNorm(size)

    def map_layer(self) -> Layer:
        query_key_value, out = _map_linears(self.attention)
        attentions = [Attention([query_key_value], out)]
        norms = [_map_norm(self.after_attention), _map_norm(self.after_feed_forward)]
        if self.is_decoder:
            query, key_value, out = _map_linears(self.cross_attention)
            attentions.append(Attention([query], out, [key_value]))
            norms.insert(1, _map_norm(self.after_cross_attention))
        return Layer(attentions, map_feed_forward(self.feed_forward), norms)


class StackWeights(nn.Module):
    def __init__(self, config: ModelConfig, depth: int, is_decoder: bool) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.use_dlcl = config.use_dlcl and not is_decoder
        self.opening = nn.LayerNorm(config.hidden_size) if config.pre_norm else None
        self.layers: Any = nn.ModuleList(LayerWeights(config, is_decoder) for _ in range(depth))
        if self.use_dlcl:
            mask = torch.ones(depth + 1, depth + 1).tril()[1:]
            self.mixing = nn.Parameter(mask / mask.sum(1, keepdim=True))
            self.after_mixing = nn.ModuleList(nn.LayerNorm(config.hidden_size) for _ in self.layers)

    def map_stack(self, embedding: Embedding, is_causal: bool = False) -> Stack:
        input_norm = None if self.opening is None else _map_norm(self.opening)
        layers = [layer.map_layer() for layer in self.layers]
        stack = Stack(embedding, input_norm, layers, self.head_count, is_causal)
        if not self.use_dlcl:
            return stack
        norms = map(_map_norm, self.after_mixing)
        return stack._replace(mixing=list(zip(self.mixing, norms, strict=True)))


class ParallelDecoder(nn.Module):
    """The non-causal decoder of L_S and Mask-Predict. It uses the embedding of a `model`."""

    def __init__(self, config: ModelConfig, layer_count: int = 4) -> None:
        super().__init__()
        self.mask_vector = nn.Parameter(torch.randn(config.hidden_size))
        self.decoder = StackWeights(config, layer_count, is_decoder=True)

    def embed(self, model: Model, ids: Tensor, positions: Tensor) -> Tensor:
        embedded = model.map_sinusoidal_embedding()(ids, positions)
        return embedded.addcmul((ids == MASK_ID).to(embedded.dtype)[:, None], self.mask_vector)

    def forward(self, model: Model, encoding: EncoderOutput, tokens: PackedTokens) -> Tensor:
        """Return the hidden state that predicts each of `tokens`."""
        stack = model.configure_stack(self.decoder.map_stack(model.map_sinusoidal_embedding()))
        embedded = self.embed(model, tokens.ids, tokens.varlen.positions)
        return stack.forward(embedded, tokens.varlen, encoding)


class BuiltInModel(Model):
    """A subclass adds its decoder. One embedding serves both inputs and the output."""

    def __init__(self, config: ModelConfig, dropout: DropoutConfig) -> None:
        super().__init__(dropout)
        self.config = config
        table = torch.randn(config.padded_vocab_size, config.hidden_size)
        self.embedding = nn.Parameter(table * config.hidden_size**-0.5)
        self.encoder = StackWeights(config, config.encoder_layers, is_decoder=False)

    @classmethod
    def from_options(
        cls, options: ModelOptions, max_length: int, tokenizer: Any, dropout: DropoutConfig
    ) -> Self:
        return cls(ModelConfig.from_options(options, len(tokenizer)), dropout)

    @classmethod
    def from_config(cls, config: ModelConfig, tokenizer: Any, dropout: DropoutConfig) -> Self:
        return cls(config, dropout)

    @property
    def output_weight(self) -> Tensor:
        return self.embedding

    def map_sinusoidal_embedding(self) -> Embedding:
        return Embedding(self.embedding, self.config.hidden_size**0.5, add_sinusoids=True)

    def map_encoder(self) -> Stack:
        return self.encoder.map_stack(self.map_sinusoidal_embedding())


class Transformer(BuiltInModel):
    def __init__(self, config: ModelConfig, dropout: DropoutConfig = NO_DROPOUT) -> None:
        super().__init__(config, dropout)
        self.decoder = StackWeights(config, config.decoder_layers, is_decoder=True)

    def map_decoder(self) -> Stack:
        return self.decoder.map_stack(self.map_sinusoidal_embedding(), is_causal=True)

    def export_transformers(
        self,
        tokenizer: Any,
        options: ModelOptions,
        search: SearchConfig,
        max_lengths: tuple[int, int],
    ) -> TransformersExport:
        network = convert_network(self, tokenizer.eos_id, max_lengths[1], options.dropout)
        converted = convert_tokenizer(tokenizer, self.config.padded_vocab_size, max_lengths[0])
        return TransformersExport(
            network,
            network.save_pretrained,
            converted,
            start_id=converted.pad_token_id,
            forced_ids=[],
            suppressed_ids=[*search.get_suppressed_ids(), converted.pad_token_id],
            origin=f"A `{options.arch}` Transformer, trained",
            ctranslate2_loader="BartLoader",
            ctranslate2_config={},
        )
