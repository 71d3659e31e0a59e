"""What the cells of one column show about it."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from cellwright.data import timeline
from cellwright.data.numbers import is_missing, is_number

FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}

_FEWEST_SHUFFLED = 20  # fewer measurements may fill a range by chance


def probe(cells: pd.Series, most: int = 20) -> list[str]:
    """Cells from all over a column, none of them missing."""
    some = list(map(str, cells.array[:: len(cells) // most + 1].tolist()))
    if any(map(is_missing, some)):
        distinct = cells.astype("string").unique()
        some = [cell for cell in distinct[:: len(distinct) // (2 * most) + 1] if not is_missing(cell)]
    return some


def share(holds: Callable[[str], bool], cells: pd.Series) -> float:
    return float(np.mean([*map(holds, probe(cells, 50))] or [False]))


def type_of(cells: pd.Series) -> str:
    """By the majority, so that a stray word is reported and does not turn numbers into categories."""
    if cells.dtype == object:
        return "list"
    if not (some := probe(cells)):
        return "category" if cells[cells != ""].nunique() > 1 else "empty"  # such as NA and None
    if 2 * sum(map(is_number, some)) >= len(some):
        return "number"
    return "time" if timeline.are_dates(some) else "category" if recurs(cells[cells != ""]) else "text"


def recurs(cells: pd.Series) -> bool:
    return 2 * cells.nunique() <= len(cells)


def is_whole(cells: pd.Series) -> bool:
    """Whether it holds whole numbers, which pandas saves as 7.0 in a column that has gaps."""
    return share(lambda cell: cell.removesuffix(".0").isdecimal(), cells) == 1


def is_in_blocks(cells: pd.Series) -> bool:
    """Whether there are several values, and the rows of each lie together."""
    changes = np.diff(pd.factorize(cells)[0])
    return bool(changes.any() and changes.min() >= 0)


def is_row_number(cells: pd.Series) -> bool:
    """Also if the rows were shuffled after they were numbered."""
    if len(cells) < 3 or not "".join(cells.array[:3].tolist()).isdecimal():
        return False
    numbers = timeline.counted(cells)
    changes = np.diff(np.sort(numbers) if len(cells) >= _FEWEST_SHUFFLED else numbers)
    return bool((changes == 1).all() or (changes == -1).all())
