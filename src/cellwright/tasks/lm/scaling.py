"""The settings that a language model takes from the size of its text."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cellwright.registry import BUILT_IN
from cellwright.tasks.settings.lm import Settings

# Training tokens, width, epochs, batch size, dropout and weight dropout. Texts between two rows get
# values between theirs, by the logarithm of the size.
_BY_SIZE = {
    "word": [
        (2e3, 128, 80, 32, 0.55, 0.5),
        (2e4, 192, 30, 32, 0.55, 0.5),
        (2e5, 256, 18, 32, 0.45, 0.45),
        (1e6, 384, 14, 64, 0.35, 0.3),
        (1e7, 512, 4, 96, 0.1, 0.05),
        (1e8, 768, 1, 128, 0.0, 0.0),
    ],
    "char": [
        (2e3, 96, 80, 32, 0.25, 0.5),
        (2e4, 128, 36, 32, 0.2, 0.5),
        (2e5, 192, 23, 32, 0.1, 0.35),
        (1e6, 256, 20, 32, 0.08, 0.15),
        (1e7, 384, 6, 64, 0.0, 0.0),
        (1e8, 512, 2, 128, 0.0, 0.0),
    ],
}
_BY_UNIT: dict[str, dict[str, Any]] = {
    "word": {"word_dropout": 0.05, "activation_penalty": 3.0, "change_penalty": 1.0, "embedding_rate": 2.0},
    "char": {"input_dropout": 0.0, "activation_penalty": 1.0, "change_penalty": 1.0},
}
_RATES = {"word": (0.01, 256), "char": (0.02, 192)}  # up to that width; then in inverse proportion to it
_DROPOUT_A_DOUBLING, _MOST_DROPOUT = 0.05, 0.7  # of the width, or of the epochs
_DECAY_EPOCHS = {"word": 3.0, "char": 6.0}  # weights that get no gradient shrink by 1 / e in that time
_MOST_WEIGHT_DECAY = 0.3
_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 100, 4
_SAMPLES = 1500
_OF_PLATEAUS = {"patience", "decay", "decay_after", "least_gain", "plateau_steps"}


def scaled(settings: Settings, tokens: int, vocabulary: int, given: set[str], inherited: bool) -> Settings:
    """What is `given` stays, and the rest adapts to it. `inherited` settings are an earlier run's."""
    if settings.auto and inherited:
        settings = _for_tuning(settings, given)
    elif settings.auto:
        samples = _SAMPLES if settings.softmax == "full" and vocabulary > 2 * _SAMPLES else 0
        settings = _filled(settings, given, samples=samples, calibrate=True, random_start=True)
        # A high rate and the penalties harm unbounded cells, a word encoder and pretrained vectors.
        gated = BUILT_IN.get(settings.cell, [None])[0] in ("LSTM", "GRU")
        if gated and not (settings.spelling or settings.vectors):
            return _gated(settings, tokens, given)
    return _with_batch(settings, tokens, given, settings.batch_size)


def _for_tuning(settings: Settings, given: set[str]) -> Settings:
    """Gently, and until validation stalls, so as to keep what the network has learnt."""
    names = () if settings.optimizer == "sgd" else ("learning_rate", "weight_decay", "embedding_rate")
    gentle = {name: min(getattr(settings, name), getattr(Settings, name)) for name in names}
    return _filled(settings, given, schedule="steps", **gentle)


def _gated(settings: Settings, tokens: int, given: set[str]) -> Settings:
    sizes, *columns = zip(*_BY_SIZE[settings.unit], strict=True)
    width, epochs, batch, *rates = (
        float(np.interp(math.log(tokens), np.log(sizes), each)) for each in columns
    )
    settings = _with_batch(settings, tokens, given, 16 * round(batch / 16))
    if not (settings.embedding_size and settings.shares_embedding):  # or the two could no longer be tied
        settings = _filled(settings, given, hidden_size=32 * round(width / 32))
    schedule = "steps" if given & _OF_PLATEAUS else "linear"
    settings = _filled(settings, given, schedule=schedule, **_BY_UNIT[settings.unit])
    doublings = math.log2(settings.hidden_size / width)
    if settings.schedule == "linear":
        settings = _annealed(_filled(settings, given, epochs=round(epochs), patience=None), tokens, given)
        doublings += math.log2(settings.epochs / epochs)
    dropout, weight_dropout = (
        round(min(max(0.0, rate + _DROPOUT_A_DOUBLING * doublings), _MOST_DROPOUT), 2) for rate in rates
    )
    return _filled(settings, given, dropout=dropout, weight_dropout=weight_dropout)


def _annealed(settings: Settings, tokens: int, given: set[str]) -> Settings:
    """A rate that falls to zero can begin high, with much weight decay."""
    if settings.optimizer == "sgd":
        return settings
    rate, width = _RATES[settings.unit]
    settings = _filled(settings, given, learning_rate=_rounded(rate * min(1, width / settings.hidden_size)))
    steps = _DECAY_EPOCHS[settings.unit] * tokens / (settings.batch_size * settings.unroll)
    decay = min(1 / (settings.learning_rate * steps), _MOST_WEIGHT_DECAY)
    return _filled(settings, given, weight_decay=_rounded(decay))


def _with_batch(settings: Settings, tokens: int, given: set[str], most: int) -> Settings:
    """A short text needs smaller batches, or its epochs hold too few updates to learn from."""
    fitting = tokens // (settings.unroll * _FEWEST_STEPS_PER_EPOCH)
    return _filled(settings, given, batch_size=min(most, max(fitting, _SMALLEST_BATCH)))


def _filled(settings: Settings, given: set[str], **values: Any) -> Settings:
    return replace(settings, **{name: value for name, value in values.items() if name not in given})


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
