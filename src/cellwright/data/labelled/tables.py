"""Tables in which a row is an example: texts, or a whole sequence as in the UCR archive."""

import json
from collections.abc import Iterable, Iterator
from itertools import compress, islice, repeat
from typing import Any

import numpy as np
import pandas as pd

from cellwright.data.column_types import FLAGS
from cellwright.data.labelled.formats import numbers, sequence
from cellwright.data.labelled.source import Example, Request, Source
from cellwright.data.roles import LABEL_NAMES, USUAL_NAMES, infer
from cellwright.data.schema import Column, Schema
from cellwright.data.table import Table, listed

TEXT_SEPARATOR = "\u241e"  # the token between an example's several texts


def plain_schema(kind: str, is_numeric: bool = False) -> Schema:
    """For a model whose training file was no table."""
    label = Column("label", "number" if is_numeric else "category", "target")
    return Schema([label, Column("text", "text", "text")] if kind == "texts" else [label], kind, False)


def from_table(request: Request) -> Source:
    path, encoding, settings = request[:3]
    if not request.kind:
        table, schema = infer(path, encoding, "regress" if request.is_numeric else "classify", settings)
    elif request.kind == "texts":
        schema = request.schema or plain_schema("texts", request.is_numeric)
        table = schema.open(path, encoding, request.needs_labels, request.classes)
    else:
        schema = request.schema or plain_schema("rows")
        names, sheet = schema.named("target"), schema.sheet
        table = Table.open(path, encoding, expect=names, usual=LABEL_NAMES, otherwise=False, sheet=sheet)
    if len(targets := schema.named("target")) > 1 and not request.has_several:
        raise table.fault(1, f"{len(targets)} columns hold labels; name one, or give --multi-label")
    source = Source("series", iter(()), "", table.fault, table, schema)
    if schema.kind == "series":
        return source
    known = {name.casefold() for name in (*USUAL_NAMES, *settings.named())}
    is_named = table.has_header and targets[0].casefold() in known
    source = source._replace(unsure_start=not is_named and settings.header is None)
    kept = table.chosen("keep", request.keep)
    if schema.kind == "rows":
        return _from_rows(source, table, schema, kept, request)
    layout = f"text in {listed(schema.named('text'))}, target in {listed(targets)}"
    return source._replace(kind="texts", examples=_texts(table, schema, kept, request), layout=layout)


def _texts(table: Table, schema: Schema, kept: list[str], request: Request) -> Iterator[Example]:
    texts, targets = schema.named("text"), schema.named("target") * request.needs_labels
    for chunk in table.chunks([*texts, *targets, *kept]):
        for name in texts + targets * request.is_numeric:
            if chunk[name].dtype == object and (is_list := chunk[name].map(type) == list).any():  # noqa: E721
                raise table.fault(is_list.idxmax(), f"give {name!r} one string or number, not a list")
        labels: Iterable[Any] = repeat("")
        if targets and request.is_numeric:
            labels = schema.numbers(table, chunk[targets[0]]).tolist()
        elif targets:
            labels = labels_of(table, chunk[targets], request.has_several)
        joined = map(f" {TEXT_SEPARATOR} ".join, zip(*(chunk[name].tolist() for name in texts), strict=True))
        cells = zip(*(chunk[name].tolist() for name in kept), strict=True) if kept else repeat(())
        yield from map(Example, chunk.index.tolist(), labels, joined, cells)


def labels_of(table: Table, frame: pd.DataFrame, several: bool) -> Iterable[str]:
    """A list of labels becomes JSON text, and so do the names of the columns that hold a 1."""
    if frame.shape[1] == 1:
        return (_label(c, several) if isinstance(c, list) else c for c in frame.iloc[:, 0].tolist())
    flags = frame.apply(lambda cells: cells.astype(str).str.lower().map(FLAGS))
    for row, column in np.argwhere(flags.isna())[:1]:
        found = f"has {frame.iat[row, column]!r} in {frame.columns[column]!r}"
        raise table.fault(frame.index[row], f"{found}; give each of several --label columns 0 or 1")
    names = list(frame)
    return (json.dumps(list(compress(names, row))) for row in flags.to_numpy(bool).tolist())


def _label(items: list[Any], several: bool) -> str:
    return json.dumps(list(map(str, items))) if several or len(items) > 1 else "".join(map(str, items))


def _from_rows(source: Source, table: Table, schema: Schema, kept: list[str], request: Request) -> Source:
    """Rows may differ in length, and a later file's may lack their labels."""

    def records() -> Iterator[tuple[int, list[str]]]:
        if table.text:
            return (row for row in table.text.records() if any(row[1]) and row[1] != table.text.header)
        return (row for c in table.chunks() for row in zip(c.index, c.to_numpy(str).tolist(), strict=True))

    def place_of(name: str) -> int | None:
        if schema.has_header != table.has_header:
            return None
        return None if (found := table.find(name)) is None else table.names.index(found)

    unused = [place for place in map(place_of, schema.named("unused")) if place is not None]
    label, is_guessed = place_of(schema.target), False
    if request.kind and (label is None or not table.has_header):
        label = [column.name for column in schema.columns].index(schema.target)
        sample = [cells for _, cells in islice(records(), 50)]
        is_labelled = request.begins_with_labels(["".join(cells[label : label + 1]) for cells in sample])
        spare = {len(cells) - len(unused) - (request.length or 0) for cells in sample}
        if table.has_header and set(table.names[label : label + 1]) & set(schema.named("input")):
            is_labelled = False
        elif (request.label_first is None or request.is_numeric) and request.length and spare in ({0}, {1}):
            is_labelled = spare == {1}  # any first value could pass for a number to regress
        else:
            is_guessed = is_labelled
        if request.needs_labels and not is_labelled:
            raise table.fault(next(records())[0], "has values but no target; lay it out as the training file")
        label = label if is_labelled else None
    dropped = sorted(unused if label is None else {*unused, label}, reverse=True)
    places, codes = list(map(table.names.index, kept)), set(schema.missing)

    def examples() -> Iterator[Example]:
        for line, cells in records():
            cells += [""] * (len(table.names) - len(cells))
            written, copied = "" if label is None else cells[label], [cells[place] for place in places]
            for place in dropped:
                del cells[place]
            values = numbers(["" if cell in codes else cell for cell in cells], line, request)[:, None]
            yield Example(line, request.label(line, written), sequence(values, line, table.fault), copied)

    layout = "values, without labels" if label is None else "a label, then values"
    return source._replace(kind="sequences", examples=examples(), layout=layout, bare_labels=is_guessed)
