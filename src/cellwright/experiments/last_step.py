"""Networks that give one answer for a whole sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from cellwright.cells import IndRNNCell
from cellwright.layers import IRNN, IndRNN, Stack
from cellwright.registry import BUILT_IN
from cellwright.tasks.recurrent import keep_one_bias, named_layers

_STEPS_AT_FULL_RATE, _IRNN_STEPS_AT_FULL_RATE = 10, 12
_SCORED_STEPS = 16_384


class LastStep(nn.Module):
    """Maps x, shaped (time, batch, features), to `head` of the last output of `recurrent`."""

    def __init__(self, recurrent: nn.Module, head: nn.Module, length: int, slow_irnn: bool = False) -> None:
        super().__init__()
        self.recurrent, self.head, self.length, self.slow_irnn = recurrent, head, length, slow_irnn

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(x)[0][-1])

    def rate_factors(self) -> dict[Any, float]:
        """An IndRNN's last u matters on a scale of 1 / length, which one of Adam's steps would exceed."""
        layer = self.recurrent
        if self.slow_irnn and isinstance(layer, IRNN):  # its matrix and its bias act at every step, too
            repeated = [weight for name, weight in layer.named_parameters() if "weight_ih" not in name]
            return dict.fromkeys(repeated, min(1.0, _IRNN_STEPS_AT_FULL_RATE / self.length))
        last = [cell.weight_hh for cell in layer.modules() if isinstance(cell, IndRNNCell) and cell.last]
        if isinstance(layer, IndRNN):
            last = [getattr(layer, f"weight_hh_l{layer.num_layers - 1}")]
        return dict.fromkeys(last, min(1.0, _STEPS_AT_FULL_RATE / self.length))


def published_layers(
    cell: str, sizes: tuple[int, int, int], length: int, chrono: bool = False, **options: Any
) -> Stack:
    """As the papers set up a cell to remember for `length` steps. `sizes` are inputs, units and layers."""
    kind, own = BUILT_IN.get(cell, (None, {}))
    if chrono and kind in ("LSTM", "GRU", "MinGRU", "SRU", "SLSTM"):
        options["chrono"] = max(length, 2)
    elif kind == "LSTM" and own.get("variant") != "nfg":
        options["forget_bias"] = 1.0
    elif kind == "IndRNN":
        options["max_steps"] = length
    layers = named_layers(cell, *sizes, **options)
    keep_one_bias(layers, cell)
    return layers


def scored_in_batches(network: LastStep, x: Tensor) -> Tensor:
    """The network's answers, on the CPU, in memory that does not grow with the number of sequences."""
    device = next(network.parameters()).device
    return torch.cat([network(part.to(device)).cpu() for part in x.split(max(8, _SCORED_STEPS // len(x)), 1)])
