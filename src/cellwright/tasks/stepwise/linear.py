"""What is fitted before training: how far each sensor drifts, and linear models on each row."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cellwright.tasks.targets import Target

_STRETCHES = 5  # the fewest over which a sensor's level is compared
_HARMLESS_DRIFT = 0.2  # in deviations; a smaller one is as likely to be the weather or the season
_MOST_ITERATIONS = 150
_SMALL_GRADIENT = 1e-5


def drifts(values: np.ndarray, series: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each scaled column, how much its level differs between series, or between stretches of time.

    Only what the target does not explain counts, so rows are compared with others of their `strata`.
    """
    frame = pd.DataFrame(values)
    is_fixed = ~(np.diff(values, axis=0)[np.diff(series) == 0] != 0).any(0)
    stretches = series
    if len(np.unique(series)) < _STRETCHES:
        stretches = np.arange(len(values)) * _STRETCHES // len(values)
    unexplained = (frame - frame.groupby(strata).transform("mean")).groupby(stretches)
    by_chance = unexplained.var().div(unexplained.size(), axis=0).mean().fillna(0)
    variances = (unexplained.mean().var(ddof=0) - by_chance).to_numpy(np.float64) - _HARMLESS_DRIFT**2
    return np.sqrt(variances.clip(min=0)) * ~is_fixed


def linear_models(x: Tensor, truth: Tensor, drift: Tensor, target: Target) -> Tensor:
    """One for the rows as they are, and one for rows with random offsets of the size of their `drift`."""
    plain = drifted = fit_linear(x, truth, target)
    if drift.any():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        drifted = fit_linear(x + drift * noise, truth, target)
    return torch.stack([plain, drifted])


@torch.enable_grad()
def fit_linear(x: Tensor, truth: Tensor, target: Target) -> Tensor:
    """Ridge or logistic regression, as the target's loss makes it. The last row of the result is the bias.

    It descends the gradient in whitened coordinates, with Barzilai and Borwein's step sizes, so least squares
    takes a single step. torch.optim.LBFGS would import Dynamo, which takes longer than the whole fit.
    """
    rows = torch.cat([x.double(), torch.ones(len(x), 1)], 1)
    penalty = torch.cat([torch.full((x.shape[1],), 0.5 / len(x)), torch.zeros(1)]).double()
    factor = torch.linalg.cholesky(rows.T @ rows / len(x) + penalty.diag())
    whitening = torch.linalg.inv(factor).T
    white = (rows @ whitening).float()

    def loss_and_gradient(point: Tensor) -> tuple[float, Tensor]:
        point = point.detach().requires_grad_()
        loss = target.losses(white @ point.float(), truth).mean()
        loss = loss + penalty @ (whitening @ point).square().sum(1)
        return loss.item(), torch.autograd.grad(loss, point)[0]

    best = point = torch.zeros(rows.shape[1], target.width, dtype=torch.float64)
    (least, gradient), rate = loss_and_gradient(point), 0.5
    for _ in range(_MOST_ITERATIONS):
        point, before = point - rate * gradient, gradient
        loss, gradient = loss_and_gradient(point)
        if loss < least:
            least, best = loss, point
        change = before - gradient
        if gradient.norm() < _SMALL_GRADIENT or not change.any():
            break
        rate *= abs(float((before * change).sum() / change.square().sum()))
    return (whitening @ best).float()
