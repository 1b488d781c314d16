"""Small calls of every op, which together launch every primitive."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import conmt_kernels as ops
from conmt_kernels import layers
from conmt_kernels.backends.primitives import ACTIVATIONS, Objective
from conmt_kernels.losses.call import LogitsInput
from conmt_kernels.losses.output_layer import compute_output_losses
from conmt_kernels.updates.muon import MuonOptions, MuonUpdate

# Relative to the largest value in a result: a few rounding errors of the dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ROW_COUNT = 5
_HIDDEN_SIZE = 16


class CheckSizes(NamedTuple):
    """The sizes to test, which select the kernels' code paths."""

    # Smaller than one block, aligned, and unaligned over several blocks.
    vocab_sizes: Sequence[int] = (37, 4104, 9001)
    hidden_size: int = 136
    head_dims: Sequence[int] = (32, 64)  # those of the built-in models
    includes_options: bool = True  # those of the drop-in ops, which `conmt train` does not use


DEFAULT_SIZES = CheckSizes()

TensorSampler = Callable[..., Tensor]  # maps a shape to a random tensor that requires grad
Results = Iterator[tuple[str, Sequence[Tensor]]]


def _append_grads(result: Tensor, grad_output: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    return result, *torch.autograd.grad(result, inputs, grad_output.detach().to(result.dtype))


def _create_target(vocab_size: int, device: torch.device) -> Tensor:
    return torch.tensor([0, vocab_size - 1, -100, 3, vocab_size // 2], device=device)


def _run_losses(vocab_size: int, randn: TensorSampler) -> Results:
    logits = 2 * randn(_ROW_COUNT, vocab_size)
    teacher = 2 * randn(_ROW_COUNT, vocab_size)
    hidden = randn(_ROW_COUNT, _HIDDEN_SIZE)
    teacher_hidden = randn(_ROW_COUNT, _HIDDEN_SIZE)
    weight = randn(vocab_size, _HIDDEN_SIZE)
    target = _create_target(vocab_size, logits.device)
    scale = torch.tensor(64.0, device=logits.device)

    loss = ops.cross_entropy(logits, target, label_smoothing=0.1)
    yield "cross_entropy", _append_grads(loss, scale, logits)
    loss = ops.kl_loss(logits, teacher, temperature=2.0, target=target, teacher_grad=True)
    yield "kl_loss", _append_grads(loss, scale, logits, teacher)
    loss = ops.linear_cross_entropy(hidden, weight, target, label_smoothing=0.1)
    yield "linear_cross_entropy", _append_grads(loss, scale, hidden, weight)
    loss = ops.linear_kl_loss(hidden, weight, teacher_hidden, weight, mask=target >= 0)
    yield "linear_kl_loss", _append_grads(loss, scale, hidden, weight)

    objective = Objective(1.0, 0.5, kl_weight=0.75, reverse_kl_weight=0.25, smoothing=0.1)
    logits_inputs = LogitsInput(hidden, weight), LogitsInput(teacher_hidden, weight)
    terms = compute_output_losses(*logits_inputs, target, objective, row_weights=1 / scale)
    grads = _append_grads(terms.loss, scale, hidden, teacher_hidden, weight)
    yield "compute_output_losses", [*terms, *grads]


@torch.no_grad()
def _run_updates(randn: TensorSampler) -> Results:
    sizes = (3, 20_001, 512)
    low_precision, grads = ([randn(size).detach() for size in sizes] for _ in range(2))
    params = [x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in low_precision]
    norm = ops.inner_update_(
        params, grads, 8.0, low_precision=low_precision, grad_scale=2.0, max_norm=10.0
    )
    yield "inner_update_", [norm, *(param.clone() for param in params), *low_precision]
    first_moments, second_moments = (
        [torch.zeros_like(param) for param in params] for _ in range(2)
    )
    steps = [norm.new_zeros((), dtype=torch.float32) for _ in params]
    for zero_grads in (False, True):
        ops.adam_update_(
            params, grads, first_moments, second_moments, steps, 0.5, zero_grads=zero_grads
        )
    yield "adam_update_", [*params, *first_moments, *second_moments, *steps, *grads]


@torch.no_grad()
def _run_muon(tolerance: float, randn: TensorSampler) -> Results:
    """The steps exceed `tolerance`, but the error of their 16-bit products does not."""
    shapes = (24, 40), (40, 24), (24, 40)
    low_precision, grads = ([randn(*shape).detach() / 4 for shape in shapes] for _ in range(2))
    params = [x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in low_precision]
    grads = [grad.to(params[0].dtype) for grad in grads]
    momenta = [param.clone() for param in params]
    options = MuonOptions(adjust_lr_fn="match_rms_adamw")
    MuonUpdate(params)(
        params, grads, momenta, 8 * tolerance, options, low_precision=low_precision, zero_grads=True
    )
    yield "the Muon update", [*params, *low_precision, *momenta, *grads]


def _run_loss_options(vocab_size: int, randn: TensorSampler) -> Results:
    logits = 2 * randn(_ROW_COUNT, vocab_size)
    target = _create_target(vocab_size, logits.device)
    scale = torch.tensor(64.0, device=logits.device)
    class_weight = randn(vocab_size).detach().abs()
    options: dict[str, Any] = {"logit_scale": 0.5, "softcap": 3.0, "z_loss_weight": 0.01}
    options |= {"class_weight": class_weight, "label_smoothing": 0.1}
    loss = ops.cross_entropy(logits, target, **options)
    yield "cross_entropy with every option", _append_grads(loss, scale, logits)
    options |= {"teacher_logit_scale": 2.0, "teacher_softcap": 5.0, "temperature": 2.0}
    options |= {"target": target, "teacher_grad": True}
    padded = 2 * randn(_ROW_COUNT, vocab_size + 8 - vocab_size % 8)
    for divergence in ("reverse_kl", "symmetric_kl", "jsd"):
        loss = ops.kl_loss(logits, padded, divergence=divergence, **options)
        yield f"kl_loss with {divergence}", _append_grads(loss, scale, logits, padded)


@torch.no_grad()
def _run_compensated_update(randn: TensorSampler) -> Results:
    """The sum of a weight and its compensation must keep steps that its dtype cannot resolve."""
    weights = randn(20_001).detach()
    initial = weights.to(torch.promote_types(weights.dtype, torch.float32), copy=True)
    compensation, first, second = (torch.zeros_like(initial) for _ in range(3))
    step = initial.new_zeros((), dtype=torch.float32)
    for _ in range(2):
        ops.adam_update_(weights, initial, first, second, step, 0.005, compensations=compensation)
    yield "adam_update_ with compensations", [weights - initial + compensation]


def _run_attention(head_dim: int, randn: TensorSampler) -> Results:
    head_count = 2
    hidden_size = 2 * head_dim
    qkv = randn(48, 3 * hidden_size)
    queries = randn(48, hidden_size)
    key_value = randn(40, 2 * hidden_size)
    varlen = layers.PackedLayout(np.array([37, 1, 7]), row_count=48).build_varlen(qkv.device)
    key_varlen = layers.PackedLayout(np.array([3, 2, 34]), row_count=40).build_varlen(qkv.device)
    grad_output = randn(48, hidden_size)
    bias = randn(head_count, 9)

    out = layers.attention(queries, varlen, key_value, key_varlen, head_count=head_count)
    yield "attention", _append_grads(out, grad_output, queries, key_value)
    out = layers.attention(qkv, varlen, qkv, varlen, head_count=head_count, causal=True)
    yield "causal attention", _append_grads(out, grad_output, qkv)
    out = layers.attention(
        qkv, varlen, qkv, varlen, head_count=head_count, causal=True, relative_position_bias=bias
    )
    yield "attention with a bias", _append_grads(out, grad_output, qkv, bias)


def _run_layers(hidden_size: int, randn: TensorSampler) -> Results:
    row_count = 35
    x = randn(row_count, hidden_size)
    other = randn(row_count, hidden_size)
    grad_output = randn(row_count, hidden_size)
    weight = randn(hidden_size)
    bias = randn(hidden_size)
    update_bias = randn(hidden_size)
    total, normed = layers.add_norm(x, other, weight, bias, update_bias=update_bias, dropout=0.25)
    yield (
        "add_norm",
        _append_grads(total + normed, grad_output, x, other, weight, bias, update_bias),
    )

    for activation_type in ACTIVATIONS:
        out = layers.activation(x, activation_type, bias=bias, gate=other, dropout=0.25)
        yield activation_type, _append_grads(out, grad_output, x, bias, other)

    divisor = 2 ** math.ceil(math.log2(hidden_size) / 2)  # exact in every dtype
    up = randn(hidden_size, hidden_size) / divisor
    down = randn(hidden_size, hidden_size) / divisor
    yield "linear", _append_grads(layers.linear(x, up, bias), grad_output, x, up, bias)
    for dropout in (0.0, 0.25):
        # Far from 0, so that rounding cannot change the sign of a ReLU's input.
        large_bias = bias.detach().sign().mul(64).requires_grad_()
        out = layers.feed_forward(x, up, large_bias, down, dropout=dropout)
        yield "feed_forward", _append_grads(out, grad_output, x, up, large_bias, down)

    table = randn(7, hidden_size)
    order = torch.arange(row_count, dtype=torch.int32, device=x.device)
    ids = (order % 9 - 1).clamp(max=4)
    position_table = other.detach().float()
    out = layers.embedding(
        table, ids, scale=1.5, position_table=position_table, positions=order.flip(0)
    )
    yield "embedding", _append_grads(out, grad_output, table)


@torch.no_grad()
def _run_decoding(sizes: CheckSizes, randn: TensorSampler) -> Results:
    for vocab_size in sizes.vocab_sizes:
        logits = randn(3, vocab_size)
        allowed_token_mask = torch.arange(vocab_size, device=logits.device) % 3 > 0
        topk_ids, log_probs = layers.compute_topk_log_probs(logits, allowed_token_mask, 4, eos_id=0)
        yield (
            "compute_topk_log_probs",
            [log_probs, logits.gather(1, topk_ids.clamp(0, vocab_size - 1))],
        )

    for head_dim in sizes.head_dims:
        cache = randn(120, 4 * head_dim).detach()
        indices = torch.arange(120, dtype=torch.int32, device=cache.device)
        cache_index = layers.KVCacheIndex(
            indices.view(40, 3).T.contiguous(), positions=indices[:3] * 19
        )
        for bias in (None, randn(2, 9)):
            qkv = randn(3, 6 * head_dim)
            out = layers.cached_attention(
                qkv, cache, cache_index, head_count=2, relative_position_bias=bias
            )
            yield "cached_attention", [out, cache.clone()]


@torch.no_grad()
def _run_beam_search(randn: TensorSampler) -> Results:
    device = randn(1).device

    def make_zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    beams = layers.BeamState(
        ids=make_zeros(2, 3),
        positions=make_zeros(2, 3),
        slots=torch.arange(24, dtype=torch.int32, device=device).view(2, 3, 4),
        is_active=make_zeros(2) == 0,
        max_lengths=make_zeros(2) + 4,
        scores=randn(2, 3).detach().float(),
        history=make_zeros(2, 3, 4),
        finished_scores=make_zeros(2, 2) - math.inf,
        finished_ids=make_zeros(2, 2, 4),
    )
    length_penalties = torch.arange(5.0, device=device)
    config = layers.BeamConfig(
        length_penalties, first_position=0, min_length=1, lookahead=4, eos_id=0
    )
    for _ in range(4):
        layers.advance_beams(beams, config, randn(6, 5), allowed_token_mask=length_penalties > 0)
    yield "advance_beams", [beams.finished_scores, beams.finished_ids]


def run_every_op(
    dtype: torch.dtype,
    device: torch.device,
    compute_dtype: torch.dtype,
    sizes: CheckSizes = DEFAULT_SIZES,
) -> list[tuple[str, Sequence[Tensor]]]:
    """Return each op's results in `compute_dtype`, on fixed inputs representable in `dtype`."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu")
        return values.to(dtype).to(device, compute_dtype).requires_grad_()

    with layers.use_dropout_seed(torch.tensor([20_230_207, -5], dtype=torch.int32, device=device)):
        results = [
            *(result for size in sizes.vocab_sizes for result in _run_losses(size, randn)),
            *_run_updates(randn),
            *_run_muon(TOLERANCE[dtype], randn),
            *(result for size in sizes.head_dims for result in _run_attention(size, randn)),
            *_run_layers(sizes.hidden_size, randn),
            *_run_decoding(sizes, randn),
            *_run_beam_search(randn),
        ]
        if sizes.includes_options:
            for size in sizes.vocab_sizes:
                results += _run_loss_options(size, randn)
            results += _run_compensated_update(randn)
        return results
