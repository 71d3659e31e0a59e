"""Batch normalisation of padded sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 1e-5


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
        # A lone value, as when only the longest sequence still runs, would be normalised to nothing.
        centre = torch.where(count > 1, mean, self.running_mean)
        scale = self.weight * torch.rsqrt(torch.where(count > 1, variance, self.running_var) + _EPSILON)
        self._track(count.flatten(0, -2), mean.flatten(0, -2), variance.flatten(0, -2))
        return torch.addcmul(self.bias, real(wide - centre), scale).to(x.dtype)

    @torch.no_grad()
    def _track(self, counts: Tensor, means: Tensor, variances: Tensor) -> None:
        """Moves the running statistics towards those of all the groups together."""
        total = counts.sum()
        mean = (counts * means).sum(0) / total
        variance = (counts * (variances + (means - mean).square())).sum(0) / (total - 1)
        for running, value in (self.running_mean, mean), (self.running_var, variance):
            running.copy_(torch.where(total > 1, running + self.momentum * (value - running), running))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, per_step={self.per_step}"
