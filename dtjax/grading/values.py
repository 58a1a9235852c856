"""Finds the amounts, numbers, dates, times, ids and addresses in a text, in any usual format."""

import calendar
import dataclasses
import enum
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from dtjax.grading import quantities


class Kind(enum.StrEnum):
    """What a value is, in the words that a grade's reason uses."""

    AMOUNT = "amount"
    NUMBER = "number"
    DATE = "date"
    MONTH = "month"
    WEEKDAY = "day"
    TIME = "time"
    ID = "id"
    PHONE = "phone number"
    ADDRESS = "address"  # of a mailbox or a web page
    NAME = "name"


Reading = tuple[str, str]  # a key, and a detail that may be unsaid: a unit, a year or a prefix


@dataclasses.dataclass(frozen=True)
class Value:
    """One value, `written` at `start:end` of its text.

    Attributes:
        readings: What it may mean. "3:35" has two, and "2 weeks" is also 14 days.
        implied: What else it tells: a date gives its month, its year and its weekday.
        number: The size of a number or an amount.
    """

    kind: Kind
    written: str
    start: int
    end: int
    readings: tuple[Reading, ...]
    implied: tuple[Reading, ...] = ()
    number: Decimal | None = None

    def __str__(self) -> str:
        return f"the {self.kind} {self.written}"

    @property
    def detail(self) -> str:
        """The unit, year or prefix that was written with it, if any."""
        return self.readings[0][1]

    def is_like(self, other: "Value") -> bool:
        """Returns whether `other` is of a sort that could stand in its place."""
        same_unit = self.kind != Kind.NUMBER or self.detail == other.detail
        return self.kind == other.kind and same_unit


