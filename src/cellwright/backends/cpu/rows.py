"""The function that runs one stage's tasks on some rows of a step, and how it finds its arguments."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from llvmlite import ir

from cellwright.backends.cpu.builder import Function, Int, Pointer
from cellwright.backends.cpu.layout import Header
from cellwright.backends.cpu.lowering import Address, Nest, Program, TableEntry, mapped
from cellwright.backends.cpu.products import LINE
from cellwright.backends.cpu.sweeps import Locate, emit_task, part_of

_STEPS_AHEAD, _MAX_PREFETCHED_FLOATS = 2, 1024  # of each row


class Rows(NamedTuple):
    """The first of some consecutive rows, in each record."""

    state: Pointer
    step: Pointer
    chunk: Pointer
    saved: Pointer


class Strided(NamedTuple):
    """One of the caller's tensors."""

    start: Pointer
    outer_stride: Int
    inner_stride: Int


class Crew(NamedTuple):
    """Each member takes every so-many-th slot. With more than one of `sharers`, there are too few slots for
    that: all members go through every row, and share its large sweeps.
    """

    counter: Pointer  # of their barrier
    member: Int
    members: Int
    sharers: Int


def word_of(program: Program, kind: str, index: int) -> int:
    """Where a tensor's address is among the arguments."""
    return len(Header._fields) + 3 * (dict(program.first_tensor)[kind] + index)


def tensor_at(arguments: Pointer, program: Program, kind: str, index: int) -> Strided:
    word = word_of(program, kind, index)
    return Strided(arguments.pointer_at(word), arguments.index_at(word + 1), arguments.index_at(word + 2))


def with_sizes(tree: Any, arguments: Pointer) -> Any:
    table = arguments.pointer_at(Header._fields.index("sizes"))
    return mapped(tree, TableEntry, lambda entry: table.index_at(entry.position))


def has_shared_sweeps(tasks: tuple) -> bool:
    return any(isinstance(task, Nest) and task.is_shared for task in tasks)


def emit_tasks(module: ir.Module, program: Program, tasks: tuple, lanes: int) -> str:
    """Names a function of the arguments, the order, `Rows`, a `Crew`, the step's position and its slots."""
    name = f"tasks{len(module.globals)}"
    with Function(module, name, "pppppppiiiii", private=True) as code:
        arguments, order, *rest, position, slots = code.args
        firsts, crew = Rows(*rest[:4]), Crew(*rest[4:])
        tasks, strides = with_sizes((tasks, program.strides), arguments)
        shares = crew.sharers > 1
        with code.loop(shares.select(0, crew.member), slots, shares.select(1, crew.members)) as slot:
            row = Rows(*(start + slot * stride for start, stride in zip(firsts, strides, strict=True)))
            sequence, streamed = order.index_at(slot), set[tuple[str, int]]()

            def locate(address: Address) -> Pointer:
                space, index, offset = address
                if space in row._fields:
                    return getattr(row, space) + offset
                start, step_stride, sequence_stride = tensor_at(arguments, program, space, index)
                if space == "parameter":
                    return start + offset
                streamed.add((space, index))
                return start + (position * step_stride + sequence * sequence_stride + offset)

            _emit_row(code, tasks, locate, crew, slot, lanes)
            for space, index in sorted(streamed):
                tensor = tensor_at(arguments, program, space, index)
                _prefetch_later_row(code, tensor, position, sequence, arguments, space == "output")
    return name


def _emit_row(code: Function, tasks: tuple, locate: Locate, crew: Crew, slot: Int, lanes: int) -> None:
    shares, has_waited = crew.sharers > 1, False
    for task in tasks:
        if is_shared := has_shared_sweeps((task,)):
            if not has_waited:
                code.call("barrier", crew.counter, crew.sharers)
            emit_task(
                code, part_of(code, task, shares.select(crew.member, 0), crew.sharers, lanes), locate, lanes
            )
            code.call("barrier", crew.counter, crew.sharers)
        else:
            is_owner = ~shares | slot.equals(crew.member)
            with code.when(is_owner) if has_shared_sweeps(tasks) else contextlib.nullcontext():
                emit_task(code, task, locate, lanes)
        has_waited = is_shared


def _prefetch_later_row(
    code: Function, tensor: Strided, position: Int, sequence: Int, arguments: Pointer, to_write: bool
) -> None:
    """The processor does not foresee rows that lie a whole batch apart, least of all going backwards."""
    start, step_stride, sequence_stride = tensor
    reverse = arguments.index_at(Header._fields.index("reverse")) > 0
    later = reverse.select(position - _STEPS_AHEAD, position + _STEPS_AHEAD)
    start += later * step_stride + sequence * sequence_stride
    floats = sequence_stride.at_most(step_stride).at_most(_MAX_PREFETCHED_FLOATS)
    with code.loop(0, sequence_stride.equals(step_stride).select(0, floats), LINE) as unit:
        (start + unit).prefetch(to_write)
