"""Which columns hold the words, the tags and the sentences' numbers, judged from the first rows."""

import ast
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cellwright.data.delimited import folded
from cellwright.data.numbers import is_number
from cellwright.data.schema import Column, Schema
from cellwright.data.table import listed
from cellwright.errors import InputError, flag

WORD_NAMES = "word", "words", "token", "tokens", "form", "text", "char", "character"
TAG_NAMES = "tag", "tags", "label", "labels"
USUAL_NAMES = *TAG_NAMES, "ner", "ner_tags", "upos", "xpos", "sentence_id", "sentence #"  # rare as tokens
MOST_TITLE_LINES = 5

_SENTENCE_NAME = re.compile(r"sent(ence)?[ _-]?(#|id|idx|index|no\.?|num|number)?")
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|((?!np\.str_\()[^\s,'"()]+)""")
_SAMPLE_ROWS = 500

Cell = str | list


class Request(NamedTuple):
    """How a file is to be read. A column is chosen by its name in the header, or by its number from 1."""

    encoding: str = "utf-8"
    word_column: str | None = None
    tag_column: str | None = None
    sentence_column: str | None = None
    tag_names: Sequence[str] = ()
    names_from_file: bool = True  # unless the tagger learned the numbers themselves
    header: bool | None = None
    sheet: str | None = None
    trained_on: Sequence[str] = ()  # the names of the training file's words and tags
    optional: Sequence[str] = ()  # the options that give way to the default if the file lacks their column

    def names(self) -> list[str]:
        chosen = self.word_column, self.tag_column, self.sentence_column
        return [name for name in chosen if name and not name.isdecimal() and name != "none"]


def header_signs(rows: list[list[str]], request: Request) -> dict[str, Any]:
    """What the first rows of a tagged file add to the `Hints` by which a header is found."""
    top, tags = rows[: MOST_TITLE_LINES + 1], [[*filter(None, row)][-1] for row in rows if any(row)]
    unnamed = [row for row in top if set(WORD_NAMES).isdisjoint(map(folded, row))]
    # Any other word stands out as a name above codes, such as NOUN or B-person, or above whole sentences.
    are_codes = len(tags) > 10 and all(map(_is_code, tags[len(top) :])) and any(t[0].isupper() for t in tags)
    are_sentences = 2 * sum(" " in tag for tag in tags) > len(tags) and " " not in tags[0]
    return {
        "usual": {*USUAL_NAMES, *map(folded, filter(None, request.trained_on))},
        "values": {folded(cell) for row in unnamed for cell in row if _is_code(cell)},
        "header": request.header,
        "otherwise": unnamed != top or are_codes or are_sentences,
    }


class Columns:
    """`words`, `tags` and `sentences` are places from 0. `names` is empty if the file has no header."""

    def __init__(
        self, path: Path, names: Sequence[str], rows: list[list[Any]], has_breaks: bool, request: Request
    ) -> None:
        """`has_breaks` says that empty lines stand between the rows."""
        self.path, self.names, self.rows, self._request = path, list(names), rows[:_SAMPLE_ROWS], request
        self._folded, self.width = [folded(name) for name in names], len(rows[0] if rows else names) or 1
        places = range(self.width)
        self.filled = [c for c in places if 2 * sum(map(bool, self.cells(c))) >= len(self.rows)] or [0]
        self.lists = {c for c in places if self._mostly(c, _is_list)}
        long = [c for c in places if c in self.lists or self._mostly(c, lambda cell: len(items(cell)) > 1)]

        self.passed_over: list[str] = []  # the options whose columns the file lacks
        trained_words, trained_tags = request.trained_on or ("", "")
        words = self._find("word_column", "", [*WORD_NAMES, trained_words])
        tags = self._find("tag_column", trained_tags, [])
        self.has_asked_tags = tags is not None
        if words is None and (texts := [c for c in long if c != tags and not self._is_in_runs(c)]):
            words = max(texts, key=lambda c: (folded(self.name(c)) == "sentence", len(set(self.tokens(c)))))
        self.sentence_a_row = words in long and (words in self.lists or len(long) > 1 or not has_breaks)

        self.sentences: int | None = None
        self._rivals: list[int] = []  # the columns that could equally be the tags
        if words is not None and self.sentence_a_row:
            self.words, self.tags = words, tags if tags is not None else self._tag_lists(words, long)
        else:
            self.sentences = self._sentence_numbers([words, tags], has_breaks)
            others = [c for c in self.filled if c != self.sentences] or [0]
            first = next((c for c in others if not self._counts_up(c)), others[0])
            self.words = words if words is not None else first
            self.tags = tags if tags is not None else self._named(*TAG_NAMES, "upos", default=others[-1])
        if self.tags == self.words:
            self.tags = None

    def cells(self, column: int) -> list[Any]:
        return [row[column] for row in self.rows]

    def tokens(self, column: int) -> list[str]:
        return [token for cell in self.cells(column) for token in items(cell, column in self.lists)]

    def name(self, column: int | None) -> str:
        return self.names[column] if self.names and column is not None else ""

    def new_name(self, name: str) -> str:
        return self.new_name(f"predicted_{name}") if folded(name) in self._folded else name

    def require_tags(self) -> int:
        if not self.rows:
            raise InputError(f"{self.path}: holds no tokens; give a file with words and their tags")
        if self._rivals:
            names = listed([self.name(c) or str(c + 1) for c in self._rivals])
            raise InputError(f"{self.path}: the tags may be in {names}; choose one with --tag-column")
        if self.tags is None:
            raise InputError(
                f"{self.path}: has no column of tags beside its words; give a tag for each word, "
                "or check --word-column and --tag-column"
            )
        is_guess = not any(
            [self.names, self.has_asked_tags, self._request.word_column, self._request.trained_on]
        )
        if is_guess and len(set(self.tokens(self.tags))) > 3 * len(set(self.tokens(self.words))):
            fault = f"column {self.tags + 1} has far more values than the others, and may be the words"
            raise InputError(f"{self.path}: {fault}; give --word-column and --tag-column")
        if is_guess and len(self.filled) > 2 and (self._is_in_runs(self.tags) or self._has_scores(self.tags)):
            fault = f"column {self.tags + 1} is the last, but holds ids or scores rather than tags"
            raise InputError(f"{self.path}: {fault}; choose one with --tag-column")
        return self.tags

    def schema(self) -> Schema:
        roles = {
            self.sentences: ("category", "series", "tells sentences apart"),
            self.words: ("text", "text", "a sentence's words" if self.sentence_a_row else "words"),
            self.tags: ("category", "target", "tags"),
        }
        columns = []
        for c in range(self.width):
            kind = "number" if self._mostly(c, _is_whole) else "text" if any(self.cells(c)) else "empty"
            kind, role, note = roles.get(c, (kind, "unused", ""))
            columns.append(
                Column(self.name(c) or str(c + 1), "list" if c in self.lists else kind, role, note)
            )
        return Schema(columns, "texts", bool(self.names))

    def _find(self, option: str, first: str, otherwise: list[str]) -> int | None:
        """The column that an option chooses, unless one is called `first`."""
        request, column = self._request, getattr(self._request, option)
        if (found := self._named(first, column or "")) is not None:
            return found
        if column is not None:
            if column.isdecimal() and 1 <= int(column) <= self.width:
                return int(column) - 1
            if option not in request.optional and not (request.trained_on and self.width == 2):
                names = f", or one of {listed(self.names)}" if self.names else ", as the file has no header"
                cure = f"give {flag(option)} a number from 1 to {self.width}{names}"
                raise InputError(f"{self.path}: has no column {column}; {cure}")
            self.passed_over.append(option)
        return self._named(*otherwise)

    def _named(self, *names: str, default: int | None = None) -> int | None:
        return next((self._folded.index(n) for n in map(folded, names) if n and n in self._folded), default)

    def _tag_lists(self, words: int, long: list[int]) -> int | None:
        """Where a row is a sentence: the column with an item for each word."""
        if (named := self._named(*TAG_NAMES)) is not None:
            return named
        others = [c for c in long if c != words and folded(self.name(c)) not in (*WORD_NAMES, "sentence")]
        others += [c for c in self.filled if c not in long and self._mostly(c, lambda cell: "," in cell)]
        aligned = [c for c in others if self._are_aligned(words, c)]
        self._rivals = aligned if len(aligned) > 1 else []
        return aligned[0] if len(aligned) == 1 else None

    def _are_aligned(self, words: int, tags: int) -> bool:
        counts = [len(items(cell, words in self.lists)) for cell in self.cells(words)]
        equal = sum(
            len(items(row[tags], tags in self.lists, n)) == n
            for row, n in zip(self.rows, counts, strict=True)
        )
        recur = len(set(self.tokens(tags))) < len(set(self.tokens(words)))  # unlike more prose
        return 2 * equal > len(counts) and bool(self.names or recur)

    def _sentence_numbers(self, taken: list[int | None], has_breaks: bool) -> int | None:
        if self._request.sentence_column == "none":
            return None
        named = [name for name in self._folded if _SENTENCE_NAME.fullmatch(name)]
        found = self._find("sentence_column", "", named)
        if found is not None or has_breaks:
            return None if found in taken else found
        # Of a document's and a sentence's numbers, the latter change more often.
        tags = self._named(*TAG_NAMES, default=self.filled[-1])
        in_runs = [c for c in range(self.width) if c not in (*taken, tags) and self._is_in_runs(c)]
        return max(in_runs, key=lambda c: len(self._runs(c)), default=None)

    def _runs(self, column: int) -> list[Any]:
        return [cell for cell, _ in itertools.groupby(filter(None, self.cells(column)))]

    def _is_in_runs(self, column: int) -> bool:
        """Whether each value holds for several rows, and then gives way to a new one or the next number."""
        runs = self._runs(column)
        are_new = len(set(map(str, runs))) == len(runs) or (
            runs[1:2] != runs[3:4] and self._counts_up(column)
        )
        return 1 < len(runs) <= len(self.rows) / 2 and column not in self.lists and are_new

    def _counts_up(self, column: int) -> bool:
        """Whether a column numbers the tokens or the sentences."""
        numbers = [int(cell) for cell in self.cells(column) if _is_whole(cell)]
        in_order = sum(now - before in (0, 1) or now <= 1 for before, now in itertools.pairwise(numbers))
        return max(numbers, default=0) > 1 and in_order + 1 >= 0.8 * len(self.rows)

    def _has_scores(self, column: int) -> bool:
        return self._mostly(column, lambda cell: "." in cell and is_number(cell))

    def _mostly(self, column: int, holds: Any) -> bool:
        cells = [cell for cell in self.cells(column) if cell != ""]
        return 2 * sum(map(holds, cells)) > len(cells)


def items(cell: Cell, is_list: bool = False, expected: int | None = None) -> list[str]:
    """A cell's tokens or tags: a list, one as Python, NumPy or JSON prints it, or text between spaces.

    Commas also part the items, if that gives the `expected` number.
    """
    if isinstance(cell, list):
        return ["" if item is None else str(item).strip() or item for item in cell]
    if is_list and _is_list(cell):
        return [bare or _unquoted(quoted) for quoted, bare in _ITEM.findall(cell[1:-1])]
    if expected and 0 < cell.count(",") == expected - 1 and "," not in cell.split():
        return [item.strip() for item in cell.split(",")]
    return cell.split()


def _is_list(cell: Cell) -> bool:
    return isinstance(cell, list) or (cell.startswith("[") and cell.endswith("]"))


def _is_code(tag: str) -> bool:
    return tag[:2] == tag[:2].upper()


def _is_whole(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.isdecimal() and len(cell) < 19


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):  # JSON writes a rare character as two halves
            return ast.literal_eval(text).encode("utf-16", "surrogatepass").decode("utf-16")
    return text[1:-1]
