"""What only runs of format 1 need: their network, a linear path with a correction, for one series."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cellwright import layers
from cellwright.data.schema import Column, Schema
from cellwright.data.steps import Step
from cellwright.tasks import calendar
from cellwright.tasks.forecast import features as today
from cellwright.tasks.forecast.features import Features, Window
from cellwright.tasks.forecast.task import Part
from cellwright.tasks.forecast.windows import thinned
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.forecast import Settings
from cellwright.training.task import Outcome, State, to_device

_MOST_LAGS, _MOST_COVARIATE_TERMS, _MOST_AN_EPOCH, _MOST_VALIDATED = 768, 192, 32_768, 8192
_TRUSTS = np.linspace(0, 1, 5)


def migrated(settings: dict[str, Any], stored: Any) -> tuple[dict[str, Any], Any]:
    layout, (target, numeric, categories, cycles) = stored["layout"], stored["features"]
    columns = [
        Column(layout["target"], "number", "target"),
        *(Column(name, "time", "time") for name in layout["time"]),
        *(Column(name, "number", "input") for name in numeric),
        *(Column(name, "category", "input") for name in categories),
    ]
    table = Schema(
        columns,
        step=Step(*layout["step"]),
        decimal=layout["decimal"],
        date_order=layout["date_order"],
        time_zone=settings["time_zone"],
        missing=["none"],
        given=[name for name in ("decimal", "date_order") if settings[name]],
    )
    window, horizon = settings["window"], settings["horizon"]
    features = Features(window, horizon, target, numeric, categories, cycles, layout["step"], [], [], [])
    schema = {"table": table.as_json(), "features": features._asdict(), "context": window, "trained": []}
    return settings | {"refit": False}, schema | {"format_1": stored["fit"]}


class Preprocessing(today.Preprocessing):
    """The target has one scale throughout, and the calendar is that of the steps read."""

    def _rows(self, steps: Tensor, read: Tensor, starts: Tensor) -> Tensor:
        return steps.maximum(starts)

    def _zero_and_unit(self, target: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = self.features.target[:2]
        return torch.full_like(target[:, :1], mean), torch.full_like(target[:, :1], deviation)

    def _calendar(self, times: Tensor, rows: Tensor) -> Tensor:
        return (
            calendar.waves(times[rows], self.periods) if self.features.cycles else torch.zeros(*rows.shape, 0)
        )


class Network(nn.Module):
    linear: Tensor
    core: Tensor  # 1 for each channel that the recurrent layers always read
    reads_all: Tensor
    trust: Tensor

    def __init__(
        self, settings: Settings, features: Features, steady: bool, spread: float, error: float
    ) -> None:
        super().__init__()
        self.steady, self.spread, self.usual_error, self.has_gaps = (
            steady,
            spread,
            error,
            features.target.has_gaps,
        )
        self.covariates = len(features.numeric) + sum(map(len, features.categories.values()))
        self.lags, window, horizon = min(features.window, _MOST_LAGS), features.window, features.horizon
        self.depth = min(window, max(horizon, 8), _MOST_COVARIATE_TERMS // max(self.covariates, 1))
        linear = torch.zeros(self.lags + self.covariates * self.depth + features.calendar + 1, horizon)
        linear[self.lags - 1] = 1  # a run that was killed before its first checkpoint starts from repeat-last
        dated = 1 + self.has_gaps + len(features.channels(features.varying))
        core = torch.zeros(dated + features.calendar)
        core[[0, (1 + self.covariates) * self.has_gaps]] = 1
        core[dated : dated + 2 * sum(map(len, features.cycles[:1]))] = 1
        self.register_buffer("linear", linear)
        self.register_buffer("core", core, persistent=False)
        self.register_buffer("reads_all", torch.ones(()))
        self.register_buffer("trust", torch.ones(()))
        self.recurrent = recurrent_layers(settings, len(core))
        self.dropout = layers.Dropout(settings.dropout)
        self.head = nn.Linear(self.recurrent.output_size, 2 * horizon)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, window: Window) -> Tensor:
        linear, corrections = self.both(window, self.reads_all)
        return (linear + self.trust * corrections.mean(0))[..., None]

    def both(self, window: Window, reads_all: Tensor) -> tuple[Tensor, Tensor]:
        """The linear forecast; and its likely error, stacked on its distance to the network's own."""
        target, columns, marks = (
            window.target,
            window.past[..., : self.covariates],
            window.past[..., self.covariates :],
        )
        recent = columns[:, columns.shape[1] - self.depth :].flatten(1)
        with torch.autocast(target.device.type, enabled=False):
            terms = [target[:, -self.lags :], recent, window.calendar[:, -1], torch.ones_like(window.length)]
            linear = torch.cat(terms, 1) @ self.linear
        read, spread = target, torch.full_like(window.length, self.spread)
        if not self.steady:
            past = target - target.mean(1, keepdim=True)
            spread = ((past.square().mean(1, keepdim=True) + self.spread**2) / 2).sqrt()
            read = past / spread
        gaps = [1 - window.observed[..., None]] * self.has_gaps
        x = torch.cat([read[..., None], columns, *gaps, marks, window.calendar], 2).transpose(0, 1)
        outputs, _ = self.recurrent(x * self.core.maximum(reads_all))
        error, change = (spread * self.head(self.dropout(outputs[-1])).float()).chunk(2, 1)
        return linear, torch.stack(
            [error * (self.usual_error / self.spread), target[:, -1:] + change - linear]
        )


