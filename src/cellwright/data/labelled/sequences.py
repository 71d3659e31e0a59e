"""Numeric sequences in the UCR and UEA archives' formats, and in NumPy's."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from cellwright.data.labelled.source import LABEL_NAMES, Example, LabelledData, Request, is_blank
from cellwright.data.numbers import is_missing, is_number
from cellwright.errors import InputError

_LARGEST = 1e100  # whose squares still add up
_FIRST_LINES = 50


def checked(values: np.ndarray, place: str) -> np.ndarray:
    """A sequence (time, channels) as float64, without the steps of NaN that pad its end."""
    values = values.astype(np.float64, copy=False)
    if np.abs(values).max(initial=0) <= _LARGEST and values.size:  # false if there is a NaN
        return values
    if (np.abs(values) > _LARGEST).any():
        raise InputError(
            f"{place}: has an infinite value, or one beyond {_LARGEST}; write NaN if it is missing"
        )
    present = np.flatnonzero(~np.isnan(values).all(1))
    if not len(present):
        raise InputError(f"{place}: has no values; give every sequence at least one")
    return values[: present[-1] + 1]


def are_rows(lines: list[str]) -> bool:
    """Whether most lines are a label, which is a number or recurs, and then two or more numbers."""
    rows = [_cells(line[:1000])[:20] for line in lines]
    firsts = [row[0] for row in rows]
    labelled = (row[1:] for row in rows if is_number(row[0]) or firsts.count(row[0]) > 1)
    return 2 * sum(len(row) > 1 and all(map(_is_value, row)) for row in labelled) >= len(lines)


def from_rows(request: Request) -> LabelledData:
    """UCR's .tsv and its older forms: a row for each sequence, of one channel."""
    sample = [_cells(line) for line in request.first_lines(_FIRST_LINES)]
    above = _count_titles(sample)
    names = [cell.strip().casefold() for cell in sample[above]]
    label_names = {*LABEL_NAMES[:4], (request.label or "label").casefold()}
    names_labels = names[0] in label_names
    has_header = names_labels or _is_header(names, sample[above + 1 :])
    stems = [name.rstrip("0123456789") for name in names]  # t0, t1, ..., activity
    ends_apart = has_header and request.needs_labels and len(set(stems[:-1])) == 1 and stems[0] != stems[-1]
    if not names_labels and (ends_apart or not label_names.isdisjoint(names)):
        raise InputError(f"{request.path}: has its labels after other columns; put them in the first")
    sample = sample[above + has_header :]
    labelled = names_labels or request.begins_with_labels([cells[0] for cells in sample])
    if request.label_first is None and request.length and not names_labels:
        widths = {len(cells) - request.length for cells in sample}
        labelled = widths == {1} or (labelled and widths != {0})

    def examples() -> Iterator[Example]:
        lines = (pair for pair in request.lines() if not is_blank(pair[1]))
        for number, line in islice(lines, above + has_header, None):
            cells, place = _cells(line), f"{request.path}, line {number}"
            label = cells.pop(0).strip() if labelled else ""
            yield Example(number, label, checked(_numbers(cells, place)[:, None], place))

    layout = "a label, then values" if labelled else "values, without labels"
    column = request.label if names[0] == (request.label or "").casefold() else None
    layout += ", below a header" * has_header
    return LabelledData("sequences", examples(), layout, (None, column), unsure_start=not has_header)


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    """Words, or pandas' 0, 1, 2, ... above rows that have fractions."""
    if first == list(map(str, range(len(first)))) and len(first) > 3 and below:
        return all(any("." in cell for cell in cells[1:]) for cells in below)
    return len(first) > 2 and not is_number(first[0]) and not any(map(_is_value, first[1:]))


def _count_titles(sample: list[list[str]]) -> int:
    """Rows at the top that are short, and begin with a word that no other row begins with."""
    widths, firsts = [sum(map(bool, cells)) for cells in sample], [cells[0] for cells in sample]
    return next(
        place
        for place, (width, first) in enumerate(zip(widths, firsts, strict=True))
        if 2 * width > np.median(widths) or _is_value(first) or firsts.count(first) > 1
    )


