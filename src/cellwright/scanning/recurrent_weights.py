"""Finds which of a cell's weights are recurrent, from its trace."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cellwright.compiler import graph
from cellwright.compiler.tracing import Untraceable
from cellwright.scanning import traces
from cellwright.scanning.job import call_cell


def recurrent_entries(
    cell: nn.Module, input_size: int, container: type | None, states: Sequence[Tensor]
) -> dict[str, Tensor]:
    """By parameter name, booleans that mark the entries that end up in a matrix that multiplies the state."""
    inputs, widths = (((input_size,), torch.float32),), tuple(state.shape[1] for state in states)
    try:
        found, tensors = traces.find(
            cell, traces.Signature(call_cell, (None, container), inputs, widths, False, 1)
        )
    except Untraceable as error:
        raise ValueError(
            f"weight_dropout needs a cell that compiles, to find its recurrent weights: {error}"
        ) from None
    nodes, parameters = graph.ordered(found.trace.step.updates), dict(cell.named_parameters())
    recurrent = {node.attr[0] for node in nodes if node.op == "product" and node.recurrent}

    # An entry matters if a gradient reaches it. Random values keep terms from cancelling.
    generator = torch.Generator()
    names = {index: name for index, name in found.names.items() if name in parameters}
    values = {
        index: torch.rand(tensor.shape, generator=generator, device="cpu", requires_grad=True)
        if index in names
        else tensor.cpu()
        for index, tensor in enumerate(tensors)
    }
    with torch.enable_grad():
        operands = found.trace.prelude.run(values, torch.device("cpu"))
        for matrix in (operands[index] for index in recurrent if operands[index].requires_grad):
            matrix.backward(
                torch.rand(matrix.shape, generator=generator, device="cpu") + 1, retain_graph=True
            )
    entries = {
        name: (g != 0).to(parameters[name].device)
        for i, name in names.items()
        if (g := values[i].grad) is not None
    }
    if not entries:
        raise ValueError("weight_dropout found no matrix that multiplies this cell's state")
    return entries
