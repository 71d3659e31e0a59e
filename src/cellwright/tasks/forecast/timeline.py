"""Finding a table's time column, and the step of the series at which each row lies."""

import re
from datetime import timezone
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellwright.data import date_parts, dates
from cellwright.data.dates import Times
from cellwright.data.numbers import is_number
from cellwright.data.steps import DAY, Step
from cellwright.data.table_columns import Columns
from cellwright.errors import InputError

_TIME_NAME = re.compile(r"(unix|epoch)?[ _]?(date|datum|time|timestamp|date[ _]?time|ds|ts)")
_COUNTER_NAME = re.compile(r"year|quarter|month|week|day|hour|period|step|t|epoch")
_DIGITS_OF_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d([0-5]\d){0,3})?")  # as in 20240131
_CALENDARS = date_parts.DATE, date_parts.QUARTER
_MOST_STEPS_A_ROW = 20
_PROBE = 20
_WITHOUT_TIME = "or train with --time none to take the rows as they come"


class Timeline(NamedTuple):
    rows: np.ndarray  # of the table, from the earliest
    places: np.ndarray  # of those rows, in steps from the first
    times: Times  # of every step, with or without a row
    step: Step
    date_order: str | None = None

    @classmethod
    def of_rows(cls, count: int) -> "Timeline":
        return cls(np.arange(count), np.arange(count), Times(np.arange(1.0, count + 1)), Step("number", 1))

    def tail(self, steps: int) -> "Timeline":
        first = max(len(self.times.local) - steps, 0)
        kept = slice(self.places.searchsorted(first), None)
        times = self.times.take(slice(first, None))
        return self._replace(rows=self.rows[kept], places=self.places[kept] - first, times=times)

    def future(self, count: int, zone: object) -> pd.Index:
        last, step = self.times.take(slice(-1, None)), self.step
        local = step.after(last.local, np.arange(1, count + 1))
        if step.unit == "number":
            return pd.Index(local.astype(int) if (local % 1 == 0).all() else local.round(9))
        index = pd.DatetimeIndex(local)
        if last.offsets is None:
            return index
        if zone and (step.seconds or 0) >= DAY:
            return index.tz_localize(zone, ambiguous=np.ones(count, bool), nonexistent="shift_forward")
        index = index.tz_localize(timezone(pd.Timedelta(last.offsets[0])))
        return index.tz_convert(zone) if zone else index


def find_time(columns: Columns, named: str | None, taken: set[int]) -> list[int]:
    """The column or columns of the date, if there are any, and then those of its time of day."""
    free = [place for place in range(len(columns.names)) if place not in taken]
    if named and named.lower() == "none" and columns.find(named) is None:
        return []
    probes = [columns.sample(place, _PROBE) for place in range(len(columns.names))]
    clocks = [place for place in free if probes[place] and all(map(dates.is_clock, probes[place]))]
    if named:
        found = [columns.place(named, "name the time column with --time")]
    else:
        others = [place for place in free if place not in clocks and probes[place]]
        called = [place for place in others if _TIME_NAME.fullmatch(columns.names[place].lower())]
        dated = [place for place in others if _are_dates(probes[place])]
        counting = [place for place in others if _is_counter(columns, place, probes[place])]
        unread = [place for place in called if not all(map(is_number, probes[place]))]
        found = ([place for place in called if place in dated] or dated or unread or counting)[:1]

    def with_clock(date: list[int]) -> list[int]:
        if len(date) == 2 or _are_distinct(columns, date):
            return date
        is_date = len(date) > 1 or _are_dates(probes[date[0]])
        return date + (clocks[:1] or date_parts.find(date_parts.CLOCK * is_date, columns.names, probes))

    parts = max((date_parts.find(kind, columns.names, probes) for kind in _CALENDARS), key=len)
    if len(parts) > 1 and taken.isdisjoint(parts := with_clock(parts)) and set(found) <= set(parts):
        return parts
    if not found:
        _check_oldest_first(columns, free)
    return found and [found[0], *(place for place in with_clock(found)[1:] if place not in taken)]


