"""Batches for truncated backpropagation through time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cellwright.data.spool import Spool


class Window(NamedTuple):
    """Arrays of shape (time, streams). `real` is false where a stream has run past the end of the text."""

    inputs: np.ndarray
    targets: np.ndarray
    real: np.ndarray


class Streams:
    """One text cut into `count` side-by-side streams, which are read `unroll` steps at a time.

    Every token is a target exactly once; the first is predicted from token number 0.
    """

    def __init__(self, tokens: Spool | np.ndarray, count: int, unroll: int) -> None:
        self.tokens, self.unroll = tokens, unroll
        self._length = math.ceil(len(tokens) / count)
        self._starts = np.arange(0, len(tokens), self._length)

    def __len__(self) -> int:
        return math.ceil(self._length / self.unroll)

    def windows(self, first: int = 0, share: slice = slice(None), begin: int = 0) -> Iterator[Window]:
        """`share` chooses some of the streams. The text is read as a ring, from token `begin`."""
        for offset in range(first * self.unroll, self._length, self.unroll):
            starts, steps = self._starts[share] + offset, min(self.unroll, self._length - offset)
            ids = np.zeros((steps + 1, len(starts)), np.int64)
            for column, start in enumerate(starts.tolist()):
                piece = self._piece(begin + max(start - 1, 0), begin + min(start + steps, len(self.tokens)))
                ids[int(start == 0) :, column][: len(piece)] = piece
            yield Window(ids[:-1], ids[1:], np.arange(steps)[:, None] + starts < len(self.tokens))

    def _piece(self, start: int, stop: int) -> np.ndarray:
        """Of the text followed by itself."""
        size = len(self.tokens)
        if start >= size:
            return self.tokens[start - size : stop - size]
        piece = self.tokens[start:stop]
        return np.concatenate([piece, self.tokens[: stop - size]]) if stop > size else piece
