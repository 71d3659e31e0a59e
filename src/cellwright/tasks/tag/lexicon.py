"""The words that a tagger knows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cellwright.data.spelling import Alphabet
from cellwright.data.vocabulary import UNKNOWN


class Types(NamedTuple):
    """What the network reads of each distinct word of a text."""

    numbers: np.ndarray
    spellings: np.ndarray


class Lexicon:
    """`words` are in lower case, since the spelling shows the case, and begin with the unknown word. They are
    numbered first, and then the `fixed` ones, which have only a pretrained vector."""

    def __init__(self, words: list[str], fixed: list[str], characters: str) -> None:
        self.words, self.fixed, self.alphabet = words, fixed, Alphabet(characters)
        self._numbers = {word: number for number, word in enumerate([*words, *fixed])}

    @classmethod
    def build(cls, types: Sequence[str], counts: np.ndarray, min_count: int, max_size: int) -> Self:
        seen: Counter[str] = Counter()
        for word, count in zip(types, counts.tolist(), strict=True):
            seen[word.lower()] += count
        del seen[UNKNOWN]
        words = [word for word, count in seen.most_common(max_size - 1) if count >= min_count]
        return cls([UNKNOWN, *words], [], Alphabet.build(types, counts).characters)

    def as_json(self) -> dict[str, Any]:
        return {"words": self.words, "fixed": self.fixed, "characters": self.alphabet.characters}

    def __contains__(self, word: object) -> bool:
        """Whether training showed it."""
        return 0 < self._numbers.get(str(word).lower(), 0) < len(self.words)

    def read(self, types: Sequence[str]) -> Types:
        number = self._numbers.get
        numbers = np.array([number(word.lower()) or number(word, 0) for word in types], np.int64)
        return Types(numbers, self.alphabet.spell(types))