def read_timeline(
    columns: Columns, places: list[int], zone: object, order: str | None, usual: str | None, step: Step | None
) -> Timeline:
    """Dates such as 01/02/03 take `order`, else the one that the column shows, else `usual`."""
    if not places:
        return Timeline.of_rows(len(columns.rows))
    texts = date_parts.joined([columns.names[place] for place in places], list(map(columns.texts, places)))
    order, times = _read_times(columns, places, texts, order, usual)
    if len(places) > 1:
        _check_calendar_years(columns, times)
    if zone and times.local.dtype.kind == "M":
        times = dates.in_zone(times, zone)
        for row in np.flatnonzero(np.isnat(times.local))[:1]:
            raise columns.fault(row, f"the clocks of {zone} skip {texts[row]!r}; check --time-zone")
    rows = np.argsort(times.instants, kind="stable")
    times = times.take(rows)

    for at in np.flatnonzero(times.instants[1:] == times.instants[:-1])[:1]:
        raise columns.fault(
            rows[at + 1],
            f"{texts[rows[at + 1]]!r} is also the time of {columns.row_word} {columns.rows[rows[at]]}; "
            "give one series with one row for each time, train with --time-zone if the clocks went back, "
            f"{_WITHOUT_TIME}",
        )
    if step is None and len(rows) < 2:
        raise InputError(f"{columns.source}: has one row; give a longer series")
    step = step or Step.of(times)
    if (step.unit == "number") != (times.local.dtype.kind != "M"):
        raise columns.fault(
            0, f"{texts[0]!r} is not the kind of time that the training file had; use that kind"
        )
    counts = step.counts(times)

    def fault(at: int, what: str) -> InputError:
        return columns.fault(rows[at + 1], f"{texts[rows[at + 1]]!r} follows {texts[rows[at]]!r}, {what}")

    if not counts.all():
        raise fault(int(counts.argmin()), f"off the step of {step}; resample the series, {_WITHOUT_TIME}")
    if len(counts) > 1 and counts.min() > 1:
        raise fault(0, f"but the model was trained on a step of {step}; give rows with that step")
    if counts.sum() > _MOST_STEPS_A_ROW * len(rows):
        share = f"fewer than one step of {step} in {_MOST_STEPS_A_ROW}"
        raise fault(int(counts.argmax()), f"so that {share} has a row; mend the time, {_WITHOUT_TIME}")
    steps = np.concatenate([[0], counts.cumsum()])
    if steps[-1] >= len(rows):  # some steps have no row
        before = np.repeat(np.arange(len(rows)), np.append(counts, 1))
        local, offsets = times.take(before)
        times = Times(step.after(local, np.arange(len(before)) - steps[before]), offsets)
    return Timeline(rows, steps, times, step, order or usual)


