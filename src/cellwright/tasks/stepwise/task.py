"""An answer at each step, as the training loop sees it."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.stepwise.features import Features
from cellwright.tasks.stepwise.lanes import draw_lanes
from cellwright.tasks.stepwise.linear import drifts, linear_models
from cellwright.tasks.stepwise.network import LINEAR_MEMBERS, MEMBERS, Network, blended
from cellwright.tasks.targets import OneLabel, Target
from cellwright.training.task import Outcome, State

_PASSES_AN_EPOCH = 4
_FEWEST_UPDATES, _MOST_UPDATES = 30, 150  # an epoch
_LONGEST_STRETCH, _WARM_UP = 32, 2  # in windows
_COLD_WEIGHT = 0.05  # of the first step after a cut: a later file may begin as abruptly
_MOST_COMPARED = 1 << 15  # outputs of the validation part on which the blend is chosen
_BLOCKS = 8
_LARGE_GAIN = 0.1  # as a share of the loss of a constant answer
_MOST_FITTED, _MOST_FITTED_OUTPUTS = (
    50_000,
    1 << 20,
)  # rows, and their outputs, for what is fitted before training
_REFIT_SHARE = 0.3  # of the updates that led to the best weights
_BLENDS = torch.tensor([each for each in itertools.product(range(5), repeat=MEMBERS) if sum(each) == 4]) / 4


class Part(NamedTuple):
    """The training or the validation rows."""

    x: Tensor  # (rows, width), for all series end to end
    starts: np.ndarray
    truth: np.ndarray  # for all rows
    scored: np.ndarray  # the numbers of this part's rows

    def spans(self, lead: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The first row and length of what is read of each series: from its start, or `lead` rows early."""
        bounds = self.scored.searchsorted(self.starts)
        has_rows = np.diff(bounds) > 0
        firsts, ends = self.starts[:-1][has_rows], self.scored[bounds[1:][has_rows] - 1] + 1
        if lead is not None:
            firsts = np.maximum(firsts, self.scored[bounds[:-1][has_rows]] - lead)
        return firsts, ends - firsts

    def is_read(self) -> np.ndarray:
        """Marks the rows of the `spans`."""
        (firsts, lengths), count = self.spans(), len(self.truth)
        begun, ended = (
            np.bincount(rows, minlength=count)[:count].cumsum() for rows in (firsts, firsts + lengths)
        )
        return begun > ended


class Batch(NamedTuple):
    x: Tensor
    drifted: Tensor
    resets: Tensor
    truth: Tensor
    weights: Tensor  # 0 for a row that is read but not scored


