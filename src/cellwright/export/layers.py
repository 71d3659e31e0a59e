"""The interfaces of layers."""

from __future__ import annotations

import numpy as np
from torch import Tensor, nn

from cellwright import layers
from cellwright.interface import Caller, ExportOptions, Input, Interface, Recurrent, call_recurrent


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
