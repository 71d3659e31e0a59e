"""Whole training steps of the language model (loss, clipping and update too), on random tokens."""

from typing import Any

from cellwright.bench.problem import Contender, Problem, product_flops
from cellwright.tasks.lm import PRESETS
from cellwright.tasks.lm.network import Implementation
from cellwright.tasks.lm.timing import on_random_tokens

_SETTINGS = PRESETS["zaremba-small"]
_VOCABULARY_SIZE = 10_000  # the Penn Treebank's


def ours(problem: Problem) -> Contender:
    return _contender("cellwright")


def plain(problem: Problem) -> Contender:
    return _contender("torch")


def flops() -> int:
    network: Any = on_random_tokens(_SETTINGS, _VOCABULARY_SIZE, "cellwright")[0].model
    weights = [*network.recurrent.parameters(), network.output_weight]
    return product_flops(_SETTINGS.batch_size * _SETTINGS.unroll, weights, True)


def _contender(implementation: Implementation) -> Contender:
    learner, batches = on_random_tokens(_SETTINGS, _VOCABULARY_SIZE, implementation)
    weights = list(learner.model.parameters())
    initial = [weight.detach().clone() for weight in weights]

    def read(outcome: Any) -> list[Any]:
        """The loss and the update: after one step, the weights would agree whatever the gradients were."""
        return [outcome[0], *(weight - before for weight, before in zip(weights, initial, strict=True))]

    return Contender(lambda: learner.step(next(batches), _SETTINGS.learning_rate), read)
