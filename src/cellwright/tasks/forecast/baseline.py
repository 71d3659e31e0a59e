"""The forecast without the network: a mixture of simple methods. `backtest` fits its buffers."""

import torch
from torch import Tensor, nn

from cellwright.tasks.forecast.features import Features, Window
from cellwright.tasks.forecast.linear import Terms
from cellwright.tasks.forecast.smoothing import STEPS, Seasonal, Trend

LEVELS = 1001  # of the quantiles that are stored: 0, 0.001, ..., 1

_SHARED_EFFECT = 10.0  # the evidence, in squared units, at which a window's own gain counts half


class Baseline(nn.Module):
    """Its members forecast the target less the effect of the known columns, which is then added again."""

    effects: Tensor  # of each known channel
    effect_lag: Tensor  # 1 if effects show best in the changes over a season, 0 if in those over a step
    linear: Tensor
    mixture: Tensor
    spread: Tensor  # the mean absolute error at each step ahead
    quantiles: Tensor  # of the errors, as multiples of the spread
    # Where the data says little, the fit stays near these.
    prior_linear: Tensor
    prior_mixture: Tensor

    def __init__(self, features: Features) -> None:
        super().__init__()
        window, self.horizon = features.window, features.horizon
        self.seasons = [season for season in features.seasons if 1 < season <= window]
        self.terms, self.trend = Terms.of(features), Trend(window, self.horizon)
        self.seasonal = nn.ModuleList(
            Seasonal(m, window, self.horizon) for m in self.seasons if 2 * m <= window
        )
        self.has_floor = features.has_floor
        self.names = [
            "repeat-last",
            *(f"seasonal naive {season}" for season in self.seasons),
            "median",
            "smoothing",
            *(f"seasonal smoothing {each.season}" for each in self.seasonal),
            *["logarithmic smoothing"] * features.has_floor,
            "linear",
        ]
        channels = features.channels(features.varying)
        self.known = [place for place, name in enumerate(channels) if name in features.known]
        self.lags = (1, features.season if features.season < window else 1) if window > 1 else ()
        smoothing = torch.eye(len(self.names))[self.names.index("smoothing") + bool(self.seasonal)]
        for name, value in {
            "effects": torch.zeros(len(self.known)),
            "effect_lag": torch.zeros(()),
            "linear": torch.zeros(self.terms.size, self.horizon),
            "mixture": smoothing,
            "spread": torch.ones(self.horizon),
            "quantiles": torch.zeros(LEVELS),
            "prior_linear": torch.zeros(self.terms.size, self.horizon),
            "prior_mixture": smoothing.clone(),
        }.items():
            self.register_buffer(name, value)

    def forward(self, window: Window) -> Tensor:
        """(batch, horizon, members)."""
        with torch.autocast(window.target.device.type, enabled=False):  # bfloat16 has too few digits
            values, offset = self.adjusted(window)
            level, smoothed = window.level + offset.mean(1, keepdim=True), self.trend(values, window.length)
            steps = torch.arange(self.horizon, device=values.device)
            members = [
                torch.zeros_like(offset),
                *(values[:, values.shape[1] - season + steps % season] for season in self.seasons),
                _median(values, window.length, smoothed),
                smoothed,
                *(seasonal(values, window.length, level, self.trend) for seasonal in self.seasonal),
                *([self._logarithmic(values, window.length, level)] if self.has_floor else []),
                self.terms.design(values, window) @ self.linear,
            ]
            return torch.stack(members, 2) + offset[..., None]

    def _logarithmic(self, values: Tensor, length: Tensor, level: Tensor) -> Tensor:
        """For growth that compounds, and noise that grows with the level."""
        # Values near zero are lifted, so that their logarithms do not dwarf the rest.
        height = (level + 1).maximum(
            values.amax(1, keepdim=True) / 100 - 1.01 * values.amin(1, keepdim=True) + 1
        )
        logarithms = _log1p(values / height) * height
        if self.seasonal:
            forecasts = self.seasonal[0](logarithms, length, None, self.trend)
        else:
            forecasts = self.trend(logarithms, length)
        return _expm1((forecasts / height).clamp(max=2)) * height

    def adjusted(self, window: Window) -> tuple[Tensor, Tensor]:
        """The window without the effects, relative to its last value; and what to add to its forecasts."""
        target = window.target
        if not (self.known and self.lags):
            return target, target.new_zeros(target.shape[0], self.horizon)
        past, future = window.past[..., self.known] @ self.effects, window.future @ self.effects
        # Series respond more or less than the average, so the effects are scaled to fit each window.
        gains = []
        for lag in self.lags:
            seen = window.observed[:, lag:] * window.observed[:, :-lag]
            cause, change = (past[:, lag:] - past[:, :-lag]) * seen, target[:, lag:] - target[:, :-lag]
            gains.append(
                ((cause * change).sum(1) + _SHARED_EFFECT) / (cause.square().sum(1) + _SHARED_EFFECT)
            )
        gain = (gains[0] + self.effect_lag * (gains[1] - gains[0])).clamp(min=0)[:, None]
        return target - gain * (past - past[:, -1:]), gain * (future - past[:, -1:])


def _median(values: Tensor, length: Tensor, otherwise: Tensor) -> Tensor:
    """Of the recent real steps. Smoothing finds a mean, which spikes and rare counts pull away from it.

    A window that wanders, so that its steps lie nearer their neighbours than the median, gets `otherwise`.
    """
    recent = values[:, -STEPS:]
    steps = recent.shape[1]
    is_real = torch.arange(steps, 0, -1, device=values.device) <= length
    lower_half = torch.where(is_real, recent, torch.inf).topk((steps + 1) // 2, largest=False).values
    median = lower_half.gather(1, (length.long().clamp(1, steps) - 1) // 2)
    off_median = ((recent - median).abs() * is_real).sum(1, keepdim=True)
    off_neighbour = ((recent[:, 1:] - recent[:, :-1]).abs() * is_real[:, :-1]).sum(1, keepdim=True)
    # A soft switch, so that rounding cannot tip it.
    share = (5 - 5 * off_median / (off_neighbour + 1e-3)).clamp(0.0, 1.0)
    return otherwise + share * (median - otherwise)


def _log1p(values: Tensor) -> Tensor:
    """In float64, as ONNX would add 1 first and so lose the small changes of a large level."""
    return (values.double() + 1).log().float()


def _expm1(values: Tensor) -> Tensor:
    return (values.double().exp() - 1).float()
