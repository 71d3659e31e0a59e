"""Long short-term memory: PyTorch's, Greff et al.'s (2015) variants, and the scalar LSTM of xLSTM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, logsigmoid

from cellwright.cells.base import Cell, Mask
from cellwright.registry import LSTM_VARIANTS

_GATES = {"i": "input", "f": "forget", "o": "output"}


class LSTMCell(Cell):
    """The state is (h, c); for `fgr` it is (h, c, the previous i, f and o side by side)."""

    weight_hr: Tensor | None
    weight_peephole: Tensor | None
    weight_gates: Tensor | None
    gain_ih: Tensor | None
    gain_hh: Tensor | None
    gain_c: Tensor | None
    shift_c: Tensor | None
    recurrent_weights = ("weight_hh", "weight_gates")
    state_names = "h", "c", "gates"
    main_states = 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        proj_size: int = 0,
        variant: str = "np",
        layer_norm: bool = False,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **factory: Any,
    ) -> None:
        if variant not in LSTM_VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(LSTM_VARIANTS)}; got {variant!r}")
        if not 0 <= proj_size < hidden_size:
            raise ValueError(
                f"proj_size must be 0, or positive and smaller than hidden_size; got {proj_size}"
            )
        if variant == "nfg" and forget_bias is not None:
            raise ValueError("the nfg variant has no forget gate for forget_bias")
        blocks = len(LSTM_VARIANTS[variant])
        rows, gates = blocks * hidden_size, (blocks - 1) * hidden_size
        super().__init__(
            input_size, hidden_size, (proj_size or hidden_size, hidden_size, *[gates] * (variant == "fgr"))
        )
        self.variant, self.forget_bias, self.chrono = variant, forget_bias, chrono
        self.gate_names = tuple(_GATES[name] for name in LSTM_VARIANTS[variant] if name in _GATES)
        self.add_gates(factory, blocks, bias)
        self.add_parameters(
            factory,
            weight_hr=proj_size > 0 and (proj_size, hidden_size),
            weight_peephole=variant != "np" and (gates,),
            weight_gates=variant == "fgr" and (gates, gates),
            gain_ih=layer_norm and (rows,),
            gain_hh=layer_norm and (rows,),
            gain_c=layer_norm and (hidden_size,),
            shift_c=layer_norm and (hidden_size,),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter, value in (self.gain_ih, 1), (self.gain_hh, 1), (self.gain_c, 1), (self.shift_c, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)
        numbers = {name: number for number, name in enumerate(LSTM_VARIANTS[self.variant])}
        self.set_memory(keep=numbers.get("f"), write=numbers.get("i"))

    def forward(self, x: Tensor, state: tuple[Tensor, ...], mask: Mask = 1) -> tuple[Tensor, ...]:
        h, c = state[:2]
        from_x = _affine(x, self.weight_ih, self.gain_ih, self.bias_ih)
        from_h = _affine(h * mask, self.weight_hh, self.gain_hh, self.bias_hh)
        a_i, a_f, a_g, a_o = self._blocks(from_x + from_h, "ifgo")
        p_i, p_f, p_o = self._blocks(self.weight_peephole, "ifo")
        r_i, r_f, r_o = self._blocks(
            None if self.weight_gates is None else linear(state[2], self.weight_gates), "ifo"
        )

        i = _gate(a_i, p_i, c, r_i)
        f = 1 - i if self.variant == "cifg" else _gate(a_f, p_f, c, r_f)
        g = a_g if self.variant == "niaf" else torch.tanh(a_g)
        c = f * c + i * g
        o = _gate(a_o, p_o, c, r_o)
        h = o * self._output_activation(c)

        if self.weight_hr is not None:
            h = linear(h, self.weight_hr)
        return (h, c, torch.cat([i, f, o], -1)) if self.variant == "fgr" else (h, c)

    def _blocks(self, stacked: Tensor | None, names: str) -> list[Any]:
        """The block of each name, or None where this variant lacks it."""
        present = [name for name in names if name in LSTM_VARIANTS[self.variant]]
        blocks = {} if stacked is None else dict(zip(present, stacked.chunk(len(present), -1), strict=True))
        return [blocks.get(name) for name in names]

    def _output_activation(self, c: Tensor) -> Tensor:
        if self.gain_c is not None:
            c = layer_norm(c, c.shape[-1:], self.gain_c, self.shift_c)
        return c if self.variant == "noaf" else torch.tanh(c)


def _gate(a: Tensor | None, peephole: Tensor | None, c: Tensor, from_gates: Tensor | None) -> Any:
    """sigmoid(a + peephole * c + from_gates), of the terms that exist. A missing gate is always open."""
    if a is None:
        return 1
    if peephole is not None:
        a = a + peephole * c
    return torch.sigmoid(a if from_gates is None else a + from_gates)


def _affine(x: Tensor, weight: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    """With a gain, the product is normalised over all gates before the bias is added."""
    return linear(x, weight, bias) if gain is None else layer_norm(linear(x, weight), gain.shape, gain, bias)


class SLSTMCell(Cell):
    """Beck et al. (2024). The state is (h, c, n, m): n normalises c, and m is the log of their common scale.

    The recurrent matrix is block-diagonal: `weight_hh[head]` maps that head's units to its four gates.
    """

    state_names, gate_names = ("h", "c", "n", "m"), ("input", "forget", "output")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        heads: int = 1,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **factory: Any,
    ) -> None:
        if heads < 1 or hidden_size % heads:
            raise ValueError(f"heads must divide hidden_size {hidden_size}; got {heads}")
        super().__init__(input_size, hidden_size, (hidden_size,) * 4)
        self.heads, self.forget_bias, self.chrono = heads, forget_bias, chrono
        size, rows = hidden_size // heads, 4 * hidden_size
        self.add_parameters(
            factory, weight_ih=(rows, input_size), weight_hh=(heads, 4 * size, size), bias_ih=bias and (rows,)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.set_memory(keep=1, write=0)

    def forward(self, x: Tensor, state: tuple[Tensor, ...], mask: Mask = 1) -> tuple[Tensor, ...]:
        h, c, n, m = state
        by_head = [
            linear(part, w).chunk(4, -1)
            for part, w in zip((h * mask).chunk(self.heads, -1), self.weight_hh, strict=True)
        ]
        recurrent = torch.cat([gates[k] for k in range(4) for gates in by_head], -1)
        log_i, a_f, a_z, a_o = (linear(x, self.weight_ih, self.bias_ih) + recurrent).chunk(4, -1)
        log_f = m + logsigmoid(a_f)
        m = torch.where(n == 0, log_i, torch.maximum(log_i, log_f))
        # The clamp acts only on an empty memory, where an overflow would turn 0 * f into NaN.
        i, f = torch.exp(log_i - m), torch.exp((log_f - m).clamp(max=0))
        c, n = f * c + i * torch.tanh(a_z), f * n + i
        return torch.sigmoid(a_o) * c / n, c, n, m
