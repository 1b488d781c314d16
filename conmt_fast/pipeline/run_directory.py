"""The layout of a run directory, which docs/run-directory.md describes."""

import errno
import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from conmt_fast.config.options import JOB_OPTIONS, list_input_files
from conmt_fast.config.parsing import format_toml, read_toml
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.inference.corrector_files import CORRECTOR_FILE
from conmt_fast.pipeline import migrations
from conmt_fast.pipeline.plan import build_plan
from conmt_fast.runtime.console import logger
from conmt_fast.runtime.errors import CorruptFileError, UserError
from conmt_fast.runtime.files import (
    FORMAT,
    PARTIAL_SUFFIX,
    CheckpointFiles,
    remove_partial_files,
    validate_format,
    write_bytes,
    write_lines,
)

_FORMAT_KEY = "conmt_fast_format"
_METADATA_TYPES = {
    "request": dict,
    "inputs": list,
    "train_lines": list,
    "valid_lines": list,
    "update_tokens": int,
    "final_stage": str,
}
_NO_LOCK_SUPPORT = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class _Metadata(dict[str, Any]):
    """The entries of run.json. If a required one is missing, the file is corrupt."""

    path: Path

    def __missing__(self, key: str) -> NoReturn:
        raise CorruptFileError(self.path)


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.metadata_file = self.path / "run.json"
        self.config_file = self.path / "config.toml"
        self.tokenizer_file = self.path / "vocab.model"
        self.data = self.path / "data"
        self.example = self.path / "example"
        self.paraphrases = self.path / "equivalents.jsonl"
        self.paraphrase_shards = self.path / "equivalents.jsonl.shards"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.scores = self.path / "scores.json"
        self.model = self.path / "model.safetensors"
        self.corrector = self.path / CORRECTOR_FILE
        self.pretrained = self.path / "pretrained"
        self.transformers_export = self.path / "hf"
        self.checkpoints = self.path / "checkpoints"
        self.superseded = self.path / "superseded"
        self.lock_file = self.path / ".lock"

    def owns(self, name: str) -> bool:
        """Return whether an entry of this name is part of the layout. Users may add others."""
        return self.path / name in vars(self).values()

    def get_checkpoints(self, stage: str) -> CheckpointFiles:
        return CheckpointFiles(self.checkpoints / stage)

    def get_reference_weights(self) -> Path:
        return self.get_checkpoints(build_plan(self.read_config()).reference.name).final

    def list_stage_weights(self, stage: str) -> list[Path]:
        """Return the stage's existing weight files, the newest first."""
        files = self.get_checkpoints(stage)
        is_final = self.read_metadata().get("final_stage") == stage
        paths = [files.final, *[self.model] * is_final, files.last, files.previous]
        return [path for path in paths if path.exists()]

    def find_weights(self, checkpoint: str) -> Path:
        """Return a stage's weights, or for "final" the final model or else the newest weights."""
        final_stage = self.read_metadata().get("final_stage")
        if checkpoint != "final":
            paths = self.list_stage_weights(checkpoint)
        elif final_stage is None:
            stages = [spec for spec in build_plan(self.read_config()).candidates if spec.method]
            paths = [path for spec in stages[::-1] for path in self.list_stage_weights(spec.name)]
        else:
            paths = [p for p in (self.model, self.get_checkpoints(final_stage).final) if p.exists()]
            if not paths:
                raise CorruptFileError(self.model)
        if paths:
            return paths[0]
        if final_stage is not None:
            raise UserError(f"{self.path} has no {checkpoint} checkpoint; use its final model")
        raise UserError(f"{self.path} has no {checkpoint} checkpoint yet; let it train further")

    def has_results(self) -> bool:
        """Return whether anything was trained. Until then, the run may restart with any options."""
        results = [self.model, self.transformers_export, self.superseded]
        results += [self.paraphrases, self.paraphrase_shards]
        weights = {*self.checkpoints.glob("*/*.safetensors")}
        weights.discard(self.get_checkpoints("original").final)
        return bool(weights) or any(path.exists() for path in results)

    def has_training_data(self) -> bool:
        return (self.data / "train.source.ids").exists()

    def _read_stored_metadata(self) -> dict[str, Any] | None:
        try:
            metadata = json.loads(self.metadata_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return None
        return metadata if isinstance(metadata, dict) and _FORMAT_KEY in metadata else None

    def exists(self) -> bool:
        """A run whose run.json is lost exists too."""
        has_tokenizer = self.tokenizer_file.exists() or self.pretrained.exists()
        has_run_files = has_tokenizer and self.config_file.exists() and self.has_results()
        return has_run_files or self._read_stored_metadata() is not None

    def read_metadata(self) -> dict[str, Any]:
        """Return the entries of run.json, in the current format."""
        stored = self._read_stored_metadata()
        if stored is None and self.exists():
            raise CorruptFileError(self.metadata_file)
        if stored is None:
            raise UserError(f"{self.path} is not a run directory; name the --out of a training")
        validate_format(version := stored.pop(_FORMAT_KEY), self.metadata_file)
        if not all(isinstance(stored[key], _METADATA_TYPES.get(key, object)) for key in stored):
            raise CorruptFileError(self.metadata_file)
        metadata = _Metadata(stored)
        metadata.path = self.metadata_file
        is_extended = self.superseded.exists() and not (self.scores.exists() or self.model.exists())
        migrations.migrate_metadata(metadata, version, is_extended)
        return metadata

    def write_metadata(self, **entries: Any) -> None:
        write_lines(self.metadata_file, [json.dumps({_FORMAT_KEY: FORMAT, **entries}, indent=1)])

    def update_metadata(self, **entries: Any) -> None:
        """An entry of None is removed."""
        merged = self.read_metadata() | entries
        self.write_metadata(**{key: value for key, value in merged.items() if value is not None})

    def read_config(self) -> ResolvedConfig:
        metadata = self.read_metadata()
        if not self.config_file.is_file():
            raise CorruptFileError(self.config_file)
        try:
            values = migrations.ADDED_OPTIONS | read_config_file(self.config_file)
            return ResolvedConfig(**values, update_tokens=metadata["update_tokens"])
        except CorruptFileError:
            raise
        except UserError as error:
            cause = str(error).partition(";")[0]
            raise UserError(f"{cause}; the file is corrupt, so restore it from a copy") from None
        except TypeError:  # an option is missing
            raise CorruptFileError(self.config_file) from None

    def write_config(self, config: ResolvedConfig) -> None:
        """config.toml also serves as a `--config` file."""
        unset: dict[str, Any] = dict.fromkeys(JOB_OPTIONS)
        text = format_toml(replace(config.to_options(), **unset))
        write_bytes(self.config_file, text.encode(errors="replace"))
        self.update_metadata(update_tokens=config.update_tokens)

    def list_input_files(self) -> list[Path]:
        """Return every path at which a file that the run was trained on may be."""
        config = self.read_config()
        names = list_input_files(config)
        # A relative path started in the working directory, which is often above the run.
        bases = [Path.cwd(), *self.path.resolve().parents]
        recorded = map(Path, self.read_metadata().get("inputs", []))
        return [*recorded, *(base / name for base in bases for name in names)]

    def read_metrics(self) -> list[dict[str, Any]]:
        entries = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            # A kill or a full disk may have truncated the line.
            with suppress(ValueError, RecursionError, TypeError, KeyError):
                entry = json.loads(line)
                if isinstance(entry["stage"], str) and isinstance(entry["step"], int):
                    entries.append(entry)
        return entries

    def validate_writable(self) -> None:
        """Only a new directory, an empty one or a run directory may be written."""
        if not self.path.exists():
            return
        if self.exists():
            self.read_metadata()
        elif not self.path.is_dir() or any(p.suffix != PARTIAL_SUFFIX for p in self.path.iterdir()):
            raise UserError(f"{self.path} holds something that is not a run; choose another --out")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Make this a run directory, and keep other jobs from writing it during the block."""
        self.validate_writable()
        if not self.metadata_file.exists():
            self.write_metadata()
        with self.lock_file.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another job is writing {self.path}; let it end first") from None
            except OSError as error:
                if error.errno not in _NO_LOCK_SUPPORT:
                    raise
                logger.warning(f"{self.path} is on a file system with no locks; run one job")
            self._remove_temporary_files()
            yield

    def _remove_temporary_files(self) -> None:
        """Remove what killed jobs left. Those of a user's own files may still have a writer."""
        for path in vars(self).values():
            if path != self.path:
                remove_partial_files(path)
        directories = [*self.path.glob(".pretrained-*"), *self.path.glob(".trial-*")]
        if self.pretrained.exists() and not self.transformers_export.exists():
            directories += self.path.glob(".export-*")
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)


def find_run(name: str | Path | None) -> RunDirectory | None:
    """Return None if `name` is not a run. It may then be a pretrained model."""
    return RunDirectory(name) if name is not None and RunDirectory(name).exists() else None


def read_config_file(path: Path | None) -> dict[str, Any]:
    """Return the options in a `--config` file, which may be a run's own."""
    if path is None:
        return {}
    run, values = RunDirectory(path.parent), read_toml(path)
    is_stored = path == run.config_file and run.metadata_file.exists()
    return migrations.migrate_config_file(values) if is_stored else values
