"""Traces a step by running it on stand-ins of the call's own shapes and dtypes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler import graph
from cellwright.compiler.fusion import push_views
from cellwright.compiler.graph import Node
from cellwright.compiler.step import Step, parse
from cellwright.compiler.tracing.blockers import Blocker, Untraceable, blockers_of, refusal
from cellwright.compiler.tracing.fingerprint import Scope
from cellwright.compiler.tracing.functions import FunctionGuard
from cellwright.compiler.tracing.memory import Axis, Memory, Port
from cellwright.compiler.tracing.prelude import NARROW_DTYPES, Prelude
from cellwright.compiler.tracing.products import arrange_products
from cellwright.compiler.tracing.profiler import Profiler
from cellwright.compiler.tracing.recorder import Abandoned, Noise, Recorder, batch_axes
from cellwright.compiler.tracing.side_effects import Change, Watch, is_unchanged
from cellwright.compiler.views import Shape, squeezed

MAX_NODES = 4_000  # compiling takes about a millisecond for each
_MAX_READINGS = 32

_within_a_step = contextvars.ContextVar("within_a_step", default=False)
is_within_a_step = _within_a_step.get


class Form(NamedTuple):
    shape: Shape
    dtype: torch.dtype


class Request(NamedTuple):
    """What a trace depends on besides the step. Without inputs, the batch size may be left to be found."""

    inputs: tuple[Form, ...]  # at one step
    states: tuple[Form, ...]
    batch: int | None
    device: torch.device
    autocast: torch.dtype | None


class Scratch(NamedTuple):
    """An attribute that is written before it is read. It ends as a further state does, or as `value`."""

    owner: Any
    group: int
    name: str
    state: int | None
    value: Any = None


@dataclass(frozen=True)
class Trace:
    """The step's inputs are the call's, the noise, then the fixed ones. Its states are the call's, the
    scratch attributes', and if anything can fail, the number from 1 of the failure that has occurred.

    The prelude gives the fixed inputs, then the operands.
    """

    step: Step
    prelude: Prelude
    sources: list[Tensor]
    batch: int
    inputs: tuple[Port, ...]
    states: tuple[Port, ...]
    outputs: tuple[Port, ...]
    structure: Any  # of the outputs
    noise: tuple[Noise, ...]
    scratch: tuple[Scratch, ...]
    failures: tuple[Blocker, ...]
    narrow_products: torch.dtype | None  # only if all are
    values_read: tuple[Prelude, list[Tensor]]  # it holds while this prelude gives these
    narrows: bool = False  # whether anything is in narrow floats
    has_opaque_function: bool = False  # a custom or scripted one, whose arguments no function mode sees
    asks_settings: bool = False  # of PyTorch, which no fingerprint covers
    reads_batch: bool = False
    sizes_read: tuple = ()  # every shape, stride and count of elements that PyTorch told the step
    # Where the step mixes the batch's rows, if it does. The whole batch is then the kernel's one sequence.
    mixing: tuple[Blocker, ...] = ()


# (inputs, states) -> (outputs, new states, the outputs' structure)
StepFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor], Any]]


@contextlib.contextmanager
def within_a_step() -> Iterator[list[Tensor]]:
    """Sets aside what the caller has switched on. A scan within the block runs as a plain loop.

    Gives the tensors that autograd saves, which last only as long as the block.
    """
    token, saved = _within_a_step.set(True), list[Tensor]()

    def save(tensor: Tensor) -> int:
        saved.append(tensor)  # kept by its own graph, an output would never be freed
        return len(saved) - 1

    try:
        with (
            internals.without_dispatch_modes(),
            internals.without_function_subclasses(),
            torch.inference_mode(False),
            torch.autograd.graph.saved_tensors_hooks(save, saved.__getitem__),
        ):
            yield saved
    finally:
        saved.clear()
        _within_a_step.reset(token)


def trace(
    step: StepFunction,
    root: object,
    scope: Scope,
    request: Request,
    substitute: Callable[[Tensor], Tensor] | None = None,
    marks_batch: bool = False,
) -> tuple[Trace | tuple[Blocker, ...], Scope]:
    """The trace or its blockers, and the scope with all the code that ran. `step` reads only from `root`."""
    tracer = _Tracer(step, root, scope, request, substitute, marks_batch)
    wants_grad, kind = torch.is_grad_enabled(), request.device.type
    with (
        within_a_step() as tracer.saved,
        torch.autocast(kind, request.autocast, enabled=request.autocast is not None, cache_enabled=False),
        torch.jit.optimized_execution(False),  # or TorchScript would fuse operations out of our sight
    ):
        with torch.enable_grad():
            found = tracer.try_each_reading()
        if tracer.asks_grad_mode and not wants_grad:
            with torch.no_grad():
                found = tracer.try_each_reading()
    return found, tracer.scope


class _Tracer:
    def __init__(
        self,
        step: StepFunction,
        root: object,
        scope: Scope,
        request: Request,
        substitute: Callable[[Tensor], Tensor] | None,
        marks_batch: bool,
    ) -> None:
        self.step, self.root, self.scope, self.request = step, root, scope, request
        self.substitute, self.marks_batch, self.asks_grad_mode = substitute, marks_batch, False
        self.choices: list[list[int]] = []  # for each, the option to take and the number of options
        self.chosen = 0
        self.saved: list[Tensor] = []

    def choose(self, options: Sequence[Any]) -> Any:
        if self.chosen == len(self.choices):
            self.choices.append([0, len(options)])
        self.chosen += 1
        return options[self.choices[self.chosen - 1][0] % len(options)]

    def try_each_reading(self) -> Trace | tuple[Blocker, ...]:
        """Where several axes have the batch's size, the right one is that by which no rows get mixed."""
        self.choices, first = [], None
        for _ in range(_MAX_READINGS):
            try:
                return self._with_side_effects_undone()
            except Untraceable as error:
                if not any(blocker.mixes_rows for blocker in error.blockers):
                    return error.blockers if first is None or len(error.blockers) <= len(first) else first
                first = first or error.blockers
            while self.choices and self.choices[-1][0] + 1 == self.choices[-1][1]:
                self.choices.pop()
            if not self.choices:
                break
            self.choices[-1][0] += 1
        assert first is not None
        request, self.request, self.choices = self.request, self.request._replace(batch=1), []
        try:
            return replace(self._with_side_effects_undone(), mixing=first)
        except Untraceable as error:
            return error.blockers
        finally:
            self.request = request

    def _with_side_effects_undone(self) -> Trace:
        watch = Watch()
        try:
            first, changes, memory = self._run(watch, {})
            if not changes:
                return first
            # Scratch is written before it is read, so a second step does not notice what the first has left.
            second, again, _ = self._run(watch, {change.name: change for change in changes})
            carried = [change for change in changes if any(change.new is tensor for tensor in second.sources)]
            for old, new in zip(changes, again, strict=False):
                carried += [] if isinstance(old.new, Tensor) or is_unchanged(old.new, new.new) else [old]
            stale = any(map(memory.has_made, second.sources))
            if carried or stale or second.step is not first.step or len(again) != len(changes):
                raise Untraceable(*map(watch.blocker, carried or changes))
            return first
        finally:
            for change in watch.changes():
                change.undo()

    def _run(self, watch: Watch, earlier: Mapping[str, Change]) -> tuple[Trace, list[Change], Memory]:
        request, self.chosen = self.request, 0
        batch = request.batch or self.choose([*dict.fromkeys(request.states[0].shape), 1])
        memory = Memory(batch, max(len(request.inputs), 1))
        narrows = request.autocast is not None or any(
            form.dtype in NARROW_DTYPES for form in (*request.inputs, *request.states)
        )
        recorder = Recorder(memory, self.choose, narrows, self.saved)
        guard = FunctionGuard(recorder, self.substitute, self.marks_batch)
        profiler = Profiler(self.root, self.scope, recorder, watch, guard.substituted)
        first = Axis(0) if batch > 1 else None
        inputs = tuple(
            Port(memory.one_sequence(shape, first), first, dtype) for shape, dtype in request.inputs
        )
        states = [self._state_port(memory, form) for form in request.states]
        x = [self._stand_in(memory, "input", *each) for each in enumerate(inputs)]
        previous = [self._stand_in(memory, "state", *each) for each in enumerate(states)]
        try:
            profiler.include_reach()
            with guard, recorder, profiler.watching():
                results = self.step(x, previous)
        except Abandoned:
            pass
        except Exception as error:
            if not recorder.blockers:  # otherwise it may only follow from those
                recorder.blockers += blockers_of(error)
        self.scope, self.asks_grad_mode = profiler.scope, self.asks_grad_mode or profiler.asks_grad_mode
        changes = watch.changes()
        lasting = [change for change in changes if not _may_be_scratch(change)]
        if recorder.blockers or lasting:
            raise Untraceable(*recorder.blockers, *map(watch.blocker, lasting))
        try:
            with recorder.suspended():
                traced = _assembled(recorder, inputs, states, guard.substituted(tuple(results)), changes)
        except Exception as error:
            raise Untraceable(
                *(map(watch.blocker, earlier.values()) if earlier else blockers_of(error))
            ) from error
        traced = replace(
            traced,
            narrows=narrows,
            has_opaque_function=profiler.has_opaque_function,
            asks_settings=profiler.asks_settings or profiler.asks_grad_mode,
            reads_batch=guard.reads_batch,
            sizes_read=tuple(guard.sizes_read),
        )
        return traced, changes, memory

    def _state_port(self, memory: Memory, form: Form) -> Port:
        axis = self.choose([*batch_axes(form.shape, memory.batch), None]) if memory.batch > 1 else None
        return Port(memory.one_sequence(form.shape, axis), axis, form.dtype)

    def _stand_in(self, memory: Memory, kind: str, index: int, port: Port) -> Tensor:
        shape = [
            size * memory.batch if port.axis == (dim, 1) else size for dim, size in enumerate(port.shape)
        ]
        tensor = torch.full(shape, 0.5, dtype=port.dtype, device=self.request.device)
        if tensor.is_floating_point():
            tensor = tensor.requires_grad_().clone()
        if kind == "input":
            memory.protect(tensor, "its input")
        return memory.assign(tensor, memory.exact(graph.leaf(kind, index, port.shape), port.dtype), port.axis)


