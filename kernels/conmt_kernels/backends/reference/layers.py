"""Reference implementations of the layers, which the same functions in layers/ document."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from conmt_kernels.backends.primitives import DropoutMask, VarlenMetadata
from conmt_kernels.backends.reference import upcast

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "tanh_gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """Return the logical right shift of the int32 `words`."""
    return (words >> bits) & ((1 << (32 - bits)) - 1)


def apply_dropout(values: Tensor, mask: DropoutMask) -> Tensor:
    """Apply the dropout of csrc/common/dropout.h, with its hash constants as signed int32."""
    if mask.seed is None:
        return values
    index = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
    hashes = index * (0x9E3779B1 - 2**32) + (mask.seed[0] ^ mask.salt)
    hashes = (hashes ^ _shift_right(hashes, 16) ^ (mask.seed[1] + mask.salt)) * (0x85EBCA6B - 2**32)
    hashes = (hashes ^ _shift_right(hashes, 13)) * (0xC2B2AE35 - 2**32)
    keep_mask = _shift_right(hashes, 1) >= mask.threshold
    return torch.where(keep_mask.view(values.shape), values * mask.dropout_scale, 0)


def activation(
    inputs: Tensor,
    activation_type: str,
    bias: Tensor | None,
    gate: Tensor | None,
    mask: DropoutMask,
) -> Tensor:
    values = _ACTIVATIONS[activation_type](inputs if bias is None else inputs + bias)
    return apply_dropout(values if gate is None else values * gate, mask)


def add_norm(
    update: Tensor,
    update_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mask: DropoutMask,
    eps: float,
) -> tuple[Tensor, Tensor]:
    residual_sum = apply_dropout(update if update_bias is None else update + update_bias, mask)
    if residual is not None:
        residual_sum = residual_sum + residual
    # In fp32, because torch's CPU kernel would sum the weight gradient in half precision.
    if bias is None:
        normed = functional.rms_norm(upcast(residual_sum), weight.shape, upcast(weight), eps)
    else:
        affine = upcast(weight), upcast(bias)
        normed = functional.layer_norm(upcast(residual_sum), weight.shape, *affine, eps)
    return residual_sum, normed.to(residual_sum.dtype)


def embedding(
    table: Tensor,
    ids: Tensor,
    scale: float,
    position_table: Tensor | None,
    positions: Tensor | None,
    padding_idx: int | None,
) -> Tensor:
    # Upcasting the table first accumulates its gradient in fp32.
    needs_grad = torch.is_grad_enabled() and table.requires_grad
    source = upcast(table) if needs_grad else table
    vectors = upcast(functional.embedding(ids.clamp_min(0), source, padding_idx=padding_idx))
    vectors = torch.where(ids[:, None] >= 0, vectors * scale, 0)
    if position_table is not None and positions is not None:
        vectors = vectors + position_table.index_select(0, positions)
    return vectors.to(table.dtype)


class BatchPadder:
    """Converts between packed and padded batches. Its constructor synchronizes with the device."""

    def __init__(self, varlen: VarlenMetadata) -> None:
        token_count = int(varlen.cu_seqlens[-1])
        sentence_count = int(varlen.sequence_ids[token_count - 1]) + 1
        self.max_length = int(varlen.positions.max()) + 1
        cu_seqlens = varlen.cu_seqlens[: sentence_count + 1, None]
        row_indices = cu_seqlens[:-1] + torch.arange(self.max_length, device=cu_seqlens.device)
        self.token_mask = row_indices < cu_seqlens[1:]
        self._pad_indices = row_indices.clamp(max=token_count - 1)
        self._padding_row_count = len(varlen.positions) - token_count
        padded_indices = varlen.sequence_ids * self.max_length + varlen.positions
        self._unpad_indices = padded_indices[:token_count]

    def pad(self, packed: Tensor) -> Tensor:
        """Return [sentence_count, max_length, hidden_size], padded with other tokens."""
        padded = packed.index_select(0, self._pad_indices.flatten())
        return padded.unflatten(0, self.token_mask.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """Return the packed [row_count, hidden_size]. Padding rows are zero."""
        packed = padded.flatten(0, 1).index_select(0, self._unpad_indices)
        return functional.pad(packed, (0, 0, 0, self._padding_row_count))


def split_heads(padded: Tensor, head_count: int) -> Tensor:
    """Return a view [sentence_count, head_count, length, head_dim]."""
    return padded.unflatten(-1, (head_count, -1)).transpose(1, 2)


def attention(
    queries: Tensor,
    query_varlen: VarlenMetadata,
    key_value: Tensor,
    key_varlen: VarlenMetadata,
    head_count: int,
    causal: bool,
    scale: float,
    relative_position_bias: Tensor | None,
) -> Tensor:
    query_padder = BatchPadder(query_varlen)
    key_padder = query_padder if key_varlen is query_varlen else BatchPadder(key_varlen)
    query = split_heads(query_padder.pad(queries), head_count)
    key, value = (split_heads(half, head_count) for half in key_padder.pad(key_value).chunk(2, -1))

    attention_mask = key_padder.token_mask[:, None, None, :]
    if causal or relative_position_bias is not None:
        positions = torch.arange(query_padder.max_length, device=queries.device)
        distances = positions - positions[:, None]
    if causal:
        attention_mask = attention_mask & (distances <= 0)
    if relative_position_bias is not None:
        max_distance = relative_position_bias.shape[1] // 2
        bias_indices = max_distance + distances.clamp(-max_distance, max_distance)
        bias = upcast(relative_position_bias)[:, bias_indices]
        attention_mask = torch.where(attention_mask, bias * scale, -torch.inf)
        query, key, value = map(upcast, (query, key, value))  # half precision would round the bias
    out = functional.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale)
    return query_padder.unpad(out.transpose(1, 2).flatten(2).to(queries.dtype))
