"""Forecasting as the training loop sees it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.linear import Fit
from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.scoring import Errors
from cellwright.tasks.forecast.windows import Windows, thinned
from cellwright.tasks.settings.forecast import Settings
from cellwright.training.task import Outcome, State

# Neighbouring windows are nearly the same, so a long series needs only a sample between validations.
_MOST_AN_EPOCH, _MOST_VALIDATED = 32_768, 8192
_TRUSTS = 0.0, 0.25, 0.5, 0.75, 1.0


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    known: torch.Tensor  # 1, or 0 where the target is missing


class ForecastTask:
    """The loss is the mean absolute error, as a share of the linear path's on the training part."""

    item_name, criterion = "values", "mae"

    def __init__(
        self,
        settings: Settings,
        features: Features,
        fit: Fit,
        linear: np.ndarray,
        train: Windows,
        valid: Windows,
    ) -> None:
        self.settings, self.features, self.fit, self.linear = settings, features, fit, linear
        self.train, self.valid = train, valid
        self._origins, self._validated = train.origins(), thinned(valid.origins(), _MOST_VALIDATED)
        self._an_epoch = min(len(self._origins), _MOST_AN_EPOCH)
        self.steps_per_epoch = math.ceil(self._an_epoch / settings.batch_size)

    def build_model(self) -> Network:
        network = Network(self.settings, self.features, self.fit)
        network.linear.copy_(torch.from_numpy(self.linear))
        return network

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Batch | None]:
        order = np.random.default_rng([self.settings.seed, epoch]).choice(
            self._origins, self._an_epoch, False
        )
        for origins in np.array_split(order, self.steps_per_epoch)[first:]:
            yield self._batch(origins[share]) if len(origins[share]) else None

    def outcome(self, model: nn.Module, batch: Batch, state: State) -> Outcome:
        total = ((model(batch.inputs) - batch.targets) * batch.known).abs().sum()
        count = int(batch.known.sum())
        return Outcome(total / (count * self.fit.error), count, total.item() / self.fit.error, count)

    def validate(self, model: Network) -> dict[str, float]:
        """Also sets the model's trust: a correction that does not carry over to later data is cut back."""
        errors = Errors.measure(model, self.valid, self._validated, _TRUSTS)
        best = int(errors.absolute[:-1].sum(1).argmin())
        model.trust.fill_(_TRUSTS[best])
        scores = errors.scores(best) | {"linear_mae": errors.scores(0)["mae"], "trust": _TRUSTS[best]}
        loss = scores["mae"] / (self.features.target.deviation * self.fit.error)
        return {"loss": loss} | {
            name: scores[name] for name in ("mae", "rmse", "linear_mae", "repeat_last_mae", "trust")
        }

    def _batch(self, origins: np.ndarray) -> Batch:
        truth = self.train.scale.standard(self.train.truth(origins)).astype(np.float32)
        known = ~np.isnan(truth)
        targets, weights = np.where(known, truth, np.float32(0)), known.astype(np.float32)
        return Batch(self.train.inputs(origins), torch.from_numpy(targets), torch.from_numpy(weights))
