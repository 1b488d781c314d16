"""A model's corrector is stored in the directory of its weights."""

import json
from pathlib import Path

from conmt_fast.runtime.errors import CorruptFileError
from conmt_fast.runtime.files import copy_file, write_lines
from conmt_fast.text.corrections import Corrector

CORRECTOR_FILE = "corrections.json"


def read_corrector(weights: Path) -> Corrector | None:
    if not (path := weights.with_name(CORRECTOR_FILE)).exists():
        return None
    try:
        corrector = Corrector(**json.loads(path.read_bytes()))
        if all(text.strip() for text in corrector.to_dict()["replacements"].values()):
            return corrector
    except (ValueError, TypeError, AttributeError):
        pass
    raise CorruptFileError(path)


def write_corrector(weights: Path, corrector: Corrector) -> None:
    text = json.dumps(corrector.to_dict(), ensure_ascii=False, indent=0)
    write_lines(weights.with_name(CORRECTOR_FILE), [text])


def copy_model(weights: Path, destination: Path) -> None:
    """Copy `weights` to the file `destination`, after their corrector."""
    source, target = (path.with_name(CORRECTOR_FILE) for path in (weights, destination))
    if source.exists():
        copy_file(source, target)
    else:
        target.unlink(missing_ok=True)
    copy_file(weights, destination)