def _may_be_scratch(change: Change) -> bool:
    return change.group is not None and isinstance(change.new, (Tensor, int, float, str, type(None)))


def _result(recorder: Recorder, tensor: Tensor, state: Port | None = None) -> tuple[Node, Port]:
    memory = recorder.memory
    if internals.storage_of(tensor) in recorder.unknown or id(tensor) in recorder.masks:
        raise refusal("it returns a value that cannot be computed in a kernel", "Return another.")
    recorder.check_dtype(tensor)
    if state and (
        tensor.dtype != state.dtype and not (tensor.is_floating_point() and state.dtype.is_floating_point)
    ):
        raise refusal(
            f"it is given a state of {state.dtype} and returns {tensor.dtype}", "Start from the latter."
        )
    axis = state.axis if state else memory.axis_of([tensor])
    if not (state or axis or memory.varies(tensor)) and memory.batch > 1:
        axis = next(iter(batch_axes(tensor.shape, memory.batch)), None)
    shape = memory.one_sequence(tensor.shape, axis)
    # Under autocast, results are float32, as states are from one step to the next.
    dtype = (
        torch.float32
        if tensor.dtype in NARROW_DTYPES and torch.is_autocast_enabled(tensor.device.type)
        else tensor.dtype
    )
    return graph.reshape(memory.read(tensor, axis), shape), Port(shape, axis, dtype)


