"""Times that are spread over columns: year, month and day, or a date and its time of day."""

import re
from collections.abc import Sequence
from itertools import chain

from cellwright.data.numbers import is_missing, is_number

# Each part's names, and its values.
_PARTS = {
    "year": ("year|yr|yy|yyyy|jahr|ann[eé]e|a[nñ]n?o|年", r"[12]\d{3}"),
    "quarter": ("quarter|qtr", "q?[1-4]"),
    "month": (
        "month|mon|mo|mm|monat|mois|m[eê]se?|月",
        r"0?[1-9]|1[0-2]|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?",
    ),
    "day": ("day|dy|dd|date|day[ _]?of[ _]?month|tag|jour|d[ií]a|giorno|日", r"0?[1-9]|[12]\d|3[01]"),
    "hour": ("hour|hr|hh|stunde|heure|h?ora|[时時]", r"[01]?\d|2[0-4]"),
    "minute": ("minute|min", r"[0-5]?\d"),
    "second": ("second|sec", r"[0-5]?\d"),
}
DATE, QUARTER, CLOCK = ("year", "month", "day"), ("year", "quarter"), ("hour", "minute", "second")


def find(parts: Sequence[str], names: Sequence[str], samples: list[list[str]]) -> list[int]:
    """The places of these parts' columns, as far as none is lacking. Most of a column's sample must fit."""

    def holds(place: int, part: str) -> bool:
        fitting = sum(bool(re.fullmatch(_PARTS[part][1], _plain(text))) for text in samples[place])
        return 2 * fitting > len(samples[place])

    found: list[int] = []
    for part in parts:
        places = [place for place, name in enumerate(names) if is_called(name, part) and holds(place, part)]
        if not places:
            break
        found.append(places[0])
    return found


def begin_with_year(names: Sequence[str]) -> bool:
    return len(names) > 1 and is_called(names[0], "year") and is_called(names[1], "month", "quarter")


def joined(names: Sequence[str], columns: list[list[str]]) -> list[str]:
    """Each row's time as one text; in ISO 8601 if its parts are numbers, as that is the quickest to read."""
    if len(columns) == 1:
        return columns[0]
    count = len(DATE) if begin_with_year(names) else 1
    dates, clock = columns[0], columns[count:]
    if count > 1 and is_called(names[1], "quarter"):
        dates = [f"{_plain(year)}-Q{_plain(part).lstrip('q')}" for year, part in zip(*columns, strict=True)]
    elif count > 1:
        dates = _numbers_joined("-", columns[:count])
    if not clock:
        return dates
    times = clock[0]
    if is_number(times[0]):
        times = _numbers_joined(":", clock if clock[1:] else [times, ["0"] * len(times)])
    return [f"{date} {time}" for date, time in zip(dates, times, strict=True)]


def is_called(name: str, *parts: str) -> bool:
    return any(re.fullmatch(_PARTS[part][0], name.lower()) for part in parts)


def _plain(text: str) -> str:
    return text.lower().removesuffix(".0").removesuffix(",0")


def _numbers_joined(mark: str, columns: list[list[str]]) -> list[str]:
    # A gap must not pass for zero, nor leave a shorter date.
    spelled = {text: "?" if is_missing(text) else _plain(text).zfill(2) for text in set(chain(*columns))}
    return list(map(mark.join, zip(*(map(spelled.__getitem__, texts) for texts in columns), strict=True)))
