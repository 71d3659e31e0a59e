"""Emits the fused element-wise work of a plan for one row."""

from __future__ import annotations

from collections.abc import Callable

from cellwright.backends.cpu.arithmetic import PRIMITIVES, REDUCTIONS
from cellwright.backends.cpu.builder import Floats, Function, Int, Pointer
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Place, Sweep


def emit_sweep(code: Function, sweep: Sweep, address: Callable[[Place], Pointer], lanes: int) -> None:
    nodes = sweep.nodes()
    addresses = {
        place: address(place) for place in (*sweep.loads.values(), *(place for _, place in sweep.stores))
    }
    reductions = [node for node in nodes if node.op in REDUCTIONS and node not in sweep.loads]
    numbers: dict[Node, Floats] = {}  # one for the whole row

    def evaluate(node: Node, values: dict[Node, Floats], unit: Int | int, count: int) -> Floats:
        size = 1 << (count - 1).bit_length()  # odd counts touch only their own floats, but compute on more
        if node in sweep.loads:
            return (addresses[sweep.loads[node]] + unit).load(count).resized(size)
        if node.op == "constant":
            return code.floats(node.attr, size)
        if node.op == "broadcast":
            return numbers[node.args[0]].splat(size)
        return PRIMITIVES[node.op](*(values[arg] for arg in node.args))

    def visit_units(unit: Int | int, count: int) -> dict[Node, Floats]:
        values: dict[Node, Floats] = {}
        for node in nodes:
            if node.width > 1:
                values[node] = evaluate(node, values, unit, count)
        for node, place in sweep.stores:
            if node.width > 1:
                (addresses[place] + unit).store(values[node].resized(count))
        return values

    for node in nodes:
        if node.width == 1 and node not in reductions:
            numbers[node] = evaluate(node, numbers, 0, 1)
    if sweep.width > 1:
        tail = sweep.width % lanes
        totals = {node: code.variable(code.floats(REDUCTIONS[node.op][1], lanes)) for node in reductions}

        def gather(values: dict[Node, Floats], count: int) -> None:
            for node, total in totals.items():
                combine, neutral = REDUCTIONS[node.op]
                total.set(combine(total.get(), values[node.args[0]].resized(count).resized(lanes, neutral)))

        if sweep.width >= lanes:
            with code.loop(0, sweep.width - tail, lanes) as unit:
                gather(visit_units(unit, lanes), lanes)
        if tail:
            gather(visit_units(sweep.width - tail, tail), tail)
        numbers |= {node: total.get().fold(REDUCTIONS[node.op][0]) for node, total in totals.items()}
    for node, place in sweep.stores:
        if node.width == 1:
            addresses[place].store(numbers[node])
