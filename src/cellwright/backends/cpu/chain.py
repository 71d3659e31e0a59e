"""Runs several kernels in one launch, for calls so short that the Python between them would dominate.

A chain is described with meta tensors. Each stands for an argument, a result, or else a piece of scratch; any
other tensor is a constant. From them comes a *plan*: all the kernels' arguments, and a list of the words
that hold addresses. A call passes only its tensors, and native code fills in a copy of the plan.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from cellwright import internals
from cellwright.backends.cpu import jit, memory, threads
from cellwright.backends.cpu.builder import POINTER, Function, Pointer
from cellwright.backends.cpu.crowding import Crowding
from cellwright.backends.cpu.kernel import Division, Kernel, PreparedCall
from cellwright.backends.cpu.products import padded
from cellwright.backends.cpu.target import Target
from cellwright.compiler.locks import once

_MIN_PRODUCTS_FOR_A_THREAD = 100_000  # multiplications, which take about as long as waking it


class Link(NamedTuple):
    """One kernel's run, with its inputs, states and operands, then its outputs and final states."""

    kernel: Kernel
    packed: Tensor | None  # its matrices, if it is frozen
    reverse: bool
    tensors: Sequence[Tensor]


class _Header(NamedTuple):
    """A plan's first words. Then come a barrier's counter, the launches, their arguments and the patches."""

    entry: Any
    threads: Any
    launches: Any
    words: Any  # before the patches
    patches: Any


class _Launch(NamedTuple):
    arguments: Any  # the number of their first word
    first_thread: Any
    threads: Any
    waits: Any  # whether it needs the results of the launches before it


class _Patch(NamedTuple):
    word: Any
    base: Any  # 0 for the scratch, or the number from 1 of a tensor
    offset: Any  # in floats


_COUNTER = threads.BARRIER_WORDS
_LAUNCHES = 2 * threads.BARRIER_WORDS


def _record(kind: Any, words: Pointer, first: Any) -> Any:
    return kind(*(words.index_at(first + field) for field in range(len(kind._fields))))


def emit_runtime() -> ir.Module:
    module = ir.Module("chain")
    with Function(module, "run", "pii") as code:
        plan, thread, count = code.args
        header = _record(_Header, plan, 0)
        whole = count.equals(header.threads)  # OpenMP may give fewer threads; the first then does everything
        with code.loop(0, header.launches) as number:
            launch = _record(_Launch, plan, _LAUNCHES + number * len(_Launch._fields))
            with code.when(whole & (launch.waits * number > 0)):
                code.call("barrier", plan + 2 * _COUNTER, count)
            own, own_count = thread - whole.select(launch.first_thread, 0), whole.select(launch.threads, 1)
            with code.when((own >= 0) & (own < own_count)):
                arguments = plan + launch.arguments * 2
                code.call_address(arguments.pointer_at(0), arguments, own, own_count)

    # Python calls it with tensors: a plan, the scratch and the call's own. False means that one is freed.
    with Function(module, "start", "ppi", returns=POINTER) as code:

        def address(number: Any) -> Pointer:
            return Pointer(code, code.call("data_ptr", code.args[1].pointer_at(number), returns=POINTER))

        def answer(flag: int) -> None:
            code.ir.ret(code.call("PyBool_FromLong", flag, returns=POINTER))

        plan, copy = address(0), address(1)
        header = _record(_Header, plan, 0)
        copy.copy_from(plan, header.words * 2)
        with code.loop(0, header.patches) as number:
            patch = _record(_Patch, plan, header.words + number * len(_Patch._fields))
            base = address(patch.base + 1)
            with code.when(~base.is_set()):
                answer(False)
            code.ir.store((base + patch.offset).value, (copy + patch.word * 2).value, align=8)
        with code.when(header.threads.equals(1)):
            interpreter = code.call("PyEval_SaveThread", returns=POINTER)
            code.call("run", copy, 0, 1)
            code.call("PyEval_RestoreThread", interpreter)
        answer(True)
    return module


@once
def runtime(target: Target) -> tuple[int, Callable[..., bool]]:
    """The address of `run`, and `start`."""
    imports = {"barrier": threads.runtime(target)["barrier"], "data_ptr": internals.DATA_PTR_FUNCTION}
    for name in "PyBool_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread":
        imports[name] = jit.address_of(getattr(ctypes.pythonapi, name))
    library = jit.load("chain", emit_runtime, target, ["run", "start"], imports)
    return library["run"], jit.python_function(library, "start")


class _Plan(NamedTuple):
    words: Tensor
    threads: int
    scratch_floats: int


