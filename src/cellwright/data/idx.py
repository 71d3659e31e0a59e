"""Labelled images in the IDX format, as MNIST and Fashion-MNIST are published."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellwright.errors import InputError

_SOURCE = "MNIST is published at http://yann.lecun.com/exdb/mnist/ (a mirror: https://github.com/fgnt/mnist)"
_UNSIGNED_BYTES, _GZIP = b"\0\0\x08", b"\x1f\x8b"
_MOST_BYTES = 1 << 31


class Images(NamedTuple):
    pixels: np.ndarray  # bytes, shaped (images, rows, columns)
    labels: np.ndarray


def read_images(folder: Path, part: str) -> Images:
    """`part` is "train" or "t10k"."""
    files = _find(folder, f"{part}-images-idx3-ubyte"), _find(folder, f"{part}-labels-idx1-ubyte")
    pixels, labels = read_idx(files[0], 3), read_idx(files[1], 1)
    if len(pixels) != len(labels):
        raise InputError(
            f"{files[1]}: has {len(labels):,} labels for the {len(pixels):,} images of {files[0].name}; "
            f"give files that belong together. {_SOURCE}"
        )
    return Images(pixels, labels)


def read_idx(path: Path, axes: int) -> np.ndarray:
    """An array of unsigned bytes from a plain or gzipped file."""

    def fault(cause: str) -> InputError:
        return InputError(f"{path}: {cause}; fetch it again. {_SOURCE}")

    with path.open("rb") as stored:
        # Browsers unpack a download and keep its name, so the name cannot tell.
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP else stored
        try:
            header = file.read(4 + 4 * axes)
            if header[:4] != _UNSIGNED_BYTES + bytes([axes]) or len(header) < 4 + 4 * axes:
                raise fault(f"is not an IDX file of {'labels' if axes == 1 else 'images'} in unsigned bytes")
            shape = struct.unpack(f">{axes}I", header[4:])
            if not 0 < (size := math.prod(shape)) <= _MOST_BYTES:
                raise fault(f"has a header that declares {size:,} values, not 1 to {_MOST_BYTES:,}")
            values = file.read(size + 1)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise fault(f"is not a whole gzip file ({error})") from None
    if len(values) != size:
        raise fault(f"has {'fewer' if len(values) < size else 'more'} than the {size:,} values it declares")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _find(folder: Path, name: str) -> Path:
    """Some copies are named like train-images.idx3-ubyte."""
    for path in sorted(folder.glob("*")):
        if path.name.lower().removesuffix(".gz").replace(".", "-") == name and path.is_file():
            return path
    raise InputError(
        f"{folder}: has no {name}; give the folder with the four files train-images-idx3-ubyte, "
        f"train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte, plain or .gz. {_SOURCE}"
    )
