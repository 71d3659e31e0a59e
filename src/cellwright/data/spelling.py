"""Words as rows of character numbers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

PADDING, START, END, UNKNOWN = range(4)
LONGEST_WORD = 32  # of a longer one, only both ends are read

_MOST_CHARACTERS = 10_000


class Alphabet:
    """`characters` are numbered from 4, after the marks. `numbers` has each code point's."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.numbers = np.full(max(map(ord, characters), default=0) + 2, UNKNOWN, np.int16)
        self.numbers[[ord(character) for character in characters]] = range(UNKNOWN + 1, len(self))

    @classmethod
    def build(cls, words: Sequence[str], counts: np.ndarray) -> Self:
        """The characters seen twice or more. The others teach the model what an unknown one means."""
        seen = Counter("".join(word * min(count, 2) for word, count in zip(words, counts, strict=True)))
        return cls("".join(sorted(c for c, count in seen.most_common(_MOST_CHARACTERS) if count > 1)))

    def joined(self, other: "Alphabet") -> Self:
        return type(self)("".join(sorted({*self.characters, *other.characters})))

    def numbers_in(self, other: "Alphabet") -> np.ndarray:
        """For each of our numbers, that of the same mark or character in another alphabet, or UNKNOWN."""
        points = np.array([*map(ord, self.characters)], int)
        return np.concatenate([np.arange(UNKNOWN + 1), other.numbers.take(points, mode="clip")])

    def __len__(self) -> int:
        return UNKNOWN + 1 + len(self.characters)


class Spelled(NamedTuple):
    """A batch of words. Each distinct one is spelled once."""

    characters: torch.Tensor  # (distinct words, positions)
    rows: torch.Tensor  # shaped like the batch: the row of each word

    @classmethod
    def of(cls, words: np.ndarray, table: np.ndarray) -> Self:
        """`words` are rows of a `table` made by `Speller.spell`."""
        distinct, rows = np.unique(words, return_inverse=True)
        characters = table[distinct]
        characters = characters[:, : np.count_nonzero(characters.any(0))].astype(np.int64)
        return cls(torch.from_numpy(characters), torch.from_numpy(rows.reshape(words.shape)))
