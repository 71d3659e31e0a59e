"""What every layer does: stacking, directions, states and the dropouts."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.forms import Batch, ShapeError, time_major
from cellwright.layers.regularisers import regularised_step
from cellwright.scanning.checks import check_device
from cellwright.scanning.choice import COMPILED_DTYPES
from cellwright.scanning.job import Job, pack, unpack
from cellwright.scanning.running import autocast_dtype, run

MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda ahead, back: torch.cat([ahead, back], -1),
    "sum": lambda ahead, back: ahead + back,
    "mean": lambda ahead, back: (ahead + back) / 2,
    "product": lambda ahead, back: ahead * back,
}


class Options(TypedDict, total=False):
    """The keyword arguments that every layer takes beyond torch.nn's."""

    merge: str
    recurrent_dropout: float
    weight_dropout: float
    zoneout: float | Sequence[float]
    recompute: int | None


class Stack(nn.Module):
    """The base of all layers, called as `layer(x, hx=None, *, lengths=None, resets=None)`.

    Args:
        dropout: between layers, drawn anew at each step.
        merge: how each layer joins its two directions: concat, sum, mean or product.
        recurrent_dropout: one mask for each sequence on the hidden state.
        weight_dropout: one mask for each call on the recurrent weights.
        zoneout: the chance that a unit keeps its old value; one rate, or one for each state.
        recompute: keep activations for this many steps at a time, and compute the others again.
    """

    # Subclasses set these once their cells exist. Cells are numbered as hx is: by layer, then direction.
    state_widths: tuple[int, ...]
    _container: type | None  # of a cell's state
    _outputs_only = 0
    _main_states: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        *,
        merge: str = "concat",
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float | Sequence[float] = 0.0,
        recompute: int | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in (sizes | ({} if recompute is None else {"recompute": recompute})).items():
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(f"{name} must be an integer, not {type(size).__name__}")
            if size < 1:
                raise ValueError(f"{name} must be greater than zero; got {size}")
        if merge not in MERGES:
            raise ValueError(f"merge must be one of {', '.join(MERGES)}; got {merge!r}")
        self.input_size, self.hidden_size, self.num_layers = (
            int(input_size),
            int(hidden_size),
            int(num_layers),
        )
        self.batch_first, self.bidirectional, self.merge, self.recompute = (
            batch_first,
            bidirectional,
            merge,
            recompute,
        )
        self.dropout = _rate("dropout", dropout)
        self.recurrent_dropout = _rate("recurrent_dropout", recurrent_dropout)
        self.weight_dropout = _rate("weight_dropout", weight_dropout)
        many = isinstance(zoneout, Sequence)
        self.zoneout: Any = (
            tuple(_rate("zoneout", rate) for rate in zoneout) if many else _rate("zoneout", zoneout)
        )  # type: ignore[union-attr]
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=4)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        return self.state_widths[0] * (self.directions if self.merge == "concat" else 1)

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        """A cell, and the weights to use in place of its own, with weight dropout applied."""
        raise NotImplementedError

    def _initial_states(self, index: int, x: Tensor) -> list[Tensor]:
        return [x.new_zeros(x.shape[1], width) for width in self.state_widths]

    def _run(self, index: int, job: Job) -> list[Tensor]:
        return run(job, self.recompute)

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        """Returns the last layer's output at every step, and the final states, shaped as in torch.nn."""
        batch = time_major(input, lengths, resets, self.input_size, self.batch_first)
        x, given, finals = batch.x, self._given_states(hx, batch), []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = functional.dropout(x, self.dropout)
            outputs = []
            for index in range(layer * self.directions, (layer + 1) * self.directions):
                output, *states = self._run(index, self.job(index, x, batch, given))
                outputs.append(output)
                finals.append(states[self._outputs_only :])
            x = MERGES[self.merge](*outputs) if self.bidirectional else outputs[0]
        stacked = [
            torch.stack(states) if batch.batched else torch.cat(states)
            for states in zip(*finals, strict=True)
        ]
        return batch.restore(x), pack(None if self._outputs_only else self._container, stacked)

    def job(self, index: int, x: Tensor, batch: Batch, given: Sequence[Sequence[Tensor]]) -> Job:
        cell, weights = self._cell(index)
        self._check_input(x, next(iter(weights.values()), None))
        states = [] if len(given) == len(self.state_widths) else self._initial_states(index, x)
        states[self._outputs_only : self._outputs_only + len(given)] = [state[index] for state in given]
        inputs = [x]
        if self.training and self.recurrent_dropout:
            mask = functional.dropout(torch.ones_like(states[0]), self.recurrent_dropout)
            inputs.append(mask.expand(x.shape[0], -1, -1))
        zoneout = self._zoneout_rates()
        options = self._container, zoneout, self.training and any(zoneout)
        reverse = self.bidirectional and index % 2 == 1
        return Job(
            cell, regularised_step, options, inputs, states, batch.lengths, batch.resets, reverse, 1, weights
        )

    def _zoneout_rates(self) -> tuple[float, ...]:
        rates = self.zoneout if isinstance(self.zoneout, tuple) else (self.zoneout,) * self._main_states
        if not self._main_states <= len(rates) <= len(self.state_widths) - self._outputs_only:
            raise ValueError(
                f"zoneout must be one rate, or one for each of {self._main_states} states; got {rates}"
            )
        return (0.0,) * self._outputs_only + rates

    def _check_input(self, x: Tensor, weight: Tensor | None) -> None:
        if weight is not None:
            check_device("the layer", weight, x.device)
            _check_dtype("x", x, "the layer's weights", weight)

    def _given_states(self, hx: Any, batch: Batch) -> list[Sequence[Tensor]]:
        """For each state that the caller gave, its tensor for each cell."""
        if hx is None:
            return []
        container, states = unpack(hx, "hx")
        widths = self.state_widths[self._outputs_only :]
        if len(states) not in (len(widths), self._fewest_states()) or (container is None) != (
            self._state_is_bare()
        ):
            expected = "a tensor" if self._state_is_bare() else f"a tuple of {len(widths)} tensors"
            raise ShapeError(
                f"hx must be {expected}; got {'a tensor' if container is None else f'a tuple of {len(states)}'}"
            )
        leading = (self.num_layers * self.directions, *([batch.x.shape[1]] if batch.batched else []))
        for position, (state, width) in enumerate(zip(states, widths, strict=False)):
            name = "hx" if container is None else f"hx[{position}]"
            if state.shape != (*leading, width):
                raise ShapeError(f"{name} must have shape {(*leading, width)}; got {tuple(state.shape)}")
            check_device(name, state, batch.x.device)
            _check_dtype(name, state, "x", batch.x)
        return [(state if batch.batched else state.unsqueeze(1)).unbind() for state in states]

    def _state_is_bare(self) -> bool:
        return self._container is None or self._outputs_only > 0

    def _fewest_states(self) -> int:
        return self._main_states if self._main_states > 1 else len(self.state_widths) - self._outputs_only

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "merge": "concat", "recompute": None}
        names = [
            *defaults,
            "batch_first",
            "dropout",
            "bidirectional",
            "recurrent_dropout",
            "weight_dropout",
            "zoneout",
        ]
        values = {name: getattr(self, name) for name in names}
        changed = [f"{name}={value!r}" for name, value in values.items() if value != defaults.get(name, 0)]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def _rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {rate!r}")
    return float(rate)


def _check_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        narrowed = (
            autocast_dtype(tensor.device)
            and tensor.dtype in COMPILED_DTYPES
            and other.dtype in COMPILED_DTYPES
        )
        if not narrowed:
            raise ShapeError(
                f"{name} has dtype {tensor.dtype}, unlike {other_name} ({other.dtype}); convert it with .to()"
            )
