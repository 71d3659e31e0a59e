"""Training reads stretches of series laid end to end in lanes, so that no step of a batch is padding."""

from typing import Any, NamedTuple

import numpy as np


class Lanes(NamedTuple):
    """Each array is shaped (steps, lanes)."""

    rows: np.ndarray
    stretches: np.ndarray  # numbered from 0 over all lanes
    places: np.ndarray  # within the stretch
    is_cut: np.ndarray  # whether the stretch begins after its series does


def draw_lanes(
    starts: np.ndarray, lengths: np.ndarray, longest: int, steps: int, lanes: int, random: np.random.Generator
) -> Lanes:
    """Random stretches of the series with these `starts` and `lengths`, in which all rows are as likely.

    A series of at most `longest` steps is taken whole.
    """
    is_long = lengths > longest
    chances = np.where(is_long, lengths + longest - 1, longest).astype(float)
    usual = longest * lengths.sum() / chances.sum()
    empty: Any = np.empty((lanes, 0), np.int64)
    firsts = sizes = series = empty
    while sizes.sum(1).min() < steps:
        drawn = random.choice(len(lengths), (lanes, int(steps / usual) + 2), p=chances / chances.sum())
        # A stretch may overhang either end of its series, or the rows there would be drawn less often.
        first = random.integers(1 - longest, lengths[drawn]) * is_long[drawn]
        size = np.minimum(first + longest, lengths[drawn]) - first.clip(min=0)
        series, firsts, sizes = map(np.hstack, ((series, drawn), (firsts, first.clip(min=0)), (sizes, size)))
    sizes = np.diff(sizes.cumsum(1).clip(max=steps), prepend=0).ravel()
    stretches = np.repeat(np.arange(len(sizes)), sizes)
    places = np.arange(steps * lanes) - (sizes.cumsum() - sizes)[stretches]
    rows = (starts[series] + firsts).ravel()[stretches] + places
    flat = rows, stretches, places, firsts.ravel()[stretches] > 0
    return Lanes(*(np.ascontiguousarray(each.reshape(lanes, steps).T) for each in flat))
