"""Runs a stage from its last checkpoint to its end, with logging, validation and saving."""

import math
import signal
from contextlib import closing
from datetime import timedelta

from conmt_fast.config.options import LoopOptions
from conmt_fast.runtime import distributed
from conmt_fast.runtime.console import logger, show_progress
from conmt_fast.runtime.errors import UserError, is_out_of_memory
from conmt_fast.runtime.signals import SignalInterrupt, defer_signals
from conmt_fast.training.checkpoints import CheckpointManager, CheckpointScorer
from conmt_fast.training.diagnostics import DivergenceGuard, suggest_batch_size_flags
from conmt_fast.training.metrics import MetricsAccumulator, MetricsWriter
from conmt_fast.training.trainer import Trainer

_DEFAULT_VALIDATION_COUNT = 20
_MAX_REMAINING_SECONDS = 1e12  # within the range of timedelta


def get_validation_interval(steps: int) -> int:
    return min(max(steps // _DEFAULT_VALIDATION_COUNT // 50 * 50, 25), 2000)


class TrainingLoop:
    def __init__(
        self,
        trainer: Trainer,
        checkpoints: CheckpointManager,
        metrics: MetricsWriter,
        options: LoopOptions,
    ) -> None:
        self.trainer = trainer
        self.checkpoints = checkpoints
        self.metrics = metrics
        self.options = options
        self.name, self.steps = trainer.stage.name, trainer.stage.schedule.steps
        self.progress = checkpoints.resume()
        self.valid_every = options.valid_every or get_validation_interval(self.steps)
        self.save_every = options.save_every or self.valid_every
        self._status = ""
        if self.progress.first_loss is None:
            self.progress.first_loss = trainer.validate()
        self._guard = DivergenceGuard(
            self.progress.first_loss,
            vocab_size=len(checkpoints.tokenizer),
            has_loss_scale=trainer.optimizer.loss_scale.is_dynamic,
        )

    def run(self, scorer: CheckpointScorer | None) -> None:
        """Train to the end, and write the stage's final weights."""
        progress, patience = self.progress, self.options.patience
        epochs = self.steps / self.trainer.sampler.steps_per_epoch
        resuming = f", resuming after {progress.step:,}" if progress.step else ""
        logger.info(f"{self.name}: {self.steps:,} updates ({epochs:.1f} epochs){resuming}")
        self.metrics.open(progress.step)
        with closing(self.metrics), self.trainer.prefetch_batches():
            if not self._run_updates():
                advice = suggest_batch_size_flags(self.trainer)
                raise UserError(f"stage {self.name} ran out of memory; {advice}")
            if progress.validated_step < progress.step:  # the step count was lowered to this step
                self._record_validation()
        self.trainer.runner.free_graphs()  # the validation's search needs their memory
        if progress.step < self.steps:
            logger.info(f"{self.name}: stopped after {patience} validations with no gain")
        summary = self.checkpoints.finish(progress, self._validate, scorer)
        logger.info(f"{self.name}: done; {summary}")

    def _run_updates(self) -> bool:
        """Return False if an update ran out of memory."""
        progress = self.progress
        patience = self.options.patience or math.inf
        accumulator = MetricsAccumulator()
        progress_bar = show_progress(self.name, self.steps, progress.step)
        with progress_bar as advance, defer_signals() as signals:
            while progress.step < self.steps and progress.validations_without_gain < patience:
                step = progress.step = progress.step + 1
                try:
                    accumulator.add(*self.trainer.update(step))
                except (RuntimeError, MemoryError, OSError) as error:
                    if is_out_of_memory(error):
                        return False  # which frees the traceback's tensors
                    raise
                failure = self.trainer.get_worker_failure()
                local_signal = max(signals, default=signal.SIGCHLD.value if failure else 0)
                stop_signal = distributed.all_reduce_max(local_signal)
                should_validate = step % self.valid_every == 0 or step == self.steps
                should_save = stop_signal or should_validate or step % self.save_every == 0
                should_log = should_save or step % self.options.log_every == 0
                if should_log:
                    self._log_metrics(accumulator)
                if step == self.steps:
                    self._guard.check_stage(step, progress.skipped)
                if should_validate:
                    self._record_validation()
                if should_save:
                    self.checkpoints.save(progress)
                if stop_signal == signal.SIGCHLD:
                    cause = failure or "a batch worker of another rank failed"
                    raise UserError(
                        f"{cause}; step {step:,} is saved, and the same command resumes the run"
                    )
                if stop_signal:
                    logger.info(f"{self.name} {step:,}: saved; the same command resumes the run")
                    raise SignalInterrupt(stop_signal)
                advance(1, note=self._status)
                if should_log:
                    accumulator = MetricsAccumulator()
        return True

    def _log_metrics(self, accumulator: MetricsAccumulator) -> None:
        means = accumulator.compute_means()
        step, skipped = self.progress.step, int(means["skipped"])
        self.progress.skipped += skipped
        self._guard.check_updates(accumulator.step_count, skipped, means.get("L_N"))
        if skipped == accumulator.step_count:
            self.metrics.write(step, {"skipped": skipped})
            return
        self.metrics.write(step, means | {"lr": float(self.trainer.optimizer.lr)})
        remaining_seconds = means["seconds"] / accumulator.step_count * (self.steps - step)
        self._status = _format_status(means, remaining_seconds)

    def _validate(self) -> float:
        loss = self.trainer.validate()
        self._guard.check_loss(loss)
        return loss

    def _record_validation(self) -> None:
        loss = self._validate()
        self.metrics.write(self.progress.step, {"valid_loss": loss})
        self.checkpoints.record_validation(self.progress, loss, self.options.average)
        status = f"; {self._status}" if self._status else ""
        logger.info(f"{self.name} {self.progress.step:,}: valid loss {loss:.3f}{status}")


def _format_status(means: dict[str, float], remaining_seconds: float) -> str:
    items = [f"loss {means['loss']:.3f}"]
    terms = [name for name in means if name.startswith("L_")]
    if len(terms) > 1:  # a single term would repeat the loss
        items += [f"{name} {means[name]:.3f}" for name in terms]
    if "inner_move" in means:
        items.append(f"inner move {means['inner_move']:.1e}")
    remaining = timedelta(seconds=round(min(remaining_seconds, _MAX_REMAINING_SECONDS)))
    return ", ".join([*items, f"{means['tokens_per_second']:,.0f} tokens/s; {remaining} left"])
