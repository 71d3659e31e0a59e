"""Watches the Python that a step runs: which code it is, what it calls, and its custom autograd functions."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler import graph
from cellwright.compiler.tracing.blockers import Untraceable, is_library, is_users, mixes_rows, refusal
from cellwright.compiler.tracing.calls import tensors_in
from cellwright.compiler.tracing.fingerprint import Fingerprint, Scope
from cellwright.compiler.tracing.native_apply import NativeApply
from cellwright.compiler.tracing.recorder import Abandoned, Recorder
from cellwright.compiler.tracing.side_effects import Watch

_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)  # None where it is native code
# Their functions may give another result at each step, or act on the world.
_IMPURE = frozenset(
    {"time", "datetime", "posix", "nt", "io", "pathlib", "socket", "subprocess", "secrets", "uuid", "mmap"}
    | {"queue", "select", "shutil", "tempfile", "sqlite3", "ctypes", "urllib", "resource"}
)
_SEEDING = frozenset({"manual_seed", "seed", "set_rng_state", "set_state"})
_SCRIPTED = torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.ScriptMethod
_MODES = frozenset({"is_grad_enabled", "is_inference_mode_enabled"})
_WATCHED_LIBRARIES = ("torch.nn.modules.", "torch.nn.functional", "cellwright.cells")


class Profiler:
    """Grows the scope as new code runs, and shows `watch` what that code can reach, before it does."""

    def __init__(
        self, step: object, scope: Scope, recorder: Recorder, watch: Watch, substituted: Callable
    ) -> None:
        self.substituted = substituted
        self.step, self.scope, self.recorder, self.watch = step, scope, recorder, watch
        self.asks_grad_mode = self.asks_settings = self.has_opaque_function = False
        self._scripted: dict[int, Any] = {}
        self._seen: set[Any] = set()
        self._importing: FrameType | None = None
        self._native_apply = None if _APPLY else NativeApply(substituted)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        other, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # finalisers would pass for the step's own code
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(other if callable(other) else None)
            if other is not None and not callable(other):  # cProfile's
                other.enable()
            if collects:
                gc.enable()
            for scripted in self._scripted.values():  # or it would keep the unfused plan of the trace
                internals.forget_plans(scripted)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if self._native_apply and (ended := self._native_apply.ended_by(frame, event, arg)):
            with self.recorder.suspended():
                result = ended.result()
            self._applied(ended.function, ended.args, result)
        try:
            if self._importing:
                self._importing = None if event == "return" and frame is self._importing else self._importing
            elif event == "call":
                if code is internals.MODULE_CALL:
                    self._check_hooks(frame.f_locals["self"])
                elif code is _APPLY:  # no function mode sees a custom function's arguments
                    frame.f_locals["args"] = self.substituted(frame.f_locals["args"])
                elif code.co_name == "_find_and_load":
                    self._importing = frame
                elif code not in self._seen:
                    self._enter(frame)
            elif event == "c_call" and is_users(frame):
                self._check_native(arg)
            elif event == "return" and code is _APPLY and arg is not None:
                self._applied(frame.f_locals["cls"], frame.f_locals["args"], arg)
        except Exception as error:
            with self.recorder.suspended():
                self.recorder.block(error)
            raise Abandoned from None  # what was about to run must not

    def _applied(self, function: Any, args: tuple, result: Any) -> None:
        self.has_opaque_function = True
        try:
            sys.call_tracing(self._custom_function, (function, args, result))
        except Exception as error:
            with self.recorder.suspended():
                self.recorder.block(error)
            self.recorder.unknown.update(map(internals.storage_of, tensors_in(result)))

    def _check_hooks(self, module: torch.nn.Module) -> None:
        if internals.has_hooks(module):
            reason = f"{type(module).__name__} has hooks, which must run at every step"
            raise refusal(reason, "Remove them, or output what they look at.")

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module is not None and is_library(module):
            if module == "torch.random" or (frame.f_back and is_users(frame.f_back)):
                self._check_purity(module, code.co_name)
            if not module.startswith(_WATCHED_LIBRARIES) or module.endswith(".module"):
                return
        self._seen.add(code)
        if code not in self.scope.codes:
            self.scope = self.scope.with_code(code, frame.f_globals)
            if not is_library(module):
                with self.recorder.suspended():
                    self.include_reach()

    def include_reach(self) -> None:
        fingerprint = Fingerprint(self.step, self.scope)
        if fingerprint.blockers:
            raise Untraceable(*fingerprint.blockers)
        self.watch.include(fingerprint)
        for each in fingerprint.objects:
            if issubclass(type(each), _SCRIPTED) and id(each) not in self._scripted:
                self.has_opaque_function = True
                internals.forget_plans(self._scripted.setdefault(id(each), each))

    def _check_native(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, (Tensor, torch.autograd.function.FunctionMeta)):
            return
        module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
        self._check_purity(module, name)
        if not is_library(module) and not (
            owner is not None and hasattr(owner, "__dict__") and not function.__module__
        ):
            raise refusal(
                f"`{name}`: it calls an extension, which may keep state", "Call it before the scan."
            )
        if module.startswith("torch"):
            self.asks_grad_mode |= name in _MODES
            is_setting = name.startswith(("get_", "_get_")) or name.endswith("_enabled")
            self.asks_settings |= is_setting and "autocast" not in name

    def _check_purity(self, module: str, name: str) -> None:
        package = module.partition(".")[0].lstrip("_")
        if package in _IMPURE or (package == "builtins" and name in ("print", "open", "input", "breakpoint")):
            raise refusal(
                f"`{name}`: it must be called anew at every step", "Pass what it gives as an input."
            )
        if package == "torch" and name in _SEEDING:
            raise refusal(f"`{name}`: it seeds a generator", "Seed it before the scan.")

    def _custom_function(self, function: Any, args: tuple, result: Any) -> None:
        """Its forward pass has been traced without gradients. Each result now gets its traced backward."""
        recorder, memory = self.recorder, self.recorder.memory
        with recorder.suspended():
            results, given = tensors_in(result), tensors_in(args)
            context = next((each.grad_fn for each in results if each.grad_fn is not None), None)
            if context is None or recorder.blockers:
                return
            if any(each is argument for each in results for argument in given):
                raise refusal(f"{function.__name__} overwrites its argument", "Return a new tensor.")
            varies = any(map(memory.varies, [*given, *results]))
            # Its backward pass would run once for all steps, or for each sequence apart.
            is_shared = not varies or (memory.batch > 1 and not memory.axis_of([*given, *results]))
            if is_shared and not _is_additive(function, context, results):
                reason = f"{function.__name__} is given no input or state, and its backward is not linear"
                raise (
                    mixes_rows()
                    if varies
                    else refusal(reason, "Apply it before the scan, if once is enough.")
                )
            if not varies:
                memory.tape.record(function.apply, args, {}, result)
                for each in results:
                    memory.note_made(each)
                return
            differentiable = [each for each in results if each.requires_grad]
        replaced = [self._with_gradient(function, context, args, results, each) for each in differentiable]
        with recorder.suspended():
            for tensor, (node, axis) in zip(differentiable, replaced, strict=True):
                recorder.kept.append(old := tensor.detach())  # or a new storage could take its id
                tensor.data = old.clone(memory_format=torch.contiguous_format)  # it may be a view
                memory.assign(tensor, node, axis)

    def _with_gradient(
        self, function: Any, context: Any, args: tuple, results: list[Tensor], result: Tensor
    ) -> Any:
        recorder, memory = self.recorder, self.recorder.memory
        with recorder.suspended():
            axis = memory.axis_of([result, *tensors_in(args)], result.dim())
            value = memory.read(result, axis)
            seed = memory.assign(
                result.new_ones(result.shape).requires_grad_().clone(), graph.cotangent(value), axis
            )
        backward = _backward_of(function)
        recorder.in_custom_backward = True
        try:
            # With gradients, for second derivatives; but not under a wrapper such as `once_differentiable`.
            with memory.unchanged(), torch.set_grad_enabled(not hasattr(backward, "__wrapped__")):
                gradients = backward(
                    context, *(seed if r is result else torch.zeros_like(r) for r in results)
                )
                gradients = [each if each is None else each.clone() for each in _as_tuple(gradients)]
        finally:
            recorder.in_custom_backward = False
        pairs = []
        with recorder.suspended():
            for argument, gradient in zip(args, gradients, strict=False):
                if isinstance(argument, Tensor) and argument.requires_grad and gradient is not None:
                    if internals.storage_of(gradient) in recorder.unknown:
                        raise Untraceable()
                    own = memory.axis_of([gradient, argument], gradient.dim())
                    pairs.append((memory.read(argument, own, gradient.shape), memory.read(gradient, own)))
        return graph.surrogate(value, pairs), axis


def _backward_of(function: Any) -> Callable:
    return function.vjp if "vjp" in vars(function) else function.backward


def _is_additive(function: Any, context: Any, results: list[Tensor]) -> bool:
    """Whether the backward pass of a sum of gradients is the sum of theirs, be they tiny or huge."""
    generator = torch.Generator(results[0].device).manual_seed(0)
    dtype = next(each.dtype for each in results if each.requires_grad)

    def backward(gradients: Iterable[Tensor]) -> Tensor:
        given = [each.to(result.dtype, copy=True) for each, result in zip(gradients, results, strict=True)]
        with torch.no_grad():
            found = tensors_in(_backward_of(function)(context, *given))
        flat = [each.flatten() for each in found or [torch.zeros(1)]]
        return torch.cat(flat).double().nan_to_num(0, 0, 0)

    for scale in (1.0, 2.0**8) if dtype is torch.float16 else (2.0**-20, 1.0, 2.0**20):
        terms = [torch.randn(8, *r.shape, generator=generator, device=r.device) * scale for r in results]
        apart = torch.stack(list(map(backward, zip(*terms, strict=True))))
        together = backward(each.sum(0) for each in terms)
        if (together - apart.sum(0)).norm() > max(1e-4, 8 * torch.finfo(dtype).eps) * apart.norm():
            return False
    return True


def _as_tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)
