"""From a numeric sequence to the vectors that a network reads."""

from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.batching import fingerprint, scoring_batches
from cellwright.data.spool import Sequences
from cellwright.errors import InputError
from cellwright.tasks.gaps import bridged
from cellwright.tasks.pooled.coding import MOST_STEPS, Inputs, check_steps
from cellwright.tasks.settings.supervised import Settings

_USUAL_STEPS = 32  # that the default stride leaves of a sequence
_WIDEST_STEP = 512  # values that the default stride may join
_EMBEDDING_SIZE = 64
_MOST_DEVIATIONS = 100.0
_VALUES_AT_ONCE = 1 << 18


class Recordings:
    """All have the number of channels that is given, or else that the first one has."""

    def __init__(self, channels: int = 0) -> None:
        self.channels, self.values = channels, Sequences(np.float64, (channels,))
        self.fingerprints = array("q")

    @classmethod
    def of(cls, steps: np.ndarray, lengths: np.ndarray) -> Self:
        """Sequences that follow one another in one array (steps, channels). They get no fingerprints."""
        recordings = cls(steps.shape[1])
        recordings.values.extend(steps, lengths)
        return recordings

    def blocks(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Some indices at a time, with their values (time, batch, channels) and a mask of the real steps."""
        for places in scoring_batches(self.values.lengths()[indices], _VALUES_AT_ONCE // self.channels):
            values, lengths = self.values.padded(indices[places])
            yield indices[places], values, np.arange(len(values))[:, None] < lengths

    def put(self, content: np.ndarray) -> int:
        if not self.channels:
            self.channels, self.values = content.shape[1], Sequences(np.float64, content.shape[1:])
        if content.shape[1] != self.channels:
            raise InputError(
                f"has {content.shape[1]} channels of {len(content)} steps; "
                f"give {self.channels}, as in the first training example"
            )
        check_steps(len(content), MOST_STEPS, "steps")
        self.values.append(content)
        self.fingerprints.append(fingerprint(content.tobytes()))
        return content.size

    def __len__(self) -> int:
        return len(self.values)


class SequenceBatch(NamedTuple):
    features: Tensor  # (time, batch, width)
    lengths: Tensor


@dataclass
class SequenceCoding:
    means: list[float]
    deviations: list[float]
    changes: list[float]  # the root mean square of each channel's change in a step
    has_gaps: bool
    stride: int
    length: int | None  # that all training sequences had

    @classmethod
    def fit(cls, recordings: Recordings, train: np.ndarray, settings: Settings) -> Self:
        def examples() -> Iterator[np.ndarray]:
            return (np.where(real[..., None], values, np.nan) for _, values, real in recordings.blocks(train))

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
            any(np.isnan(values).any() for _, values, _ in recordings.blocks(train)),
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

    def describe(self) -> str:
        return f"{self.channels} channel{'s' * (self.channels > 1)}, stride {self.stride}"

    def store(self) -> Recordings:
        return Recordings(self.channels)

    def inputs(self, store: Recordings) -> Inputs:
        """The features are worked out once, and joined anew for each batch."""
        preprocessing, lengths = Preprocessing(self), store.values.lengths()
        features, places = Sequences(np.float32, (self.width,)), np.empty(len(store), np.int64)
        for indices, values, real in store.blocks(np.arange(len(store))):
            places[indices] = len(features) + np.arange(len(indices))
            block, _ = preprocessing.features(torch.from_numpy(values), torch.from_numpy(lengths[indices]))
            features.extend(block.numpy().swapaxes(0, 1)[real.T], lengths[indices])

        def batch(indices: np.ndarray, training: bool) -> SequenceBatch:
            steps, lengths = map(torch.from_numpy, features.padded(places[indices]))
            # Training shifts the steps within their groups, so that a pattern is learnt wherever it falls.
            return preprocessing.joined(
                steps, lengths, int(torch.randint(self.stride, ())) if training else 0
            )

        return Inputs(-(-lengths // self.stride), batch)

    def encoder(self, settings: Settings, outputs: int) -> "SequenceEncoder":
        return SequenceEncoder(self.width * self.stride, settings.embedding_size or _EMBEDDING_SIZE)


class Preprocessing(nn.Module):
    """From float64 values (time, batch, channels), with NaN where one is missing, to a network's batch."""

    def __init__(self, coding: SequenceCoding) -> None:
        super().__init__()
        self.has_gaps, self.stride = coding.has_gaps, coding.stride
        # No buffer, which export would narrow to float32.
        self.scaling = torch.tensor([coding.means, coding.deviations, coding.changes], dtype=torch.float64)

    def forward(self, values: Tensor, lengths: Tensor) -> SequenceBatch:
        return self.joined(*self.features(values, lengths))

    def features(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's scaled value, its scaled change, and, if training had gaps, a flag for one.

        A gap is bridged by a straight line, and a channel without any value stays at its mean. Steps of NaN
        at the end are padding, so the lengths are returned too.
        """
        (means, deviations, changes), times = self.scaling, torch.arange(values.shape[0])[:, None]
        values = (values - means).where((times < lengths)[..., None], torch.nan)
        missing = values.isnan()
        lengths = ((times + 1) * (~missing).any(2)).amax(0)
        is_real = (times < lengths)[..., None]
        if torch.compiler.is_exporting() or (missing & is_real).any():
            values = bridged(values)
        values = values.nan_to_num()
        change = values - values[(times[:, 0] - 1).clamp(min=0)]
        features = torch.cat([values / deviations, change / changes, *[missing] * self.has_gaps], 2)
        return features.float().clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).where(is_real, 0), lengths

    def joined(self, features: Tensor, lengths: Tensor, shift: int = 0) -> SequenceBatch:
        """Every `stride` steps as one, after `shift` steps of zeros."""
        steps, stride = features.shape[0], self.stride
        # Export gets a spare group, as it would take a size that is 1 in its example for a constant.
        groups = (steps + shift + stride - 1) // stride + torch.compiler.is_exporting()
        padded = functional.pad(features, (0, 0, 0, 0, shift, groups * stride - steps - shift))
        joined = padded.unflatten(0, (groups, stride)).transpose(1, 2).flatten(2)
        return SequenceBatch(joined, (lengths + shift + stride - 1) // stride)


class SequenceEncoder(nn.Module):
    mean_weight = 2.0  # a unit's mean over time is smaller than its maximum

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.output_size, self.linear = size, nn.Linear(width, size)

    def forward(self, batch: SequenceBatch) -> tuple[Tensor, float]:
        return self.linear(batch.features), 0.0

    def inherit(self, earlier: Self) -> None:
        self.load_state_dict(earlier.state_dict())


def _mean(arrays: Iterator[np.ndarray]) -> np.ndarray:
    """Of each channel, over the values that are present."""
    total: Any = 0.0
    count: Any = 0
    for values in arrays:
        present = ~np.isnan(values)
        total, count = total + values.sum((0, 1), where=present), count + present.sum((0, 1))
    return total / np.maximum(count, 1)
