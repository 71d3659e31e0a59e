"""Errors over many windows, in the file's units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.windows import Windows


class Errors(NamedTuple):
    """Sums for each step of the horizon. There is a row for each trust, and a last for repeat-last."""

    absolute: np.ndarray
    squared: np.ndarray
    counts: np.ndarray

    @classmethod
    def measure(
        cls, network: Network, windows: Windows, origins: np.ndarray, trusts: Sequence[float]
    ) -> "Errors":
        absolute, squared = np.zeros((2, len(trusts) + 1, windows.horizon))
        counts = np.zeros(windows.horizon, int)
        for block in windows.in_blocks(origins):
            truth = windows.truth(block)
            known = ~np.isnan(truth)
            counts += known.sum(0)
            linear, correction = network.forecast_parts(windows, block, corrected=any(trusts))
            forecasts = [
                *(linear + trust * correction for trust in trusts),
                windows.last_value(block)[:, None],
            ]
            for row, forecast in enumerate(forecasts):
                errors = np.where(known, np.abs(forecast - truth), 0)
                absolute[row] += errors.sum(0)
                squared[row] += np.square(errors).sum(0)
        return cls(absolute, squared, counts)

    def scores(self, row: int = 0) -> dict[str, float]:
        mae = (self.absolute.sum(1) / self.counts.sum()).tolist()
        rmse = np.sqrt(self.squared.sum(1) / self.counts.sum()).tolist()
        return {"mae": mae[row], "rmse": rmse[row], "repeat_last_mae": mae[-1], "repeat_last_rmse": rmse[-1]}
