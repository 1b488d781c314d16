"""The commands that a report suggests: train the audited model, and then audit the result."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from conmt_fast.config.parsing import format_flag
from conmt_fast.evaluation.report import Step
from conmt_fast.pipeline.run_directory import find_run

_PLACEHOLDER_MODEL = "MODEL"
_OUTPUT_DIRECTORY = "runs/robust"

type Flags = Mapping[str, str | int | Sequence[str] | None]


def _format_command(arguments: Sequence[str], flags: Flags) -> str:
    words = ["conmt", *arguments]
    for name, value in flags.items():
        flag, values = format_flag(name), [str(value)] if isinstance(value, str | int) else value
        if values:
            words += [f"{flag}={values[0]}"] if values[0].startswith("-") else [flag, *values]
    return shlex.join(words)


def _find_unused_directory() -> str:
    names = (_OUTPUT_DIRECTORY + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(name for name in names if not Path(name).exists())


def list_improvement_steps(
    model: str | None, source: str | None, training_flags: Flags, evaluation_flags: Flags
) -> list[Step]:
    """`model` is None for an external system. `evaluation_flags` name it as the baseline."""
    explanation = (
        "This trains the model to translate mistyped text as it translates clean text, and needs "
        "no references. For a fair audit afterwards, replace the test file by other source text, "
        "such as a few thousand lines of your logs."
    )
    if model is None or (Path(model) / "model.bin").exists():  # CTranslate2's weights
        model = _PLACEHOLDER_MODEL
        explanation += f" Replace {model} by the Hugging Face model that the system is made from."
    if not training_flags.get("typed"):
        explanation += " If you have real input and its corrections, add --typed TYPED CLEAN."
    origin = {"pretrained": model}
    if find_run(model):  # a run keeps its languages and its prefix
        origin = {"init": model}
        training_flags = {k: training_flags.get(k) for k in ("typed", "source_column")}
    output_directory = _find_unused_directory()
    flags = {**origin, "source_text": source or "FILE", **training_flags, "out": output_directory}
    steps = [Step(explanation, _format_command(["train"], flags))]
    if source:
        command = _format_command(["evaluate", output_directory, "--stress"], evaluation_flags)
        steps.append(Step("Then compare the result with this system:", command))
    return steps
