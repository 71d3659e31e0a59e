"""Layers of built-in cells, with their parameters named as torch.nn names them."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.cells import Cell
from cellwright.layers import cudnn
from cellwright.layers.arguments import check_weight, checked_flag
from cellwright.layers.chains import chain_of_stack
from cellwright.layers.forms import outline, time_major
from cellwright.layers.stack import Stack, quick_dropout
from cellwright.layers.stock import are_products_wrapped, is_exporting_to_onnx
from cellwright.scanning.chains import Chained, Chains, Part, live_part, stand_in
from cellwright.scanning.choice import forced, is_plain_call
from cellwright.scanning.job import Job, unpack, with_weights
from cellwright.scanning.traces import seal, seal_of

_FLAGS = ("bias", "layer_norm", "reset_after")


class BuiltIn(Stack):
    """The layer owns `weight_ih_l0` and so on, so that state dicts, hooks and parametrizations find them.

    Its cells are kept only for their equations: their parameters are empty, and are supplied at each call.
    """

    bias: bool
    proj_size = 0

    def _build(
        self, make_cell: Callable[..., Cell], device: Any, dtype: torch.dtype | None, **options: Any
    ) -> None:
        """`options` go to each cell, and become attributes of the layer."""
        options |= {name: checked_flag(name, options[name]) for name in _FLAGS if name in options}
        equations, self._options = [], tuple(options)
        self._names: list[dict[str, str]] = []
        self.__dict__.update(options)
        for index in range(self.num_layers * self.directions):
            layer, reverse = divmod(index, self.directions)
            sizes = self._input_width(index), self.hidden_size
            cell = make_cell(*sizes, **options, **self._options_of(layer), device=device, dtype=dtype)
            self.state_shapes = tuple((width,) for width in cell.state_widths)
            self._names.append(
                {name: f"{name}_l{layer}{'_reverse' * reverse}" for name, _ in cell.named_parameters()}
            )
            for name, full_name in self._names[-1].items():
                parameter = getattr(cell, name)
                self.register_parameter(full_name, parameter)
                setattr(cell, name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
            equations.append(cell)
            seal(cell)
        self._equations: tuple[Any, ...] = tuple(equations)
        self._container = tuple if len(self.state_widths) > 1 else None
        self._outputs_only, self._main_states = cell.outputs_only, cell.main_states
        self._zoneout_rates()
        if not cell.recurrent_weights and (self.recurrent_dropout or self.weight_dropout):
            problem = f"{type(self).__name__} has no recurrent weights"
            warnings.warn(f"{problem}: recurrent_dropout and weight_dropout do nothing", stacklevel=3)
        self.flatten_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_options", ()) and value != getattr(self, name):
            raise AttributeError(f"{name} is built into the layer's cells; make a new layer to change it")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for cell in self._equations:
            seal(cell)
        self.flatten_parameters()

    def stock_class(self) -> type[nn.RNNBase] | None:
        """The torch.nn layer with the same equations, if there is one."""
        return None

    def has_stock_equations(self) -> bool:
        """Whether torch.nn's layer, given these weights, would compute the same in training and in eval."""
        changed = self.recurrent_dropout or self.weight_dropout or any(self._zoneout_rates())
        return self.stock_class() is not None and self.merge == "concat" and not changed

    def _run_whole(self, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any] | None:
        if lengths is resets is None and (results := self.run_chained(input, hx)):
            return results
        observed = is_exporting_to_onnx() or are_products_wrapped()  # by tools that know torch.nn's operator
        if observed and lengths is resets is forced() is None and self.has_stock_equations():
            stock: Any = self.stock_class()
            return stock.forward(self, input, hx)
        if not cudnn.takes(self, input, lengths, resets):
            return None
        form = self.input_size, self.batch_first
        batch = outline(input, *form) if lengths is None else time_major(input, lengths, None, *form)
        check_weight(self.weights(0)["weight_ih"], batch.x)
        self._given_states(hx, batch)
        return cudnn.run(self, input, hx) if lengths is None else cudnn.run_padded(self, batch, hx)

    def run_chained(self, x: Any, hx: Any) -> tuple[Any, Any] | None:
        """The result of a call, if it can run in one launch."""
        if not is_plain_call() or internals.is_any_autocast_enabled() or are_products_wrapped():
            return None
        own = self.__dict__  # a module's attributes are slow to read
        drops = own["training"] and (own["dropout"] or own["recurrent_dropout"] or own["weight_dropout"])
        if drops or own["zoneout"] or own.get("_run_packed"):
            return None
        weights, grad_mode = own["_parameters"], torch.is_grad_enabled()
        if grad_mode and getattr(next(iter(weights.values()), None), "requires_grad", False):
            return None  # spares training the look-up
        settings = seal_of(own["_equations"][0]), own["batch_first"], own["merge"], grad_mode, *weights
        return _chains.run(self, x, hx, weights.values(), settings)

    def _chain(self, x: Tensor, hx: Any) -> Chained | None:
        own: dict[str, Any] = self._parameters
        given = [x, *unpack(hx, "hx", may_be_empty=True)[1], *own.values()]
        computes_weights = any(full not in own for names in self._names for full in names.values())
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        overrides = type(self).job is not Stack.job or type(self).weights is not BuiltIn.weights
        if computes_weights or needs_gradients or overrides:
            return None
        weights = {name: stand_in(weight) for name, weight in own.items()}

        def part_of(index: int, job: Job) -> Part | None:
            return live_part(job, [weights[name] for name in self._names[index].values()])

        return chain_of_stack(self, x, hx, part_of, list(weights.values()))

    def _options_of(self, layer: int) -> dict[str, Any]:
        return {}

    def weights(self, index: int) -> dict[str, Tensor]:
        """A cell's weights, by the cell's names for them."""
        own: dict[str, Any] = self._parameters  # quicker than getattr, which parametrized weights need
        return {
            name: own[full] if full in own else getattr(self, full)
            for name, full in self._names[index].items()
        }

    def cell(self, index: int) -> Any:
        """Cell number `index` as a module that shares this layer's parameters, for use with `cw.scan`."""
        return with_weights(self._equations[index], self.weights(index))

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        cell, weights = self._equations[index], self.weights(index)
        if self.training and self.weight_dropout:
            for name in cell.recurrent_weights:
                if name in weights:
                    weights[name] = quick_dropout(weights[name], self.weight_dropout)
        return cell, weights

    def reset_parameters(self) -> None:
        for index in range(len(self._equations)):
            self.cell(index).reset_parameters()

    def flatten_parameters(self) -> None:
        """Puts the weights where cuDNN wants them, as moving or copying the layer also does."""
        cudnn.flatten(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.flatten_parameters()
        return self

    @property
    def all_weights(self) -> list[list[Any]]:
        return [list(self.weights(index).values()) for index in range(len(self._equations))]

    def extra_repr(self) -> str:
        defaults = inspect.signature(type(self._equations[0])).parameters
        changed = [name for name in self._options if getattr(self, name) != defaults[name].default]
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)!r}" for name in changed)])


# They hold no weights, so layers with the same equations share them.
_chains = Chains(BuiltIn._chain, waits=True)
