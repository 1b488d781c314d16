"""One stage's checkpoints: those that resume it, and the best snapshots, for averaging."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from conmt_fast.data.tokenizers.base import Tokenizer
from conmt_fast.models.weights import (
    create_header,
    get_trainable_parameters,
    load_tensors,
    read_saved_step,
    save_tensors,
    serialize_tensors,
)
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.distributed import run_on_main_rank
from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.runtime.files import CheckpointFiles, replace_atomically
from conmt_fast.training.meta_optimizer import MetaOptimizer

CheckpointScorer = Callable[[Path], tuple[float, ...]]  # of translations; higher is better


@dataclass
class TrainingProgress:
    """The fields' names are stored."""

    step: int = 0
    best: list[tuple[float, int]] = field(default_factory=list)  # validation loss and step, sorted
    validations_without_gain: int = 0
    validated_step: int = 0
    first_loss: float | None = None  # on the validation pairs, before any update
    skipped: int = 0  # updates whose gradient was not finite

    def __post_init__(self) -> None:
        self.best = [(loss, step) for loss, step in self.best]
        self.validated_step = max([self.validated_step, *(step for _, step in self.best)])


class CheckpointManager:
    """All ranks read, and rank 0 writes. Replacing `files.last` commits a save."""

    def __init__(
        self, files: CheckpointFiles, optimizer: MetaOptimizer, tokenizer: Tokenizer
    ) -> None:
        self.files = files
        self.tokenizer = tokenizer
        self._optimizer = optimizer
        self._header = create_header(optimizer.student.model.config, tokenizer)
        self._referenced_files: set[Path] = set()  # by the last save

    def _list_referenced_files(self, progress: TrainingProgress) -> set[Path]:
        snapshots = (self.files.get_snapshot(step) for _, step in progress.best)
        return {self.files.get_optimizer_state(progress.step), *snapshots}

    def _load(self, path: Path) -> TrainingProgress:
        weights, header = load_tensors(path, self.tokenizer)
        progress = TrainingProgress(**header["progress"])
        if not any(self.files.directory.glob("step-*")):  # a finished run deleted them
            progress.best = []
        self.load_optimizer_state(self.files, progress.step)
        self._optimizer.load_weights(weights)
        self._referenced_files = self._list_referenced_files(progress)
        return progress

    def load_optimizer_state(self, files: CheckpointFiles, step: int | None) -> None:
        stored = load_tensors(files.get_optimizer_state(step), self.tokenizer).tensors
        for name, tensor in self._optimizer.get_state().items():
            # An earlier stage's state lacks the decoder of L_S, which comes last.
            tensor.view(-1)[: stored[name].numel()] = stored[name].view(-1)

    def resume(self) -> TrainingProgress:
        if not self.files.get_latest().exists():
            return TrainingProgress()
        try:
            return self._load(self.files.get_latest())
        except CorruptFileError as error:
            if not self.files.previous.exists():
                raise
            progress = self._load(self.files.previous)
            logger.warning(f"{error.path} is corrupt; resuming from step {progress.step:,}")
        run_on_main_rank(lambda: self.files.last.replace(self.files.last.with_suffix(".damaged")))
        return progress

    def save(self, progress: TrainingProgress) -> None:
        def write_files() -> None:
            state_file = self.files.get_optimizer_state(progress.step)
            save_tensors(state_file, self._optimizer.get_state(), self._header)
            header = self._header | {"progress": asdict(progress)}
            weights = self._optimizer.get_weights() | self._optimizer.frozen_weights
            with replace_atomically(self.files.last, self.files.previous) as partial:
                partial.write_bytes(serialize_tensors(weights, header))
            referenced = self._list_referenced_files(progress)
            for path in self.files.list_step_files() - referenced - self._referenced_files:
                path.unlink()
            self._referenced_files = referenced

        run_on_main_rank(write_files)

    def record_validation(
        self, progress: TrainingProgress, loss: float, max_snapshots: int
    ) -> None:
        """Save a snapshot if `loss` is among the `max_snapshots` lowest so far."""
        progress.validated_step = progress.step
        is_best = loss < (progress.best[0][0] if progress.best else math.inf)
        progress.validations_without_gain = 0 if is_best else progress.validations_without_gain + 1
        progress.best = sorted([*progress.best, (loss, progress.step)])[:max_snapshots]
        if (loss, progress.step) in progress.best:
            path, weights = self.files.get_snapshot(progress.step), self._optimizer.get_weights()
            run_on_main_rank(lambda: save_tensors(path, weights, self._header))

    def finish(
        self,
        progress: TrainingProgress,
        validate: Callable[[], float],
        scorer: CheckpointScorer | None,
    ) -> str:
        """Write the stage's final weights, and return a description of them."""
        loss, steps, average = self._select_average(progress, validate)
        names = get_trainable_parameters(self._optimizer.student.model)

        def save_model(path: Path, weights: dict[str, Tensor]) -> None:
            trained = {name: weights[name] for name in names}
            save_tensors(path, trained | self._optimizer.frozen_weights, self._header)

        def write_final() -> str:
            # An overconfident model's validation loss rises while its translations still improve.
            if scorer is not None and progress.step not in steps:
                latest, candidate = (
                    self.files.get_latest(),
                    self.files.directory / "average.safetensors",
                )
                save_model(candidate, average)
                is_latest_better = scorer(latest) > scorer(candidate)
                candidate.unlink()
                if is_latest_better:
                    save_model(self.files.final, load_tensors(latest, self.tokenizer).tensors)
                    return "its last checkpoint translates better than those of the lowest loss"
            save_model(self.files.final, average)
            return f"valid loss {loss:.3f}, from the best {len(steps)} of its checkpoints"

        return run_on_main_rank(write_final)

    def _select_average(
        self, progress: TrainingProgress, validate: Callable[[], float]
    ) -> tuple[float, list[int], dict[str, Tensor]]:
        """Return the loss, steps and mean of the k best snapshots, for the k of the lowest loss."""
        total: dict[str, Tensor] = {}
        steps: list[int] = []
        best = (math.inf, steps, total)
        for _, step in progress.best:
            try:
                snapshot = load_tensors(self.files.get_snapshot(step), self.tokenizer).tensors
            except CorruptFileError as error:
                logger.warning(f"{error.path} is corrupt, and is left out of the average")
                continue
            steps = [*steps, step]
            total = {name: total.get(name, 0) + tensor for name, tensor in snapshot.items()}
            average = {name: tensor / len(steps) for name, tensor in total.items()}
            self._optimizer.load_weights(average)
            best = min(best, (validate(), steps, average), key=lambda entry: entry[0])
        return best if steps else (validate(), [progress.step], self._optimizer.get_weights())


def prune_checkpoints(files: CheckpointFiles) -> None:
    """Delete all but a finished stage's final weights and the save that could extend it."""
    try:
        state_file = files.get_optimizer_state(read_saved_step(files.last))
    except CorruptFileError:
        return
    for path in {files.previous, *files.list_step_files()} - {state_file}:
        path.unlink(missing_ok=True)
