"""Where things lie in memory: the agreement between a kernel and the Python that calls it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from cellwright.backends.cpu import products
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.products import LINE, padded
from cellwright.compiler.plan import Plan


class Header(NamedTuple):
    """The first 64-bit words of a kernel's arguments. An address and two strides follow for each tensor,
    and then the barriers' counters.

    The batch is dealt to `teams`, which never wait for each other. Threads form `groups` of `members`;
    a group takes one team after another, and its members share each product and each sweep.
    """

    entry: Any
    scratch: Any
    packed: Any
    saved: Any
    order: Any  # the sequences, team after team, longest first within each
    lengths: Any  # in that order; null when all are `steps` long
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


TENSOR_KINDS = ("input", "initial", "operand", "output", "final", "gradient")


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
        self.state_widths = [node.width for node in recurrence.updates]
        self.records = {
            "state": Record(enumerate(self.state_widths)),
            **{
                s: Record((b.index, b.width) for b in plan.temporaries if b.space == s)
                for s in ("step", "chunk")
            },
            "saved": Record(enumerate(recurrence.saved_widths)),
        }
        # A large matrix that is used once a chunk is packed block by block, which saves a copy of it.
        once = [p for stage in plan.after for p in stage.products if not p.transposed]
        unpacked = [p for p in once if self.elements(p.operand) > products.NEAR_FLOATS]
        matrices = {
            (p.operand, p.transposed): products.packed_floats(*self.plan.sizes(p), precision)
            for p in plan.products()
            if p not in unpacked
        }
        *offsets, self.packed_floats = accumulate(matrices.values(), initial=0)
        self.packings = dict(zip(matrices, offsets, strict=True))

        self.gradients = sorted({gradient.operand for gradient in plan.gradients})
        self.partials = Record((operand, self.elements(operand)) for operand in self.gradients)
        # Vectors run along a gradient's rows, so one with very short rows is computed transposed.
        self.turned = {
            operand
            for operand in self.gradients
            if len(shape := self.shapes[operand]) == 2
            and 2 * shape[0] * -(-shape[1] // lanes) > 3 * shape[1] * -(-shape[0] // lanes)
        }
        states = len(self.state_widths)
        counts = len(recurrence.input_widths), states, len(self.shapes), len(recurrence.outputs), states
        starts = accumulate((*counts, len(self.gradients)), initial=0)
        self.first_tensor = dict(zip((*TENSOR_KINDS, "end"), starts, strict=True))

    def elements(self, operand: int) -> int:
        shape = self.shapes[operand]
        return shape[0] * shape[-1] if len(shape) == 2 else shape[0]

    def result_shapes(self, steps: int, batch: int) -> list[tuple[int, ...]]:
        return [
            *((steps, batch, node.width) for node in self.plan.recurrence.outputs),
            *((batch, width) for width in self.state_widths),
            *(self.shapes[operand][:: -1 if operand in self.turned else 1] for operand in self.gradients),
        ]

    def word(self, kind: str, index: int) -> int:
        """Where a tensor's address is among the arguments."""
        return len(Header._fields) + 3 * (self.first_tensor[kind] + index)

    def group_scratch(self, slots: Any, chunk_steps: Any) -> dict[str, Any]:
        """Offsets in a group's scratch, as numbers or as kernel values."""
        state, step, chunk = (self.records[space].stride for space in ("state", "step", "chunk"))
        chunks = slots * (state + step)
        return {
            "state": 0,
            "step": slots * state,
            "chunk": chunks,
            "end": chunks + slots * chunk_steps * chunk,
        }

    def thread_scratch(self, rows: int) -> int:
        """What the products need for a chunk of `rows`."""
        needs = [products.outer_scratch(rows, max(self.shapes[i]), self.precision) for i in self.gradients]
        needs += [
            products.multiply_scratch(rows, self.plan.sizes(p)[0], self.precision)
            for p in self.plan.products()
        ]
        return max(needs, default=0)
