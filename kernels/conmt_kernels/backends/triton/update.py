"""An update in two launches, with the segment table and the algorithm of csrc/cuda/update.cuh."""

import math
from typing import Any

import triton
import triton.language as tl

from conmt_kernels.backends.primitives import Update
from conmt_kernels.backends.segments import SEGMENT_FIELDS
from conmt_kernels.backends.triton.launching import launch_kernel
from conmt_kernels.backends.triton.rounding import round_to_dtype, store_rounded
from conmt_kernels.extension import native

_FIELD_COUNT = tl.constexpr(SEGMENT_FIELDS)
_CHUNK = tl.constexpr(native.UPDATE_CHUNK)
_NORM_BLOCKS = tl.constexpr(native.NORM_BLOCKS)
_BLOCK = tl.constexpr(2048)
# The offset of each buffer's address within a segment. Its dtype code follows it.
_PARAM, _GRAD, _OUT, _LOW, _FIRST, _SECOND, _STEP, _COMPENSATION = map(
    tl.constexpr, range(2, SEGMENT_FIELDS, 2)
)


@triton.jit
def _locate_chunk(table: tl.tensor, segment_count: tl.tensor, chunk: tl.tensor) -> Any:
    """Return the index of `chunk`'s segment, and the offset of `chunk` within it."""
    low = tl.full((), 0, tl.int32)
    high = low + segment_count
    while high - low > 1:
        middle = (low + high) // 2
        starts_before = tl.load(table + middle * _FIELD_COUNT + 1) <= chunk
        low = tl.where(starts_before, middle, low)
        high = tl.where(starts_before, high, middle)
    return low, (chunk - tl.load(table + low * _FIELD_COUNT + 1)) * _CHUNK


@triton.jit
def _load_buffer(buffer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    address = tl.load(buffer)
    code = tl.load(buffer + 1)
    if code == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, mask)
    elif code == 1:
        values = tl.load(address.to(tl.pointer_type(tl.bfloat16)) + offsets, mask).to(tl.float32)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offsets, mask).to(tl.float32)
    return tl.where(mask, values, 0.0)


@triton.jit
def _store_buffer(
    buffer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, values: tl.tensor
) -> None:
    address = tl.load(buffer)
    code = tl.load(buffer + 1)
    if code == 0:
        store_rounded(address.to(tl.pointer_type(tl.float32)) + offsets, values, mask)
    elif code == 1:
        store_rounded(address.to(tl.pointer_type(tl.bfloat16)) + offsets, values, mask)
    else:
        store_rounded(address.to(tl.pointer_type(tl.float16)) + offsets, values, mask)


