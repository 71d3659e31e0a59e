"""How a file with a token a line is laid out, judged from its first lines."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

CONLLU = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
WORD_NAMES = "word", "words", "token", "tokens", "form", "text", "char", "character"
TAG_NAMES = "tag", "tags", "label", "labels"
SENTENCE_NAME = re.compile(r"sent(ence)?[ _-]?(#|id|idx|index|no\.?|num|number)?")
DOCUMENT_START = "-DOCSTART-"

_OTHER_NAMES = re.compile(r"(.*[ _-])?([ux]?pos|ner?|chunk|entity|class|i?ob|bio|lemma|id|tags?|labels?)")
_COMMENT = re.compile(r'"?# +([\w. -]+ =( |$)|new(doc|par)\b|(sent_id|text|id)\b:? +\S)')
_ID = re.compile(r"\d+([-.]\d+)?")
_QUOTED = r'"(?:[^"]|"")*+"'
_WHOLLY_QUOTED = re.compile(_QUOTED)
_CELL = {
    separator: re.compile(f"{separator}( *{_QUOTED} *(?={separator}|$)|[^{separator}]*)")
    for separator in ",;"
}
_MOST_TITLE_LINES, _TELLING_ROWS = 5, 10


def split(line: str, separator: str) -> list[str]:
    """The cells as they are written. The separator " " is any run of spaces and tabs."""
    if separator == " ":
        cells = line.replace("\t", " ").split(" ")
        return [cell for cell in cells if cell] if "" in cells else cells
    if separator in _CELL and '"' in line:
        return _CELL[separator].findall(separator + line)
    return line.split(separator)


def content(cell: str) -> str:
    """Without surrounding spaces, or the quotes that a spreadsheet adds."""
    text = cell.strip()
    if '"' in text and _WHOLLY_QUOTED.fullmatch(text):
        return text[1:-1].replace('""', '"')
    return text


@dataclass(frozen=True)
class ColumnLayout:
    separator: str
    width: int  # cells a row
    rows: list[list[str]]  # the contents of the sample's rows of that width
    agreement: float  # the share of the sample's lines that those rows are
    names: Sequence[str] = ()  # of the columns, in lower case
    header: str | None = None  # that line
    titles: int = 0  # lines above the header or the first row
    conllu: bool = False
    double_spaced: bool = False  # by line ends that were converted twice

    @classmethod
    def of(cls, sample: list[str], named: Sequence[str] = ()) -> Self:
        """`named` are column names that the user gave, which help to find the header."""
        lines = [line for line in sample if line.strip() and not _is_remark(line)]
        # A token may begin with '#' too, so such lines are no evidence either way.
        evidence = [line for line in lines if line[0] != "#"] or lines
        candidates = [cls._split_by(separator, evidence) for separator in "\t;, "]
        tables = [layout for layout in candidates if layout.width > 1 and layout.agreement >= 0.5]
        layout = max(tables, key=lambda table: table.agreement, default=candidates[-1])
        ids = [cell for cell in layout.column(0) if _ID.fullmatch(cell)]
        if layout.width == len(CONLLU) and 2 * len(ids) > len(layout.rows):
            layout = replace(layout, names=CONLLU, conllu=True)
        if len(layout.rows) >= _TELLING_ROWS and not any(sample[1::2]):
            has_breaks = not all(any(layout._cells(line)) for line in sample[:-2:2])
            layout = replace(layout, double_spaced=has_breaks)
        return layout._with_heading(sample, named) if layout.agreement >= 0.5 else layout

    @classmethod
    def _split_by(cls, separator: str, lines: list[str]) -> Self:
        rows = [[*map(content, split(line, separator))] for line in lines]
        rows = [row for row in rows if any(row) or separator == " "]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width > 1), default=1)
        return cls(
            separator, width, [row for row in rows if len(row) == width], widths[width] / max(len(rows), 1)
        )

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def filled(self) -> list[int]:
        """The columns that are not mostly empty."""
        filled = [i for i in range(self.width) if 2 * sum(map(bool, self.column(i))) >= len(self.rows)]
        return filled or [0]

    def counts_up(self, index: int) -> bool:
        """Whether a column numbers the tokens or the sentences."""
        numbers = [int(cell) for cell in self.column(index) if cell.isdecimal() and len(cell) < 19]
        in_order = sum(now - before in (0, 1) or now <= 1 for before, now in itertools.pairwise(numbers))
        return max(numbers, default=0) > 1 and in_order + 1 >= 0.8 * len(self.rows)

    def is_comment(self, line: str) -> bool:
        """For a line before a sentence's first token."""
        if self.conllu:
            return line.startswith(("#", '"#'))
        if _COMMENT.match(line):
            return True
        unseparated = self.separator == " " or self.separator not in line.rstrip(self.separator)
        return line.startswith("# ") and unseparated and len(line.split()) > self.width

    def _cells(self, line: str) -> list[str]:
        return [*map(content, split(line, self.separator))]

    def _with_heading(self, sample: list[str], named: Sequence[str]) -> Self:
        candidates = (
            (number, line)
            for number, line in enumerate(sample)
            if any(self._cells(line)) and not _is_remark(line) and not self.is_comment(line)
        )
        top = list(itertools.islice(candidates, _MOST_TITLE_LINES + 1))
        contents = [self._cells(line) for _, line in top]
        body = replace(self, rows=self.rows[len(top) :] or self.rows[-1:])
        last = body.filled()[-1]
        for place, cells in enumerate(contents):
            if len(cells) == self.width and _are_names([cell.lower() for cell in cells], named):
                is_tag = any(row[last] == cells[last] and row != cells for row in body.rows)
                if not is_tag:
                    return self._headed(top[place], contents[: place + 1])

        # With other names, a header stands out only beside tags that are all codes, such as NOUN or B-person.
        tags, titles = set(body.column(last)), 0
        coded = all(map(_is_code, tags)) and any(tag[:1].isupper() for tag in tags)
        for place, ((number, line), cells) in enumerate(zip(top[:-1], contents, strict=False)):
            if last == 0 or not tags.isdisjoint(cells):
                break
            if len(cells) == self.width and cells[last]:
                is_name = cells[last].replace("_", "").isalpha() and not _is_code(cells[last])
                if coded and is_name and len(body.rows) >= _TELLING_ROWS:
                    return self._headed((number, line), contents[: place + 1])
                break
            is_prose = len(line.split()) > 1 and (self.separator == " " or not any(cells[1:]))
            if not is_prose and top[place + 1][0] == number + 1:  # more likely a row that lacks its tag
                break
            titles = number + 1
        return replace(self, titles=titles)

    def _headed(self, header: tuple[int, str], above: list[list[str]]) -> Self:
        rows = list(itertools.dropwhile(above.__contains__, self.rows))
        agreement = min(1.0, self.agreement * (1 + len(above) / len(self.rows)))  # without the titles
        names = CONLLU if self.conllu else [cell.lower() for cell in above[-1]]
        return replace(self, rows=rows, agreement=agreement, names=names, header=header[1], titles=header[0])


def _is_remark(line: str) -> bool:
    return bool(_COMMENT.match(line)) or line.lstrip('"').startswith(DOCUMENT_START)


def _are_names(cells: list[str], named: Sequence[str]) -> bool:
    given = {name.lower() for name in named}
    if (len(given) > 1 and given <= set(cells)) or (len(cells) > 1 and cells[-1] in TAG_NAMES):
        return True
    others = [c for c in cells if c in given or _OTHER_NAMES.fullmatch(c) or SENTENCE_NAME.fullmatch(c)]
    return any(cell in WORD_NAMES for cell in cells) and any(cell not in WORD_NAMES for cell in others)


def _is_code(tag: str) -> bool:
    return tag[:2] == tag[:2].upper()
