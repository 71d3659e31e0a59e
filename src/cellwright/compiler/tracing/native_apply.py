"""Follows calls of custom autograd functions where `Function.apply` is native code, as from PyTorch 2.14.

A profiler sees neither the arguments nor the result of native code, so they are read from the Python frames
that it runs: `forward`, or `setup_context` if the function has one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from cellwright import internals
from cellwright.compiler.tracing.calls import map_tensors


class Application:
    """One call of `apply`, from the first frame that is given its context."""

    def __init__(self, frame: FrameType, context: Any, values: list[Any]) -> None:
        self.frame, self.context, self.function = frame, context, internals.function_of(context)
        assert frame.f_back is not None
        self.caller, self.instruction = frame.f_back, frame.f_back.f_lasti
        self.has_setup = self.function.setup_context is not Function.setup_context
        # `forward` may have further arguments with defaults, which `apply` was not given.
        self.args = tuple(values[0] if self.has_setup else values[: len(context.needs_input_grad)])
        self.returned = values[1] if self.has_setup else None
        self.views: list[Tensor] = []

    def has_ended(self, frame: FrameType) -> bool:
        """By the time of an event in `frame`."""
        return frame is self.caller or self.caller.f_lasti != self.instruction

    def note_return(self, frame: FrameType, value: Any) -> None:
        if frame is self.frame:
            self.returned = self.returned if self.has_setup else value
        elif frame.f_back is self.caller and isinstance(value, Tensor):
            self.views.append(value)

    def result(self) -> Any:
        """Where `forward` returns one of its arguments, `apply` returns a view of that."""
        views = (view for view in self.views if view.grad_fn is self.context)
        return map_tensors(
            lambda each: next(views, each) if any(each is arg for arg in self.args) else each, self.returned
        )


class NativeApply:
    """Takes a profiler's events."""

    def __init__(self, substituted: Callable[[Any], Any]) -> None:
        self.substituted = substituted
        self._running: list[Application] = []
        self._contexts: list[Any] = []

    def ended_by(self, frame: FrameType, event: str, value: Any) -> Application | None:
        """The call that this event shows to have ended, if any, and if it may have a backward pass."""
        running = self._running
        started = self._started(frame) if event == "call" else None
        ended = None
        if running and (running[-1].has_ended(frame) or (started and started.caller is running[-1].caller)):
            ended = running.pop()
        if started:
            running.append(started)
        elif running and event == "return":
            running[-1].note_return(frame, value)
        return ended if started or torch.is_grad_enabled() else None  # `forward` always runs without

    def _started(self, frame: FrameType) -> Application | None:
        if frame.f_globals.get("__name__", "").startswith("cellwright.compiler"):
            return None
        code, variables = frame.f_code, frame.f_locals
        names = code.co_varnames[: code.co_argcount]
        has_rest = code.co_flags & inspect.CO_VARARGS
        rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if has_rest else ""

        def arguments() -> list[Any]:
            more = variables.get(rest)  # a generator that resumes may have rebound it
            return [*map(variables.get, names), *(more if type(more) is tuple else ())]

        context = next(iter(arguments()), None)
        if not issubclass(type(context), BackwardCFunction) or any(context is old for old in self._contexts):
            return None
        self._contexts.append(context)
        for name in filter(None, (*names, rest)):  # no function mode sees a custom function's arguments
            variables[name] = self.substituted(variables[name])
        return Application(frame, context, arguments()[1:])
