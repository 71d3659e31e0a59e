"""Whole training steps of the language model (loss, clipping and update too), on random tokens."""

import itertools
from typing import Any

import numpy as np

from cellwright.bench.problem import Contender, Problem, product_flops
from cellwright.data.streams import Streams
from cellwright.tasks.lm import PRESETS
from cellwright.tasks.lm.network import Implementation, Network
from cellwright.tasks.lm.task import LanguageTask
from cellwright.training.learner import Learner

_SETTINGS = PRESETS["zaremba-small"]
_TOKENS_PER_STEP = _SETTINGS.batch_size * _SETTINGS.unroll
_VOCABULARY_SIZE = 10_000  # the Penn Treebank's


def ours(problem: Problem) -> Contender:
    return _contender("cellwright")


def plain(problem: Problem) -> Contender:
    return _contender("torch")


def flops() -> int:
    network = Network(_SETTINGS, _VOCABULARY_SIZE)
    return product_flops(_TOKENS_PER_STEP, [*network.recurrent.parameters(), network.output_weight], True)


def _contender(implementation: Implementation) -> Contender:
    tokens = np.random.default_rng(0).integers(_VOCABULARY_SIZE, size=100 * _TOKENS_PER_STEP)
    streams = Streams(tokens, 0, _SETTINGS.batch_size, _SETTINGS.unroll)
    learner = Learner(LanguageTask(_SETTINGS, _VOCABULARY_SIZE, streams, streams, implementation), _SETTINGS)
    windows, weights = itertools.cycle(streams.windows()), list(learner.model.parameters())
    initial = [weight.detach().clone() for weight in weights]

    def read(outcome: Any) -> list[Any]:
        """The loss and the update: after one step, the weights would agree whatever the gradients were."""
        return [outcome.loss, *(weight - before for weight, before in zip(weights, initial, strict=True))]

    return Contender(lambda: learner.step(next(windows), _SETTINGS.learning_rate), read)
