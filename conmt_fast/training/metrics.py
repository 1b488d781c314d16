"""Accumulates the updates' metrics, and writes them to a JSONL file and to TensorBoard."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from conmt_fast.runtime import distributed
from conmt_fast.runtime.errors import import_extra
from conmt_fast.runtime.files import write_lines
from conmt_fast.training.meta_optimizer import REPLICATED_METRICS, StepMetrics


class MetricsWriter:
    """`entries` are the lines that the file at `path` already has. Only rank 0 writes."""

    def __init__(
        self, path: Path, entries: list[dict[str, Any]], stage: str, tensorboard: Path | None
    ) -> None:
        self._path = path
        self._entries = entries
        self._stage = stage
        self._tensorboard = tensorboard
        self._writer: Any = None

    def open(self, step: int) -> None:
        """Remove the stage's entries after `step`, since those updates will run again."""
        if distributed.get_rank() > 0:
            return
        kept = (e for e in self._entries if e["stage"] != self._stage or e["step"] <= step)
        write_lines(self._path, map(json.dumps, kept))
        if self._tensorboard is not None:
            writer_class = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._writer = writer_class(str(self._tensorboard / self._stage), purge_step=step + 1)

    def write(self, step: int, values: dict[str, float]) -> None:
        if distributed.get_rank() > 0:
            return
        rounded = {k: float(f"{v:.8g}") if isinstance(v, float) else v for k, v in values.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"stage": self._stage, "step": step, **rounded}) + "\n")
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class MetricsAccumulator:
    """Sums the metrics of several updates on the device."""

    def __init__(self) -> None:
        self.step_count = 0
        self._sums: dict[tuple[str, ...], Tensor] = {}  # a rank with no micro-batch has no terms
        self._token_count = 0
        self._start_time = time.perf_counter()

    def add(self, metrics: StepMetrics, token_count: int) -> None:
        self._sums[metrics.names] = self._sums.get(metrics.names, 0) + metrics.values
        self.step_count += 1
        self._token_count += token_count

    def compute_means(self) -> dict[str, float]:
        """`skipped` is a count. The other values are means over the updates not skipped."""
        local_sums: Counter[str] = Counter()
        for names, values in self._sums.items():
            local_sums.update(dict(zip(names, values.tolist(), strict=True)))
        sums, *other_sums = distributed.all_gather(local_sums)
        for other in other_sums:
            sums.update({name: other[name] for name in other if name not in REPLICATED_METRICS})
        skipped = int(sums.pop("skipped"))
        seconds = time.perf_counter() - self._start_time
        return {name: total / max(self.step_count - skipped, 1) for name, total in sums.items()} | {
            "tokens_per_second": round(self._token_count / seconds, 1),
            "seconds": round(seconds, 3),
            "skipped": skipped,
        }
