"""A table as a panel with one target, and all that training decided about reading it."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from cellwright.data.labelled.tables import labels_of
from cellwright.data.numbers import is_missing, is_number
from cellwright.data.panel import Panel
from cellwright.data.schema import Schema
from cellwright.data.table import Table
from cellwright.tasks.pooled.sequences import SequenceCoding
from cellwright.tasks.stepwise.features import Features, Scaling
from cellwright.tasks.targets import Number, SeveralLabels, Target, Values, target_from_json


class Stored(NamedTuple):
    """A run's schema file. A model that answers once a series has a `coding`, and any other a `scaling`."""

    table: Schema
    target: Target
    features: Features
    coding: SequenceCoding | None = None
    scaling: Scaling | None = None

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        kinds: dict[str, Any] = {"features": Features, "coding": SequenceCoding, "scaling": Scaling}
        parts = {name: kind(**stored[name]) for name, kind in kinds.items() if name in stored}
        return cls(Schema.from_json(stored["table"]), target_from_json(stored["target"]), **parts)

    def as_json(self) -> dict[str, Any]:
        parts = {name: each for name, each in self._asdict().items() if each is not None}
        return {"kind": self.table.kind} | {
            name: each.as_json() if hasattr(each, "as_json") else each._asdict()
            for name, each in parts.items()
        }


def read_panel(table: Table, schema: Schema, kind: str | None) -> Panel:
    """Its `values[schema.target]` holds a target of that `kind`. Without a kind, no target is read."""
    if not schema.named("series", "time"):  # a step without any reading still takes its place
        table.keep_empty_rows()
    if kind == Number.kind:
        return Panel.read(table, schema, regular=False)
    others = [column for column in schema.columns if column.role != "target"]
    panel = Panel.read(table, schema._replace(columns=others), regular=False)
    if kind:
        cells = labels_of(table, table.read(schema.named("target")), kind == SeveralLabels.kind)
        labels = pd.Categorical(list(cells))[panel.rows]
        panel.values[schema.target] = labels.remove_categories(
            _unlabelled(labels.categories.tolist(), schema)
        )
    return panel


def _unlabelled(labels: list[str], schema: Schema) -> list[str]:
    """Among numbers, NA stands for no label. Among names it is a name, unless --missing lists it."""
    codes = {"", *schema.missing} - {"none", "blank"}
    if all(is_number(label) or is_missing(label) for label in set(labels) - codes):
        codes.update(filter(is_missing, labels))
    return [label for label in labels if label in codes]


def series_targets(panel: Panel, values: Values, target: Target) -> Values | None:
    """The target of each series, missing if it has none. The result is None if it changes within one."""
    truth = target.encode(values).reshape(len(values), -1)
    given = np.flatnonzero(~pd.isna(values))
    series = panel.series[given]
    if ((truth[given[1:]] != truth[given[:-1]]).any(1) & (np.diff(series) == 0)).any():
        return None
    steps = panel.starts[:-1].copy()
    steps[series] = given
    return values[steps]
