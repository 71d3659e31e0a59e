"""What every layer does: stacking, directions, states and the dropouts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from cellwright.layers.arguments import (
    ShapeError,
    check_state,
    check_weight,
    checked_choice,
    checked_flag,
    checked_rate,
    checked_size,
)
from cellwright.layers.forms import Batch, as_rows, time_major
from cellwright.layers.regularisers import regularised_step
from cellwright.scanning.job import Job, Results, pack, unpack
from cellwright.scanning.kernel_calls import widened
from cellwright.scanning.running import run
from cellwright.scanning.traces import autocast_dtype

MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda ahead, back: torch.cat([ahead, back], -1),
    "sum": lambda ahead, back: ahead + back,
    "mean": lambda ahead, back: (ahead + back) / 2,
    "product": lambda ahead, back: ahead * back,
}
_DEFAULTS = {
    "num_layers": 1,
    "batch_first": False,
    "dropout": 0,
    "bidirectional": False,
    "merge": "concat",
    "recurrent_dropout": 0,
    "weight_dropout": 0,
    "zoneout": 0,
    "recompute": None,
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
    state_shapes: tuple[tuple[int, ...], ...]  # for one sequence
    _container: Any  # how a cell's state nests
    _output_width: int | None = None  # if cells have an output apart from their state
    _starts_differ = False  # whether sequences may have different initial states
    _outputs_only = 0  # leading states that a cell never reads, and that hx leaves out
    _main_states: int  # of the others, those that a single zoneout rate applies to
    _run_packed: Callable[[int, Job], Results] | None = None  # set by `freeze`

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
        self.input_size = checked_size("input_size", input_size)
        self.hidden_size = checked_size("hidden_size", hidden_size)
        self.num_layers = checked_size("num_layers", num_layers)
        self.batch_first = checked_flag("batch_first", batch_first)
        self.bidirectional = checked_flag("bidirectional", bidirectional)
        self.merge = checked_choice("merge", merge, MERGES)
        self.recompute = None if recompute is None else checked_size("recompute", recompute)
        self.dropout = checked_rate("dropout", dropout)
        self.recurrent_dropout = checked_rate("recurrent_dropout", recurrent_dropout)
        self.weight_dropout = checked_rate("weight_dropout", weight_dropout)
        self.zoneout: float | Sequence[float] = (
            tuple(checked_rate("zoneout", rate) for rate in zoneout)
            if isinstance(zoneout, (tuple, list))
            else checked_rate("zoneout", zoneout)
        )
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=4)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "state_widths" in state:  # pickled by version 0.2, whose states were all flat
            state = state | {"state_shapes": tuple((width,) for width in state["state_widths"])}
        super().__setstate__(state)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def state_widths(self) -> tuple[int, ...]:
        return tuple([math.prod(shape) for shape in self.state_shapes])

    @property
    def output_size(self) -> int:
        return (self._output_width or self.state_shapes[0][-1]) * (
            self.directions if self.merge == "concat" else 1
        )

    def _input_width(self, index: int) -> int:
        return self.input_size if index < self.directions else self.output_size

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        """A cell, and the weights to use in place of its own, with weight dropout applied."""
        raise NotImplementedError

    def _initial_states(self, index: int, x: Tensor, batch: int) -> list[Tensor]:
        return [x.new_zeros(batch, *shape) for shape in self.state_shapes]

    def _starts(self, index: int, x: Tensor, batch: Batch) -> list[Tensor]:
        """The initial states, in the order of the batch's rows."""
        states = self._initial_states(index, x, batch.size)
        if self._starts_differ and (order := batch.order()[0]) is not None:
            return [state.index_select(0, order) for state in states]
        return states

    def _run(self, index: int, job: Job) -> Results:
        return self._run_packed(index, job) if self._run_packed else run(job, self.recompute)

    def _run_whole(self, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any] | None:
        """The call's result, where another library runs the whole stack."""
        return None

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> tuple[Any, Any]:
        """Returns the last layer's output at every step, and the final states, shaped as in torch.nn."""
        # No argument is keyword-only, as torch.onnx passes every default by position.
        if isinstance(input, Proxy):  # torch.fx records the layer as one call, as it does torch.nn's
            call = self, input, hx, lengths, resets
            return cast(Any, input.tracer.create_proxy("call_function", call_stack, call, {}))
        if result := self._run_whole(input, hx, lengths, resets):
            return result
        return self.run_cells(as_rows(input, lengths, resets, self.input_size, self.batch_first), hx)

    def run_cells(self, batch: Batch, hx: Any) -> tuple[Any, Any]:
        x, given, finals = batch.x, () if hx is None else self._given_states(hx, batch), []
        if x.dtype is not torch.float32 and autocast_dtype(x.device):
            x = widened(x)  # states and masks take their dtype from x
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            x = x.contiguous()  # as torch.nn does, so the caller may refill theirs before the backward pass
        for index in range(self.num_layers * self.directions):
            second = self.bidirectional and index % 2
            if index and not second and self.training and self.dropout:
                x = batch.dropout(x, self.dropout)
            results = self._run(index, self.job(index, x, batch, given))
            finals.append(results.states[self._outputs_only :])
            if self.bidirectional and not second:
                ahead = results.outputs[0]
            else:
                x = MERGES[self.merge](ahead, results.outputs[0]) if second else results.outputs[0]
        stacked = list(map(torch.stack if batch.batched else torch.cat, zip(*finals)))  # noqa: B905 (quicker)
        if batch.steps is not None and (back := batch.order()[1]) is not None:
            stacked = [state.index_select(1, back) for state in stacked]
        return batch.restore(x), pack(None if self._outputs_only else self._container, stacked)

    def job(self, index: int, x: Tensor, batch: Batch, given: Sequence[Sequence[Tensor]]) -> Job:
        cell, weights = self._cell(index)
        if weights:
            check_weight(next(iter(weights.values())), x)
        elif not (x.is_floating_point() or x.is_complex()):
            raise ShapeError(f"x has dtype {x.dtype}, but a layer needs floats; convert it with .to()")
        states = [] if len(given) == len(self.state_shapes) else self._starts(index, x, batch)
        if given:
            states[self._outputs_only : self._outputs_only + len(given)] = [state[index] for state in given]
        inputs = [x]
        if self.training and self.recurrent_dropout:
            mask = functional.dropout(torch.ones_like(states[0]), self.recurrent_dropout)
            inputs.append(batch.at_every_step(mask))
        zoneout = self._zoneout_rates() if self.zoneout else ()
        options = (
            self._container,
            "own" if self._output_width else "first",
            zoneout,
            self.training and any(zoneout),
        )
        reverse = self.bidirectional and index % 2 == 1
        rows = batch.lengths, batch.resets, reverse
        return Job(cell, regularised_step, options, inputs, states, *rows, weights, None, batch.steps)

    def default_state(self, input: Tensor) -> list[Tensor]:
        """The tensors of `hx` from which a call on this batch starts, if it is given none."""
        states = [job.states[self._outputs_only :] for job in self.example_jobs(input, None, None, None)]
        return [torch.stack(each) for each in zip(*states, strict=True)]

    def example_jobs(self, input: Any, hx: Any, lengths: Any, resets: Any) -> list[Job]:
        """The jobs of a call, with zeros for the input of every layer but the first."""
        batch = time_major(input, lengths, resets, self.input_size, self.batch_first)
        given = self._given_states(hx, batch)
        deeper = batch.x.new_zeros(()).expand(*batch.x.shape[:2], self.output_size)
        return [
            self.job(index, batch.x if index < self.directions else deeper, batch, given)
            for index in range(self.num_layers * self.directions)
        ]

    def _zoneout_rates(self) -> tuple[float, ...]:
        """One for each of the cell's first states."""
        zoneout, count = self.zoneout, self._main_states
        rates = (zoneout,) * count if isinstance(zoneout, (int, float)) else tuple(zoneout)
        if not count <= len(rates) <= len(self.state_shapes) - self._outputs_only:
            raise ValueError(f"zoneout must be one rate, or one for each of {count} states; got {rates}")
        return (0.0,) * self._outputs_only + rates

    def _given_states(self, hx: Any, batch: Batch) -> list[Sequence[Tensor]]:
        """For each state that the caller gave, its tensor for each cell."""
        if hx is None:
            return []
        container, states = unpack(hx, "hx")
        shapes = self.state_shapes[self._outputs_only :]
        bare = self._container is None or self._outputs_only > 0
        fewest = self._main_states if self._main_states > 1 else len(shapes)
        if len(states) not in (len(shapes), fewest) or (container is None) != bare:
            expected = "a tensor" if bare else f"a tuple of {len(shapes)} tensors"
            got = "a tensor" if container is None else f"a tuple of {len(states)}"
            raise ShapeError(f"hx must be {expected}; got {got}")
        leading = (self.num_layers * self.directions, *([batch.size] if batch.batched else []))
        for position, (state, shape) in enumerate(zip(states, shapes, strict=False)):
            check_state("hx" if bare else f"hx[{position}]", state, (*leading, *shape), batch.x)
        if batch.steps is not None and (order := batch.order()[0]) is not None:
            states = [state.index_select(1, order) for state in states]
        return [(state if batch.batched else state.unsqueeze(1)).unbind() for state in states]

    def extra_repr(self) -> str:
        changed = [
            f"{name}={getattr(self, name)!r}"
            for name, default in _DEFAULTS.items()
            if getattr(self, name) != default
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def call_stack(layer: Stack, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
    """A node of an fx graph. Hooks, and what a subclass's `forward` adds, are traced around it."""
    return Stack.forward(layer, input, hx, lengths=lengths, resets=resets)


def quick_dropout(x: Tensor, rate: float) -> Tensor:
    """On the CPU, cuts each 64-bit draw into four. Its masks are therefore not those of torch.nn."""
    levels = 1 << 16
    dropped = round(rate * levels)
    if not (x.is_cpu and 0 < dropped < levels) or torch.jit.is_tracing():
        return functional.dropout(x, rate)
    # These are the bits of `random_`, which vmap and torch.compile do not take.
    bits = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 4),), device=x.device) ^ -(2**63)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    # Arithmetic on floats, because PyTorch's comparisons and boolean masks are not vectorised.
    kept = draws.float().sub_(dropped - levels // 2 - 1).clamp_min_(0).clamp_max_(1)
    return x * kept.mul_(levels / (levels - dropped)).to(x.dtype)
