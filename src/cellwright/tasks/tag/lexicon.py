"""The words that a tagger knows, and the way from tokens to what its network reads."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from cellwright.data.spelling import Alphabet, Spelled
from cellwright.data.vocabulary import UNKNOWN
from cellwright.interface import Input
from cellwright.tasks.spelling import Speller


class Types(NamedTuple):
    """What the network reads of each distinct word of a text."""

    numbers: np.ndarray
    spellings: np.ndarray


class Lexicon:
    """`words` are in lower case, since the spelling shows the case, and begin with the unknown word. They are
    numbered first, and then the `fixed` ones, which have only a pretrained vector."""

    def __init__(self, words: list[str], fixed: list[str], characters: str) -> None:
        self.words, self.fixed, self.alphabet = words, fixed, Alphabet(characters)
        self.numbers = {word: number for number, word in enumerate([*words, *fixed])}

    @classmethod
    def build(cls, types: Sequence[str], counts: np.ndarray, min_count: int, max_size: int) -> Self:
        seen: Counter[str] = Counter()
        for word, count in zip(types, counts.tolist(), strict=True):
            seen[word.lower()] += count
        del seen[UNKNOWN]
        words = [word for word, count in seen.most_common(max_size - 1) if count >= min_count]
        return cls([UNKNOWN, *words], [], Alphabet.build(types, counts).characters)

    def extended(self, new: "Lexicon") -> Self:
        """With the words and characters of a new text. Ours keep their numbers, except the fixed words."""
        words = dict.fromkeys([*self.words, *new.words])
        fixed = [word for word in self.fixed if word not in words]
        return type(self)(list(words), fixed, self.alphabet.joined(new.alphabet).characters)

    def as_json(self) -> dict[str, Any]:
        return {"words": self.words, "fixed": self.fixed, "characters": self.alphabet.characters}

    def __contains__(self, word: object) -> bool:
        """Whether training showed it."""
        return 0 < self.numbers.get(str(word).lower(), 0) < len(self.words)


class Preprocessing(nn.Module):
    """From tokens to their rows in the embedding, and their spellings.

    Tensors hold no strings, so each token comes as its number as written, its number in lower case, and its
    code points.
    """

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()
        self.lexicon, self.speller = lexicon, Speller(lexicon.alphabet)

    def inputs(self) -> dict[str, Input]:
        """The arguments of `forward`, as an ONNX file takes them."""
        lower = Input.of_strings([*self.lexicon.words, *self.lexicon.fixed], 0, 0)
        # Only a pretrained vector's word can have capitals.
        cased = {word: number for word, number in self.lexicon.numbers.items() if word != word.lower()}
        return {
            "words": lower._replace(numbers=cased),
            "lower_words": lower,
            "code_points": self.speller.input,
        }

    def forward(self, words: Tensor, lower_words: Tensor, code_points: Tensor) -> tuple[Tensor, Spelled]:
        return self._rows(words, lower_words), self.speller(code_points)

    def read(self, types: Sequence[str]) -> Types:
        """The same for a list of strings."""
        number = self.lexicon.numbers.get
        words, lower_words = (
            torch.from_numpy(np.array([number(word, 0) for word in each], np.int64))
            for each in (types, map(str.lower, types))
        )
        return Types(self._rows(words, lower_words).numpy(), self.speller.spell(types))

    @staticmethod
    def _rows(words: Tensor, lower_words: Tensor) -> Tensor:
        return lower_words.where(lower_words > 0, words)
