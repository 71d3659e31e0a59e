"""The recurrent layers that a task's settings ask for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import layers
from cellwright.errors import CellError
from cellwright.registry import BUILT_IN
from cellwright.tasks.settings.base import Settings
from cellwright.tasks.settings.cells import UserCell
from cellwright.training.task import State


def named_layers(
    cell: str, input_size: int, hidden_size: int, count: int = 1, **options: Any
) -> layers.Stack:
    """`cell` is a result of `resolve`, and `options` go to the layer."""
    if not isinstance(cell, UserCell):
        kind, own_options = BUILT_IN[cell]
        return getattr(layers, kind)(input_size, hidden_size, count, **own_options | options)
    try:
        layer = layers.Recurrent(cell.make, input_size, hidden_size, count, **options)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            layer.eval()(torch.zeros(2, 3, input_size))
    except Exception as error:
        raise CellError(
            f"--cell {cell}: {type(error).__name__}: {error}; a cell is a module that is built from "
            "(input_size, hidden_size), and whose forward(x, state) returns the new state; "
            "one with several states also needs initial_state(batch)"
        ) from error
    return layer.train()


def recurrent_layers(settings: Settings, input_size: int, bidirectional: bool = False) -> layers.Stack:
    """Time-major. The width of the result is its `output_size`."""
    layer = named_layers(
        settings.cell,
        input_size,
        settings.hidden_size,
        settings.layers,
        dropout=settings.dropout if settings.layers > 1 else 0.0,
        recurrent_dropout=settings.recurrent_dropout,
        weight_dropout=settings.weight_dropout,
        zoneout=settings.zoneout,
        bidirectional=bidirectional,
    )
    if deviation := settings.input_noise:

        def add_noise(layer: nn.Module, arguments: tuple) -> tuple:
            x, *others = arguments
            return (x + deviation * torch.randn_like(x), *others) if layer.training else arguments

        layer.register_forward_pre_hook(add_noise)
    return layer


def advance(layer: Callable[..., Any], x: Tensor, state: State) -> tuple[Tensor, State]:
    """Call a recurrent layer with its state as a tuple, whatever the cell. An empty tuple means zeros."""
    outputs, final = layer(x, state[0] if len(state) == 1 else state or None)
    return outputs, (final,) if isinstance(final, Tensor) else tuple(final)


def keep_one_bias(layer: nn.Module, cell: str) -> None:
    """Hold `bias_hh` at zero, as the published equations have one bias.

    torch.nn's two only ever act as a sum, which would learn at twice the rate and count twice in the clipped
    norm. A GRU's second bias is a parameter in its own right.
    """
    for name, parameter in layer.named_parameters():
        if name.startswith("bias_hh") and cell != "gru":
            parameter.requires_grad_(False).zero_()
