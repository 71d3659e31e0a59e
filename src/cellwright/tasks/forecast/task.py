"""Forecasting as the training loop sees it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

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
_LOGGED = "mae", "rmse", "linear_mae", "repeat_last_mae", "trust", "reads_all"


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    known: torch.Tensor  # 1, or 0 where the target is missing
    reads_all: torch.Tensor  # 1, or 0 for a window of which the network sees only the core channels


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
        random = np.random.default_rng([self.settings.seed, epoch])
        order = random.choice(self._origins, self._an_epoch, False)
        reads_all = random.integers(2, size=(self._an_epoch, 1)).astype(np.float32)
        for chosen in np.array_split(np.arange(self._an_epoch), self.steps_per_epoch)[first:]:
            own = chosen[share]
            yield self._batch(order[own], reads_all[own]) if len(own) else None

    def outcome(self, model: Any, batch: Batch, state: State) -> Outcome:
        linear, count = model.linear_forecast(batch.inputs), int(batch.known.sum())
        corrections = model.corrections(batch.inputs, linear, batch.reads_all)
        errors = (corrections + (linear - batch.targets)) * batch.known
        # Each forecast counts in its own unit, or the coarser one would take over the shared layers.
        units = errors.new_tensor([self.fit.error, self.fit.spread])
        objective = (errors.abs().sum((1, 2)) / units).sum() / count
        return Outcome(objective, count, errors.detach().mean(0).abs().sum().item() / self.fit.error, count)

    def validate(self, model: Network) -> dict[str, float]:
        """Also sets the model's trust and what it reads, as not all it learnt carries over to later data."""
        candidates = []
        for reads_all in (1.0,) if model.core.all() else (0.0, 1.0):
            model.reads_all.fill_(reads_all)
            errors = Errors.measure(model, self.valid, self._validated, _TRUSTS)
            shared = {"linear_mae": errors.scores(0)["mae"], "reads_all": reads_all}
            candidates += [errors.scores(row) | shared | {"trust": each} for row, each in enumerate(_TRUSTS)]
        scores = min(candidates, key=lambda scores: scores["mae"])
        model.trust.fill_(scores["trust"])
        model.reads_all.fill_(scores["reads_all"])
        loss = scores["mae"] / (self.features.target.deviation * self.fit.error)
        return {"loss": loss} | {name: scores[name] for name in _LOGGED}

    def _batch(self, origins: np.ndarray, reads_all: np.ndarray) -> Batch:
        truth = self.train.scale.standard(self.train.truth(origins)).astype(np.float32)
        known = ~np.isnan(truth)
        targets, weights = np.where(known, truth, np.float32(0)), known.astype(np.float32)
        return Batch(self.train.inputs(origins), *map(torch.from_numpy, (targets, weights, reads_all)))
