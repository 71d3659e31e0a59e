"""What a language model knows of tokens, and how their numbers in a text become its tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cellwright.data.spelling import Alphabet, Spelled
from cellwright.data.streams import Streams, Window
from cellwright.data.vocabulary import Vocabulary


class Lexicon(NamedTuple):
    vocabulary: Vocabulary
    alphabet: Alphabet | None = None  # of a model that reads words by their spelling

    def as_json(self) -> Any:
        tokens = self.vocabulary.tokens
        return {"tokens": tokens, "characters": self.alphabet.characters} if self.alphabet else tokens

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        if isinstance(stored, list):
            return cls(Vocabulary(stored))
        return cls(Vocabulary(stored["tokens"]), Alphabet(stored["characters"]))


class Batch(NamedTuple):
    inputs: torch.Tensor | Spelled
    targets: torch.Tensor
    real: torch.Tensor


class Reader:
    """For a text whose distinct tokens are `types`. A word outside the vocabulary keeps its spelling."""

    def __init__(self, lexicon: Lexicon, types: Sequence[str]) -> None:
        self._numbers = lexicon.vocabulary.encode(types)
        self._spellings = lexicon.alphabet.spell(types) if lexicon.alphabet else None

    def inputs(self, ids: np.ndarray) -> torch.Tensor | Spelled:
        if self._spellings is None:
            return torch.from_numpy(self._numbers[ids])
        return Spelled.of(ids, self._spellings)

    def batch(self, window: Window) -> Batch:
        targets, real = self._numbers[window.targets], window.real
        return Batch(self.inputs(window.inputs), torch.from_numpy(targets), torch.from_numpy(real))


class Text(NamedTuple):
    streams: Streams
    reader: Reader

    def batches(self, first: int = 0, share: slice = slice(None)) -> Iterator[Batch]:
        return map(self.reader.batch, self.streams.windows(first, share))