def _assembled(
    recorder: Recorder, inputs: tuple[Port, ...], states: list[Port], results: tuple, changes: list[Change]
) -> Trace:
    memory, tape = recorder.memory, recorder.tape
    returned, new, structure = results
    updates = [_result(recorder, tensor, port)[0] for tensor, port in zip(new, states, strict=True)]
    outputs = [_result(recorder, tensor) for tensor in returned]
    scratch = []
    for owner, group, name, value, _ in changes:
        assert group is not None
        if isinstance(value, Tensor):
            node, port = _result(recorder, value)
            scratch.append(Scratch(owner, group, name, len(states)))
            updates.append(node)
            states.append(port)
        else:
            scratch.append(Scratch(owner, group, name, None, value))
    failures = dict(reversed(memory.failures))
    if failures:
        failed = graph.leaf("state", len(updates), ())
        for number, flag in enumerate(failures, 1):
            failed = graph.where(flag, number, failed)
        updates.append(graph.apply("detach", failed))

    roots, operands = arrange_products(updates, [node for node, _ in outputs], memory.operands, tape)
    roots, shapes, fixed = _in_order_of_inputs(memory, inputs, push_views(roots))
    if len(graph.ordered(roots)) > MAX_NODES:
        raise refusal(f"it comes to over {MAX_NODES:,} operations", "Vectorise its inner loops.")
    step = Step(
        shapes,
        tuple(tuple(operand.shape) for operand in operands),
        roots[: len(updates)],
        roots[len(updates) :],
        tuple(range(len(shapes) - len(fixed), len(shapes))),
    )

    def with_axes(ports: Sequence[Port]) -> tuple[Port, ...]:
        """A batch of one needs no axis in a trace. Any of size one serves its callers."""
        lone = memory.batch == 1
        return tuple(p._replace(axis=Axis(p.shape.index(1))) if lone and 1 in p.shape else p for p in ports)

    dtypes = memory.product_dtypes
    narrow = next(iter(dtypes)) if len(dtypes) == 1 and torch.float32 not in dtypes else None
    read = (
        tape.finish([tensor for tensor, _ in recorder.values_read]),
        [copy for _, copy in recorder.values_read],
    )
    return Trace(
        step=parse(step.text),
        prelude=tape.finish([*fixed, *operands]),
        sources=tape.sources,
        batch=memory.batch,
        inputs=with_axes(inputs),
        states=with_axes(states),
        outputs=with_axes([port for _, port in outputs]),
        structure=structure,
        noise=tuple(Noise(normal, *with_axes([port])) for normal, port in recorder.noise),
        scratch=tuple(scratch),
        failures=tuple(failures.values()),
        narrow_products=narrow,
        values_read=read,
    )


def _in_order_of_inputs(
    memory: Memory, inputs: tuple[Port, ...], roots: tuple[Node, ...]
) -> tuple[tuple[Node, ...], tuple[Shape, ...], list[Tensor]]:
    """Numbers the noise, then the fixed inputs that are used. Gives all shapes, and the fixed inputs."""
    inputs = inputs or (Port((), None, torch.float32),)  # something must count the steps
    extra = dict(enumerate(memory.extra_inputs, len(inputs)))
    shapes = {
        index: squeezed(port.shape)
        for index, port in (dict(enumerate(inputs)) | extra).items()
        if isinstance(port, Port)
    }
    fixed = {n.attr: n.shape for n in graph.ordered(roots) if n.op == "input" and n.attr not in shapes}
    number = {index: position for position, index in enumerate(shapes | fixed)}
    roots = graph.rewrite(
        roots, lambda n, _: graph.leaf("input", number[n.attr], n.shape) if n.op == "input" else None
    )
    return roots, tuple((shapes | fixed).values()), [extra[index] for index in fixed]  # type: ignore[misc]
