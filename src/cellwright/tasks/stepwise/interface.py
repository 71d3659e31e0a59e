"""The ONNX form: from the columns of some series to their answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.tasks.pooled import sequences
from cellwright.tasks.stepwise.features import Channels, Preprocessing
from cellwright.tasks.stepwise.reading import Stored

_EXAMPLES = 100


class SeriesInterface(Interface):
    preprocessing: torch.nn.Module

    def __init__(self, network: Any, stored: Stored, options: ExportOptions) -> None:
        schema, target, features, coding, scaling = stored
        super().__init__(options, **_inputs(stored))
        self.network, self.pools = network, bool(coding)
        self.labels |= target.strings()
        if coding:
            self.channels, self.preprocessing = Channels(features), sequences.Preprocessing(coding)
        elif scaling:
            self.preprocessing = Preprocessing(features, scaling)
        self.metadata = {
            "kind": schema.kind,
            "per": "series" if coding else "step",
            "values": features.numbers,
            "categories": features.categories,
            "series": schema.named("series"),
            "time": schema.named("time"),
            "time_zone": schema.time_zone,
            **target.metadata(),
        }

    def forward(self, caller: Caller, **columns: Tensor) -> dict[str, Tensor]:
        steps, batch = next(iter(columns.values())).shape[:2]
        firsts = (torch.arange(steps) == 0)[:, None]
        if self.pools:
            x = self.preprocessing(
                self.channels.joined(firsts=firsts, **columns), self.lengths(caller, steps, batch)
            )
        else:
            x = self.preprocessing(firsts, **columns)
        return self.network.target(self.network(x))


def _inputs(stored: Stored) -> dict[str, Input]:
    """With examples like the training data, on which the file is checked."""
    _, _, features, coding, scaling = stored
    random, inputs = np.random.default_rng(0), {}
    if count := len(features.numbers):
        if coding:
            means, deviations = coding.means, coding.deviations
        elif scaling:
            means, deviations = scaling.means, [1 / (gain or 1) for gain in scaling.gains]
        values = random.normal(means[:count], deviations[:count], (_EXAMPLES, count))
        values[random.random(values.shape) < 0.1] = np.nan
        inputs["values"] = Input(("time", "batch", count), values)
    if features.categories:
        inputs["categories"] = Input.of_strings(features.category_names, 0, -1, len(features.categories))
    if features.reads_times:
        span = 10 * (features.interval or max(features.periods, default=0) * 10**6)
        first, last = features.ages or (0, span)
        times = random.uniform(first, last, _EXAMPLES)
        inputs["times"] = Input(("time", "batch"), times.astype(np.int64) if features.is_dated else times)
    return inputs
