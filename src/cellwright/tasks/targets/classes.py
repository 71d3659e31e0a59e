"""Labels as they are written: which spellings mean one class, and how a cell holds several."""

import ast
import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal

LEVEL_MARK = ":"

# A comma is no decimal mark, as "1,2" and "1,20" may be pairs of labels. Only "1,0" is a way to write 1.
_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(?:,00?|\.[0-9]{0,30}(?:e[-+]?[0-9]{1,2})?)?", re.IGNORECASE)
_SEPARATORS = "|;,\t"  # a rarer one is used because the labels hold the others
_LIST = re.compile(r"\s*[\[({](.*)[\])}]\s*", re.DOTALL)
_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*""")


class Classes:
    """A label is cut to its first `levels`. Unless `exact`, case and a number's spelling do not count."""

    def __init__(self, names: Iterable[str], levels: int | None, exact: bool) -> None:
        self.names, self.levels, self.exact = list(names), levels, exact
        self._numbers = {self._key(name): number for number, name in enumerate(self.names)}

    def extended(self, counts: Mapping[str, int]) -> "Classes":
        """With new classes after these, each named by its most frequent spelling. Numbers sort by value."""
        spellings: Counter[str] = Counter()
        for label, count in counts.items():
            spellings[self.spelling(label)] += count
        names = {self._key(name): name for name in sorted(spellings, key=lambda n: (spellings[n], n))}
        new = sorted(names.keys() - self._numbers.keys(), key=lambda key: (isinstance(key, str), key))
        return Classes([*self.names, *(names[key] for key in new)], self.levels, self.exact)

    def quoted(self) -> str:
        return ", ".join(repr(name[:40]) for name in self.names[:3])

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, label: str) -> bool:
        return self.number(label) is not None

    def number(self, label: str) -> int | None:
        return self._numbers.get(self._key(self.spelling(label)))

    def namer(self) -> Callable[[str], str]:
        """Gives the name of a label's class. A class that training never showed keeps its first spelling."""
        names = {key: self.names[number] for key, number in self._numbers.items()}
        return functools.cache(lambda label: names.setdefault(self._key(name := self.spelling(label)), name))

    def spelling(self, label: str) -> str:
        label = unicodedata.normalize("NFC", label).strip().removeprefix("__label__")
        label = " ".join(LEVEL_MARK.join(label.split(LEVEL_MARK)[: self.levels]).split())
        value = self._key(label)
        is_whole = isinstance(value, Decimal) and value == int(value)
        return str(int(value)) if is_whole and not label.lstrip("+-").isdecimal() else label

    def _key(self, label: str) -> str | Decimal:
        if self.exact:
            return label
        label = unicodedata.normalize("NFKC", label)
        return Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else label.casefold()


def coarsest_levels(labels: Iterable[str]) -> int | None:
    """If all labels look like COARSE:fine, the fewest levels that tell any apart, unless that is all."""
    split = [label.casefold().split(LEVEL_MARK) for label in labels]
    if all(all(parts) and not parts[0].isdecimal() for parts in split):
        for levels in range(1, min(map(len, split))):
            if len({tuple(parts[:levels]) for parts in split}) > 1:
                return levels
    return None


def split_labels(cell: str, separator: str) -> list[str]:
    """The labels in a list as JSON, Python or NumPy writes it, or else those between separators."""
    if listed := _LIST.fullmatch(cell):
        inside = listed[1]
        is_array = re.fullmatch(r"[\d\s]*", inside)
        labels: Iterable[str] = inside.split() if is_array else map(_unquoted, _ITEM.findall(inside))
    else:
        labels = cell.split(separator)
    return [label.strip() for label in labels if label.strip()]


def _unquoted(item: str) -> str:
    if item[0] not in "'\"" or item[-1] != item[0] or len(item) < 2:
        return item
    try:
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    except (ValueError, SyntaxError):
        return item[1:-1]


def separator_of(cells: Collection[str], known: Iterable[str] = ()) -> str:
    """What sets the labels of these cells apart, and of predictions. Spaces do only if nothing else can."""
    plain = "".join(cell for cell in cells if not _LIST.fullmatch(cell))
    if found := next((separator for separator in _SEPARATORS if separator in plain), None):
        return found
    whole = "".join(
        [*known, *(x for cell in cells if _LIST.fullmatch(cell) for x in split_labels(cell, ","))]
    )
    if " " in plain and " " not in whole:
        return " "
    return next((separator for separator in ",;|" if separator not in whole), "\t")


def joined_example(cells: Collection[str]) -> str | None:
    """A cell that seems to hold several labels: a list, or parts that also occur in other cells."""
    separator = separator_of(cells).replace(" ", ",")
    if all(re.fullmatch(r"[-+]?\d+,00?", cell) for cell in cells):  # whole numbers with a decimal comma
        return None
    parts = {cell: set(split_labels(cell, separator)) for cell in cells}
    uses = Counter(part for own in parts.values() for part in own)
    for cell, own in parts.items():
        recur = any(part in parts for part in own) or all(uses[part] > 1 for part in own)
        if len(own) > 1 and (
            recur or (cell.startswith("[") and cell.endswith("]")) or re.fullmatch(r"[\d, ]+", cell)
        ):
            return cell
    return None
