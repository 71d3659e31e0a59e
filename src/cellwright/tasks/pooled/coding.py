"""What texts and numeric sequences have in common, on their way into a network."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from cellwright.errors import InputError
from cellwright.tasks.settings.supervised import Settings

MOST_STEPS = 100_000  # of one example; training on it takes about a gigabyte


class Inputs(NamedTuple):
    """A set of examples, ready to be cut into batches."""

    lengths: np.ndarray  # in steps of the recurrent layer
    batch: Callable[[np.ndarray, bool], Any]  # of these examples, for training or not; it has `lengths`


class Store(Protocol):
    """Examples as they were read."""

    fingerprints: "array[int]"  # equal for those that the network cannot tell apart

    def put(self, content: Any) -> int:
        """Returns the example's size. The caller adds its place to the message of an InputError."""

    def __len__(self) -> int: ...


class Coding(Protocol):
    """What the training examples decided about the reading of all others."""

    def as_json(self) -> dict[str, Any]: ...

    def describe(self) -> str: ...

    def store(self) -> Store: ...

    def inputs(self, store: Any) -> Inputs: ...

    def encoder(self, settings: Settings, outputs: int) -> Any:
        """A module whose call on a batch gives `output_size` numbers a step, and scores to add.

        Pooling adds its `mean_weight` times the mean over time to the maximum. `inherit` takes the weights
        of an earlier run's encoder.
        """


def check_steps(count: int, most: int, unit: str) -> None:
    if count > most:
        raise InputError(f"has over {most:,} {unit}, the most for one example; cut it into parts")
