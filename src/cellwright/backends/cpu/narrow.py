"""Plans a narrow step with one sequence in each lane of a vector.

A bucket model or a 4 by 4 filter cannot fill a vector with its units. Here each of its floats becomes a
vector of sequences, so no lane is idle and no sum crosses lanes. Products turn into sweeps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cellwright.backends.cpu.sharing import body_instructions
from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Buffer, Place, Plan, Stage
from cellwright.compiler.schedule import schedule
from cellwright.compiler.views import View

_MAX_FLOATS = 600  # of any one value; a wider step fills its vectors by itself
_MAX_MULTIPLICATIONS = 2048  # of one product
# What the usual kernel spends apart from arithmetic, in instructions.
_PER_STEP, _PER_ROW, _PER_SWEEP, _PER_PRODUCT, _PER_FOLD = 200, 20, 12, 200, 10


def can_plan(usual: Plan) -> bool:
    recurrence = usual.recurrence

    def is_small(node: Node) -> bool:
        if node.op == "product":
            return node.size * node.args[0].size <= _MAX_MULTIPLICATIONS * node.attr[2]
        return node.size <= _MAX_FLOATS and node.op not in ("gather", "scatter")

    is_plain = not (recurrence.resizable or recurrence.accumulated or usual.interval)
    return is_plain and all(map(is_small, graph.ordered(recurrence.roots())))


def is_quicker(narrow: Sequence[Plan], usual: Sequence[Plan], sequences: int, lanes: int) -> bool:
    """For a batch of so many sequences, by a rough count of instructions."""
    copies = sum(source.width for plan in narrow for source, _ in plan.staged)
    ours = sum(map(instructions_of, narrow)) + 3 * copies * sequences
    return ours < sum(_usual_instructions(plan, sequences, lanes) for plan in usual)


def instructions_of(plan: Plan) -> int:
    """Of one step of a narrow plan."""
    return sum(math.prod(sweep.shape[:-1]) * body_instructions(sweep) for sweep in plan.sweeps())


def _usual_instructions(plan: Plan, sequences: int, lanes: int) -> float:
    row = float(_PER_ROW)
    for sweep in plan.sweeps():
        views = [place.view for place in (*sweep.reads(), *(store.place for store in sweep.stores))]
        is_flat = all(view.is_dense or not any(view.strides) for view in views)
        inner = math.prod(sweep.shape) if is_flat else max(sweep.shape)
        body = body_instructions(sweep) * -(-inner // lanes) + _PER_FOLD * sum(
            bool(s.combine) for s in sweep.stores
        )
        row += _PER_SWEEP + math.prod(sweep.shape) // inner * body
    for product in plan.products_and_gradients():
        shape = plan.recurrence.operand_shapes[product.operand]
        row += 2 * product.height * min(shape) * -(-max(shape) // lanes) if len(shape) == 2 else 2
    calls = sum(product.height for stage in plan.loop for product in stage.products)
    return _PER_STEP + _PER_PRODUCT * calls + sequences * row


def plan_narrow(recurrence: Recurrence, lanes: int) -> Plan:
    """It has only a loop, which works on copies of the inputs, outputs and saved values in a chunk's rows."""
    lowered = recurrence.rewrite(_without_products).with_accumulators(lambda _: True)
    active = graph.leaf("input", len(recurrence.input_widths), ())
    updates = tuple(
        graph.where(active, update, graph.leaf("state", index, update.shape))
        for index, update in enumerate(lowered.updates)
    )
    plan = schedule(replace(lowered, updates=updates).fused())
    plan.recurrence, plan.sequences = lowered, lanes
    plan.before, plan.loop = [], [Stage([], [*plan.sweeps()])]
    for buffer in plan.temporaries:
        buffer.space, buffer.width = "step", buffer.width * lanes
    copies: dict[tuple[str, int], Buffer] = {}

    def widened(place: Place) -> Place:
        buffer, (shape, strides, offset) = place
        if buffer.space == "parameter":
            return Place(buffer, View((*shape, lanes), (*strides, 0), offset))
        if buffer.space in ("input", "output", "saved"):
            if (key := (buffer.space, buffer.index)) not in copies:
                copies[key] = Buffer("chunk", len(plan.temporaries), buffer.width * lanes)
                plan.temporaries.append(copies[key])
                is_flag = key == ("input", active.attr)
                plan.staged.append((Buffer("active", 0, 1) if is_flag else buffer, copies[key]))
            buffer = copies[key]
        return Place(
            buffer, View((*shape, lanes), (*(stride * lanes for stride in strides), 1), offset * lanes)
        )

    plan.move(widened)
    for sweep in plan.sweeps():
        sweep.shape = *sweep.shape, lanes
    return plan


def _without_products(node: Node, args: list[Node]) -> Node | None:
    if node.op != "product":
        return None
    operand, transposed, height = node.attr
    _, depth, width = shape = height, args[0].size // height, node.size // height
    rows = graph.view(args[0], View(shape, (depth, 1, 0)))
    strides = (0, 1, depth) if transposed else (0, width, 1)
    matrix = graph.view(graph.leaf("parameter", operand, [depth * width]), View(shape, strides))
    return graph.reduce("sum", rows * matrix, shape, [1])
