"""What a language model knows of tokens, and how their numbers in a text become its tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from cellwright.data.spelling import Alphabet, Spelled
from cellwright.data.streams import Streams, Window
from cellwright.data.vocabulary import Vocabulary
from cellwright.interface import Input
from cellwright.tasks.spelling import Speller


class Lexicon(NamedTuple):
    vocabulary: Vocabulary
    alphabet: Alphabet | None = None  # of a model that reads words by their spelling
    clusters: int | None = None  # of a two-level softmax whose vocabulary has grown
    charges_unknown: bool = True  # in a sentence's score, an unknown token pays for its spelling

    def as_json(self) -> dict[str, Any]:
        return {
            "tokens": self.vocabulary.tokens,
            "characters": None if self.alphabet is None else self.alphabet.characters,
            "clusters": self.clusters,
            "charges_unknown": self.charges_unknown,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        alphabet = None if stored["characters"] is None else Alphabet(stored["characters"])
        return cls(Vocabulary(stored["tokens"]), alphabet, stored["clusters"], stored["charges_unknown"])


class Preprocessing(nn.Module):
    """From tokens to what the network embeds: their numbers in the vocabulary, or their spellings."""

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()
        self.vocabulary = lexicon.vocabulary
        self.speller = Speller(lexicon.alphabet) if lexicon.alphabet else None

    def inputs(self) -> dict[str, Input]:
        """The argument of `forward`, as an ONNX file takes it."""
        if self.speller:
            return {"code_points": self.speller.input}
        return {"tokens": Input.of_strings(self.vocabulary.tokens, 0, self.vocabulary.unknown)}

    def forward(self, tokens: Tensor) -> Tensor | Spelled:
        return self.speller(tokens) if self.speller else tokens

    def read(self, types: Sequence[str]) -> np.ndarray:
        """The same for a list of strings, with a row for each."""
        return self.speller.spell(types) if self.speller else self.vocabulary.encode(types)


class Batch(NamedTuple):
    inputs: Tensor | Spelled
    targets: Tensor
    real: Tensor


class Reader:
    """For a text whose distinct tokens are `types`. A word outside the vocabulary keeps its spelling."""

    def __init__(self, lexicon: Lexicon, types: Sequence[str]) -> None:
        self._rows = Preprocessing(lexicon).read(types)
        self._numbers = lexicon.vocabulary.encode(types) if lexicon.alphabet else self._rows

    def inputs(self, ids: np.ndarray) -> Tensor | Spelled:
        return torch.from_numpy(self._rows[ids]) if self._rows.ndim == 1 else Spelled.of(ids, self._rows)

    def batch(self, window: Window) -> Batch:
        targets, real = self._numbers[window.targets], window.real
        return Batch(self.inputs(window.inputs), torch.from_numpy(targets), torch.from_numpy(real))


class Text(NamedTuple):
    streams: Streams
    reader: Reader

    def batches(self, first: int = 0, share: slice = slice(None), begin: int = 0) -> Iterator[Batch]:
        return map(self.reader.batch, self.streams.windows(first, share, begin))
