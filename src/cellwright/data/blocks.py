"""Work on a stream a bounded part at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def in_blocks(
    items: Iterable[Item], enough: int, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[list[Item]]:
    """A block ends with the item that brings its sizes to `enough`."""
    block, total = [], 0
    for item in items:
        block.append(item)
        total += size(item)
        if total >= enough:
            yield block
            block, total = [], 0
    if block:
        yield block