class StepTask:
    """Truncated backpropagation through time: each update takes a window of each lane, and keeps its state.

    With `whole_series`, where a series begins means something, as it does for an engine. Otherwise the file
    just happens to begin there.
    """

    item_name = "steps"

    def __init__(
        self,
        settings: Settings,
        features: Features,
        target: Target,
        train: Part,
        valid: Part,
        whole_series: bool,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        self.settings, self.features, self.target, self.criterion = (
            settings,
            features,
            target,
            target.criterion,
        )
        self.train, self.valid, self._whole_series, self._weights = train, valid, whole_series, weights
        self._spans, window = train.spans(), settings.window
        updates = math.ceil(_PASSES_AN_EPOCH * self._spans[1].sum() / (settings.batch_size * window))
        self.steps_per_epoch = min(max(updates, _FEWEST_UPDATES), _MOST_UPDATES)
        self._longest = min(_LONGEST_STRETCH, self.steps_per_epoch) * window
        if not whole_series:
            self._longest = min(self._longest, math.ceil(self._spans[1].max() / 2))
        # A row that is not scored gets any target, so that its loss is finite before it is weighted by zero.
        self._truth = np.repeat(train.truth[train.scored[:1]], len(train.truth), 0)
        self._is_scored = np.zeros(len(train.truth), np.float32)
        self._truth[train.scored], self._is_scored[train.scored] = train.truth[train.scored], 1

        rows = train.scored[
            _sample(len(train.scored), min(_MOST_FITTED, _MOST_FITTED_OUTPUTS // target.width))
        ]
        x, truth, count = train.x[rows], train.truth[rows], len(features.numbers)
        series, self._drifts = train.starts.searchsorted(rows, "right"), torch.zeros(x.shape[1])
        self._drifts[:count] = torch.tensor(drifts(x[:, :count].numpy(), series, target.strata(truth)))
        self._linear = linear_models(x, torch.from_numpy(truth), self._drifts, target)

    def build_model(self) -> Network:
        network = Network(
            self.settings, self.train.x.shape[1], self.features.measured, copy.deepcopy(self.target)
        )
        if self._weights:
            network.load_state_dict(self._weights)
        elif averages := network.remembering.averages:
            rows = np.flatnonzero(self.train.is_read())[:_MOST_FITTED]
            resets = torch.from_numpy(np.isin(rows, self.train.starts))[:, None]
            averages.fit(self.train.x[rows, None], resets)
        network.linear.copy_(self._linear)
        return network

    def refit(self, weights: dict[str, Tensor], steps: int) -> "StepTask | None":
        """On the rows that were held out too, which may be the newest. A file of its own stays held out."""
        if self.valid.x is not self.train.x:
            return None
        everything = self.train._replace(scored=np.union1d(self.train.scored, self.valid.scored))
        task = StepTask(
            self.settings, self.features, self.target, everything, self.valid, self._whole_series, weights
        )
        has_networks = bool(weights["shares"][LINEAR_MEMBERS:].any())
        task.steps_per_epoch = min(math.ceil(_REFIT_SHARE * steps), 2 * _MOST_UPDATES) if has_networks else 1
        return task

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Batch | None]:
        random, window = np.random.default_rng([self.settings.seed, epoch]), self.settings.window
        size = self.steps_per_epoch * window, self.settings.batch_size
        lanes = draw_lanes(*self._spans, self._longest, *size, random)
        warmth = np.square(lanes.places / min(_WARM_UP * window, self._longest / 4), dtype=np.float32)
        is_cold = lanes.is_cut | (not self._whole_series)
        weights = self._is_scored[lanes.rows] * np.where(is_cold, (_COLD_WEIGHT + warmth).clip(max=1), 1)
        weights /= max(weights.mean(), 1e-12)
        noise = random.standard_normal((lanes.stretches.max() + 1, len(self._drifts)), np.float32)
        offsets = torch.from_numpy(noise) * self._drifts
        for start in range(first * window, size[0], window):
            own = slice(start, start + window), share
            if not (rows := lanes.rows[own]).size:
                yield None
                continue
            x = _take(self.train.x, rows)
            others = lanes.places[own] == 0, self._truth[rows.ravel()], weights[own].ravel()
            yield Batch(x, x + _take(offsets, lanes.stretches[own]), *map(torch.from_numpy, others))

    def outcome(self, model: Any, batch: Batch, state: State) -> Outcome:
        steady, first = model.steady(batch.drifted, state[: len(state) // 2], resets=batch.resets)
        remembering, second = model.remembering(batch.x, state[len(state) // 2 :], resets=batch.resets)
        losses = [
            model.target.losses(outputs.flatten(0, 1), batch.truth) for outputs in (steady, remembering)
        ]
        objective, count = (sum(losses) * batch.weights).mean(), len(batch.weights)
        return Outcome(objective, count, objective.item() * count / len(losses), count, first + second)

    def validate(self, model: Network) -> dict[str, float]:
        """Also sets the members' shares."""
        x, _, truth, scored = self.valid
        members, truth = torch.empty(len(scored), MEMBERS, model.target.width), truth[scored]
        spans = self.valid.spans(_LONGEST_STRETCH * self.settings.window)
        for rows, outputs in model.read(x, *spans, (model.steady, model.remembering)):
            places = scored.searchsorted(rows.numpy()).clip(max=len(scored) - 1)
            is_scored = scored[places] == rows.numpy()
            members[places[is_scored]] = outputs[is_scored]
        shares = _best_blend(members, truth, model.target, model.shares.device)
        model.shares.copy_(shares)
        scores = model.target.validate([(blended(members, shares), truth)])
        return scores | {"recurrent_share": float(shares[LINEAR_MEMBERS:].sum())}


def _sample(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _take(table: Tensor, rows: np.ndarray) -> Tensor:
    return table.index_select(0, torch.from_numpy(rows.ravel())).view(*rows.shape, -1)


def _best_blend(members: Tensor, truth: np.ndarray, target: Target, device: torch.device) -> Tensor:
    """The shares with the least loss. The recurrent members get none unless they show skill."""
    rows = np.flatnonzero(truth >= 0) if isinstance(target, OneLabel) else np.arange(len(truth))
    rows = rows[_sample(len(rows), max(_MOST_COMPARED // target.width, 1000))]
    members, wanted = members[rows].to(device), torch.from_numpy(truth[rows]).to(device)
    losses = torch.stack([target.losses(blended(members, each), wanted) for each in _BLENDS.to(device)]).cpu()
    means = losses.mean(1)
    best, linear = means.argmin(), means.masked_fill(_BLENDS[:, LINEAR_MEMBERS:].any(1), torch.inf).argmin()
    guessing = float(target.losses(torch.zeros_like(members[:, 0]), wanted).mean())
    return _BLENDS[best if _shows_skill((losses[linear] - losses[best]).numpy(), guessing) else linear]


def _shows_skill(gains: np.ndarray, guessing: float) -> bool:
    """Whether these gains on each row are more than chance. `guessing` is the loss of a constant answer.

    Validation tries many blends in many epochs, so it asks for three standard errors. Neighbouring rows err
    together, so the error is also estimated from a few long blocks. A large gain needs less, as it may well
    come from one block, such as the one that has the flood.
    """
    if len(gains) < 2:
        return False
    blocks = np.array([block.mean() for block in np.array_split(gains, min(_BLOCKS, len(gains)))])
    by_row, by_block = (each.std(ddof=1) / math.sqrt(len(each)) for each in (gains, blocks))
    is_large = gains.mean() > _LARGE_GAIN * guessing
    return gains.mean() > (max(2 * by_row, by_block) if is_large else 3 * max(by_row, by_block))
