"""Numbers as people write them: decimal commas, grouped thousands, percent and currency signs."""

import math
import re

MISSING = frozenset(
    ["", "na", "n/a", "#n/a", "n.a.", "nan", "nat", "null", "none", "<na>", "?", "-", "--", "."]
)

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
