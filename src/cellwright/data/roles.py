"""The one inference of a schema: each column's type, and its role in a task."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cellwright.data import timeline
from cellwright.data.column_types import FLAGS, is_row_number, share, type_of
from cellwright.data.delimited import folded, is_prose
from cellwright.data.numbers import shown_mark
from cellwright.data.schema import Column, Schema
from cellwright.data.series_roles import SERIES_NAME, SeriesRoles
from cellwright.data.table import Source, Table, listed
from cellwright.errors import InputError

TEXT_NAMES = "text", "sentence", "review", "content", "body", "message", "tweet", "comment", "question"
LABEL_NAMES = "label", "labels", "class", "target", "y"
_POSSIBLE_LABELS = "category", "sentiment", "intent", "topic"  # as often a fact about the text
USUAL_NAMES = *TEXT_NAMES, *LABEL_NAMES, *_POSSIBLE_LABELS

_FEWEST_TEXTS = 0.25  # as a share of the rows
_SENSOR_STEM = re.compile(r"(?i)(sensor|ch|channel|feat|feature)[ _-]?")
_ROLES = {"label": "target", "ignore": "unused"}  # of the options that are not named after theirs
_OPTIONS = "target", "label", "text", "series", "time", "known", "ignore", "categorical"


def infer(source: Source, encoding: str, task: str, settings: Any) -> tuple[Table, Schema]:
    """Opens a training file. The options in `settings` come first, and what reads two ways is asked."""
    option = vars(settings).get
    asked = {flag: [*np.atleast_1d(option(flag) or []).tolist()] for flag in _OPTIONS}
    table = Table.open(
        source,
        encoding,
        expect=[name for names in asked.values() for name in names if name.lower() != "none"],
        usual=USUAL_NAMES * (task != "forecast"),
        header=option("header"),
        sheet=option("sheet"),
    )
    found, patterns = _Roles(table, task), [n for n in asked["target"] if "*" in n and not table.find(n)]
    for flag, names in asked.items():
        found.assign(flag, [n for n in names if n not in patterns and (n.lower() != "none" or table.find(n))])
    is_series = task == "forecast" or bool(asked["series"] or asked["time"])
    if is_series and asked["text"]:
        raise InputError("--text reads a row as an example, and --series and --time as a step; give one kind")
    if not (is_series or asked["text"]):
        found.find_text()
    if not (asked["target"] or asked["label"]):
        found.find_target(several=option("multi_label", False))
    kind = "texts" if found.named("text") else "rows" if not is_series and found.are_sequences() else "series"
    notes = found.find_series(bool(asked["series"]), bool(asked["time"])) if kind == "series" else {}
    for pattern in patterns:
        fitting = [n for n in found.free("number") if fnmatch(n.lower(), pattern.lower())]
        if not (fitting := [name for name in fitting if notes.get(name) != "a row number"]):
            raise InputError(f"--target {pattern}: fits no column of numbers among {listed(table.names)}")
        found.roles |= dict.fromkeys(fitting, "target")
    schema = Schema(found.columns(notes), kind, table.has_header, missing=[]).with_options(settings)
    if not (schema.decimal or table.is_typed):  # which a short later file may not show
        frame = table.read() if kind == "series" else table.sample
        numeric = [c.name for c in schema.columns if c.type == "number" and c.role != "unused"]
        schema = schema._replace(decimal=shown_mark(frame[name] for name in numeric[:50]))
    return table, timeline.with_step(table, schema) if schema.named("time") else schema


def matched(schema: Schema, table: Table, needs_target: bool, values: Iterable[str] = ()) -> dict[str, str]:
    """The schema's name for each column of a later table that it needs. `values` are the target's."""
    targets, texts, times = map(schema.named, ("target", "text", "time"))
    every = [column.name for column in schema.columns]
    guess = _Roles(table, "regress" if schema.column(targets[0]).type == "number" else "classify", True)
    prose = guess.prose(guess.free("text", "category")) if texts else []
    if not schema.has_header and not (texts and table.has_header):
        names = [n for n in every if needs_target or len(every) == len(table.names) or n not in targets]
        by_place = dict(zip(table.names, names, strict=False))
        if len(names) == len(table.names) and (not prose or set(texts) & set(map(by_place.get, prose))):
            return by_place
    needed = schema.named("target", "text", "series", "time", "known", "input")
    found = {own: name for name in needed if (own := table.find(name))}
    if len(texts) == len(targets) == 1:  # texts may come in any layout, and under any usual names
        is_trusted = table.has_header or table.find(texts[0]) in prose
        guess.roles = {own: schema.column(name).role for own, name in found.items() if is_trusted}
        if (
            schema.has_header
            and guess.named("target")
            and not (guess.named("text") or guess._called(TEXT_NAMES))
        ):
            table.column(texts[0], "give the columns that the training file had")  # the layout is the same
        if not (guess.named("target") or table.has_header) and len(table.names) > 1:
            known = set(map(folded, values))
            holding = [n for n in guess.free() if share(lambda c: folded(c) in known, table.sample[n]) >= 0.5]
            guess.roles |= dict.fromkeys(holding * (len(holding) == 1), "target")
        if not guess.named("text"):
            guess.find_text()
        if needs_target and not guess.named("target"):
            guess.find_target()
        found = {own: schema.named(role)[0] for own, role in guess.roles.items()}
    if table.index_name and table.index_name not in found and set(times) - set(found.values()):
        found = {own: f"({name})" if name in times else name for own, name in found.items()}
        found[table.index_name], needed = times[0], [name for name in needed if name not in times[1:]]
    for name in needed:
        if name not in found.values() and (needs_target or name not in targets):
            table.column(name, "give the columns that the training file had")
    return found


class _Roles:
    """The roles that are settled so far. `is_later` is for a file that a trained model reads."""

    def __init__(self, table: Table, task: str, is_later: bool = False) -> None:
        self.table, self.task, self.is_later = table, task, is_later
        self.roles: dict[str, str] = {}
        self.categorical: list[str] = []

    @property
    def sample(self) -> pd.DataFrame:
        return self.table.sample

    @cached_property
    def types(self) -> dict[str, str]:
        return {name: type_of(cells) for name, cells in self.sample.items()}

    def assign(self, flag: str, names: Iterable[str]) -> None:
        for name in dict.fromkeys(self.table.chosen(flag, names)):
            if flag == "categorical" and self.roles.get(name) not in ("target", "time"):
                self.types[name], self.categorical = "category", [*self.categorical, name]
            elif name in self.roles:
                raise InputError(f"--{flag} {name}: is named by another option too; give it one role")
            else:
                self.roles[name] = _ROLES.get(flag, flag)

    def named(self, role: str) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]

    def free(self, *types: str) -> list[str]:
        return [n for n, own in self.types.items() if n not in self.roles and (own in types or not types)]

    def prose(self, names: list[str]) -> list[str]:
        return [name for name in names if share(is_prose, self.sample[name]) > 0.5]

    def find_text(self) -> None:
        """None is found in a table of measurements."""
        label = [] if self.named("target") else self._called(LABEL_NAMES)[:1]
        worded, numeric = (
            [n for n in self.free(*t) if n not in label] for t in (("text", "category"), ["number"])
        )
        measured = [n for n in numeric if self.sample[n].nunique() > 20 and not is_row_number(self.sample[n])]
        varied = [name for name in worded if self.types[name] == "text"]
        # Beside measurements, a remark that recurs is a category.
        prose = self.prose(varied if measured else worded)
        called = [name for name in self._called(TEXT_NAMES) if name in varied or not measured]
        if measured and not self.is_later:  # and one that few rows have is a note on them
            filled = [name for name in self.free() if (self.sample[name] != "").mean() > _FEWEST_TEXTS]
            called, prose = ([name for name in names if name in filled] for names in (called, prose))
        if not (called or prose or self.is_later):
            has_inputs = len(numeric) > (not label and not self.named("target"))
            if not worded or (has_inputs and (not varied or (measured and self.free("time")))):
                return
            if len(measured) > 1:
                raise InputError(
                    f"{self.table.source}: may hold texts in {listed(varied)} or measurements in "
                    f"{listed(measured)}; give --text for texts, or --series or --time for measurements"
                )
        self._settle("text", called or prose or varied or worded or self.free())

    def find_target(self, several: bool = False) -> None:
        if self.task == "forecast" or (
            self.task == "regress" and self.table.has_header and not self.is_later
        ):
            wide = ", or '*' for a series in each column" * (self.task == "forecast")
            raise InputError(f"--target: is required; give one of {listed(self.free('number'))}{wide}")
        free = self.free("number", "category", "text", "list")
        marks = [name for name in free if several and self._holds_flags(name)]
        if len(marks) > 1:
            self.roles |= dict.fromkeys(marks, "target")
        elif not self._called(LABEL_NAMES) and self.are_sequences(self.table.names[0]):
            self._settle("target", self.table.names[:1])
        elif self.task == "regress":
            self._settle("target", [n for n in self.free("number") if not is_row_number(self.sample[n])])
        else:  # in a sorted file a column that is constant so far may be the label
            possible = self._called(_POSSIBLE_LABELS)
            sizes = {name: self.sample[name].astype("string").nunique() for name in free}
            most = len(self.sample) / 2 if self.named("text") else min(len(self.sample) / 2, 20)
            rivals = [name for name in free if bool(possible) < sizes[name] <= most]
            rivals = [name for name in rivals if self.named("text") or not SERIES_NAME.fullmatch(name)]
            rivals = [] if possible and self.is_later else [name for name in rivals if name not in possible]
            self._settle("label", self._called(LABEL_NAMES) or possible + rivals or free)

    def are_sequences(self, target: str = "") -> bool:
        """Whether each row is a label and a whole sequence, as in the UCR archive: t1, t2 and so on."""
        others = [name for name in self.free() if name != target]
        stems = {re.sub(r"[\d.]+$", "", name) for name in others}
        is_numeric = len(others) > 1 and set(others) <= set(self.free("number", "empty"))
        # s1, s2 and so on are sensors too, unless they are as many as a recording's samples.
        if any(_SENSOR_STEM.fullmatch(stem) or (stem.lower() == "s" and len(others) <= 30) for stem in stems):
            return False
        return is_numeric and len(stems) == 1 and (self.table.names[0] not in others or len(others) > 20)

    def find_series(self, has_series: bool, has_time: bool) -> dict[str, str]:
        """Finds the series and time columns unless the options gave them. Returns why others are unused."""
        self.types |= {name: type_of(self.table.read()[name]) for name in self.free("empty")}
        series = SeriesRoles(self.table, self.task, self.types, self.roles, self.categorical)
        keys, time = series.keys_and_time(has_series, has_time)
        self.roles = {name: role for name, role in self.roles.items() if role != "time"}
        self.roles |= dict.fromkeys(keys, "series") | dict.fromkeys(time, "time")
        self.types |= {name: "category" for name in self.free("number") if series.is_id(name)}
        return {name: why for name in self.free() if (why := series.why_unused(name, keys))}

    def columns(self, notes: dict[str, str]) -> list[Column]:
        """In the table's order, except that the parts of a time run from the largest."""
        target = "category" if self.task == "classify" else "number"
        by_role = {"target": target, "text": "text", "time": "time", "series": "category"}
        times, has_text, columns = iter(self.named("time")), bool(self.named("text")), []
        for name, kind in self.types.items():
            role = self.roles.get(name, "unused" if has_text or name in notes else "input")
            if role in ("known", "input"):
                kind = "number" if kind in ("number", "empty") else "category"
            note = "" if name in self.roles else notes.get(name, "")
            columns.append(
                Column(next(times) if role == "time" else name, by_role.get(role, kind), role, note)
            )
        return columns

    def _holds_flags(self, name: str) -> bool:
        written = set(self.sample[name].astype(str).str.lower())
        return written <= FLAGS.keys() and "" not in written

    def _called(self, names: Sequence[str]) -> list[str]:
        """The free columns with these names; if one has the first and plainest, that one alone."""
        found = list(map(self.table.find, names))
        free = [name for name in found if name and name not in self.roles]
        return free[:1] if free[:1] == found[:1] else free

    def _settle(self, flag: str, candidates: list[str]) -> None:
        if len(candidates) != 1:
            which = (
                f"any of {listed(candidates)}" if candidates else f"no column of {listed(self.table.names)}"
            )
            cure = "name the columns as in the training file" if self.is_later else f"name it with --{flag}"
            raise InputError(f"{self.table.source}: {which} could be the {flag}; {cure}")
        self.roles[candidates[0]] = _ROLES.get(flag, flag)
