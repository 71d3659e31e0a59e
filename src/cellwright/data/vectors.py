"""Pretrained word vectors in the text format of GloVe, word2vec and fastText."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellwright.data.text import read_lines
from cellwright.errors import InputError

_HEADER = re.compile(r"\d+ \d+")
_FORMAT = "give UTF-8 text whose lines are a word and its numbers, as GloVe and fastText (.vec) publish"


class Vectors(NamedTuple):
    known: np.ndarray  # a row for each word that was asked for; NaN where the file has none
    other_words: list[str]
    others: np.ndarray

    @property
    def size(self) -> int:
        return self.known.shape[1]

    def describe(self) -> str:
        found = np.count_nonzero(~np.isnan(self.known[:, 0]))
        return f"vectors for {found:,} of {len(self.known):,} words"


def read_vectors(path: Path, words: Sequence[str], most_others: int = 0) -> Vectors:
    """Vectors for `words`, each as spelled or else in lower case, and for the file's first other words."""
    asked = set(words)
    wanted = asked | {word.lower() for word in words}
    found: dict[str, np.ndarray] = {}
    others: list[str] = []
    size = 0
    for number, line in enumerate(read_lines(path, cure=_FORMAT), 1):
        line = line.replace("\t", " ").rstrip(" ")
        if not line or (not size and _HEADER.fullmatch(line)):
            continue
        spaces = line.count(" ")
        size = size or spaces
        if spaces < max(size, 1):
            raise InputError(
                f"{path}, line {number}: has {spaces} numbers, not {size or 'several'}; {_FORMAT}"
            )
        # A few words in published files hold spaces.
        word = line.partition(" ")[0] if spaces == size else line.rsplit(" ", size)[0]
        is_other = word not in asked and len(others) < most_others
        if word not in found and (is_other or word in wanted):
            found[word] = _numbers(line[len(word) + 1 :], f"{path}, line {number}")
            others += [word] * is_other
    if not wanted & found.keys():
        raise InputError(f"{path}: has a vector for none of the training words; {_FORMAT}")
    missing = np.full(size, np.nan, np.float32)
    known = np.array([found.get(word, found.get(word.lower(), missing)) for word in words])
    return Vectors(known, others, np.array([found[word] for word in others], np.float32).reshape(-1, size))


def _numbers(text: str, place: str) -> np.ndarray:
    try:
        vector = np.array(text.split(" "), np.float32)
    except ValueError:
        vector = np.array(np.nan)
    if not np.isfinite(vector).all():
        raise InputError(f"{place}: holds something other than finite numbers; {_FORMAT}")
    return vector
