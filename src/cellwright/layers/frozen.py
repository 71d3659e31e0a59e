"""Inference-only snapshots of layers, for serving and streaming."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from cellwright.layers.stack import Stack
from cellwright.scanning.choice import is_plain_call
from cellwright.scanning.forcing import backend
from cellwright.scanning.frozen import FrozenCell
from cellwright.scanning.job import pack, shallow_copy
from cellwright.scanning.programs import load_backend

Module = TypeVar("Module", bound=nn.Module)

PRECISIONS = ("float32", "bfloat16", "int8")
_SIZES = ("input_size", "hidden_size", "output_size", "num_layers", "bidirectional", "batch_first")


def freeze(layer: Stack, precision: str = "float32") -> FrozenLayer:
    """A snapshot of `layer` in eval mode, called like it, with its weights packed once. No gradient flows.

    `precision` is that of the matrix products: float32, bfloat16 or int8. Inputs, states and gates stay
    as they are. A processor without instructions for a narrow precision uses float32.
    """
    if not isinstance(layer, Stack):
        raise TypeError(f"freeze takes a cellwright layer, not {type(layer).__name__}; see cw.convert")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    return FrozenLayer(snapshot_of(layer), precision)


def snapshot_of(layer: Module) -> Module:
    """A copy in eval mode that needs no gradients."""
    # Pruning and the older weight norm keep a computed tensor, which deepcopy refuses.
    values = [value for module in layer.modules() for value in vars(module).values()]
    computed = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor)}
    return copy.deepcopy(layer, computed).eval().requires_grad_(False)


class FrozenLayer(nn.Module):
    """What `freeze` returns. It has no parameters to change; `precision` is the one really in use."""

    def __init__(self, snapshot: Stack, precision: str) -> None:
        super().__init__()
        cells = [FrozenCell(precision) for _ in range(snapshot.num_layers * snapshot.directions)]
        layer = shallow_copy(snapshot, _run=lambda index, job: cells[index].run(job))
        self._layers = snapshot, layer  # in a tuple, out of reach of `to` and `load_state_dict`
        self._asked = precision
        vars(self).update({name: getattr(snapshot, name) for name in _SIZES})

        hooked = layer._forward_hooks or layer._forward_pre_hooks or type(layer).forward is not Stack.forward
        # A hook may compute the weights, so the first call packs those. A spare cell tells the precision.
        eager = [FrozenCell(precision)] if hooked else cells
        like = next(snapshot.parameters(), torch.zeros(()))
        jobs = layer.example_jobs(like.new_zeros(1, 1, layer.input_size), None, None, None)
        with (
            torch.autocast(like.device.type, enabled=False),
            torch.random.fork_rng(devices=[]),
            backend("cpu"),
        ):
            packed = [found for cell, job in zip(eager, jobs, strict=False) if (found := cell.packed(job))]
        self.precision: str = packed[0][1].precision if packed else str(like.dtype).removeprefix("torch.")

        simple = like.dtype == torch.float32 and not (layer.bidirectional or layer._outputs_only)
        self._chain = None
        if (
            simple
            and not hooked
            and len(packed) == len(cells)
            and not any(trace.noise for trace, _ in packed)
        ):
            starts = [torch.stack(states) for states in zip(*(job.states for job in jobs), strict=True)]
            chain = load_backend("cpu").Chain([frozen for _, frozen in packed])
            self._chain = chain, layer._container, layer.batch_first, not any(map(torch.any, starts))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # nn.Module's own call is a tenth of a streaming step, and does nothing without hooks.
        if (
            self._forward_hooks
            or self._forward_pre_hooks
            or _global_forward_hooks
            or _global_forward_pre_hooks
        ):
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        # A streaming step takes a few microseconds, so its plain form has a short way of its own.
        if self._chain and lengths is None and resets is None and type(input) is Tensor and is_plain_call():
            chain, container, batch_first, starts_at_zero = self._chain
            if (type(hx) is (container or Tensor) and (container is None or hx)) or (
                hx is None and starts_at_zero
            ):
                x = input.transpose(0, 1) if batch_first and input.dim() == 3 else input
                if results := chain.run(x, (hx,) if type(hx) is Tensor else hx or ()):
                    y, finals = results
                    return y.transpose(0, 1) if batch_first else y, pack(container, finals)
        given = {"hx": hx, "lengths": lengths, "resets": resets}  # a subclass's forward may take fewer
        with torch.no_grad():
            return self._layers[1](
                input, **{name: value for name, value in given.items() if value is not None}
            )

    @property
    def snapshot(self) -> Stack:
        """The layer as it was frozen. It must not be changed."""
        return self._layers[0]

    def __reduce__(self) -> tuple:
        return FrozenLayer, (self._layers[0], self._asked)

    def extra_repr(self) -> str:
        return f"{self._layers[0]}, precision={self.precision!r}"
