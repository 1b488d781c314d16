"""Errors that a user can fix, including a missing optional library."""

import importlib
import os
from functools import cache
from typing import Any


class UserError(Exception):
    """Its message is one line: where, the cause, and the remedy. Commands show no traceback."""


class CorruptFileError(UserError):
    def __init__(self, path: object) -> None:
        super().__init__(f"{path} is missing or corrupt; restore it from a copy")
        self.path = path


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError for it on the CPU."""
    markers = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(marker in str(error).lower() for marker in markers)


def summarize_error(error: BaseException) -> str:
    """Return a library's error, truncated for a one-line message."""
    return str(error).partition("\n")[0][:160]


def import_extra(module: str, name: str) -> Any:
    """Import `module`, which the package's extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"this needs {module}; in conmt-fast's directory, run: pip install '.[{name}]'"
        ) from None


@cache
def import_transformers() -> Any:
    # Otherwise it asks the hub to convert a model that has only pickled weights.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    library = import_extra("transformers", "hf")
    library.utils.logging.disable_progress_bar()
    return library
