"""A text on each line: with fastText's marks, after its label, or alone."""

import json
import re
from collections.abc import Iterator

from cellwright.data.labelled.source import Example, Request, Source
from cellwright.data.text import read_lines

MARKED_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def from_lines(sample: list[str], request: Request) -> Source:
    if request.label_first is not False and any(map(MARKED_LABEL.search, sample)):
        return Source("texts", _marked(request), "labels marked with __label__", request.fault)
    if request.begins_with_labels([line.split(maxsplit=1)[0] for line in sample]):
        pairs = ((n, line.split(maxsplit=1)) for n, line in request.lines())
        examples = (Example(n, request.label(n, label), "".join(text)) for n, (label, *text) in pairs)
        layout = "a label, then text"
        return Source("texts", examples, layout, request.fault, bare_labels=True, unsure_start=True)
    return Source("texts", _plain(request), "a text a line, without labels", request.fault)


def _marked(request: Request) -> Iterator[Example]:
    several = request.settings.target_kind == "several labels"
    for number, line in request.lines():
        labels = MARKED_LABEL.findall(line)
        if len(set(labels)) > 1 and request.needs_labels and not several:
            raise request.fault(number, f"has {len(labels)} labels; give one, or train with --multi-label")
        label = json.dumps(labels) if several else request.label(number, "".join(labels[:1]))
        yield Example(number, label, MARKED_LABEL.sub("", line))


def _plain(request: Request) -> Iterator[Example]:
    """A blank line before the last text is an empty text, so that predictions line up with the file."""
    last = 0
    for number, line in enumerate(read_lines(request.path, request.encoding), 1):
        if line.strip():
            yield from (Example(blank, "", "") for blank in range(last + 1, number))
            yield Example(last := number, "", line)
