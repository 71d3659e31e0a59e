"""What the built-in cells share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

Mask = Tensor | float


class Cell(nn.Module):
    """`forward(x, state, mask=1)` returns the new state; `mask` is the recurrent dropout's, if any."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    forget_bias: float | None = None
    chrono: int | None = None  # the longest dependency to prepare the gates for, in steps
    recurrent_weights: tuple[str, ...] = ("weight_hh",)  # what `weight_dropout` masks
    state_names: tuple[str, ...] = ("h",)
    gate_names: tuple[str, ...] = ()  # in the order of their computation
    outputs_only = 0  # leading states that the cell never reads; a layer leaves them out of its own state
    main_states = 1  # of the others, those that must be given, and that a single zoneout rate applies to

    def __init__(
        self, input_size: int | None, hidden_size: int, state_widths: tuple[int, ...] | None = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.state_widths = state_widths or (hidden_size,)

    def add_parameters(self, factory: dict[str, Any], **shapes: tuple[int, ...] | bool) -> None:
        """Registers a parameter of each shape, and None for each `False`."""
        for name, shape in shapes.items():
            parameter = None if isinstance(shape, bool) else nn.Parameter(torch.empty(shape, **factory))
            self.register_parameter(name, parameter)

    def add_gates(self, factory: dict[str, Any], gates: int, bias: bool) -> None:
        """The four parameters of torch.nn's cells."""
        assert self.input_size is not None
        rows = gates * self.hidden_size
        matrices = {"weight_ih": (rows, self.input_size), "weight_hh": (rows, self.state_widths[0])}
        self.add_parameters(factory, **matrices, bias_ih=bias and (rows,), bias_hh=bias and (rows,))

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def set_gate_bias(self, gate: int, value: float | Tensor) -> None:
        """Makes the biases of gate number `gate` sum to `value`."""
        for bias, share in (self.bias_ih, value), (getattr(self, "bias_hh", None), 0):
            if bias is not None:
                bias.detach().view(-1, self.hidden_size)[gate] = share

    def set_memory(self, keep: int | None, write: int | None = None) -> None:
        """Applies `forget_bias` or `chrono`, given the numbers of the gates that keep and write the state."""
        if self.forget_bias is None and self.chrono is None:
            return
        if self.bias_ih is None:
            raise ValueError(f"{'forget_bias' if self.chrono is None else 'chrono'} needs bias=True")
        value: Any = self.forget_bias
        if self.chrono is not None:
            if self.forget_bias is not None or self.chrono < 2:
                raise ValueError(f"chrono must be 2 or more steps, without forget_bias; got {self.chrono}")
            # Tallec and Ollivier (2018): each unit remembers for a time of its own, and writes as slowly.
            value = self.bias_ih.new_empty(self.hidden_size, dtype=torch.float32)
            value = value.uniform_(1, self.chrono - 1).log()
        if keep is not None:
            self.set_gate_bias(keep, value)
        if write is not None and (keep is None or self.chrono is not None):
            self.set_gate_bias(write, -value)

    def initial_state(self, batch: int) -> Tensor | tuple[Tensor, ...]:
        like = next(self.parameters())
        states = tuple(like.new_zeros(batch, width) for width in self.state_widths)
        return states if len(states) > 1 else states[0]

    initial_state.gives_zeros = True  # type: ignore[attr-defined]  # so resets need not read it

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"
