"""Files of tagged sentences: CoNLL's columns, tables, and word/TAG lines."""

import itertools
from pathlib import Path

import pandas as pd

from cellwright.data.table import format_of
from cellwright.data.tagged.columns import WORD_NAMES, Request
from cellwright.data.tagged.conll import ColumnFile, SlashFile
from cellwright.data.tagged.source import LONGEST_SENTENCE, Source, is_spreadsheet
from cellwright.data.tagged.tables import TableFile
from cellwright.data.text import is_pipe, read_lines

__all__ = ["LONGEST_SENTENCE", "ColumnFile", "Request", "SlashFile", "Source", "open_tagged"]

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 500, 100_000


def open_tagged(path: Path | pd.DataFrame, request: Request = Request()) -> Source:  # noqa: B008
    """Its first lines decide the format. All but a table is read only once, and so may be a pipe."""
    if not isinstance(path, Path) or (not is_pipe(path) and format_of(path, request.encoding) != "text"):
        return TableFile(path, request)
    rest, sample, size = read_lines(path, request.encoding), [], 0
    for line in rest:
        sample.append(line)
        size += len(line) + 1
        if size > _SAMPLE_CHARACTERS or (len(sample) >= _SAMPLE_LINES and not line.strip()):
            break
    lines, first = itertools.chain(sample, rest), "".join(sample[:1]).strip(' "').lower()
    if first.startswith('{"'):
        return TableFile(path, request)
    if is_spreadsheet(path) and first in (*WORD_NAMES, "sentence"):  # one column
        request = request._replace(header=request.header is not False)
        if 2 * sum(" " in line for line in sample) >= len(sample) - 1 > 0:
            return TableFile(path, request)
    if mark := SlashFile.mark_in(sample):
        return SlashFile(path, request, sample, lines, mark)
    file = ColumnFile(path, request, sample, lines)
    layout, columns = file.layout, file.columns
    # Lines of prose that each have a comma are no table.
    is_marked = columns.names or columns.tags is not None or layout.separator == "\t" or is_spreadsheet(path)
    if not layout.conllu and (columns.sentences is not None or (columns.sentence_a_row and is_marked)):
        # A writer that quotes its cells would have doubled a quote that is a token.
        quoted = layout.separator in ",;" or not any('"' in line.split() for line in sample)
        return TableFile(path, request, header=bool(columns.names), separator=layout.separator, quoted=quoted)
    return file
