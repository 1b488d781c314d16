"""Manifests that list the CRC-32 of files in their own directory."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.runtime.files import sync_files, write_lines

MANIFEST_SUFFIX = ".crc32"

_BLOCK_SIZE = 1 << 20
_ENTRY = re.compile(r"([0-9a-f]{8}) ([\w.-]+)")


def _compute_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_SIZE):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def write_manifest(manifest: Path, paths: Iterable[Path]) -> None:
    """Flush `paths` to the disk, and then write their checksums to `manifest`."""
    paths = sorted(paths)
    sync_files(paths)
    write_lines(manifest, [f"{_compute_checksum(path)} {path.name}" for path in paths])


def verify_manifest(manifest: Path) -> None:
    """Raise `CorruptFileError` for the first listed file that is missing or has changed."""
    for line in manifest.read_text(errors="replace").splitlines():
        if (entry := _ENTRY.fullmatch(line)) is None:
            raise CorruptFileError(manifest)
        path = manifest.parent / entry[2]
        if not path.is_file() or _compute_checksum(path) != entry[1]:
            raise CorruptFileError(path)
