"""The plan of a recurrence: what a back end fills its loop skeleton with.

A back end takes the sequence in chunks of steps. For each chunk it runs `before` on all the chunk's
rows at once, `loop` step by step, then `after` and `gradients` on all rows. Each phase is a chain of
stages: products, then sweeps of fused element-wise work over the units of every row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import Node


@dataclass(eq=False)
class Buffer:
    """One row of floats for each sequence.

    The spaces `input`, `output`, `vector` and `state` are the caller's tensors, by index. `saved` lives
    from the forward to the backward loop, `chunk` for a chunk and `step` for a step.
    """

    space: str
    index: int
    width: int


class Place(NamedTuple):
    buffer: Buffer
    start: int = 0

    def __str__(self) -> str:
        return f"{self.buffer.space}{self.buffer.index}" + (f"[{self.start}:]" if self.start else "")


class Product(NamedTuple):
    """`target = source @ matrix`, or `@ matrix.T` when `transposed`."""

    target: Place
    source: Place
    operand: int
    transposed: bool


class Gradient(NamedTuple):
    """An operand's gradient grows by `left.T @ right`, or by the sum of `right`'s rows without a `left`."""

    operand: int
    left: Place | None
    right: Place


@dataclass
class Sweep:
    """One pass over `width` units. Each unit's loads come before its stores.

    A stored node is a reduction over the sweep, one number a row, or `width` wide.
    """

    width: int
    stores: list[tuple[Node, Place]] = field(default_factory=list)
    loads: dict[Node, Place] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        return graph.ordered((node for node, _ in self.stores), self.loads.__contains__)


@dataclass
class Stage:
    products: list[Product] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)


@dataclass
class Plan:
    recurrence: Recurrence
    before: list[Stage]
    loop: list[Stage]
    after: list[Stage]
    gradients: list[Gradient]
    temporaries: list[Buffer]

    def products(self) -> list[Product]:
        return [product for stage in (*self.before, *self.loop, *self.after) for product in stage.products]

    def sizes(self, product: Product) -> tuple[int, int]:
        """The summed and the result's width."""
        rows, columns = self.recurrence.operand_shapes[product.operand]
        return (columns, rows) if product.transposed else (rows, columns)

    def __str__(self) -> str:
        """A complete listing: plans that print alike compile alike."""
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        recurrence = self.recurrence
        yield f"inputs {list(recurrence.input_widths)}, operands {list(recurrence.operand_shapes)}"
        yield (
            f"states {[node.width for node in recurrence.updates]}, saved {list(recurrence.saved_widths)}, "
            f"outputs {[node.width for node in recurrence.outputs]}"
        )
        if self.temporaries:
            yield "temporaries " + ", ".join(f"{Place(b)}({b.width})" for b in self.temporaries)
        for title, stages in ("before", self.before), ("at each step of", self.loop), ("after", self.after):
            if stages:
                yield f"{title} the loop:"
            for stage in stages:
                for target, source, operand, transposed in stage.products:
                    yield f"  {target} = {source} @ operand{operand}{'.T' if transposed else ''}"
                for sweep in stage.sweeps:
                    yield f"  over {sweep.width} units:"
                    yield from (f"    {line}" for line in _sweep_lines(sweep))
        if self.gradients:
            yield "gradients:"
        for operand, left, right in self.gradients:
            yield f"  operand{operand} += " + (f"{left}.T @ {right}" if left else f"sum of rows({right})")


def _sweep_lines(sweep: Sweep) -> Iterator[str]:
    names: dict[Node, str] = {}
    for node in sweep.nodes():
        if node in sweep.loads:
            names[node] = str(sweep.loads[node])
        elif node.op == "constant":
            names[node] = repr(node.attr)
        else:
            names[node] = f"v{len(names)}"
            yield f"{names[node]} = {node.op}({', '.join(names[arg] for arg in node.args)})"
    for node, place in sweep.stores:
        yield f"{place}({node.width}) = {names[node]}"
