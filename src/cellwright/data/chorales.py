"""Polyphonic music in the JSON form of the JSB Chorales."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cellwright.data.spool import Sequences
from cellwright.data.text import read_blocks
from cellwright.errors import InputError

KEYS, LOWEST_NOTE = 88, 21  # of a piano
SPLITS = "train", "valid", "test"

_MOST_CHARACTERS = 1 << 26
_NEEDED = (
    'give JSON whose "train", "valid" and "test" are lists of pieces, a piece being a list of frames and a '
    "frame a list of MIDI notes, such as jsb-chorales-quarter.json from "
    "https://github.com/czhuang/JSB-Chorales-dataset"
)


def read_chorales(path: Path, encoding: str = "utf-8") -> dict[str, Sequences]:
    """Each split's piano rolls. Pieces of under two frames have nothing to predict, and are left out."""
    content = _read_json(path, encoding)
    splits = {}
    for split in SPLITS:
        pieces = content.get(split) if isinstance(content, dict) else None
        splits[split] = rolls = Sequences(np.uint8, (KEYS,))
        for number, piece in enumerate(pieces if isinstance(pieces, list) else [], 1):
            roll = _piano_roll(piece, f"{path}, {split} piece {number}")
            if len(roll) > 1:
                rolls.append(roll)
        if not len(rolls):
            raise InputError(f"{path}: has no {split} piece of two frames or more; {_NEEDED}")
    return splits


def _read_json(path: Path, encoding: str) -> Any:
    blocks, size = [], 0
    try:
        for block in read_blocks(path, encoding):
            blocks.append(block)
            if (size := size + len(block)) > _MOST_CHARACTERS:
                raise InputError(f"{path}: has over {_MOST_CHARACTERS:,} characters")
        return json.loads("".join(blocks))
    except InputError as error:
        raise InputError(f"{error}; {_NEEDED}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON ({error}); {_NEEDED}") from None


def _piano_roll(piece: Any, place: str) -> np.ndarray:
    if not isinstance(piece, list):
        raise InputError(f"{place}: is no list; {_NEEDED}")
    roll, notes = np.zeros((len(piece), KEYS), np.uint8), range(LOWEST_NOTE, LOWEST_NOTE + KEYS)
    for step, frame in enumerate(piece):
        if not isinstance(frame, list) or not all(note in notes for note in frame):
            raise InputError(
                f"{place}, frame {step + 1}: is no list of notes from {notes[0]} to {notes[-1]}; {_NEEDED}"
            )
        for note in frame:
            roll[step, int(note) - LOWEST_NOTE] = 1
    return roll
