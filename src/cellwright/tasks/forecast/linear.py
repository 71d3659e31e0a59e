"""The baseline's linear member: a ridge regression, in the form that best forecasts unseen training data."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellwright.tasks.forecast.features import Features, Window

_MOST_LAGS, _MOST_COVARIATE_TERMS = 768, 192
_PENALTIES = np.array([1e2, 1.0, 0.1, 1e-2, 1e-3, 1e-5])
_FOLD_EDGES = 0.35, 0.55, 0.75, 1.0
_WORTH = 0.98  # a form with more terms must bring the error down to this share
_WORTH_A_CYCLE = 0.995  # whose terms are few, and cannot leave the range that training saw
_SURE = 2.0  # standard errors, by which a form must gain
_STEPS_A_LAG = 16
_CALENDAR_SCALE = 3.0  # its few terms need less of the penalty than the many lags
_HUBER = 1.5  # mean errors, beyond which an error counts no more
_ROUNDS = 6

Fold = tuple[slice, slice]  # the rows that are fitted, and the later ones that are forecast


class Terms(NamedTuple):
    """What the regression may read: recent targets, recent rows of other columns, the calendar, and 1."""

    lags: int
    season: int
    covariates: int
    covariate_lags: int
    cycles: list[int]  # the terms of each of the calendar's

    @classmethod
    def of(cls, features: Features) -> "Terms":
        covariates = len(features.channels(features.varying))
        depth = min(features.window, max(features.horizon, 8), _MOST_COVARIATE_TERMS // max(covariates, 1))
        cycles = [2 * len(each) for each in features.cycles]
        return cls(min(features.window, _MOST_LAGS), features.season, covariates, depth, cycles)

    @property
    def size(self) -> int:
        return self.lags + self.covariates * self.covariate_lags + sum(self.cycles) + 1

    def design(self, values: Tensor, window: Window) -> Tensor:
        """(batch, size)."""
        parts = [values[:, -self.lags :]]
        if self.covariates and self.covariate_lags:
            parts.append(window.past[:, -self.covariate_lags :].flatten(1))
        if self.cycles:
            parts.append(window.calendar[:, 0])
        return torch.cat([*parts, torch.ones_like(window.length)], 1)


class Form(NamedTuple):
    lags: int
    to_mean: bool = False  # a heavy penalty shrinks the forecast to the window's mean, not to the prior
    drift: bool = False
    cycles: tuple[int, ...] = ()
    covariate_lags: int = 0


def folds_of(positions: np.ndarray, horizon: int) -> list[Fold]:
    """For rows in the order of time. As far as the data allows, no target of a fold has been fitted."""
    folds = []
    for start, end in pairwise(round(edge * len(positions)) for edge in _FOLD_EDGES):
        if 0 < start < end:
            apart = int(np.searchsorted(positions, positions[start] - horizon, "right"))
            folds.append((slice(max(apart, start // 2, 1)), slice(start, end)))
    return folds


class Regression:
    """Of `y` (rows, horizon), with NaN in gaps, on the rows `x` of `terms.design`."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        terms: Terms,
        prior: np.ndarray,
        folds: list[Fold],
        stretches: np.ndarray,
        steps: int,
    ) -> None:
        """Chooses the form. `stretches` groups rows whose errors go together; `steps` is the data's size."""
        self.terms, self.prior = terms, prior
        self.spread = max(float(np.sqrt(np.median(x[:, : terms.lags].var(1)))), 1.0)
        self.form, self.penalty = Form(0), _PENALTIES[0]
        least = self._errors(self.form, x, y, folds)[0]

        def consider(form: Form, worth: float = _WORTH) -> None:
            nonlocal least
            errors = self._errors(form, x, y, folds)
            best = errors.sum(1).argmin()
            gains = np.bincount(stretches, least - errors[best])
            if gains.sum() > max((1 - worth) * least.sum(), _SURE * np.linalg.norm(gains - gains.mean())):
                self.form, self.penalty, least = form, _PENALTIES[best], errors[best]

        consider(Form(0, drift=True))
        # A random walk seems to have a long cycle or two, so a lag must fit into the data many times.
        for lags in sorted(
            {min(lags, terms.lags) for lags in (4, 2 * terms.season + 2, steps // _STEPS_A_LAG)}
        ):
            consider(self.form._replace(lags=lags))
        consider(self.form._replace(to_mean=True))
        consider(self.form._replace(drift=not self.form.drift))
        for cycle in range(len(terms.cycles)):
            consider(self.form._replace(cycles=(*self.form.cycles, cycle)), _WORTH_A_CYCLE)
        if terms.covariates and terms.covariate_lags:
            for depth in sorted({1, terms.covariate_lags}):
                consider(self.form._replace(covariate_lags=depth, drift=True))

    def weights(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(terms, horizon), fitted to these rows."""
        anchor, basis = self._anchor_and_basis(self.form)
        features = x @ basis
        inverse = np.linalg.inv(features.T @ features + self.penalty * len(x) * np.eye(basis.shape[1]))
        return anchor + basis @ refined(features, y - x @ anchor, inverse, robust=True)

    def _anchor_and_basis(self, form: Form) -> tuple[np.ndarray, np.ndarray]:
        """A form regresses the change from its anchor on combinations of the terms."""
        terms, each = self.terms, np.eye(self.terms.size)
        lags, calendar = each[: terms.lags], terms.size - 1 - sum(terms.cycles)
        mean = lags.mean(0) * form.to_mean
        cycles = np.split(each[calendar:-1], np.cumsum(terms.cycles, dtype=int))
        basis = [
            (lags - mean)[terms.lags - form.lags :] / self.spread,
            each[calendar - form.covariate_lags * terms.covariates : calendar],
            *(cycles[cycle] * _CALENDAR_SCALE for cycle in form.cycles),
            *[1e3 * each[-1:]] * form.drift,  # so large that the penalty does not matter
        ]
        return mean[:, None] if form.to_mean else self.prior, np.concatenate(basis).T

    def _errors(self, form: Form, x: np.ndarray, y: np.ndarray, folds: list[Fold]) -> np.ndarray:
        """(penalties, rows): the summed absolute errors, which are 0 for rows that no fold forecasts."""
        anchor, basis = self._anchor_and_basis(form)
        features, changes, errors = x @ basis, y - x @ anchor, np.zeros((len(_PENALTIES), len(x)))
        for fitted, scored in folds:
            seen, targets = features[fitted], changes[fitted]
            # One rotation makes the problem diagonal for every penalty.
            variances, rotation = np.linalg.eigh(seen.T @ seen)
            known = ~np.isnan(targets)
            moments = rotation.T @ (seen.T @ np.where(known, targets, 0)) / known.mean(0).clip(1e-3)
            later = features[scored] @ rotation
            for index, penalty in enumerate(_PENALTIES):
                weights = moments / (variances[:, None] + penalty * len(seen))
                if known.mean() < 0.999:
                    inverse = (rotation / (variances + penalty * len(seen))) @ rotation.T
                    weights = rotation.T @ refined(seen, targets, inverse)
                errors[index, scored] = np.nansum(np.abs(changes[scored] - later @ weights), 1)
        return errors


def refined(x: np.ndarray, y: np.ndarray, inverse: np.ndarray, robust: bool = False) -> np.ndarray:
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
