"""The optimizer and the training loop of the PyTorch baselines."""

import itertools
from functools import partial

import torch

LR = 1e-4
_MAX_GPU_BATCHES = 16  # few enough that warmup covers every shape
_WARMUP_EPOCHS = 3


def autocast(job):
    return torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16")


def compile_function(function):
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=True)


def limit_batches(batches, job):
    return batches[:_MAX_GPU_BATCHES] if job.device == "cuda" else batches


def train(timer, model, backward, batches):
    """Cycle through `batches`, which are on the device. `backward(batch)` computes gradients."""
    job = timer.job
    graphed = job.graphed and job.device == "cuda"
    torch.backends.cuda.enable_cudnn_sdp(job.cudnn_attention)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=LR, betas=(0.9, 0.98), fused=True, capturable=graphed)

    def update(batch):
        backward(batch)
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    updates = [partial(update, batch) for batch in batches]
    if graphed:
        updates = _capture_graphs(updates)
    if job.device == "cuda":
        timer.limit_warmup(step_count=_WARMUP_EPOCHS * len(batches))
    for run, batch in itertools.cycle(zip(updates, batches, strict=True)):
        run()
        timer.record_step(len(batch.y_tokens.ids))


def _capture_graphs(updates):
    """Capture each update as a CUDA graph. No tensor outlives one, so they share a memory pool."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for update in updates:  # compilers and cuDNN's planner may not run in a capture
            update()
    pool = torch.cuda.graph_pool_handle()
    replays = []
    for update in updates:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            update()
        replays.append(graph.replay)
    return replays
