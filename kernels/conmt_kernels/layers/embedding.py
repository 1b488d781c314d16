"""The scaled embedding lookup with position embeddings, and its deterministic gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conmt_kernels import backends
from conmt_kernels.backends.interface import Backend
from conmt_kernels.backends.primitives import Embedding, EmbeddingBackward
from conmt_kernels.backends.reference import layers as reference
from conmt_kernels.gradients import GradAccumulator
from conmt_kernels.layers.checks import make_aligned, validate_equal, validate_tensor


class _EmbeddingArgs(NamedTuple):
    ids: Tensor
    scale: float
    position_table: Tensor | None
    positions: Tensor | None
    padding_idx: int | None


def embedding(
    table: Tensor,
    ids: Tensor,
    *,
    scale: float = 1.0,
    position_table: Tensor | None = None,
    positions: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """Return table[ids] * scale + position_table[positions], in the dtype of `table`.

    A negative id reads zeros. The row `padding_idx` and the fp32 `position_table` receive no
    gradient. The caller must ensure that `positions` are within `position_table`.
    """
    args = _EmbeddingArgs(ids, scale, position_table, positions, padding_idx)
    backend = backends.select_backend(Embedding, table, table.shape[1])
    if backend is None:
        return reference.embedding(table, **args._asdict())
    _validate_args(table, args)
    if torch.is_grad_enabled() and table.requires_grad:
        return _Embedding.apply(backend, args, table)
    return _launch_forward(backend, args, table)


def _validate_indices(name: str, indices: Tensor, row_count: int, device: torch.device) -> None:
    validate_tensor(name, indices, (row_count,), torch.int32, device)
    if not indices.is_contiguous():
        raise ValueError(f"{name} must be contiguous; got strides {indices.stride()}")


def _validate_args(table: Tensor, args: _EmbeddingArgs) -> None:
    _validate_indices("ids", args.ids, len(args.ids), table.device)
    if (position_table := args.position_table) is None:
        return
    if args.positions is None:
        raise ValueError("positions must not be None when position_table is given")
    _validate_indices("positions", args.positions, len(args.ids), table.device)
    validate_equal("position_table.shape[1:]", position_table.shape[1:], table.shape[1:])
    validate_equal("position_table.dtype", position_table.dtype, torch.float32)
    validate_equal("position_table.device", position_table.device, table.device)


def _launch_forward(backend: Backend, args: _EmbeddingArgs, table: Tensor) -> Tensor:
    row_count = len(args.ids)
    vocab_size, hidden_size = table.shape
    position_table = args.position_table
    primitive = Embedding(
        table=make_aligned(table),
        ids=args.ids,
        position_table=None if position_table is None else make_aligned(position_table),
        positions=None if position_table is None else args.positions,
        out=table.new_empty(row_count, hidden_size),
        row_count=row_count,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        scale=args.scale,
        dtype=table.dtype,
    )
    backend.launch(primitive, table.device)
    return primitive.out


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, args: _EmbeddingArgs, table: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.args = args
        ctx.table = table
        return _launch_forward(backend, args, table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.args.ids
        padding_idx = ctx.args.padding_idx
        if padding_idx is not None:
            ids = ids.masked_fill(ids == padding_idx, -1)
        sorted_ids, order = ids.sort(stable=True)
        table_acc: Any = GradAccumulator(ctx.table)
        row_count, hidden_size = out_grad.shape
        primitive = EmbeddingBackward(
            out_grad=make_aligned(out_grad),
            sorted_ids=sorted_ids,
            order=order,
            table_grad=table_acc.grad_buffer,
            row_count=row_count,
            hidden_size=hidden_size,
            scale=ctx.args.scale,
            dtype=out_grad.dtype,
        )
        ctx.backend.launch(primitive, out_grad.device)
        return None, None, table_acc.autograd_grad
