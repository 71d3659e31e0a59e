"""The probability of an unknown token's spelling, which shares out the probability of <unk>."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CODE_POINTS, _BITS = 0x110000, 21
_ORDER = 3  # so many code points fit in one integer

UNKNOWN_CHARACTER = -math.log(_CODE_POINTS)  # to a model of characters, it may be any of Unicode's


class _Counts(NamedTuple):
    keys: np.ndarray  # sorted
    counts: np.ndarray

    def of(self, keys: np.ndarray) -> np.ndarray:
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return self.counts[places] * (self.keys[places] == keys)


class SpellingModel:
    """Character trigrams with Witten-Bell smoothing.

    Each of `words` counts once, since a new word looks like the rare ones, and not like running text.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._orders = []
        for grams in _grams(words):
            keys, counts = np.unique(grams, return_counts=True)
            contexts, firsts, distinct = np.unique(keys >> _BITS, return_index=True, return_counts=True)
            totals = np.add.reduceat(counts, firsts)
            self._orders.append(
                (_Counts(keys, counts), _Counts(contexts, totals), _Counts(contexts, distinct))
            )

    def log_probabilities(self, words: Sequence[str]) -> np.ndarray:
        """Of each word's characters and its end, in nats."""
        chances = np.array(1 / _CODE_POINTS)
        for grams, (counts, totals, distinct) in zip(_grams(words), self._orders, strict=True):
            weight = np.maximum(
                distinct.of(grams >> _BITS), 1
            )  # a new context leaves the lower order's chance
            chances = (counts.of(grams) + weight * chances) / (totals.of(grams >> _BITS) + weight)
        sizes = np.array([len(word) + 1 for word in words])
        return np.add.reduceat(np.log(chances), np.cumsum(sizes) - sizes)


def _grams(words: Sequence[str]) -> list[np.ndarray]:
    """For each order, the n-gram that ends at each character and word end. A space marks a word's edge."""
    text = "".join(f"{word} " for word in words).encode("utf-32-le", "surrogatepass")
    points, edge = np.frombuffer(text, np.uint32).astype(np.int64), ord(" ")
    grams, before = [points], points
    at_start = np.roll(points, 1) == edge
    for order in range(1, _ORDER):
        before = np.where(at_start, edge, np.roll(before, 1))
        grams.append(grams[-1] | before << order * _BITS)
    return grams
