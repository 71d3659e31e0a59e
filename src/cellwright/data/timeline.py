"""Finding a table's time columns, and reading their times."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cellwright.data import date_parts, dates
from cellwright.data.dates import Times
from cellwright.data.numbers import is_number, readings
from cellwright.data.schema import Schema
from cellwright.data.steps import Step
from cellwright.data.table import Table, listed

WITHOUT_TIME = "or train with --time none to take the rows as they come"
CYCLIC_NAME = re.compile(r"(?i)year|quarter|month|week|day|hour|minute|weekday")  # whose numbers may recur

_TIME_NAME = re.compile(r"(?i)(unix|epoch)?[ _]?(date|datum|time|timestamp|date[ _]?time|ds|ts)")
_COUNTER_NAME = re.compile(
    r"(?i)(time[ _]?)?(period|step|idx|cycles?)|t|epoch|tick|frame|time[ _(\[]+(in[ _])?\w{1,7}[)\]]?"
)
_WORD_AND_NUMBER = re.compile(r"([^\W\d]+)[ _=#-]*(\d+)")  # as in Week 12
_DIGITS_OF_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d([0-5]\d){0,3})?")  # as in 20240131

Probes = dict[str, list[str]]  # a few cells of each column


def find_dates(frame: pd.DataFrame, probes: Probes, named: list[str], taken: set[str]) -> list[str]:
    """The columns of the date and its time of day, or the `named` one."""

    def parts(kinds: Sequence[str]) -> list[str]:
        return [list(probes)[place] for place in date_parts.find(kinds, list(probes), list(probes.values()))]

    def with_clock(date: list[str]) -> list[str]:
        """Beside distinct dates, a time of day is a measurement."""
        clock = clocks[:1] or parts(date_parts.CLOCK)
        return date + clock if clock and frame[date].duplicated().any() else date

    clocks = [name for name in probes if name not in taken and all(map(dates.is_clock, probes[name]))]
    others = [name for name in probes if name not in taken and name not in clocks]
    called = [name for name in others if _TIME_NAME.fullmatch(name)]
    dated = [name for name in others if are_dates(probes[name])]
    unread = [name for name in called if not all(map(is_number, probes[name]))]
    found = named or ([name for name in called if name in dated] or dated or unread)[:1]
    calendar = max(parts(date_parts.DATE), parts(date_parts.QUARTER), key=len)
    calendar = with_clock(calendar) if len(calendar) == len(date_parts.DATE) else calendar
    if len(calendar) > 1 and taken.isdisjoint(calendar) and set(found) <= set(calendar):
        return calendar
    if found and found[0] in dated and not re.search(r":|\d{9}", probes[found[0]][0]):
        return [name for name in with_clock(found) if name not in taken]
    return found


def counters(probes: Probes, taken: set[str]) -> list[str]:
    """The columns whose name or cells, such as Week 12, say that they may count time; the likeliest first."""
    words = {name: _word_before(probe) for name, probe in probes.items() if name not in taken}
    numeric = [name for name, word in words.items() if word or all(map(is_number, probes[name]))]
    kinds = _TIME_NAME, _COUNTER_NAME, CYCLIC_NAME
    return [name for kind in kinds for name in numeric if kind.fullmatch(name) or kind.fullmatch(words[name])]


def counted(cells: pd.Series) -> np.ndarray:
    """The numbers of a column that holds nothing else, or each after the same word; otherwise NaN."""
    if word := _word_before(cells[:20].tolist()):
        cells = cells.str.replace(rf"^{word}[ _=#-]*", "", case=False, regex=True)
    return next(iter(readings(cells)[0].values()), np.full(len(cells), np.nan))


def counts_time(cells: pd.Series, series: np.ndarray) -> bool:
    """Times run one way in each series, or in any order are Unix times or about evenly spaced.

    Durations called "time" do none of that.
    """
    values, order = counted(cells), np.argsort(series, kind="stable")
    inner = np.diff(series[order]) == 0
    changes = np.diff(values[order])[inner]
    one_way = max(np.sum(changes > 0), np.sum(changes < 0)) / max(len(changes), 1)
    if one_way == 1 or (one_way > 0.9 and not CYCLIC_NAME.fullmatch(str(cells.name))):
        return True
    gaps = np.diff(values[np.lexsort([values, series])])[inner]
    if _TIME_NAME.fullmatch(str(cells.name)) and dates.from_epoch(values):
        return True
    return (
        len(gaps) >= 10 and gaps.min() > 0 and bool((np.abs(gaps / np.median(gaps) - 1) < 0.5).mean() > 0.9)
    )


def check_oldest_first(table: Table, names: list[str]) -> None:
    """Rows without a time column are taken as they come, so years and row numbers must not run backwards."""
    for name in names:
        if (is_year := date_parts.is_called(name, "year")) or name == table.names[0]:
            values = counted(cells := table.read([name])[name])
            changes = (np.diff(values) + 50) % 100 - 50 if is_year else np.diff(values)  # 00 follows 99
            if len(changes) > 1 and ((changes < 0).any() if is_year else (changes == -1).all()):
                cure = f"put the oldest row first, name the time column with --time, {WITHOUT_TIME}"
                raise table.fault(cells.index[np.argmax(changes < 0) + 1], f"{name!r} runs backwards; {cure}")


def with_step(table: Table, schema: Schema) -> Schema:
    series = groups(table.read(schema.named("series")))[0]
    times, date_order = read_times(table, schema, series)
    some = np.flatnonzero(series <= series[: 1 << 18].max())  # whole series, but not millions of rows
    times = times.take(order := some[np.lexsort([times.instants[some], series[some]])])
    pairs = (np.diff(series[order]) == 0) & (times.instants[1:] != times.instants[:-1])
    step = Step.of(times, pairs) if pairs.any() else None
    note = ", ".join(filter(None, [step and f"every {step}", date_order]))
    return schema._replace(step=step, date_order=date_order).with_note(schema.named("time")[0], note)


def are_dates(texts: list[str]) -> bool:
    if all(map(is_number, texts)):
        if not (texts and all(map(_DIGITS_OF_DATE.fullmatch, texts))):
            return False
    elif 2 * sum(map(is_number, texts)) > len(texts) or not any(map(str.isdigit, "".join(texts))):
        return False
    return any(np.isnat(times.local).mean() < 0.5 for times in dates.readings(texts).values())


def read_times(table: Table, schema: Schema, series: np.ndarray) -> tuple[Times, str | None]:
    """Each row's time, and the order of day and month. `series` numbers the rows' series."""
    names = [name for name in schema.named("time") if name in table.names]  # an index can stand for several
    frame = table.read(names)
    probe = [cell for cell in frame[names[0]][:: len(frame) // 20 + 1].tolist() if cell]
    is_count = all(map(is_number, probe)) or _word_before(probe)
    if len(names) == 1 and is_count and not are_dates(probe):
        cells = frame[names[0]]
        values = (
            counted(cells) if _word_before(probe) else schema._replace(missing=["none"]).numbers(table, cells)
        )
        for place in np.flatnonzero(~np.isfinite(values))[:1]:
            raise table.fault(
                frame.index[place], f"has no time in column {names[0]!r}; give it one, or remove it"
            )
        serial = re.search("date|datum|stamp", names[0].lower()) and dates.from_serial(values)
        times, order = serial or dates.from_epoch(values) or Times(values), None
    else:  # series share their times, so each spelling is read once
        codes, firsts = groups(frame)
        times, order = _read_dates(table, schema, frame.iloc[firsts])
        times = times.take(codes)
    if len(names) > 1:  # fiscal years: the months follow each other, and the year changes after another one
        months = np.abs(np.diff(times.local.astype("datetime64[M]").astype(int))) * (np.diff(series) == 0)
        if {11, 13} <= set(pd.unique(months)) <= {0, 1, 11, 13} and np.median(months) <= 1:
            cure = f"write calendar years, {WITHOUT_TIME}"
            raise table.fault(
                frame.index[np.argmax(months > 1) + 1], f"the months go on but the years do not; {cure}"
            )
    if (zone := schema.time_zone or table.zone) and times.local.dtype.kind == "M":
        times = dates.in_zone(times, zone, series)
        for place in np.flatnonzero(np.isnat(times.local))[:1]:
            raise table.fault(frame.index[place], f"the clocks of {zone} skip this time; check --time-zone")
    return times, order


def groups(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the distinct rows as they appear. Also returns the place of each one's first."""
    codes = np.zeros(len(frame), int)
    for place, (_, cells) in enumerate(frame.items()):
        own, distinct = pd.factorize(cells)
        codes = pd.factorize(codes * len(distinct) + own)[0] if place else own
    return codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _read_dates(table: Table, schema: Schema, frame: pd.DataFrame) -> tuple[Times, str | None]:
    """Dates such as 01/02/03 take the order given, else the one that they show, else the training file's."""
    names, usual = list(frame), schema.date_order
    texts = date_parts.joined(names, [frame[name].tolist() for name in names])
    found = dates.readings(texts)
    found = {usual: found[usual]} if "date_order" in schema.given and usual in found else found
    unread = {order: np.flatnonzero(np.isnat(times.local)) for order, times in found.items()}
    whole = {order: times for order, times in found.items() if not len(unread[order])}
    if len(whole) != 1 or "year-first" in whole:
        # The right order gives a row to nearly every step; a wrong one scatters the rows.
        density = {order: _density(times) for order, times in found.items()}
        unread = {order: unread[order] for order in found if density[order] >= max(density.values()) / 2}
        whole = {order: whole[order] for order in unread if order in whole}
    if not whole:
        place = min(unread.values(), key=len)[0]
        raise table.fault(
            frame.index[place],
            f"{texts[place][:40]!r} in column{'s' * (len(names) > 1)} {listed(names)} is no date like the "
            f"others; write it as 2024-01-31 13:00, name another column with --time, {WITHOUT_TIME}",
        )
    if len(whole) > 1 and schema.step:  # a later file has the training file's step
        whole = {order: times for order, times in whole.items() if _has_step(times, schema.step)} or whole
    (order, times), *others = [(usual, whole[usual])] if usual in whole else whole.items()
    for other_order, other in others:
        for place in np.flatnonzero(times.local != other.local)[:1]:
            raise table.fault(
                frame.index[place],
                f"{texts[place]!r} may be {order} or {other_order}, and the other dates do not tell; "
                "train with --date-order, or write dates as 2024-01-31",
            )
    return times, order or usual


def _has_step(times: Times, step: Step) -> bool:
    counts = step.counts(Times(np.unique(times.local)))
    return len(counts) > 0 and bool((counts == 1).all())


def _density(times: Times) -> float:
    """The share of steps that have a row."""
    distinct = Times(np.unique(times.local[~np.isnat(times.local)]))
    if len(distinct.local) < 2:
        return len(distinct.local) / len(times.local)
    counts = Step.of(distinct).counts(distinct)
    return np.count_nonzero(counts) / max(counts.sum(), len(times.local) - 1)


def _word_before(texts: list[str]) -> str:
    words = {match[1].lower() if (match := _WORD_AND_NUMBER.fullmatch(text)) else "" for text in texts}
    return words.pop() if len(words) == 1 else ""
