"""The times of each series that a run has learnt from, so that `evaluate` can say when it scores them."""

import zlib

import numpy as np
import pandas as pd

from cellwright.data.panel import Panel
from cellwright.data.schema import Schema

_FIRST_VALUES = 8

Span = list  # a series' name, and its first and last time as numbers


def spans(panel: Panel, schema: Schema, ends: np.ndarray, earlier: list[Span]) -> list[Span]:
    starts, times = panel.starts[:-1], panel.times.instants.astype(float)
    own = pd.DataFrame({0: _names(panel, schema), 1: times[starts], 2: times[ends - 1]})[ends > starts]
    joined = pd.concat([pd.DataFrame(earlier), own]) if earlier else own
    return joined.groupby(0, sort=False, as_index=False).agg({1: "min", 2: "max"}).to_numpy(object).tolist()


def is_trained(panel: Panel, schema: Schema, stored: list[Span]) -> np.ndarray:
    """For each step."""
    table = pd.DataFrame(stored, columns=range(3)).set_index(0).reindex(_names(panel, schema))
    (first, last), times = table.to_numpy(float)[panel.series].T, panel.times.instants.astype(float)
    return (first <= times) & (times <= last)


def _names(panel: Panel, schema: Schema) -> list[str]:
    keys = panel.keys.drop(columns="", errors="ignore")
    names = list(map("\t".join, keys.to_numpy(object).tolist()))
    if panel.is_timed:
        return names
    # Without times every file counts its rows from 1, so a series is known by its first values.
    target = panel.values[schema.target]
    firsts = np.minimum(panel.starts[:-1, None] + np.arange(_FIRST_VALUES), panel.starts[1:, None] - 1)
    return [
        f"{name}\t{zlib.crc32(row)}" for name, row in zip(names, target[firsts].astype("<f4"), strict=True)
    ]
