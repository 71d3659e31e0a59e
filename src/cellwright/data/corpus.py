"""Running text as a compact array of token numbers."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from cellwright.data.spool import Numbering, Spool
from cellwright.data.text import read_blocks
from cellwright.errors import InputError

Unit = Literal["word", "char"]

LINE_END = "\n"

WORD_OR_LINE_END = re.compile(r"\S+|\n")


def tokenize(text: str, unit: Unit) -> list[str]:
    """Split into characters, or into whitespace-separated words and line ends."""
    return list(text) if unit == "char" else WORD_OR_LINE_END.findall(text)


def detokenize(tokens: Iterable[str], unit: Unit) -> str:
    if unit == "char":
        return "".join(tokens)
    return re.sub(" ?\n ?", LINE_END, " ".join(tokens))


@dataclass(frozen=True)
class Corpus:
    """A text whose token number `i` is `types[ids[i]]`. Type 0 is the line end.

    `sha256` is that of the decoded text, so compression, encoding and line ends do not change it.
    """

    types: list[str]
    ids: Spool
    sha256: str

    @classmethod
    def read(cls, path: Path, unit: Unit, encoding: str = "utf-8") -> Self:
        digest = hashlib.sha256()

        def hashed_blocks() -> Iterator[str]:
            for block in read_blocks(path, encoding):
                digest.update(block.encode())
                yield block

        numbering, ids = Numbering(), Spool(np.int32)
        numbering([LINE_END])
        for tokens in _words(hashed_blocks()) if unit == "word" else hashed_blocks():
            ids.append(numbering(tokens))
        types = numbering.types()
        if all(token.isspace() for token in types):
            raise InputError(f"{path}: holds no text; give a file that is not empty")
        return cls(types, ids, digest.hexdigest())

    def __len__(self) -> int:
        return len(self.ids)

    def counts(self) -> np.ndarray:
        """How often each of `types` occurs."""
        return self.ids.counts(len(self.types))

    def split(self, position: int) -> tuple[Self, Self]:
        before, after = self.ids.part(slice(position)), self.ids.part(slice(position, None))
        return replace(self, ids=before), replace(self, ids=after)


def _words(blocks: Iterable[str]) -> Iterator[list[str]]:
    """Tokenize blocks that may end within a word. The last line is ended even if the file does not end it."""
    unfinished, last_token = "", LINE_END
    for block in blocks:
        words = tokenize(unfinished + block, "word")
        last_token = words[-1] if words else last_token
        unfinished = "" if block[-1].isspace() else words.pop()
        yield words
    if unfinished:
        yield [unfinished]
    if last_token != LINE_END:
        yield [LINE_END]
