"""One run of one step over one batch, in the form that every back end starts from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Results(NamedTuple):
    """Of a step, or of a scan, whose outputs are stacked over time."""

    outputs: Sequence[Tensor]
    states: Sequence[Tensor]
    structure: Any = None  # how the outputs nest, as `unpack` gives it
    output_dims: Sequence[int] | None = None  # the batch's, in one step of each; by default the first


class Job(NamedTuple):
    cell: Any
    # A step is `call(cell, inputs, states, *options)`; both are constants to torch.compile.
    call: Callable[..., Results]
    options: tuple
    inputs: Sequence[Tensor]
    states: Sequence[Tensor]
    lengths: Tensor | None = None
    resets: Tensor | None = None  # where an episode starts, whatever the direction
    reverse: bool = False
    weights: Mapping[str, Tensor] = {}  # replace the cell's parameters of these names
    restarts: Sequence[Tensor] | None = None  # the states that resets go to; None for zeros
    # The number of steps, if there are no inputs or they are packed: as `backends` describes, with `lengths`.
    steps: int | None = None

    @property
    def is_packed(self) -> bool:
        return self.steps is not None and len(self.inputs) > 0

    def size(self) -> tuple[int, int | None]:
        """The number of steps, and that of sequences if anything but the step's code tells it."""
        if self.steps is None:
            return self.inputs[0].shape[0], self.inputs[0].shape[1]
        if self.lengths is not None:
            return self.steps, self.lengths.shape[0]
        return self.steps, None if self.resets is None else self.resets.shape[1]

    def places(self) -> Tensor:
        """Where each row of a packed job would lie in the padded batch, flattened."""
        assert self.steps is not None and self.lengths is not None
        real = torch.arange(self.steps, device="cpu")[:, None] < self.lengths
        return real.flatten().nonzero()[:, 0].to(self.states[0].device)

    def pad(self, rows: Tensor) -> Tensor:
        steps, batch = self.size()
        assert batch is not None
        zeros = rows.new_zeros(steps * batch, *rows.shape[2:])
        return zeros.index_copy(0, self.places(), rows[:, 0]).unflatten(0, (steps, batch))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places())[:, None]


def first_dim(shape: Sequence[int], batch: int | None) -> int:
    """The first dimension that has the batch's size, or else 0."""
    return next(iter([dim for dim, size in enumerate(shape) if size == batch]), 0)


def with_restarts(job: Job) -> Job:
    """The job with its resets going to the cell's `initial_state`, if it has one."""
    initial_state = getattr(getattr(job.cell, "__self__", job.cell), "initial_state", None)
    if job.resets is None or initial_state is None or getattr(initial_state, "gives_zeros", False):
        return job
    if not callable(initial_state):
        raise TypeError("resets go to the cell's initial_state, which must be a method that takes the batch")
    starts = unpack(initial_state(job.size()[1]), "initial_state's result")[1]
    got, expected = ([tuple(tensor.shape) for tensor in group] for group in (starts, job.states))
    if got != expected:
        raise ValueError(f"resets go to initial_state, which must return the shapes {expected}; got {got}")
    return job._replace(restarts=[start.to(state) for start, state in zip(starts, job.states, strict=True)])


def unpack(value: Any, name: str, may_be_empty: bool = False) -> tuple[Any, list[Tensor]]:
    """How the tensors nest, and the tensors.

    The former is None for a lone tensor, the class of a flat tuple or list, and otherwise a tuple of the
    class, a dict's keys, and each item's structure. A dict's tensors are in the order of its sorted keys.
    """
    if isinstance(value, Tensor):
        return None, [value]
    if isinstance(value, (tuple, list)) and value and all(isinstance(item, Tensor) for item in value):
        return type(value), list(value)
    tensors: list[Tensor] = []
    structure = _flatten(value, tensors, name)
    if not tensors and not may_be_empty:
        raise TypeError(f"{name} must be a tensor, or hold some in tuples, lists and dicts; got {value!r}")
    return structure, tensors


