"""The options after their defaults are chosen, in the groups that components receive.

A bare `field()` removes an option's default, so that it must be set.
"""

import math
from dataclasses import dataclass, field

from conmt_fast.config.options import MethodOptions, OptimizerOptions, SamplingOptions, TrainConfig


@dataclass(frozen=True, kw_only=True)
class MethodConfig(MethodOptions):
    kl_weight: float = field()
    slip_rate: float = field()
    label_smoothing: float


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(OptimizerOptions):
    optimizer: str = field()
    weight_decay: float = field()


@dataclass(frozen=True, kw_only=True)
class SamplerConfig(SamplingOptions):
    sampler: str = field()
    pool_size: int = field()
    candidates: int = field()
    tolerance: float = field()


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    seed: int
    batch_tokens: int  # target tokens in a micro-batch
    update_tokens: int  # target tokens in an update, whatever the number of ranks


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(BatchConfig, SamplerConfig, MethodConfig, OptimizerConfig, TrainConfig):
    """What config.toml stores. A field that is still None names something absent."""

    dropout: float = field()
    base_steps: int = field()
    reverse_steps: int = field()
    lr: float = field()
    warmup: int = field()
    meta_steps: int = field()
    meta_lr: float = field()
    meta_dropout: float = field()
    copy_share: float = field()
    base_slip_rate: float = field()

    def to_options(self) -> TrainConfig:
        """Return the options that resolve to this config."""
        return self.get_group(TrainConfig)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    steps: int
    peak_lr: float
    warmup: int
    decay: str  # a value of --schedule
    offset: int = 0  # steps that an earlier stage took on the same schedule
    later_steps: int = 0  # those that a later stage will take on it

    def compute_lr(self, step: int) -> float:
        """Return the learning rate of update `step`, counted from 1."""
        step += self.offset
        if step <= self.warmup:
            return self.peak_lr * step / self.warmup
        if self.decay == "inverse-sqrt":
            return self.peak_lr * math.sqrt(self.warmup / step)
        end = self.offset + self.steps + self.later_steps + 1
        return self.peak_lr * (end - step) / (end - self.warmup)
