"""Detects why a stage cannot train (faulty kernels, divergence, memory), and names the remedy."""

import gc
import math
from functools import cache

from conmt_fast.models.config import ModelConfig
from conmt_fast.runtime import distributed
from conmt_fast.runtime.devices import Hardware
from conmt_fast.runtime.errors import UserError, is_out_of_memory
from conmt_fast.training.trainer import Trainer
from conmt_kernels import backends
from conmt_kernels.backends.targets import Target
from conmt_kernels.check import find_first_mismatch
from conmt_kernels.check.cases import CheckSizes

_MAX_CONSECUTIVE_SKIPS = 40  # more than fp16's loss scale needs to cross its whole range
# Multiples of the stage's first loss, or of the uniform distribution's if that is higher. The
# validation loss also rises when a model overfits.
_TRAINING_LOSS_LIMIT = 2
_VALIDATION_LOSS_LIMIT = 20
_MIN_BATCH_TOKENS = 16


@cache
def validate_kernels(backend: str, hardware: Hardware, config: ModelConfig) -> None:
    """Test the kernels at the sizes of `config`, since the sizes select their code paths."""
    vocab_sizes = config.vocab_size, config.padded_vocab_size
    head_dims = (config.hidden_size // config.head_count,)
    sizes = CheckSizes(vocab_sizes, config.hidden_size, head_dims, includes_options=False)

    def find_mismatch(name: str) -> str | None:
        return find_first_mismatch(Target(name, name, hardware.device), hardware.dtype, sizes)

    if mismatch := find_mismatch(backend):
        names = (*backends.PREFERRED_BACKENDS["cuda"], backends.REFERENCE)
        valid = next((name for name in names if name != backend and not find_mismatch(name)), None)
        remedy = f"use --kernels {valid}" if valid else "none passes, so use --device cpu"
        raise UserError(f"the {backend} kernels fail their self-test ({mismatch}); {remedy}")


class DivergenceError(UserError):
    """Its message is the cause. The caller knows the options, and adds the remedy."""

    def __init__(self, cause: str, is_overflow: bool = True) -> None:
        super().__init__(cause)
        self.is_overflow = is_overflow


class DivergenceGuard:
    def __init__(self, first_loss: float, vocab_size: int, has_loss_scale: bool) -> None:
        self._first_loss = first_loss
        self._reference_loss = max(math.log(vocab_size), first_loss)
        self._has_loss_scale = has_loss_scale
        self._consecutive_skips = 0

    def check_updates(self, update_count: int, skip_count: int, loss: float | None) -> None:
        """`loss` is the mean L_N of the updates that were not skipped."""
        if skip_count < update_count:
            self._consecutive_skips = 0
            if loss is not None:
                self.check_loss(loss, _TRAINING_LOSS_LIMIT)
            return
        self._consecutive_skips += skip_count
        if (count := self._consecutive_skips) >= _MAX_CONSECUTIVE_SKIPS:
            raise DivergenceError(f"the gradient was not finite in {count} updates in a row")

    def check_stage(self, update_count: int, skip_count: int) -> None:
        """In fp16, a short stage may skip most of its updates while the loss scale adapts."""
        is_adapting = self._has_loss_scale and skip_count < update_count
        if skip_count > update_count / 2 and not is_adapting:
            updates = f"{skip_count:,} of its {update_count:,} updates"
            raise DivergenceError(f"the gradient was not finite in {updates}")

    def check_loss(self, loss: float, limit: float = _VALIDATION_LOSS_LIMIT) -> None:
        if not math.isfinite(loss):
            raise DivergenceError("its loss is not finite")
        if loss > limit * self._reference_loss:
            cause = f"its loss rose from {self._first_loss:.3g} to {loss:.3g}"
            raise DivergenceError(cause, is_overflow=False)


def _fits_in_memory(trainer: Trainer, token_count: int) -> bool:
    gc.collect()
    try:
        trainer.backward_longest(token_count)
    except (RuntimeError, MemoryError, OSError) as error:
        if is_out_of_memory(error):
            return False
        raise
    return True


def suggest_batch_size_flags(trainer: Trainer) -> str:
    """Find flags that fit by trying them. They keep the update's size, so the run can resume."""
    trainer.runner.free_graphs()
    world_size = distributed.get_world_size()
    local_tokens = trainer.stage.batch_config.update_tokens // world_size
    accumulate = 2 * math.ceil(trainer.micro_batch_count / world_size)
    while (tokens := local_tokens // accumulate) >= _MIN_BATCH_TOKENS:
        if _fits_in_memory(trainer, tokens * 5 // 4):  # sources vary, and memory fragments
            return f"add --batch-tokens {tokens} --accumulate {accumulate}, which fit in a trial"
        accumulate *= 2
    recompute = "" if trainer.optimizer.student.model.activation_checkpointing else "--recompute, "
    return f"no batch size fits, so try {recompute}a lower --max-length or a smaller --arch"
