"""Reads a number with its unit or currency, in digits or in English words."""

import re
from decimal import Decimal

CURRENCIES = {
    "pound": "£|gbp|pounds?(?: sterling)?|quid|lbs?",  # nothing tells the weight from the money
    "dollar": r"(?:us)?\$|usd|(?:us )?dollars?",
    "euro": "€|eur|euros?",
    "yen": "¥|jpy|yen|cny|yuan",
    "rupee": "₹|inr|rupees?",
    "franc": "chf|francs?",
    "krona": "sek|nok|dkk|kr|kron[aeo]r?",
}
_UNITS = CURRENCIES | {
    "%": "%|percentage points?|per ?cent",
    "second": "seconds?|secs?",
    "millisecond": "milliseconds?|ms",
    "minute": "minutes?|mins?",
    "hour": "hours?|hrs?|h",
    "day": "(?:(?:working|business|calendar) )?days?|nights?",
    "week": "weeks?",
    "month": "months?",
    "year": "years?|yrs?",
    "mg": "mg|milligrams?",
    "mcg": "mcg|micrograms?",
    "g": "g|grams?",
    "kg": "kg|kilos?|kilograms?",
    "ml": "ml|millilit(?:re|er)s?",
    "litre": "lit(?:re|er)s?",
    "mm": "mm|millimet(?:re|er)s?",
    "cm": "cm|centimet(?:re|er)s?",
    "metre": "met(?:re|er)s?",
    "km": "km|kilomet(?:re|er)s?|kph",
    "mile": "miles?|mph",
    "mega": "mb|mib|mbps|mbits?|mega(?:bit|byte)s?",
    "giga": "gb|gib|gbps|gbits?|giga(?:bit|byte)s?",
    "tera": "tb|terabytes?",
    "kwh": "kwh|kilowatt[ -]hours?",
    "kw": "kw|kilowatts?",
    "ghz": "ghz",
    "mah": "mah",
    "ounce": "oz|ounces?",
    "foot": "ft|feet",
    "celsius": "° ?c|(?:degrees? )?celsius|degrees? c",
    "fahrenheit": "° ?f|(?:degrees? )?fahrenheit|degrees? f",
    "": "x",  # as in "2x daily"
    "th": "st|nd|rd|th",
}
_UNIT = re.compile("|".join(f"({spellings})" for spellings in _UNITS.values()))
# Each unit that is a whole number of a smaller one.
_CONVERSIONS = {
    "minute": (60, "second"),
    "hour": (60, "minute"),
    "day": (24, "hour"),
    "week": (7, "day"),
    "year": (12, "month"),
    "kg": (1000, "g"),
    "km": (1000, "metre"),
    "litre": (1000, "ml"),
}

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"k": 10**3, "m": 10**6, "bn": 10**9}
_IDIOMS = {"once": "1", "twice": "2", "a fortnight": "2 weeks", "half an hour": "30 minutes"}
_HALVED = "minute|hour|year|kilo(?:gram)?|kilomet(?:re|er)|mile|lit(?:re|er)"

SMALL_WORD = _SMALL.replace(" ", "|")
_SCALE = r"(?:hundred|thousand|million|billion)\b"
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{SMALL_WORD}))?|{SMALL_WORD})\b"
_SPELLED = rf"(?:{_BELOW_100}|a(?= {_SCALE}))(?: {_SCALE}(?:(?: and)? {_BELOW_100})?)*"
_DIGITS = r"\d{1,3}(?:\.\d{3})+,\d\d|\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+,\d\d(?![\d,])|\d+(?:\.\d+)?"
_NUMBER = rf"(?:{_DIGITS})(?: {_SCALE}|(?:k|bn)\b)?|{_SPELLED}"
_SIGN = r"(?:(?:us)?\$|[£€¥₹]|gbp|usd|eur|jpy|inr|chf|sek|nok|dkk) ?"
_CENTS = rf"(?: and)? (?:\d\d?|{_BELOW_100}) (?:cents?|pence)"
_ANY_UNIT = "|".join(_UNITS.values())
PATTERN = (
    rf"(?:(?<![^\s(])-|(?<!\d )minus )?(?:{_SIGN}(?:(?:{_DIGITS})m|{_NUMBER})"
    rf"|(?:{_NUMBER})(?:[ -]?(?:{_ANY_UNIT})(?:{_CENTS})?)?)(?!\w|\.\d|-\d{{3,}}-)"
    rf"|half an? (?:{_HALVED})\b"
    r"|(?:twice|a fortnight|once(?= (?:a|per|every|daily|weekly)\b))\b"
)
_PARTS = re.compile(
    rf"(?P<minus>-|minus )?(?P<sign>{_SIGN})?(?P<number>(?:{_DIGITS})m$|{_NUMBER})"
    rf"[ -]?(?P<unit>.*?)(?P<cents>{_CENTS})?"
)


def read(written: str) -> tuple[Decimal, str]:
    """Returns the size and the unit, if any, of a lower-case text that matches `PATTERN`.

    >>> read("twelve pounds and fifty pence")
    (Decimal('12.5'), 'pound')
    """
    parts = _PARTS.fullmatch(re.sub("^half an? ", "0.5 ", _IDIOMS.get(written, written)))
    if parts is None:
        raise ValueError(f"{written!r} is no quantity")
    size = _size(parts["number"]) + _size(parts["cents"] or "") / 100
    unit = _UNIT.fullmatch((parts["sign"] or parts["unit"]).strip())
    name = list(_UNITS)[unit.lastindex - 1] if unit and unit.lastindex else ""
    return -size if parts["minus"] else size, name


def readings(size: Decimal, unit: str) -> list[tuple[str, str]]:
    """Returns the quantity as written and in the next smaller unit, each as a key and a unit."""
    found = [(size, unit)]
    if unit in _CONVERSIONS:
        factor, smaller = _CONVERSIONS[unit]
        found.append((size * factor, smaller))
    return [(f"{size.normalize():f}", unit) for size, unit in found]


def _size(number: str) -> Decimal:
    total = group = Decimal(0)
    for part in re.findall(r"\d[\d.,]*|[a-z]+", number):
        if part == "hundred":
            group = (group or Decimal(1)) * 100
        elif part in _SCALES:
            total += (group or 1) * _SCALES[part]
            group = Decimal(0)
        elif re.search(r",\d\d$", part):  # a decimal comma
            group += Decimal(part.replace(".", "").replace(",", "."))
        elif part[0].isdigit():
            group += Decimal(part.replace(",", ""))
        else:
            group += _WORDS.get(part, 0)
    return total + group
