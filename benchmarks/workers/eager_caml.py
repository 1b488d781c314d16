"""First-order CAML in PyTorch, with each of conmt's optimizations that needs no custom kernel.

The teacher runs once, L_S and L_W share an encoder pass, logits skip padding positions, θ' is a
second module updated by foreach ops, and Adam is fused. Compiling covers the layers, the embedding
and the losses.
"""

import copy
from typing import NamedTuple

import torch
from eager_batches import (
    PAD_ID,
    TokenSelection,
    create_batches,
    pad_sequences,
    read_ids,
    select_tokens,
)
from eager_loop import LR, autocast, compile_function, limit_batches, train
from eager_transformer import Layer, Model, compute_cross_entropy, gather_states
from timing import RoundTimer
from torch.nn import functional

INNER_STEPS = 4


class VariantPair(NamedTuple):
    """Two source variants, a and b. L_S reconstructs from each the tokens that both share."""

    a_then_b: torch.Tensor
    b_then_a: torch.Tensor
    mask: torch.Tensor  # in b_then_a
    masked_tokens: list[TokenSelection]


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    y_tokens: TokenSelection
    inner: list[VariantPair]  # the inner steps alternate between them
    outer: VariantPair


def create_variant_pair(a, b):
    both = pad_sequences(a + b, job.device)
    swapped = both.roll(len(a), 0)
    mask = (swapped[:, :, None] == both[:, None]).any(-1) & (swapped > 0)
    halves = list(map(select_tokens, swapped.chunk(2), mask.chunk(2)))
    return VariantPair(a_then_b=both, b_then_a=swapped, mask=mask, masked_tokens=halves)


def create_batch(pairs):
    x = [sources[index] for index in pairs]
    y = pad_sequences([targets[index] for index in pairs], job.device)
    first, second = ([pool[index][k] for index in pairs] for k in (0, 1))
    return Batch(
        x=pad_sequences(x, job.device),
        y=y,
        y_tokens=select_tokens(y, y != PAD_ID),
        inner=[create_variant_pair(first, second), create_variant_pair(second, first)],
        outer=create_variant_pair(first, x),
    )


def compute_log_probs(hidden, weight):
    return (hidden @ weight.T).float().log_softmax(-1)


def compute_kl_loss(hidden, weight, teacher_log_probs):
    log_probs = compute_log_probs(hidden, weight)
    return functional.kl_div(log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


def compute_consistency_loss(variants, batch, teacher_output):
    """Return L_S + L_W at θ'."""
    both = variants.a_then_b
    memory = fast.encode(both)
    reconstructed = fast.reconstruct(memory, both, variants.b_then_a, variants.mask)
    reconstruction_loss = sum(
        compute_cross_entropy(gather_states(half, tokens), fast.embedding, tokens.ids)
        for half, tokens in zip(reconstructed.chunk(2), variants.masked_tokens, strict=True)
    )
    a = slice(len(batch.y))
    hidden = fast.decode(memory[a], both[a], batch.y, batch.y_tokens)
    return reconstruction_loss + compute_kl_loss(hidden, fast.embedding, teacher_output)


def compute_hidden_states(network, batch):
    return network.decode(network.encode(batch.x), batch.x, batch.y, batch.y_tokens)


def backward(batch):
    with autocast(job):
        teacher_output = compute_log_probs(compute_hidden_states(teacher, batch), teacher.embedding)

    with torch.no_grad():
        torch._foreach_copy_(theta_fast, theta)
    for step in range(INNER_STEPS):
        with autocast(job):
            loss = compute_consistency_loss(batch.inner[step % 2], batch, teacher_output)
        with torch.no_grad():
            torch._foreach_add_(theta_fast, torch.autograd.grad(loss, theta_fast), alpha=-LR / 10)

    with autocast(job):
        loss = 0.5 * compute_consistency_loss(batch.outer, batch, teacher_output)
    for param, grad in zip(theta, torch.autograd.grad(loss, theta_fast), strict=True):
        param.grad = grad
    with autocast(job):
        hidden = compute_hidden_states(model, batch)
        loss = compute_cross_entropy(hidden, model.embedding, batch.y_tokens.ids, smoothing=0.1)
    loss.backward()


timer = RoundTimer()
job = timer.job
sources, targets, pool = read_ids(job)
groups = ([source, *variants] for source, variants in zip(sources, pool, strict=True))
batches = create_batches(targets, groups, job.batch_tokens)

model = Model(job, with_reconstructor=True).to(job.device)
fast = copy.deepcopy(model)
teacher = copy.deepcopy(model).eval().requires_grad_(False)
theta = list(model.parameters())
theta_fast = list(fast.parameters())
if job.compiled:
    Layer.forward = compile_function(Layer.forward)
    Model.embed = compile_function(Model.embed)
    compute_cross_entropy = compile_function(compute_cross_entropy)
    compute_log_probs = compile_function(compute_log_probs)
    compute_kl_loss = compile_function(compute_kl_loss)
train(timer, model, backward, [create_batch(pairs) for pairs in limit_batches(batches, job)])
