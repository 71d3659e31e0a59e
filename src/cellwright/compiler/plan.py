"""The plan of a recurrence: what a back end fills its loop skeleton with.

A back end takes the sequence in chunks of steps. For each chunk it runs `before` on all the chunk's
rows at once, `loop` step by step, then `after` and `gradients` on all rows. A *row* is one sequence at one
step. Each phase is a chain of stages: products, then tasks that treat each row alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import Node
from cellwright.compiler.views import Shape, View


@dataclass(eq=False)
class Buffer:
    """`width` floats for each row.

    The spaces `input`, `output`, `parameter` and `state` are the caller's tensors, by index. `saved` lives
    from the forward to the backward loop, `chunk` for a chunk and `step` for a step.
    """

    space: str
    index: int
    width: int

    def __str__(self) -> str:
        return f"{self.space}{self.index}"


class Place(NamedTuple):
    buffer: Buffer
    view: View

    @property
    def start(self) -> int:
        return self.view.offset

    def __str__(self) -> str:
        steps = "" if self.view.is_dense else f" by {list(self.view.strides)}"
        return f"{self.buffer}[{self.start}:{steps}]" if self.start or steps else str(self.buffer)


class Product(NamedTuple):
    """`target = source @ matrix`, or `@ matrix.T` when `transposed`, for `height` vectors in each row.

    The source's view is (height, depth), with a last stride of one. The target is a whole buffer.
    """

    target: Place
    source: Place
    operand: int
    transposed: bool
    height: int = 1


class Gradient(NamedTuple):
    """An operand's gradient grows by `left.T @ right`, or without a `left` by `right`, for every row.

    Both are laid out as a product's source is.
    """

    operand: int
    left: Place | None
    right: Place
    height: int = 1


class Store(NamedTuple):
    """Writes a value of the sweep's shape.

    With `combine`, values that meet in one element are combined by `sum` or `max`: the place has a stride
    of zero along the axes that are reduced. `add` instead adds each value to what is already there.
    """

    node: Node
    place: Place
    combine: str | None = None


@dataclass
class Sweep:
    """One loop nest over `shape`, of fused element-wise work. Each element's loads come before its stores."""

    shape: Shape
    stores: list[Store] = field(default_factory=list)
    loads: dict[Node, Place] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        return graph.ordered((store.node for store in self.stores), self.loads.__contains__)

    def reads(self) -> list[Place]:
        return list(self.loads.values())


class Lookup(NamedTuple):
    """A `gather` or a `scatter` of some `pieces` of `width` floats, in a table of `height` such pieces.

    Its places are dense. A scatter clears its target first.
    """

    op: str
    target: Place
    source: Place
    indices: Place
    height: int
    width: int
    pieces: int

    def reads(self) -> list[Place]:
        return [self.source, self.indices]


Task = Sweep | Lookup


@dataclass
class Stage:
    products: list[Product] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)


@dataclass
class Plan:
    recurrence: Recurrence
    before: list[Stage]
    loop: list[Stage]
    after: list[Stage]
    gradients: list[Gradient]
    temporaries: list[Buffer]
    # Set by `replay.py`. These states are saved every `interval` steps, or for `replay` are restored.
    checkpointed: list[Buffer] = field(default_factory=list)
    interval: int = 0
    replay: list[Stage] = field(default_factory=list)  # runs over a chunk's steps first, in forward order
    # Where several sequences share each vector: how many, and what is copied to or from which temporary.
    sequences: int = 1
    staged: list[tuple[Buffer, Buffer]] = field(default_factory=list)

    def stages(self) -> list[Stage]:
        return [*self.replay, *self.before, *self.loop, *self.after]

    def sweeps(self) -> list[Sweep]:
        return [task for stage in self.stages() for task in stage.tasks if isinstance(task, Sweep)]

    def move(self, moved: Callable[[Place], Place]) -> None:
        """Replaces every place."""
        for sweep in self.sweeps():
            sweep.loads = {node: moved(place) for node, place in sweep.loads.items()}
            sweep.stores = [store._replace(place=moved(store.place)) for store in sweep.stores]

        def with_moved(item: Any) -> Any:
            return (
                item
                if isinstance(item, Sweep)
                else item._make(moved(f) if isinstance(f, Place) else f for f in item)
            )

        self.gradients = list(map(with_moved, self.gradients))
        for stage in self.stages():
            stage.products, stage.tasks = (
                list(map(with_moved, stage.products)),
                list(map(with_moved, stage.tasks)),
            )

    def products(self) -> list[Product]:
        return [product for stage in self.stages() for product in stage.products]

    def products_and_gradients(self) -> list[Product | Gradient]:
        return [*self.products(), *self.gradients]

    def sizes(self, product: Product) -> tuple[int, int]:
        """The summed and the result's width."""
        rows, columns = self.recurrence.operand_shapes[product.operand]
        return (columns, rows) if product.transposed else (rows, columns)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        recurrence = self.recurrence
        yield f"inputs {list(recurrence.input_widths)}, operands {list(recurrence.operand_shapes)}"
        yield (
            f"states {[node.size for node in recurrence.updates]}, saved {list(recurrence.saved_widths)}, "
            f"outputs {[node.size for node in recurrence.outputs]}"
        )
        if self.temporaries:
            yield "temporaries " + ", ".join(f"{buffer}({buffer.width})" for buffer in self.temporaries)
        phases = {"replayed before": self.replay, "before": self.before, "at each step of": self.loop}
        for title, stages in (*phases.items(), ("after", self.after)):
            if stages:
                yield f"{title} the loop:"
            for stage in stages:
                for target, source, operand, transposed, _ in stage.products:
                    yield f"  {target} = {source} @ operand{operand}{'.T' if transposed else ''}"
                for task in stage.tasks:
                    if isinstance(task, Lookup):
                        yield f"  {task.target} = {task.op}({task.source}, {task.indices})"
                    else:
                        yield f"  over {list(task.shape)}:"
                        yield from (f"    {line}" for line in _sweep_lines(task))
        if self.gradients:
            yield "gradients:"
        for operand, left, right, _ in self.gradients:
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
    for node, place, combine in sweep.stores:
        value = names[node] if combine in (None, "add") else f"{combine}({names[node]})"
        yield f"{place} {'+=' if combine == 'add' else '='} {value}"
