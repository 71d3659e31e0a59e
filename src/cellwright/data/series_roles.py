"""In a table of series: which columns tell the series apart, which is the time, and which are no inputs."""

import re

import numpy as np
import pandas as pd

from cellwright.data import timeline
from cellwright.data.column_types import is_in_blocks, is_row_number, is_whole, probe, recurs
from cellwright.data.numbers import MISSING
from cellwright.data.table import Table, listed
from cellwright.data.timeline import WITHOUT_TIME, groups
from cellwright.errors import InputError

_THING_NAME = re.compile(
    r"(?i:id|(series|store|shop|item|product|sku|station|site|engine|unit|machine|device|sensor|meter|subject"
    r"|patient|participant|user|session|recording|trial|run|ticker|symbol)[ _]?(id|no|nr|number|name)?)"
)
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z]I[dD]")
_INDEX_NAME = re.compile(r"(?i)unnamed: 0(\.\d+)?|index|row|no\.?")
SERIES_NAME = re.compile(f"{_THING_NAME.pattern}|{_ID_NAME.pattern}")


class SeriesRoles:
    """`roles` and `categorical` are those that are settled already."""

    def __init__(
        self, table: Table, task: str, types: dict[str, str], roles: dict[str, str], categorical: list[str]
    ) -> None:
        self.table, self.frame, self.task = table, table.read(), task
        self.types, self.roles, self.categorical = types, roles, categorical

    def keys_and_time(self, has_series: bool, has_time: bool) -> tuple[list[str], list[str]]:
        """The flags say that an option gave them, if only as "none"."""
        table, frame = self.table, self.frame
        probes = {name: some for name, cells in frame.items() if (some := probe(cells))}
        named, series = self._named("time"), self._named("series")
        taken = {*self.roles, *self.categorical} - set(named)
        possible = (
            [] if has_series else [n for n in self.types if n not in self.roles and self._may_be_key(n)]
        )
        time = timeline.find_dates(frame, probes, named, taken) if named or not has_time else []
        keys = series or (_keys(frame, time, possible) if time else [])
        for name in [] if time or has_time else timeline.counters(probes, taken):
            own = series or _keys(frame, [name], possible)
            if timeline.counts_time(frame[name], groups(frame[own])[0]):
                time, keys = [name], own
                break
        if time and not (keys or has_series) and _are_shared(frame[time]):
            cure = f"give --series the column that tells series apart, or none, {WITHOUT_TIME}"
            raise table.fault(frame[time].duplicated().idxmax(), f"repeats a time, as many rows do; {cure}")
        keys = keys or self._keys_without_shared_times([name for name in possible if name not in time], time)
        if not (time or has_time or keys):
            timeline.check_oldest_first(table, [name for name in probes if name not in taken])
        return keys, time

    def is_id(self, name: str) -> bool:
        """Whether its numbers only name things, so that their size means nothing."""
        return bool(_ID_NAME.fullmatch(name)) and is_whole(self.frame[name])

    def why_unused(self, name: str, keys: list[str]) -> str:
        """Empty for an input. A column that --categorical names is one if it has values that differ."""
        cells, kind = self.frame[name], self.types[name]
        if kind in ("empty", "list", "time"):
            return "another time" if kind == "time" else "no values"
        if len(set(probe(cells))) == 1 and cells.nunique() == 1:
            return "constant"
        if name in self.categorical:
            return ""
        if self.task != "forecast" and self._restates_target(name):  # a forecast reads only its past
            return "restates the target"
        if kind == "number":
            return "a row number" * (is_row_number(cells) or self._is_index(name))
        if self.is_id(name) and keys and cells.nunique() > 1:  # one for each series would be learnt by heart
            cells = cells.iloc[groups(self.frame[[*keys, name]])[1]]
        return "seldom recurs" * (not recurs(cells[cells != ""]))

    def _named(self, role: str) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]

    def _may_be_key(self, name: str) -> bool:
        cells, kind = self.frame[name], self.types[name]
        if kind not in ("number", "category", "text") or timeline.CYCLIC_NAME.fullmatch(name):
            return False
        is_named = kind != "number" or bool(SERIES_NAME.fullmatch(name))
        return (is_named or (is_whole(cells) and is_in_blocks(cells))) and recurs(cells)

    def _keys_without_shared_times(self, possible: list[str], time: list[str]) -> list[str]:
        """Series may follow each other in time, or take turns as the devices in one log do."""
        frame = self.frame
        blocks = [name for name in possible if is_in_blocks(frame[name])]
        keys = [name for name in blocks if SERIES_NAME.fullmatch(name)]
        mixed = [
            name
            for name in possible
            if _THING_NAME.fullmatch(name) and name not in self.categorical and frame[name].nunique() > 1
            if self.types[name] != "number" or is_whole(frame[name])
        ]
        unsure = keys or [name for name in blocks if not time and self.types[name] != "number"] or mixed
        if unsure and (len(keys) != 1 or (time and self.task == "forecast")):
            cure = f"give --series {unsure[0]}, or --series none for one series"
            raise InputError(f"{self.table.source}: {listed(unsure)} may tell series apart; {cure}")
        return keys

    def _is_index(self, name: str) -> bool:
        """As pandas or R saves it, which has gaps after rows were dropped, and repeats after a join."""
        cells, text = self.frame[name], self.table.text
        is_unnamed = bool(text and text.header and not text.header[0] and name == self.table.names[0])
        return (is_unnamed or (bool(_INDEX_NAME.fullmatch(name)) and cells.is_unique)) and is_whole(cells)

    def _restates_target(self, name: str) -> bool:
        """Such as `activity_id` beside `activity`. A sensor that merely predicts it well is an input."""
        targets = self._named("target")
        if len(targets) != 1 or self.types[target := targets[0]] == "list":
            return False
        pairs = self.frame[[target, name]].iloc[:: len(self.frame) // 5000 + 1]
        pairs = pairs.drop_duplicates()
        pairs = pairs[~(pairs[target].str.lower().isin(MISSING) | pairs[name].str.lower().isin(MISSING))]
        if pairs[target].nunique() < 2:
            return False
        words = [set(re.findall(r"[^\W_]+", each.casefold())) for each in (target, name)]
        is_namesake, own = words[0] <= words[1] or words[1] <= words[0], timeline.counted(pairs[name])
        if self.task == "classify":
            is_code = self.types[name] != "number" or set(np.diff(np.sort(own))) == {1}
            return pairs[target].is_unique and pairs[name].is_unique and (is_namesake or is_code)
        wanted = timeline.counted(pairs[target])
        is_monotonic = (np.diff(wanted[np.lexsort([wanted, own])]) >= 0).all() and np.ptp(own) > 0
        return bool(np.array_equal(own, wanted) or (is_namesake and is_monotonic))


def _keys(frame: pd.DataFrame, time: list[str], possible: list[str]) -> list[str]:
    """The fewest columns that tell apart the rows of each time, if most rows share theirs."""

    def suffice(names: list[str]) -> bool:  # a few rows may repeat a time, which is reported later
        return len(groups(frame[time + names])[1]) >= 0.99 * len(frame) - 1

    keys = [name for name in possible if name not in time]
    if not (keys and _are_shared(frame[time]) and suffice(keys)):
        return []
    # Measurements that happen to differ are dropped first: they have no key's name, and come later.
    for name in sorted(keys, key=lambda name: not SERIES_NAME.fullmatch(name))[::-1]:
        keys = fewer if suffice(fewer := [key for key in keys if key != name]) else keys
    return keys


def _are_shared(times: pd.DataFrame) -> bool:
    return len(groups(times)[1]) <= 0.75 * len(times)
