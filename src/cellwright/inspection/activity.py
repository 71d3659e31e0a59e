"""States and gates over one input, and what single neurons do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.cells import IndRNNCell
from cellwright.errors import InputError
from cellwright.inspection import heat_maps
from cellwright.inspection.recording import Recorded, for_json, record
from cellwright.scanning.job import with_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GATE_OPERATIONS = torch.ops.aten.sigmoid, torch.ops.aten.sigmoid_, torch.ops.aten.exp
_EXAMPLES_AT_ONCE = 16


class Layer(NamedTuple):
    """Values are shaped (time, units)."""

    states: dict[str, Tensor]
    gates: dict[str, Tensor]
    memory_times: Tensor | None  # IndRNN only: steps until a unit's trace falls to 1/e, -1 / ln|u|


class Readout(NamedTuple):
    """A line fitted from one neuron's last output to the targets."""

    neuron: int
    weight: float
    bias: float
    mean_squared_error: float  # on the examples that did not choose it
    variance: float  # of those examples' targets: the error of a constant answer

    def describe(self) -> str:
        return (
            f"neuron {self.neuron}, read as {self.weight:.3g} h {'+-'[self.bias < 0]} {abs(self.bias):.3g}, "
            f"has a mean squared error of {self.mean_squared_error:.2g} (a constant: {self.variance:.2g})"
        )


@dataclass(frozen=True)
class Activity:
    x: Tensor  # (time, features)
    layers: dict[str, Layer]
    steps: Sequence[str] | None = None  # a label for each
    readout: Readout | None = None

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"layer": name, "value": kind, "units": values.shape[-1]}
            | {statistic: getattr(values, statistic)().item() for statistic in ("min", "median", "max")}
            for name, layer in self.layers.items()
            for kind, values in (layer.states | layer.gates | {"memory time": layer.memory_times}).items()
            if values is not None
        ]

    def as_json(self) -> dict[str, Any]:
        layers = {
            name: {
                "states": {kind: for_json(values.round(decimals=6)) for kind, values in layer.states.items()},
                "gates": {kind: for_json(values.round(decimals=6)) for kind, values in layer.gates.items()},
                "memory_times": None if layer.memory_times is None else for_json(layer.memory_times),
            }
            for name, layer in self.layers.items()
        }
        return {"steps": self.steps, "layers": layers, "readout": self.readout and self.readout._asdict()}

    def figure(self) -> "Figure":
        return heat_maps.draw(self)


def neurons(module: nn.Module, x: Tensor, steps: Sequence[str] | None = None) -> Activity:
    """Every state and gate of every recurrence in `module`, over one sequence shaped (time, features).

    A gate is whatever a cell takes the sigmoid or the exponential of; a user's cell may name its states and
    gates with the attributes `state_names` and `gate_names`.
    """
    if x.dim() != 2 or not len(x):
        raise InputError(f"x has the shape {tuple(x.shape)}; give one sequence, shaped (time, features)")
    with torch.no_grad():
        _, recorded = record(module, x.unsqueeze(1 - getattr(module, "batch_first", False)))
        return Activity(x.detach().cpu(), {each.name: _layer(each) for each in recorded}, steps)


@torch.no_grad()
def best_neuron(module: nn.Module, x: Tensor, targets: Tensor) -> Readout:
    """The neuron whose last output alone best predicts `targets`, given a time-major batch.

    Half of the examples choose and fit it, and the other half score it.
    """
    last = torch.cat([module(part)[0][-1] for part in x.split(_EXAMPLES_AT_ONCE, 1)]).double()
    (fitted, scored), (known, unknown) = last.chunk(2), targets.double().flatten().chunk(2)
    centred = fitted - fitted.mean(0)
    covariance, spread = (known - known.mean()) @ centred, centred.square().sum(0)
    weights = (covariance / spread).nan_to_num(0)  # a silent neuron has no spread
    neuron = int((weights * covariance).argmax())
    weight = weights[neuron].item()
    bias = (known.mean() - weight * fitted[:, neuron].mean()).item()
    error = (weight * scored[:, neuron] + bias - unknown).square().mean().item()
    return Readout(neuron, weight, bias, error, unknown.var(correction=0).item())


def _layer(recorded: Recorded) -> Layer:
    job, states = recorded.job, [state[:, 0] for state in recorded.states]
    cell = with_weights(job.cell, job.weights)
    # With every step's state known, all steps can be taken again as one batch.
    previous = [
        torch.cat([state[1:], first] if job.reverse else [first, state[:-1]])
        for state, first in zip(states, job.states, strict=True)
    ]
    with _GateRecorder(len(states[0]), states[0].shape[1], getattr(cell, "hidden_size", None)) as recorder:
        job.call(cell, [x[:, 0] for x in job.inputs], previous, *job.options)
    times = None
    if isinstance(cell, IndRNNCell):
        u = cell.weight_hh.abs().clamp(max=cell.bound)
        times = (-1 / u.log()).where(u < 1, math.inf)
    state_names, gate_names = (getattr(cell, f"{kind}_names", ()) for kind in ("state", "gate"))
    return Layer(_named(states, state_names, "state"), _named(recorder.gates, gate_names, "gate"), times)


def _named(values: list[Tensor], names: Sequence[str], kind: str) -> dict[str, Tensor]:
    return {f"{kind} {names[i] if i < len(names) else i + 1}": value for i, value in enumerate(values)}


class _GateRecorder(internals.TorchDispatchMode):
    def __init__(self, rows: int, first_width: int, hidden_size: int | None) -> None:
        super().__init__()
        self.rows, self.width = rows, hidden_size or first_width
        self.gates: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _GATE_OPERATIONS and result.dim() > 1 and len(result) == self.rows:
            values = result.flatten(1).clone()
            side_by_side = values.shape[1] % self.width == 0
            self.gates += values.split(self.width, 1) if side_by_side else [values]
        return result
