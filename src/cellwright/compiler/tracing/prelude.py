"""The part of a step that depends on parameters alone. It runs once a call, in PyTorch, under autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cellwright.compiler.tracing.untraceable import Untraceable

aten = torch.ops.aten


@dataclass(frozen=True)
class Slot:
    """The cell's tensor number `index` when `item` is None, else item `item` of instruction `index`."""

    index: int
    item: int | None = None


@dataclass(frozen=True)
class Literal:
    """A tensor that the cell writes out in its step, as in `torch.tensor([1.0, 2.0])`."""

    values: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Literal:
        return cls(tensor.tolist(), tensor.dtype)


class Instruction(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict[str, Any]
    differentiable: bool = True


@dataclass(frozen=True)
class Prelude:
    instructions: dict[int, Instruction]
    results: tuple[Slot, ...]
    sources: tuple[int, ...]  # which of the cell's tensors it reads

    def run(
        self, tensors: Sequence[torch.Tensor] | dict[int, torch.Tensor], device: torch.device
    ) -> list[torch.Tensor]:
        values: dict[int, Any] = {}

        def fetch(arg: Any) -> Any:
            if isinstance(arg, Slot):
                return tensors[arg.index] if arg.item is None else values[arg.index][arg.item]
            if isinstance(arg, Literal):
                return torch.tensor(arg.values, dtype=arg.dtype, device=device)
            if isinstance(arg, (list, tuple)):
                return [fetch(item) for item in arg]
            return device if isinstance(arg, torch.device) else arg

        for index, (op, args, kwargs, differentiable) in self.instructions.items():
            given, named = fetch(args), {name: fetch(arg) for name, arg in kwargs.items()}
            if differentiable:
                result = op(*given, **named)
            else:
                with torch.no_grad():
                    result = op(*given, **named)
            values[index] = result if isinstance(result, (list, tuple)) else [result]
        return fetch(self.results)


class Tape:
    """Records the prelude during a trace, with an example of each value."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.examples: dict[Slot, torch.Tensor] = {}
        self.slots: dict[int, Slot] = {}  # by the example's id
        self.kept: list[torch.Tensor] = []  # so that no id is used twice

    def bind(self, tensor: torch.Tensor, slot: Slot) -> None:
        self.slots[id(tensor)] = slot
        self.examples.setdefault(slot, tensor)
        self.kept.append(tensor)

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self.slots:
            raise Untraceable("it uses indices, or a tensor that cannot be reached from the cell")
        return self.slots[id(tensor)]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `op` on examples and records it."""
        slot_args, slot_kwargs = tree_map_only(torch.Tensor, self.slot_of, (args, kwargs))
        result = op(*args, **kwargs)
        self.append(Instruction(op, slot_args, slot_kwargs, torch.is_grad_enabled()), result)
        return result

    def append(self, instruction: Instruction, result: Any) -> None:
        self.instructions.append(instruction)
        for item, tensor in enumerate(tree_leaves(result)):
            self.bind(tensor, Slot(len(self.instructions) - 1, item))

    def transposed(self, matrix: torch.Tensor) -> torch.Tensor:
        """`matrix.t()`, without an instruction where that undoes one."""
        slot = self.slot_of(matrix)
        if slot.item is not None:
            op, args, _, differentiable = self.instructions[slot.index]
            # The base may since have been transposed in place.
            if op is aten.t.default and differentiable and self.slot_of(self.examples[args[0]]) == args[0]:
                return self.examples[args[0]]
        return self.call(aten.t.default, matrix)

    def finish(self, results: Sequence[torch.Tensor]) -> Prelude:
        """Only what `results` need. With an in-place operation on the tape, that may be anything."""
        slots = tuple(self.slots[id(result)] for result in results)
        keep_all = any(instruction.op._schema.is_mutable for instruction in self.instructions)
        needed, kept = set(slots), {}
        for index, instruction in reversed(list(enumerate(self.instructions))):
            if keep_all or any(slot.index == index and slot.item is not None for slot in needed):
                kept[index] = instruction
                needed.update(leaf for leaf in tree_leaves(instruction[1:3]) if isinstance(leaf, Slot))
        sources = tuple(sorted(slot.index for slot in needed if slot.item is None))
        return Prelude(dict(reversed(kept.items())), slots, sources)
