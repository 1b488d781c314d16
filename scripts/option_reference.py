"""Prints docs/options.md, from conmt_fast/config/options.py."""

from dataclasses import fields

from conmt_fast.config.options import (
    DeviceOptions,
    PretrainedOptions,
    ScoringOptions,
    SearchOptions,
    TrainConfig,
)
from conmt_fast.config.parsing import format_flag, get_choices

HEADER = """# Options

`scripts/option_reference.py` writes this page. A TOML key, and a keyword of the Python API, is the
flag's name with `_` for `-`. A blank default is unset, or follows the corpus and the device
([training.md](training.md#defaults)). `--help` also lists each command's files.

In the flags, a *slip* is a typing perturbation, and an *equivalent* is a paraphrase of a source.
[method.md](method.md) describes both."""


def format_default(option):
    if option.default is True:
        return f"on; `{format_flag('no_' + option.name)}` turns it off"
    if option.default is False:
        return "off"
    if option.default == get_choices(option) != ():
        return "all"
    return "" if option.default in (None, ()) else option.default


def format_table(group):
    lines = ["| flag | default | meaning |", "|---|---|---|"]
    for option in fields(group):
        meaning = option.metadata["help"]
        if choices := get_choices(option):
            meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
        lines.append(f"| `{format_flag(option.name)}` | {format_default(option)} | {meaning} |")
    return "\n".join(lines)


def format_page():
    sections = {
        f"train and study: {group.__doc__}": group
        for group in reversed(TrainConfig.__bases__)
        if group is not DeviceOptions
    }
    sections["translate, evaluate and study"] = SearchOptions
    sections["translate, evaluate and export: a pretrained model"] = PretrainedOptions
    sections["evaluate and study"] = ScoringOptions
    sections["all but export: hardware"] = DeviceOptions
    tables = (f"## {title}\n\n{format_table(group)}" for title, group in sections.items())
    return "\n\n".join([HEADER, *tables])


if __name__ == "__main__":
    print(format_page())
