"""Unicode character classes for the compiled text functions."""

import sys
from functools import cache
from typing import Any

import numpy as np
import regex

from conmt_kernels.extension import native


@cache
def compile_character_set(character_class: str) -> Any:
    """Return the `native.CharacterSet` of a class in the syntax of `regex`."""
    codes = np.arange(sys.maxunicode + 1, dtype="<u4")
    characters = codes.tobytes().decode("utf-32-le", "surrogatepass")
    matches = regex.finditer(f"{character_class}+", characters)
    return native.CharacterSet([match.span() for match in matches])
