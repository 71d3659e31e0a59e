"""The part of a step that is the same at every step. It runs once a call, in PyTorch, under autograd."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright.compiler.tracing.calls import map_tensors, tensors_in

aten = torch.ops.aten
NARROW_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Slot:
    """Source number `index` when `item` is None, else item `item` of instruction `index`."""

    index: int
    item: int | None = None


@dataclass(frozen=True)
class Literal:
    """A tensor that the step writes out, as in `torch.tensor([1.0, 2.0])`."""

    values: Any
    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> Literal:
        dtype = torch.float32 if tensor.dtype in NARROW_DTYPES else tensor.dtype
        return cls(tensor.tolist(), dtype, tuple(tensor.shape))


@dataclass(frozen=True)
class BatchMultiple:
    """A size in a prelude that holds for any batch size."""

    factor: int


@dataclass(frozen=True)
class Spelled:
    """A float as text, which torch.compile cannot take for a symbol."""

    text: str


class Instruction(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict[str, Any]
    differentiable: bool = True


@dataclass(frozen=True)
class Prelude:
    instructions: dict[int, Instruction]
    results: tuple[Slot | Literal, ...]
    sources: tuple[int, ...]  # those that it reads
    made_dense: tuple[int, ...] = ()  # sources that were traced as contiguous, whatever their strides

    def uses_batch(self) -> bool:
        """Whether the results may depend on the `batch` that `run` is given."""

        def holds(arg: Any) -> bool:
            return any(map(holds, arg)) if isinstance(arg, (list, tuple)) else isinstance(arg, BatchMultiple)

        return any(holds([each.args, *each.kwargs.values()]) for each in self.instructions.values())

    def with_spelled_floats(self) -> Prelude:
        def spelled(arg: Any) -> Any:
            if isinstance(arg, Literal):
                return replace(arg, values=spelled(arg.values))
            if isinstance(arg, (list, tuple)):
                return tuple(map(spelled, arg))
            return Spelled(repr(float(arg))) if isinstance(arg, float) else arg

        instructions = {
            index: each._replace(
                args=spelled(each.args), kwargs={n: spelled(a) for n, a in each.kwargs.items()}
            )
            for index, each in self.instructions.items()
        }
        return replace(self, instructions=instructions, results=spelled(self.results))

    def run(self, sources: Mapping[int, Tensor], device: torch.device, batch: int = 0) -> list[Tensor]:
        values: dict[int, Any] = {}
        if self.made_dense:
            sources = {i: each.contiguous() if i in self.made_dense else each for i, each in sources.items()}

        def fetch(arg: Any) -> Any:
            if type(arg) is int:
                return arg
            if isinstance(arg, Slot):
                return sources[arg.index] if arg.item is None else values[arg.index][arg.item]
            if isinstance(arg, Literal):
                return torch.tensor(fetch(arg.values), dtype=arg.dtype, device=device).reshape(arg.shape)
            if isinstance(arg, (list, tuple)):
                return [fetch(item) for item in arg]
            if isinstance(arg, Spelled):
                return float(arg.text)
            if isinstance(arg, BatchMultiple):
                return arg.factor * batch
            return device if isinstance(arg, torch.device) else arg

        for index, (op, args, kwargs, differentiable) in self.instructions.items():
            given, named = map(fetch, args), kwargs and {name: fetch(arg) for name, arg in kwargs.items()}
            if differentiable:
                result = op(*given, **named)
            else:
                with torch.no_grad():
                    result = op(*given, **named)
            values[index] = result if isinstance(result, (list, tuple)) else [result]
        return list(map(fetch, self.results))


class Tape:
    """Records the prelude during a trace, with an example of each value.

    A tensor that the step did not make is a *source*. The prelude computes in float32 what the step computes
    in narrower floats: only a kernel's products are narrowed.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.sources: list[Tensor] = []
        self.examples: dict[Slot, Tensor] = {}
        self.slots: dict[int, Slot] = {}  # by the example's id
        self.kept: list[Tensor] = []  # so that no id is used twice
        self.mutates = False

    def bind(self, tensor: Tensor, slot: Slot) -> None:
        self.slots[id(tensor)] = slot
        self.examples.setdefault(slot, tensor)
        self.kept.append(tensor)

    def slot_of(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.bind(tensor, Slot(len(self.sources)))
            self.sources.append(tensor)
        return self.slots[id(tensor)]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `op` on examples and records it."""
        return self.record(op, args, kwargs, op(*args, **kwargs))

    def record(self, op: Any, args: tuple, kwargs: dict, result: Any, differentiable: bool = True) -> Any:
        if kwargs.get("dtype") in NARROW_DTYPES:
            kwargs = kwargs | {"dtype": torch.float32}
        args, kwargs = map_tensors(self.slot_of, (args, kwargs))
        self.instructions.append(Instruction(op, args, kwargs, differentiable))
        for item, value in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            for tensor in tensors_in(value):
                self.bind(tensor, Slot(len(self.instructions) - 1, item))
        return result

    def transposed(self, matrix: Tensor) -> Tensor:
        """`matrix.t()`, without an instruction where that undoes one."""
        slot = self.slot_of(matrix)
        if slot.item is not None:
            op, args, _, differentiable = self.instructions[slot.index]
            # The base may since have been transposed in place.
            if op is aten.t.default and differentiable and self.slot_of(self.examples[args[0]]) == args[0]:
                return self.examples[args[0]]
        return self.call(aten.t.default, matrix)

    def originals(self) -> dict[int, int]:
        """For each instruction that repeats an earlier one, as those of a solver's steps do, the first."""
        first: dict[str, int] = {}
        found: dict[int, int] = {}

        def renamed(arg: Any) -> Any:
            if isinstance(arg, (list, tuple)):
                return [renamed(item) for item in arg]
            return original(arg, found) if isinstance(arg, Slot) else arg

        for index, (op, args, kwargs, differentiable) in enumerate(() if self.mutates else self.instructions):
            named = {name: renamed(arg) for name, arg in kwargs.items()}
            found[index] = first.setdefault(repr((op, renamed(args), named, differentiable)), index)
        return found

    def finish(self, results: Sequence[Tensor]) -> Prelude:
        """Only what `results` need. With an in-place operation on the tape, that may be anything."""
        slots = tuple(map(self.slot_of, results))
        needed, kept = set(slots), {}
        used = {slot.index for slot in slots if slot.item is not None}
        for index, instruction in reversed(list(enumerate(self.instructions))):
            if (self.mutates and results) or index in used:
                kept[index] = instruction
                read = list(_slots_in((instruction.args, list(instruction.kwargs.values()))))
                needed.update(read)
                used.update(slot.index for slot in read if slot.item is not None)
        sources = tuple(sorted(slot.index for slot in needed if slot.item is None))
        return Prelude(dict(reversed(kept.items())), slots, sources)


def original(slot: Slot, originals: Mapping[int, int]) -> Slot:
    return slot if slot.item is None else Slot(originals.get(slot.index, slot.index), slot.item)


def _slots_in(tree: Any) -> Iterator[Slot]:
    if isinstance(tree, Slot):
        yield tree
    elif isinstance(tree, (list, tuple)):
        for item in tree:
            yield from _slots_in(item)