class Values:
    """Some values, with a fast test of whether another is among them."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.all = tuple(values)
        self._by_key: dict[str, list[tuple[str, Value]]] = {}
        for value in self.all:
            for key, detail in value.readings + value.implied:
                self._by_key.setdefault(key, []).append((detail, value))

    def __iter__(self) -> Iterator[Value]:
        return iter(self.all)

    def __contains__(self, value: Value) -> bool:
        return bool(self.equal_to(value))

    def details_of(self, value: Value) -> set[str]:
        """Returns the units, years or prefixes that they write with the key of `value`."""
        found = self._by_key.get(value.readings[0][0], ())
        return {detail for detail, other in found if detail and other.kind == value.kind}

    def equal_to(self, value: Value) -> list[Value]:
        """Returns those that say what `value` says. An unsaid detail agrees with any."""
        found = [
            other
            for key, detail in value.readings
            for other_detail, other in self._by_key.get(key, ())
            if detail == other_detail or not (detail and other_detail)
        ]
        return list(dict.fromkeys(found))


_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTH_NUMBERS = {name[:3].lower(): n for n, name in enumerate(_MONTHS.split(), start=1)}
_FULL_MONTH = _MONTHS.replace(" ", "|")
_MONTH = rf"(?:{_FULL_MONTH}|Sept|{'|'.join(_MONTH_NUMBERS)})\b"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?\b"
_YEAR = r"(?:\.?,? (?:19|20)\d\d\b)?"
_HALF_DAY = r" ?[ap](?:m\b|\.m\b\.?)"
_PHONE_DIGITS = 9  # from the end, so that a country's code does not count

# The first pattern that matches at a place wins.
_PATTERNS = {
    "mailbox": r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
    "link": r"(?:https?://|www\.)[^\s<>\"')\]]*[\w/]"
    r"|(?:[a-z\d-]+\.){1,5}(?:com|org|net|io|gov|edu|example|uk)\b(?:/[^\s<>\"')\]]*[\w/])?",
    "iso_date": r"(?:19|20)\d\d[-/](?:1[0-2]|0?[1-9])(?:[-/]\d\d?)?(?:T(?=\d)|\b)",
    "numeric_date": r"\d\d?(?:/\d\d?/(?:\d\d){1,2}|[.-]\d\d?[.-]\d{4})\b",
    "date": rf"(?:{_DAY}(?: ?(?:-|to|and) ?{_DAY})?(?: of)? {_MONTH}"
    rf"|{_MONTH}\.? (?:the )?{_DAY}(?![:.]\d)(?: ?- ?{_DAY}(?![:.]\d))?){_YEAR}",
    "month": rf"(?-i:{_FULL_MONTH})\b(?! I\b){_YEAR}",
    "weekday": rf"(?:{'|'.join(_WEEKDAYS)})s?\b|(?-i:Mon|Tues?|Wed|Thu|Thurs|Fri)\b",
    "time": rf"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:00(?<=:\d\d[+-]\d\d:00))?"
    rf"(?:{_HALF_DAY})?"
    rf"|(?:\d\d?(?:\.\d\d)?|{quantities.SMALL_WORD})(?:{_HALF_DAY}| o'clock)"
    rf"|\d\d?(?= ?(?:-|to|and) ?\d\d?(?::\d\d)?{_HALF_DAY})|(?:noon|midday|midnight)\b",
    "phone": r"(?:\+\d|\(?0\d)(?:[ ()-]{0,2}\d){7,13}\b"
    r"|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}\b|\d{3}-\d{4}\b(?!-)",
    "dotted": r"v?\d+(?:\.\d+){2,}\b|v\d+\.\d+\b",
    "quantity": quantities.PATTERN,
    "id": r"(?:(?-i:[A-Z]+)-){0,3}(?:[a-z]+_){0,4}(?:[a-z]+-(?=\d{3})|[a-z]*)\d\w*"
    r"(?:-(?=[a-z]*\d|(?-i:[A-Z]+\b))\w+)*",
}
_VALUE = re.compile(
    r"(?:(?<!\w)|(?<=\dT))(?:" + "|".join(f"(?P<{n}>{p})" for n, p in _PATTERNS.items()) + ")",
    re.IGNORECASE | re.ASCII,
)
# "At 9.45" may be a time as well as a number.
_DOTTED_TIME = re.compile(r"(?:(?<=\b(?:at|by|to) )|(?<=from )|(?<=until ))[012]?\d\.[0-5]\d\b")
_LIST_MARK = re.compile(r"^[ #>-]*(?:(?:option|step) )?\d\d?[.):](?= )", re.MULTILINE | re.I)


def find_values(text: str) -> list[Value]:
    """Returns the values of a `plain` text, in order, but not the numbers of a list's items.

    >>> [str(value) for value in find_values("Pay 12.5 pounds for T-4410 by 3 May.")]
    ['the amount 12.5 pounds', 'the id T-4410', 'the date 3 May']
    """
    text = _LIST_MARK.sub(lambda mark: " " * len(mark[0]), text)
    return [value for match in _VALUE.finditer(text) for value in _read(match)]


def _read(match: re.Match[str]) -> list[Value]:
    written = match[0].lower()
    numbers = [int(digits[:18]) for digits in re.findall(r"\d+", written)]

    def value(
        kind: Kind, readings: list[Reading], *implied: Reading, number: Decimal | None = None
    ) -> Value:
        return Value(kind, match[0], *match.span(), tuple(readings), implied, number)

    def date(year: int, *months_and_days: tuple[int, int]) -> Value:
        readings = [(f"{month}/{day}", str(year or "")) for month, day in months_and_days]
        return value(Kind.DATE, readings, *_implied_by_date(year, *months_and_days[0]))

    def month(year: int, number: int) -> Value:
        return value(Kind.MONTH, [(f"month {number}", str(year or ""))], (str(year), ""))

    match match.lastgroup:
        case "mailbox" | "link":
            address = re.sub(r"^(https?://)?(www\.)?|/$", "", written)
            return [value(Kind.ADDRESS, [(address, "")])]
        case "iso_date":
            return [date(numbers[0], (numbers[1], numbers[2])) if numbers[2:] else month(*numbers)]
        case "numeric_date":
            first, second, year = numbers
            orders = sorted([(second, first), (first, second)], key=lambda order: order[0] > 12)
            return [date(year if year > 99 else 2000 + year, *orders)]
        case "date" | "month":
            number = _MONTH_NUMBERS[re.findall(_MONTH, written, re.IGNORECASE)[0][:3]]
            year = numbers.pop() if numbers and numbers[-1] > 31 else 0
            return [date(year, (number, day)) for day in numbers] or [month(year, number)]
        case "weekday":
            return [value(Kind.WEEKDAY, [(f"day {written[:3]}", "")])]
        case "time":
            return [value(Kind.TIME, _time_readings(written, numbers))]
        case "phone":
            return [value(Kind.PHONE, [(re.sub(r"\D", "", written)[-_PHONE_DIGITS:], "")])]
        case "quantity":
            size, unit = quantities.read(written)
            kind = Kind.AMOUNT if unit in quantities.CURRENCIES else Kind.NUMBER
            readings = quantities.readings(size, unit)
            if _DOTTED_TIME.match(match.string, match.start()) and not unit:
                readings += _time_readings(written, numbers)
            if written.isdecimal() and len(written) > _PHONE_DIGITS:
                return [value(Kind.ID, readings, (written[-_PHONE_DIGITS:], ""))]
            return [value(kind, readings, number=size)]
        case "dotted":
            return [value(Kind.ID, [(written.removeprefix("v"), "")])]
    if prefixed := re.fullmatch(r"([a-z_-]+?)[-_]?([1-9]\d{2,})", written):  # T-4410 is ticket 4410
        return [value(Kind.ID, [(prefixed[2], prefixed[1])])]
    return [value(Kind.ID, [(re.sub("[-_]", "", written), "")])]


def _implied_by_date(year: int, month: int, day: int) -> list[Reading]:
    implied = [(f"month {month}", str(year or "")), (str(day), "th"), (str(year), "")]
    if year and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]:
        weekday = _WEEKDAYS[calendar.weekday(year, month, day)]
        implied.append((f"day {weekday[:3].lower()}", ""))
    return implied


def _time_readings(written: str, numbers: list[int]) -> list[Reading]:
    """Returns the one or two times of day that a text may mean."""
    if written in ("noon", "midday", "midnight"):
        return [("0:00" if written == "midnight" else "12:00", "")]
    half = re.search(r"([ap])\.?m\.?$", written)
    spelled = re.sub(rf"{_HALF_DAY}| o'clock", "", written)
    hour, minute, *_ = [*(numbers or [int(quantities.read(spelled)[0])]), 0]
    if half:
        hours = [hour % 12 + 12 * (half[1] == "p")]
    elif hour >= 12 or written.startswith("0") or written.count(":") > 1:
        hours = [hour]
    else:
        hours = [hour, hour + 12]
    return [(f"{hour}:{minute:02}", "") for hour in hours]
