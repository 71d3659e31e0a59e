"""Batch normalisation of padded sequences."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 1e-5


class Affine(NamedTuple):
    centre: Tensor
    scale: Tensor
    shift: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.scale + self.shift


class Moments(NamedTuple):
    """Of several groups of values, with a row for each group."""

    counts: Tensor
    means: Tensor
    variances: Tensor

    def pooled(self) -> Moments:
        """Those of all the groups together."""
        total = self.counts.sum(0)
        shares = self.counts / total.clamp(min=1)
        mean = (shares * self.means).sum(0)
        return Moments(total, mean, (shares * (self.variances + (self.means - mean).square())).sum(0))


class SequenceNorm(nn.Module):
    """Normalises each channel of x, shaped (time, batch, ..., channels), without counting padding.

    With `per_step`, each step has its own statistics in training, so that no step sees a later one.
    The gain, the shift and the running statistics that serve in eval mode are shared by all steps.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, per_step: bool, momentum: float = 0.1, **factory: Any) -> None:
        super().__init__()
        self.per_step, self.momentum = per_step, momentum
        self.weight = nn.Parameter(torch.ones(channels, **factory))
        self.bias = nn.Parameter(torch.zeros(channels, **factory))
        self.register_buffer("running_mean", torch.zeros(channels, **factory))
        self.register_buffer("running_var", torch.ones(channels, **factory))

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """`padding` is true at padded places, and broadcasts to x. The result is zero there."""
        if self.training and (self.per_step or padding is not None or x.numel() <= x.shape[-1]):
            y = self._by_batch_statistics(x, padding)
        else:
            parameters = self.running_mean, self.running_var, self.weight, self.bias
            rows = x.flatten(0, -2)
            y = functional.batch_norm(rows, *parameters, self.training, self.momentum, _EPSILON).view_as(x)
        return y if padding is None else y.masked_fill(padding, 0)

    def _by_batch_statistics(self, x: Tensor, padding: Tensor | None) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        axes = tuple(range(self.per_step, x.dim() - 1))

        def real(values: Tensor) -> Tensor:
            return values if padding is None else values.masked_fill(padding, 0)

        count = real(torch.ones_like(wide[..., :1])).sum(axes, keepdim=True)
        mean = real(wide).sum(axes, keepdim=True) / count.clamp(min=1)
        variance = real(wide - mean).square().sum(axes, keepdim=True) / count.clamp(min=1)
        centre, scale, shift = self.affine(Moments(count, mean, variance))
        return torch.addcmul(shift, real(wide - centre), scale).to(x.dtype)

    def affine(self, moments: Moments | None) -> Affine:
        """What normalises values with these moments, which it tracks, or with the running statistics."""
        centre, variance = self.running_mean.clone(), self.running_var  # a later call changes the buffer
        if moments is not None:
            # A lone value, as when only the longest sequence still runs, would be normalised to nothing.
            centre = torch.where(moments.counts > 1, moments.means, centre)
            variance = torch.where(moments.counts > 1, moments.variances, variance)
            self._track(moments)
        return Affine(centre, self.weight * torch.rsqrt(variance + _EPSILON), self.bias)

    @torch.no_grad()
    def _track(self, moments: Moments) -> None:
        """Moves the running statistics towards those of all the groups together."""
        total, mean, variance = Moments(*[part.reshape(-1, part.shape[-1]) for part in moments]).pooled()
        for running, value in (self.running_mean, mean), (self.running_var, variance * total / (total - 1)):
            running.copy_(torch.where(total > 1, running + self.momentum * (value - running), running))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, per_step={self.per_step}"
