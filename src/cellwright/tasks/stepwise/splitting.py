"""Which rows are held out for validation: whole series, or else the latest times."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cellwright.data.batching import hold_out
from cellwright.data.panel import Panel
from cellwright.tasks.stepwise.features import is_dated

_LATEST_SHARE, _MOST_LATEST = 0.15, 100_000
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashes(columns: Iterable[np.ndarray | pd.Categorical]) -> np.ndarray:
    """A 64-bit hash of each row of these columns."""
    first, *others = (pd.util.hash_array(column) for column in columns)
    for other in others:
        first = first * _ODD + other
    return pd.util.hash_array(first)


def fingerprints(panel: Panel, names: list[str]) -> np.ndarray:
    """For each series, a hash of these columns, which its copies share."""
    places = np.arange(len(panel.rows)) - panel.starts[panel.series]
    return np.add.reduceat(hashes([places, *(panel.values[name] for name in names)]), panel.starts[:-1])


def row_prints(panel: Panel, names: list[str]) -> np.ndarray:
    """For each step, a hash that its copies share.

    A series' name and a date tell a step even if its values were revised. Other rows are told by these
    columns, since each file may number its own engines and cycles from 1.
    """
    if is_dated(panel) and len(panel.keys.columns):
        keys = [cells.to_numpy(object)[panel.series] for _, cells in panel.keys.items()]
        return hashes([panel.times.instants, *keys])
    return hashes([panel.times.instants, *(panel.values[name] for name in names)])


def held_series(groups: np.ndarray, classes: np.ndarray, seed: int) -> np.ndarray:
    """Marks the rows of a tenth of the `groups`, and moves groups until each class is on both sides."""
    numbers, distinct = pd.factorize(groups)
    count = int(classes.max()) + 1
    owners, owned = np.divmod(
        pd.unique(numbers * count + classes), count
    )  # each group with each of its classes
    is_held = np.zeros(len(distinct), bool)
    is_held[hold_out(np.zeros(len(distinct), int), seed)[1]] = True

    def in_training() -> np.ndarray:
        return np.bincount(owned[~is_held[owners]], minlength=count)

    for absent in np.setdiff1d(owned, owned[~is_held[owners]]):
        if not in_training()[absent]:
            is_held[owners[owned == absent][0]] = False
    for absent in np.setdiff1d(owned, owned[is_held[owners]]):
        spare = np.setdiff1d(owners[owned == absent], owners[in_training()[owned] == 1])
        if len(spare) and not is_held[owners[owned == absent]].any():
            is_held[np.random.default_rng([seed, absent]).choice(spare)] = True
    return is_held[numbers]


def held_times(times: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Marks the latest rows. A class that would then lie on one side only gives its own latest rows."""
    is_held = _latest(times)
    for lopsided in np.setxor1d(classes[is_held], classes[~is_held]):
        is_held[classes == lopsided] = _latest(times[classes == lopsided])
    return is_held


def _latest(times: np.ndarray) -> np.ndarray:
    """Rows with equal times stay together, and the earliest are never taken."""
    count = min(max(round(_LATEST_SHARE * len(times)), 1), _MOST_LATEST)
    return (times >= np.partition(times, -count)[-count]) & (times > times.min())
