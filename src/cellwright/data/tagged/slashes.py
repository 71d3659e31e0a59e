"""Lines such as `Ada/NNP left/VBD`, as the Brown corpus and NLTK have them."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from cellwright.data.tagged.columns import Columns, Request
from cellwright.data.tagged.source import LONGEST_SENTENCE, TOO_LONG, Sentence, Source, Tagged, Tokenizer
from cellwright.errors import InputError

_MARKS = "/|_"
_TOKEN = re.compile(r"\S+")
_TAG = re.compile(r"[^,;]+|[,;]\S*")  # or else the line is a row of a table


def joining_mark(sample: list[str]) -> str | None:
    """The mark between each word and its tag, if the lines are of this kind."""
    lines = [line.split() for line in sample if line.strip()]
    tokens = [token for line in lines for token in line]
    for mark in _MARKS if len(tokens) > 1.5 * len(lines) else _MARKS[0]:
        parts = (token.rpartition(mark) for token in tokens)
        if sum(bool(word and _TAG.fullmatch(tag)) for word, _, tag in parts) > 0.8 * len(tokens):
            return mark
    return None


class SlashFile(Source):
    """A line is a sentence. If each holds one token, then empty lines end the sentences."""

    def __init__(
        self, path: Path, request: Request, sample: list[str], lines: Iterator[str], mark: str
    ) -> None:
        super().__init__(path, request)
        self.lines, self._mark = lines, mark
        self._token_a_line = all(len(line.split()) < 2 for line in sample)
        rows = [list(self._parts(token)) for line in sample for token in line.split()]
        self.columns = Columns(path, (), rows, True, request)
        self.columns.words, self.columns.tags = 0, 1

    def _tagged(self, cut_at: int | None) -> Iterator[Tagged]:
        for number, text in self._texts(cut_at):
            pairs = [self._parts(token) for token in text.split()]
            if bare := [word for word, tag in pairs if not tag]:
                line = number + text.count("\n", 0, text.index(bare[0]))
                raise InputError(
                    f"{self.path}, line {line}: {bare[0][:40]!r} has no tag; write word{self._mark}TAG"
                )
            yield [word for word, _ in pairs], [tag for _, tag in pairs]

    def untagged(self, column: int | None, name: str, tokenize: Tokenizer) -> Iterator[Sentence]:
        for _, text in self._texts():
            words = [self._parts(token)[0] for token in text.split()]
            yield Sentence(words, functools.partial(self._retagged, text, words))

    def _retagged(self, text: str, words: list[str], tags: list[str]) -> list[str]:
        tokens = map(self._mark.join, zip(words, tags, strict=True))
        return _TOKEN.sub(lambda _: next(tokens), text).split("\n")

    def _parts(self, token: str) -> tuple[str, str]:
        word, _, tag = token.rpartition(self._mark)
        return (word, tag) if word else (token, "")

    def _texts(self, cut_at: int | None = None) -> Iterator[tuple[int, str]]:
        """Each sentence's lines, with the number of the first."""
        first, waiting = 1, []
        for number, line in enumerate(self.lines, 1):
            waiting.append(line)
            if not cut_at and max(len(waiting), line.count(self._mark)) > LONGEST_SENTENCE:
                raise InputError(f"{self.path}, line {number}: {TOO_LONG}")
            if not self._token_a_line or not line.strip() or len(waiting) == cut_at:
                yield first, "\n".join(waiting)
                first, waiting = number + 1, []
        if waiting:
            yield first, "\n".join(waiting)
