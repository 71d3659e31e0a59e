"""One run of one cell over one batch, in the form that every back end starts from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Job(NamedTuple):
    cell: Any
    # A step is `call(cell, inputs, states, *options)`; both are constants to torch.compile.
    call: Callable[..., Sequence[Tensor]]
    options: tuple
    inputs: Sequence[Tensor]
    states: Sequence[Tensor]
    lengths: Tensor | None = None
    resets: Tensor | None = None  # where an episode starts, whatever the direction
    reverse: bool = False
    shown: int = 1  # how many of the states are returned at every step
    weights: Mapping[str, Tensor] = {}  # replace the cell's parameters of these names
    restarts: Sequence[Tensor] | None = None  # the states that resets go to; None for zeros


def as_rows(x: Tensor) -> Tensor:
    """An input or the resets as a kernel takes them: float32, shaped (time, batch, width)."""
    return (x if x.dim() == 3 else x.unsqueeze(-1).flatten(2)).float()


def pack(container: type | None, tensors: Sequence[Tensor]) -> Any:
    """Tensors in the form that the user gave them: alone, or in a tuple, named tuple or list."""
    if container is None:
        return tensors[0]
    if container is tuple:
        return tuple(tensors)
    return container(*tensors) if hasattr(container, "_fields") else container(tensors)


def unpack(value: Any, name: str) -> tuple[type | None, list[Tensor]]:
    if isinstance(value, Tensor):
        return None, [value]
    if (
        not isinstance(value, (tuple, list))
        or not value
        or not all(isinstance(item, Tensor) for item in value)
    ):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, not {_describe(value)}")
    return type(value), list(value)


def _describe(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return type(value).__name__


def call_cell(
    cell: Any,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    x_container: type | None,
    state_container: type | None,
) -> list[Tensor]:
    return checked_states(cell(pack(x_container, inputs), pack(state_container, states)), states)


def checked_states(result: Any, states: Sequence[Tensor]) -> list[Tensor]:
    new = unpack(result, "the cell's result")[1]
    if [tensor.shape for tensor in new] != [state.shape for state in states]:
        given, returned = ([("batch", *tensor.shape[1:]) for tensor in group] for group in (states, new))
        raise ValueError(f"a cell returns its new state, but given a state of {given} it returned {returned}")
    return new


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
