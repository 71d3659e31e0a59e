"""Exponential smoothing that is fitted anew to each window, by matrix products alone.

A window is (batch, steps), relative to its last value. `length` (batch, 1) counts its real steps, at the end.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

STEPS = 160  # from which the level and trend are found

_SMOOTHING = 0.0, 0.12, 0.33, 0.65, 1.0  # the share of an error by which the level moves
# A trend's damping, its variance beside the noise's, and its prior probability. Undamped, it is a drift.
_TRENDS = (
    (0.0, 0.0, 6.0),
    (1.0, 0.02, 2.0),
    (1.0, 3.0, 1.0),
    (0.995, 0.5, 1.0),
    (0.99, 8.0, 1.0),
    (0.8, 2.0, 1.0),
)
_PURE_ODDS = 4.0  # of a level that follows every error or none, against each share between
_RETURNS = 0.4, 0.7, 0.9  # the autocorrelations of series that return to their mean
_DISCOUNTS = 1.0, 0.8, 0.5  # by which each season counts less than the next
_INDEPENDENCE = 0.7  # what a step is worth as evidence, since its neighbours err with it
_NO_PATTERN = 3.0  # the log prior odds that there is none, against each form
_JUMP = 5.5  # times the mean size of a change
_ODD = 4.0  # times what is typical between neighbouring seasons
_TINY = 1e-6


class Trend(nn.Module):
    """The mean forecast of several models of level and trend, weighted by their posterior probabilities.

    Each is a stationary Gaussian process of the changes from step to step, as simple and damped exponential
    smoothing are. Such a process looks the same backwards, so the changes are whitened from the newest to the
    oldest: a short series then only lacks the last terms of each sum, and there is no initial state to fit.
    """

    whitening: Tensor
    forecasting: Tensor
    responses: Tensor  # each model's forecast of the changes that follow a change of 1
    log_scales: Tensor
    log_priors: Tensor

    def __init__(self, window: int, horizon: int) -> None:
        super().__init__()
        self.changes = max(min(window, STEPS) - 1, 1)
        names = "whitening", "forecasting", "responses", "log_scales", "log_priors"
        for name, matrix in zip(names, _matrices(self.changes, horizon), strict=True):
            rounded = torch.tensor(matrix.round(12), dtype=torch.float32)  # denormal numbers are slow
            self.register_buffer(name, rounded, persistent=False)

    def forward(self, values: Tensor, length: Tensor) -> Tensor:
        """(batch, horizon)."""
        recent = values[:, -self.changes - 1 :]
        changes = recent[:, 1:] - recent[:, :-1] if values.shape[1] > 1 else 0 * recent
        real = (torch.arange(self.changes, 0, -1, device=values.device) < length).float()
        count = real.sum(1, keepdim=True).clamp(min=1)
        changes, newest = _without_jumps(changes, real, count)
        # In place, as this is by far the largest tensor.
        errors = (changes @ self.whitening).unflatten(1, (-1, self.changes)).mul_(real[:, None])
        misfit = (torch.linalg.vector_norm(errors, dim=2).square() + _TINY).log()
        weights = (self.log_priors - real @ self.log_scales - count / 2 * misfit).softmax(1) + 1e-12
        # A jump at the last step may last or not. Each model treats it as it would any error.
        ahead = errors.mul_(weights[..., None]).flatten(1) @ self.forecasting
        ahead = ahead + newest * (weights @ self.responses)
        return values[:, -1:] + ahead * ((count - 1) / 2).clamp(max=1)  # two or three values show no trend


def _without_jumps(changes: Tensor, real: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Outliers and shifts of level say nothing of the usual noise. Also returns the jump at the last step."""
    usual = (changes * real).sum(1, keepdim=True) / count
    own = (changes - usual) * real
    limit = _JUMP * own.abs().sum(1, keepdim=True) / count
    following = functional.pad(own[:, 1:], (0, 1))
    outliers = torch.where(
        (own.abs() > limit) & ((own + following).abs() < own.abs() / 2), (own - following) / 2, 0.0
    )
    own = own - outliers + functional.pad(outliers[:, :-1], (1, 0))
    shifts = torch.where(own.abs() > limit, own, 0.0)
    return own - shifts + usual, shifts[:, -1:]


@lru_cache(2)
def _matrices(changes: int, horizon: int) -> tuple[np.ndarray, ...]:
    lags = np.arange(changes + horizon)
    models = [
        (
            (1 + (1 - a) ** 2) * (lags == 0) - (1 - a) * (lags == 1) + variance * damping**lags,
            prior * (_PURE_ODDS if a in (0, 1) else 1),
        )
        for a in _SMOOTHING
        for damping, variance, prior in _TRENDS
    ]
    models += [(2 * r**lags - r ** np.abs(lags - 1) - r ** (lags + 1), 3.0) for r in _RETURNS]
    covariances, priors = map(np.array, zip(*models, strict=True))
    ages = np.arange(changes)
    factors = np.linalg.cholesky(covariances[:, np.abs(ages[:, None] - ages)])
    whitening = np.linalg.inv(factors)
    forecasting = (whitening @ covariances[:, ages[:, None] + np.arange(1, horizon + 1)]).cumsum(2)
    log_scales = np.log(np.diagonal(factors, axis1=1, axis2=2))
    # From here on the oldest step comes first, as in a window.
    return (
        whitening[:, ::-1, ::-1].reshape(-1, changes).T.copy(),
        forecasting[:, ::-1].reshape(-1, horizon).copy(),
        np.einsum("mi,mih->mh", whitening[:, :, 0], forecasting),
        log_scales[:, ::-1].T.copy(),
        np.log(priors),
    )


