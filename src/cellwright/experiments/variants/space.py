"""The hyperparameters of each trial, and how much each of them matters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from cellwright.experiments.settings.variants import Search

Point = dict[str, Any]

_FEWEST_FOR_IMPORTANCE = 10


class Space:
    """Trial number i of every cell has the same point.

    With separate searches, one cell's best trials can all be better than another's by the luck of the draw,
    and Welch's test would take that for a difference between the cells.
    """

    def __init__(self, search: Search, seed: int) -> None:
        self._seed = seed
        self.distributions: dict[str, Any] = {
            "width": IntDistribution(search.min_width, search.max_width, log=True),
            "learning_rate": FloatDistribution(search.min_rate, search.max_rate, log=True),
            "one_minus_momentum": FloatDistribution(1 - search.max_momentum, 1, log=True),
            "input_noise": FloatDistribution(0, search.max_noise),
        }

    def seed_of(self, index: int) -> int:
        return int(np.random.SeedSequence([self._seed, index]).generate_state(1)[0])

    def point(self, index: int) -> Point:
        sampler = optuna.samplers.RandomSampler(self.seed_of(index))
        return optuna.create_study(sampler=sampler).ask(self.distributions).params

    def importance(self, points: Sequence[Point], scores: Sequence[float | None]) -> dict[str, float] | None:
        """The share of the scores' variance that each hyperparameter explains by itself, by fANOVA.

        A diverged trial has no score, and counts as the worst: leaving it out would acquit its cause.
        """
        finished = [score for score in scores if score is not None]
        if len(finished) < _FEWEST_FOR_IMPORTANCE or len(set(finished)) < 2:
            return None
        # Optuna integrates over each range on a linear scale, so it is given the scale of the search.
        scales = {name: math.log if each.log else float for name, each in self.distributions.items()}
        flat: dict[str, BaseDistribution] = {
            name: FloatDistribution(scales[name](each.low), scales[name](each.high))
            for name, each in self.distributions.items()
        }
        study = optuna.create_study()
        for point, score in zip(points, scores, strict=True):
            scaled = {name: scales[name](point[name]) for name in flat}
            value = max(finished) if score is None else score
            study.add_trial(optuna.create_trial(params=scaled, distributions=flat, value=value))
        shares = optuna.importance.FanovaImportanceEvaluator(seed=0).evaluate(study)
        return {name.removeprefix("one_minus_"): float(shares[name]) for name in flat}
