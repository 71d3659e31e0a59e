"""Which spellings of a label mean the same class."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Self

LEVEL_MARK = ":"

_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(?:[.,][0-9]{1,2}|\.[0-9]{0,30}(?:e[-+]?[0-9]{1,2})?)?", re.IGNORECASE)


class Classes:
    """A label is cut to its first `levels`. Unless `exact`, case and a number's spelling do not count."""

    def __init__(self, names: Iterable[str], levels: int | None, exact: bool) -> None:
        self.names, self.levels, self._exact = list(names), levels, exact
        self._numbers = {self._key(name): number for number, name in enumerate(self.names)}

    @classmethod
    def build(cls, counts: Mapping[str, int], levels: int | None, exact: bool) -> Self:
        """Each class is named by its most frequent spelling. Numbers come first, by value."""
        blank = cls([], levels, exact)
        spellings: Counter[str] = Counter()
        for label, count in counts.items():
            spellings[blank.spelling(label)] += count
        names = {blank._key(name): name for name in sorted(spellings, key=lambda n: (spellings[n], n))}
        return cls(
            (names[key] for key in sorted(names, key=lambda k: (isinstance(k, str), k))), levels, exact
        )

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
        if self._exact:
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
