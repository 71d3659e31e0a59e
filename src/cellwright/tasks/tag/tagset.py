"""The tags of a file, and the states by which the network stands for them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from cellwright.data.spans import OUTSIDE, SCHEMES, SINGLE, Marks, allowed_transitions, mark_spans, split_tag
from cellwright.errors import InputError

_PREFIXES = "B-", "I-", "E-", "S-", ""  # by place


class Tagset:
    """Plain `tags` are their own `states`, and have no `scheme`. Spans are learned as BIOES, which tells the
    network where each one ends, and are written in the scheme of the training file."""

    def __init__(self, tags: list[str], states: list[str], scheme: str | None) -> None:
        self.tags, self.states, self.scheme = tags, states, scheme
        self._types: dict[str, int] = {}
        self._marks = self.marks(states, self._types)
        self._spelling = {split_tag(tag): tag for tag in reversed(tags)}

    @classmethod
    def build(cls, tags: list[str], text: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        """`text` is blocks of sentences, as numbers in `tags` and lengths."""
        if not mark_spans(tags):
            return cls(sorted(tags), sorted(tags), None)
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
        return cls(sorted(tags), sorted(states), max(SCHEMES, key=agreement.__getitem__))

    def as_json(self) -> dict[str, Any]:
        return {"tags": self.tags, "states": self.states, "scheme": self.scheme}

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


class Encoder:
    """From the numbers of a file's tags to states, or to -1 where the network has none."""

    def __init__(self, marks: Marks, states: np.ndarray) -> None:
        self._marks, self._states = marks, states

    def __call__(self, tags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._states[self._marks.in_sentences(tags, lengths)]
