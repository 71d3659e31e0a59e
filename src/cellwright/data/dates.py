"""Dates and times of day as people write them."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd

_UNIT = "datetime64[us]"

_COMPACT = re.compile(r"^(\d{8})T?(\d\d)(\d\d)?(\d\d)?")
_CLOCK = re.compile(
    r"(?:^|[\sT_,]+)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?\s*"
    r"(z|utc|gmt)?\s*(?:([-+])(\d\d?):?(\d\d)?)?$",
    re.IGNORECASE,
)
_REWRITES: list[tuple[str, str | Callable[[re.Match], str]]] = [
    (r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|at)\b", ""),
    (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r" \1 "),
    (r"[-/.,'年月日\s]+|(?<=\d{4})m", " "),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)?$", r"\1 \2 \3"),
    (r"^q([1-4]) ?(\d{4})$", r"\2q\1"),
    (r"^(\d{4}) ?q([1-4])$", lambda match: f"{match[1]} {int(match[2]) * 3 - 2}"),
    (r"^(\d{4}) ?w(\d\d?)$", r"\1 w \2 1"),
]
_PLAIN = [
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%G w %V %u"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y"),
]
_ORDERS = {
    "day-first": ["%d %m %Y", "%d %m %y"],
    "month-first": ["%m %d %Y", "%m %d %y"],
    "year-first": ["%y %m %d"],
}


class Times(NamedTuple):
    local: np.ndarray  # as the clock on the wall shows them, NaT where unreadable; or plain numbers
    offsets: np.ndarray | None = None  # from UTC

    @property
    def instants(self) -> np.ndarray:
        return self.local if self.offsets is None else self.local - self.offsets

    def take(self, rows: np.ndarray | slice) -> "Times":
        return Times(self.local[rows], None if self.offsets is None else self.offsets[rows])


def readings(texts: list[str]) -> dict[str, Times]:
    """The column under each order of day, month and year; under "" alone if the order plays no part."""
    if (iso := _iso(texts)) is not None:
        return {"": iso}
    if _COMPACT.match(texts[0]):
        texts = [_COMPACT.sub(lambda m: f"{m[1]} {m[2]}:{m[3] or '00'}:{m[4] or '00'}", t) for t in texts]
    clocks = [_CLOCK.search(text) for text in texts]
    dates = [text[: clock.start()] if clock else text for text, clock in zip(texts, clocks, strict=True)]
    of_day, offsets = (_durations(np.array(part, float)) for part in zip(*map(_seconds, clocks), strict=True))
    if np.isnat(offsets).all():
        zoned = None
    else:  # a time without its offset, among times with one, could be any
        zoned, of_day = offsets, of_day + (offsets - offsets)
    codes, distinct = pd.factorize(np.array(dates, object))
    words = np.array([_words(text) for text in distinct], object)
    plain = _dates(words, _PLAIN, np.full(len(words), "NaT", _UNIT))
    by_order = {order: _dates(words, formats, plain.copy()) for order, formats in _ORDERS.items()}
    useful = {order: days for order, days in by_order.items() if np.isnat(days).sum() < np.isnat(plain).sum()}
    return {order: Times(days[codes] + of_day, zoned) for order, days in (useful or {"": plain}).items()}


def is_clock(text: str) -> bool:
    return _CLOCK.match(text) is not None


def from_epoch(numbers: np.ndarray) -> Times | None:
    """Unix times from 1980 to 2100, in seconds or thousandths of them and so on."""
    for per_second in 1, 1e3, 1e6, 1e9:
        if numbers.min() >= 3.2e8 * per_second and numbers.max() <= 4.1e9 * per_second:
            since = _durations(numbers / per_second)
            return Times(np.datetime64(0, "us") + since, np.zeros_like(since))
    return None


def from_serial(numbers: np.ndarray) -> Times | None:
    """A spreadsheet's day numbers, from 1950 to 2100."""
    if numbers.min() < 18_264 or numbers.max() > 73_051:
        return None
    return Times(np.datetime64("1899-12-30", "us") + _durations(np.round(numbers * 86_400)))


def in_zone(times: Times, zone: object, series: np.ndarray | int = 0) -> Times:
    """Of an hour that the clocks repeat, the first mention is the earlier. One that they skip is NaT."""
    if times.offsets is None:
        index = pd.DatetimeIndex(times.local)
        mentions = pd.DataFrame({"time": index, "series": series})
        is_earlier = ~mentions.duplicated(keep="first" if index[0] <= index[-1] else "last").to_numpy()
        index = index.tz_localize(zone, ambiguous=is_earlier, nonexistent="NaT")
    else:
        index = pd.DatetimeIndex(times.instants, tz="UTC").tz_convert(zone)
    return _of_index(index)


def _of_index(index: pd.DatetimeIndex) -> Times:
    local = index.tz_localize(None).to_numpy(_UNIT)
    return Times(local, None if index.tz is None else local - index.tz_convert(None).to_numpy(_UNIT))


def _iso(texts: list[str]) -> Times | None:
    """The quick way, for ISO 8601 with one offset or none."""
    if re.match(r"\d{4}-\d\d-\d\d", texts[0]) and len(set(map(len, texts))) == 1:
        with suppress(ValueError, FutureWarning), warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)  # how pandas 2 refuses mixed offsets
            return _of_index(pd.to_datetime(np.array(texts, object), format="ISO8601", cache=False))
    return None


def _seconds(clock: re.Match | None) -> tuple[float, float]:
    """Since midnight, and ahead of UTC. NaN is an impossible time, or no offset."""
    if clock is None:
        return 0, np.nan
    hour, minute, second, half, utc, sign, offset_hours, offset_minutes = clock.groups("")
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    seconds = hours * 3600 + int(minute) * 60 + float(second.replace(",", ".") or 0)
    offset = int(offset_hours or 0) * 3600 + int(offset_minutes or 0) * 60
    return (
        seconds if seconds <= 86_400 and int(minute) < 60 else np.nan,
        (-offset if sign == "-" else offset) if utc or sign else np.nan,
    )


def _durations(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e6).astype("timedelta64[us]")


def _words(text: str) -> str:
    text = text[:60].lower()
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    return text if re.search(r"\d", text) else ""  # pandas would read "now"


def _dates(words: np.ndarray, formats: list[str], days: np.ndarray) -> np.ndarray:
    """Fills the NaT of `days` by the first format that fits."""
    for spelling in formats:
        if (unread := np.isnat(days)).any():
            found = pd.to_datetime(words[unread], format=spelling, errors="coerce")
            if "%y" in spelling:
                found = _in_their_century(found)
            days[unread] = found.to_numpy(_UNIT)
    return days


def _in_their_century(found: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Two-digit years begin after the widest gap among them, and no later than next year."""
    if len(years := np.unique(found.dropna().year % 100)):
        first, latest = years[np.diff(years, prepend=years[-1] - 100).argmax()], date.today().year + 1
        centuries = (latest - (latest - first) % 100 + (found.year - first) % 100 - found.year) // 100
        for count in set(centuries.dropna()) - {0}:
            found = found.where(centuries != count, found + pd.DateOffset(years=100 * int(count)))
    return found
