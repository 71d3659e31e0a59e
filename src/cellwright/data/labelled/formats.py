"""The formats that are no tables: a text on each line, the UEA archive's .ts, and NumPy's .npz."""

import gzip
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cellwright.data.labelled.source import Example, Request, Source
from cellwright.data.text import read_lines
from cellwright.errors import InputError

MARKED_LABEL = re.compile(r"(?<!\S)__label__(\S+)")  # fastText's

_LARGEST = 1e100  # whose squares still add up


def from_lines(sample: list[str], request: Request) -> Source:
    if request.label_first is not False and any(map(MARKED_LABEL.search, sample)):
        return Source("texts", _marked(request), "labels marked with __label__", request.fault)
    if request.begins_with_labels([line.split(maxsplit=1)[0] for line in sample]):
        pairs = ((n, line.split(maxsplit=1)) for n, line in request.lines())
        examples = (Example(n, request.label(n, label), "".join(text)) for n, (label, *text) in pairs)
        layout = "a label, then text"
        return Source("texts", examples, layout, request.fault, bare_labels=True, unsure_start=True)
    return Source("texts", _plain(request), "a text a line, without labels", request.fault)


def _marked(request: Request) -> Iterator[Example]:
    for number, line in request.lines():
        labels = MARKED_LABEL.findall(line)
        if len(set(labels)) > 1 and request.needs_labels and not request.has_several:
            raise request.fault(number, f"has {len(labels)} labels; give one, or train with --multi-label")
        label = json.dumps(labels) if request.has_several else request.label(number, "".join(labels[:1]))
        yield Example(number, label, MARKED_LABEL.sub("", line))


def _plain(request: Request) -> Iterator[Example]:
    """A blank line before the last text is an empty text, so that predictions line up with the file."""
    last = 0
    for number, line in enumerate(read_lines(request.path, request.encoding), 1):
        if line.strip():
            yield from (Example(blank, "", "") for blank in range(last + 1, number))
            yield Example(last := number, "", line)


def sequence(values: np.ndarray, number: int, fault: Callable[[int, str], InputError]) -> np.ndarray:
    """An array (time, channels) as float64, without the steps of NaN that pad its end."""
    values = values.astype(np.float64, copy=False)
    if np.abs(values).max(initial=0) <= _LARGEST and values.size:  # false if there is a NaN
        return values
    if (np.abs(values) > _LARGEST).any():
        raise fault(number, f"has an infinite value, or one beyond {_LARGEST}; write NaN if it is missing")
    present = np.flatnonzero(~np.isnan(values).all(1))
    if not len(present):
        raise fault(number, "has no values; give every sequence at least one")
    return values[: present[-1] + 1]


def numbers(cells: Sequence[str], line: int, request: Request) -> np.ndarray:
    """A comma within a cell is a decimal mark."""
    try:
        return np.array([cell.replace(",", ".") or "nan" for cell in cells], np.float64)
    except ValueError:
        return np.array([request.number(line, cell.replace(",", ".")) for cell in cells])


def from_ts(request: Request) -> Source:
    lines = (pair for pair in request.lines() if not pair[1].startswith(("#", "%")))
    header: dict[str, str] = {}
    for _, line in lines:
        name, value, *_ = *line.lower().split(), ""
        if name == "@data":
            break
        if name.startswith("@"):
            header[name] = value
    else:
        raise InputError(f"{request.path}: has no line @data; give a .ts file as the UEA archive has it")
    if header.get("@timestamps") == "true":
        raise InputError(f"{request.path}: has time stamps; give the values alone, at even steps")
    if header.get("@targetlabel") == "true" and not request.is_numeric:
        raise InputError(f"{request.path}: has targets for regression; use `train regress`")
    labelled = header.get("@classlabel", "true") == "true" or header.get("@targetlabel") == "true"
    length = header.get("@serieslength", "") if header.get("@equallength") == "true" else ""

    def examples() -> Iterator[Example]:
        for number, line in lines:
            fields = line.split(":")
            if labelled and (len(fields) < 2 or "," in fields[-1]):
                raise request.fault(number, "does not end with a colon and a label; mend the line")
            label = request.label(number, fields.pop() if labelled else "")
            sizes = [field.count(",") + 1 for field in fields]
            if length.isdecimal() and (wrong := set(sizes) - {int(length)}):
                cure = "mend the line, or write @equalLength false"
                raise request.fault(
                    number, f"has {min(wrong)} values where @seriesLength is {length}; {cure}"
                )
            longest = max(sizes)
            padded = ",".join(f + ",nan" * (longest - size) for f, size in zip(fields, sizes, strict=True))
            values = numbers(padded.split(","), number, request).reshape(len(fields), longest).T
            yield Example(number, label, sequence(values, number, request.fault))

    return Source("sequences", examples(), ".ts format", request.fault)


def from_npz(request: Request) -> Source:
    path, arrays = request.path, _arrays(request)
    x, y, lengths = (arrays.get(name) for name in ("x", "y", "lengths"))
    axes = "(examples, channels, time)" if request.settings.channels_first else "(examples, time, channels)"
    if x is None or x.ndim not in (2, 3) or x.dtype.kind not in "biuf" or not x.size:
        held = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in arrays.items())
        raise InputError(f"{path}: holds {held or 'nothing'}; give numbers called x, shaped {axes}")
    x = x[..., None] if x.ndim == 2 else x.swapaxes(1, 2) if request.settings.channels_first else x
    if not request.needs_labels:
        y = np.full(len(x), "")
    if y is not None and y.ndim == 2 and request.has_several:
        y = np.array([str(np.flatnonzero(row).tolist()) for row in y])  # a column of 0 and 1 for each label
    if y is None or y.shape not in ((len(x),), (len(x), 1)):
        cure = f"one label for each of the {len(x)} examples, or with --multi-label a row of 0 and 1"
        raise InputError(f"{path}: give an array called y, with {cure}")
    lengths = np.full(len(x), x.shape[1]) if lengths is None else lengths
    if lengths.shape != (len(x),) or not np.isin(lengths, np.arange(1, x.shape[1] + 1)).all():
        raise InputError(f"{path}: give lengths a whole number from 1 to {x.shape[1]} for each example")

    def fault(number: int, message: str) -> InputError:
        return InputError(f"{path}, example {number}: {message}")

    examples = (
        Example(n, request.label(n, _label(label)), sequence(values[: int(length)], n, fault))
        for n, (values, label, length) in enumerate(zip(x, y.ravel(), lengths, strict=True), 1)
    )
    return Source("sequences", examples, f"x as {axes}", fault)


def _arrays(request: Request) -> dict[str, np.ndarray]:
    open_file: Any = gzip.open if request.path.suffix.lower() == ".gz" else open
    try:
        with open_file(request.path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name.lower(): np.asarray(array) for name, array in archive.items()}
    except (ValueError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        cure = "save arrays of numbers or strings with numpy.savez, and pad shorter sequences with NaN"
        raise InputError(f"{request.path}: cannot be read ({error}); {cure}") from None
    except OSError as error:
        raise InputError(f"{request.path}: {error.strerror}; give the path of a readable file") from None


def _label(value: np.generic) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if isinstance(value, np.floating) and np.isnan(value) else str(value)
