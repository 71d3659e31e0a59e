"""Labelled texts and numeric sequences, streamed from whichever format a file has."""

import re
from itertools import islice

import pandas as pd

from cellwright.data.labelled import formats, tables
from cellwright.data.labelled.source import Example, Request, Source
from cellwright.data.numbers import is_number
from cellwright.data.roles import USUAL_NAMES
from cellwright.data.table import format_of
from cellwright.errors import InputError

__all__ = ["Example", "Request", "Source", "open_source"]

_WORD = r'"?([-+]?\w(?:[\w./:-]{0,38}\w)?)"?'


def open_source(request: Request) -> Source:
    source = _open(request)
    if request.kind not in (None, source.kind):
        raise InputError(f"{request.path}: holds {source.kind}; give {request.kind}, as in the training file")
    if request.keep and not source.table:
        raise InputError(f"--keep: {request.path} has no columns ({source.layout}); give a table")
    return source


def _open(request: Request) -> Source:
    """By the name's ending where that settles the format, and otherwise by the first lines."""
    if isinstance(request.path, pd.DataFrame):
        return tables.from_table(request)
    ending = request.path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if ending == "npz":
        return formats.from_npz(request)
    if format_of(request.path, request.encoding) != "text":
        return tables.from_table(request)
    if not (sample := [line for _, line in islice(request.lines(), 200)]):
        raise InputError(f"{request.path}: is empty; give a file with examples")
    if ending == "ts" or sample[0].lower().startswith("@problemname"):
        return formats.from_ts(request)
    is_marked = formats.MARKED_LABEL.search(sample[0]) and not re.match(r"__label__\w+[,;]", sample[0])
    if not is_marked and (ending in ("csv", "tsv") or _is_table(sample, request)):
        return tables.from_table(request)
    return formats.from_lines(sample, request)


def _is_table(sample: list[str], request: Request) -> bool:
    """Lines of prose have commas too, so a table needs tabs, known names, numbers or a column of labels."""
    if request.kind == "sequences" or all("\t" in line for line in sample):
        return True
    own = [column.name for column in request.schema.columns] if request.schema else request.settings.named()
    names = {name.casefold() for name in (*USUAL_NAMES, *own, *request.keep) if not name.isdecimal()}
    if any(len(names & {c.strip('" ') for c in re.split("[,;\t|]", x.casefold())}) > 1 for x in sample[:20]):
        return True
    fields = [field for line in sample[:20] for field in re.split(r"[\s;|,]+", line[:200])[1:]]
    if not request.kind and 2 * sum(map(is_number, fields)) > len(fields) > len(sample[:20]):
        return True
    for separator in ";", r"\|", ",(?! )":  # a comma before a space is prose
        for pattern in f"^{_WORD} *{separator}", f"{separator} *{_WORD}$":
            words = [found[1] for line in sample if (found := re.search(pattern, line))]
            are_labels = all(map(is_number, words)) or 2 * len(set(words)) <= len(words)
            if request.kind and not request.keep:
                are_labels = request.label_first is not False and any(map(request.is_label, words))
            if are_labels and len(words) > max(1, 0.9 * len(sample) - 1):
                return True
    return False
