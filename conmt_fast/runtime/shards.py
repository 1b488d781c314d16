"""Files that are written in chunks, safely across ranks and interruptions."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from conmt_fast.runtime import distributed
from conmt_fast.runtime.checksums import verify_manifest, write_manifest
from conmt_fast.runtime.console import show_progress
from conmt_fast.runtime.files import replace_atomically, write_lines

SHARD_LINES = 5000


def write_in_shards[Chunk](
    path: Path,
    chunks: Iterable[Chunk],
    line_count: int,
    process: Callable[[int, Chunk], Iterable[str]],
) -> None:
    """Write the lines of `process(index, chunk)` for each chunk of `SHARD_LINES` lines."""
    directory = path.with_name(f"{path.name}.shards")
    shards = []
    with show_progress(path.stem, line_count) as advance:
        for index, chunk in enumerate(chunks):
            shards.append(directory / str(index))
            if (
                index % distributed.get_world_size() == distributed.get_rank()
                and not shards[-1].exists()
            ):
                write_lines(shards[-1], process(index, chunk))
            advance(min(SHARD_LINES, line_count - index * SHARD_LINES))

    def concatenate_shards() -> None:
        with replace_atomically(path) as partial, partial.open("wb") as file:
            file.writelines(shard.read_bytes() for shard in shards)
        shutil.rmtree(directory)

    distributed.run_on_main_rank(concatenate_shards)


def append_once(path_prefix: Path, marker: Path, append: Callable[[], None]) -> None:
    """Rewrite the files `path_prefix.*` on rank 0, unless `marker` says they are complete.

    `marker` holds their checksums, which every later call verifies.
    """

    def rewrite_files() -> None:
        if marker.exists():
            verify_manifest(marker)
            return
        for stale in path_prefix.parent.glob(f"{path_prefix.name}.*"):
            stale.unlink()
        append()
        write_manifest(marker, path_prefix.parent.glob(f"{path_prefix.name}.*"))

    distributed.run_on_main_rank(rewrite_files)
