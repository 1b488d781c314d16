"""Multi-head attention within each sentence of a packed batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import Attention, AttentionBackward, VarlenMetadata
from conmt_kernels.backends.reference import layers as reference
from conmt_kernels.extension import native
from conmt_kernels.layers.checks import compute_head_dim, make_aligned, validate_equal


class _AttentionOptions(NamedTuple):
    query_varlen: VarlenMetadata
    key_varlen: VarlenMetadata
    head_count: int
    head_dim: int
    causal: bool
    scale: float


def attention(
    queries: Tensor,
    query_varlen: VarlenMetadata,
    key_value: Tensor,
    key_varlen: VarlenMetadata,
    *,
    head_count: int,
    causal: bool = False,
    scale: float | None = None,
    relative_position_bias: Tensor | None = None,
) -> Tensor:
    """Attend from `queries` [query_count, hidden_size] to `key_value` [key_count, 2 * hidden_size].

    For self-attention, pass the same tensor [row_count, 3 * hidden_size] of queries, keys and
    values as both. The scores are (query · key + bias) · scale, with 1 / √head_dim as the default
    `scale`. Only self-attention accepts `relative_position_bias`, fp32
    [head_count, 2 * max_distance + 1], indexed by key position - query position, clamped to
    ±max_distance.

    `query_varlen` and `key_varlen` must have the same sequence count. Returns
    [query_count, hidden_size]; padding rows are zero.
    """
    is_self_attention = key_value is queries
    hidden_size = queries.shape[1] // 3 if is_self_attention else queries.shape[1]
    head_dim = compute_head_dim(hidden_size, head_count)
    _validate_varlen("query_varlen", query_varlen, queries)
    _validate_varlen("key_varlen", key_varlen, key_value)
    key_value_columns = (3 if is_self_attention else 2) * hidden_size
    validate_equal("key_value.shape[1]", key_value.shape[1], key_value_columns)
    validate_equal("key_value.dtype", key_value.dtype, queries.dtype)
    validate_equal("key_value.device", key_value.device, queries.device)
    if key_varlen is not query_varlen and (causal or is_self_attention):
        raise ValueError("key_varlen must be query_varlen in self-attention and if causal=True")
    if relative_position_bias is not None:
        if not is_self_attention:
            raise ValueError("relative_position_bias must be None unless key_value is queries")
        _validate_position_bias(relative_position_bias, head_count, queries.device)
    scale = head_dim**-0.5 if scale is None else scale
    backend = backends.select_backend(Attention, queries, head_dim)
    if backend is None:
        return reference.attention(
            queries[:, :hidden_size],
            query_varlen,
            key_value[:, -2 * hidden_size :],
            key_varlen,
            head_count=head_count,
            causal=causal,
            scale=scale,
            relative_position_bias=relative_position_bias,
        )
    options = _AttentionOptions(query_varlen, key_varlen, head_count, head_dim, causal, scale)
    queries = make_aligned(queries)
    cross_kv = None if is_self_attention else make_aligned(key_value)
    if relative_position_bias is not None:
        relative_position_bias = relative_position_bias.float().contiguous()
    if torch.is_grad_enabled():
        return _Attention.apply(backend, options, queries, cross_kv, relative_position_bias)
    return _launch_forward(backend, options, queries, cross_kv, relative_position_bias).out


def _validate_varlen(name: str, varlen: VarlenMetadata, matrix: Tensor) -> None:
    row_count = varlen.cu_seqlens.shape[0] - 2
    if row_count != matrix.shape[0]:
        raise ValueError(f"{name} must describe {matrix.shape[0]} rows; got {row_count}")
    if varlen.cu_seqlens.device != matrix.device:
        raise ValueError(f"{name} must be on {matrix.device}; got {varlen.cu_seqlens.device}")


def _validate_position_bias(bias: Tensor, head_count: int, device: torch.device) -> None:
    validate_equal("relative_position_bias.shape[0]", bias.shape[0], head_count)
    validate_equal("relative_position_bias.device", bias.device, device)
    if bias.shape[1] % 2 == 0 or bias.shape[1] < 3:
        raise ValueError(f"relative_position_bias.shape[1] ({bias.shape[1]}) must be odd and >= 3")


def _build_primitive(
    options: _AttentionOptions,
    queries: Tensor,
    key_value: Tensor | None,
    relative_position_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
) -> Attention:
    key_value = queries if key_value is None else key_value
    query_count, query_stride = queries.shape
    key_count, key_value_stride = key_value.shape
    return Attention(
        queries=queries,
        key_value=key_value,
        query_varlen=options.query_varlen,
        key_varlen=options.key_varlen,
        relative_position_bias=relative_position_bias,
        out=out,
        logsumexp=logsumexp,
        query_count=query_count,
        key_count=key_count,
        query_stride=query_stride,
        key_value_stride=key_value_stride,
        head_count=options.head_count,
        head_dim=options.head_dim,
        max_distance=0 if relative_position_bias is None else relative_position_bias.shape[1] // 2,
        scale=options.scale,
        causal=options.causal,
        dtype=queries.dtype,
    )


def _launch_forward(
    backend: Backend,
    options: _AttentionOptions,
    queries: Tensor,
    key_value: Tensor | None,
    relative_position_bias: Tensor | None,
) -> Attention:
    row_count = queries.shape[0]
    out = queries.new_empty(row_count, options.head_count * options.head_dim)
    logsumexp = queries.new_empty(row_count, options.head_count, dtype=torch.float32)
    primitive = _build_primitive(
        options, queries, key_value, relative_position_bias, out, logsumexp
    )
    backend.launch(primitive, queries.device)
    return primitive


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        options: _AttentionOptions,
        queries: Tensor,
        key_value: Tensor | None,
        relative_position_bias: Tensor | None,
    ) -> Tensor:
        result = _launch_forward(backend, options, queries, key_value, relative_position_bias)
        ctx.backend = backend
        ctx.options = options
        ctx.save_for_backward(
            queries, key_value, relative_position_bias, result.out, result.logsumexp
        )
        return result.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, key_value, relative_position_bias, out, logsumexp = ctx.saved_tensors
        query_grad = torch.empty_like(queries)
        key_value_grad = None if key_value is None else torch.empty_like(key_value)
        position_bias_grads = None
        if relative_position_bias is not None:
            tile_count = -(-len(queries) // native.ATTENTION_TILE)
            position_bias_grads = relative_position_bias.new_zeros(
                tile_count, *relative_position_bias.shape
            )
        primitive = AttentionBackward(
            forward=_build_primitive(
                ctx.options, queries, key_value, relative_position_bias, out, logsumexp
            ),
            out_grad=make_aligned(out_grad),
            query_grad=query_grad,
            key_value_grad=query_grad if key_value_grad is None else key_value_grad,
            position_bias_grads=position_bias_grads,
        )
        ctx.backend.launch(primitive, queries.device)
        bias_grad = None if position_bias_grads is None else position_bias_grads.sum(0)
        return None, None, query_grad, key_value_grad, bias_grad
