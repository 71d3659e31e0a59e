"""Tasks whose data is a set of separate examples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from cellwright.data.batching import shuffled_batches
from cellwright.tasks.settings.base import Settings


class ExampleTask(ABC):
    """Supplies a `Task`'s batches. `train` and `lengths` hold each training example's index and length."""

    def __init__(self, settings: Settings, train: np.ndarray, lengths: np.ndarray) -> None:
        self._train, self._lengths = train, lengths
        self._batch_size, self._seed = settings.batch_size, settings.seed
        self.steps_per_epoch = math.ceil(len(train) / settings.batch_size)

    @abstractmethod
    def training_batch(self, indices: np.ndarray) -> Any:
        """Anything random in it must come from torch's generator, which checkpoints keep."""

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Any]:
        for places in shuffled_batches(self._lengths, self._batch_size, self._seed, epoch)[first:]:
            yield self.training_batch(self._train[places[share]]) if len(places[share]) else None
