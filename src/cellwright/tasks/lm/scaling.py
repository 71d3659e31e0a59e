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
        (2e4, 192, 24, 32, 0.55, 0.5),
        (2e5, 256, 18, 32, 0.45, 0.45),
        (1e6, 384, 14, 64, 0.35, 0.3),
        (1e7, 512, 4, 96, 0.1, 0.05),
        (1e8, 768, 1, 128, 0.0, 0.0),
    ],
    "char": [
        (2e4, 128, 30, 32, 0.2, 0.5),
        (2e5, 192, 26, 32, 0.1, 0.32),
        (1e6, 256, 20, 32, 0.08, 0.15),
        (1e7, 384, 6, 64, 0.0, 0.0),
        (1e8, 512, 2, 128, 0.0, 0.0),
    ],
}
_BY_UNIT: dict[str, dict[str, Any]] = {
    "word": {"word_dropout": 0.05, "activation_penalty": 3.0, "change_penalty": 1.0, "embedding_rate": 2.0},
    "char": {"input_dropout": 0.0, "activation_penalty": 1.0, "change_penalty": 1.0},
}
_RATE_TIMES_WIDTH = {"word": 2.56, "char": 3.84}
_DROPOUT_A_DOUBLING, _MOST_DROPOUT = 0.05, 0.7  # of the width, or of the epochs
_DECAY_EPOCHS = {"word": 3.0, "char": 6.0}  # weights that get no gradient shrink by 1 / e in that time
_MOST_WEIGHT_DECAY = 0.3
_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 100, 4
_SAMPLES = 1500
_OF_PLATEAUS = {"patience", "decay", "decay_after", "least_gain", "plateau_steps"}


def scaled(settings: Settings, tokens: int, vocabulary: int, given: set[str], inherited: bool) -> Settings:
    """What is `given` stays, and the rest adapts to it. An `inherited` run adapts only epochs and batch."""
    sizes, *columns = zip(*_BY_SIZE[settings.unit], strict=True)
    width, epochs, batch, *dropouts = (
        float(np.interp(math.log(tokens), np.log(sizes), each)) for each in columns
    )
    most = 32 if given.issuperset(settings.scaled) else 16 * round(batch / 16)
    if inherited:
        given = given | {*settings.scaled} - {"epochs", "patience"}

    def fill(**values: Any) -> None:
        nonlocal settings
        settings = replace(settings, **{name: value for name, value in values.items() if name not in given})

    # A short text needs smaller batches, or its epochs hold too few updates to learn from.
    fill(batch_size=min(most, max(tokens // (settings.unroll * _FEWEST_STEPS_PER_EPOCH), _SMALLEST_BATCH)))
    if settings.embedding_size != settings.hidden_size:  # or the two could no longer be tied
        fill(hidden_size=32 * round(width / 32))
    fill(
        **_BY_UNIT[settings.unit],
        calibrate=True,
        random_start=True,
        schedule="steps" if given & _OF_PLATEAUS else "linear",
    )
    if settings.softmax == "full" and vocabulary > 2 * _SAMPLES:
        fill(samples=_SAMPLES)
    # Other cells may be unstable at a high rate, or hold their memory in weights that must not be dropped.
    sturdy = settings.cell in BUILT_IN and BUILT_IN[settings.cell][0] in ("LSTM", "GRU")
    doublings = math.log2(settings.hidden_size / width)
    if settings.schedule == "linear":
        fill(epochs=round(epochs), patience=None)
        doublings += math.log2(settings.epochs / epochs)
        if sturdy and settings.optimizer != "sgd":
            fill(learning_rate=_rounded(_RATE_TIMES_WIDTH[settings.unit] / max(settings.hidden_size, 256)))
        steps = _DECAY_EPOCHS[settings.unit] * tokens / (settings.batch_size * settings.unroll)
        fill(weight_decay=_rounded(min(1 / (settings.learning_rate * steps), _MOST_WEIGHT_DECAY)))
    dropout, weight_dropout = (
        round(min(max(0.0, rate + _DROPOUT_A_DOUBLING * doublings), _MOST_DROPOUT), 2) for rate in dropouts
    )
    fill(dropout=dropout, weight_dropout=weight_dropout if sturdy else 0.0)
    return settings


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
