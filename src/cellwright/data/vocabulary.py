"""The tokens that a model knows, and their numbers."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from cellwright.data.corpus import LINE_END, Corpus

# Spelled as in Penn Treebank and WikiText, whose ready-made unknown words thus share this entry.
UNKNOWN = "<unk>"


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._numbers = {token: number for number, token in enumerate(self.tokens)}
        self.unknown = self._numbers[UNKNOWN]

    @classmethod
    def build(cls, types: Sequence[str], counts: np.ndarray, min_count: int, max_size: int) -> Self:
        """The unknown token, the line end, and then `types` from the most frequent down."""
        by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
        tokens = dict.fromkeys([UNKNOWN, LINE_END, *(types[i] for i in by_frequency[:max_size])])
        return cls(list(tokens)[:max_size])

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: str) -> bool:
        return token in self._numbers

    def encode(self, tokens: Sequence[str]) -> np.ndarray:
        numbers = [self._numbers.get(token, self.unknown) for token in tokens]
        return np.array(numbers, np.int64)

    def count_unknown(self, corpus: Corpus) -> int:
        """How many of the corpus's tokens are missing from the vocabulary."""
        return int(corpus.counts()[[token not in self for token in corpus.types]].sum())
