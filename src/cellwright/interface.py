"""What an exported file takes, computes and returns, stated in PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cellwright import layers
from cellwright.layers.builtin import BuiltIn
from cellwright.scanning.job import pack, unpack

Recurrent = layers.Stack | layers.DeepIndRNN

LENGTHS, INITIAL, FINAL = "lengths", "initial_", "final_"
_TRACED_SIZES, _CHECKED_SIZES = (5, 2, 6, 7), [(11, 3, 37, 4), (1, 1, 1, 1)]  # for the named axes, in order


class Caller(Protocol):
    """Whoever runs the file."""

    def gives(self, name: str, default: Tensor) -> Tensor:
        """An input that may be left out."""

    def checked(self, value: Tensor, wrong: Tensor, message: str) -> Tensor:
        """These integers, unless any flag in `wrong`, which has their shape, fails the call."""


class ExportOptions(NamedTuple):
    """The options of `export_onnx`."""

    states: bool = True
    lengths: bool = True
    resets: bool = False
    optional: bool = True


class Input(NamedTuple):
    """An input that must be given. It holds any floats, or else values like `examples`."""

    axes: tuple[str | int, ...]  # a name stands for any size
    examples: np.ndarray | None = None
    numbers: Mapping[str, int] | None = None  # of the strings that it holds; PyTorch gets the numbers
    unknown: int = 0  # the number of any other string

    @classmethod
    def of_strings(cls, known: Sequence[str], first: int, unknown: int, *last_axes: int) -> Input:
        """Shaped (time, batch, *last_axes). `known` are numbered from `first`."""
        examples = np.array([*known, *["never seen"] * (1 + len(known) // 8)], object)
        numbers = {string: number for number, string in enumerate(known, first)}
        return cls(("time", "batch", *last_axes), examples, numbers, unknown)

    def draw(self, sizes: Mapping[str, int], random: np.random.Generator) -> np.ndarray:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.axes]
        if self.examples is None:
            return random.standard_normal(shape, np.float32)
        return random.choice(self.examples, shape[: len(shape) - self.examples.ndim + 1])

    def tensor(self, values: np.ndarray) -> Tensor:
        if self.numbers is None:
            return torch.from_numpy(values)
        return torch.tensor([self.numbers.get(s, self.unknown) for s in values.flat]).view(values.shape)


class Interface(nn.Module):
    """Called as `interface(caller, **inputs)`, and returns the outputs by name."""

    def __init__(self, options: ExportOptions, **inputs: Input) -> None:
        super().__init__()
        self.options, self.inputs = options, inputs
        self.labels: dict[str, Sequence[str]] = {}  # for outputs whose numbers stand for strings
        self.metadata: dict[str, Any] = {}
        self.least_steps = 1

    def prepare(self) -> None:
        """Called on the float32 copy that is exported, which it may run and alter."""

    def traced_inputs(self) -> dict[str, np.ndarray]:
        """What torch.export is shown."""
        return self._draw(_TRACED_SIZES, np.random.default_rng(0))

    def checked_inputs(self) -> Iterator[dict[str, np.ndarray]]:
        """What the file is checked on."""
        random = np.random.default_rng(1)
        return (self._draw(sizes, random) for sizes in _CHECKED_SIZES)

    def _draw(self, sizes: Sequence[int], random: np.random.Generator) -> dict[str, np.ndarray]:
        """Random inputs. The named axes take `sizes` in the order of their appearance."""
        names = dict.fromkeys(a for each in self.inputs.values() for a in each.axes if isinstance(a, str))
        by_name = dict(zip(names, sizes, strict=False))
        by_name["time"] += self.least_steps - 1
        return {name: each.draw(by_name, random) for name, each in self.inputs.items()}

    def tensors(self, drawn: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: each.tensor(drawn[name]) for name, each in self.inputs.items()}

    def lengths(self, caller: Caller, steps: int, batch: int) -> Tensor:
        whole = torch.full((batch,), steps)
        if not self.options.lengths:
            return whole
        lengths = caller.gives(LENGTHS, whole)
        wrong = (lengths < 0) | (lengths > whole)
        return caller.checked(lengths, wrong, "lengths must lie between 0 and the number of steps")


def call_recurrent(
    interface: Interface, layer: Recurrent, caller: Caller, x: Tensor, resets: Tensor | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Calls a layer with the optional inputs that the options ask for. Returns the final states by name."""
    steps, batch = x.shape[:2][:: -1 if layer.batch_first else 1]
    container, defaults = _default_states(layer, x, batch)
    names = _state_names(layer, len(defaults))
    arguments = {} if resets is None else {"resets": resets}
    if interface.options.states:
        states = [caller.gives(INITIAL + name, state) for name, state in zip(names, defaults, strict=True)]
        if states[0] is not defaults[0]:  # so that the check compares our defaults with the layer's own
            arguments["hx"] = pack(container, states)
    if interface.options.lengths:
        arguments["lengths"] = interface.lengths(caller, steps, batch)
    y, finals = layer(x, **arguments)
    return y, {FINAL + name: state for name, state in zip(names, unpack(finals, "hx")[1], strict=True)}


def _default_states(layer: Recurrent, x: Tensor, batch: int) -> tuple[Any, list[Tensor]]:
    """The container and tensors of the `hx` that a call without one stands for."""
    if isinstance(layer, layers.DeepIndRNN):
        return tuple, [x.new_zeros(batch, width, *x.shape[3:]) for width in layer.state_widths]
    by_cell = [job.states[layer._outputs_only :] for job in layer.example_jobs(x, None, None, None)]
    states = [torch.stack(each) for each in zip(*by_cell, strict=True)]
    return None if layer._outputs_only else layer._container, states


def _state_names(layer: Recurrent, count: int) -> list[str]:
    if isinstance(layer, BuiltIn):
        return list(layer.cell(0).state_names[layer._outputs_only :][:count])
    return ["h"] if count == 1 else [f"state_{index}" for index in range(count)]
