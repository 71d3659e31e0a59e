"""Streamed reading of plain and gzipped text."""

import gzip
import hashlib
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from cellwright.errors import InputError

BLOCK_CHARACTERS = 1 << 16
_LONGEST_LINE = 1 << 26
_HELD_BACK = 8  # characters that may yet combine with accents at the start of the next block

# Undecodable bytes arrive as lone surrogates, which tells us their line. No text file holds a NUL.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_CURE = "name the file's encoding with --encoding, such as cp1252 or utf-16"


def read_blocks(path: Path, encoding: str = "utf-8", cure: str = _CURE) -> Iterator[str]:
    """Yield a file's text in blocks of bounded size: composed, with LF line ends and no byte-order mark.

    `cure` ends the message about a file that is not in the encoding.
    """
    held = ""
    for block in _decoded_blocks(path, encoding, cure):
        block = unicodedata.normalize("NFC", held + block)
        ready, held = block[:-_HELD_BACK], block[-_HELD_BACK:]
        if ready:
            yield ready
    if held:
        yield held


def read_lines(path: Path, encoding: str = "utf-8", cure: str = _CURE) -> Iterator[str]:
    """The same text line by line, without the line ends."""
    return split_lines(read_blocks(path, encoding, cure), path)


def split_lines(blocks: Iterable[str], path: object) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            yield from lines
        unfinished.append(rest)
        if len(unfinished) * BLOCK_CHARACTERS > _LONGEST_LINE + 2 * BLOCK_CHARACTERS:
            raise InputError(f"{path}: has a line of over {_LONGEST_LINE:,} characters; check its line ends")
    if last := "".join(unfinished):
        yield last


def is_pipe(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def refuse_pipe(path: Path) -> None:
    """For a file that is read more than once: a pipe would have lost its first rows by the second time."""
    if is_pipe(path):
        raise InputError(f"{path}: is a pipe or a device, which cannot be read twice; save it as a file")


def digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    refuse_pipe(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _decoded_blocks(path: Path, encoding: str, cure: str) -> Iterator[str]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else type(path).open  # a zipfile.Path too
    line = 1
    try:
        with open_file(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            block = file.read(BLOCK_CHARACTERS).removeprefix("\ufeff")
            while block:
                suspect = "\0" in block or not block.isascii()  # far quicker than the search
                if suspect and (fault := _NOT_TEXT.search(block)):
                    line += block.count("\n", 0, fault.start())
                    raise UnicodeError
                yield block
                line += block.count("\n")
                block = file.read(BLOCK_CHARACTERS)
    except UnicodeError:
        raise InputError(f"{path}, line {line}: not {encoding} text; {cure}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding}: no such text encoding; try cp1252 or utf-16") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}); fetch or compress it again") from None
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror or error}; give the path of a readable text file"
        ) from None
