"""Runs the kernels of a whole module in one launch, for plain calls that need no gradients.

A single step takes a few microseconds, far less than the ordinary path through Python. A chain is
described once for each layout of the call's tensors, with meta tensors standing in for them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends.failures import BuildError, building
from cellwright.compiler.views import View
from cellwright.scanning.binding import dense_rows, load_backend, program
from cellwright.scanning.choice import choose
from cellwright.scanning.first_run import mismatch
from cellwright.scanning.job import Job, pack
from cellwright.scanning.memos import LayoutMemo, are_plain


class Chained(NamedTuple):
    run: Callable[[Sequence[Tensor]], list[Tensor]]  # takes x, the states and any weights
    container: Any  # how the final states nest
    has_output: bool = True  # before those


class Part(NamedTuple):
    """What runs one cell."""

    kernel: Any
    packed: Tensor | None
    operands: Sequence[Tensor]


# From a module, x and hx.
Builder = Callable[[Any, Tensor, Any], Chained | None]
_SEEN_ONCE = object()


class Chains:
    """A module's chains, one for each layout of a call's tensors.

    With `waits`, the first call of each layout takes the ordinary path, which checks any new kernels on it.
    """

    def __init__(self, build: Builder, waits: bool = False) -> None:
        self._build, self._waits, self._memo = build, waits, LayoutMemo()

    def run(
        self, module: Any, x: Any, hx: Any, weights: Iterable[Tensor] = (), settings: Hashable = ()
    ) -> Any:
        """What the module returns, or None if the call must take the ordinary path."""
        kind: Any = type(hx)
        if kind is Tensor:
            tensors = x, hx, *weights
        elif hx is None or isinstance(hx, (tuple, list)):
            tensors = x, *(hx or ()), *weights
        else:
            return None
        chained = self._memo.get(key := (kind, settings), tensors)
        if type(chained) is not Chained and not (chained := self._built(chained, key, tensors, module, hx)):
            return None
        run, container, has_output = chained
        if not has_output:
            return pack(container, run(tensors))
        results = run(tensors)
        return results[0], results[1] if container is None else pack(container, results[1:])

    def _built(
        self, known: Any, key: Hashable, tensors: Sequence[Any], module: Any, hx: Any
    ) -> Chained | None:
        if known is False or not internals.DATA_PTR_FUNCTION or not are_plain(tensors):
            return None
        if known is None and self._waits:
            self._memo.keep(key, tensors, _SEEN_ONCE)
            return None
        chained = None
        if all(t.dtype is torch.float32 and t.is_cpu and t.numel() and t.dim() for t in tensors):
            # The ordinary path reports a mistake in the call, or a kernel that cannot be built.
            with contextlib.suppress(TypeError, ValueError, BuildError), aside():
                if all(dense_rows(tensor) is tensor for tensor in tensors):
                    chained = self._build(module, tensors[0], hx)
        self._memo.keep(key, tensors, chained or False)
        return chained


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For trial calls, which must not draw the caller's random numbers."""
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        yield


def stand_in(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32, device="meta")


def blank(*shape: int) -> Tensor:
    return torch.empty_strided(shape, View.dense(shape).strides, dtype=torch.float32, device="meta")


def linked(
    stages: Sequence[Sequence[tuple[Part, bool, Sequence[Tensor], Sequence[Tensor]]]],
    arguments: Sequence[Tensor],
    results: Sequence[Tensor],
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Each stage holds parts with their direction, their input and states, and their results."""
    cpu: Any = load_backend("cpu")
    links = [
        [
            cpu.Link(p.kernel, p.packed, reverse, [*given, *p.operands, *made])
            for p, reverse, given, made in stage
        ]
        for stage in stages
    ]
    with building():
        return cpu.Chain(links, arguments, results).run


def chain_of_cell(part: Part, x: Tensor, states: Sequence[Tensor], container: Any) -> Chained:
    """For one step, whose tensors have no time axis."""
    x, states = stand_in(x), list(map(stand_in, states))
    finals = [blank(*state.shape) for state in states]
    link = part, False, [x[None], *states], [blank(1, *states[0].shape), *finals]
    return Chained(linked([[link]], [x, *states], finals), container, has_output=False)


def live_part(job: Job, weights: Sequence[Tensor]) -> Part | None:
    """For a sealed cell, whose kernel reads the weights of each call. `weights` stand in for the job's."""
    choice, reach = choose(job)
    if choice.found is None or choice.operands is None or mismatch(job, choice, reach):
        return None
    variant = load_backend("cpu").variant("float32", job.states[0].device)
    (kernel,) = program(choice.found.trace.step, "cpu", variant, None).kernels.for_batch(job.size()[1])
    operands = [weights[place] for place in choice.operands]
    return Part(kernel, None, operands) if all(map(Tensor.is_contiguous, operands)) else None
