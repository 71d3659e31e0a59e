"""Forecasting as the training loop sees it."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellwright.tasks.forecast import backtest
from cellwright.tasks.forecast.features import Window
from cellwright.tasks.forecast.network import SIDES, Forecasts, Network
from cellwright.tasks.forecast.windows import Windows, thinned
from cellwright.tasks.settings.forecast import Settings
from cellwright.training.task import Outcome, State, to_device

# Neighbouring windows are nearly the same, so a large table needs only a sample between validations.
_MOST_AN_EPOCH, _MOST_VALIDATED = 32_768, 2048  # windows
_MOST_COST = 1 << 25  # of an epoch, by `Windows.cost`
_LEAST_UPDATES = 16  # in an epoch
_EPOCHS_A_SAMPLE = 4  # the baseline costs more than the network, so its forecasts are used several times
_SHORTENED = 0.05  # the share of windows that lose their start, so that the network can forecast new series
_TRUSTS = np.linspace(0, 1, 9)
# A stretch is one horizon of one series: the unit of evidence.
_TRUSTED_STRETCHES = 24  # the fewest on which the network can earn full trust
_BACKTEST_STRETCHES = 20  # validation's errors count as much as the backtest's when it has so many
_REFIT_SHARE, _NEWEST_SHARE = 0.2, 0.35  # of the updates that led to the chosen weights; of their windows


class Part(NamedTuple):
    windows: Windows
    origins: np.ndarray


class Batch(NamedTuple):
    window: Window
    targets: Tensor  # in the window's units
    weights: Tensor  # 0 where the target is missing
    reads_all: Tensor  # 1, or 0 for a window whose optional channels are hidden
    sample: int  # the number of the sample from which the windows come
    places: Tensor  # in that sample


class ForecastTask:
    """The loss is the absolute error, in units of each series' usual change."""

    item_name = "values"
    spread_weight = 0.5

    def __init__(self, settings: Settings, train: Part, valid: Part) -> None:
        self.settings, self.train, self.valid = settings, train, valid
        self.criterion = "mae" if len(train.windows.starts) == 1 else "mase"
        windows = min(len(train.origins), _MOST_AN_EPOCH, _MOST_COST // train.windows.cost)
        self.steps_per_epoch = max(math.ceil(windows / settings.batch_size), _LEAST_UPDATES)
        # The forecasts of the baseline's members: on a sample by its number, and on validation under None.
        self._members: dict[int | None, Tensor] = {}

    def build_model(self) -> Any:
        network = Network(self.settings, self.train.windows.preprocessing.features)
        backtest.fit(network.baseline, *self.train)
        return network

    def adapt(self, network: Network) -> None:
        """An earlier run's choices stand until the new data speaks against them."""
        network.baseline.prior_linear.copy_(network.baseline.linear)
        network.baseline.prior_mixture.copy_(network.baseline.mixture)
        network.prior_trust.copy_(network.trust)
        backtest.fit(network.baseline, *self.train)

    def refit(self, weights: dict[str, Tensor], steps: int) -> "Refit | None":
        if not self.settings.refit:
            return None
        return Refit(self, weights, math.ceil(_REFIT_SHARE * steps) if weights["trust"] else 0)

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Batch | None]:
        sample = epoch // _EPOCHS_A_SAMPLE if self._an_epoch < len(self.train.origins) else 0
        origins, lengths = self._sample(sample)
        random, windows = np.random.default_rng([self.settings.seed, epoch]), self.train.windows
        order = np.resize(random.permutation(len(origins)), self._an_epoch)
        reads_all = torch.from_numpy(random.integers(2, size=(self._an_epoch, 1))).float()
        for step in range(first, self.steps_per_epoch):
            rows = np.arange(step * self._batch_size, (step + 1) * self._batch_size)[share]
            if not len(places := order[rows]):
                yield None
                continue
            window, truth = windows.with_truth(origins[places], lengths[places])
            weights = torch.from_numpy(windows.weights(origins[places], window)).float() * ~truth.isnan()
            yield Batch(
                window, truth.nan_to_num(), weights, reads_all[rows], sample, torch.from_numpy(places)
            )

    def outcome(self, model: Any, batch: Batch, state: State) -> Outcome:
        if batch.sample not in self._members:
            self._members = {key: value for key, value in self._members.items() if key is None}
            self._members[batch.sample] = _members(model, self.train.windows, *self._sample(batch.sample))
        members = self._members[batch.sample][batch.places]
        points, spreads = model.both(batch.window, members, batch.reads_all)[1]
        errors, count = batch.targets - points, int(batch.weights.count_nonzero())
        loss = (errors.abs() * batch.weights).sum()
        # The pinball loss of two quantiles teaches the spreads, whether or not quantiles are asked for.
        beyond = errors.detach()[..., None] * errors.new_tensor([-1, 1]) - spreads
        pinball = (torch.maximum(SIDES[1] * beyond, -SIDES[0] * beyond).sum(2) * batch.weights).sum()
        return Outcome((loss + self.spread_weight * pinball) / count, count, loss.item(), count)

    def validate(self, model: Any) -> dict[str, float]:
        """Also sets what the network reads, how far it is trusted, and the widths of the intervals."""
        stretches, truth, unit, weights = self._validation
        prior, views = int(np.abs(_TRUSTS - float(model.prior_trust)).argmin()), []
        for reads_all in (0.0, 1.0) if model.has_optional else (1.0,):
            base, own = self._forecasts(model, reads_all)
            blends = (base.points.lerp(own.points, trust).numpy() for trust in _TRUSTS)
            losses = [np.bincount(stretches, np.nansum(np.abs(truth - each) * weights, 1)) for each in blends]
            best, bound = _surest(np.array(losses), prior)
            views.append((bound, float(_TRUSTS[best]), reads_all, own))
        _, trust, reads_all, own = min(views, key=lambda view: view[0])
        model.trust.fill_(trust)
        model.reads_all.fill_(reads_all)

        points, spreads = (each.numpy() for each in base.towards(own, trust))
        errors, count = truth - points, int(stretches.max()) + 1
        quantiles = backtest.quantiles_of(
            errors / np.where(errors < 0, spreads[..., 0], spreads[..., 1]), count
        )
        # The backtest judged the baseline alone, so it says less the more the network is trusted.
        earlier = _BACKTEST_STRETCHES * (1 - trust)
        model.quantiles.copy_(quantiles.lerp(model.baseline.quantiles.cpu(), earlier / (earlier + count)))

        def mean(errors: np.ndarray, scale: np.ndarray) -> float:
            return float((np.abs(errors) * scale)[~np.isnan(truth)].mean())

        return {
            "loss": mean(truth - own.points.numpy(), weights),
            "mase": mean(errors, weights),
            "mae": mean(errors, unit),
            "baseline_mase": mean(truth - base.points.numpy(), weights),
            "trust": trust,
            "reads_all": reads_all,
        }

    @property
    def _batch_size(self) -> int:
        return min(self.settings.batch_size, len(self.train.origins))

    @property
    def _an_epoch(self) -> int:
        return self.steps_per_epoch * self._batch_size

    def _sample(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Origins, and the most steps that each of their windows may read."""
        random = np.random.default_rng([self.settings.seed, number, 1])
        origins, window = self._draw(random), self.train.windows.preprocessing.features.window
        lengths = (window ** random.random(len(origins))).astype(int)
        return origins, np.where(
            random.random(len(origins)) < _SHORTENED, lengths, len(self.train.windows.target)
        )

    def _draw(self, random: np.random.Generator) -> np.ndarray:
        return random.choice(self.train.origins, min(self._an_epoch, len(self.train.origins)), False)

    @cached_property
    def _validated(self) -> np.ndarray:
        return thinned(self.valid.origins, min(_MOST_VALIDATED, _MOST_COST // 4 // self.valid.windows.cost))

    @cached_property
    def _validation(self) -> tuple[np.ndarray, ...]:
        """Each window's stretch, its truth in its own unit, that unit, and its weight."""
        windows, parts = self.valid.windows, []
        for block in windows.in_blocks(self._validated):
            window, truth = windows.with_truth(block)
            parts.append((truth.numpy(), window.unit.numpy(), windows.weights(block, window)))
        return windows.stretches(self._validated), *map(np.concatenate, zip(*parts, strict=True))

    def _forecasts(self, model: Network, reads_all: float) -> tuple[Forecasts, Forecasts]:
        """The baseline's and the network's on validation."""
        windows, device, parts = self.valid.windows, model.trust.device, []
        if None not in self._members:
            self._members[None] = _members(model, windows, self._validated)
        for rows in windows.in_blocks(np.arange(len(self._validated))):
            window = to_device(windows.cut(self._validated[rows]), device)
            members = self._members[None][rows[0] : rows[-1] + 1]
            base, own = model.both(window, members, torch.tensor(reads_all, device=device))
            parts.append([each.cpu() for each in (*base, window.floored(own.points), own.spreads)])
        joined = [torch.cat(each) for each in zip(*parts, strict=True)]
        return Forecasts(*joined[:2]), Forecasts(*joined[2:])


class Refit(ForecastTask):
    """One short epoch from the chosen weights, on all the data. Validation's choices stay as they are."""

    spread_weight = 0.0  # on windows that the network has seen, the spreads would shrink

    def __init__(self, task: ForecastTask, weights: dict[str, Tensor], steps: int) -> None:
        origins = np.union1d(task.train.origins, task.valid.origins)
        super().__init__(task.settings, Part(task.valid.windows, origins), task.valid)
        self._weights, self.steps_per_epoch = weights, steps

    def build_model(self) -> Network:
        network = Network(self.settings, self.train.windows.preprocessing.features)
        network.load_state_dict(self._weights)
        backtest.fit(network.baseline, *self.train)
        # The network corrects the baseline as it was, so the more it is trusted, the less that may change.
        for name in "effects", "linear", "mixture":
            network.baseline.get_buffer(name).lerp_(self._weights[f"baseline.{name}"], network.trust)
        network.baseline.spread.copy_(self._weights["baseline.spread"])  # the quantiles are multiples of it
        return network

    def _draw(self, random: np.random.Generator) -> np.ndarray:
        """The network has yet to see the newest windows, so they come more often than the others."""
        origins = super()._draw(random)
        is_new = random.random(len(origins)) < _NEWEST_SHARE
        return np.where(is_new, random.choice(self.valid.origins, len(origins)), origins)


@torch.no_grad()
def _members(
    model: Network, windows: Windows, origins: np.ndarray, lengths: np.ndarray | None = None
) -> Tensor:
    blocks = windows.in_blocks(np.arange(len(origins)))
    cuts = (windows.cut(origins[rows], None if lengths is None else lengths[rows]) for rows in blocks)
    return torch.cat([model.baseline(to_device(window, model.trust.device)) for window in cuts])


def _surest(losses: np.ndarray, prior: int) -> tuple[int, float]:
    """Of losses (candidates, stretches), the candidate whose gain over the prior one is surest to be large.

    Also returns its loss, with a margin for chance. The margin is wide if there are few stretches.
    """
    count, changes = losses.shape[1], losses - losses[prior]
    if count < 2:
        return prior, float(losses[prior].mean())
    bounds = losses.mean(1) + (1 + 8 / (count - 1)) * changes.std(1, ddof=1) / math.sqrt(count)
    # A few stretches can all favour the network for one reason that will not recur, such as a shift.
    bounds[np.abs(_TRUSTS - _TRUSTS[prior]) > count / _TRUSTED_STRETCHES] = np.inf
    best = int(bounds.argmin()) if bounds.min() < bounds[prior] else prior
    return best, float(bounds[best])
