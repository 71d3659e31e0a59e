"""How the lines of a CoNLL file are cut into cells, and which of them are no tokens."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cellwright.data.delimited import Delimited, Hints, folded
from cellwright.data.tagged.columns import TAG_NAMES, WORD_NAMES, Request
from cellwright.errors import InputError

CONLLU = "ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"
DOCUMENT_START = "-DOCSTART-"
COLUMNS_LINE = re.compile(r"# *global\.columns *= *(\S.*)")  # begins a file of CoNLL-U Plus

USUAL_NAMES = *TAG_NAMES, "ner", "ner_tags", "upos", "xpos", "sentence_id", "sentence #"  # rare as tokens
_COMMENT = re.compile(r'"?(# +([\w. -]+ =( |$)|new(doc|par)\b|(sent_id|text|id)\b:? +\S)|sep=\W+$)')
_ID = re.compile(r"\d+([-.]\d+)?")
_QUOTED = r'"(?:[^"]|"")*+"'
_WHOLLY_QUOTED = re.compile(_QUOTED)
_CELL = {mark: re.compile(f"{mark}( *{_QUOTED} *(?={mark}|$)|[^{mark}]*)") for mark in ",;"}
_MOST_TITLE_LINES, _TELLING_ROWS = 5, 10


def split(line: str, separator: str) -> list[str]:
    """The cells as they are written. The separator " " is any run of spaces and tabs."""
    if separator == " ":
        cells = line.replace("\t", " ").split(" ")
        return [cell for cell in cells if cell] if "" in cells else cells
    if separator in _CELL and '"' in line:
        return _CELL[separator].findall(separator + line)
    return line.split(separator)


def header_signs(rows: list[list[str]], request: Request) -> dict[str, Any]:
    """What the first rows of a tagged file add to the signs by which a header is found."""
    top, below = rows[: _MOST_TITLE_LINES + 1], rows[_MOST_TITLE_LINES + 1 :]
    unnamed = [row for row in top if set(WORD_NAMES).isdisjoint(map(folded, row))]
    # Any other word stands out as a name above codes, such as NOUN or B-person, or above whole sentences.
    tags = {row[-1] for row in below}
    are_codes = (
        len(rows) > _TELLING_ROWS and all(map(_is_code, tags)) and any(tag[:1].isupper() for tag in tags)
    )
    spaced = [" " in row[-1] for row in rows]
    return {
        "usual": {*USUAL_NAMES, *map(folded, filter(None, request.trained_on))},
        "values": {folded(cell) for row in unnamed for cell in row if _is_code(cell)},
        "header": request.header,
        "otherwise": unnamed != top or are_codes or (2 * sum(spaced) > len(rows) and not spaced[0]),
    }


@dataclass(frozen=True)
class Layout:
    separator: str
    width: int = 1  # cells a row
    rows: Sequence[list[str]] = ()  # the contents of the sample's rows of that width
    agreement: float = 0.0  # the share of the sample's lines that those rows are
    quoted: bool = False  # any cell may be; otherwise only those that a spreadsheet had to quote
    names: Sequence[str] = ()
    header: str | None = None  # that line
    titles: int = 0  # lines above the header or the first row
    conllu: bool = False
    double_spaced: bool = False  # by line ends that were converted twice

    @classmethod
    def of(cls, sample: list[str], request: Request) -> Self:
        lines = [line for line in sample if line.strip() and not _is_remark(line)]
        # A token may begin with '#' too, so such lines are no evidence either way.
        evidence = [line for line in lines if line[0] != "#"] or lines
        found = _delimited(evidence, Hints(header=False))
        candidates = [
            cls._split_by(mark, evidence) for mark in ("\t", found.separator if found else " ", " ")
        ]
        tables = [layout for layout in candidates if layout.width > 1 and layout.agreement >= 0.5]
        layout = max(tables, key=lambda table: table.agreement, default=candidates[-1])
        if declared := COLUMNS_LINE.match("".join(sample[:1]).strip('"')):
            names = declared[1].replace(layout.separator, " ").strip('" ').split()
            return replace(cls._split_by(layout.separator, evidence, len(names)), names=names, conllu=True)
        if layout.width == len(CONLLU) and 2 * sum(bool(_ID.fullmatch(r[0])) for r in layout.rows) > len(
            layout.rows
        ):
            layout = replace(layout, names=CONLLU, conllu=True)
        if len(layout.rows) >= _TELLING_ROWS and not any(sample[1::2]):
            layout = replace(layout, double_spaced=not all(any(layout.cells(line)) for line in sample[:-2:2]))
        return layout._with_heading(sample, request) if layout.agreement >= 0.5 else layout

    @classmethod
    def _split_by(cls, separator: str, lines: list[str], width: int = 0) -> Self:
        has_quotes = (any(map(_WHOLLY_QUOTED.fullmatch, split(line, separator))) for line in lines)
        quoted = separator in _CELL or 2 * sum(has_quotes) > len(lines)
        layout = cls(separator, quoted=quoted)
        rows = [row for row in map(layout.cells, lines) if any(row) or separator == " "]
        widths = Counter(map(len, rows))
        width = width or max(widths, key=lambda width: (widths[width], width > 1), default=1)
        fitting = [row for row in rows if len(row) == width]
        return replace(layout, width=width, rows=fitting, agreement=len(fitting) / max(len(rows), 1))

    def cells(self, line: str) -> list[str]:
        return [*map(self.content, split(line, self.separator))]

    def content(self, cell: str) -> str:
        """Without surrounding spaces, or the quotes that a spreadsheet adds. The token "a" keeps its own."""
        text = cell.strip()
        if '"' in text and _WHOLLY_QUOTED.fullmatch(text) and (self.quoted or re.search('[",;]', text[1:-1])):
            return text[1:-1].replace('""', '"')
        return text

    def is_comment(self, line: str) -> bool:
        """For a line before a sentence's first token."""
        if self.conllu and (self.names[0] == "ID" or len(split(line, self.separator)) != self.width):
            return line.startswith(("#", '"#'))
        if _COMMENT.match(line):
            return True
        unseparated = self.separator == " " or self.separator not in line.rstrip(self.separator)
        return line.startswith("# ") and unseparated and len(line.split()) > self.width

    def _with_heading(self, sample: list[str], request: Request) -> Self:
        numbers = [
            number
            for number, line in enumerate(sample)
            if any(self.cells(line)) and not _is_remark(line) and not self.is_comment(line)
        ]
        rows = [self.cells(sample[number]) for number in numbers]
        signs = header_signs([[cell for cell in row if cell] for row in rows], request)
        lines = ["\t".join(cell.replace("\t", " ").replace('"', "'") for cell in row) for row in rows]
        table = _delimited(lines, Hints(set(map(folded, request.names())), **signs), "\t")
        names, header = self.names, None
        if table and table.header and (self.width > 1 or request.header):
            above = table.above
            if len(rows[above - 1]) == self.width:
                names, header = self.names or rows[above - 1], sample[numbers[above - 1]]
        if header is None:
            tags = {row[-1] for row in self.rows}
            is_title = (self._is_title(row, tags) for row in rows[:_MOST_TITLE_LINES])
            above = [*is_title, False].index(False)
        body = [row for row in rows[above:] if len(row) == self.width]
        titles = 0 if not above else numbers[above - 1] + (header is None)
        agreement = max(self.agreement, len(body) / max(len(rows) - above, 1))
        return replace(self, rows=body, agreement=agreement, names=names, header=header, titles=titles)

    def _is_title(self, row: list[str], tags: set[str]) -> bool:
        """Words that fill other columns than a token's row does, without a tag among them."""
        words = " ".join(row).split()
        has_other_shape = len(row) != self.width or (self.width > 1 and not any(row[1:]))
        return self.width > 1 and len(words) > 1 and has_other_shape and tags.isdisjoint(words)


def _delimited(lines: list[str], hints: Hints, separator: str = "") -> Delimited | None:
    """The reader of tables, which alone judges separators and headers."""
    try:
        return Delimited("", lambda: iter(["\n".join(lines)]), hints, separator)
    except InputError:  # no table; what is wrong is said when the lines are read
        return None


def _is_remark(line: str) -> bool:
    return bool(_COMMENT.match(line)) or line.lstrip('"').startswith(DOCUMENT_START)


def _is_code(tag: str) -> bool:
    return tag[:2] == tag[:2].upper()