def _flatten(value: Any, tensors: list[Tensor], name: str) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if isinstance(value, dict):
        parts = {key: _flatten(value[key], tensors, name) for key in sorted(value, key=str)}
        return type(value), tuple(value), tuple([parts[key] for key in value])
    if isinstance(value, (tuple, list)) or value is None:
        return type(value), None, tuple([_flatten(item, tensors, name) for item in value or ()])
    raise TypeError(
        f"{name} must be a tensor, or hold them in tuples, lists and dicts, not {type(value).__name__}"
    )


def pack(structure: Any, tensors: Sequence[Any]) -> Any:
    """Undoes `unpack`."""
    if structure is None:
        return tensors[0]
    if structure is tuple:
        return tuple(tensors)
    return (
        _unflatten(structure, iter(tensors))
        if isinstance(structure, tuple)
        else _sequence(structure, tensors)
    )


def _sequence(kind: Any, items: Sequence[Any]) -> Any:
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _unflatten(structure: Any, tensors: Iterator[Any]) -> Any:
    if structure is None:
        return next(tensors)
    kind, keys, parts = structure
    if keys is None:
        return None if kind is type(None) else _sequence(kind, [_unflatten(part, tensors) for part in parts])
    items = {key: _unflatten(parts[keys.index(key)], tensors) for key in sorted(keys, key=str)}
    return kind({key: items[key] for key in keys})


def call_step(
    step: Any, inputs: Sequence[Tensor], states: Sequence[Tensor], of_x: Any, of_state: Any, outputs: str
) -> Results:
    """`of_x` and `of_state` are their structures. `outputs` is "own", or which states: "first" or "all"."""
    return results_of(step(pack(of_x, inputs), pack(of_state, states)), states, outputs, of_state)


def results_of(result: Any, states: Sequence[Tensor], outputs: str, of_state: Any) -> Results:
    if outputs == "own":
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"with has_output, a step returns (output, state); got a {type(result).__name__}")
        structure, tensors = unpack(result[0], "the step's output", may_be_empty=True)
        return Results(tensors, _checked_states(result[1], states, of_state, ""), structure)
    new = _checked_states(result, states, of_state, "; for (output, state), give has_output=True")
    if outputs == "all":
        return Results(new, new, of_state)
    return Results([_first(pack(of_state, new)) if isinstance(of_state, tuple) else new[0]], new)


def _first(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return value
    found = [_first(item) for item in (value.values() if isinstance(value, dict) else value)]
    return next(iter([each for each in found if each is not None]), None)


def _checked_states(result: Any, states: Sequence[Tensor], of_state: Any, hint: str) -> list[Tensor]:
    structure, new = unpack(result, "the cell's result")
    if [tensor.shape for tensor in new] != [state.shape for state in states]:
        given, returned = ([tuple(tensor.shape) for tensor in group] for group in (states, new))
        raise ValueError(
            f"a cell returns its new state, but given a state of {given} it returned {returned}{hint}"
        )
    if _keys(structure) != _keys(of_state):
        old, new_keys = _keys(of_state), _keys(structure)
        raise ValueError(f"a cell returns its new state, but given the keys {old} it returned {new_keys}")
    return new


def _keys(structure: Any) -> list[str]:
    if not isinstance(structure, tuple):
        return []
    return sorted([*map(str, structure[1] or ()), *[key for part in structure[2] for key in _keys(part)]])


def attribute(module: nn.Module, dotted_name: str) -> Any:
    value: Any = module
    for name in dotted_name.split("."):
        value = getattr(value, name)
    return value


def with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A shallow copy with other parameters. Unlike `functional_call`, it is safe beside other threads."""
    if not weights:
        return module
    parameters = {name: weights.get(name, own) for name, own in module._parameters.items()}
    children = {
        name: None if child is None else with_weights(child, _within(f"{name}.", weights))
        for name, child in module._modules.items()
    }
    return shallow_copy(module, _parameters=parameters, _modules=children)


def shallow_copy(module: nn.Module, **attributes: Any) -> Any:
    """With these attributes replaced. `copy.copy` refuses a parametrized module."""
    twin: Any = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    twin.__dict__.update(attributes)
    return twin


def _within(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
