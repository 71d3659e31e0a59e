"""Numbers as people write them: decimal commas, grouped thousands, percent and currency signs."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset(
    ["", "na", "n/a", "#n/a", "n.a.", "nan", "nat", "null", "none", "<na>", "?", "-", "--", "."]
)

_GAPS = pa.array([spell(word) for word in MISSING for spell in (str.lower, str.upper, str.title)])
_MAY_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}|[^.,]*|\.|n\.a\.", re.IGNORECASE)
_SPACES = " \u00a0\u2009\u202f"
_CURRENCIES = "$€£¥₹₩₽"
_TO_PLAIN = {
    mark: str.maketrans(f"{mark}\u2212", ".-", f"{group}'\u2019%{_SPACES}{_CURRENCIES}")
    for mark, group in (".,", ",.")
}


def _spelling(mark: str, group: str) -> re.Pattern[str]:
    group = f"[{group}'\u2019{_SPACES}]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"  # the last is India's
    digits = rf"(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    before = rf"[-+\u2212]?(?:[{_CURRENCIES}][{_SPACES}]?)?|[{_CURRENCIES}][{_SPACES}]?[-\u2212]"
    return re.compile(rf"(?:{before}){digits}(?:[{_SPACES}]?[%{_CURRENCIES}])?")


_SPELLINGS = {mark: _spelling(mark, group) for mark, group in (".,", ",.")}


def number(text: str, decimal: str = ".") -> float | None:
    """The finite value of `text` with this decimal mark, or None. "12%" is 12, and "(12)" is -12."""
    text = text.strip()
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    if not _SPELLINGS[decimal].fullmatch(text):
        return None
    try:
        value = float(text.translate(_TO_PLAIN[decimal]))
    except ValueError:  # India's groups, with a decimal comma
        return None
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return number(text, ".") is not None or number(text, ",") is not None


def is_missing(text: str) -> bool:
    return text.lower() in MISSING


def readings(cells: pd.Series) -> tuple[dict[str, np.ndarray], list[int]]:
    """A column under each decimal mark that reads all of it; under "" if the mark plays no part.

    If neither does, the place of the first cell that stops the better one comes second.
    """
    texts = pa.array(cells.array, pa.large_string())
    telling = "".join(text for text in texts[:100].to_pylist() if not _MAY_BE_GROUPED.fullmatch(text))
    mark = next((mark for mark in ".," if mark in telling), "")
    if mark == "." or not pc.any(pc.match_substring(texts, ".")).as_py():  # the quick way, for plain numbers
        plain = pc.replace_substring(texts, ",", ".") if mark == "," else texts
        for has_gaps in False, True:
            with suppress(pa.ArrowInvalid):
                filled = pc.if_else(pc.is_in(plain, _GAPS), None, plain) if has_gaps else plain
                return {mark: filled.cast(pa.float64()).to_numpy(zero_copy_only=False)}, []
    codes, distinct = pd.factorize(cells)
    texts = distinct.tolist()
    is_filled = np.array([not is_missing(text) for text in texts])[codes]
    found = {mark: np.array([number(text, mark) for text in texts], float)[codes] for mark in ".,"}
    unread = {mark: np.flatnonzero(np.isnan(values) & is_filled) for mark, values in found.items()}
    whole = {mark: values for mark, values in found.items() if not len(unread[mark])}
    if len(whole) == 2 and np.array_equal(whole["."], whole[","], equal_nan=True):
        return {"": whole["."]}, []
    return whole, [] if whole else [min(unread.values(), key=len)[0]]


def shown_mark(columns: Iterable[pd.Series]) -> str | None:
    """The decimal mark of the columns that read only one way, if they agree."""
    marks = {"".join(readings(cells)[0]) for cells in columns} & {".", ","}
    return marks.pop() if len(marks) == 1 else None
