"""Recognizes a quantity that a translation converted to another unit of measurement."""

import math

import regex

_TOLERANCE = 0.08  # relative; a quantity is rounded when it changes to another system of units
_ROUNDING_ERROR = 0.5
# For each dimension, the sizes of the metric units and of the English ones.
_DIMENSIONS = [
    (
        {r"km|kilom|公里": 1e3, r"cm|[cz]entim|厘米": 1e-2, r"m\b|met[er]|米": 1.0},
        {
            r"inch": 0.0254,
            r"f(?:ee|oo)?t\b": 0.3048,
            r"yards?\b": 0.9144,
            r"miles?\b|mph": 1609.344,
        },
    ),
    (
        {r"kg|kilo(?!m)|公斤": 1.0, r"g\b|gram": 1e-3},
        {r"pounds?\b|lbs?\b": 0.45359237, r"ounces?\b|oz\b": 0.028349523},
    ),
    ({r"he[ck]tar|ha\b|公顷": 1e4}, {r"acres?\b": 4046.856}),
    ({r"lit[er]|l\b|升": 1.0}, {r"gallons?\b": 3.785412, r"barrels?\b": 158.9873}),
]
_UNITS = [
    (regex.compile(rf"(?<![a-z])(?:{name})"), dimension, system, size)
    for dimension, systems in enumerate(_DIMENSIONS)
    for system, sizes in enumerate(systems)
    for name, size in sizes.items()
]
_DEGREES = regex.compile(r"(?<![a-z])(?:°|degree|grad)")
_FREEZING_POINT = 32  # in degrees Fahrenheit


def _find_unit(suffix: str) -> tuple[int, int, float] | None:
    """Return the dimension, the system and the size of the first unit in `suffix`."""
    units = [(match.start(), unit[1:]) for unit in _UNITS if (match := unit[0].search(suffix))]
    return min(units)[1] if units else None


def is_conversion(value: float, suffix: str, converted: float, converted_suffix: str) -> bool:
    """Each suffix is the lower-case text after its number, which names the unit."""
    unit, converted_unit = _find_unit(suffix), _find_unit(converted_suffix)
    if _DEGREES.search(suffix) and _DEGREES.search(converted_suffix) and value > _FREEZING_POINT:
        expected = (value - _FREEZING_POINT) / 1.8
    elif unit and converted_unit and unit[0] == converted_unit[0]:
        expected = value * unit[2] / converted_unit[2]
        if unit[1] == converted_unit[1]:
            return unit != converted_unit and math.isclose(expected, converted)
    else:
        return False
    return math.isclose(expected, converted, rel_tol=_TOLERANCE, abs_tol=_ROUNDING_ERROR)
