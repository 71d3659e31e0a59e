"""Numbers that may outgrow memory. They move to a temporary file, and are read back a slice at a time."""

import copy
import itertools
import math
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cellwright.errors import RunError

_MOST_BYTES_IN_MEMORY = 1 << 25
_ROWS_AT_ONCE = 1 << 18


class Spool:
    """A growing array of rows, each of the given `shape`."""

    def __init__(self, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape
        self._row_bytes = self.dtype.itemsize * math.prod(shape)
        self._rows = range(0)
        self._whole: Spool | None = None  # keeps a part's file open
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: ArrayLike) -> None:
        rows = np.asarray(rows, self.dtype).reshape(-1, *self.shape)
        try:
            if self._file.tell() != (end := len(self) * self._row_bytes):
                self._file.seek(end)
            self._file.write(rows.tobytes())
        except OSError as error:
            cure = "make room there, or set TMPDIR to another folder"
            raise RunError(
                f"{tempfile.gettempdir()}: cannot hold the data ({error.strerror}); {cure}"
            ) from None
        self._rows = range(len(self) + len(rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, span: slice) -> np.ndarray:
        rows = self._rows[span]
        self._file.seek(rows.start * self._row_bytes)
        return np.frombuffer(self._file.read(len(rows) * self._row_bytes), self.dtype).reshape(
            -1, *self.shape
        )

    def part(self, span: slice) -> Self:
        """Some of the rows, not copied and only to be read."""
        part = copy.copy(self)
        part._rows, part._whole = self._rows[span], self
        return part

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[start : start + _ROWS_AT_ONCE] for start in range(0, len(self), _ROWS_AT_ONCE))

    def counts(self, size: int) -> np.ndarray:
        """How often each whole number below `size` occurs."""
        counts = np.zeros(size, np.int64)
        for block in self.blocks():
            np.add.at(counts, block, 1)
        return counts


class Sequences:
    """Arrays of unequal length, whose steps all have the given `shape`."""

    def __init__(self, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self.steps = Spool(dtype, shape)
        self._ends = array("q", [0])

    def append(self, sequence: ArrayLike) -> None:
        self.steps.append(sequence)
        self._ends.append(len(self.steps))

    def extend(self, steps: np.ndarray, lengths: np.ndarray) -> None:
        """Several sequences, whose steps follow one another."""
        self._ends.extend((len(self.steps) + np.cumsum(lengths)).tolist())
        self.steps.append(steps)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.steps[self._ends[index] : self._ends[index + 1]]

    def lengths(self) -> np.ndarray:
        return np.diff(self._ends)

    def padded(self, indices: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """The chosen sequences, padded with zeros to the shape (time, batch, ...), and their lengths."""
        chosen = [self[index] for index in indices]
        lengths = np.array([len(sequence) for sequence in chosen], np.int64)
        batch = np.zeros((lengths.max(initial=1), len(chosen), *self.steps.shape), self.steps.dtype)
        for column, sequence in enumerate(chosen):
            batch[: len(sequence), column] = sequence
        return batch, lengths


class Numbering:
    """Gives each distinct token the next free number."""

    def __init__(self) -> None:
        self._numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    def __call__(self, tokens: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self._numbers.__getitem__, tokens), np.int32, len(tokens))

    def types(self) -> list[str]:
        """The distinct tokens, in the order of their numbers."""
        return list(self._numbers)


class TokenSequences(Sequences):
    """Sentences or documents, stored as the numbers of their tokens in `numbering`."""

    def __init__(self) -> None:
        super().__init__(np.int32)
        self.numbering = Numbering()

    def add(self, tokens: Sequence[str]) -> None:
        self.append(self.numbering(tokens))

    def counts(self, without: Iterable[int] = ()) -> np.ndarray:
        """How often each type occurs, leaving out some sequences, such as those held out."""
        counts = self.steps.counts(len(self.numbering.types()))
        for index in without:
            np.subtract.at(counts, self[index], 1)
        return counts
