"""Reads the dataclasses of options.py from flags, keywords and TOML, and validates their values."""

import difflib
import json
import math
import os
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import Field, asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from conmt_fast.config.options import ColumnOptions, TrainConfig
from conmt_fast.runtime.errors import UserError

COLUMN_OPTIONS = [option.name for option in fields(ColumnOptions)]

_TYPE_NAMES = {int: "an integer", float: "a number", str: "text", bool: "true or false"}
_TYPE_LIMITS = {int: 2**63, float: 1e38}  # of torch's int64 and fp32


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_set(options: Any, name: str) -> bool:
    """Return whether the option `name` differs from its default."""
    return getattr(options, name) != getattr(TrainConfig(), name)


def validate_column_flags(options: ColumnOptions, has_table: bool) -> None:
    for name in COLUMN_OPTIONS:
        if getattr(options, name) and not has_table:
            raise UserError(
                f"{format_flag(name)} applies to a table, and no input is one; "
                "name a file that ends in a table's suffix, such as .tsv or .csv"
            )


def get_field_type(option: Field) -> Any:
    """Return the option's type without `| None`."""
    is_optional = get_origin(option.type) in (Union, UnionType)
    return get_args(option.type)[0] if is_optional else option.type


def get_choices(option: Field) -> tuple[str, ...]:
    """Return the allowed values of the option or of its items, or () if any is allowed."""
    field_type = get_field_type(option)
    if get_origin(field_type) is tuple:
        field_type = get_args(field_type)[0]
    is_literal = get_origin(field_type) is Literal
    return get_args(field_type) if is_literal else tuple(option.metadata.get("choices", ()))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _find_violated_bound(value: float, field_type: type, bounds: Mapping[str, Any]) -> str | None:
    below = bounds.get("below", _TYPE_LIMITS[field_type])
    if not value >= bounds["min"]:
        return f"at least {bounds['min']}"
    if value > bounds.get("max", math.inf):
        return f"at most {bounds['max']}"
    is_allowed = value < below or (value == math.inf and bounds.get("allow_inf"))
    return None if is_allowed else f"below {below}"


def _validate(option: Field, value: Any, location: str) -> Any:
    field_type = get_field_type(option)
    choices = get_choices(option)
    expected: str | None = None
    if option.name in COLUMN_OPTIONS and type(value) is int:
        value = str(value)
    if get_origin(field_type) is tuple:
        value = [value] if isinstance(value, str) else value
        is_allowed = choices.__contains__ if choices else _is_text
        if not (isinstance(value, list) and value and all(map(is_allowed, value))):
            expected = "a list of " + (", ".join(choices) or "file names")
    elif choices:
        expected = None if value in choices else "one of " + ", ".join(choices)
    elif type(value) is not field_type and (field_type, type(value)) != (float, int):
        expected = _TYPE_NAMES[field_type]
    elif field_type is str and not _is_text(value):
        expected = "text with no NUL in it"
    elif field_type in _TYPE_LIMITS:
        expected = _find_violated_bound(value, field_type, option.metadata)
    if expected is not None:
        raise UserError(f"{location} is {reprlib.repr(value)}; it must be {expected}")
    return value if get_origin(field_type) is Literal else field_type(value)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's validated options of `train`. A key is a flag's name, with `_` or `-`."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply; write each line as key = value") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}; write key = value lines, with text in quotes") from None
    options = {option.name: option for option in fields(TrainConfig)}
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UserError(f"{path}: unknown key or table [{key}]; put each option at top level")
        if name not in options:
            raise UserError(f"{path}: unknown key {key!r}; {suggest_name(name, options)}")
        if name in values:
            raise UserError(f"{path}: {name} is set twice; keep one")
        values[name] = _validate(options[name], value, f"{path}: {key}")
    return values


def suggest_name(unknown: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(unknown, known, n=1, cutoff=0.7)
    return f"did you mean {matches[0]}?" if matches else "--help lists the options"


def parse_flags[Options](group: type[Options], flags: Mapping[str, Any], **base: Any) -> Options:
    """Return the defaults of `group`, overridden by `base` and then by `flags`."""
    for option in fields(group):  # type: ignore[arg-type]
        if option.name in flags:
            base[option.name] = _validate(option, flags[option.name], format_flag(option.name))
    return group(**base)


def _convert_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_convert_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_keywords(groups: list[type], keywords: dict[str, Any], **base: Any) -> list[Any]:
    """Return an instance of each group, from a Python call. None leaves an option unset."""
    known = [option.name for group in groups for option in fields(group)]
    for name in keywords.keys() - known:
        raise UserError(f"unknown option {name}; {suggest_name(name, known)}")
    flags = {name: _convert_paths(value) for name, value in keywords.items() if value is not None}
    return [parse_flags(group, flags, **base) for group in groups]


def format_toml(options: Any) -> str:
    """JSON writes strings, lists and finite numbers as TOML does."""
    return "".join(
        f"{name} = {'inf' if value == math.inf else json.dumps(value, ensure_ascii=False)}\n"
        for name, value in asdict(options).items()
        if value not in (None, ())
    )
