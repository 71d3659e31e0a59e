"""From the last rows of a table to the forecast."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.tasks.forecast.windows import MOST_DEVIATIONS
from cellwright.tasks.gaps import bridged, held

if TYPE_CHECKING:
    from cellwright.tasks.forecast.model import Forecaster


class ForecastInterface(Interface):
    """`Features.encode` and `Windows.inputs` with tensors."""

    def __init__(self, model: Forecaster, options: ExportOptions) -> None:
        features, random = model.features, np.random.default_rng(0)
        scales = [features.target, *features.numeric.values()]
        means, deviations = [scale.mean for scale in scales], [scale.deviation for scale in scales]
        examples = random.normal(means, deviations, (100, len(scales)))
        examples[random.random(examples.shape) < 0.1] = np.nan
        super().__init__(options, values=Input(("time", "batch", len(scales)), examples))
        self.network, self.least_steps = model.network, model.window
        self.scaling = torch.tensor([means, deviations], dtype=torch.float64)
        self.drifts = torch.tensor([scale.drifts for scale in scales[1:]], dtype=torch.float32)
        self.with_gaps = [column for column, scale in enumerate(scales) if scale.has_gaps]

        names = [name for known in features.categories.values() for name in known]
        if names:  # a channel for each category: its column, and its number among the names of all columns
            self.inputs["categories"] = strings = Input.of_strings(names, 0, -1, len(features.categories))
            self.codes = torch.tensor([(strings.numbers or {})[name] for name in names])
            self.columns = torch.tensor(
                [c for c, known in enumerate(features.categories.values()) for _ in known]
            )
        if periods := [period for cycle in features.cycles for period in cycle]:
            self.inputs["times"] = Input(("time", "batch"), random.integers(2 * 10**15, size=100))
            self.periods = 1e6 * torch.tensor(periods, dtype=torch.float64)
        self.metadata = {
            "window": model.window,
            "horizon": model.horizon,
            "values": [model.layout.target, *features.numeric],
            "categories": features.categories,
            "time": model.layout.time,
            "step": model.layout.step and model.layout.step._asdict(),
            "time_zone": model.settings.time_zone,
        }

    def forward(
        self, caller: Caller, values: Tensor, categories: Tensor | None = None, times: Tensor | None = None
    ) -> dict[str, Tensor]:
        window = torch.arange(-self.least_steps, 0) + values.shape[0]
        window = caller.checked(window, window < 0, f"give at least {self.least_steps} steps")
        values = (values - self.scaling[0]) / self.scaling[1]
        missing = values[window].isnan()
        channels = [bridged(values[..., :1])[window].nan_to_num().float()]
        if len(self.drifts):
            others = held(values[..., 1:])[window].nan_to_num().float()
            channels.append((others - others.mean(0) * self.drifts).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS))
        if categories is not None:
            channels.append((categories[window].index_select(2, self.columns) == self.codes).float())
        channels += [missing[..., column, None].float() for column in self.with_gaps]
        if times is not None:
            turns = times[window].double()[..., None] / self.periods
            angles = 2 * math.pi * (turns - turns.floor()).float()
            channels.append(torch.stack([angles.sin(), angles.cos()], 3).flatten(2))
        scaled = self.network(torch.cat(channels, 2)).double()
        forecast = scaled * self.scaling[1, 0] + self.scaling[0, 0]
        return {"forecast": forecast.where((~missing[..., :1]).any(0), torch.nan)}