class Task:
    item_name, criterion = "values", "mae"

    def __init__(self, settings: Settings, train: Part, valid: Part, fit: dict[str, Any]) -> None:
        self.settings, self.train, self.valid, self.fit = settings, train, valid, fit
        self._an_epoch = min(len(train.origins), _MOST_AN_EPOCH)
        self.steps_per_epoch = math.ceil(self._an_epoch / settings.batch_size)

    def build_model(self) -> Network:
        return Network(self.settings, self.train.windows.preprocessing.features, **self.fit)

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Any]:
        random, windows = np.random.default_rng([self.settings.seed, epoch]), self.train.windows
        order = random.choice(self.train.origins, self._an_epoch, False)
        reads_all = torch.from_numpy(random.integers(2, size=(self._an_epoch, 1))).float()
        for chosen in np.array_split(np.arange(self._an_epoch), self.steps_per_epoch)[first:]:
            own = chosen[share]
            yield (*windows.with_truth(order[own]), reads_all[own]) if len(own) else None

    def outcome(self, model: Any, batch: Any, state: State) -> Outcome:
        window, truth, reads_all = batch
        linear, corrections = model.both(window, reads_all)
        errors = (corrections + linear - truth.nan_to_num()) * ~truth.isnan()
        count, units = int((~truth.isnan()).sum()), errors.new_tensor([model.usual_error, model.spread])
        objective = (errors.abs().sum((1, 2)) / units).sum() / count
        return Outcome(
            objective, count, errors.detach().mean(0).abs().sum().item() / model.usual_error, count
        )

    def validate(self, model: Network) -> dict[str, float]:
        windows, errors, count = self.valid.windows, np.zeros((2, len(_TRUSTS))), 0
        for block in windows.in_blocks(thinned(self.valid.origins, _MOST_VALIDATED)):
            window, truth = to_device(windows.with_truth(block), model.trust.device)
            count += int((~truth.isnan()).sum())
            for reads_all in 0, 1:
                linear, corrections = model.both(window, torch.full_like(model.trust, reads_all))
                errors[reads_all] += [
                    float((linear + t * corrections.mean(0) - truth).abs().nansum()) for t in _TRUSTS
                ]
        reads_all, best = divmod(int(errors.argmin()), len(_TRUSTS))
        model.reads_all.fill_(reads_all)
        model.trust.fill_(_TRUSTS[best])
        error, unit = float(errors.min()) / count, windows.preprocessing.features.target.deviation
        return {
            "loss": error / model.usual_error,
            "mae": error * unit,
            "trust": float(model.trust),
            "reads_all": reads_all,
        }
