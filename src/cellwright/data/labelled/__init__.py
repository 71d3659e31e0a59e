"""Labelled texts and numeric sequences, streamed from whichever format a file has."""

import math
import re

from cellwright.data.labelled import sequences, texts
from cellwright.data.labelled.source import (
    LABEL_NAMES,
    TEXT_NAMES,
    Example,
    Kind,
    LabelledData,
    Request,
    Source,
)
from cellwright.data.numbers import is_missing, number
from cellwright.data.text import refuse_pipe
from cellwright.errors import InputError

__all__ = ["Example", "Kind", "Request", "Source", "open_source"]

_FIRST_LINES = 20


def open_source(request: Request) -> Source:
    refuse_pipe(request.path)
    source = _open(request)
    if request.kind not in (None, source.kind):
        raise InputError(f"{request.path}: holds {source.kind}; give {request.kind}, as in the training file")

    def fault(place: int, message: str) -> InputError:
        return InputError(f"{request.path}, {source.unit} {place}: {message}")

    def with_number(example: Example) -> Example:
        value = math.nan if is_missing(example.label) else number(example.label)
        if value is None:
            raise fault(example.number, f"{example.label[:40]!r} is no number; mend it, or leave it empty")
        return example._replace(label=value)

    unused = [name for name, column in zip(("text", "label"), source.columns, strict=True) if column is None]
    return Source(
        source.kind,
        map(with_number, source.examples) if request.numeric else source.examples,
        str(request.path),
        source.layout,
        fault,
        source.columns,
        unused=unused + ["channels_first"] * (source.unit == "line"),
        bare_labels=source.bare_labels,
        unsure_start=source.unsure_start,
    )


def _open(request: Request) -> LabelledData:
    """By the name's ending where that settles the format, and otherwise by the first lines."""
    ending = request.path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if ending == "npz":
        return sequences.from_npz(request)
    lines = request.first_lines(_FIRST_LINES)
    if not lines:
        raise InputError(f"{request.path}: is empty; give a file with examples")
    if ending == "ts" or lines[0].lower().startswith("@problemname"):
        return sequences.from_ts(request)
    if ending in ("jsonl", "ndjson", "json") or re.match(r'\{\s*"', lines[0]):
        return texts.from_json_lines(request)
    has_header = _has_header(lines, request)
    may_be_sequences = request.kind is None and not (request.text or has_header)
    if request.kind == "sequences" or (may_be_sequences and sequences.are_rows(lines)):
        return sequences.from_rows(request)
    if texts.MARKED_LABEL.search(lines[0]) and not re.match(r"__label__\w+[,;]", lines[0]):
        return texts.from_lines(request)
    if ending in ("csv", "tsv") or all("\t" in line for line in lines) or has_header:
        return texts.from_table(request)
    return texts.from_table(request) if texts.are_rows(request) else texts.from_lines(request)


def _has_header(lines: list[str], request: Request) -> bool:
    names = {name.casefold() for name in (*TEXT_NAMES, *LABEL_NAMES, request.text, request.label) if name}
    rows = ({cell.strip('" ') for cell in re.split("[,;\t|]", line.casefold())} for line in lines)
    return any(len(cells & names) > 1 for cells in rows)
