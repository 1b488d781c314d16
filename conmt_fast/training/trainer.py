"""Runs one update or one validation of a stage, eagerly or as a CUDA graph."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conmt_fast.config.resolved import BatchConfig, MethodConfig, ScheduleConfig
from conmt_fast.data.mixture import BatchSampler, CorpusMixture, batch_by_length
from conmt_fast.data.tokens import PinnedBatchBuffer, move_to_device
from conmt_fast.runtime import distributed
from conmt_fast.runtime.cuda_graphs import GraphCache
from conmt_fast.runtime.devices import count_spare_cores
from conmt_fast.training.batch import Batch, BatchRequirements
from conmt_fast.training.collator import (
    BatchBuilder,
    Collator,
    MicroBatchSample,
    Perturber,
    build_local_batches,
)
from conmt_fast.training.losses import compute_nll_loss
from conmt_fast.training.meta_optimizer import MetaOptimizer, StepMetrics
from conmt_fast.training.methods import Method
from conmt_fast.training.prefetch import BatchPrefetcher
from conmt_kernels.layers import use_dropout_seed

_MAX_WORKERS = 4


class Stage(NamedTuple):
    name: str
    method: Method
    method_config: MethodConfig
    batch_config: BatchConfig
    schedule: ScheduleConfig
    train: CorpusMixture
    valid: CorpusMixture
    perturber: Perturber | None = None


class BatchRunner:
    """Runs a function of a batch on the device, as one graph for each shape if it has `graphs`."""

    def __init__(self, device: torch.device, graphs: GraphCache | None) -> None:
        self.graphs = graphs
        self._device = device
        self._input_buffers: dict[int, Tensor] = {}  # by capacity; graphs read their batches here

    def free_graphs(self) -> None:
        if self.graphs is not None:
            self.graphs.clear()

    def run[Tree, Result](
        self, function: Callable[[Tree], Result], batch: Tree, variant: Hashable = None
    ) -> Result:
        """Return `function(batch)`, for a batch on the host. It is valid until the next call.

        The function may depend on nothing that changes, except tensors' contents and `variant`.
        """
        if self.graphs is None:
            return function(move_to_device(batch, self._device))
        pinned = PinnedBatchBuffer(batch, self._device)
        buffer = self._get_input_buffer(len(pinned.buffer))
        buffer.copy_(pinned.buffer, non_blocking=True)
        name = function.__name__, variant
        return self.graphs.run(lambda: function(pinned.unpack(buffer)), name, pinned.shapes)

    def _get_input_buffer(self, size: int) -> Tensor:
        capacity = 1 << size.bit_length()
        if capacity not in self._input_buffers:
            buffer = torch.empty(capacity, dtype=torch.int32, device=self._device)
            self._input_buffers[capacity] = buffer
        return self._input_buffers[capacity][:size]


def create_batch_sampler(stage_name: str, data: CorpusMixture, config: BatchConfig) -> BatchSampler:
    return BatchSampler(data, config.update_tokens, config.seed, stage_name)


class Trainer:
    def __init__(self, stage: Stage, optimizer: MetaOptimizer) -> None:
        self.stage = stage
        self.optimizer = optimizer
        self.device = optimizer.grads.device
        graphs = GraphCache() if optimizer.hardware.cuda_graphs else None
        self.runner = BatchRunner(self.device, graphs)
        config, model = stage.batch_config, optimizer.student.model
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        # Over all ranks, each of which has at least one.
        self.micro_batch_count = max(round(config.update_tokens / config.batch_tokens), world_size)
        token_count = config.update_tokens / self.micro_batch_count
        self.sampler = create_batch_sampler(stage.name, stage.train, config)
        requirements = stage.method.get_requirements(stage.method_config)
        self.collator = Collator(stage.train, model, requirements, token_count, stage.perturber)
        key = config.seed, stage.name
        self._build_batches = BatchBuilder(self.collator, self.sampler, self.micro_batch_count, key)
        self._prefetcher: BatchPrefetcher | None = None

        collator = Collator(stage.valid, model, BatchRequirements(), token_count)
        groups = enumerate(batch_by_length(stage.valid.target_lengths, math.ceil(token_count)))
        samples = [MicroBatchSample(collator, indices, ("valid", i), 0) for i, indices in groups]
        batches = build_local_batches(samples, rank, world_size)
        self._valid_batches = [move_to_device(batch, self.device) for batch in batches]

    def get_batches(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches of update `step`, on the host."""
        if self._prefetcher is None:
            return self._build_batches(step)
        return self._prefetcher.get_batches(step)

    def choose_worker_count(self) -> int:
        """Perturbing a batch takes one core about as long as a small model's update takes a GPU."""
        if self.device.type != "cuda" or self.stage.perturber is None:
            return 0
        return min(count_spare_cores(), _MAX_WORKERS)

    def get_worker_failure(self) -> str | None:
        return None if self._prefetcher is None else self._prefetcher.failure

    @contextmanager
    def prefetch_batches(self) -> Iterator[None]:
        if not (worker_count := self.choose_worker_count()):
            yield
            return
        with closing(BatchPrefetcher(self._build_batches, worker_count)) as self._prefetcher:
            try:
                yield
            finally:
                self._prefetcher = None

    def _backward(self, batch: Batch) -> None:
        with use_dropout_seed(batch.seed):
            self.stage.method.backward(self.optimizer, batch, self.stage.method_config)

    def _step(self, _: tuple) -> StepMetrics:
        return self.optimizer.step()

    def _backward_and_step(self, batch: Batch) -> StepMetrics:
        self._backward(batch)
        return self.optimizer.step()

    def update(self, step: int) -> tuple[StepMetrics, int]:
        """Run update `step`, counted from 1, and return its metrics and its target token count.

        It does not wait for the GPU, and the metrics are valid until the next call.
        """
        batches = self.get_batches(step)
        self.optimizer.lr.fill_(self.stage.schedule.compute_lr(step))
        if len(batches) == 1 and not distributed.is_initialized():
            metrics = self.runner.run(self._backward_and_step, batches[0])
        else:  # a graph for each combination of the micro-batches' shapes would seldom recur
            for batch in batches:
                self.runner.run(self._backward, batch)
            distributed.all_reduce_sum_(self.optimizer.grads)
            metrics = self.runner.run(self._step, (), variant=tuple(self.optimizer.terms))
        return metrics, int(self.stage.train.target_lengths[self.sampler[step - 1]].sum())

    def backward_longest(self, token_count: int) -> None:
        """Run a micro-batch of the longest targets, to test memory. It invalidates the gradient."""
        train, model = self.stage.train, self.optimizer.student.model
        longest = np.argsort(train.target_lengths)[::-1][:token_count]
        indices = longest[: train.target_lengths[longest].cumsum().searchsorted(token_count) + 1]
        collator = Collator(train, model, self.collator.requirements, token_count)
        sample = MicroBatchSample(collator, indices, ("longest",), 0)
        self._backward(move_to_device(sample.build_batch(sample.compute_counts()), self.device))

    @torch.no_grad()
    def validate(self) -> float:
        """Return L_N on the validation pairs, without dropout."""
        student = self.optimizer.student.eval()
        smoothing = self.stage.method_config.label_smoothing
        losses = [compute_nll_loss(b.x, b, smoothing, student)["loss"] for b in self._valid_batches]
        student.train()
        return sum(map(sum, distributed.all_gather([loss.item() for loss in losses])))
