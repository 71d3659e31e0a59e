"""Finds which of a cell's weights are recurrent, from its trace."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from cellwright.compiler import graph
from cellwright.compiler.tracing import Untraceable
from cellwright.scanning import traces
from cellwright.scanning.job import call_cell


def recurrent_entries(
    cell: nn.Module, input_size: int, container: type | None, state_widths: tuple[int, ...]
) -> dict[str, Tensor | None]:
    """By parameter, the entries that end up in a matrix that multiplies the state; None if all do."""
    inputs = (((input_size,), torch.float32),)
    signature = traces.Signature(call_cell, (None, container), inputs, state_widths, False, 1)
    try:
        found, tensors = traces.find(cell, signature)
    except Untraceable as error:
        raise ValueError(
            f"weight_dropout needs a cell that compiles, to find its matrices: {error}"
        ) from None
    nodes, parameters = graph.ordered(found.trace.step.updates), dict(cell.named_parameters())
    recurrent = {node.attr[0] for node in nodes if node.op == "product" and node.recurrent}
    names = {index: name for index, name in found.names.items() if name in parameters}

    # An entry matters if a gradient reaches it. Random values keep terms from cancelling.
    cpu = torch.device("cpu")
    draw = functools.partial(torch.rand, generator=torch.Generator(), dtype=torch.float32, device=cpu)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        values = {
            index: draw(tensor.shape, requires_grad=index in names)
            if tensor.is_floating_point()
            else tensor.cpu()
            for index, tensor in enumerate(tensors)
        }
        operands = found.trace.prelude.run(values, cpu)
        for matrix in (operands[index] for index in recurrent if operands[index].requires_grad):
            matrix.backward(draw(matrix.shape) + 1, retain_graph=True)
    reached = {name: gradient != 0 for i, name in names.items() if (gradient := values[i].grad) is not None}
    if not reached:
        raise ValueError("weight_dropout found no matrix that multiplies this cell's state")
    return {name: None if entries.all() else entries for name, entries in reached.items()}
