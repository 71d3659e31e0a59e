"""Chooses how to divide a call among threads, by a rough count of each way's cycles.

Giving threads whole sequences needs no waiting, but each then reads all the weights at every step and
sums weight gradients of its own. Giving them columns of each product reverses both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cellwright.backends.cpu.layout import TALL_SHARE, Layout
from cellwright.backends.cpu.products import NEAR_FLOATS
from cellwright.backends.cpu.sharing import is_worth_sharing
from cellwright.compiler.plan import Product, Sweep, Task

_MAX_SLOTS = 96  # more sequences than this in a team push a step's rows out of the near caches
_MAX_CHUNK_ROWS, _MIN_STAGED_STEPS = 384, 4
_MIN_CHUNK_FLOATS = 200_000
_NEAREST_FLOATS = 6_000  # what a core's first-level cache can be trusted to hold
# In cycles, or floats a cycle.
_START, _BARRIER = 10_000, 600
_NEAR_RATE, _FAR_RATE, _EXCHANGE_RATE = 12, 4, 1


class Shares(NamedTuple):
    teams: int
    groups: int
    members: int
    loop_members: int


class Work(NamedTuple):
    """What a kernel does for each row."""

    loop_weights: int
    other_weights: int
    gradient_floats: int
    exchanged: int  # floats that pass between the loop's products and its sweeps
    other_exchanged: int
    barriers: int
    loop_operations: int
    shared_operations: int  # those of the loop that members can share within a row
    shared_sweeps: int
    other_operations: int
    loop_reuse: float  # how many vectors of a row each weight meets
    other_reuse: float
    useful_slots: int  # more sequences in a team would crowd the cache, and use its weights no better
    sequences: int  # that share each vector

    @classmethod
    def of(cls, layout: Layout) -> Work:
        plan, narrowing = layout.plan, layout.precision.per_word
        in_loop = [product for stage in plan.loop for product in stage.products]
        loop_weights = sum(layout.elements(product.operand) for product in in_loop)
        loop_arithmetic = sum(layout.elements(product.operand) * product.height for product in in_loop)
        weights = _weights(layout)
        arithmetic = sum(layout.elements(p.operand) * p.height for p in plan.products_and_gradients())
        matrices = sum(layout.elements(product.operand) for product in plan.products())

        room = max(NEAR_FLOATS, 4 * matrices) if matrices else _NEAREST_FLOATS

        shared = [
            task for stage in plan.replay + plan.loop for task in stage.tasks if is_worth_sharing(plan, task)
        ]

        def operations(tasks: Iterable[Task]) -> int:
            sweeps = [task for task in tasks if isinstance(task, Sweep)]
            return sum(3 * math.prod(sweep.shape) * len(sweep.nodes()) for sweep in sweeps)

        def exchanged(products: Iterable[Product]) -> int:
            """Of a tall product, each member keeps its own vectors."""
            return sum(sum(plan.sizes(p)) * min(p.height, 2 * TALL_SHARE) for p in products)

        return cls(
            loop_weights // narrowing,
            (weights - loop_weights) // narrowing,
            layout.partials.stride,
            exchanged(in_loop),
            exchanged(product for product in plan.products() if product not in in_loop),
            2 * sum(bool(stage.products) for stage in plan.loop),
            operations(task for stage in plan.replay + plan.loop for task in stage.tasks),
            operations(shared),
            len(shared),
            operations(task for stage in plan.before + plan.after for task in stage.tasks),
            loop_arithmetic / max(loop_weights, 1),
            (arithmetic - loop_arithmetic) / max(weights - loop_weights, 1),
            max(1, room // layout.group_floats(1, plan.interval or 1)),
            plan.sequences,
        )


def _weights(layout: Layout) -> int:
    """The floats of weights and of their gradients that one row meets."""
    return sum(layout.elements(item.operand) for item in layout.plan.products_and_gradients())


def divide(
    works: Sequence[Work], steps: int, batch: int, threads: int, lanes: int, teams: int | None = None
) -> Shares:
    """The best division for running all of `works`. A backward pass gives its forward pass's `teams`."""
    if (sequences := works[0].sequences) > 1:
        teams = -(-batch // sequences)
        cycles = steps * sum(work.loop_operations for work in works) / (2 * lanes)  # of one team
        groups = min(
            range(1, min(threads, teams) + 1), key=lambda n: -(-teams // n) * cycles + _START * (n > 1)
        )
        return Shares(teams, groups, 1, 1)
    options, useful_slots = [], min(work.useful_slots for work in works)
    for groups in range(1, min(threads, teams or batch) + 1):
        for members in {1, threads // groups}:
            slots = members * min(_MAX_SLOTS if steps > 1 else _MAX_CHUNK_ROWS, useful_slots)
            own_teams = teams or min(groups * -(-batch // (groups * slots)), batch)
            options += [Shares(own_teams, groups, members, loop_members) for loop_members in {1, members}]
    return min(options, key=lambda shares: sum(_cycles(work, shares, steps, batch, lanes) for work in works))


def _cycles(work: Work, shares: Shares, steps: int, batch: int, lanes: int) -> float:
    teams, groups, members, loop_members = shares
    slots, rate = -(-batch // teams), 2 * lanes

    def products(weights: float, rows: float) -> float:
        arithmetic, reading = (
            rows * weights / rate,
            weights / (_NEAR_RATE if weights <= NEAR_FLOATS else _FAR_RATE),
        )
        return max(arithmetic, reading) + min(arithmetic, reading) / 4

    step = (
        products(work.loop_weights / loop_members, slots * work.loop_reuse)
        + -(-slots // loop_members) * work.loop_operations / rate
    )
    if slots < loop_members and work.shared_sweeps:
        own = work.loop_operations - work.shared_operations * (1 - 1 / loop_members)
        step += slots * (own / rate + 2 * work.shared_sweeps * _BARRIER) - work.loop_operations / rate
    if loop_members > 1:
        step += work.barriers * _BARRIER + -(-slots // loop_members) * work.exchanged / _EXCHANGE_RATE
    rest = (
        products(work.other_weights / members, steps * slots * work.other_reuse)
        + steps * slots * work.other_operations / rate / members
    )
    if members > 1:
        rest += 4 * _BARRIER + steps * slots * work.other_exchanged / _EXCHANGE_RATE / members
    partials = 4 * work.gradient_floats / _FAR_RATE / members if groups > 1 else 0
    return -(-teams // groups) * (steps * step + rest) + partials + (_START if groups * members > 1 else 0)


def chunk_steps(layout: Layout, steps: int, slots: int) -> int:
    """Long enough to use each weight many times once it is fetched; short enough to stay in a near cache."""
    if layout.plan.interval:
        return min(steps, layout.plan.interval)
    if layout.plan.sequences > 1:
        return min(steps, max(_MIN_STAGED_STEPS, _NEAREST_FLOATS // layout.records["chunk"].stride))
    floats = max(_MIN_CHUNK_FLOATS, _weights(layout) // 4)
    rows = min(_MAX_CHUNK_ROWS, floats // max(layout.records["chunk"].stride, 1))
    chunks = -(-steps // max(1, round(rows / slots)))
    return -(-steps // chunks)
