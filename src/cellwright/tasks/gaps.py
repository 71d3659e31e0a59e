"""Fills the gaps of series, shaped (time, batch, channels) with NaN for a missing value."""

import torch
from torch import Tensor, nn

from cellwright.scanning import scan


class _Latest(nn.Module):
    def forward(self, step: Tensor, latest: Tensor) -> Tensor:
        return step.where(step >= 0, latest)


def _nearest(values: Tensor, later: bool) -> tuple[Tensor, Tensor]:
    """The step and value of the nearest known one, at each step or to one side. Without one, -1 and NaN."""
    steps = torch.arange(values.shape[0]).float()[:, None, None].where(~values.isnan(), -1.0)
    found = scan(_Latest(), steps, torch.full_like(steps[0], -1), reverse=later)[0].long()
    return found, values.gather(0, found.clamp(min=0)).where(found >= 0, torch.nan)


def held(values: Tensor) -> Tensor:
    """A gap holds the last value before it."""
    return _nearest(values, later=False)[1]


def bridged(values: Tensor) -> Tensor:
    """As `numpy.interp`: a straight line through each gap, and the nearest value at either end."""
    (start, before), (end, after) = _nearest(values, later=False), _nearest(values, later=True)
    share = (torch.arange(values.shape[0])[:, None, None] - start).to(values) / (end - start).clamp(min=1)
    line = before + (after - before) * share
    return line.where(start >= 0, after).where(end >= 0, before)
