"""Batches for truncated backpropagation through time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


class Window(NamedTuple):
    """Tensors of shape (time, streams). `real` is false where a stream has run past the end of the text."""

    inputs: torch.Tensor
    targets: torch.Tensor
    real: torch.Tensor


class Streams:
    """One text cut into `count` side-by-side streams, which are read `unroll` steps at a time.

    Every token is a target exactly once; the first is predicted from `start_token`.
    """

    def __init__(self, tokens: np.ndarray, start_token: int, count: int, unroll: int) -> None:
        self.tokens, self.start_token, self.unroll = tokens, start_token, unroll
        self._length = math.ceil(len(tokens) / count)
        self._starts = np.arange(0, len(tokens), self._length)

    def __len__(self) -> int:
        return math.ceil(self._length / self.unroll)

    def windows(self, first: int = 0) -> Iterator[Window]:
        for start in range(first * self.unroll, self._length, self.unroll):
            steps = np.arange(start - 1, min(start + self.unroll, self._length))
            positions = steps[:, None] + self._starts
            ids = self.tokens.take(positions, mode="clip").astype(np.int64)
            ids[positions < 0] = self.start_token
            yield Window(*map(torch.from_numpy, (ids[:-1], ids[1:], positions[1:] < len(self.tokens))))
