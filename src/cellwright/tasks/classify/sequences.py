"""From a numeric sequence to the vectors that a network reads."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.spool import Sequences
from cellwright.errors import InputError
from cellwright.tasks.classify.coding import MOST_STEPS, Inputs, check_steps
from cellwright.tasks.settings.classify import Settings

_USUAL_STEPS = 32  # that the default stride leaves of a sequence
_WIDEST_STEP = 512  # values that the default stride may join
_EMBEDDING_SIZE = 64
MOST_DEVIATIONS = 100.0


class Recordings:
    """All have the number of channels that is given, or else that the first one has."""

    def __init__(self, channels: int = 0) -> None:
        self.channels, self.values = channels, Sequences(np.float64, (channels,))

    def put(self, content: np.ndarray, place: str) -> int:
        if not self.channels:
            self.channels, self.values = content.shape[1], Sequences(np.float64, content.shape[1:])
        if content.shape[1] != self.channels:
            raise InputError(
                f"{place}: has {content.shape[1]} channels of {len(content)} steps; "
                f"give {self.channels}, as in the first training example"
            )
        check_steps(len(content), MOST_STEPS, "steps", place)
        self.values.append(content)
        return content.size

    def __len__(self) -> int:
        return len(self.values)


class SequenceBatch(NamedTuple):
    features: Tensor  # (time, batch, width)
    lengths: Tensor


@dataclass
class SequenceCoding:
    """Each channel gives its scaled value, its scaled change, and, if training had gaps, a flag for one."""

    means: list[float]
    deviations: list[float]
    changes: list[float]  # the root mean square of each channel's change in a step
    has_gaps: bool
    stride: int
    length: int | None  # that all training sequences had

    @classmethod
    def fit(cls, recordings: Recordings, train: np.ndarray, settings: Settings) -> Self:
        def examples() -> Iterator[np.ndarray]:
            return (recordings.values[index] for index in train)

        means = _mean(examples())
        deviations = np.sqrt(_mean((values - means) ** 2 for values in examples()))
        changes = np.sqrt(_mean(np.diff(values, axis=0) ** 2 for values in examples()))
        # A constant channel's deviation is only the rounding of its mean.
        deviations = np.where(deviations > 1e-12 * np.abs(means), deviations, np.maximum(np.abs(means), 1))
        lengths = recordings.values.lengths()[train]
        fitting = min(int(np.median(lengths)) // _USUAL_STEPS, _WIDEST_STEP // recordings.channels)
        return cls(
            means.tolist(),
            deviations.tolist(),
            np.where(changes > 0, changes, deviations).tolist(),
            any(np.isnan(values).any() for values in examples()),
            settings.stride or max(fitting, 1),
            int(lengths[0]) if (lengths == lengths[0]).all() else None,
        )

    @property
    def channels(self) -> int:
        return len(self.means)

    @property
    def width(self) -> int:
        return self.channels * (2 + self.has_gaps)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def store(self) -> Recordings:
        return Recordings(self.channels)

    def inputs(self, store: Recordings) -> Inputs:
        features = Sequences(np.float32, (self.width,))
        scaling = np.array([self.means, self.deviations, self.changes])
        for index in range(len(store)):
            features.append(self._features(store.values[index], *scaling))

        def batch(indices: np.ndarray, training: bool) -> SequenceBatch:
            steps, lengths = map(torch.from_numpy, features.padded(indices))
            # Training shifts the steps within their groups, so that a pattern is learnt wherever it falls.
            shift = int(torch.randint(self.stride, ())) if training else 0
            steps = functional.pad(steps, (0, 0, 0, 0, shift, -(len(steps) + shift) % self.stride))
            joined = steps.unflatten(0, (-1, self.stride)).transpose(1, 2).flatten(2)
            return SequenceBatch(joined, -(-(lengths + shift) // self.stride))

        return Inputs(-(-features.lengths() // self.stride), batch)

    def encoder(self, settings: Settings, classes: int) -> "SequenceEncoder":
        return SequenceEncoder(self.width * self.stride, settings.embedding_size or _EMBEDDING_SIZE)

    def _features(
        self, values: np.ndarray, means: np.ndarray, deviations: np.ndarray, changes: np.ndarray
    ) -> np.ndarray:
        """A gap is bridged by a straight line. A channel without any value stays at its mean."""
        values, missing = values - means, np.isnan(values)
        for channel in missing.any(0).nonzero()[0]:
            known = np.flatnonzero(~missing[:, channel])
            steps = np.arange(len(values))
            values[:, channel] = np.interp(steps, known, values[known, channel]) if len(known) else 0
        change = values - np.concatenate([values[:1], values[:-1]])
        parts = [values / deviations, change / changes, *[missing] * self.has_gaps]
        return np.concatenate(parts, 1).clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)


class SequenceEncoder(nn.Module):
    mean_weight = 2.0  # a unit's mean over time is smaller than its maximum

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.output_size, self.linear = size, nn.Linear(width, size)

    def forward(self, batch: SequenceBatch) -> tuple[Tensor, float]:
        return self.linear(batch.features), 0.0


def _mean(arrays: Iterator[np.ndarray]) -> np.ndarray:
    """Of each channel, over the values that are present."""
    total: Any = 0.0
    count: Any = 0
    for values in arrays:
        present = ~np.isnan(values)
        total, count = total + values.sum(0, where=present), count + present.sum(0)
    return total / np.maximum(count, 1)
