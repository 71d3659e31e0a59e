"""Tags that mark spans, such as B-PER. Sentences lie end to end in one array, with their lengths."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# A token's place in its span.
BEGIN, INSIDE, END, SINGLE, OUTSIDE = range(5)

# The letters for the first four places. IOB1 and IOE1 also use B or E where two spans of a type touch.
SCHEMES = {
    "BIO": "BIIB",
    "IO": "IIII",
    "IOB1": "IIII",
    "BIOES": "BIES",
    "BILOU": "BILU",
    "BMES": "BMES",
    "IOE2": "IIEE",
    "IOE1": "IIII",
}
AT_SEAMS = {"IOB1": "B", "IOE1": "E"}

_PLACES = {"B": BEGIN, "I": INSIDE, "M": INSIDE, "E": END, "L": END, "S": SINGLE, "U": SINGLE}
_SPAN_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?", re.IGNORECASE)
# The share of all tokens from which a tag means "no entity". O is also a pronoun's tag, and 0 a noun's.
_OUTSIDE_SHARES = {"o": 0.15} | dict.fromkeys(["0", "_", "-", "none", "other", "outside"], 0.35)
_OVERWHELMING = 0.7


def split_tag(tag: str) -> tuple[str, str]:
    """Its letter and its type. A tag such as O has no letter, and is its own type."""
    match = _SPAN_TAG.fullmatch(tag)
    return (match[1].upper(), match[2] or "") if match else ("", tag)


def mark_spans(tags: Sequence[str]) -> bool:
    """Whether a set of tags is one of spans, and not of labels such as parts of speech."""
    parts = [split_tag(tag) for tag in tags if tag.upper() != "O"]
    typed = [letter for letter, kind in parts if letter and kind]
    if typed:
        return 2 * len(typed) >= len(parts) and not {"B", "I"}.isdisjoint(typed)
    return {letter for letter, _ in parts} in [set(letters) for letters in SCHEMES.values() if "B" in letters]


def outside_tag(counts: Mapping[str, int]) -> str | None:
    """Among tags without letters, such as O, PER and LOC, the one for tokens that are in no entity."""
    total = sum(counts.values())
    found = [tag for tag, n in counts.items() if n >= total * _OUTSIDE_SHARES.get(tag.lower(), _OVERWHELMING)]
    return max(found, key=counts.__getitem__, default=None)


def touching(places: Any, types: Any) -> Any:
    """After each token but the last, whether two spans of a type meet. For arrays or tensors."""
    ends, begins = ((places == place) | (places == SINGLE) for place in (END, BEGIN))
    return ends[:-1] & begins[1:] & (types[:-1] == types[1:])


class Marks(NamedTuple):
    """For each token, its place and the number of its type."""

    places: np.ndarray
    types: np.ndarray

    @classmethod
    def of(cls, tags: Sequence[str], types: dict[str, int]) -> "Marks":
        """Each tag as it stands. New types are added to `types`."""
        parts = [split_tag(tag) for tag in tags]
        places = [_PLACES.get(letter, OUTSIDE) for letter, _ in parts]
        return cls(np.array(places, int), np.array([types.setdefault(t, len(types)) for _, t in parts], int))

    def in_sentences(self, tags: np.ndarray, lengths: np.ndarray) -> "Marks":
        """The true places of a text's tags, in any scheme. As in conlleval, a stray I-X begins a span."""
        places, types = self.places[tags], self.types[tags]
        goes_on = (places == BEGIN) | (places == INSIDE)
        joins = (places == INSIDE) | (places == END)
        linked = np.zeros(len(tags) + 1, bool)  # to the token before
        linked[1:-1] = goes_on[:-1] & joins[1:] & (types[:-1] == types[1:])
        linked[np.cumsum(lengths)] = False
        within = np.where(linked[:-1], np.where(linked[1:], INSIDE, END), np.where(linked[1:], BEGIN, SINGLE))
        return Marks(np.where(places == OUTSIDE, OUTSIDE, within), types)

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last token of every span."""
        single = self.places == SINGLE
        return np.flatnonzero(single | (self.places == BEGIN)), np.flatnonzero(single | (self.places == END))

    def letters(self, scheme: str, lengths: np.ndarray) -> np.ndarray:
        """Each token's letter in a scheme; empty outside spans."""
        letters = np.array([*SCHEMES[scheme], ""])[self.places]
        if scheme in AT_SEAMS:
            seams = np.setdiff1d(np.flatnonzero(touching(self.places, self.types)) + 1, np.cumsum(lengths))
            letters[seams if scheme == "IOB1" else seams - 1] = AT_SEAMS[scheme]
        return letters


def allowed_transitions(states: Marks) -> np.ndarray:
    """Which of these marks may follow which. The last row and column are the edge of the sentence."""
    places, types = np.append(states.places, OUTSIDE), np.append(states.types, -1)
    goes_on, joins = np.isin(places, (BEGIN, INSIDE)), np.isin(places, (INSIDE, END))
    return np.where(goes_on[:, None], joins & (types[:, None] == types), ~joins)