@triton.jit
def _compute_rounding_error(buffer: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return what storing `values` in `buffer` loses, or 0 where a value is infinite."""
    code = tl.load(buffer + 1)
    rounded = tl.where(code == 1, round_to_dtype(values, tl.bfloat16).to(tl.float32), values)
    rounded = tl.where(code == 2, round_to_dtype(values, tl.float16).to(tl.float32), rounded)
    return tl.where(values == rounded, 0.0, values - rounded)


@triton.jit
def _get_step_pointer(segment: tl.tensor) -> tl.tensor:
    return tl.load(segment + _STEP).to(tl.pointer_type(tl.float32))


@triton.jit
def _load_inverse_scale(grad_scale: tl.tensor) -> tl.tensor:
    factor = tl.full((), 1.0, tl.float32)
    if grad_scale is not None:
        factor /= tl.load(grad_scale)
    return factor


@triton.jit
def _compute_one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Return 1 - exp(x) for x <= 0. The series keeps Adam's first bias corrections accurate."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


@triton.jit(do_not_specialize=["segment_count", "chunk_count"])
def prepare_kernel(
    table: tl.tensor,
    workspace: tl.tensor,
    grad_scale: tl.tensor,
    segment_count: tl.tensor,
    chunk_count: tl.tensor,
    ADAM: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    program_count = tl.num_programs(0)
    if ADAM:
        for segment_index in range(program, segment_count, program_count):
            tl.store(
                workspace + _NORM_BLOCKS + segment_index,
                tl.load(_get_step_pointer(table + segment_index * _FIELD_COUNT)) + 1,
            )
    if NORM:
        squares = tl.zeros((_BLOCK,), tl.float32)
        factor = _load_inverse_scale(grad_scale)
        for chunk in range(program, chunk_count, program_count):
            index, begin = _locate_chunk(table, segment_count, chunk)
            segment = table + index * _FIELD_COUNT
            for offset in tl.static_range(0, _CHUNK, _BLOCK):
                offsets = begin + offset + tl.arange(0, _BLOCK)
                grad = _load_buffer(segment + _GRAD, offsets, offsets < tl.load(segment)) * factor
                squares += grad * grad
        tl.store(workspace + program, tl.sum(squares))


@triton.jit(do_not_specialize=["segment_count", "partial_sum_count"])
def step_kernel(
    table: tl.tensor,
    workspace: tl.tensor,
    lr_pointer: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    norm_out: tl.tensor,
    segment_count: tl.tensor,
    partial_sum_count: tl.tensor,
    one_minus_beta1: tl.tensor,
    one_minus_beta2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    max_norm: tl.tensor,
    ADAM: tl.constexpr,
    SECOND_MOMENT: tl.constexpr,
    LOW_PRECISION: tl.constexpr,
    COMPENSATION: tl.constexpr,
    ZERO_GRADS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    lr = tl.load(lr_pointer)
    factor = _load_inverse_scale(grad_scale)
    should_update = tl.full((), 1, tl.int1)
    if found_inf is not None:
        should_update &= tl.load(found_inf) == 0
    if norm_out is not None:
        indices = tl.arange(0, _NORM_BLOCKS)
        norm = tl.sqrt_rn(
            tl.sum(tl.load(workspace + indices, indices < partial_sum_count, other=0.0))
        )
        tl.store(norm_out, norm, chunk == 0)
        should_update &= norm < float("inf")
        factor *= tl.minimum(1.0, max_norm / (norm + 1e-6))

    index, begin = _locate_chunk(table, segment_count, chunk)
    segment = table + index * _FIELD_COUNT
    size = tl.load(segment)
    if ADAM:
        step = tl.load(workspace + _NORM_BLOCKS + index)
        tl.store(_get_step_pointer(segment), step, should_update & (begin == 0))
        correction1 = _compute_one_minus_exp(step * log_beta1)
        correction2 = _compute_one_minus_exp(step * log_beta2)

    for start in range(begin, tl.minimum(begin + _CHUNK, size), _BLOCK):
        offsets = start + tl.arange(0, _BLOCK).to(tl.int64)
        mask = offsets < size
        param = _load_buffer(segment + _PARAM, offsets, mask)
        direction = _load_buffer(segment + _GRAD, offsets, mask) * factor
        new_param = param
        if COMPENSATION:
            new_param += _load_buffer(segment + _COMPENSATION, offsets, mask)
        new_param *= 1 - lr * weight_decay
        if ADAM:
            first_moment = (
                _load_buffer(segment + _FIRST, offsets, mask) * (1 - one_minus_beta1)
                + direction * one_minus_beta1
            )
            second_moment = (
                _load_buffer(segment + _SECOND, offsets, mask) * (1 - one_minus_beta2)
                + direction * direction * one_minus_beta2
            )
            _store_buffer(segment + _FIRST, offsets, mask & should_update, first_moment)
            _store_buffer(segment + _SECOND, offsets, mask & should_update, second_moment)
            direction = first_moment / correction1 / (tl.sqrt(second_moment / correction2) + eps)
        elif SECOND_MOMENT:
            direction /= tl.sqrt(_load_buffer(segment + _SECOND, offsets, mask)) + eps
        new_param = tl.where(should_update, new_param - lr * direction, param)
        _store_buffer(segment + _OUT, offsets, mask, new_param)
        if COMPENSATION:
            error = _compute_rounding_error(segment + _OUT, new_param)
            _store_buffer(segment + _COMPENSATION, offsets, mask & should_update, error)
        if LOW_PRECISION:
            _store_buffer(segment + _LOW, offsets, mask, new_param)
        if ZERO_GRADS:
            _store_buffer(segment + _GRAD, offsets, mask, tl.zeros((_BLOCK,), tl.float32))


def launch(args: Update) -> None:
    computes_norm = args.norm is not None
    program_count = min(
        args.chunk_count if computes_norm else args.segment_count, native.NORM_BLOCKS
    )
    launch_kernel(
        prepare_kernel,
        (program_count,),
        table=args.segments,
        workspace=args.workspace,
        grad_scale=args.grad_scale,
        segment_count=args.segment_count,
        chunk_count=args.chunk_count,
        ADAM=args.adam,
        NORM=computes_norm,
        num_warps=8,
    )
    launch_kernel(
        step_kernel,
        (args.chunk_count,),
        table=args.segments,
        workspace=args.workspace,
        lr_pointer=args.lr,
        grad_scale=args.grad_scale,
        found_inf=args.found_inf,
        norm_out=args.norm,
        segment_count=args.segment_count,
        partial_sum_count=program_count,
        one_minus_beta1=1 - args.beta1,
        one_minus_beta2=1 - args.beta2,
        log_beta1=math.log(args.beta1 or 1e-30),
        log_beta2=math.log(args.beta2 or 1e-30),
        eps=args.eps,
        weight_decay=args.weight_decay,
        max_norm=min(args.max_norm, 3e38),  # Triton would pass inf as float64
        ADAM=args.adam,
        SECOND_MOMENT=args.has_second_moment,
        LOW_PRECISION=args.has_low_precision,
        COMPENSATION=args.has_compensation,
        ZERO_GRADS=args.zero_grads,
        num_warps=8,
    )
