"""Finds the time and batch axes among a module's example inputs, by running it on longer ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cellwright.errors import ExportError

Axes = Mapping[str, Mapping[int, str]]  # by input and position, the name of each axis of any size
Arrays = dict[str, np.ndarray]

_MOST_TRIALS = 500


class Extent(NamedTuple):
    """The sizes of one scan."""

    steps: int
    batch: int
    within_step: tuple = ()  # the other sizes, which a Scan builds in


Extents = list[Extent]  # of each scan of a call


def resized(arrays: Arrays, axes: Axes, sizes: Mapping[str, int]) -> Arrays:
    """Entries are repeated or left out in order, so tokens stay valid and sorted lengths sorted."""
    results = dict(arrays)
    for name, named in axes.items():
        for position, axis in named.items():
            old, new = arrays[name].shape[position], sizes[axis]
            results[name] = results[name].take(np.arange(new) * old // new, position)
    return results


def find_axes(arrays: Arrays, measure: Callable[[Arrays], Extents | None]) -> Axes:
    """`measure` runs the module, and gives None if it fails.

    Axes belong together if they have one size and the module runs only when all of them grow.
    """
    before, found = measure(arrays) or [], {name: dict[int, str]() for name in arrays}
    places = [(name, position) for name, array in arrays.items() for position in range(array.ndim)]
    counts, trials = {"time": 0, "batch": 0}, 0
    for size in dict.fromkeys(arrays[name].shape[position] for name, position in places):
        alike = [(name, position) for name, position in places if arrays[name].shape[position] == size]
        taken: set[tuple[str, int]] = set()
        for count in range(1, len(alike) + 1):
            for group in itertools.combinations([place for place in alike if place not in taken], count):
                if taken.intersection(group) or not _plausible(group):
                    continue
                if (trials := trials + 1) > _MOST_TRIALS:
                    raise ExportError("too many axes of its inputs have one size; give dynamic_axes")
                grown = {name: {at: "grown" for own, at in group if own == name} for name, _ in group}
                if (after := measure(resized(arrays, grown, {"grown": 2 * size}))) is None:
                    continue
                taken.update(group)
                if kind := _kind(before, after):
                    counts[kind] += 1
                    for name, position in group:
                        found[name][position] = kind if counts[kind] == 1 else f"{kind}_{counts[kind]}"
    return found


def _plausible(group: tuple[tuple[str, int], ...]) -> bool:
    """An input has an axis once, or twice as a mask of attention does."""
    names = [name for name, _ in group]
    return max(map(names.count, names)) <= 2


def _kind(before: Extents, after: Extents) -> str | None:
    if len(before) != len(after):
        return None  # a Python loop runs along it, and the file holds that loop unrolled
    changes = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    if not changes or any(
        old.batch == new.batch and old.within_step != new.within_step for old, new in changes
    ):
        return None
    return "time" if changes[0][0].steps != changes[0][1].steps else "batch"
