"""What kind of file `predict` was given, and where in it the tags go."""

import re
from collections.abc import Collection
from statistics import mean
from typing import NamedTuple

from cellwright.data.column_layout import CONLLU, WORD_NAMES
from cellwright.data.columns import ColumnFile
from cellwright.data.sentences import tokenize

_UNIVERSAL_TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X _"
_PLACEHOLDERS = "", "_", "-", "?"
_FEWEST_ROWS = 8  # so many lines of running text would hardly have the same number of words
_MOST_PIECES_A_TOKEN = 2.5
_USUAL_COLUMNS = 4  # at most; CoNLL-U's ten say nothing about a file of another format
_SENTENCE_END = re.compile(r"\w[.!?]\W*$")


class TrainingFile(NamedTuple):
    conllu: bool
    columns: int


def is_running_text(source: ColumnFile, tags: Collection[str], trained_on: TrainingFile) -> bool:
    layout = source.layout
    if layout.conllu or not layout.rows or not set(WORD_NAMES).isdisjoint(layout.names):
        return False
    if layout.width == 1:  # a token a line, unless the script has no spaces
        pieces = mean(len(tokenize(word[:100])) for word in layout.column(0))
        return layout.agreement < 0.8 or pieces > _MOST_PIECES_A_TOKEN
    if layout.separator == "\t" or (layout.agreement > 0.5 and _tag_column(source, tags) is not None):
        return False
    enough = len(layout.rows) >= _FEWEST_ROWS and layout.agreement > 0.95
    fits = layout.width <= (_USUAL_COLUMNS if trained_on.conllu else trained_on.columns)
    are_sentences = mean(bool(_SENTENCE_END.search(row[-1][-20:])) for row in layout.rows) > 0.5
    return are_sentences or not (enough and fits)


def column_for_tags(source: ColumnFile, tags: Collection[str], trained_on: TrainingFile) -> int | None:
    """None for a new column. Outside CoNLL-U, nothing is replaced but the model's own tags and blanks."""
    if not source.layout.conllu:
        return _tag_column(source, tags)
    if trained_on.conllu:
        return source.tag_index(strict=False)
    return CONLLU.index("upos" if set(tags) <= set(_UNIVERSAL_TAGS.split()) else "xpos")


def _tag_column(source: ColumnFile, tags: Collection[str]) -> int | None:
    layout, known = source.layout, {*tags, *_PLACEHOLDERS}
    for index in source.tag_index(strict=False), layout.filled()[-1] + 1:
        if index < layout.width and index != source.word_index(strict=False):
            cells = layout.column(index)
            ours = [cell for cell in cells if cell in known]
            # Sentences end in full stops, which some sets of tags have too.
            if 2 * len(ours) > len(cells) and any(cell.isalnum() or cell[1:] or cell in "_" for cell in ours):
                return index
    return None
