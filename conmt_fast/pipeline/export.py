"""Exports a run's model or a pretrained model atomically."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from conmt_fast.config.options import (
    CheckpointOptions,
    ModelOptions,
    PretrainedOptions,
    SearchOptions,
)
from conmt_fast.config.resolved import ResolvedConfig
from conmt_fast.exporting.bundle import ExportBundle, create_bundle
from conmt_fast.exporting.ctranslate2 import save_ctranslate2
from conmt_fast.exporting.transformers import save_transformers
from conmt_fast.pipeline.context import RunContext, get_model_languages, load_pretrained_translator
from conmt_fast.pipeline.run_directory import RunDirectory, find_run
from conmt_fast.runtime.devices import Hardware
from conmt_fast.runtime.errors import UserError
from conmt_fast.runtime.files import copy_owner

_HARDWARE = Hardware(torch.device("cpu"), torch.float32)


def load_bundle(run: RunDirectory, config: ResolvedConfig, weights: Path) -> ExportBundle:
    context = RunContext(run, config, _HARDWARE)
    stage = run.read_metadata()["final_stage"] if weights == run.model else weights.parent.name
    translator = context.load_translator(SearchOptions(), weights)
    options = config.get_group(ModelOptions)
    return create_bundle(translator, options, config.source_lang, context.plan[stage].method)


def _open_bundle(
    name: str, checkpoint: CheckpointOptions, options: PretrainedOptions
) -> ExportBundle:
    if run := find_run(name):
        get_model_languages(name, options)  # raises if `options` contradict the run
        return load_bundle(run, run.read_config(), run.find_weights(checkpoint.checkpoint))
    search = SearchOptions(checkpoint=checkpoint.checkpoint)
    translator = load_pretrained_translator(name, _HARDWARE, search, options)
    return create_bundle(translator, ModelOptions(), translator.languages.source, method=None)


@contextmanager
def _report_write_errors(output_directory: Path) -> Iterator[None]:
    """Raise a failed write as an `OSError` that names `output_directory`."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = output_directory, None
        raise
    except Exception as error:
        # safetensors and tokenizers raise other classes, with the text of Rust's error.
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), output_directory) from None
        raise


def _create_replacement(path: Path, replaced: Path) -> None:
    """Create the directory `path`, with the owner, mode and ACL of `replaced` if that exists."""
    path.mkdir()
    if replaced.exists():
        copy_owner(replaced, path)
        with suppress(OSError):
            shutil.copystat(replaced, path)


def export_model(
    name: str,
    checkpoint: CheckpointOptions,
    options: PretrainedOptions,
    library: str,
    quantization: str | None,
    output_directory: Path,
) -> None:
    is_empty = output_directory.is_dir() and not any(output_directory.iterdir())
    if output_directory.exists() and not is_empty:
        raise UserError(f"{output_directory} is not an empty directory; choose another --out")
    output_directory = output_directory.resolve()
    bundle = _open_bundle(name, checkpoint, options)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        _report_write_errors(output_directory),
        TemporaryDirectory(prefix=".export-", dir=output_directory.parent) as temporary,
    ):
        directory = Path(temporary) / library
        _create_replacement(directory, output_directory)
        if library == "hf":
            save_transformers(bundle, directory)
        else:
            save_ctranslate2(bundle, directory, quantization)
        directory.replace(output_directory)
