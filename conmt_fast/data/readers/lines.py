"""Decompression, decoding and validation of the lines of a file."""

import io
import lzma
import os
import re
import select
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xopen import xopen

from conmt_fast.runtime.errors import UserError

MAX_LINE_BYTES = 1 << 20
SAMPLE_ROWS = 1000

_PAUSE_TIMEOUT = 0.002  # seconds; enough for a process that pipes a file to refill the pipe
_HEAD_BYTES = 512
_TAR_SIGNATURE = slice(257, 262)
# Each of xopen's decompressors has its own error class, and some of them are private.
_CORRUPTION_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)
_CODEC_ERRORS = ("ZstdError", "IsalError", "error")
_XML_START = r"\s*<(\?xml|!doctype|(\w{3}set|mteval|dataset|doc|seg|tmx|xliff)\b)[^>]*>"
_DOCUMENT_FORMATS = (  # (name, pattern, the number of leading nonblank lines to search)
    ("SGML or XML markup", _XML_START, 1),
    ("subtitles (SRT, WebVTT or ASS)", r"WEBVTT|\[Script Info]|[\d:]+[,.]\d{3} +--> ", 2),
    ("gettext PO", r'msgid ".*"$', 100),
)
_SUBWORD_MARK = re.compile(r"\S@@ \S|^\u2581\S.* \u2581")  # subword-nmt's, or SentencePiece's
_MAX_MARKED_FRACTION = 0.05  # raw text occasionally contains a subword mark
_MIN_LINES = 3


class _PauseDetector(io.RawIOBase):
    """Calls `on_pause` whenever a read would block."""

    def __init__(self, descriptor: int, on_pause: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_pause = on_pause

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        is_ready, _, _ = select.select([self._descriptor], [], [], _PAUSE_TIMEOUT)
        if not is_ready:
            self._on_pause()
        return os.readv(self._descriptor, [buffer])


@contextmanager
def open_binary(
    path: str | Path | None, on_pause: Callable[[], None] | None = None
) -> Iterator[Any]:
    """Open `path`, or stdin for None, and decompress it if necessary."""
    source = sys.stdin.buffer if path is None else Path(path).open("rb")  # noqa: SIM115
    try:
        stream: Any = source
        if on_pause is not None and not source.seekable():  # a pipe or a terminal
            stream = io.BufferedReader(_PauseDetector(source.fileno(), on_pause))
        yield xopen(stream, "rb", threads=0)
    except Exception as error:
        is_system_error = getattr(error, "errno", None) is not None
        is_corrupt = isinstance(error, _CORRUPTION_ERRORS) or type(error).__name__ in _CODEC_ERRORS
        if is_system_error or not is_corrupt:
            raise
        name = path or "stdin"
        raise UserError(f"{name}: corrupt compressed data ({error}); copy the file again") from None
    finally:
        if path is not None:
            source.close()


def _validate_format(head: bytes, name: object) -> None:
    """Reject archives and UTF-16, which can be valid UTF-8 since NUL is a character."""
    if head[_TAR_SIGNATURE] == b"ustar" and b"\0" in head:
        raise UserError(f"{name} is a tar archive; unpack it, and name the files in it")
    if head.startswith(b"PK\x03\x04"):
        raise UserError(f"{name} is a zip archive or a workbook; unpack it, or save it as CSV")
    # In most alphabets, every other byte of UTF-16 is below 0x20.
    for half in (head[0::2], head[1::2]):
        if b"\0" in half and sum(byte < 0x20 for byte in half) > 0.7 * len(half) > 1:
            raise UserError(f"{name}, line 1: not UTF-8 but UTF-16; save the file as UTF-8")


def _validate_line_endings(first_line: bytes, stream: Any, name: object) -> None:
    """Reject a file whose lines end in CR. An isolated CR inside a line is valid."""
    cr_count = first_line.rstrip().count(b"\r")
    if (cr_count and not first_line.endswith(b"\n")) or (cr_count > 1 and not stream.peek(1)):
        raise UserError(f"{name}: its lines end in CR alone; save it with LF or CRLF line ends")


def read_lines(
    path: str | Path | None, on_pause: Callable[[], None] | None = None
) -> Iterator[str]:
    """Split only at LF, so that no other character can misalign the two sides of a corpus."""
    name = path or "stdin"
    with open_binary(path, on_pause) as stream:
        if not (head := stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]):
            return  # another read would wait for a second EOF from a terminal
        _validate_format(head, name)
        lines = iter(partial(stream.readline, MAX_LINE_BYTES + 1), b"")
        for number, line in enumerate(lines, start=1):
            if number == 1:
                _validate_line_endings(line, stream, name)
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"{name}, line {number}: over 1 MiB; put one sentence on each line")
            try:
                text = line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                raise UserError(f"{name}, line {number}: not UTF-8; save it as UTF-8") from None
            yield text.rstrip("\r\n")


def validate_raw_lines(lines: Iterable[str], name: object) -> Iterator[str]:
    """Yield `lines` without reading ahead, and reject markup and subword-segmented text."""
    lines, nonblank_count = iter(lines), 0
    marked_lines: list[int] = []

    def validate_no_subwords() -> None:
        if len(marked_lines) > _MAX_MARKED_FRACTION * nonblank_count:
            cause = f"{name}, line {marked_lines[0]}: the text is split into subwords"
            raise UserError(f"{cause} by @@ or \u2581; join them, since commands take raw text")

    for number, line in enumerate(islice(lines, SAMPLE_ROWS), start=1):
        for kind, pattern, line_count in _DOCUMENT_FORMATS:
            if nonblank_count < line_count and re.match(pattern, line, re.IGNORECASE):
                raise UserError(f"{name}, line {number}: {kind}; give only its text, line by line")
        nonblank_count += bool(line.strip())
        if _SUBWORD_MARK.search(line):
            marked_lines.append(number)
        if len(marked_lines) >= _MIN_LINES:
            validate_no_subwords()
        yield line
    validate_no_subwords()
    yield from lines


def validate_single_column(lines: Iterator[str], name: object) -> Iterator[str]:
    """Return `lines`, or raise `UserError` if they are tab-separated rows."""
    head = list(islice(lines, SAMPLE_ROWS))
    has_tab = ["\t" in line.strip() for line in head if line.strip()]
    if len(has_tab) >= _MIN_LINES and sum(has_tab) > 0.9 * len(has_tab):
        raise UserError(f"{name} has columns, not a sentence on each line; name a table .tsv")
    return chain(head, lines)
