"""Watches a step run once, and sends each ATen operation that it calls to the tape or to the graph.

After a blocker it carries on as well as it can, so that one trace finds them all.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing import decompositions, indexing, rules
from cellwright.compiler.tracing.blockers import (
    Blocker,
    Untraceable,
    blockers_of,
    mixes_rows,
    refusal,
    unsupported,
)
from cellwright.compiler.tracing.calls import Call, map_tensors, tensors_in
from cellwright.compiler.tracing.memory import Axis, Memory, Port, layout_of
from cellwright.compiler.tracing.prelude import NARROW_DTYPES, Literal
from cellwright.compiler.tracing.translate import translation_of
from cellwright.internals import storage_of

aten = torch.ops.aten
MAX_OPERATIONS, _MAX_AFTER_A_BLOCKER = 10_000, 1_000
_QUANTIFIERS = {"all": True, "_is_all_true": True, "any": False, "_is_any_true": False}
_VIEWS = frozenset({"_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes", "lift"})


class Abandoned(BaseException):
    """Ends a trace at once. A step's own `except Exception` does not stop it."""


class Noise(NamedTuple):
    """An extra input, drawn from PyTorch's generator before the kernel runs."""

    normal: bool  # else uniform on [0, 1)
    port: Port


def reads_value() -> Untraceable:
    reason = "it reads a tensor's value in Python, as `if`, `.item()`, `float()` and `print()` do"
    return refusal(reason, "Use `torch.where`, or return the value as an output.")


