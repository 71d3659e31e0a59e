"""The speed of whole training steps, beside the same network on torch.nn."""

import statistics
import time
from typing import get_args

import numpy as np

from cellwright.data.streams import Streams
from cellwright.tasks.lm.network import Implementation
from cellwright.tasks.lm.settings import Settings
from cellwright.tasks.lm.task import LanguageTask
from cellwright.training.learner import Learner

_WARM_UP_STEPS, _STEPS_PER_TURN = 3, 5


def step_seconds(settings: Settings, vocabulary_size: int, turns: int = 8) -> dict[str, float]:
    """The median time of a step (forward, loss, backward, clipping, update) for "cellwright" and "torch".

    Both use the same loop and optimiser on random tokens. They take turns, so that a busy machine slows both.
    """
    count = settings.batch_size * settings.unroll * _STEPS_PER_TURN
    tokens = np.random.default_rng(0).integers(vocabulary_size, size=count)
    streams = Streams(tokens, 0, settings.batch_size, settings.unroll)
    learners = {
        name: Learner(LanguageTask(settings, vocabulary_size, streams, streams, name), settings)
        for name in get_args(Implementation)
    }
    times: dict[str, list[float]] = {name: [] for name in learners}
    for _ in range(turns):
        for name, learner in learners.items():
            for window in streams.windows():
                started = time.perf_counter()
                learner.step(window, settings.learning_rate)
                times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[_WARM_UP_STEPS:]) for name, seconds in times.items()}
