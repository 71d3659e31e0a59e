"""The linear path: a ridge regression, in the form that best forecasts unseen training data."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.windows import Windows, thinned

_MOST_LAGS, _MOST_COVARIATE_TERMS = 768, 192
_MOST_NUMBERS, _MOST_WINDOWS, _WINDOWS_FOR_CHOICE = 1 << 23, 16_384, 2048
_PENALTIES = 1e2, 1.0, 0.1, 1e-2, 1e-3, 1e-5
_FOLD_EDGES = 0.5, 0.67, 0.83, 1.0
_WORTH = 0.98  # a form with more terms must bring the error down to this share
_WORTH_A_CYCLE = 0.995  # whose terms are few, and cannot leave the range that training saw
_CALENDAR_SCALE = 3.0  # its few terms need less of the penalty than the many lags
_HUBER = 1.5  # mean errors, beyond which an error counts no more
_ROUNDS = 6
_TINY = 1e-5  # of the target's deviation; float32 resolves little more


class Terms(NamedTuple):
    """What the regression may read: recent targets, recent rows of other columns, the calendar, and 1."""

    lags: int
    covariates: int
    covariate_lags: int
    cycles: list[int]  # the terms of each of the calendar's

    @classmethod
    def of(cls, features: Features, window: int, horizon: int) -> "Terms":
        depth = min(window, max(horizon, 8), _MOST_COVARIATE_TERMS // max(features.covariates, 1))
        return cls(
            min(window, _MOST_LAGS), features.covariates, depth, [2 * len(each) for each in features.cycles]
        )

    @property
    def calendar(self) -> int:
        return sum(self.cycles)

    @property
    def size(self) -> int:
        return self.lags + self.covariates * self.covariate_lags + self.calendar + 1

    def design(self, x: torch.Tensor) -> torch.Tensor:
        """(window, batch, channels) to (batch, size)."""
        steps, batch, width = x.shape
        recent = x[steps - self.covariate_lags :, :, 1 : 1 + self.covariates].transpose(0, 1).flatten(1)
        return torch.cat(
            [x[-self.lags :, :, 0].T, recent, x[-1, :, width - self.calendar :], x.new_ones(batch, 1)], 1
        )


class Form(NamedTuple):
    anchor: str  # the window's "last" or "mean" value, to which a heavy penalty shrinks the forecast
    drift: bool = False
    level: bool = False  # the anchor is a term too, so that forecasts can return to the series' mean
    cycles: tuple[int, ...] = ()
    covariate_lags: int = 0


class Fit(NamedTuple):
    """In units of the target's deviation."""

    steady: bool  # the series returns to its mean
    spread: float  # the usual deviation within a window
    error: float  # the mean absolute error