def _read_times(
    columns: Columns, places: list[int], texts: list[str], order: str | None, usual: str | None
) -> tuple[str | None, Times]:
    place, names = places[0], [columns.names[place] for place in places]
    probe = columns.sample(place, _PROBE)
    if not date_parts.begin_with_year(names) and all(map(is_number, probe)) and not _are_dates(probe):
        (numbers,), _ = columns.numbers([place], None, ".")
        for row in np.flatnonzero(np.isnan(numbers))[:1]:
            raise columns.fault(
                row, f"has no time in column {columns.names[place]!r}; give it one, or remove it"
            )
        serial = re.search("date|datum|stamp", columns.names[place].lower()) and dates.from_serial(numbers)
        return None, serial or dates.from_epoch(numbers) or Times(numbers)

    readings = dates.readings(texts)
    readings = {order: readings[order]} if order in readings else readings
    unread = {name: np.flatnonzero(np.isnat(times.local)) for name, times in readings.items()}
    whole = {name: times for name, times in readings.items() if not len(unread[name])}
    if len(whole) != 1 or "year-first" in whole:
        # The right order gives a row to nearly every step; a wrong one scatters the rows.
        density = {name: _density(times) for name, times in readings.items()}
        likely = [name for name in readings if density[name] >= max(density.values()) / 2]
        whole = {name: whole[name] for name in likely if name in whole}
        unread = {name: unread[name] for name in likely}
    if not whole:
        row = min(unread.values(), key=len)[0]
        where = f"column{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
        raise columns.fault(
            row,
            f"{texts[row][:40]!r} in {where} is no date like the others; write it as "
            f"2024-01-31 13:00, name another column with --time, {_WITHOUT_TIME}",
        )
    if usual in whole:
        return usual, whole[usual]
    (name, times), *others = whole.items()
    for other_name, other in others:
        for row in np.flatnonzero(times.local != other.local)[:1]:
            raise columns.fault(
                row,
                f"{texts[row]!r} may be {name} or {other_name}, and the other dates do not tell; "
                "train with --date-order, or write dates as 2024-01-31",
            )
    return name or None, times


def _are_distinct(columns: Columns, places: list[int]) -> bool:
    return len(set(zip(*map(columns.texts, places), strict=True))) == len(columns.rows)


def _density(times: Times) -> float:
    """The share of steps that have a row."""
    distinct = Times(np.unique(times.local[~np.isnat(times.local)]))
    if len(distinct.local) < 2:
        return len(distinct.local) / len(times.local)
    counts = Step.of(distinct).counts(distinct)
    return np.count_nonzero(counts) / max(counts.sum(), len(times.local) - 1)


def _are_dates(texts: list[str]) -> bool:
    if all(map(is_number, texts)):
        if not (texts and all(map(_DIGITS_OF_DATE.fullmatch, texts))):
            return False
    elif 2 * sum(map(is_number, texts)) > len(texts) or not any(map(str.isdigit, "".join(texts))):
        return False
    return any(np.isnat(times.local).mean() < 0.5 for times in dates.readings(texts).values())


def _check_oldest_first(columns: Columns, places: list[int]) -> None:
    """Rows without a time column are taken as they come, so years beside weeks must not run backwards."""
    for place in places:
        if date_parts.is_called(columns.names[place], "year"):
            years = pd.to_numeric(pd.Series(columns.texts(place)), errors="coerce").ffill()
            changes = years.diff() if years.max() > 99 else (years.diff() + 50) % 100 - 50  # 00 follows 99
            for row in np.flatnonzero(changes < 0)[:1]:
                raise columns.fault(
                    row,
                    "the years run backwards here, and no column has whole dates; "
                    f"give one series with its oldest row first, {_WITHOUT_TIME}",
                )


def _check_calendar_years(columns: Columns, times: Times) -> None:
    """Fiscal years show as months that follow each other while the year changes elsewhere than in January."""
    months = np.abs(np.diff(times.local.astype("datetime64[M]").astype(int)))
    if {11, 13} <= set(np.unique(months)) <= {0, 1, 11, 13} and np.median(months) <= 1:
        raise columns.fault(
            int(np.argmax(months > 1)) + 1,
            f"the months go on in order but the years do not; write calendar years, {_WITHOUT_TIME}",
        )


def _is_counter(columns: Columns, place: int, probe: list[str]) -> bool:
    """Years, Unix times and the like. A column of durations called "time" does not run one way."""
    name = columns.names[place].lower()
    if not (_TIME_NAME.fullmatch(name) or _COUNTER_NAME.fullmatch(name)) or not all(map(is_number, probe)):
        return False
    changes = np.diff(columns.numbers([place], None, ".")[0][0])
    one_way = max((changes > 0).mean(), (changes < 0).mean()) if len(changes) else 0
    return one_way == 1 or (one_way > 0.9 and _TIME_NAME.fullmatch(name) is not None)
