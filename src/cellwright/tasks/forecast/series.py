"""From a table to a series with one row for each step."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellwright.data import date_parts
from cellwright.data.numbers import is_missing, is_number, number
from cellwright.data.steps import Step
from cellwright.data.table_columns import Columns
from cellwright.errors import InputError
from cellwright.tasks.forecast.timeline import Timeline, find_time, read_timeline
from cellwright.tasks.settings.forecast import Settings

_MARKS = {"point": ".", "comma": ",", None: None}


class ColumnRoles(NamedTuple):
    """The part that each column plays, and what the training file showed of its spellings."""

    target: str
    time: list[str]
    numeric: list[str]
    categorical: list[str]
    step: Step | None = None
    date_order: str | None = None
    decimal: str | None = None

    @property
    def time_name(self) -> str:
        """A table calls a column without a name by its number."""
        if not self.time:
            return "step"
        return "time" if self.time[0].isdigit() or date_parts.begin_with_year(self.time) else self.time[0]

    @classmethod
    def find(cls, columns: Columns, settings: Settings) -> "ColumnRoles":
        def places(names: Iterable[str] | None, option: str) -> list[int]:
            cure = f"name one of them with --{option}"
            if any(map(is_number, columns.names[1:])):
                cure += ", or add a header if these are values"
            return [columns.place(name, cure) for name in names or ()]

        (target,) = places([str(settings.target)], "target")
        ignored, categorical = places(settings.ignore, "ignore"), places(settings.categorical, "categorical")
        time = find_time(columns, settings.time, {target, *ignored, *categorical})
        if target in (*ignored, *categorical, *time):
            raise InputError(
                f"--target {settings.target}: is named by another option too; leave it out there"
            )
        others = [place for place in range(len(columns.names)) if place not in (target, *time, *ignored)]
        numeric = [place for place in others if place not in categorical and columns.is_numeric(place)]
        categorical = [place for place in others if place not in numeric]

        def names(places: list[int]) -> list[str]:
            return [columns.names[place] for place in places]

        return cls(columns.names[target], names(time), names(numeric), names(categorical))


class Series(NamedTuple):
    source: str
    timeline: Timeline
    target: np.ndarray  # NaN in gaps, as are the others
    numeric: dict[str, np.ndarray]
    categorical: dict[str, pd.Categorical]
    decimal: str | None

    @classmethod
    def read(
        cls, columns: Columns, layout: ColumnRoles, settings: Settings, zone: object = None, last: int = 0
    ) -> "Series":
        """With `last`, only so many steps, unless earlier rows must fill a gap or show the decimal mark."""

        def places(names: list[str]) -> list[int]:
            return [columns.place(name, "give the columns that the training file had") for name in names]

        numeric, categorical = places([layout.target, *layout.numeric]), places(layout.categorical)
        timeline = read_timeline(
            columns,
            places(layout.time),
            settings.time_zone or zone,
            settings.date_order,
            layout.date_order,
            layout.step,
        )

        def along(timeline: Timeline) -> "Series":
            def spread(values: np.ndarray, gap: float) -> np.ndarray:
                every = np.full(len(timeline.times.local), gap)
                every[timeline.places] = values
                return every

            rows = columns.take(timeline.rows)
            numbers, decimal = rows.numbers(numeric, _MARKS[settings.decimal], layout.decimal)
            target, *others = (spread(values, np.nan) for values in numbers)
            if np.isnan(target).all():
                raise InputError(f"{columns.source}: column {layout.target!r} is empty; give it values")
            categories = (_categories(rows.texts(place)) for place in categorical)
            return cls(
                columns.source,
                timeline,
                target,
                dict(zip(layout.numeric, others, strict=True)),
                {
                    name: pd.Categorical.from_codes(spread(found.codes, -1), found.categories)
                    for name, found in zip(layout.categorical, categories, strict=True)
                },
                decimal,
            )

        if last:
            with suppress(InputError):  # all rows together tell which cell is at fault
                recent = along(timeline.tail(last))
                firsts = [values[0] for values in (recent.target, *recent.numeric.values())]
                if recent.decimal == layout.decimal and not np.isnan(firsts).any():
                    return recent
        return along(timeline)


def _categories(texts: list[str]) -> pd.Categorical:
    """TRUE and True are one category, as are 1 and 1.0."""
    codes, distinct = pd.factorize(np.array(texts, object))
    names = [
        None if is_missing(text) else text.casefold() if (value := number(text)) is None else f"{value:.15g}"
        for text in distinct
    ]
    return pd.Categorical(np.array(names, object)).take(codes)
