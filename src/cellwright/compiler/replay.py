"""Plans a training pass that saves large states only once a chunk.

Saving a matrix state at every step is bound by memory traffic. Here the forward pass saves its small values
at every step, and its large states at the start of each chunk. From those, the backward pass *replays* the
chunk's large values into the cache.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Buffer, Plan
from cellwright.compiler.schedule import schedule

_MIN_LARGE, _LARGE_RATIO = 1024, 4  # a large value has so many floats, and so many times an input's
_CHUNK_FLOATS, _MIN_STEPS, _MAX_STEPS = 50_000, 8, 32
_COSTLY = frozenset({"exp", "sigmoid", "tanh", "log", "pow"})


class Split(NamedTuple):
    """A forward pass's saves, in two parts."""

    kept: tuple[Node, ...]
    replayed: tuple[Node, ...]
    states: tuple[int, ...]  # those that the replay runs on
    interval: int  # steps in a chunk


def split_saves(forward: Recurrence) -> Split | None:
    """None if nothing large is saved, or if to replay it would take a product."""
    nodes = graph.ordered(forward.roots())
    passing = [n.size for n in nodes if n.op == "input" and n.attr not in forward.fixed_inputs]
    large = max(_MIN_LARGE, _LARGE_RATIO * max([0, *passing, *(n.size for n in forward.outputs)]))

    def is_kept(node: Node) -> bool:
        # A replayed value may be rounded differently, and no longer equal a maximum that was kept.
        if node.size >= large or (node.op == "max" and node.args[0].size >= large):
            return False
        return node.op in ("state", "product", "sum", "max") or node in forward.saves

    replayed, states = [node for node in forward.saves if node.size >= large], list[int]()
    while True:
        needed = graph.ordered([*replayed, *(forward.updates[index] for index in states)], is_kept)
        read = sorted(node.attr for node in needed if node.op == "state" and not is_kept(node))
        if read == states:
            break
        states = read
    if not states or any(node.op == "product" and not is_kept(node) for node in needed):
        return None
    kept = dict.fromkeys([*(node for node in forward.saves if node.size < large), *filter(is_kept, needed)])
    # A chunk must also be long enough to pay for reading the weights.
    weights = sum(math.prod(shape) for shape in forward.operand_shapes if len(shape) == 2)
    interval = max(_CHUNK_FLOATS, weights) // sum(node.size for node in replayed)
    return Split(tuple(kept), tuple(replayed), tuple(states), min(max(interval, _MIN_STEPS), _MAX_STEPS))


def _costly_in_both(forward: Recurrence, backward: Recurrence, split: Split) -> tuple[Node, ...]:
    """Large values, such as a decay for each element of the state, that are quicker to load again."""
    size, again = min(node.size for node in split.replayed), set(graph.ordered(backward.roots()))
    nodes = graph.ordered((forward.updates[index] for index in split.states), split.kept.__contains__)
    costly = [node for node in nodes if node.op in _COSTLY and node.size >= size and not node.recurrent]
    return tuple(node for node in costly if node in again and node not in split.replayed)


def schedule_training(forward: Recurrence, backward: Recurrence) -> tuple[Plan, Plan]:
    split = split_saves(forward)
    if split is None:
        return schedule(forward), schedule(backward)
    kept, replayed, states, interval = split
    replayed += _costly_in_both(forward, backward, split)
    widths = tuple(node.size for node in kept)
    saved = {node: graph.leaf("saved", index, node.shape) for index, node in enumerate((*kept, *replayed))}

    ahead = schedule(replace(forward, saves=kept, saved_widths=widths))
    ahead.checkpointed = [Buffer("state", index, forward.updates[index].size) for index in states]

    loaded = {graph.leaf("saved", index, node.shape): saved[node] for index, node in enumerate(forward.saves)}
    loaded |= {node: saved[node] for node in replayed if not node.recurrent}
    renumbered = backward.rewrite(lambda node, _: loaded.get(node))
    back = schedule(replace(renumbered, saved_widths=widths))
    # In the replay, the states come after the backward loop's own, and what it saves is an output.
    first = len(backward.updates)
    own = {node: saved[node] for node in kept}
    for number, index in enumerate(states):
        shape = forward.updates[index].shape
        own[graph.leaf("state", index, shape)] = graph.leaf("state", number, shape)
    updates = tuple(forward.updates[index] for index in states)
    replay = schedule(
        replace(forward, updates=updates, outputs=replayed, saves=()).rewrite(lambda n, _: own.get(n))
    )
    back.checkpointed = [Buffer("state", first + i, update.size) for i, update in enumerate(updates)]
    rows = [Buffer("chunk", len(back.temporaries) + i, node.size) for i, node in enumerate(replayed)]
    back.temporaries += rows
    for temporary in replay.temporaries:
        temporary.index = len(back.temporaries)
        back.temporaries.append(temporary)

    def in_replay(buffer: Buffer) -> Buffer:
        lists = {"state": back.checkpointed, "output": rows}
        return lists[buffer.space][buffer.index] if buffer.space in lists else buffer

    def in_backward(buffer: Buffer) -> Buffer:
        return (
            rows[buffer.index - len(kept)]
            if buffer.space == "saved" and buffer.index >= len(kept)
            else buffer
        )

    back.move(lambda place: place._replace(buffer=in_backward(place.buffer)))
    replay.move(lambda place: place._replace(buffer=in_replay(place.buffer)))
    back.replay = [*replay.before, *replay.loop]
    ahead.interval = back.interval = interval
    return ahead, back
