"""The Transformer's forward pass, over packed tokens [row_count, hidden_size].

It owns no parameters. Each model, built-in or pretrained, maps its own onto the records below.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from conmt_fast.data.tokens import MAX_POSITIONS
from conmt_fast.generation.generator import DecoderState
from conmt_fast.models.config import NO_DROPOUT, DropoutConfig
from conmt_kernels import layers as ops
from conmt_kernels.layers import VarlenMetadata

# From a layer's index and its projected queries, or queries, keys and values, to its heads' output.
Attend = Callable[[int, Tensor], Tensor]


class EncoderOutput(NamedTuple):
    states: Tensor
    varlen: VarlenMetadata


class SublayerOutput(NamedTuple):
    states: Tensor
    bias: Tensor | None = None  # `add_norm` adds it, and computes its gradient


class Stream(NamedTuple):
    residual: Tensor
    normed: Tensor  # the next sublayer's input


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None = None  # LoRA's A, B and scale

    def __call__(
        self, x: Tensor, add_bias: bool = True, dtype: torch.dtype | None = None
    ) -> Tensor:
        output = ops.linear(x, self.weight, self.bias if add_bias else None, out_dtype=dtype)
        if self.adapter is None:
            return output
        down, up, scale = self.adapter
        return output + ops.linear(ops.linear(x, down, None) * scale, up, None, out_dtype=dtype)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None selects RMSNorm
    eps: float = 1e-5


class Embedding(NamedTuple):
    table: Tensor
    scale: float = 1.0
    padding_idx: int | None = None
    add_sinusoids: bool = False
    position_table: Tensor | None = None
    position_offset: int = 0
    norm: Norm | None = None

    def __call__(self, ids: Tensor, positions: Tensor, noise_std: float = 0.0) -> Tensor:
        embed = partial(ops.embedding, self.table, scale=self.scale, padding_idx=self.padding_idx)
        if self.add_sinusoids:
            dtype = torch.promote_types(self.table.dtype, torch.float32)
            sinusoids = _compute_sinusoids(self.table.shape[1], self.table.device, dtype)
            embed = partial(embed, position_table=sinusoids, positions=positions)
        x = embed(ids)
        if noise_std:
            x = x + noise_std * torch.randn_like(x)
        if self.position_table is not None:
            x = x + ops.embedding(self.position_table, positions + self.position_offset)
        if self.norm is not None:
            _, x = ops.add_norm(x, None, self.norm.weight, self.norm.bias, eps=self.norm.eps)
        return x


class Attention(NamedTuple):
    inputs: Sequence[Projection]  # concatenated: Q, K and V, or in cross-attention Q alone
    out: Projection
    key_value: Sequence[Projection] = ()  # of the encoder's states, in cross-attention


class FeedForward(NamedTuple):
    up: Projection
    down: Projection
    activation: str | Callable[[Tensor], Tensor] = "relu"  # a string names a fused kernel
    gate: Projection | None = None

    def __call__(self, x: Tensor, rate: float, dtype: torch.dtype | None) -> SublayerOutput:
        up, down, activation, _ = self
        if activation == "relu" and self.gate is None and up.adapter is None:
            x = ops.feed_forward(x, up.weight, up.bias, down.weight, dropout=rate, out_dtype=dtype)
            return SublayerOutput(x, down.bias)
        gate = None if self.gate is None else self.gate(x)
        if isinstance(activation, str):
            x = up(x, add_bias=False)
            x = ops.activation(x, activation, bias=up.bias, gate=gate, dropout=rate)
        else:
            x = ops.activation(activation(up(x)), "identity", gate=gate, dropout=rate)
        return SublayerOutput(down(x, add_bias=False, dtype=dtype), down.bias)


class Layer(NamedTuple):
    attentions: Sequence[Attention]  # self-attention, and in a decoder cross-attention
    feed_forward: FeedForward
    norms: Sequence[Norm]  # after each sublayer; with pre-norm, that is before the next one


class Stack(NamedTuple):
    """An encoder or a decoder."""

    embedding: Embedding
    input_norm: Norm | None  # None selects post-norm
    layers: Sequence[Layer]
    head_count: int
    is_causal: bool = False
    attention_scale: float | None = None  # by default head_dim^-0.5
    relative_position_bias: Tensor | None = None
    residual_dtype: torch.dtype | None = None  # where the weights' dtype would overflow
    has_output_dropout: bool = False
    output_scale: float = 1.0
    # DLCL (Wang et al. 2019): for each layer, weights of all normed outputs so far, and a norm.
    mixing: Sequence[tuple[Tensor, Norm]] = ()
    dropout: DropoutConfig = NO_DROPOUT
    activation_checkpointing: bool = False

    def forward(
        self, embedded: Tensor, varlen: VarlenMetadata, encoding: EncoderOutput | None = None
    ) -> Tensor:
        """Process whole sequences. A decoder attends to `encoding`."""

        def attend_to_source(index: int, queries: Tensor) -> Tensor:
            assert encoding is not None
            key_value = _project(self.layers[index].attentions[1].key_value, encoding.states)
            return self._attend(queries, varlen, key_value, encoding.varlen)

        return self._run(embedded, partial(self._attend_to_self, varlen), attend_to_source)

    def project_key_values(self, encoder_states: Tensor) -> list[Tensor]:
        return [_project(layer.attentions[1].key_value, encoder_states) for layer in self.layers]

    def decode_step(
        self, embedded: Tensor, state: DecoderState, varlen: VarlenMetadata | None = None
    ) -> Tensor:
        """Process each hypothesis's newest position or, with `varlen`, all of its positions."""

        def attend_to_cache(index: int, query_key_value: Tensor) -> Tensor:
            return ops.cached_attention(
                query_key_value,
                state.caches[index],
                state.cache_index,
                head_count=self.head_count,
                scale=self.attention_scale,
                relative_position_bias=self.relative_position_bias,
            )

        def attend_to_source(index: int, queries: Tensor) -> Tensor:
            key_value = state.cross_attention_kv[index]
            return self._attend(queries, state.hypotheses, key_value, state.sources)

        attend = attend_to_cache if varlen is None else partial(self._attend_to_self, varlen)
        return self._run(embedded, attend, attend_to_source)

    def _attend(
        self, queries: Tensor, varlen: VarlenMetadata, key_value: Tensor, sources: VarlenMetadata
    ) -> Tensor:
        attend = partial(ops.attention, head_count=self.head_count, scale=self.attention_scale)
        return attend(queries, varlen, key_value, sources)

    def _attend_to_self(self, varlen: VarlenMetadata, _: int, qkv: Tensor) -> Tensor:
        return ops.attention(
            qkv,
            varlen,
            qkv,
            varlen,
            head_count=self.head_count,
            causal=self.is_causal,
            scale=self.attention_scale,
            relative_position_bias=self.relative_position_bias,
        )

    def _run(self, embedded: Tensor, *attends: Attend) -> Tensor:
        rate = self.dropout.residual
        if self.input_norm is None:
            embedded = ops.dropout(embedded, rate)
            x = Stream(embedded, embedded)
        else:
            x = self._add_norm(SublayerOutput(embedded), None, self.input_norm, rate)
        outputs = [x.normed] if self.mixing else []
        for index in range(len(self.layers)):
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = ops.checkpoint_activations(self._run_layer, x, index, attends)
            else:
                x = self._run_layer(x, index, attends)
            if self.mixing:
                outputs.append(x.normed)
                weights, norm = self.mixing[index]
                x = self._add_norm(SublayerOutput(_mix(weights, outputs)), None, norm, 0.0)
        output = ops.dropout(x.normed, rate) if self.has_output_dropout else x.normed
        return output if self.output_scale == 1 else self.output_scale * output

    def _run_layer(self, x: Stream, index: int, attends: Sequence[Attend]) -> Stream:
        attentions, feed_forward, norms = self.layers[index]
        for (inputs, out, _), attend, norm in zip(attentions, attends, norms, strict=False):
            heads = attend(index, _project(inputs, x.normed))
            update = SublayerOutput(out(heads, add_bias=False, dtype=self.residual_dtype), out.bias)
            x = self._add_norm(update, x.residual, norm, self.dropout.residual)
        update = feed_forward(x.normed, self.dropout.feed_forward, self.residual_dtype)
        return self._add_norm(update, x.residual, norms[-1], self.dropout.residual)

    def _add_norm(
        self, update: SublayerOutput, residual: Tensor | None, norm: Norm, dropout: float
    ) -> Stream:
        states, (weight, bias, eps) = update.states, norm
        if self.residual_dtype is not None:
            states, weight = states.to(self.residual_dtype), weight.to(self.residual_dtype)
        total, normed = ops.add_norm(
            states, residual, weight, bias, update_bias=update.bias, dropout=dropout, eps=eps
        )
        if self.residual_dtype is not None:
            normed = normed.to(norm.weight.dtype)
        return Stream(normed if self.input_norm is None else total, normed)


def _project(projections: Sequence[Projection], x: Tensor) -> Tensor:
    if len(projections) == 1:
        return projections[0](x)
    return torch.cat([projection(x) for projection in projections], 1)


def _mix(weights: Tensor, outputs: list[Tensor]) -> Tensor:
    """A running sum saves no stacked copy of `outputs` for the backward pass."""
    total = weights[0].float() * outputs[0].float()
    for weight, output in zip(weights[1:], outputs[1:], strict=False):
        total = total.addcmul(weight, output)
    return total.to(outputs[0].dtype)


@cache
def _compute_sinusoids(hidden_size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return all sines, then all cosines, from position 0, as Marian and Pegasus order them."""
    with torch.inference_mode(False):  # the table is shared with training
        rates = 10000 ** (-torch.arange(0, hidden_size, 2, dtype=torch.float64) / hidden_size)
        angles = torch.arange(MAX_POSITIONS)[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1).to(device, dtype)
