"""`cw.explain`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from cellwright.layers import cudnn
from cellwright.layers.builtin import BuiltIn
from cellwright.layers.fast_path import engine_of
from cellwright.layers.recurrent import initial_states
from cellwright.layers.stack import Stack
from cellwright.layers.stock import is_converted
from cellwright.scanning.api import make_job
from cellwright.scanning.explanation import Explanation, explain_jobs
from cellwright.scanning.job import pack, unpack


def explain(
    layer_or_cell: Any, x: Any, state: Any = None, *, lengths: Any = None, resets: Any = None, **options: Any
) -> Explanation:
    """Tells how `layer(x, state)` or `scan(cell, x, state, **options)` would run.

    A layer's plan is its first cell's.
    """
    if is_converted(layer_or_cell):
        layer_or_cell = engine_of(layer_or_cell)
    if isinstance(layer_or_cell, nn.RNNBase) and not isinstance(layer_or_cell, Stack):
        raise TypeError("this is one of torch.nn's layers; explain cw.convert(layer)")
    if isinstance(layer_or_cell, BuiltIn) and cudnn.takes(layer_or_cell, x, lengths, resets):
        return Explanation("cudnn", "it is a stock layer, and our kernels are not measured to be faster")
    with torch.random.fork_rng(devices=[]):  # jobs draw their dropout masks
        options.pop("recompute", None)
        if isinstance(layer_or_cell, Stack):
            return explain_jobs(layer_or_cell.example_jobs(x, state, lengths, resets))
        state = _zero_state(layer_or_cell, x) if state is None else state
        return explain_jobs([make_job(layer_or_cell, x, state, lengths=lengths, resets=resets, **options)])


def _zero_state(cell: Any, x: Any) -> Any:
    container, inputs = unpack(x, "x")
    if isinstance(cell, nn.Module) and inputs[0].dim() > 1:
        like, batch = inputs[0], inputs[0].shape[1]
        if hasattr(cell, "initial_state") or hasattr(cell, "hidden_size"):
            return pack(*initial_states(cell, batch, getattr(cell, "hidden_size", 0), like))
        # The width of a lone state is that of one of the cell's weights.
        for width in sorted({size for weight in cell.parameters() for size in weight.shape}, reverse=True):
            zeros = like.new_zeros(batch, width)
            if _accepts(cell, pack(container, [each[0] for each in inputs]), zeros):
                return zeros
    raise ValueError("state must be given: it cannot be told from this cell and x")


def _accepts(cell: nn.Module, x: Any, state: Tensor) -> bool:
    try:
        return cell(x, state).shape == state.shape
    except (RuntimeError, TypeError, ValueError, AttributeError):
        return False
