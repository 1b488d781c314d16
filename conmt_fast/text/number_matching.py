"""Matches the numbers of a source with those of its translation, by value."""

from collections import Counter, defaultdict, deque
from itertools import islice
from typing import NamedTuple

import regex

from .numerals import Number, NumberFormat, Readings, Value, create_value
from .protected_spans import Span
from .units import is_conversion

# Where a language's number words are unknown, these may have been spelled out.
_SMALL_VALUES = frozenset(map(create_value, range(25)))
_MAX_REORDERING = 4  # of converted quantities, in positions
_GROUPED = regex.compile(r"-?\d+(?:\s\d{3})+(?:[.,]\d+)?")
_ZERO, _ONE = create_value(0), create_value(1)


type _Quantity = tuple[float, str]  # a value, and the text after it


class Side(NamedTuple):
    text: str
    spans: list[Span]  # its numbers
    format: NumberFormat


class NumberMatch(NamedTuple):
    lost: list[Span]  # of the source
    added: list[Span]  # of the translation
    unverified: list[Span]  # of the source


class _Unit(NamedTuple):
    """A whole number, or one of its parts."""

    number: Number
    readings: Readings


def _is_digit_group(unit: _Unit) -> bool:
    """Return whether `unit` is one part of a number that is grouped by spaces."""
    return unit.readings != unit.number.readings and bool(_GROUPED.fullmatch(unit.number.span.text))


def _match_units(
    sources: list[_Unit], targets: list[_Unit], target_format: NumberFormat
) -> tuple[list[_Unit], list[_Unit]]:
    """Pair the units that share a value, the likeliest readings first. Return the others."""

    def is_compatible(source_unit: _Unit, target_unit: _Unit) -> bool:
        source, target = source_unit.number, target_unit.number
        if _is_digit_group(source_unit) and _is_digit_group(target_unit):
            return False  # `125 953` is not `953 125`
        if source.scale and target.scale and source.readings[0] != target.readings[0]:
            return bool(source.parts or target.parts)
        if source.currency is None or source.currency == target.currency:
            return True
        if target.currency is not None:
            return False
        # A currency's name is a word like any other, but its symbol must be kept or spelled out.
        is_symbol = source.currency in source.span.text
        return not is_symbol or target_format.has_currency(target, source.currency)

    for depth in (1, None):
        queues: dict[tuple[Value, str | None], deque[int]] = defaultdict(deque)
        for index, unit in enumerate(targets):
            for value in unit.readings[:depth]:
                for currency in {unit.number.currency, "any"}:
                    queues[value, currency].append(index)
        matched: set[int] = set()
        remaining = []
        for unit in sources:
            currencies = (unit.number.currency, None, "any")
            for key in ((v, c) for v in unit.readings[:depth] for c in currencies):
                queue = queues[key]
                while queue and queue[0] in matched:
                    queue.popleft()
                if queue and is_compatible(unit, targets[queue[0]]):
                    matched.add(queue.popleft())
                    break
            else:
                remaining.append(unit)
        sources = remaining
        targets = [unit for index, unit in enumerate(targets) if index not in matched]
    return sources, targets


def _split_units(units: list[_Unit]) -> list[_Unit]:
    return [_Unit(number, part) for number, whole in units for part in number.parts or [whole]]


def _get_quantity(unit: _Unit) -> _Quantity:
    return unit.readings[0].to_float(), unit.number.suffix


def _match_conversions(units: list[_Unit], others: list[_Quantity]) -> tuple[list[_Unit], set[int]]:
    """Return the `units` that none of `others` converts, and the indices of the unused `others`."""
    remaining, pending = [], deque(enumerate(others))
    for unit in units:
        quantity = _get_quantity(unit)
        for entry in islice(pending, _MAX_REORDERING):
            if is_conversion(*quantity, *entry[1]) or is_conversion(*entry[1], *quantity):
                pending.remove(entry)
                break
        else:
            remaining.append(unit)
    return remaining, {index for index, _ in pending}


def _count_values(side: Side) -> Counter[Value]:
    return Counter(value for value, _ in side.format.find_number_words(side.text))


def _remove_spelled_conversions(units: list[_Unit], side: Side) -> list[_Unit]:
    words = side.format.find_number_words(side.text) if units else ()
    return _match_conversions(units, [(value.to_float(), suffix) for value, suffix in words])[0]


def _count_words(side: Side, other: Side) -> Counter[Value]:
    """Count the numbers and months that `side` spells out and `other` does not."""
    other_counts = _count_values(other)
    del other_counts[_ONE]  # it is also an article
    counts = _count_values(side) - other_counts
    months = side.format.count_month_names(side.text)
    return counts + (months - other.format.count_month_names(other.text))


def _remove_spelled_out(units: list[_Unit], counts: Counter[Value]) -> list[_Unit]:
    """Return the units that no word accounts for, and decrement `counts` for the others."""
    remaining = []
    for unit in units:
        if value := next((value for value in unit.readings if counts[value] > 0), None):
            counts[value] -= 1
        elif unit.readings[0] != _ZERO or ("00" not in unit.number.span.text[1:]):
            remaining.append(unit)  # the minutes of `8:00` may be left out
    return remaining


def match_numbers(source: Side, target: Side) -> NumberMatch:
    def read_units(side: Side) -> list[_Unit]:
        numbers = (side.format.read_number(side.text, span) for span in side.spans)
        return [_Unit(number, number.readings) for number in numbers]

    def list_spans(units: list[_Unit]) -> list[Span]:
        return list(dict.fromkeys(unit.number.span for unit in units))

    lost, added = _match_units(read_units(source), read_units(target), target.format)
    target_words = _count_words(target, source) if lost else Counter()
    if any(unit.number.parts for unit in lost):  # `70 000` may be spelled out as a whole
        lost = _remove_spelled_out(lost, target_words)
    lost, added = _match_units(_split_units(lost), _split_units(added), target.format)
    lost, unused = _match_conversions(lost, list(map(_get_quantity, added)))
    added = [unit for index, unit in enumerate(added) if index in unused]
    lost = _remove_spelled_conversions(_remove_spelled_out(lost, target_words), target)
    if added:
        source_words = _count_words(source, target)
        added = _remove_spelled_out(added, source_words)
        del source_words[_ONE]
        # Words such as "half past seven" have a value that no table lists.
        if source_words.total() >= len(list_spans(added)) and not lost:
            added = []
    if not source.format.number_words and not lost:
        added = [unit for unit in added if unit.readings[0] not in _SMALL_VALUES]
    unverified = []
    if not target.format.number_words and not added:
        unverified = [u for u in lost if u.readings[0] in _SMALL_VALUES and not u.number.parts]
        lost = [u for u in lost if u.readings[0] not in _SMALL_VALUES or u.number.parts]
    return NumberMatch(list_spans(lost), list_spans(added), list_spans(unverified))
