"""A recurrent encoder and a decoder for each step ahead, which improve on the baseline."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.steps import YEAR
from cellwright.tasks.forecast.baseline import LEVELS, Baseline
from cellwright.tasks.forecast.features import Features, Window
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.forecast import Settings

SIDES = 0.1, 0.9  # the quantiles whose distances from the forecast the network learns

_PATCHES = 28
_SEASONS_BACK = 1, 2, 3, 4, 5, 6, 7, 14
_STEP_WIDTH = 16


class Forecasts(NamedTuple):
    """In the window's units."""

    points: Tensor  # (batch, horizon)
    spreads: Tensor  # (batch, horizon, 2): the scale of the errors below the point, and of those above

    def towards(self, other: "Forecasts", share: Tensor | float) -> "Forecasts":
        return Forecasts(*(own + share * (new - own) for own, new in zip(self, other, strict=True)))


class Network(nn.Module):
    """Maps windows to (batch, horizon, the point forecast and each quantile), in the windows' units."""

    usual_error = 1.0  # in a window's units

    trust: Tensor  # how far the forecast moves from the baseline's to the network's
    prior_trust: Tensor
    reads_all: Tensor  # 1 if the network reads the optional channels, 0 if not
    quantiles: Tensor  # of the errors, as multiples of the spreads
    optional_past: Tensor
    optional_calendar: Tensor
    lags: Tensor

    def __init__(self, settings: Settings, features: Features) -> None:
        super().__init__()
        self.baseline, self.levels = Baseline(features), settings.levels
        window, horizon, season = features.window, features.horizon, features.season
        self.season = season if season < window else 1
        self.patch = season if _PATCHES / 2 <= window / season <= _PATCHES else math.ceil(window / _PATCHES)
        for name, value in {"trust": 1.0, "prior_trust": 0.0, "reads_all": 1.0}.items():
            self.register_buffer(name, torch.tensor(value))
        self.register_buffer("quantiles", torch.zeros(LEVELS))

        # Other columns and the time of year tell one stretch from another, so that it can be learnt by heart.
        past = [name not in features.known for name in features.channels(features.varying)]
        is_long = [index > 0 and cycle[0] == YEAR for index, cycle in enumerate(features.cycles)]
        calendar = [long for long, cycle in zip(is_long, features.cycles, strict=True) for _ in 2 * cycle]
        self.has_optional = any(past + calendar)
        self.register_buffer("optional_past", torch.tensor(past).float(), persistent=False)
        self.register_buffer("optional_calendar", torch.tensor(calendar).float(), persistent=False)
        # For each step ahead, the window's steps that lie whole seasons before it.
        steps, back = torch.arange(horizon)[:, None], torch.tensor(_SEASONS_BACK)
        back = back[back * self.season <= window]
        lags = window + steps - back.maximum(steps // self.season + 1) * self.season
        lags = lags if self.season > 1 else (window - back).repeat(horizon, 1)
        self.register_buffer("lags", lags, persistent=False)

        width, known = settings.hidden_size, len(self.baseline.known)
        self.recurrent = recurrent_layers(settings, 2 * self.patch + 1 + len(past) * min(self.patch, 2))
        self.dropout = layers.Dropout(settings.dropout)
        context = self.recurrent.output_size + len(features.channels(features.fixed)) + 3
        anchors = len(self.baseline.names) + len(back) + 1
        self.shared, self.by_step = nn.Linear(context, width), nn.Linear(context, horizon * _STEP_WIDTH)
        self.local = nn.Linear(_STEP_WIDTH + anchors + 3 + 3 * known + features.calendar, width)
        self.hidden, self.head = nn.Linear(width, width), nn.Linear(width, anchors + 4)
        for parameter in self.head.parameters():  # forecasts start at the baseline's
            nn.init.zeros_(parameter)

    def forward(self, window: Window) -> Tensor:
        members = self.baseline(window)
        if torch.compiler.is_exporting() or self.trust:
            base, own = self.both(window, members, self.reads_all)
            points, spreads = base.towards(own._replace(points=window.floored(own.points)), self.trust)
        else:
            points, spreads = self._mixed(window, members)
        columns = [points]
        for level in self.levels:
            below, share = divmod(level * (LEVELS - 1), 1)
            multiple = self.quantiles[int(below)] * (1 - share) + self.quantiles[int(below) + 1] * share
            # The point forecast is the median, so each quantile stays on its own side of it.
            side = math.copysign(level != 0.5, level - 0.5)
            columns.append(points + side * (side * multiple).clamp(min=0) * spreads[..., int(level > 0.5)])
        return torch.stack(columns, 2)

    def both(self, window: Window, members: Tensor, reads_all: Tensor) -> tuple[Forecasts, Forecasts]:
        """The baseline's forecasts and the network's, given those of the baseline's members."""
        base, spreads = self._mixed(window, members)
        target, observed = window.target, window.observed
        count = observed.sum(1, keepdim=True).clamp(min=1)
        mean = (target * observed).sum(1, keepdim=True) / count
        deviation = (((target - mean) * observed).square().sum(1, keepdim=True) / count + 0.25).sqrt()
        past = window.past * (1 - self.optional_past * (1 - reads_all))[..., None, :]
        outputs, _ = self.recurrent(self._patches(target, (target - mean) / deviation, observed, past))
        height = (mean + window.level) / deviation
        summary = [deviation.log(), height / (3 + height.abs()), (window.length / target.shape[1]).log() / 3]
        context = torch.cat([self.dropout(outputs[-1]), window.fixed, *summary], 1)

        # The decoder weighs the members, the earlier seasons and zero, and adds a correction.
        bottom = torch.where(window.has_floor, -window.level.minimum(10 * deviation - mean), mean)
        anchors = (
            torch.cat([members, target[:, self.lags], bottom.expand_as(base)[..., None]], 2) - base[..., None]
        )
        spread = self.baseline.spread
        steps = torch.arange(base.shape[1], device=base.device) / base.shape[1]
        local = [
            self.by_step(context).unflatten(1, (-1, _STEP_WIDTH)),
            _squashed(anchors / spread[:, None]),
            torch.stack([(base - mean) / deviation, _squashed(base / spread), steps.expand_as(base)], 2),
        ]
        if self.baseline.known:
            known, future = past[..., self.baseline.known], window.future
            previous = torch.cat([known[:, -1:], future[:, :-1]], 1)
            local += [future, future - previous, future - known[:, self.lags[:, 0]]]
        if self.optional_calendar.numel():
            local.append(
                window.calendar[:, 1:] * (1 - self.optional_calendar * (1 - reads_all))[..., None, :]
            )
        hidden = (self.local(torch.cat(local, 2)) + self.shared(context)[:, None]).relu()
        gates, own, widths = (
            self.head(hidden + self.hidden(hidden).relu()).float().split([anchors.shape[2], 2, 2], 2)
        )
        # Anchors far from the baseline pull no harder than near ones, or the first updates would be wild.
        pulls = anchors / (1 + anchors.abs().mean(1, keepdim=True) / (4 * spread.mean()))
        points = base + (gates * pulls).sum(2) / 4 + own[..., 0] * spread + own[..., 1] * deviation / 4
        return Forecasts(base, spreads), Forecasts(points, spreads * widths.clamp(-7.0, 7.0).exp())

    def _mixed(self, window: Window, members: Tensor) -> Forecasts:
        points = window.floored((members * self.baseline.mixture).sum(2))
        return Forecasts(points, self.baseline.spread[:, None].expand(*points.shape, 2))

    def _patches(self, target: Tensor, standard: Tensor, observed: Tensor, past: Tensor) -> Tensor:
        """(patches, batch, channels). Reading several steps at once keeps the recurrence short."""

        def cut(values: Tensor) -> Tensor:
            lacking = -values.shape[1] % self.patch
            padded = functional.pad(values, (0, 0) * (values.ndim - 2) + (lacking, 0)) if lacking else values
            return padded.unflatten(1, (-1, self.patch))

        earlier = torch.cat([target[:, : self.season], target[:, : -self.season]], 1)
        parts = [
            cut(standard * observed),
            cut(_squashed(target - earlier)),
            cut(observed).mean(2, keepdim=True),
        ]
        if past.shape[2]:
            columns = cut(past)
            parts += [columns[:, :, -1], columns.mean(2)] if self.patch > 1 else [past]
        return torch.cat(parts, 2).transpose(0, 1)


def _squashed(values: Tensor) -> Tensor:
    """Nearly the same near zero, and growing as the square root far from it."""
    return values * (1 + values.abs()).rsqrt()
