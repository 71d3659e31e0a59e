"""Fills the gaps of series, shaped (time, batch, ...) with NaN for a missing value."""

import torch
from torch import Tensor, nn

from cellwright.scanning import scan


def held(values: Tensor) -> Tensor:
    """A gap holds the last value before it. One at the start stays NaN."""
    if _has_no_gaps(values):
        return values
    return values.gather(0, _last_known(values))


def bridged(values: Tensor) -> Tensor:
    """As `numpy.interp`: a straight line through each gap, and the nearest value at either end."""
    if _has_no_gaps(values):
        return values
    start, end = _last_known(values), values.shape[0] - 1 - _last_known(values.flip(0)).flip(0)
    before, after = values.gather(0, start), values.gather(0, end)
    line = before + (after - before) * (
        (_steps(values) - start).to(values.dtype) / (end - start).clamp(min=1)
    )
    return line.where(~before.isnan(), after).where(~after.isnan(), before)


def _has_no_gaps(values: Tensor) -> bool:
    return not torch.compiler.is_exporting() and not values.sum().isnan()


def _steps(values: Tensor) -> Tensor:
    return torch.arange(values.shape[0], device=values.device).view(-1, *[1] * (values.ndim - 1))


class _RunningMaximum(nn.Module):
    def forward(self, step: Tensor, greatest: Tensor) -> Tensor:
        return step.maximum(greatest)


def _last_known(values: Tensor) -> Tensor:
    """For each step, the latest one up to it that has a value, or else 0."""
    steps = _steps(values) * ~values.isnan()
    if torch.compiler.is_exporting():  # ONNX has no running maximum
        rows = steps.float().reshape(values.shape[0], values.shape[1], -1)
        return scan(_RunningMaximum(), rows, torch.zeros_like(rows[0]))[0].long().reshape(values.shape)
    return steps.cummax(0).values
