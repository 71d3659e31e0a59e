"""Fits the baseline by forecasting later parts of the training data from earlier ones."""

from itertools import combinations_with_replacement

import numpy as np
import torch

from cellwright.tasks.forecast.baseline import LEVELS, Baseline
from cellwright.tasks.forecast.linear import Regression, folds_of
from cellwright.tasks.forecast.windows import Windows, thinned

_MOST_NUMBERS, _MOST_FITTED, _MOST_COMPARED = 1 << 23, 16_384, 2048
_MOST_ERRORS, _MOST_STEPS = 1 << 16, 500  # by which each mixture is judged; of those, in one window
_PARTS, _RESAMPLES = 4, 64
_PRIOR_STRETCHES = 0.7  # the pull towards the prior mixture, as the error of so many stretches
_LINEAR_STRETCHES = 1.0  # and away from the linear member, whose form was chosen on the same stretches
_WILD = 20.0  # mean errors; such outliers are cut short
_NOISE = 3.0  # the squared t statistic below which a known column is taken to have no effect


@torch.no_grad()
def fit(baseline: Baseline, windows: Windows, origins: np.ndarray) -> None:
    """`baseline` is on the CPU."""
    horizon, terms = baseline.horizon, baseline.terms
    left = windows.ends[windows.series(origins - 1)] - origins
    if 2 * np.sum(left >= horizon) > len(origins):
        origins = origins[left >= horizon]
    origins = thinned(origins, min(_MOST_FITTED, _MOST_NUMBERS // (terms.size + horizon)))
    positions = origins - windows.ends[windows.series(origins - 1)]
    order = np.argsort(positions, kind="stable")
    origins, positions = origins[order], positions[order]
    if baseline.known and baseline.lags:
        _fit_effects(baseline, windows, origins)

    x, y = _rows(baseline, windows, origins)
    few = thinned(np.arange(len(x)), max(_MOST_COMPARED, 4 * terms.size))
    prior = baseline.prior_linear.double().numpy()
    steps, folds = int((windows.ends - windows.starts).sum()), folds_of(positions[few], horizon)
    regression = Regression(x[few], y[few], terms, prior, folds, windows.stretches(origins[few]), steps)
    folds = folds_of(positions, horizon) or [(slice(None), slice(None))]
    parts = []
    for fitted, scored in folds:
        baseline.linear.copy_(torch.from_numpy(regression.weights(x[fitted], y[fitted])))
        most = max(16, min(_MOST_COMPARED, _MOST_ERRORS // horizon) // len(folds))
        parts += [
            _errors(baseline, windows, block) for block in windows.in_blocks(thinned(origins[scored], most))
        ]
    baseline.linear.copy_(torch.from_numpy(regression.weights(x, y)))

    compared, errors, weights = map(np.concatenate, zip(*parts, strict=True))
    stretches = windows.stretches(compared)
    some = errors[:, :: 1 + horizon // _MOST_STEPS]
    mixture = _mixture(some * weights[..., None], stretches, baseline.prior_mixture.numpy())
    baseline.mixture.copy_(torch.from_numpy(mixture))
    errors = errors @ mixture
    sizes = np.abs(errors).clip(max=_WILD * np.nanmean(np.abs(errors)))
    counts = (~np.isnan(sizes)).sum(0)
    spread = np.maximum.accumulate(np.nansum(sizes, 0) / counts.clip(1)).clip(1e-2)
    # Past the furthest step that short series let us test, errors are taken to grow as a random walk's do.
    spread *= np.sqrt(np.arange(1, horizon + 1) / (np.flatnonzero(counts)[-1] + 1)).clip(1)
    baseline.spread.copy_(torch.from_numpy(spread))
    baseline.quantiles.copy_(quantiles_of(errors / spread, stretches.max() + 1))


def quantiles_of(errors: np.ndarray, stretches: int) -> torch.Tensor:
    """At all `LEVELS`. Few stretches show too little of the errors' range, so it is widened for them."""
    values = np.sort(errors[~np.isnan(errors)])
    quantiles = np.interp(np.linspace(0, len(values) - 1, LEVELS), np.arange(len(values)), values)
    return torch.from_numpy(quantiles * (1 + 1 / stretches)).float()


def _fit_effects(baseline: Baseline, windows: Windows, origins: np.ndarray) -> None:
    """Regresses changes on changes, since the levels of unrelated columns often drift together."""
    rows: list[list[np.ndarray]] = [[] for _ in baseline.lags]
    for block in windows.in_blocks(origins):
        window = windows.cut(block)
        both = torch.cat([window.past[..., baseline.known], window.target[..., None]], 2).double()
        for own, lag in zip(rows, baseline.lags, strict=True):
            seen = window.observed[:, -1] * window.observed[:, -1 - lag] > 0
            own.append((both[:, -1] - both[:, -1 - lag])[seen].numpy())
    least = np.inf
    for which, changes in enumerate(map(np.concatenate, rows)):
        x, y = changes[:, :-1], changes[:, -1]
        if len(x) <= x.shape[1] + 1:
            continue
        gram = x.T @ x
        inverse = np.linalg.inv(gram + 1e-2 * np.eye(len(gram)))
        effects = inverse @ (x.T @ y)
        variance = np.square(y - x @ effects).sum() / (len(x) - x.shape[1])
        doubts = variance * np.diag(inverse @ gram @ inverse)
        if variance < least:
            least, kept = variance, (1 - _NOISE * doubts / (effects**2 + 1e-12)).clip(0)
            baseline.effects.copy_(torch.from_numpy(effects * kept))
            baseline.effect_lag.fill_(which)


def _rows(baseline: Baseline, windows: Windows, origins: np.ndarray) -> tuple[np.ndarray, ...]:
    """The linear member's design and targets."""
    parts = []
    for block in windows.in_blocks(origins):
        window, truth = windows.with_truth(block)
        values, offset = baseline.adjusted(window)
        parts.append(
            (
                baseline.terms.design(values, window).numpy(),
                (truth - offset).numpy(),
                windows.weights(block, window),
            )
        )
    x, y, weights = map(np.concatenate, zip(*parts, strict=True))
    # A window that happens to be calm has a small unit, and would otherwise count far too much.
    weights = weights.clip(max=3)
    return x * weights, y * weights


def _errors(baseline: Baseline, windows: Windows, origins: np.ndarray) -> tuple[np.ndarray, ...]:
    """With the origins before them and their weights after: (origins, horizon, members)."""
    window = windows.cut(origins)
    errors = (
        windows.truth(origins)[..., None] - window.restored(baseline(window)).numpy()
    ) / window.unit.numpy()[:, None]
    return origins, errors, windows.weights(origins, window)


def _mixture(errors: np.ndarray, stretches: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The mean of the best mixtures on resamples of the stretches, which is steadier than the one best."""
    members, count = errors.shape[2], stretches.max() + 1
    shares = np.eye(members)[list(combinations_with_replacement(range(members), _PARTS))].mean(1)
    candidates = np.concatenate([prior[None], shares]).astype(np.float32)
    losses = np.abs(np.nan_to_num(errors).astype(np.float32) @ candidates.T).sum(1)
    resamples = np.random.default_rng(0).exponential(size=(_RESAMPLES, count)).astype(np.float32)
    totals = resamples[:, stretches] @ losses
    shifts = candidates - prior
    handicaps = _PRIOR_STRETCHES * np.abs(shifts).sum(1) / 2 + _LINEAR_STRETCHES * shifts[:, -1].clip(0)
    return candidates[(totals * (1 + handicaps / count)).argmin(1)].mean(0, dtype=float)
