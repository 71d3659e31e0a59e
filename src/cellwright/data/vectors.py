"""Pretrained word vectors in the text format of GloVe, word2vec and fastText."""

import lzma
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cellwright.data.text import read_lines
from cellwright.errors import InputError

_HEADER = re.compile(r"\d+ \d+")
_MEMBER = re.compile(r"(?!__MACOSX/|(.*/)?(readme|licen[cs]e)).*\.(txt|vec)", re.IGNORECASE)
_FORMAT = "give UTF-8 text whose lines are a word and its numbers, as GloVe and fastText (.vec) publish"

_Entry = tuple[int, str, str]  # the line's number, the word, and its numbers as written


class Vectors(NamedTuple):
    known: np.ndarray  # a row for each word that was asked for; NaN where the file has none
    other_words: list[str]
    others: np.ndarray

    @property
    def size(self) -> int:
        return self.known.shape[1]

    def describe(self) -> str:
        found = np.count_nonzero(~np.isnan(self.known[:, 0]))
        return f"vectors for {found:,} of {len(self.known):,} words"


def read_vectors(
    path: Path,
    words: Sequence[str],
    most_others: int = 0,
    as_token: Callable[[str], str | None] = str,
    size: int | None = None,
) -> Vectors:
    """Vectors for `words`, each as spelled or else in lower case, and for the file's first other words.

    `as_token` respells the file's words as the model would, or gives None for those that it never reads. Of
    equal words the first counts. `size` chooses among the files of a zip archive.
    """
    asked = set(words)
    spellings = asked | {word.lower() for word in words}
    found: dict[str, np.ndarray] = {}
    others: list[str] = []
    for number, spelled, numbers in _zipped(path, size) if path.suffix.lower() == ".zip" else _entries(path):
        if (word := as_token(spelled)) is None or word in found:
            continue
        is_other = word not in asked and len(others) < most_others
        if is_other or word in spellings:
            found[word] = _numbers(numbers, f"{path}, line {number}")
            others += [word] * is_other
    if not spellings & found.keys():
        raise InputError(f"{path}: has a vector for none of the training words; {_FORMAT}")
    missing = np.full_like(next(iter(found.values())), np.nan)
    known = np.array([found.get(word, found.get(word.lower(), missing)) for word in words])
    rows = np.array([found[word] for word in others], np.float32).reshape(-1, len(missing))
    return Vectors(known, others, rows)


def _entries(path: Any) -> Iterator[_Entry]:
    size = 0
    for number, line in enumerate(read_lines(path, cure=_FORMAT), 1):
        line = line.replace("\t", " ").rstrip(" ")
        if not line or (not size and _HEADER.fullmatch(line)):
            continue
        spaces = line.count(" ")
        size = size or spaces
        if spaces < max(size, 1):
            raise InputError(
                f"{path}, line {number}: has {spaces} numbers, not {size or 'several'}; {_FORMAT}"
            )
        # A few words in published files hold spaces.
        word = line.partition(" ")[0] if spaces == size else line.rsplit(" ", size)[0]
        yield number, word, line[len(word) + 1 :]


def _zipped(path: Path, size: int | None) -> Iterator[_Entry]:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [zipfile.Path(archive, name) for name in archive.namelist() if _MEMBER.fullmatch(name)]
            sizes = [(file, own) for file in files if (own := _size(file)) > 1]  # not a list of counts
            chosen = [file for file, own in sizes if own == size or len(sizes) == 1] if sizes else files[:1]
            if len(chosen) != 1:
                held = ", ".join(f"{file.name!r} of size {own}" for file, own in sizes)
                raise InputError(
                    f"{path}: holds {held or 'no .txt or .vec file'}; "
                    "choose a file by --embedding-size, or unpack it"
                )
            yield from _entries(chosen[0])
    except (zipfile.BadZipFile, lzma.LZMAError, RuntimeError) as error:  # the last for a password
        raise InputError(
            f"{path}: cannot be read as a zip file ({error}); fetch it again, or unpack it"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a readable file") from None


def _size(file: zipfile.Path) -> int:
    """Of its vectors, or 0 if it holds something else."""
    with suppress(InputError, StopIteration):
        return len(next(_entries(file))[2].split())
    return 0


def _numbers(text: str, place: str) -> np.ndarray:
    try:
        vector = np.array(text.split(" "), np.float32)
    except ValueError:
        vector = np.array(np.nan)
    if not np.isfinite(vector).all():
        raise InputError(f"{place}: holds something other than finite numbers; {_FORMAT}")
    return vector
