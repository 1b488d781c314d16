"""Atomic writes, which a kill or a full disk cannot leave incomplete, and checkpoint paths."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xopen import xopen

from conmt_fast.runtime.errors import UserError

FORMAT = 2  # of run directories and weight files
PARTIAL_SUFFIX = ".partial"

_COMPRESSIONS = ("gz", "xz", "zst", "bz2")
_MAX_PARTIAL_STEM_LENGTH = 50  # characters, so that a temporary name fits in 255 bytes


def validate_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {version}, and this release reads {FORMAT}; upgrade it")


def _get_compression(path: Path) -> str | None:
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in _COMPRESSIONS else None


def strip_compression_suffix(path: Path) -> Path:
    """Return `a.tsv` for `a.tsv.gz`."""
    return path.with_suffix("") if _get_compression(path) else path


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device, or a descriptor such as /dev/stdout."""
    is_descriptor = str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    return path.exists() and (is_descriptor or not path.is_file())


@contextmanager
def replace_atomically(path: Path, previous: Path | None = None) -> Iterator[Path]:
    """Yield an empty file, which replaces `path` if the block raises no exception.

    Its name is unique, so of overlapping writers the last to finish leaves its whole content. The
    old file becomes `previous`, if that is given. A stream is yielded as it is.
    """
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = path.name[:_MAX_PARTIAL_STEM_LENGTH]
    partial = path.with_name(f".{stem}.{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        partial.touch(exist_ok=False)
        if path.exists():
            _copy_permissions(path, partial)
        yield partial
        sync_files([partial])
        if previous is not None and path.exists():
            path.replace(previous)
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = path
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(path: Path) -> None:
    """Remove the temporary files of `path` and of every file below it. None may have a writer."""
    siblings = path.parent.glob(f".{path.name}*{PARTIAL_SUFFIX}")
    for partial in [*siblings, *path.rglob(f".*{PARTIAL_SUFFIX}")]:
        partial.unlink(missing_ok=True)


def copy_owner(old: Path, new: Path) -> None:
    """Copy the owner and the group, as far as the user and the file system allow."""
    status = old.stat()
    for owner in (status.st_uid, -1):  # only root may change the owner
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)


def _copy_permissions(old: Path, new: Path) -> None:
    copy_owner(old, new)
    with suppress(OSError):
        shutil.copymode(old, new)


def sync_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as written:
            os.fsync(written.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    # Appending preserves the contents of a redirected /dev/stdout.
    with replace_atomically(path) as partial, partial.open("ab") as file:
        file.write(content)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """The file is compressed if its suffix names a compression."""
    compression = _get_compression(path)
    with (
        replace_atomically(path) as partial,
        xopen(partial, "at", threads=0, newline="\n", format=compression) as file,
    ):
        file.writelines(line + "\n" for line in lines)


def copy_file(source: Path, path: Path) -> None:
    with replace_atomically(path) as partial:
        shutil.copyfile(source, partial)


class CheckpointFiles:
    """The files of one stage. It is finished once `final` exists."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.last = directory / "last.safetensors"
        self.previous = directory / "previous.safetensors"
        self.final = directory / "final.safetensors"

    def get_latest(self) -> Path:
        return self.last if self.last.exists() else self.previous

    def get_optimizer_state(self, step: int | None) -> Path:
        return self.directory / f"optimizer-{step}.safetensors"

    def get_snapshot(self, step: int) -> Path:
        return self.directory / f"step-{step}.safetensors"

    def list_step_files(self) -> set[Path]:
        return {*self.directory.glob("optimizer-*"), *self.directory.glob("step-*")}
