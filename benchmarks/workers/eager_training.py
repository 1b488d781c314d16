"""Cross-entropy training in PyTorch. Compiling covers the layers, the embedding and the loss."""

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
from eager_loop import autocast, compile_function, limit_batches, train
from eager_transformer import Layer, Model, compute_cross_entropy
from timing import RoundTimer


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    y_tokens: TokenSelection


def create_batch(pairs):
    x = pad_sequences([sources[index] for index in pairs], job.device)
    y = pad_sequences([targets[index] for index in pairs], job.device)
    return Batch(x=x, y=y, y_tokens=select_tokens(y, y != PAD_ID))


def backward(batch):
    with autocast(job):
        hidden = model.decode(model.encode(batch.x), batch.x, batch.y, batch.y_tokens)
        loss = compute_cross_entropy(hidden, model.embedding, batch.y_tokens.ids, smoothing=0.1)
    loss.backward()


timer = RoundTimer()
job = timer.job
sources, targets, _ = read_ids(job)
# Both sides are padded, so pairs are sorted by the longer one.
batches = create_batches(targets, zip(sources, targets, strict=True), job.batch_tokens)
model = Model(job, with_reconstructor=False).to(job.device)
if job.compiled:
    Layer.forward = compile_function(Layer.forward)
    Model.embed = compile_function(Model.embed)
    compute_cross_entropy = compile_function(compute_cross_entropy)
train(timer, model, backward, [create_batch(pairs) for pairs in limit_batches(batches, job)])
