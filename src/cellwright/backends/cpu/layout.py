"""Where things lie in memory: the agreement between a kernel and the Python that calls it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from cellwright.backends.cpu import products
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.products import LINE, NEAR_FLOATS, padded
from cellwright.compiler.plan import Plan

BLOCK_VECTORS = 192  # of one row's vectors, so many go into one call of a product
TALL_SHARE = 24  # with so many of a row's vectors for each, threads share those and not the columns


class Header(NamedTuple):
    """The first 64-bit words of a kernel's arguments. An address and two strides follow for each tensor,
    and then the barriers' counters.

    The batch is dealt to `teams`, which never wait for each other. Threads form `groups` of `members`;
    a group takes one team after another, and its members share each product and each sweep.
    """

    entry: Any
    scratch: Any
    packed: Any  # null where products read the matrices as they are
    saved: Any
    order: Any  # the sequences, team after team, longest first within each
    lengths: Any  # in that order; null when all are `steps` long
    step_starts: Any  # of a packed batch, each step's first row; null if it is padded
    sizes: Any  # the table of a resizable kernel
    packs: Any  # whether `packed` is still to be filled
    reverse: Any
    steps: Any
    batch: Any
    teams: Any
    groups: Any
    members: Any
    loop_members: Any  # either all members, or one where waiting at each step would cost more than it saves
    slots: Any  # sequences in the largest team
    chunk_steps: Any
    group_floats: Any
    thread_floats: Any


TENSOR_KINDS = ("input", "initial", "parameter", "output", "final", "gradient")


class Record:
    """The buffers of one space side by side, each on cache lines of its own."""

    def __init__(self, widths: Iterable[tuple[int, int]]) -> None:
        indices, sizes = zip(*widths, strict=True) if (widths := list(widths)) else ((), ())
        *offsets, total = accumulate(map(padded, sizes), initial=0)
        self.offsets = dict(zip(indices, offsets, strict=True))
        self.stride = total and total | LINE  # an odd number of lines spreads the rows over the cache's sets


class Layout:
    def __init__(self, plan: Plan, precision: Precision, lanes: int) -> None:
        recurrence = plan.recurrence
        self.plan, self.precision, self.shapes = plan, precision, recurrence.operand_shapes
        self.lanes = lanes
        widths = [node.size for node in recurrence.updates]
        self.state_widths = widths[: len(widths) - len(recurrence.accumulated)]  # those that callers see
        widths += [buffer.width for buffer in plan.checkpointed if plan.replay]
        self.records = {
            "state": Record(enumerate(width * plan.sequences for width in widths)),
            **{
                s: Record((b.index, b.width) for b in plan.temporaries if b.space == s)
                for s in ("step", "chunk")
            },
            "saved": Record(enumerate(recurrence.saved_widths)),
        }
        if plan.sequences > 1:
            self.records["saved"].stride = sum(recurrence.saved_widths)
        # A large matrix that is used once a chunk is packed block by block, which saves a copy of it.
        once = [p for stage in plan.after for p in stage.products if plan.gradients]
        unpacked = [
            p for p in once if not p.transposed and p.height == 1 and self.elements(p.operand) > NEAR_FLOATS
        ]
        matrices = {
            (p.operand, p.transposed): products.packed_floats(*self.plan.sizes(p), precision)
            for p in plan.products()
            if p not in unpacked
        }
        *offsets, self.packed_floats = accumulate(matrices.values(), initial=0)
        self.packings = dict(zip(matrices, offsets, strict=True))

        self.gradients = sorted({*(gradient.operand for gradient in plan.gradients), *recurrence.accumulated})
        self.partials = Record((operand, self.elements(operand)) for operand in self.gradients)
        # Vectors run along a gradient's rows, so one with very short rows is computed transposed.
        self.transposed_gradients = {
            operand
            for operand in self.gradients
            if operand not in recurrence.accumulated
            and len(shape := self.shapes[operand]) == 2
            and 2 * shape[0] * -(-shape[1] // lanes) > 3 * shape[1] * -(-shape[0] // lanes)
        }
        states = len(self.state_widths)
        counts = len(recurrence.input_widths), states, len(self.shapes), len(recurrence.outputs), states
        starts = accumulate((*counts, len(self.gradients)), initial=0)
        self.first_tensor = dict(zip((*TENSOR_KINDS, "end"), starts, strict=True))

    def elements(self, operand: int) -> int:
        shape = self.shapes[operand]
        return shape[0] * shape[-1] if len(shape) == 2 else shape[0]

    def result_shapes(self, rows: tuple[int, int], batch: int) -> list[tuple[int, ...]]:
        """`rows` are the leading axes of the inputs."""
        return [
            *((*rows, node.size) for node in self.plan.recurrence.outputs),
            *((batch, width) for width in self.state_widths),
            *(self.shapes[i][:: -1 if i in self.transposed_gradients else 1] for i in self.gradients),
        ]

    def saved_floats(self, steps: int, batch: int, rows: int) -> int:
        """The checkpoints of each sequence, then the rows that are not padding."""
        widths = [buffer.width for buffer in self.plan.checkpointed]
        checkpoints = checkpoint_floats(widths, self.plan.interval or 1, steps, batch)
        return checkpoints + rows * self.records["saved"].stride

    def group_floats(self, slots: int, chunk_steps: int) -> int:
        strides = [self.records[space].stride for space in ("state", "step", "chunk")]
        return group_scratch(strides, -(-slots // self.plan.sequences), chunk_steps)["end"]

    def thread_scratch(self, rows: int) -> int:
        """What the products need for a chunk of `rows`."""
        if any(product.height > 1 for product in self.plan.products_and_gradients()):
            rows = max(rows, BLOCK_VECTORS)
        matrices = [self.shapes[gradient.operand] for gradient in self.plan.gradients if gradient.left]
        needs = [products.outer_scratch(rows, max(shape), self.precision) for shape in matrices]
        needs += [
            products.multiply_scratch(rows, self.plan.sizes(p)[0], self.precision)
            for p in self.plan.products()
        ]
        return max(needs, default=0)


def checkpoint_floats(widths: Iterable[int], interval: int, steps: int, batch: int) -> int:
    """For states of these widths, saved every `interval` steps. Steps and batch may be symbolic."""
    return sum(map(padded, widths)) * batch * ((steps + interval - 1) // interval)


def group_scratch(strides: Sequence[Any], slots: Any, chunk_steps: Any) -> dict[str, Any]:
    """Offsets in a group's scratch, as numbers or as kernel values, from the strides of its records."""
    state, step, chunk = strides
    chunks = slots * (state + step)
    return {"state": 0, "step": slots * state, "chunk": chunks, "end": chunks + slots * chunk_steps * chunk}
