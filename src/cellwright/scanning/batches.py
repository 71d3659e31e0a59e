"""Makes one trace serve several batch sizes."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from cellwright.compiler.tracing import Form, Port, Request, Trace
from cellwright.compiler.tracing.prelude import BatchMultiple


class Span(NamedTuple):
    """The traces of a step at two batch sizes, and one that holds for every size between them.

    Beyond them it may not hold, even for a step that never asks for a size: consider `h[:20] = 0`.
    """

    smallest: Trace
    largest: Trace
    between: Trace

    def covers(self, request: Request) -> bool:
        trace, forms = self.between, (*request.inputs, *request.states)
        ports = *trace.inputs, *trace.states[: len(request.states)]
        if list(map(len, (form.shape for form in forms))) != list(map(len, (port.shape for port in ports))):
            return False
        pairs = list(zip(ports, forms, strict=True))
        sizes = [form.shape[port.axis.dim] // port.shape[port.axis.dim] for port, form in pairs if port.axis]
        batch = request.batch or next(iter(sizes), 0)
        in_range = self.smallest.batch <= batch <= self.largest.batch
        return in_range and all(_form_of(port, batch) == form for port, form in pairs)


def _form_of(port: Port, batch: int) -> Form:
    dim = port.axis.dim if port.axis else None
    return Form(tuple([size * batch if i == dim else size for i, size in enumerate(port.shape)]), port.dtype)


def extended(span: Span | None, trace: Trace) -> Span:
    """The span from `trace` to the far end of `span` if the step treats both alike; else of `trace` alone."""
    if span is not None:
        ends = (trace, span.largest) if trace.batch < span.smallest.batch else (span.smallest, trace)
        first, second = ((t.sizes_read, t.structure, t.scratch, t.failures, t.narrow_products) for t in ends)
        reads_values = any(each.values_read[1] for each in ends)
        if first == second and not reads_values and (both := for_both_batches(*ends)):
            return Span(*ends, both)
    return Span(trace, trace, trace)


def for_both_batches(first: Trace, second: Trace) -> Trace | None:
    """One trace for both, if they differ only in sizes of the prelude that are multiples of the batch's."""
    ports = [(each.inputs, each.states, each.outputs, each.noise) for each in (first, second)]
    if first.step is not second.step or ports[0] != ports[1] or first.reads_batch or second.reads_batch:
        return None

    ours, theirs = first.prelude, second.prelude

    def merged(one: Any, other: Any) -> Any:
        if isinstance(one, (tuple, list)) and type(one) is type(other):
            return [merged(*pair) for pair in zip(one, other, strict=True)]
        if repr(one) == repr(other):
            return one
        if isinstance(one, int) and not one % first.batch and one // first.batch * second.batch == other:
            return BatchMultiple(int(one) // first.batch)
        raise ValueError

    if ours.instructions.keys() != theirs.instructions.keys() or ours.results != theirs.results:
        return None
    try:
        instructions = {}
        for index, one in ours.instructions.items():
            other = theirs.instructions[index]
            if repr(one._replace(args=())) != repr(other._replace(args=())):
                return None
            instructions[index] = one._replace(args=tuple(merged(one.args, other.args)))
    except ValueError:
        return None
    return dataclasses.replace(first, prelude=dataclasses.replace(ours, instructions=instructions))
