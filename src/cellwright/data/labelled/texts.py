"""Texts in tables, in JSON Lines, and in lines that begin with a label."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

from cellwright.data.labelled.source import (
    LABEL_NAMES,
    SAMPLE,
    TEXT_NAMES,
    Example,
    LabelledData,
    Request,
    is_blank,
)
from cellwright.data.numbers import is_missing, is_number
from cellwright.data.old_table import Row, Table, find_column, require_column
from cellwright.errors import InputError

MARKED_LABEL = re.compile(r"(?<!\S)__label__(\S+)")  # fastText's

_PROSE = re.compile(r"[^\W\d]\S* +\S+ +\S|[^\x00-\u0dff]{5}")  # three words, or as much without spaces
_SHORT_LABEL = re.compile(r"[-+]?\w(?:[\w./:-]{0,38}\w)?")
_UNSPACED_NAME = re.compile(r"\w{1,12}")  # of a column, though long enough for prose in Chinese
_COLUMN_NUMBER = re.compile(r"[1-9]\d?")  # no sign of a header, as a label may be such a number too
_LISTED_COLUMNS = 20


def are_rows(request: Request) -> bool:
    """Whether a separator sets labels apart at one end of the lines, as in "Warm bread;good"."""
    lines = request.first_lines(SAMPLE)
    for separator, end in product((";", r"\|", ",(?! )"), (0, -1)):  # a comma before a space is prose
        rows = (re.split(separator, line) for line in lines)
        cells = [row[end].strip('" ') for row in rows if len(row) > 1]
        labels = [cell for cell in cells if _SHORT_LABEL.fullmatch(cell)]
        if len(labels) > max(1, len(lines) * 0.9 - 1) and _are_labels(labels, request):
            return request.label_first is not False
    return False


def from_lines(request: Request) -> LabelledData:
    sample = request.first_lines(SAMPLE)
    if request.label_first is not False and any(map(MARKED_LABEL.search, sample)):
        return LabelledData("texts", _marked_lines(request), "labels marked with __label__")
    if request.begins_with_labels([line.split(maxsplit=1)[0] for line in sample]):
        examples = _label_first_lines(request)
        return LabelledData("texts", examples, "a label, then text", bare_labels=True, unsure_start=True)
    return LabelledData("texts", _plain_lines(request), "a text a line, without labels")


def _marked_lines(request: Request) -> Iterator[Example]:
    for number, line in request.lines():
        labels = MARKED_LABEL.findall(line)
        if len(set(labels)) > 1 and request.needs_labels:
            raise InputError(f"{request.path}, line {number}: has {len(labels)} labels; give each text one")
        if not is_blank(line):
            yield Example(number, labels[0] if labels else "", MARKED_LABEL.sub("", line))


def _label_first_lines(request: Request) -> Iterator[Example]:
    for number, line in request.lines():
        if not is_blank(line):
            label, *text = line.split(maxsplit=1)
            yield Example(number, label, "".join(text))


def _plain_lines(request: Request) -> Iterator[Example]:
    """A blank line before the last text is an empty text, so that predictions line up with the file."""
    last = 0
    for number, line in request.lines():
        if line.strip():
            yield from (Example(blank, "", "") for blank in range(last + 1, number))
            yield Example(last := number, "", line)


def from_table(request: Request) -> LabelledData:
    named = [name for name in (request.text, request.label) if name and not _COLUMN_NUMBER.fullmatch(name)]
    expected = [*named, *TEXT_NAMES, *LABEL_NAMES]
    table = Table(request.path, request.encoding, header=None, expect=expected)
    if table.has_header and _is_first_example(table, expected, request):
        table = Table(request.path, request.encoding, header=False)
    if not table.has_header and request.kind:
        request = request._replace(text=_if_number(request.text), label=_if_number(request.label))
        if len(table.names) == 1:
            request = request._replace(text=None)
    elif len(table.names) == 1 and request.kind and (request.text or "1").isdecimal():
        request = request._replace(text=TEXT_NAMES[0])  # a header of any other name may be the first text
    sample = [row.cells for row in islice(_rows(table), SAMPLE)]
    text, label = _choose_columns(table.names, sample, request)
    numbered = not table.has_header and _numbers_columns(sample[0])
    known = numbered or bool(_usual(table.header or [], expected, request))
    if not (known or request.kind or label is None) and _is_misjudged(table, sample, text, label, request):
        table = Table(request.path, request.encoding, header=not table.has_header)
    sure = known or (table.has_header and _is_prose(next(_rows(table)).cells[text]))
    rows = islice(_rows(table), numbered, None)
    examples = (Example(n, "" if label is None else cells[label], cells[text]) for n, cells in rows)
    source = _with_columns(examples, table.names, text, label)
    guess = " (that row is taken for a header, and is no example)" * (table.has_header and not known)
    return source._replace(layout=source.layout + guess, unsure_start=not sure)


def _numbers_columns(cells: list[str]) -> bool:
    """As pandas heads a table whose columns have no names, perhaps after its index."""
    numbers = cells if cells[0] else cells[1:]
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))


def _is_misjudged(table: Table, sample: list[list[str]], text: int, label: int, request: Request) -> bool:
    """Whether the text and label of a first row without known names overturn the guess at a header."""
    first = table.header or sample[0]
    others = [cells for cells in sample if cells != first]
    labels = [cells[label] for cells in others]
    if not first[label] or not _are_labels(labels, request):
        return False
    if is_missing(first[label]) or sample[:2] == [first, first]:
        return table.has_header
    if all(map(is_number, labels)):
        may_be_header = not is_number(first[label])
    elif _is_prose(first[text]) and not _UNSPACED_NAME.fullmatch(first[text]):
        may_be_header = bool(table.titles)
    else:
        above_prose = 2 * sum(_is_prose(cells[text]) for cells in others) > len(others)
        may_be_header = table.has_header or (above_prose and not any(map(is_number, first)))
    recurs = (cells != first and cells[label].casefold() == first[label].casefold() for _, cells in table)
    return table.has_header != (may_be_header and not any(recurs))


def _rows(table: Table) -> Iterator[Row]:
    """Without the header, which files that were joined repeat, perhaps after a byte-order mark."""
    header = table.header if len(table.names) > 1 else None
    return (row for row in table if [row.cells[0].removeprefix("\ufeff"), *row.cells[1:]] != header)


def _is_first_example(table: Table, expected: Sequence[str], request: Request) -> bool:
    """Whether a would-be header is data."""
    names = table.names
    if not request.kind and request.label in names and not request.label.isdecimal():
        return False
    usual = set(_usual(names, expected, request))
    if len(usual) == 1 < len(names):  # it may be a label, such as "question"
        (place,) = usual
        return sum(row.cells[place] == names[place] for row in islice(_rows(table), SAMPLE)) > 1
    if usual:
        return False
    # The file may be too short or too narrow for any value to recur.
    if len(names) == 1:
        return not (names[0].isascii() and names[0].isidentifier())
    trained_without_header = request.kind and (request.text or "1").isdecimal()
    return any(request.is_class(name) or (trained_without_header and _is_prose(name)) for name in names)


def _if_number(name: str | None) -> str | None:
    return name if name and name.isdecimal() else None


def from_json_lines(request: Request) -> LabelledData:
    first = [record for _, record in islice(_records(request), SAMPLE)]
    names = list(dict.fromkeys(key for record in first for key in record))
    sample = [[_as_text(record.get(name)) or "" for name in names] for record in first]
    text, label = _choose_columns(names, sample, request)

    def value(number: int, record: dict[str, Any], column: int | None) -> str:
        if column is None:
            return ""
        found = _as_text(record[names[column]]) if names[column] in record else None
        if found is None:
            raise InputError(f"{request.path}, line {number}: give {names[column]!r} one string or number")
        return found

    examples = (Example(n, value(n, row, label), value(n, row, text)) for n, row in _records(request))
    return _with_columns(examples, names, text, label)


def _records(request: Request) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in request.lines():
        if line.strip():
            try:
                record = json.loads(line, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{request.path}, line {number}: is no JSON object; "
                    'give one a line, such as {"text": "Well made", "label": "good"}'
                )
            yield number, record


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return None
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can escape half a character
    return "" if value is None else json.dumps(value)


def _with_columns(
    examples: Iterator[Example], names: Sequence[str], text: int, label: int | None
) -> LabelledData:
    layout = f"text in column {names[text]!r}" + ("" if label is None else f", label in {names[label]!r}")
    return LabelledData("texts", examples, layout, (names[text], None if label is None else names[label]))


def _choose_columns(names: list[str], sample: list[list[str]], request: Request) -> tuple[int, int | None]:
    if not sample:
        raise InputError(f"{request.path}: has a header and no rows; give a file with examples")
    values = list(zip(*sample, strict=True))
    text, label = _named(names, request.text, TEXT_NAMES, request), None
    if request.needs_labels:
        label = _named(names, request.label, LABEL_NAMES, request)
    if text is None:
        others = [place for place in range(len(names)) if place != label]
        worded = [place for place in others if not all(is_number(v) or not v for v in values[place])]
        prose = [place for place in worded if 2 * sum(map(_is_prose, values[place])) > len(sample)]
        varied = [place for place in worded if not _are_labels(values[place], request)]
        candidates = _usual(names, TEXT_NAMES, request) or prose or varied or worded
        text = _only(candidates, names, "text", request)
    if label is None and request.needs_labels:
        others = [place for place in range(len(names)) if place != text]
        recurring = [place for place in others if _are_labels(values[place], request)]
        # In a sorted file a column that is constant so far may be the label, so it stays a candidate.
        label = _only(_usual(names, LABEL_NAMES, request) or recurring or others, names, "label", request)
    if text == label:
        raise InputError(
            f"{request.path}: {names[text]!r} cannot be both --text and --label; name two columns"
        )
    return text, label


def _named(names: list[str], asked: str | None, usual: Sequence[str], request: Request) -> int | None:
    """The column asked for, or the one with a usual name. A trained model takes either."""
    taken = {find_column(names, [name], request.path) for name in (request.text, request.label) if name}
    found = [place for place in _usual(names, usual, request) if place not in taken]
    plainest = find_column(names, usual[:1], request.path)
    by_name = plainest if plainest in found else found[0] if len(found) == 1 else None
    if asked is None:
        return by_name
    if request.kind is None:
        return require_column(names, asked, request.path, f"name one of them with --{usual[0]}")
    if find_column(names, [asked], request.path) is None and (by_name is not None or _if_number(asked)):
        return by_name
    return require_column(names, asked, request.path, "name the columns as in the training file")


def _usual(names: list[str], usual: Sequence[str], request: Request) -> list[int]:
    return sorted(place for name in usual if (place := find_column(names, [name], request.path)) is not None)


def _is_prose(value: str) -> bool:
    return _PROSE.search(value[:200]) is not None


def _are_labels(values: Sequence[str], request: Request) -> bool:
    if request.kind:
        return any(map(request.is_class, values))
    return any(values) and 2 * len(set(values)) <= len(values)


def _only(candidates: list[int], names: list[str], role: str, request: Request) -> int:
    if len(candidates) != 1:
        listed = ", ".join(repr(name[:40]) for name in names[:_LISTED_COLUMNS])
        cure = f"call it {role!r} in a header" if request.kind else f"name it with --{role}"
        if role == "text" and not candidates:
            cure = "for numeric sequences, give rows of a label and then numbers"
        raise InputError(
            f"{request.path}: {'several columns' if candidates else 'no column'} could be the {role}, "
            f"of {listed}{' and more' * (len(names) > _LISTED_COLUMNS)}; {cure}"
        )
    return candidates[0]
