"""What kind of file `predict` was given, and where in it the tags go."""

import re
from collections.abc import Collection, Sequence
from statistics import mean
from typing import NamedTuple

from cellwright.data.sentences import tokenize
from cellwright.data.tagged import ColumnFile, Source
from cellwright.data.tagged.columns import TAG_NAMES, WORD_NAMES, items

_UNIVERSAL_TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X _"
_PLACEHOLDERS = "", "_", "-", "?", "-1"
_FEWEST_ROWS = 8  # so many lines of running text would hardly have the same number of words
_MOST_PIECES_A_TOKEN = 2.5
_USUAL_COLUMNS = 4  # at most; CoNLL-U's ten say nothing about a file of another format
_NUMBERS = re.compile(r"-?\d+(,|(,-?\d+)*)")
_SENTENCE_END = re.compile(r"\w[.!?]\W*$")


class TrainingFile(NamedTuple):
    conllu: bool
    columns: int
    names: Sequence[str] = ("", "")  # of its words and tags
    tag_names: Sequence[str] = ()  # for which its tags were numbers


def is_running_text(source: Source, tags: Collection[str], trained_on: TrainingFile) -> bool:
    if not isinstance(source, ColumnFile):
        return False
    layout = source.layout
    if layout.conllu or not layout.rows or any(name.lower() in WORD_NAMES for name in layout.names):
        return False
    if layout.width == 1:  # a token a line, unless the script has no spaces
        pieces = mean(len(tokenize(row[0][:100])) for row in layout.rows)
        return layout.agreement < 0.8 or pieces > _MOST_PIECES_A_TOKEN
    if layout.separator == "\t" or (layout.agreement > 0.5 and _tag_column(source, tags) is not None):
        return False
    enough = len(layout.rows) >= _FEWEST_ROWS and layout.agreement > 0.95
    fits = layout.width <= (_USUAL_COLUMNS if trained_on.conllu else trained_on.columns)
    are_sentences = mean(bool(_SENTENCE_END.search(row[-1][-20:])) for row in layout.rows) > 0.5
    return are_sentences or source.columns.sentence_a_row or not (enough and fits)


def column_for_tags(source: Source, tags: Collection[str], trained_on: TrainingFile) -> int | None:
    """None for a new column. Outside CoNLL-U, nothing is replaced but the model's own tags and blanks."""
    columns = source.columns
    if not (isinstance(source, ColumnFile) and source.layout.conllu):
        return _tag_column(source, tags)
    if trained_on.conllu and columns.has_asked_tags:
        return columns.tags
    is_upos = set(tags) <= set(_UNIVERSAL_TAGS.split()) or (trained_on.conllu and not any(trained_on.names))
    name = "UPOS" if is_upos else "XPOS"
    return columns.names.index(name) if name in columns.names else None


def has_numbers(source: Source, column: int | None) -> bool:
    """Whether the tags that are replaced are numbers, so that the new ones must be too."""
    found = [] if column is None else source.columns.tokens(column)
    return bool(found) and all(_NUMBERS.fullmatch(tag) for tag in found)


def _tag_column(source: Source, tags: Collection[str]) -> int | None:
    columns, known = source.columns, {*tags, *_PLACEHOLDERS, *map(str, range(len(source.tag_names)))}
    for index in columns.tags, columns.filled[-1] + 1:
        if index is None or index >= columns.width or index in (columns.words, columns.sentences):
            continue
        cells = columns.cells(index)
        if columns.sentence_a_row:
            cells = [tag for cell in cells for tag in items(cell, True, str(cell).count(",") + 1)] or [""]
        ours = [cell for cell in cells if isinstance(cell, str) and cell in known]
        # Sentences end in full stops, which some sets of tags have too.
        is_ours = 2 * len(ours) > len(cells) and any(
            cell.isalnum() or cell[1:] or cell in "_" for cell in ours
        )
        # One column of numbers looks like any other.
        is_doubtful = columns.names and not columns.has_asked_tags and has_numbers(source, index)
        if is_ours and not (is_doubtful and columns.name(index).lower() not in TAG_NAMES):
            return index
    return None
