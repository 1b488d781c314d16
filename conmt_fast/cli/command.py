"""Runs a command, and turns what a user can fix into one line of error."""

import errno
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from conmt_fast.runtime.console import escape_control_characters
from conmt_fast.runtime.errors import UserError, is_out_of_memory
from conmt_fast.runtime.signals import stop_on_sigterm

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_command(main: Callable[[], None]) -> None:
    # On a busy machine, OpenMP's spinning threads take the core from the thread that they wait for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # read when torch is imported
    stop_on_sigterm()
    if sys.stdout is None:
        _exit_with_error("stdout is closed; redirect it to a file, or to /dev/null")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "interrupted", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))
    except FileNotFoundError as error:
        _exit_with_error(f"{error.filename}: no such file or directory; check the path")
    except UserError as error:
        _exit_with_error(str(error))
    except (OSError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            _exit_with_error("out of memory; try a smaller --arch, --beam or --max-length")
        if not isinstance(error, OSError):
            raise
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.errno in _DISK_FULL:
            message += "; free some space, and the same command resumes"
        _exit_with_error(message)


def _exit_with_error(message: str) -> NoReturn:
    sys.exit("error: " + escape_control_characters(message))