def from_ts(request: Request) -> LabelledData:
    lines = ((n, line.strip()) for n, line in request.lines() if not is_blank(line))
    lines = (pair for pair in lines if not pair[1].startswith(("#", "%")))
    header: dict[str, str] = {}
    for _, line in lines:
        name, value, *_ = *line.lower().split(), ""
        if name == "@data":
            break
        if name.startswith("@"):
            header[name] = value
    else:
        raise InputError(
            f"{request.path}: has no line @data; give a .ts file as the UEA archive publishes it"
        )
    if header.get("@timestamps") == "true":
        raise InputError(f"{request.path}: has time stamps; give the values alone, at even steps")
    if header.get("@targetlabel") == "true" and not request.numeric:
        raise InputError(f"{request.path}: has targets for regression; use `train regress`")
    labelled = header.get("@classlabel", "true") == "true" or header.get("@targetlabel") == "true"
    length = header.get("@serieslength", "") if header.get("@equallength") == "true" else ""

    def examples() -> Iterator[Example]:
        for number, line in lines:
            fields, place = line.split(":"), f"{request.path}, line {number}"
            if labelled and (len(fields) < 2 or "," in fields[-1]):
                raise InputError(f"{place}: does not end with a colon and a label; mend the line")
            label = fields.pop() if labelled else ""
            sizes = [field.count(",") + 1 for field in fields]
            if length.isdecimal() and (wrong := set(sizes) - {int(length)}):
                raise InputError(
                    f"{place}: has {min(wrong)} values where @seriesLength is {length}; "
                    "mend the line, or write @equalLength false"
                )
            longest = max(sizes)
            padded = ",".join(f + ",nan" * (longest - size) for f, size in zip(fields, sizes, strict=True))
            values = _numbers(padded.split(","), place).reshape(len(fields), longest).T
            yield Example(number, label, checked(values, place))

    return LabelledData("sequences", examples(), ".ts format")


def from_npz(request: Request) -> LabelledData:
    path, arrays = request.path, _arrays(request)
    x, y, lengths = (arrays.get(name) for name in ("x", "y", "lengths"))
    axes = "(examples, channels, time)" if request.channels_first else "(examples, time, channels)"
    if x is None or x.ndim not in (2, 3) or x.dtype.kind not in "biuf" or not x.size:
        held = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in arrays.items())
        raise InputError(f"{path}: holds {held or 'nothing'}; give numbers called x, shaped {axes}")
    x = x[..., None] if x.ndim == 2 else x.swapaxes(1, 2) if request.channels_first else x
    if not request.needs_labels:
        y = np.full(len(x), "")
    if y is None or y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(f"{path}: give an array called y, with one label for each of the {len(x)} examples")
    lengths = np.full(len(x), x.shape[1]) if lengths is None else lengths
    if lengths.shape != (len(x),) or not np.isin(lengths, np.arange(1, x.shape[1] + 1)).all():
        raise InputError(f"{path}: give lengths a whole number from 1 to {x.shape[1]} for each example")
    examples = (
        Example(number, _label(label), checked(values[: int(length)], f"{path}, example {number}"))
        for number, (values, label, length) in enumerate(zip(x, y.ravel(), lengths, strict=True), 1)
    )
    return LabelledData("sequences", examples, f"x as {axes}", unit="example")


def _arrays(request: Request) -> dict[str, np.ndarray]:
    open_file: Any = gzip.open if request.path.suffix.lower() == ".gz" else open
    try:
        with open_file(request.path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name.lower(): np.asarray(array) for name, array in archive.items()}
    except (ValueError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{request.path}: cannot be read ({error}); save arrays of numbers or strings with numpy.savez, "
            "and pad shorter sequences with NaN"
        ) from None
    except OSError as error:
        raise InputError(f"{request.path}: {error.strerror}; give the path of a readable file") from None


def _label(value: np.generic) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if isinstance(value, np.floating) and np.isnan(value) else str(value)


def _cells(line: str) -> list[str]:
    """Where commas do not separate the values, they are decimal marks."""
    line = line.replace('"', "")
    for separator in "\t;|":
        if separator in line:
            first, _, rest = line.partition(separator)
            return [
                first.replace(",", ".") if is_number(first) else first,
                *rest.replace(",", ".").split(separator),
            ]
    return line.split("," if "," in line else None) or [""]


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_missing(cell.strip())


def _numbers(cells: Sequence[str], place: str) -> np.ndarray:
    try:
        return np.array(cells, np.float64)
    except ValueError:
        return np.array([_number(cell.strip(), place) for cell in cells])


def _number(cell: str, place: str) -> float:
    try:
        return math.nan if is_missing(cell) else float(cell.replace("\u2212", "-"))
    except ValueError:
        raise InputError(
            f"{place}: {cell[:40]!r} is no number; mend it, or write NaN if it is missing"
        ) from None
