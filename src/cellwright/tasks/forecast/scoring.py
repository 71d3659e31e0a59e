"""Forecasts from many origins, and their errors beside those of two naive methods."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from cellwright.tasks.forecast.windows import Windows
from cellwright.training.task import to_device

METHODS = "", "repeat_last_", "seasonal_naive_"  # as the names of their scores begin


@torch.no_grad()
def forecasts(network: Any, windows: Windows, origins: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """For each block of origins: these, (origins, horizon, point and quantiles), and each window's unit."""
    for block in windows.in_blocks(origins):
        window = windows.cut(block)
        relative = network(to_device(window, network.trust.device)).cpu()
        yield block, window.restored(relative).numpy(), window.unit.numpy()


class Errors:
    """Sums in the file's units, with a row for each of `METHODS`."""

    def __init__(
        self, network: Any, windows: Windows, origins: np.ndarray, season: int, marked: np.ndarray
    ) -> None:
        """`marked` are steps whose share among the scored ones is wanted."""
        horizon, series = windows.preprocessing.features.horizon, len(windows.starts)
        self.by_step, self.by_series = np.zeros((len(METHODS), horizon)), np.zeros((len(METHODS), series))
        self.step_counts, self.series_counts = np.zeros(horizon, int), np.zeros(series)
        self.squared, self.relative = np.zeros((2, len(METHODS)))
        self.covered = self.marked = 0
        for block, values, _ in forecasts(network, windows, origins):
            truth, owners = windows.truth(block), windows.series(block - 1)
            known = ~np.isnan(truth)
            points = np.stack([values[..., 0], windows.naive(block, 1), windows.naive(block, season)])
            errors = np.where(known, np.abs(points - truth), 0)
            self.by_step += errors.sum(1)
            self.step_counts += known.sum(0)
            np.add.at(self.by_series.T, owners, errors.sum(2).T)
            np.add.at(self.series_counts, owners, known.sum(1))
            self.squared += np.square(errors).sum((1, 2))
            self.relative += (errors / np.where(errors > 0, np.abs(points) + np.abs(truth), 1)).sum((1, 2))
            if values.shape[2] > 2:
                self.covered += int(np.sum((values[..., 1] <= truth) & (truth <= values[..., -1])))
            self.marked += int(marked.take(block[:, None] + np.arange(horizon), mode="clip")[known].sum())

    @property
    def count(self) -> int:
        return int(self.step_counts.sum())

    def scores(self, scales: np.ndarray, has_interval: bool) -> dict[str, float]:
        """MASE is the mean over the series that have a scale."""
        columns = {"mae": self.by_step.sum(1) / self.count, "rmse": np.sqrt(self.squared / self.count)}
        if (scaled := (self.series_counts > 0) & ~np.isnan(scales)).any():
            columns["mase"] = (self.by_series[:, scaled] / (self.series_counts * scales)[scaled]).mean(1)
        columns["smape"] = 200 * self.relative / self.count
        own, *naive = (
            {method + name: float(columns[name][row]) for name in columns}
            for row, method in enumerate(METHODS)
        )
        return own | ({"coverage": self.covered / self.count} if has_interval else {}) | naive[0] | naive[1]
