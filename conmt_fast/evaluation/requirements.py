"""The release gate of `--require`: bounds on the numbers in the JSON output."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from conmt_fast.runtime.errors import UserError

UNMET_EXIT_STATUS = 3

_REQUIREMENT = re.compile(r"(.+?)(<=|>=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*%?")
_TOLERANCE = 1e-9  # for rounding errors: sacreBLEU's perfect score is 100.00000000000004


class Requirement(NamedTuple):
    key: str
    operator: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _REQUIREMENT.fullmatch(text.strip())
        if match is None or not math.isfinite(float(match[3])):
            raise UserError(
                f"--require {text!r} is not KEY<=NUMBER or KEY>=NUMBER; "
                "write it in quotes, as in --require 'stress.typo.changed<=40'"
            )
        return cls(match[1].strip(), match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.key}{self.operator}{self.limit:.12g}"


class RequirementResult(NamedTuple):
    requirement: Requirement
    value: float | None  # None if the output has no such number

    @property
    def is_met(self) -> bool:
        if self.value is None:
            return False
        excess = self.value - self.requirement.limit
        return (excess if self.requirement.operator == "<=" else -excess) <= _TOLERANCE

    def format_value(self) -> str:
        """Use more digits where four would round an unmet value to its limit."""
        if self.value is None:
            return "missing"
        rounded = float(f"{self.value:.4g}")
        is_misleading = self._replace(value=rounded).is_met != self.is_met
        return f"{self.value if is_misleading else rounded:.12g}"

    def describe(self) -> str:
        status = "met" if self.is_met else "NOT met"
        return f"Requirement {status}: {self.requirement} (the value is {self.format_value()})"

    def to_dict(self) -> dict[str, Any]:
        return self.requirement._asdict() | {"value": self.value, "met": self.is_met}


def flatten_results(results: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key and its value. A name, such as a file's, may itself have dots."""
    for name, value in results.items():
        if isinstance(value, Mapping):
            yield from flatten_results(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _create_key_error(key: str, unknown: str, known: list[str]) -> UserError:
    matches = difflib.get_close_matches(unknown, known, n=1)
    remedy = f"did you mean {matches[0]}?" if matches else "--json prints the keys"
    return UserError(f"--require: unknown key {key}; {remedy}")


def validate_key_names(key: str, missing_flags: Mapping[str, str | None]) -> None:
    """Reject a misspelled key before anything is translated.

    `missing_flags` maps each name that can be part of a key to the flag that it still needs.
    """
    names = key.split(".")
    for index, name in enumerate(names):
        if name not in missing_flags:
            keys = [".".join([*names[:index], n, *names[index + 1 :]]) for n in missing_flags]
            is_close = difflib.get_close_matches(name, list(missing_flags))
            raise _create_key_error(key, key, keys if is_close else [])
        if flag := missing_flags[name]:
            raise UserError(f"--require: the key {key} needs {flag}")


def check_requirements(
    requirements: list[Requirement], results: Mapping[str, Any]
) -> list[RequirementResult]:
    numbers = {
        key: value
        for key, value in flatten_results(results)
        if isinstance(value, int | float) and not isinstance(value, bool)
    }
    return [RequirementResult(each, numbers.get(each.key)) for each in requirements]


def validate_results(checked: list[RequirementResult], results: Mapping[str, Any]) -> None:
    """Raise `UserError` for the first key that is not that of a number."""
    values = dict(flatten_results(results))
    for key in (result.requirement.key for result in checked if result.value is None):
        if key in values:
            cause = "is null, since nothing measures it" if values[key] is None else "is no number"
            raise UserError(f"--require: {key} {cause}; --json prints the keys and their values")
        raise _create_key_error(key, key, list(values))
