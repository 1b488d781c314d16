"""The package's logger and progress bars, on stderr."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # only torchrun's rank 0 logs

# Messages hold users' paths and sentences, which must stay text.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_console.quiet = not IS_MAIN_PROCESS


def escape_control_characters(text: str) -> str:
    """Return `text` with escapes in place of the characters that a terminal would interpret."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _ConsoleHandler(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(escape_control_characters(record.getMessage()))


logger = logging.getLogger("conmt_fast")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def is_progress_visible() -> bool:
    return _console.is_terminal and not _console.quiet


@contextmanager
def show_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note="...")`. Nothing is drawn unless stderr is a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=_console,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
        disable=not is_progress_visible(),
    ) as progress:
        task = progress.add_task(title, total=total, completed=completed, note="")
        yield lambda count, **note: progress.update(task, advance=count, **note)
