"""From the last rows of some series to their forecasts."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cellwright.interface import Caller, ExportOptions, Input, Interface

if TYPE_CHECKING:
    from cellwright.tasks.forecast.model import Forecaster


class ForecastInterface(Interface):
    """If the model has known columns, the last `horizon` steps of each input are the ones to forecast."""

    def __init__(self, model: "Forecaster", options: ExportOptions) -> None:
        features, random = model.features, np.random.default_rng(0)
        scales = [features.target, *features.numeric.values()]
        examples = random.normal([s.mean for s in scales], [s.deviation for s in scales], (100, len(scales)))
        logarithmic = [scale.logarithmic for scale in scales]
        examples[:, logarithmic] = np.exp(examples[:, logarithmic])
        examples[:, 0] += 5 * features.target.deviation * features.has_floor
        examples[random.random(examples.shape) < 0.1] = np.nan
        super().__init__(options, values=Input(("time", "batch", len(scales)), examples))
        self.preprocessing, self.network = model.preprocessing, model.network
        self.ahead = features.horizon * bool(features.known)
        self.least_steps = model.least_steps + self.ahead
        if names := [name for known in features.categories.values() for name in known]:
            self.inputs["categories"] = Input.of_strings(names, 0, -1, len(features.categories))
        if features.cycles:
            self.inputs["times"] = Input(("time", "batch"), random.integers(2 * 10**15, size=100))
        self.metadata = {
            "window": model.window,
            "horizon": model.horizon,
            "values": [model.table.target, *features.numeric],
            "categories": features.categories,
            "known": features.known,
            "quantiles": model.settings.levels,
            "series": model.table.named("series"),
            "time": model.table.named("time"),
            "step": features.step._asdict(),
            "time_zone": model.settings.time_zone,
        }

    def forward(
        self, caller: Caller, values: Tensor, categories: Tensor | None = None, times: Tensor | None = None
    ) -> dict[str, Tensor]:
        def end_to_end(each: Tensor | None) -> Tensor:
            return torch.zeros(0) if each is None else each.transpose(0, 1).flatten(0, 1)

        steps, batch = values.shape[:2]
        starts = torch.arange(batch) * steps
        is_short = torch.full_like(starts, steps) < self.least_steps
        starts = caller.checked(starts, is_short, f"give at least {self.least_steps} steps")
        if self.ahead:  # whatever the target holds in the rows to forecast
            is_future = (torch.arange(steps) >= steps - self.ahead)[:, None, None]
            values = torch.where(is_future & (torch.arange(values.shape[2]) == 0), torch.nan, values)
        encoded = self.preprocessing.encode(
            *map(end_to_end, (values, categories, times, starts.expand(steps, -1)))
        )
        window = self.preprocessing(encoded, starts + steps - self.ahead, starts, starts + steps)
        forecasts = window.restored(self.network(window))
        has_target = _any_target(
            encoded.latest[starts + steps - 1], starts, steps - self.ahead - window.target.shape[1]
        )
        forecasts = forecasts.where(has_target[:, None, None], torch.nan)
        quantiles = {"quantiles": forecasts[..., 1:]} if forecasts.shape[2] > 1 else {}
        return {"forecast": forecasts[..., 0], **quantiles}


def _any_target(latest: Tensor, starts: Tensor, skipped: int) -> Tensor:
    """Whether a series' latest target lies in its window, which begins `skipped` steps after it does."""
    return (latest >= starts) & (latest >= starts + skipped)
