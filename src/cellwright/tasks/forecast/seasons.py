"""Finds the length of a series' seasons, from its calendar or from its values."""

import numpy as np
import torch

from cellwright.data.steps import DAY, WEEK, YEAR, Step
from cellwright.tasks.forecast.smoothing import STEPS, Seasonal, Trend
from cellwright.tasks.forecast.windows import ranges, thinned

LONGEST = 1440

_COMMON = 4, 5, 7, 12, 24, 52
_DAYS = 24, 48, 96, 144  # seasons that are most likely a day, so that seven of them make a week
_MOST_SERIES, _MOST_STEPS, _MOST_WINDOWS, _PEAKS, _HORIZON = 64, 8192, 256, 3, 12
_WORTH = 0.93  # a season must bring the error down to this share
_WORTH_MORE_THAN_THE_CALENDAR = 0.8
_FEW_STEPS = 200  # with so few, a gain must be twice as large, as it may be luck
_NEARLY_ALL = 0.6  # of the gain: a season that gives this much is not a mere harmonic of its multiple


def find(target: np.ndarray, starts: np.ndarray, ends: np.ndarray, step: Step) -> list[int]:
    """None, one or two, the shorter first. The calendar's stand unless others forecast much better."""
    calendar, longest = of_calendar(step), int((ends - starts).max())
    chosen = thinned(np.flatnonzero(2 * (ends - starts) >= np.median(ends - starts)), _MOST_SERIES)
    series = [target[max(starts[s], ends[s] - _MOST_STEPS) : ends[s]] for s in chosen]
    series = [_bridged(values) for values in series if len(np.unique(values[~np.isnan(values)])) > 1]
    found = calendar
    if series and (most := min(max(map(len, series)) // 3, LONGEST)) >= 2:
        candidates = sorted({m for m in (*calendar, *_COMMON, *_peaks(series, most)) if m <= most})
        errors = _errors(series, candidates)
        best = min(errors, key=errors.__getitem__)
        to_beat = min(errors.get(m, errors[1]) for m in (1, *calendar))
        worth = _WORTH_MORE_THAN_THE_CALENDAR if calendar else _WORTH
        if errors[best] < worth ** (1 + _FEW_STEPS / sum(map(len, series))) * to_beat:
            enough = errors[1] - _NEARLY_ALL * (errors[1] - errors[best])
            short = min(m for m in candidates if best % m == 0 and errors[m] <= enough)
            found = [short, best] if errors[best] < _WORTH * errors[short] else [short]
            if short in _DAYS and not calendar:
                found = [short, 7 * short]
    return found[:1] + [season for season in found[1:] if 3 * season <= longest]


def of_calendar(step: Step) -> list[int]:
    if step.unit == "weekdays":
        return [days] if (days := step.weekdays.count("1")) > 1 else []
    seconds = step.seconds or np.inf
    cycles = (YEAR,) if seconds >= WEEK else (DAY, WEEK)
    lengths = [cycle / seconds for cycle in cycles]
    return [round(m) for m in lengths if 1.5 < m <= LONGEST and (seconds >= WEEK or m % 1 == 0)]


def _bridged(values: np.ndarray) -> np.ndarray:
    """In units of the mean absolute change."""
    known = np.flatnonzero(~np.isnan(values))
    values = np.interp(np.arange(known[0], known[-1] + 1), known, values[known])
    return (values - values[-1]) / np.abs(np.diff(values)).mean()


def _peaks(series: list[np.ndarray], most: int) -> list[int]:
    """The lags at which the values' autocorrelation, or their changes', rises most above an earlier dip."""
    peaks = []
    for order in 0, 1:
        mean = np.mean([_autocorrelation(np.diff(values, order), most + 2) for values in series], 0)
        lags = np.arange(2, most + 1)
        lags = lags[(mean[lags] > mean[lags - 1]) & (mean[lags] >= mean[lags + 1])]
        rises = (
            mean[lags] - np.array([mean[lag // 2 : lag].min() for lag in lags]) if order == 0 else mean[lags]
        )
        peaks += lags[np.argsort(-rises, kind="stable")[:_PEAKS]].tolist()
    return peaks


def _autocorrelation(values: np.ndarray, lags: int) -> np.ndarray:
    steps = np.arange(len(values)) - (len(values) - 1) / 2
    values = values - values.mean() - steps * (steps @ values) / max(steps @ steps, 1)
    sums = np.fft.irfft(np.abs(np.fft.rfft(values, 2 * max(len(values), lags))) ** 2)[:lags]
    return sums / max(sums[0], 1e-9)


def _errors(series: list[np.ndarray], candidates: list[int]) -> dict[int, float]:
    """Of exponential smoothing with each season, and with none as 1, on the series' second halves."""
    values, lengths = np.concatenate(series), np.array(list(map(len, series)))
    ends = lengths.cumsum()
    owners, origins = ranges(ends - lengths // 2, ends)
    chosen = thinned(np.arange(len(origins)), _MOST_WINDOWS)
    origins, start, end = (
        origins[chosen, None],
        (ends - lengths)[owners[chosen], None],
        ends[owners[chosen], None],
    )
    ahead = origins + np.arange(_HORIZON)
    changes = values.take(ahead, mode="clip") - values[origins - 1]
    trend, length, errors = Trend(STEPS, _HORIZON), torch.tensor(origins - start).float(), {}
    for season in 1, *candidates:
        steps = np.maximum(origins + np.arange(-max(STEPS, 6 * season), 0), start)
        window = torch.tensor(values[steps] - values[origins - 1]).float()
        if season == 1:
            forecasts = trend(window, length)
        else:
            forecasts = Seasonal(season, window.shape[1], _HORIZON)(window, length, None, trend)
        errors[season] = float(np.abs(forecasts.numpy() - changes)[ahead < end].mean()) + 1e-3
    return errors