class Chain:
    """Stages of links, each stage after the last. The links of one stage do not depend on each other."""

    def __init__(
        self, stages: Sequence[Sequence[Link]], arguments: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        self._stages = [[(link, _prepared(link)) for link in stage] for stage in stages]
        self._bases = {internals.storage_of(t): number for number, t in enumerate((*arguments, *results), 1)}
        self._allocators = [memory.allocator(result.shape, result.stride()) for result in results]
        self._target = stages[0][0].kernel.target
        self._entry, self._start = runtime(self._target)
        self._run = threads.Entry(self._entry)
        self._plans: dict[int, tuple[_Plan, _Plan, Crowding | None]] = {}  # by the number of threads

    def run(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The results, for arguments that are laid out as their stand-ins were."""
        count = threads.available()
        plan, alone, crowding = self._plans.get(count) or self._plans.setdefault(count, self._planned(count))
        if crowding:
            shared, begun = crowding.calls_alone <= 0, time.perf_counter()
            plan = plan if shared else alone
        words, count, floats = plan
        results, scratch = [*map(operator.call, self._allocators)], memory.scratch(floats)
        if not self._start(words, scratch, *arguments, *results):
            raise ValueError("a tensor's storage has been freed")
        if count > 1:
            threads.launch(self._run, scratch.data_ptr(), count, self._target)
        if crowding:
            crowding.note(time.perf_counter() - begun, shared)
        return results

    def _planned(self, count: int) -> tuple[_Plan, _Plan, Crowding | None]:
        """For so many threads; for one; and if the threads wait for each other, what chooses between them."""
        plan, divisions = self._laid_out(count)
        if any(division.crowding for division in divisions):
            return plan, self._laid_out(1)[0], Crowding(plan.threads)
        return plan, plan, None

    def _laid_out(self, count: int) -> tuple[_Plan, list[Division]]:
        runs = [run for stage in self._stages for run in _shared_out(stage, count)]
        body, launches = array("q"), []
        first_word = _LAUNCHES + len(runs) * len(_Launch._fields)
        for run in runs:
            launches.append(run.launch._replace(arguments=first_word + len(body)))
            body += run.division.arguments
        words = first_word + len(body)

        # The scratch holds the plan, then what passes between links, then each stage's own memory in turn.
        used, temporaries, patches = padded(2 * words), dict[int, int](), []
        for run, launch in zip(runs, launches, strict=True):
            places = range(words)[launch.arguments :][run.call.addresses]
            for word, tensor in zip(places, run.link.tensors, strict=True):
                storage, offset = internals.storage_of(tensor), int(tensor.storage_offset())
                if not tensor.is_meta:
                    body[word - first_word] = tensor.data_ptr()
                elif storage in self._bases:
                    patches.append(_Patch(word, self._bases[storage], offset))
                else:
                    if storage not in temporaries:
                        temporaries[storage] = used
                        used += padded(tensor.untyped_storage().nbytes() // 4)
                    patches.append(_Patch(word, 0, temporaries[storage] + offset))
        start = end = used
        for run, launch in zip(runs, launches, strict=True):
            start = used if launch.waits else start
            patches += [_Patch(launch.arguments + word, 0, start + at) for word, at in run.call.in_scratch]
            start += padded(run.division.scratch_floats)
            end = max(end, start)

        count = max(launch.first_thread + launch.threads for launch in launches)
        header = _Header(self._entry, count, len(launches), words, len(patches))
        plan = array("q", [*header, *[0] * (_LAUNCHES - len(header)), *itertools.chain(*launches)])
        plan += body + array("q", itertools.chain(*patches))
        return _Plan(torch.frombuffer(plan, dtype=torch.int64), count, end), [run.division for run in runs]


class _Run(NamedTuple):
    link: Link
    call: PreparedCall
    division: Division
    launch: _Launch


def _prepared(link: Link) -> PreparedCall:
    return PreparedCall(link.kernel, link.tensors, link.reverse, None, link.packed, link.packed is None)


def _shared_out(stage: Sequence[tuple[Link, PreparedCall]], count: int) -> list[_Run]:
    """Links with too few sequences for the threads run side by side, and others one after another."""
    call, share = stage[0][1], count // len(stage)
    products = call.rows * call.kernel.layout.packed_floats
    side_by_side = share > 0 and call.batch < count and products > _MIN_PRODUCTS_FOR_A_THREAD
    runs = []
    for number, (link, call) in enumerate(stage):
        division = call.divide(share if side_by_side else count)
        first, waits = (number * share, number == 0) if side_by_side else (0, True)
        runs.append(_Run(link, call, division, _Launch(0, first, division.threads, waits)))
    return runs
