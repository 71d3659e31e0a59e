"""Accuracy, and the F1 of spans as conlleval and seqeval count it."""

from typing import Any

import numpy as np

from cellwright.data.spans import Marks
from cellwright.data.spool import Numbering
from cellwright.tasks.confusion import Confusion

_NO_SPAN = ""


class Tally:
    def __init__(self, spans: bool, outside: str | None = None) -> None:
        """With an `outside` tag, each run of any other one is a span."""
        self.tags, self._outside = Confusion(), outside
        spans = spans or outside is not None
        self._types = Confusion() if spans else None  # of each stretch that is a true or a predicted span

    def add(self, true: list[str], predicted: list[str], lengths: np.ndarray) -> None:
        """The tags of sentences that lie end to end."""
        self.tags.add(true, predicted)
        if self._types:
            both = _spans(true, lengths, self._outside), _spans(predicted, lengths, self._outside)
            stretches = both[0].keys() | both[1].keys()
            self._types.add(*([spans.get(stretch, _NO_SPAN) for stretch in stretches] for spans in both))

    def scores(self) -> dict[str, float]:
        accuracy = {"accuracy": self.tags.accuracy()}
        if not self._types:
            return accuracy
        pairs = self._types.pairs.items()
        right = sum(count for (true, said), count in pairs if true == said)
        true, predicted = (sum(count for pair, count in pairs if pair[side] != _NO_SPAN) for side in (0, 1))
        return {
            "f1": 2 * right / max(true + predicted, 1),
            "precision": right / max(predicted, 1),
            "recall": right / max(true, 1),
        } | accuracy

    def table(self) -> dict[str, Any]:
        if not self._types:
            return {"tag": self.tags.by_class()}
        return {"type": {kind: row for kind, row in self._types.by_class().items() if kind != _NO_SPAN}}


def _spans(tags: list[str], lengths: np.ndarray, outside: str | None) -> dict[tuple[int, int], str]:
    """The type of each span, by its first and last token."""
    numbering, types = Numbering(), dict[str, int]()
    numbers = numbering(tags)
    lettered = [
        tag if outside is None else "O" if tag == outside else f"I-{tag}" for tag in numbering.types()
    ]
    marks = Marks.of(lettered, types).in_sentences(numbers, lengths)
    (first, last), names = marks.spans(), [name or "_" for name in types]
    stretches = zip(first.tolist(), last.tolist(), strict=True)
    return dict(zip(stretches, [names[kind] for kind in marks.types[first].tolist()], strict=True))