class Seasonal(nn.Module):
    """Takes a seasonal pattern out, forecasts the rest, and puts the pattern back.

    The pattern is added or multiplies, and changes slowly or fast. Each of these forms is weighted, and
    shrunk towards no pattern, by how well it tells each season of the window from the others.
    """

    nearness: Tensor

    def __init__(self, season: int, window: int, horizon: int) -> None:
        super().__init__()
        self.season, self.count, self.horizon = season, min(window // season, 24), horizon
        apart = (torch.arange(self.count)[:, None] - torch.arange(self.count)).abs()
        self.register_buffer("nearness", torch.tensor(_DISCOUNTS)[:, None, None] ** apart, persistent=False)

    def forward(self, values: Tensor, length: Tensor, level: Tensor | None, trend: Trend) -> Tensor:
        """(batch, horizon). `level` is the last value's height above zero; without it, patterns are added."""
        season, count, device = self.season, self.count, values.device
        seasons = values[:, -count * season :].unflatten(1, (count, season))
        whole = (torch.arange(count, 0, -1, device=device) * season <= length).float()
        means = seasons.mean(2)
        rises, pairs = (means[:, 1:] - means[:, :-1]) * whole[:, :-1], whole[:, :-1]
        steepest = _ODD * _geometric_mean(rises.abs(), pairs)  # a shift of level is no slope
        slopes = _on_either_side(rises.minimum(steepest).maximum(-steepest)) / _on_either_side(pairs).clamp(
            min=1
        )
        ramp = (torch.arange(season, device=device) - (season - 1) / 2) / season
        patterns = (seasons - means[..., None] - slopes[..., None] * ramp) * whole[..., None]
        worth = whole * _ordinariness(patterns, pairs)
        total = (patterns.square().sum(2) * worth).sum(1)[:, None, None] + _TINY
        patterns = patterns * worth[..., None]

        # Sizes are (batch, form, season of the window), as a multiple of the last season's.
        level = torch.full_like(length, -1.0) if level is None else level
        heights = means + level
        is_positive = (values.amin(1, keepdim=True) + level > -1e-3) & (heights[:, -1:] > 1e-3)
        height = torch.where(is_positive, heights[:, -1:], 1.0)
        growth = torch.where(is_positive, (heights / height).clamp(0.05, 20.0), 1.0)
        sizes = torch.stack([torch.ones_like(growth), growth], 1)

        def factors(nearness: Tensor) -> Tensor:
            """(batch, form, discount, season): from a discounted sum of patterns to a season's estimate."""
            sums = ((sizes * worth[:, None]) @ nearness.flatten(0, 1).T).unflatten(2, (-1, count))
            return sizes[:, :, None] / sums.clamp(min=_TINY) * (sums > 0)

        # Each season is estimated from the others, and the patterns' products give the errors.
        others = self.nearness * (1 - torch.eye(count, device=device))
        products = patterns @ patterns.transpose(1, 2)
        left_out = factors(others)
        fits = (left_out * (others * products[:, None]).sum(3)[:, None]).sum(3)
        squares = ((products @ others.flatten(0, 1).T) * others.flatten(0, 1).T).sum(1)
        norms = (left_out.square() * worth[:, None, None] * squares.unflatten(1, (1, -1, count))).sum(3)
        shares = (fits / (norms + _TINY)).clamp(0.0, 1.0)
        misfit = ((total - 2 * shares * fits + shares**2 * norms) / total).clamp(min=1e-4).log()
        seen = whole.sum(1)[:, None, None]
        evidence = -seen * min(season - 1, 12) * _INDEPENDENCE / 2 * misfit
        weights = (
            functional.pad(evidence.flatten(1), (1, 0), value=_NO_PATTERN).softmax(1)[:, 1:].view_as(misfit)
        )
        # An estimate from all the seasons deserves more trust than one that leaves a season out.
        weights = weights * shares * seen / (seen - 1 + shares).clamp(min=_TINY)
        mixed = (factors(self.nearness) * weights[..., None]).sum(1)
        fitted = (mixed[..., None] * self.nearness).sum(1) @ patterns

        adjusted = (seasons - fitted).flatten(1)
        if (lacking := trend.changes + 1 - count * season) > 0:
            adjusted = functional.pad(adjusted, (lacking, 0))
        rest = trend(adjusted, length.clamp(max=count * season))
        multiplied = weights[:, 1].sum(1, keepdim=True) / weights.sum((1, 2))[:, None].clamp(min=_TINY)
        phases = torch.arange(self.horizon, device=device) % season
        before = (height + slopes[:, -1:] * ramp[phases]).maximum(height / 2)
        later = torch.where(is_positive, ((rest + level) / before).clamp(0.0, 5.0), 1.0)
        return rest + fitted[:, -1, phases] * (1 + multiplied * (later - 1))


def _ordinariness(patterns: Tensor, pairs: Tensor) -> Tensor:
    """1, or less for a season that is far from both its neighbours, as a jump within it makes it."""
    distances = (patterns[:, 1:] - patterns[:, :-1]).square().sum(2)
    before, after = torch.cat([distances[:, :1], distances], 1), torch.cat([distances, distances[:, -1:]], 1)
    return (_ODD * _geometric_mean(distances, pairs) / (before.minimum(after) + _TINY)).clamp(max=1).square()


def _geometric_mean(values: Tensor, counted: Tensor) -> Tensor:
    """A typical size, which a few large values hardly move."""
    total = ((values + 1e-2).log() * counted).sum(1, keepdim=True)
    return (total / counted.sum(1, keepdim=True).clamp(min=1)).exp()


def _on_either_side(values: Tensor) -> Tensor:
    """Sums the values between neighbours, for each of those neighbours."""
    return functional.pad(values, (1, 0)) + functional.pad(values, (0, 1))
