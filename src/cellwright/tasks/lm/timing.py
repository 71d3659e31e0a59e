"""The speed of whole training steps, beside the same network on torch.nn."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import get_args

import numpy as np
import torch

from cellwright.data.corpus import LINE_END
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import UNKNOWN, Vocabulary
from cellwright.tasks.lm.lexicon import Batch, Lexicon, Reader, Text
from cellwright.tasks.lm.network import Implementation
from cellwright.tasks.lm.task import LanguageTask
from cellwright.tasks.settings.lm import Settings
from cellwright.training.learner import Learner

_WARM_UP_STEPS, _STEPS_PER_TURN = 3, 5


def on_random_tokens(
    settings: Settings, vocabulary_size: int, implementation: Implementation
) -> tuple[Learner, Iterator[Batch]]:
    """A learner, and endless batches for it."""
    lexicon = Lexicon(Vocabulary([UNKNOWN, LINE_END, *map(str, range(vocabulary_size - 2))]))
    tokens = np.random.default_rng(0).integers(
        vocabulary_size, size=100 * settings.batch_size * settings.unroll
    )
    text = Text(
        Streams(tokens, settings.batch_size, settings.unroll), Reader(lexicon, lexicon.vocabulary.tokens)
    )
    task = LanguageTask(
        settings, lexicon, text, text, torch.ones(vocabulary_size), implementation=implementation
    )
    return Learner(task, settings), itertools.cycle(text.batches())


def step_seconds(settings: Settings, vocabulary_size: int, turns: int = 8) -> dict[str, float]:
    """The median time of a step (forward, loss, backward, clipping, update) for "cellwright" and "torch".

    Both use the same loop and optimiser on random tokens. They take turns, so that a busy machine slows both.
    """
    learners = {name: on_random_tokens(settings, vocabulary_size, name) for name in get_args(Implementation)}
    times: dict[str, list[float]] = {name: [] for name in learners}
    for _ in range(turns):
        for name, (learner, batches) in learners.items():
            for batch in itertools.islice(batches, _STEPS_PER_TURN):
                started = time.perf_counter()
                learner.step(batch, settings.learning_rate)
                times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[_WARM_UP_STEPS:]) for name, seconds in times.items()}