class Recorder(internals.TorchDispatchMode):
    """`choose` picks one of several readings, where data flow has yet to show which is right."""

    def __init__(
        self, memory: Memory, choose: Callable[[Sequence[Any]], Any], narrows: bool, saved: list[Tensor]
    ) -> None:
        super().__init__()
        self.saved = saved  # by autograd
        self.memory, self.tape, self.choose, self.narrows = memory, memory.tape, choose, narrows
        self.blockers: list[Blocker] = []
        self.noise: list[Noise] = []
        self.values_read: list[tuple[Tensor, Tensor]] = []  # tensors of the tape, and copies of them
        self.unknown: set[int] = set()  # storages that a blocker has left without meaning
        self.masks: dict[int, Tensor] = {}  # for each `x[mask]`, which is traced at the shape of x
        self.in_custom_backward = False
        self._detached_from: dict[int, Tensor] = {}  # within a custom backward, by the result's id
        self._just_made: Tensor | None = None
        self._claims: dict[int, tuple[bool, Node]] = {}  # `all()` and `any()`: the likely answer, and when
        self._depth, self._passive, self._budget, self.kept = 0, False, MAX_OPERATIONS, list[Any]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports torch._dynamo, which takes over a second

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the tracer's own work."""
        passive, profile = self._passive, sys.getprofile()
        if callable(profile):  # cProfile's is not, and could not be put back
            sys.setprofile(None)
        self._passive = True
        try:
            with internals.without_function_modes():
                yield
        finally:
            self._passive = passive
            if callable(profile):
                sys.setprofile(profile)

    def block(self, error: Exception, name: str = "") -> None:
        """Notes what the error says, at the line that the step has reached."""
        self._budget = min(self._budget, _MAX_AFTER_A_BLOCKER)
        for blocker in blockers_of(error):
            blocker = blocker.at(self._frames())
            blocker = blocker._replace(reason=f"`{name}`: {blocker.reason}") if name else blocker
            if blocker not in self.blockers:
                self.blockers.append(blocker)

    @staticmethod
    def _frames() -> Iterator[tuple[Any, int]]:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") == f"{__package__}.trace":
                return
            yield frame, line

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._passive:
            return func(*args, **kwargs or {})
        if self._depth:
            return self.record(Call(func, args, kwargs or {}))
        profile, call = sys.getprofile(), Call(func, args, kwargs or {})
        sys.setprofile(None)
        try:
            with internals.without_function_modes():
                return self._record_or_block(call)
        finally:
            sys.setprofile(profile)

    def _record_or_block(self, call: Call) -> Any:
        failures = len(self.memory.failures)
        try:
            if not self.unknown or self.unknown.isdisjoint(map(storage_of, call.tensors)):
                result = self.record(call)
                for index, (flag, blocker) in enumerate(self.memory.failures[failures:], failures):
                    self.memory.failures[index] = flag, blocker.at(self._frames())
                return result
            self._spend()
            if not call.schema.returns_tensors:
                raise reads_value()
            if not self._is_supported(call):
                raise unsupported()
        except Exception as error:
            name = call.func.overloadpacket.__name__
            self.block(error, name if call.schema.returns_tensors else "")
        return self._carry_on(call)

    def _spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            if not self.blockers:
                self.block(
                    refusal(f"it runs over {MAX_OPERATIONS:,} operations", "Vectorise its inner loops.")
                )
            raise Abandoned

    def _is_supported(self, call: Call) -> bool:
        special = (
            call.name in (*rules.FILLS, *_QUANTIFIERS, *_VIEWS, "index", "index_put") or call.func.is_view
        )
        random = call.name.removesuffix("_like") in decompositions.DRAWS
        return bool(special or random or translation_of(call) or decompositions.decomposition_of(call))

    def _carry_on(self, call: Call) -> Any:
        """A result of the right shape, without touching the user's tensors or any generator."""
        copies = {id(tensor): tensor.clone() for tensor in call.written}
        args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), (call.args, call.kwargs))
        kwargs.pop("generator", None)
        with torch.random.fork_rng(devices=[]):
            result = call.func(*args, **kwargs)
        result = call.written[0] if len(call.written) == 1 and isinstance(result, Tensor) else result
        self.kept.append(result)
        self.unknown.update(
            storage_of(t) for t in tensors_in(result) if self.memory.has_made(t) or not copies
        )
        return result

    def record(self, call: Call) -> Any:
        self._spend()
        memory, name = self.memory, call.name
        self.kept.append(call.tensors)
        just_made, self._just_made = self._just_made, None
        if (
            name == "detach" and call.args[0] is just_made
        ):  # PyTorch detaches what `zeros` and its like return
            self.tape.bind(alias := call.run(), self.tape.slot_of(just_made))
            return memory.adopt(alias)
        if name in ("to", "type_as"):  # within a decomposition; they may or may not copy
            with self:
                return call.func.decompose(*call.args, **call.kwargs)
        if name == "lift_fresh":
            self.tape.record(aten.alias.default, (Literal.of(call.args[0]),), {}, call.args[0])
            literal = call.args[0]
            is_number = literal.numel() == 1 and literal.dtype in (torch.float32, torch.bool)
            memory.note_made(literal, graph.constant(literal.item()) if is_number else None)
            return literal
        if self.in_custom_backward:
            self._recognise_saved(call.tensors)
        varying = [tensor for tensor in call.tensors if memory.varies(tensor)]
        if self._claims and (answer := self._use_claim(call)) is not NotImplemented:
            return answer
        if self.masks and any(id(tensor) in self.masks for tensor in call.tensors) and name != "index_put":
            return indexing.record_on_selection(self, call)
        if not call.schema.returns_tensors:
            return self._without_result(call, varying)
        if call.func.is_view or name in _VIEWS or torch.Tag.inplace_view in call.func.tags:
            return self._view(call, bool(varying))
        if torch.Tag.nondeterministic_seeded in call.func.tags and not decompositions.decomposition_of(call):
            return self.decompose(
                call, lambda: decompositions.draw(name, call.named, self._noise), named=True
            )
        if name in rules.FILLS and not call.written:
            return self._fill(call)
        if not varying:
            return self._on_tape(call)
        if name in _QUANTIFIERS and len(call.named) == 1:
            return self._claim(call)
        if name in ("index", "index_put", "_unsafe_index", "_index_put_impl"):
            return indexing.record_index(self, call)
        if translation := translation_of(call):
            return self._compute(call, translation)
        if decomposition := decompositions.decomposition_of(call):
            return self.decompose(call, decomposition)
        raise unsupported()

    def _recognise_saved(self, tensors: Sequence[Tensor]) -> None:
        """Autograd hands back new objects for the tensors that a custom function has saved.

        It may make them by `detach`, and then attach them again.
        """
        for tensor in tensors:
            if self.memory.varies(tensor):
                continue
            known = self._detached_from.pop(id(tensor), None) if tensor.requires_grad else None
            if id(tensor) not in self.tape.slots:
                alike = storage_of(tensor), layout_of(tensor)
                known = next(
                    (each for each in self.tape.kept if (storage_of(each), layout_of(each)) == alike), None
                )
            if known is not None:
                self.tape.bind(tensor, self.tape.slot_of(known))
                self.memory.note_view(tensor, known, not tensor.requires_grad)

    def read_value(self, tensor: Tensor) -> None:
        """The trace holds for as long as this tensor of the tape has the value that it has now."""
        if self.memory.varies(tensor) or storage_of(tensor) in self.unknown:
            raise reads_value()
        self.memory.protect(tensor, "a value that it has already read")
        self.values_read.append((tensor, tensor.detach().clone()))

    def _without_result(self, call: Call, varying: list[Tensor]) -> Any:
        if call.func.namespace == "prim":  # asks a fake tensor for its device or layout
            return call.run()
        if call.name == "_assert_async" and len(call.args) > 1:
            axis = self.memory.axis_of(varying)
            self.memory.require(rules.truth(self.memory.read(call.args[0], axis)), Blocker(call.args[-1]))
            return None
        if call.name == "_linalg_check_errors" and not varying:  # a compiled program could not read the value
            is_fine = self.tape.call(aten.all.default, self.tape.call(aten.eq.Scalar, call.args[0], 0))
            self.memory.require(self.memory.read(is_fine, None), Blocker("a matrix cannot be factorised"))
            return call.run()
        for tensor in call.tensors:
            self.read_value(tensor)
        return call.run()

    def _claim(self, call: Call) -> Tensor:
        """Steps check their values with `if not valid.all(): raise`. The trace takes it that all is well."""
        x, expected = call.args[0], _QUANTIFIERS[call.name]
        axis = self.memory.axis_of([x])
        flags, result = rules.truth(self.memory.read(x, axis)), torch.tensor(expected, device=x.device)
        holds = flags if expected else 1 - flags
        self._claims[storage_of(result)] = expected, holds
        self.kept.append(result)
        if axis is None:  # then it is an ordinary value too
            fails = graph.reduce("max", 1 - holds, holds.shape, range(len(holds.shape)))
            self.memory.assign(result, 1 - fails if expected else fails, None)
        return result

    def _use_claim(self, call: Call) -> Any:
        claimed = [tensor for tensor in call.tensors if storage_of(tensor) in self._claims]
        if not claimed:
            return NotImplemented
        expected, holds = self._claims[storage_of(claimed[0])]
        if call.name == "_assert_async" and expected:
            return self.memory.require(
                holds, Blocker(call.args[-1] if call.args[1:] else "an assertion fails")
            )
        if call.name in ("_local_scalar_dense", "is_nonzero"):
            self.memory.require(holds, reads_value().blockers[0])
            return expected
        if call.name in ("logical_not", "bitwise_not") and not self.memory.varies(claimed[0]):
            self.kept.append(result := call.run())
            self._claims[storage_of(result)] = not expected, holds
            return result
        if all(map(self.memory.varies, claimed)):
            return NotImplemented
        raise mixes_rows("Give `all` and `any` a dimension.")

    def _view(self, call: Call, varies: bool) -> Any:
        source, detaches = call.args[0], call.name == "detach" or not torch.is_grad_enabled()
        if call.written and not self.memory.has_made(source):
            raise refusal("it reshapes a parameter or buffer in place", "Use the form without `_`.")
        if not varies:
            if call.written:
                self.memory.note_write_on_tape(source)
            result = self.tape.record(call.func, call.args, call.kwargs, call.run(), torch.is_grad_enabled())
            if self.in_custom_backward and call.name == "detach":
                self._detached_from[id(result)] = source
        elif self._depth and call.name == "detach":  # below autograd, `requires_grad` does not show it
            return self._copy(source, detach=True)
        else:
            result = call.run()
        for view in tensors_in(result):
            if view.dtype != source.dtype:
                raise unsupported("a view as another dtype")
            if storage_of(view) != storage_of(source):  # `reshape` and its like, within a decomposition
                return self.decompose(call, call.func.decompose) if varies else self._made(result)
            if not varies and not call.written:
                self.memory.note_view(view, source, detaches)
        return result

    def _made(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            self.memory.note_made(tensor)
        return result

    def _copy(self, tensor: Tensor, detach: bool = False) -> Tensor:
        axis = self.memory.axis_of([tensor])
        node = self.memory.read(tensor, axis)
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return self.memory.assign(copy, graph.apply("detach", node) if detach else node, axis)

    def _fill(self, call: Call) -> Tensor:
        result, fixed = call.run(), rules.FILLS[call.name]
        value: Any = call.named.get("fill_value", call.named.get("s")) if fixed is None else fixed
        result.fill_(value)
        options = {"dtype": result.dtype, "device": result.device}
        self.tape.record(aten.full.default, (list(result.shape), value), options, result)
        is_exact = result.is_floating_point() or abs(value) < 2**24
        number = result.flatten()[0].item() if result.numel() and result.dtype not in NARROW_DTYPES else value
        plain = is_exact and result.numel() and not result.is_complex()
        self.memory.note_made(result, graph.constant(number, result.shape) if plain else None)
        self._just_made = result
        return result

    def _on_tape(self, call: Call) -> Any:
        memory = self.memory
        for tensor in call.written:
            memory.check_writable(tensor, value_varies=False)
            memory.note_write_on_tape(tensor)
        if call.name == "repeat":
            return self.decompose(call, decompositions.DECOMPOSITIONS["repeat"])
        if torch.Tag.dynamic_output_shape in call.func.tags:
            by_position = call.name == "index" and all(t.dtype != torch.bool for t in call.tensors[1:])
            for tensor in () if by_position else call.tensors[call.name in ("index", "masked_select") :]:
                self.read_value(tensor)
        result, differentiable = call.run(), torch.is_grad_enabled()
        if call.name == "_to_copy" and differentiable and self._only_narrows(call.args[0], result):
            self.tape.bind(result, self.tape.slot_of(call.args[0]))  # the prelude computes in float32 anyway
            memory.protect(self._made(result), "a copy of a weight")
            return result
        for tensor in tensors_in(result):
            if tensor.dtype in NARROW_DTYPES:
                self.check_dtype(tensor)
        self.tape.record(call.func, call.args, call.kwargs, result, differentiable)
        if call.written:
            return result
        uniform = None
        if (
            call.name in rules.ELEMENTWISE
            and any(map(memory.is_uniform, call.tensors))
            and self._is_float(call, result)
        ):
            with contextlib.suppress(Untraceable):
                uniform = translation_of(call)(memory, call, result)[0][0]  # type: ignore[misc]
                uniform = uniform if differentiable else graph.apply("detach", uniform)
        for tensor in tensors_in(result):
            memory.note_made(tensor, uniform)
        return result

    def _only_narrows(self, source: Tensor, copy: Tensor) -> bool:
        floats = {source.dtype, copy.dtype} <= {torch.float32, *NARROW_DTYPES}
        same_layout = source.device == copy.device and source.stride() == copy.stride()
        return self.narrows and floats and same_layout and not self.memory.is_uniform(source)

    def _is_float(self, call: Call, result: Any) -> bool:
        """Whether a kernel could do the operation as exactly as the prelude, and it repeats values."""
        if not isinstance(result, Tensor) or not result.numel() or call.name == "where":
            return False
        kinds = torch.float32, torch.bool, *NARROW_DTYPES
        repeating = all(self.memory.is_uniform(t) or t.numel() < result.numel() for t in call.tensors)
        return repeating and all(tensor.dtype in kinds for tensor in (*call.tensors, result))

    def check_dtype(self, tensor: Tensor) -> None:
        if tensor.dtype in NARROW_DTYPES and not self.narrows:
            raise refusal(f"it rounds to {tensor.dtype}", "Use `torch.autocast` around the whole scan.")
        if tensor.is_complex() or (
            tensor.is_floating_point() and tensor.dtype not in (torch.float32, *NARROW_DTYPES)
        ):
            raise refusal(f"it computes in {tensor.dtype}", "Use float32.")

    def _compute(self, call: Call, translation: Any) -> Any:
        memory = self.memory
        for tensor in call.written:
            memory.check_writable(tensor, value_varies=True)
        # Only the results' shapes matter, and a stand-in must not make an index or a division fail.
        harmless = {
            id(t): torch.ones_like(t)
            if "div" in call.name or call.name in ("fmod", "remainder")
            else torch.zeros_like(t)
            for t in call.tensors
            if not t.is_floating_point() or any(t is w for w in call.written)
        }
        args, kwargs = map_tensors(lambda tensor: harmless.get(id(tensor), tensor), (call.args, call.kwargs))
        results = tensors_in(outcome := call.func(*args, **kwargs))
        self.check_dtype(results[0])
        if not results[0].numel() or any(not tensor.numel() for tensor in call.tensors if call.name != "cat"):
            raise unsupported("an empty tensor")
        nodes, axis = translation(memory, call, results[0])
        if call.written:
            return self._write(call.written[0], nodes[0], axis, call.tensors)
        for index, result in enumerate(results):
            if index < len(nodes):
                node = graph.reshape(nodes[index], memory.one_sequence(result.shape, axis))
                memory.assign(result, node if torch.is_grad_enabled() else graph.apply("detach", node), axis)
            else:  # statistics that only PyTorch's own backward pass reads
                self.kept.append(result)
                self.unknown.add(storage_of(result))
        return outcome

    def _write(self, target: Tensor, node: Node, axis: Axis | None, sources: Sequence[Tensor]) -> Tensor:
        memory = self.memory
        node = graph.reshape(node, memory.one_sequence(target.shape, axis))
        is_recorded = torch.is_grad_enabled() and (
            target.requires_grad or not memory.owner_requires_grad(target)
        )
        if not is_recorded and not self._depth:
            if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
                raise refusal("it overwrites a tensor that it has detached", "Clone it first.")
            if storage_of(target) in map(storage_of, self.saved):
                raise refusal("it changes a value that the backward pass needs", "Clone it first.")
            with self._below_autograd():
                node = rules.unrecorded_write(memory.read(target, axis), node)
        memory.write(target, node, axis)
        return target

    @contextlib.contextmanager
    def _below_autograd(self) -> Iterator[None]:
        trusted, self.memory.trusts_autograd = self.memory.trusts_autograd, False
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.memory.trusts_autograd = trusted

    def decompose(self, call: Call, function: Callable[..., Any], named: bool = False) -> Any:
        """Records `function` in place of the call. Unless `named`, it takes the call's arguments."""
        memory, target = self.memory, next(iter(call.written), None)
        if call.name == "rrelu_with_noise" and len(call.written) == 1:
            target = None
        if target is not None:
            memory.check_writable(target, value_varies=True)

        def as_autograd_sees_it(tensor: Tensor) -> Tensor:
            cut = memory.trusts_autograd and tensor.is_floating_point() and not tensor.requires_grad
            return self._copy(tensor) if cut and memory.varies(tensor) else tensor

        args, kwargs = map_tensors(as_autograd_sees_it, (call.args, call.kwargs))
        kwargs.pop("out", None)
        with self._below_autograd(), self:
            result = function() if named else function(*args, **kwargs)
            if result is NotImplemented:
                raise unsupported()
            given = set(map(storage_of, call.tensors))
            # A result must fill a storage of its own, as that of the real operation would.
            fresh = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
            result = map_tensors(
                lambda t: fresh(t) if memory.varies(t) or storage_of(t) in given else t,
                tuple(result) if isinstance(result, tuple) else result,
            )
        if target is None:
            return result
        axis = memory.axis_of([result], target.dim())
        with self._below_autograd():
            node = memory.read(result, axis, target.shape)
        return self._write(target, node, axis, call.tensors)

    def _noise(self, normal: bool, like: Tensor) -> Tensor:
        memory = self.memory
        with self.suspended():
            axis = memory.axis_of([like])
            if axis is None and memory.batch > 1:
                axis = self.choose([*batch_axes(like.shape, memory.batch, factors=True), None])
            port = Port(memory.one_sequence(like.shape, axis), axis, torch.float32)
            self.noise.append(Noise(normal, port))
            stand_in = torch.full(like.shape, 0.5, dtype=torch.float32, device=like.device)
            return memory.assign(stand_in, memory.extra_input(port, port.shape), axis)


def batch_axes(shape: Sequence[int], batch: int, factors: bool = False) -> list[Axis]:
    """The dimensions that could be the batch, the likeliest first."""
    exact = [Axis(dim) for dim, size in enumerate(shape) if size == batch]
    merged = [Axis(dim, size // batch) for dim, size in enumerate(shape) if size > batch and not size % batch]
    return exact + merged[:1] * factors
