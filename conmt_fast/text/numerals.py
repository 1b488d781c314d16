"""Reads the values of numbers in every script, by a language's format."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import regex
from babel import Locale, UnknownLocaleError

from .phrases import TOKEN, PhraseTable, fold_case
from .protected_spans import GROUP_SPACES, NUMERAL, PROTECTED_SPAN, UNSPACED, Span

# Each symbol's ISO 4217 codes, then the names that are used in any language.
_CURRENCIES = {
    "$": "USD dollar",
    "€": "EUR euro",
    "£": "GBP pound",
    "¥": "JPY CNY RMB yen yuan 円 ￥",
    "₹": "INR rupee",
    "₽": "RUB rouble",
    "₩": "KRW won 원",
    "₺": "TRY lira",
}
_CONTEXT_LENGTH = 32  # in characters, on each side of a number
_MAX_DATE_LENGTH = len("01.01.2000")
_NUMERAL = regex.compile(NUMERAL)
_DIGIT_GROUP = regex.compile(r"(?r)\d{1,3}")
_APOSTROPHE = regex.compile(r"'(?=\d{3})")  # always a group separator
_SEPARATOR = regex.compile(r"(\D)")
_ASCII_SEPARATORS = str.maketrans({"٫": "d", "٬": "'", "’": "'"} | dict.fromkeys(GROUP_SPACES, " "))
# Digits in groups of three or, as in India, of two before the last three.
_GROUPED = regex.compile(r"[1-9]\d{0,2}(?:(\D)\d{3}(?:\1\d{3})*|(,)(?:\d\d,)+\d{3})")
_TIME = regex.compile(r"[012]?\d\.[0-5]\d")
_CLOCK_TIME = regex.compile(r"\d\d?(?::[0-5]\d(?![\d.:]\d)|\so['’]clock)")
_DAY_PERIOD = regex.compile(r"\s?([ap])\.?\s?m\b", regex.IGNORECASE)
_DECADE = regex.compile(r"(?:19|20)\d0(?=['’]?\p{Ll})")
_AFTER_DIGIT = regex.compile(r"(?<=\d\s)")
_LETTER = rf"[\p{{L}}--[{UNSPACED}]]"  # of a script with spaces
_INSIDE_WORD = regex.compile(f"(?V1)(?<={_LETTER}){_LETTER}")
_MAX_WORD_COUNT = 8  # of one spelled-out number
_MIN_COMPOUND_LENGTH = 4
_MULTIPLIERS = frozenset(10**exponent for exponent in range(2, 13))


class Value(NamedTuple):
    """`digits * 10 ** exponent`. A code such as `0301` keeps its leading zeros."""

    digits: str
    exponent: int = 0
    is_negative: bool = False

    def to_float(self) -> float:
        """Return NaN for a date or another sequence of numerals."""
        sign = "-" if self.is_negative else ""
        return float(f"{sign}{self.digits}e{self.exponent}" if self.digits.isdigit() else "nan")


def create_value(integer: str | int, fraction: str = "") -> Value:
    digits = f"{integer}{fraction}"
    if len(digits) > 2 and digits[0] == "0" and not fraction:
        return Value(digits)
    significand = digits.rstrip("0")
    exponent = len(digits) - len(significand) - len(fraction)
    return Value(significand.lstrip("0"), exponent) if significand else Value("0")


Readings = tuple[Value, ...]  # the values that one numeral may denote, the likeliest first


class Number(NamedTuple):
    span: Span
    readings: Readings
    parts: tuple[Readings, ...]  # if it may be several numerals, such as a date, time or range
    scale: int  # the power of ten of a following word, such as "million"
    currency: str | None  # the symbol of an adjacent currency symbol or name
    prefix: str  # the adjacent text, in lower case
    suffix: str


def _convert_to_ascii(numeral: str) -> str:
    digits = "".join(str(unicodedata.decimal(char, char)) for char in numeral)
    return digits.translate(_ASCII_SEPARATORS)


def _combine_values(values: list[int]) -> list[int]:
    """Read adjacent number words: 70, 1000 and 500 are 70,500, but 6 and 30 stay two numbers."""
    numbers: list[list[int]] = []  # the addends of each, in descending order
    for value in values:
        addends = numbers[-1] if numbers else []
        if addends and addends[-1] < value and value in _MULTIPLIERS:
            factor = 0
            while addends and addends[-1] < value:
                factor += addends.pop()
            addends.append(factor * value)
        elif (
            addends
            and addends[-1] >= min(_MULTIPLIERS)
            and addends[-1] % 10 ** len(str(value)) == 0
        ):
            addends.append(value)
        else:
            numbers.append([value])
    return list(map(sum, numbers))


def _load_locale(language: str | None) -> Locale | None:
    try:
        return Locale.parse(language) if language else None
    except (UnknownLocaleError, ValueError):
        return None


class NumberFormat:
    """How a language writes numbers. If `language` is unknown, `1.500` has both readings."""

    def __init__(self, language: str | None, number_words: Mapping[str, int]) -> None:
        self._language = language
        self.number_words = number_words

    @cached_property
    def _locale(self) -> Locale | None:
        return _load_locale(self._language)

    @cached_property
    def _symbols(self) -> Mapping[str, str]:
        return dict(self._locale.number_symbols["latn"]) if self._locale else {}

    @cached_property
    def has_percent_prefix(self) -> bool:
        """Whether `%5` is a percentage, as in Turkish, and not a Qt placeholder."""
        return bool(self._locale and self._locale.percent_formats[None].pattern.startswith("%"))

    @cached_property
    def _has_12_hour_clock(self) -> bool:
        return bool(self._locale and "h" in self._locale.time_formats["short"].pattern)

    @cached_property
    def _scales(self) -> dict[str, int]:
        """Map words such as "million" and "万" to their power of ten."""
        scales = {"bn": 9}
        for plural_forms in (self._locale or Locale("en")).compact_decimal_formats.values():
            for patterns in plural_forms.values():
                for magnitude, pattern in patterns.items():
                    text = pattern.pattern.replace("'", "").replace("\u00a0", " ")
                    if "0" in text and (word := fold_case(text.strip("0 ."))):
                        scales[word] = len(magnitude) - text.count("0")
        return scales

    @cached_property
    def _scale_pattern(self) -> regex.Pattern:
        return regex.compile(
            rf"(?V1)[\s多余个]?(\L<words>)(?!{_LETTER})\.?", words=list(self._scales)
        )

    @cached_property
    def _currency_patterns(self) -> dict[str, regex.Pattern]:
        patterns = {}
        for symbol, entry in _CURRENCIES.items():
            names = entry.split()
            local_names = self._locale.currencies if self._locale else {}
            for name in filter(None, map(local_names.get, entry.split())):
                words = regex.findall(r"[\p{L}\p{M}]+", name)
                # A stem also matches the inflected forms.
                names += [word[:-1][:5] for word in words if len(word) > 3] or words
            stems = "|".join(map(regex.escape, map(fold_case, names)))
            patterns[symbol] = regex.compile(
                rf"(?V1){regex.escape(symbol)}|(?<!{_LETTER})(?:{stems})"
            )
        return patterns

    @cached_property
    def _word_values(self) -> dict[str, int]:
        words = {fold_case(word): value for word, value in self.number_words.items() if value >= 0}
        return {word.replace("-", " "): value for word, value in words.items()} | words

    @cached_property
    def _word_lengths(self) -> list[int]:
        return sorted(set(map(len, self._word_values)), reverse=True)

    def _read_words(self, text: str, start: int) -> tuple[list[int], int]:
        """Return the values of the adjacent number words at `start`, and their end.

        A long word may start a compound, as in `zehnjährig`.
        """
        values: list[int] = []
        result, end = (0, start), start
        while len(values) < _MAX_WORD_COUNT:
            offset = end + (bool(values) and text.startswith((" ", "-"), end))
            prefixes = (text[offset : offset + length] for length in self._word_lengths)
            if not (word := next(filter(self._word_values.__contains__, prefixes), "")):
                break
            values.append(self._word_values[word])
            end = offset + len(word)
            if len(word) >= _MIN_COMPOUND_LENGTH or not _INSIDE_WORD.match(text, end):
                result = len(values), end
        return values[: result[0]], result[1]

    @cached_property
    def _minus_words(self) -> tuple[str, ...]:
        return tuple(fold_case(word) for word, value in self.number_words.items() if value < 0)

    @cached_property
    def _month_table(self) -> PhraseTable[int]:
        contexts = (self._locale or Locale("en")).months.values()
        months = [context[width] for context in contexts for width in ("wide", "abbreviated")]
        names = {month[index].rstrip("."): index for month in months for index in month}
        return PhraseTable(item for item in names.items() if not item[0][0].isdigit())

    def find_number_words(self, text: str) -> Iterator[tuple[Value, str]]:
        """Yield each value that `text` spells out, with the text that follows it."""
        text, end = fold_case(text), 0
        for start in (match.start() for match in TOKEN.finditer(text)):
            if start < end:
                continue
            values, end = self._read_words(text, start)
            for value in _combine_values(values):
                before = text[max(start - _CONTEXT_LENGTH, 0) : start].rstrip()
                signed = create_value(value)._replace(
                    is_negative=before.endswith(self._minus_words)
                )
                yield signed, text[end : end + _CONTEXT_LENGTH]

    def count_month_names(self, text: str) -> Counter[Value]:
        return Counter(create_value(v[0]) for _, _, v in self._month_table.find_phrases(text))

    def has_currency(self, number: Number, symbol: str) -> bool:
        """Return whether the text around `number` names the currency."""
        context = f"{number.prefix} {number.suffix}"
        pattern = self._currency_patterns.get(symbol)
        return bool(pattern.search(context)) if pattern else symbol in context

    def _split_numeral(self, numeral: str) -> Iterator[tuple[str, str]]:
        """Yield each valid (integer digits, fraction digits) of an ASCII numeral."""
        numeral = _APOSTROPHE.sub("", numeral)
        *head, last = _SEPARATOR.split(numeral)
        if not head:
            yield numeral, ""
            return
        separator, integer = head[-1], "".join(head[:-1]) or "0"
        is_grouped = separator != "d" and bool(_GROUPED.fullmatch(numeral))
        is_decimal = separator in ".,d" and separator not in integer
        is_decimal &= integer.isdigit() or bool(_GROUPED.fullmatch(integer))
        if is_grouped and is_decimal and self._symbols:
            is_decimal = separator == self._symbols["decimal"]
            is_grouped = not is_decimal
        if is_grouped:
            yield _SEPARATOR.sub("", numeral), ""
        if is_decimal:
            yield _SEPARATOR.sub("", integer), last

    def _read_numeral(self, numeral: str, is_time: bool) -> tuple[Readings, list[Readings]]:
        """Return the readings of an ASCII numeral as a whole, and as a sequence of numerals."""
        splits = list(self._split_numeral(numeral))
        readings = tuple(create_value(*split) for split in splits)
        if " " in numeral:
            return readings, [self._read_numeral(part, False)[0] for part in numeral.split()]
        is_foreign = any(fraction for _, fraction in splits)
        is_foreign &= self._symbols.get("decimal", " ") not in numeral
        if not readings or is_foreign or (is_time and _TIME.fullmatch(numeral)):
            return readings, [(create_value(part),) for part in _SEPARATOR.split(numeral)[::2]]
        return readings, []

    def read_number(self, text: str, span: Span) -> Number:
        """Parse the number `span` of `text`."""
        match = PROTECTED_SPAN.search(span.text.lstrip("%"))
        assert match is not None
        before = fold_case(text[max(span.start - _CONTEXT_LENGTH, 0) : span.start])
        after = fold_case(text[span.end : span.end + _CONTEXT_LENGTH])
        period = _DAY_PERIOD.match(after)
        numerals = list(map(_convert_to_ascii, _NUMERAL.findall(match["digits"])))
        parsed = [self._read_numeral(numeral, bool(period)) for numeral in numerals]
        readings, parts = parsed[0]
        if len(parsed) > 1 or not readings:
            literal = _convert_to_ascii(match["digits"])
            is_phone_number = literal.startswith("0") and len(literal) > _MAX_DATE_LENGTH
            readings = (Value(_SEPARATOR.sub("", literal) if is_phone_number else literal),)
            parts = [part for whole, split in parsed for part in split or [whole]]

        scale = 0
        if scale_word := self._scale_pattern.match(after):
            scale, after = self._scales[scale_word[1]], after[scale_word.end() :]
        extra = []
        is_clock_time = self._has_12_hour_clock and _CLOCK_TIME.match(text, span.start)
        if period or is_clock_time:  # the 24-hour form of the hour; `6:30` may mean `18:30`
            hours = {create_value(hour): hour % 12 for hour in range(1, 13)}
            if (hour := hours.get((parts or [readings])[0][0])) is not None:
                extra.append(create_value(hour + 12 * (not period or period[1] == "p")))
        elif _DECADE.match(text, span.start):
            extra.append(create_value(span.text[2:4]))
        signs = [bool(match["sign"])]
        # The dash of `5 -10` may mark a range, and "minus" may be a subtraction.
        if match["sign"] and _AFTER_DIGIT.match(text, span.start):
            signs.append(False)
        elif before.rstrip().endswith(self._minus_words):
            signs.insert(0, True)

        def expand_readings(values: Readings, is_first: bool) -> Readings:
            scaled = [value._replace(exponent=value.exponent + scale) for value in values if scale]
            if not is_first:
                return (*scaled, *values)
            unsigned = (*scaled, *extra, *values) if period else (*scaled, *values, *extra)
            return tuple(value._replace(is_negative=sign) for sign in signs for value in unsigned)

        parts = [expand_readings(part, index == 0) for index, part in enumerate(parts)]
        if parts:
            extra.clear()  # the hour alone is not the whole time
        currency = next(iter(regex.findall(r"\p{Sc}", span.text)), None) or next(
            (s for s, pattern in self._currency_patterns.items() if pattern.match(after.lstrip())),
            None,
        )
        readings = expand_readings(readings, True)
        return Number(span, readings, tuple(parts), scale, currency, before, after)

    def convert_number(self, text: str, target: "NumberFormat") -> str:
        """Rewrite the decimal and group separators of a number in the format of `target`."""

        def convert_numeral(match: regex.Match) -> str:
            numeral = _convert_to_ascii(match[0])
            splits = list(self._split_numeral(numeral))
            decimal = self._symbols.get("decimal")
            # A version, a time or an IP address has no separator that is valid in this format.
            if len(splits) != 1 or numeral.count(".") > 2 or not decimal or not target._symbols:
                return match[0]
            separators = _SEPARATOR.findall(match[0])
            integer, fraction = splits[0]
            if fraction and separators.pop() not in (decimal, "٫"):
                return match[0]
            digits = _SEPARATOR.sub("", match[0])  # in their own script
            digits = digits.zfill(len(integer + fraction))  # `.5` becomes `0,5`
            result = digits[: len(integer)]
            if separators:
                group = separators[0] if separators[0].isspace() else target._symbols["group"]
                result = group.join(_DIGIT_GROUP.findall(result)[::-1])
            if fraction:
                result += target._symbols["decimal"] + digits[len(integer) :]
            return result

        return _NUMERAL.sub(convert_numeral, text)
