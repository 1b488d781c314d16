"""The commands' parser. It turns the dataclasses of config/options.py into flags."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn, get_origin

from conmt_fast import __version__
from conmt_fast.config.options import TrainConfig
from conmt_fast.config.parsing import format_flag, get_choices, get_field_type, suggest_name
from conmt_fast.runtime.errors import UserError

# What `train --help` shows first.
_COMMON_OPTIONS = (
    "train valid example out source_lang target_lang method pretrained lora init max_steps device"
)


def _get_keywords(option: Field) -> dict[str, Any]:
    field_type = get_field_type(option)
    # Flags that are not given stay out of the namespace, so that they override nothing.
    keywords = {"help": option.metadata["help"], "default": argparse.SUPPRESS}
    if field_type is bool:
        action = argparse.BooleanOptionalAction if option.default else "store_true"
        return keywords | {"action": action}
    if option.default not in (None, ()):
        default = " ".join(option.default) if isinstance(option.default, tuple) else option.default
        keywords["help"] += f" (default: {default})"
    if field_type in (int, float):
        return keywords | {
            "type": field_type,
            "metavar": option.metadata["metavar"] or ("N" if field_type is int else "X"),
        }
    keywords["metavar"] = option.metadata["metavar"]
    keywords["choices"] = get_choices(option) or None
    if get_origin(field_type) is tuple:
        keywords["nargs"] = "+"
    return keywords


class ArgumentParser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, usage: str) -> None:
        is_script = Path(sys.argv[0]).name == "conmt"
        prog = f"conmt {name}".strip() if is_script else f"python -m conmt_fast.{name}".strip(".")
        self._flags: list[str] = []
        super().__init__(
            prog=prog,
            usage=f"%(prog)s {usage}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--version", action="version", version=f"conmt-fast {__version__}")

    def add_argument(self, *names: Any, **keywords: Any) -> argparse.Action:
        action = super().add_argument(*names, **keywords)
        self._flags += action.option_strings
        return action

    def _add_section(self, title: str | None, options: Iterable[Field]) -> None:
        """An option that already has a flag is skipped."""
        section = self.add_argument_group(title)
        for option in options:
            if format_flag(option.name) not in self._flags:
                action = section.add_argument(format_flag(option.name), **_get_keywords(option))
                self._flags += action.option_strings

    def add_options(self, *groups: type) -> None:
        for group in groups:
            self._add_section(group.__doc__, fields(group))

    def add_train_options(self) -> None:
        by_name = {option.name: option for option in fields(TrainConfig)}
        self._add_section("what most runs need", map(by_name.__getitem__, _COMMON_OPTIONS.split()))
        self.add_argument(
            "--config", type=Path, metavar="FILE.toml", help="Read options, which flags override."
        )
        self.add_options(*reversed(TrainConfig.__bases__))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def parse(self, argv: list[str] | None) -> argparse.Namespace:
        flags, extra = self.parse_known_args(argv)
        if extra:
            raise UserError(f"unknown argument {extra[0]}; {suggest_name(extra[0], self._flags)}")
        return flags
