"""Translates with an external system: a shell command or a Python function."""

import subprocess
from collections.abc import Callable, Iterable, Sequence

from conmt_fast.runtime.errors import UserError


def translate_with_command(command: str, flag: str, sentences: Sequence[str]) -> list[str]:
    """Pass `sentences` on stdin, never on the command line. Errors name `flag`."""
    lines = "".join(f"{sentence}\n" for sentence in sentences).encode()
    result = subprocess.run(command, shell=True, input=lines, stdout=subprocess.PIPE, check=False)
    if result.returncode:
        raise UserError(f"{flag} exited with status {result.returncode}; test it by itself")
    try:
        text = result.stdout.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{flag} wrote text that is not UTF-8; make it write UTF-8") from None
    translations = text.removesuffix("\n").split("\n") if text else []
    if len(translations) != len(sentences):
        raise UserError(
            f"{flag} wrote {len(translations):,} lines for {len(sentences):,} input lines; "
            "it must write one line per input line, and its log to stderr"
        )
    return [line.strip() for line in translations]


def translate_with_function(
    function: Callable[[list[str]], Iterable[str]], sentences: Sequence[str]
) -> list[str]:
    result = function(list(sentences))
    is_iterable = isinstance(result, Iterable) and not isinstance(result, str)
    translations = list(result) if is_iterable else []
    if len(translations) != len(sentences) or not all(isinstance(t, str) for t in translations):
        raise UserError("the function must return a list with one string for each sentence")
    return [text.strip() for text in translations]
