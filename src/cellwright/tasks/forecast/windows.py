"""Windows of a series, cut when they are needed. A window's origin is the first step that it forecasts."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from cellwright.tasks.forecast.features import Features

_STEPS_AT_ONCE = 1 << 15
MOST_DEVIATIONS = 10.0  # a wild value in another column must not carry the forecast off


class Windows:
    def __init__(
        self, encoded: np.ndarray, target: np.ndarray, features: Features, window: int, horizon: int
    ) -> None:
        self.encoded, self.target, self.scale = encoded, target, features.target
        self.window, self.horizon = window, horizon
        self._steps, self._numeric = torch.from_numpy(encoded), len(features.numeric)
        drifts = [False, *(scale.drifts for scale in features.numeric.values())]
        self._drifts = torch.tensor(drifts + [False] * (features.width - len(drifts)), dtype=torch.float32)
        self._any_drifts = any(drifts)

        steps, known = np.arange(len(target)), ~np.isnan(target)
        self._last_known = np.maximum.accumulate(np.where(known, steps, -1))
        self._bridged = None
        if known.any() and not known.all():
            self._bridged = np.interp(steps, steps[known], self.scale.standard(target[known])).astype(
                np.float32
            )

    def origins(self) -> np.ndarray:
        """Of the windows that have a target to start from and one to forecast."""
        origins = np.arange(self.window, len(self.target) - self.horizon + 1)
        starts = self._last_known[origins - 1] >= origins - self.window
        return origins[starts & (self._last_known[origins + self.horizon - 1] >= origins)]

    def in_blocks(self, origins: np.ndarray) -> Iterator[np.ndarray]:
        size = max(1, _STEPS_AT_ONCE // max(self.window, self.horizon))
        return (origins[start : start + size] for start in range(0, len(origins), size))

    def inputs(self, origins: np.ndarray) -> torch.Tensor:
        """(window, origins, channels)."""
        steps = origins + np.arange(-self.window, 0)[:, None]
        x = self._steps.index_select(0, torch.from_numpy(steps).view(-1)).view(*steps.shape, -1)
        if self._bridged is not None:
            # A gap is bridged only if it closes before the origin. Otherwise the future would show.
            closed = np.minimum(steps, self._last_known[origins - 1])
            x[..., 0] = torch.from_numpy(self._bridged[closed])
        if self._any_drifts:
            x -= x.mean(0) * self._drifts
        x[..., 1 : 1 + self._numeric].clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        return x

    def truth(self, origins: np.ndarray) -> np.ndarray:
        """(origins, horizon), in the file's units, with NaN in gaps."""
        return sliding_window_view(self.target, self.horizon)[origins]

    def last_value(self, origins: np.ndarray) -> np.ndarray:
        return self.target[self._last_known[origins - 1]]


def thinned(origins: np.ndarray, most: int) -> np.ndarray:
    """At random, since a fixed stride could fall in step with a season."""
    if len(origins) <= most:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))
