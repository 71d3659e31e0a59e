"""Holding out the end of a text, so that copies of a line or a passage stay on one side."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellwright.data.corpus import Corpus, Unit
from cellwright.data.spool import Spool

_SHORT_LINE = {"word": 4, "char": 24}  # tokens, with the line end
_PASSAGE = {"word": 32, "char": 160}  # the mean length of those into which a long line is cut
_LONG_LINE = 4  # passages
_COMMON = 10  # times as many copies as most lines have
_WINDOW = 8  # tokens, which decide whether a passage ends
_TOKENS_AT_ONCE = 1 << 18


class Split(NamedTuple):
    train: Corpus
    valid: Corpus
    shares_text: bool = False  # as no part could be spared that has no copy in the rest


def hold_out_end(text: Corpus, count: int, unit: Unit) -> Split:
    """About `count` tokens from the end. A repeated passage counts as standing where it first appears."""
    ends, hashes = _passages(text.ids, unit)
    sizes = np.diff(ends, prepend=0)
    _, firsts, groups, copies = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    # An empty line, a speaker's name or "Thank you ." is part of the language, and no copy.
    is_common = (sizes <= _SHORT_LINE[unit]) & (
        (copies[groups] >= _COMMON * np.median(copies)) | (sizes == 1)
    )
    is_common &= 2 * sizes[is_common].sum() < len(text)
    at_end = ends > len(text) - count
    if not (at_end & ~is_common & (copies[groups] > 1)).any():
        return Split(*text.split(len(text) - count))

    # A common line stays with the passage that it introduces.
    others = np.flatnonzero(~is_common)
    leaders = others[others.searchsorted(np.arange(len(ends))).clip(max=len(others) - 1)]
    places = firsts[groups[leaders]]
    from_there_on = np.bincount(places, sizes)[::-1].cumsum()[::-1]
    held = from_there_on[places] <= count
    if not held.any():
        return Split(*text.split(len(text) - count), shares_text=True)
    train, valid = (replace(text, ids=_chosen(text.ids, ends, side)) for side in (~held, held))
    return Split(train, valid)


def _passages(ids: Spool, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The end and the hash of each. A passage is a line, or a piece of a long one.

    Where a long line is cut depends only on the tokens there, so that its copies are cut alike.
    """
    found, total = [], np.zeros(1, np.uint64)
    before = np.zeros(_WINDOW + 1, np.int64)
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        tokens = np.concatenate([before, ids[start : start + _TOKENS_AT_ONCE]])
        sums = pd.util.hash_array(tokens[:-1] << 32 | tokens[1:]).cumsum()  # of pairs, so that order counts
        ends_line = tokens[_WINDOW + 1 :] == 0
        places = np.flatnonzero(ends_line | ((sums[_WINDOW:] - sums[:-_WINDOW]) % _PASSAGE[unit] == 0))
        running = sums[_WINDOW:] - sums[_WINDOW - 1] + total
        found.append((start + places + 1, running[places], ends_line[places]))
        before, total = tokens[-_WINDOW - 1 :], running[-1:]
    found.append((np.array([len(ids)]), total, np.array([True])))  # the last line need not be ended
    ends, totals, ends_line = map(np.concatenate, zip(*found, strict=True))
    lines = ends[ends_line]
    is_long = np.diff(lines, prepend=0) > _LONG_LINE * _PASSAGE[unit]
    kept = (ends_line | is_long[lines.searchsorted(ends)]) & (np.diff(ends, prepend=0) > 0)
    kept[ends.searchsorted(len(ids))] = True
    return ends[kept], np.diff(totals[kept], prepend=np.uint64(0))


def _chosen(ids: Spool, ends: np.ndarray, is_chosen: np.ndarray) -> Spool:
    chosen = Spool(ids.dtype)
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        block = ids[start : start + _TOKENS_AT_ONCE]
        chosen.append(block[is_chosen[ends.searchsorted(start + np.arange(len(block)), "right")]])
    return chosen
