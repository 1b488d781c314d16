"""What is still wrong with a translation after its retries, and the warnings that report it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

_MAX_LISTED_LINES = 100
_MAX_DETAILED_LINES = 10
_MAX_DETAIL_LENGTH = 40
_MAX_LISTED_CHARACTERS = 8


class FaultKind(Enum):
    """Each value continues "N of the translations"."""

    LOST = "lost or changed a protected span"
    ADDED = "have a number or placeholder that the source lacks"
    INSERTED = "were assembled around a protected span that the model did not copy"
    APPENDED = "have a protected span appended, which the model did not copy"
    UNKNOWN_TOKEN = "lack a character, for which the model wrote <unk>"
    LOOP = "repeat themselves"
    TRUNCATED = "reached the length limit and may be truncated"
    BLANK = "are blank"
    OVERLONG = "have a source sentence that was split, since it exceeds the model's maximum length"
    UNKNOWN_CHARACTER = "have a source with characters that are out of vocabulary"


class Fault(NamedTuple):
    kind: FaultKind
    text: str = ""  # the span or character concerned


def _describe_characters(faults: list[Fault]) -> str:
    counts = Counter(fault.text for fault in faults)
    names = [f"{c} (U+{ord(c):04X})" for c, _ in counts.most_common(_MAX_LISTED_CHARACTERS)]
    return ", ".join(names) + (" and others" if len(counts) > len(names) else "")


def _describe_lines(lines: dict[int, list[Fault]], has_details: bool) -> str:
    entries = []
    for index, (number, faults) in enumerate(list(lines.items())[:_MAX_LISTED_LINES]):
        detail = ", ".join(dict.fromkeys(fault.text for fault in faults))[:_MAX_DETAIL_LENGTH]
        is_detailed = has_details and detail and index < _MAX_DETAILED_LINES
        entries.append(f"line {number} ({detail})" if is_detailed else f"line {number}")
    omitted_count = len(lines) - len(entries)
    return ", ".join(entries) + (f" and {omitted_count:,} more" if omitted_count else "")


def format_warnings(faults: Iterable[tuple[int, Fault]]) -> list[str]:
    """Return one message for each kind among the `(line number, fault)` pairs."""
    groups: dict[FaultKind, dict[int, list[Fault]]] = defaultdict(lambda: defaultdict(list))
    for number, fault in faults:
        groups[fault.kind][number].append(fault)
    messages = []
    for kind in filter(groups.__contains__, FaultKind):
        lines, summary = groups[kind], kind.value
        if has_characters := kind is FaultKind.UNKNOWN_CHARACTER:
            summary += f" ({_describe_characters([f for line in lines.values() for f in line])})"
        listing = _describe_lines(lines, has_details=not has_characters)
        messages.append(f"{len(lines):,} of the translations {summary}: {listing}")
    return messages
