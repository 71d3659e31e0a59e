"""The layers of the built-in cells. Positional arguments are torch.nn's; `Stack` describes the options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor, nn

from cellwright import cells
from cellwright.layers.bounds import keep_within_bound
from cellwright.layers.builtin import BuiltIn
from cellwright.layers.stack import Options
from cellwright.layers.stock import StockBase
from cellwright.layers.tool_support import introduce
from cellwright.registry import LAYER_NAMES

if not TYPE_CHECKING:  # a type checker cannot compute the list, and would take it for empty
    __all__ = LAYER_NAMES


class RNN(BuiltIn, StockBase, nn.RNN):
    """A drop-in for `torch.nn.RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(cells.RNNCell, device, dtype, bias=bias, nonlinearity=nonlinearity)

    @property
    def mode(self) -> str:  # type: ignore[override]
        return f"RNN_{self._equations[0].nonlinearity}".upper()

    def stock_class(self) -> type[nn.RNNBase] | None:
        return nn.RNN


class LSTM(BuiltIn, StockBase, nn.LSTM):
    """A drop-in for `torch.nn.LSTM`.

    `variant` is one of Greff et al.'s: np (PyTorch's), vanilla (with peepholes), nig, nfg, nog, niaf, noaf,
    cifg or fgr. The state of fgr is (h, c, gates); given (h, c), its gates start at zero.
    """

    mode = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        variant: str = "np",
        layer_norm: bool = False,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(
            cells.LSTMCell,
            device,
            dtype,
            bias=bias,
            proj_size=proj_size,
            variant=variant,
            layer_norm=layer_norm,
            forget_bias=forget_bias,
            chrono=chrono,
        )

    def stock_class(self) -> type[nn.RNNBase] | None:
        cell = self._equations[0]
        return nn.LSTM if cell.variant == "np" and cell.gain_c is None else None


class GRU(BuiltIn, StockBase, nn.GRU):
    """A drop-in for `torch.nn.GRU`. With `reset_after=False`, the reset gate precedes the product."""

    mode = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(
            cells.GRUCell,
            device,
            dtype,
            bias=bias,
            reset_after=reset_after,
            forget_bias=forget_bias,
            chrono=chrono,
        )

    def stock_class(self) -> type[nn.RNNBase] | None:
        return nn.GRU if self._equations[0].reset_after else None


class IRNN(BuiltIn):
    """A ReLU RNN whose recurrent matrix starts as `scale` times the identity."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scale: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(cells.IRNNCell, device, dtype, bias=bias, scale=scale)


class IndRNN(BuiltIn):
    """Independently recurrent units: h = relu(Wx + b + u * h).

    |u| is kept within `max_gain ** (1 / max_steps)`, or within 1 without `max_steps`. With `max_steps`,
    the last layer's u starts near 1, so that a loss on the last step reaches the first.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        max_steps: int | None = None,
        max_gain: float = 2.0,
        nonlinearity: str = "relu",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(
            cells.IndRNNCell,
            device,
            dtype,
            bias=bias,
            max_steps=max_steps,
            max_gain=max_gain,
            nonlinearity=nonlinearity,
        )

    def _options_of(self, layer: int) -> dict[str, Any]:
        return {"last": layer == self.num_layers - 1}

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        if self.training:
            keep_within_bound(self, self._names[index]["weight_hh"], self._equations[index])
        return super()._cell(index)


class SRU(BuiltIn):
    """Simple recurrent units. The layer's state is the one tensor c."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        highway_bias: float = 0.0,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(
            cells.SRUCell,
            device,
            dtype,
            bias=bias,
            highway_bias=highway_bias,
            forget_bias=forget_bias,
            chrono=chrono,
        )


class MinGRU(BuiltIn):
    """A GRU whose gate and candidate depend on the input alone."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(cells.MinGRUCell, device, dtype, bias=bias, forget_bias=forget_bias, chrono=chrono)


class SLSTM(BuiltIn):
    """The scalar LSTM of xLSTM, with exponential gates. The state is (h, c, n, m)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self._build(
            cells.SLSTMCell, device, dtype, bias=bias, heads=heads, forget_bias=forget_bias, chrono=chrono
        )


introduce({RNN: nn.RNN, LSTM: nn.LSTM, GRU: nn.GRU})