def fit(windows: Windows, terms: Terms) -> tuple[np.ndarray, Fit]:
    """Weights (terms, horizon) for `terms.design`."""
    origins = thinned(windows.origins(), min(_MOST_WINDOWS, _MOST_NUMBERS // (terms.size + windows.horizon)))
    design = torch.cat([terms.design(windows.inputs(block)) for block in windows.in_blocks(origins)])
    x, y = design.double().numpy(), windows.scale.standard(windows.truth(origins))
    spread = max(float(np.sqrt(x[:, : terms.lags].var(1).mean())), _TINY) if terms.lags > 1 else 1.0
    few = thinned(np.arange(len(x)), max(_WINDOWS_FOR_CHOICE, 4 * terms.size))
    form, penalty = _choose(x[few], y[few], origins[few], terms, spread)

    problem = _Problem(form, terms, spread)
    features, changes = problem.pose(x, y)
    inverse = problem.inverse(features.T @ features, penalty * len(x))
    weights = _refined(features, changes, inverse, robust=True)
    error = max(float(np.nanmean(np.abs(changes - features @ weights))), _TINY)
    return problem.anchor[:, None] + problem.basis @ weights, Fit(form.level, spread, error)


def _choose(
    x: np.ndarray, y: np.ndarray, origins: np.ndarray, terms: Terms, spread: float
) -> tuple[Form, float]:
    folds = []
    for start, end in pairwise(round(edge * len(x)) for edge in _FOLD_EDGES):
        if 0 < start < end:  # as far as the data allows, no target of a fold has been fitted
            apart = int(np.searchsorted(origins, origins[start] - y.shape[1], "right"))
            folds.append((slice(max(apart, start * 2 // 3, 1)), slice(start, end)))
    best, penalty, least = Form("last"), _PENALTIES[0], np.inf

    def consider(form: Form, worth: float = _WORTH) -> None:
        nonlocal best, penalty, least
        errors = _Problem(form, terms, spread).errors(x, y, folds)
        if errors.min() < worth * least:
            best, penalty, least = form, _PENALTIES[errors.argmin()], errors.min()

    consider(Form("last"))
    consider(Form("mean"), 1)
    consider(best._replace(drift=True))
    for anchor in "last", "mean":
        consider(Form(anchor, drift=True, level=True), 1 if best.level else _WORTH)
    for cycle in range(len(terms.cycles)):
        consider(best._replace(cycles=(*best.cycles, cycle)), _WORTH_A_CYCLE)
    if terms.covariates and terms.covariate_lags:
        for depth in sorted({1, terms.covariate_lags}):
            consider(best._replace(covariate_lags=depth, drift=True))
    return best, penalty


class _Problem:
    """One form's regression: the change from the anchor, on combinations of the terms."""

    def __init__(self, form: Form, terms: Terms, spread: float) -> None:
        each, lags = np.eye(terms.size), terms.lags
        self.anchor = each[lags - 1] if form.anchor == "last" else each[:lags].mean(0)
        calendar = terms.size - 1 - terms.calendar
        cycles = np.split(each[calendar:-1], np.cumsum(terms.cycles, dtype=int))
        penalised = [
            (each[:lags] - self.anchor) / spread,
            each[calendar - form.covariate_lags * terms.covariates : calendar],
            *(cycles[cycle] * _CALENDAR_SCALE for cycle in form.cycles),
        ]
        free = [each[-1:]] * form.drift + [self.anchor[None]] * form.level
        self.basis = np.concatenate(penalised + free).T
        self._is_penalised = np.arange(self.basis.shape[1]) < sum(map(len, penalised))

    def pose(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x @ self.basis, y - (x @ self.anchor)[:, None]

    def inverse(self, gram: np.ndarray, penalty: float) -> np.ndarray:
        return np.linalg.inv(gram + np.diag(np.where(self._is_penalised, penalty, 1e-6)))

    def errors(self, x: np.ndarray, y: np.ndarray, folds: list[tuple[slice, slice]]) -> np.ndarray:
        """The summed absolute error under each penalty."""
        features, changes = self.pose(x, y)
        errors = np.zeros(len(_PENALTIES))
        for fitted, scored in folds:
            seen, targets = features[fitted], changes[fitted]
            gram, has_gaps = seen.T @ seen, np.isnan(targets).any()
            moments = seen.T @ targets
            for index, penalty in enumerate(_PENALTIES):
                inverse = self.inverse(gram, penalty * len(seen))
                weights = _refined(seen, targets, inverse) if has_gaps else inverse @ moments
                errors[index] += np.nansum(np.abs(changes[scored] - features[scored] @ weights))
        return errors


def _refined(x: np.ndarray, y: np.ndarray, inverse: np.ndarray, robust: bool = False) -> np.ndarray:
    """Each round refits to its own forecasts plus their errors, where a missing target has no error.

    This tends to the fit on the known targets alone, with one inverse for all steps of the horizon. With
    `robust`, large errors are cut short, which gives Huber's fit.
    """
    known, y = ~np.isnan(y), np.nan_to_num(y)
    weights = inverse @ (x.T @ y)
    for _ in range(_ROUNDS):
        forecasts = x @ weights
        errors = (y - forecasts) * known
        if robust:
            limit = _HUBER * np.abs(errors).sum(0) / np.maximum(known.sum(0), 1)
            errors = errors.clip(-limit, limit)
        weights = inverse @ (x.T @ (forecasts + errors))
    return weights
