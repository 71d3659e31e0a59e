"""How the lines of a CoNLL file are cut into cells, and which of them are no tokens."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from cellwright.data.delimited import Delimited, Hints, folded
from cellwright.data.tagged.columns import MOST_TITLE_LINES, Request, header_signs
from cellwright.data.tagged.source import DOCUMENT_START
from cellwright.errors import InputError

CONLLU = "ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"
COLUMNS_LINE = re.compile(r"# *global\.columns *= *(\S.*)")  # begins a file of CoNLL-U Plus

_COMMENT = re.compile(r'"?(# +([\w. -]+ =( |$)|new(doc|par)\b|(sent_id|text|id)\b:? +\S)|sep=\W+$)')
_ID = re.compile(r"\d+([-.]\d+)?")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_CELL = {mark: re.compile(f"{mark}( *{_QUOTED.pattern} *(?={mark}|$)|[^{mark}]*)") for mark in ",;"}


def split(line: str, separator: str) -> list[str]:
    """The cells as they are written. The separator " " is any run of spaces and tabs."""
    if separator == " ":
        cells = line.replace("\t", " ").split(" ")
        return [cell for cell in cells if cell] if "" in cells else cells
    if separator in _CELL and '"' in line:
        return _CELL[separator].findall(separator + line)
    return line.split(separator)


class Layout:
    """`rows` are those of the sample that have `width` cells, and `agreement` is their share of its lines."""

    names: Sequence[str] = ()
    header: str | None = None  # that line
    titles = 0  # lines above the header or the first row

    def __init__(self, sample: list[str], request: Request) -> None:
        lines = [line for line in sample if line.strip() and not _is_remark(line)]
        # A token may begin with '#' too, so such lines are no evidence either way.
        lines = [line for line in lines if line[0] != "#"] or lines
        table = _as_table(lines, Hints(header=False))
        fits = {mark: self._cut(lines, mark) for mark in ("\t", table.separator if table else " ", " ")}
        self._cut(lines, max(fits, key=fits.__getitem__) if max(fits.values()) >= 0.5 else " ")
        if declared := COLUMNS_LINE.match("".join(sample[:1]).strip('"')):
            self.names = declared[1].replace(self.separator, " ").strip('" ').split()
            self.width = len(self.names)
        elif self.width == len(CONLLU) and 2 * sum(bool(_ID.fullmatch(r[0])) for r in self.rows) > len(
            self.rows
        ):
            self.names = CONLLU
        self.conllu = bool(self.names)
        # Line ends that were converted twice put an empty line after every line.
        has_breaks = not all(any(self.cells(line)) for line in sample[:-2:2])
        self.double_spaced = len(self.rows) >= 10 and has_breaks and not any(sample[1::2])
        if self.agreement >= 0.5:
            self._find_heading(sample, request)

    def cells(self, line: str) -> list[str]:
        return [*map(self.content, split(line, self.separator))]

    def content(self, cell: str) -> str:
        """Without surrounding spaces, or the quotes that a spreadsheet adds. The token "a" keeps its own."""
        text = cell.strip()
        if '"' in text and _QUOTED.fullmatch(text) and (self._quotes_any or re.search('[",;]', text[1:-1])):
            return text[1:-1].replace('""', '"')
        return text

    def is_comment(self, line: str) -> bool:
        """For a line before a sentence's first token."""
        if self.conllu and (self.names[0] == "ID" or len(split(line, self.separator)) != self.width):
            return line.startswith(("#", '"#'))
        unseparated = self.separator == " " or self.separator not in line.rstrip(self.separator)
        return bool(_COMMENT.match(line)) or (
            line[:2] == "# " and unseparated and len(line.split()) > self.width
        )

    def _cut(self, lines: list[str], separator: str) -> float:
        """Take this separator, and return the agreement of the table that it makes."""
        quoted = sum(any(map(_QUOTED.fullmatch, split(line, separator))) for line in lines)
        self.separator, self._quotes_any = separator, separator in _CELL or 2 * quoted > len(lines)
        rows = [row for row in map(self.cells, lines) if any(row)]
        widths = Counter(map(len, rows))
        self.width = max(widths, key=lambda width: (widths[width], width > 1), default=1)
        self.rows = [row for row in rows if len(row) == self.width]
        self.agreement = len(self.rows) / max(len(rows), 1)
        return self.agreement * (self.width > 1)

    def _find_heading(self, sample: list[str], request: Request) -> None:
        numbers = [n for n, line in enumerate(sample) if any(self.cells(line)) and not _is_remark(line)]
        numbers = [n for n in numbers if not self.is_comment(sample[n])]
        rows = [self.cells(sample[n]) for n in numbers]
        lines = ["\t".join(cell.replace("\t", " ").replace('"', "'") for cell in row) for row in rows]
        table = _as_table(
            lines, Hints(set(map(folded, request.names())), **header_signs(rows, request)), "\t"
        )
        may_have_header = self.width > 1 or request.header
        if table and table.header and may_have_header and len(rows[table.above - 1]) == self.width:
            above, self.titles = table.above, numbers[table.above - 1]
            self.names, self.header = self.names or rows[above - 1], sample[self.titles]
        else:
            tags = {row[-1] for row in self.rows}
            above = [*(self._is_title(row, tags) for row in rows[:MOST_TITLE_LINES]), False].index(False)
            self.titles = above and numbers[above - 1] + 1
        self.rows = [row for row in rows[above:] if len(row) == self.width]
        self.agreement = max(self.agreement, len(self.rows) / max(len(rows) - above, 1))

    def _is_title(self, row: list[str], tags: set[str]) -> bool:
        """Words that fill other columns than a token's row does, without a tag among them."""
        words, has_other_shape = " ".join(row).split(), len(row) != self.width or not any(row[1:])
        return self.width > 1 and len(words) > 1 and has_other_shape and tags.isdisjoint(words)


def _as_table(lines: list[str], hints: Hints, separator: str = "") -> Delimited | None:
    """The reader of tables alone judges separators and headers."""
    with suppress(InputError):  # what is wrong is said when the lines are read
        return Delimited("", lambda: iter(["\n".join(lines)]), hints, separator)
    return None


def _is_remark(line: str) -> bool:
    return bool(_COMMENT.match(line)) or line.lstrip('"').startswith(DOCUMENT_START)
