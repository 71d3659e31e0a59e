"""The interfaces of layers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cellwright import layers
from cellwright.export.interface import FINAL, INITIAL, Caller, ExportOptions, Input, Interface
from cellwright.layers.builtin import BuiltIn
from cellwright.scanning.job import pack, unpack

Recurrent = layers.Stack | layers.DeepIndRNN


class RecurrentInterface(Interface):
    def __init__(self, layer: Recurrent, options: ExportOptions) -> None:
        leading = ("batch", "time") if layer.batch_first else ("time", "batch")
        pixels = ("height", "width") if getattr(layer, "kernel_size", None) else ()
        super().__init__(options, x=Input((*leading, layer.input_size, *pixels)))
        if options.resets:
            self.inputs["resets"] = Input(leading, np.array([True, False, False]))
        self.layer = layer

    def forward(self, caller: Caller, x: Tensor, resets: Tensor | None = None) -> dict[str, Tensor]:
        y, finals = call_recurrent(self, self.layer, caller, x, resets)
        return {"y": y, **finals}


class StatelessInterface(Interface):
    def __init__(self, layer: layers.Highway | layers.WordEncoder, options: ExportOptions) -> None:
        if isinstance(layer, layers.Highway):
            x = Input(("time", "batch", layer.size))
        else:
            x = Input(("time", "batch", "positions"), np.arange(layer.embedding.num_embeddings))
        super().__init__(options, x=x)
        self.layer = layer

    def forward(self, caller: Caller, x: Tensor) -> dict[str, Tensor]:
        return {"y": self.layer(x)}


class DecodingInterface(Interface):
    def __init__(self, layer: layers.CRF, options: ExportOptions) -> None:
        super().__init__(options, x=Input(("time", "batch", layer.num_tags)))
        self.layer = layer

    def forward(self, caller: Caller, x: Tensor) -> dict[str, Tensor]:
        return {"y": self.layer.decode(x, self.lengths(caller, *x.shape[:2]))}


def layer_interface(layer: nn.Module, options: ExportOptions) -> Interface:
    if isinstance(layer, Recurrent):
        return RecurrentInterface(layer, options)
    if isinstance(layer, layers.Highway | layers.WordEncoder):
        return StatelessInterface(layer, options)
    if isinstance(layer, layers.CRF):
        return DecodingInterface(layer, options)
    raise TypeError(
        f"{type(layer).__name__} is no cellwright layer or model from cw.load, so export_onnx needs "
        "an example of its arguments: export_onnx(module, path, inputs)"
    )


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
