"""The tags of a file, and the states by which the network stands for them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.spans import (
    AT_SEAMS,
    OUTSIDE,
    SCHEMES,
    SINGLE,
    Marks,
    allowed_transitions,
    mark_spans,
    outside_tag,
    split_tag,
    touching,
)
from cellwright.errors import InputError

_PREFIXES = "B-", "I-", "E-", "S-", ""  # by place


class Tagset:
    """Plain `tags` are their own `states`, and have no `scheme`. Spans are learned as BIOES, which tells the
    network where each one ends, and are written in the scheme of the training file.

    Plain tags that have an `outside` one name entities: each run of another tag is scored as a span.
    """

    def __init__(
        self, tags: list[str], states: list[str], scheme: str | None, outside: str | None = None
    ) -> None:
        self.tags, self.states, self.scheme, self.outside = tags, states, scheme, outside
        self._types: dict[str, int] = {}
        self._marks = self.marks(states, self._types)
        self._spelling = {split_tag(tag): tag for tag in reversed(tags)}

    @classmethod
    def build(
        cls, tags: list[str], text: Iterable[tuple[np.ndarray, np.ndarray]], earlier: "Tagset | None" = None
    ) -> Self:
        """`text` is blocks of sentences, as numbers in `tags` and lengths.

        The tags of an `earlier` tagger are kept too, unless the new ones are of another kind altogether.
        """
        if earlier and (set(tags).isdisjoint(earlier.tags) or mark_spans(tags) != bool(earlier.scheme)):
            earlier = None
        every_tag = sorted({*tags, *(earlier.tags if earlier else ())})
        if not mark_spans(tags):
            counts = sum(np.bincount(numbers, minlength=len(tags)) for numbers, _ in text)
            outside = outside_tag(dict(zip(tags, np.ravel(counts).tolist(), strict=True)))
            return cls(every_tag, every_tag, None, (earlier and earlier.outside) or outside)
        types: dict[str, int] = {}
        marks, letters = Marks.of(tags, types), np.array([split_tag(tag)[0] for tag in tags])
        agreement: Counter[str] = Counter()
        seen = np.zeros((len(_PREFIXES), len(types)), bool)
        for numbers, lengths in text:
            found = marks.in_sentences(numbers, lengths)
            seen[found] = True
            agreement.update({s: int((found.letters(s, lengths) == letters[numbers]).sum()) for s in SCHEMES})
        seen[SINGLE, 0] |= not seen[[SINGLE, OUTSIDE]].any()  # or some lengths would have no legal tags
        names = list(types)
        states = [_PREFIXES[p] + names[t] if names[t] else _PREFIXES[p][0] for p, t in np.argwhere(seen)]
        states += earlier.states if earlier else []
        # A short text may fit several schemes.
        scheme = max(
            SCHEMES, key=lambda name: (agreement[name], earlier is not None and name == earlier.scheme)
        )
        return cls(every_tag, sorted(set(states)), scheme)

    def as_json(self) -> dict[str, Any]:
        return {"tags": self.tags, "states": self.states, "scheme": self.scheme, "outside": self.outside}

    def describe(self) -> str:
        if self.scheme:
            return f"spans in {self.scheme}"
        return "" if self.outside is None else f"runs of tags other than {self.outside!r} are scored as spans"

    def check_shared(self, path: Path, tags: Collection[str]) -> None:
        """A file with none of our tags has a wrong column, or none, and not a score of zero."""
        if set(self.tags).isdisjoint(tags):
            theirs, ours = (", ".join(sorted(each)[:3]) for each in (tags, self.tags))
            raise InputError(
                f"{path}: has tags such as {theirs}, but none of training's ({ours}); check its columns"
            )

    def allowed(self) -> np.ndarray:
        return allowed_transitions(self._marks)

    def marks(self, tags: Sequence[str], types: dict[str, int]) -> Marks:
        if self.scheme:
            return Marks.of(tags, types)
        return Marks(
            np.full(len(tags), OUTSIDE), np.array([types.setdefault(t, len(types)) for t in tags], int)
        )

    def encoder(self, tags: Sequence[str]) -> "Encoder":
        types = dict(self._types)
        marks = self.marks(tags, types)
        states = np.full((len(_PREFIXES), len(types)), -1)
        states[self._marks] = range(len(self.states))
        return Encoder(marks, states)

    def write(self, states: np.ndarray, lengths: np.ndarray) -> list[str]:
        """The tags of sentences that lie end to end."""
        if not self.scheme:
            return [self.states[state] for state in states.tolist()]
        # Also mends the seams of a sentence that was decoded in pieces.
        marks, names = self._marks.in_sentences(states, lengths), list(self._types)
        letters = marks.letters(self.scheme, lengths)
        keys = letters.view(np.uint32) * np.int64(len(names)) + marks.types
        _, examples, rows = np.unique(keys, return_index=True, return_inverse=True)
        spelled = [self.spell(str(letters[token]), names[marks.types[token]]) for token in examples]
        return np.array(spelled, object)[rows].tolist()

    def spell(self, letter: str, kind: str) -> str:
        return self._spelling.get((letter, kind)) or (f"{letter}-{kind}" if kind else letter)


class Writer(nn.Module):
    """`Tagset.write` for an exported file: from states, shaped (time, batch), to numbers in `labels`."""

    def __init__(self, tagset: Tagset) -> None:
        super().__init__()
        types: dict[str, int] = {}
        places, kinds = tagset.marks(tagset.states, types)
        self.places, self.kinds = torch.from_numpy(places), torch.from_numpy(kinds)
        self.labels, self.seam = tagset.states, AT_SEAMS.get(tagset.scheme or "")
        if tagset.scheme:
            names, letters = [list(types)[kind] for kind in kinds], [*SCHEMES[tagset.scheme], ""]
            tags = [tagset.spell(letters[place], name) for place, name in zip(places, names, strict=True)]
            self.labels = tags + [tagset.spell(self.seam, name) for name in names if self.seam]

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """-1 in the padding."""
        real = torch.arange(states.shape[0])[:, None] < lengths
        if self.seam:
            edge = (0, 0, 1, 0) if self.seam == "B" else (0, 0, 0, 1)
            places = functional.pad(self.places[states].where(real, OUTSIDE), edge, value=OUTSIDE)
            states = states + len(self.places) * touching(places, functional.pad(self.kinds[states], edge))
        return states.where(real, -1)


class Encoder:
    """From the numbers of a file's tags to states, or to -1 where the network has none."""

    def __init__(self, marks: Marks, states: np.ndarray) -> None:
        self._marks, self._states = marks, states

    def __call__(self, tags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._states[self._marks.in_sentences(tags, lengths)]
