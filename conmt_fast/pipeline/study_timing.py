"""The time that a study's runs took.

metrics.jsonl has the seconds of the updates. A study adds the rest of each task, such as validation
and generating paraphrases, to run.json. A process that is killed loses only that rest.
"""

import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from conmt_fast.pipeline.plan import StagePlan
from conmt_fast.pipeline.run_directory import RunDirectory

Task = Literal["plan", "reverse", "paraphrases"]

_METADATA_KEY = "overhead_seconds"


def _sum_update_seconds(run: RunDirectory, stages: Container[str] | None = None) -> float:
    entries = [entry for entry in run.read_metrics() if stages is None or entry["stage"] in stages]
    return sum(entry.get("seconds", 0) for entry in entries)


def read_overhead(run: RunDirectory, task: Task) -> float:
    return run.read_metadata().get(_METADATA_KEY, {}).get(task, 0.0)


def write_overhead(run: RunDirectory, task: Task, seconds: float) -> None:
    overheads = run.read_metadata().get(_METADATA_KEY, {}) | {task: round(seconds, 3)}
    run.update_metadata(**{_METADATA_KEY: overheads})


@contextmanager
def record_overhead(run: RunDirectory, task: Task) -> Iterator[None]:
    """Add the block's wall-clock time, less that of its updates, to the overhead of `task`."""
    update_seconds, start_time = _sum_update_seconds(run), time.perf_counter()
    try:
        yield
    finally:
        overhead = time.perf_counter() - start_time - (_sum_update_seconds(run) - update_seconds)
        write_overhead(run, task, read_overhead(run, task) + max(overhead, 0))


def compute_training_seconds(
    run: RunDirectory, ancestors: Sequence[RunDirectory], plan: StagePlan, uses_reverse: bool
) -> float:
    """Return the time of `run`, and of the stages that it inherited from `ancestors`."""
    stages = [spec for spec in plan.values() if uses_reverse or not spec.is_reverse]
    seconds = read_overhead(run, "paraphrases")
    for spec in stages:
        owners = [run, *ancestors] if spec.inherited_from else [run]
        seconds += next(filter(None, (_sum_update_seconds(r, [spec.name]) for r in owners)), 0)
    for owner in (run, *ancestors):
        seconds += read_overhead(owner, "plan") + uses_reverse * read_overhead(owner, "reverse")
    return round(seconds, 3)
