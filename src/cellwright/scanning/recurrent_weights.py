"""Finds which of a cell's weights are recurrent, from its trace."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from cellwright.scanning import traces
from cellwright.scanning.job import Job
from cellwright.scanning.reports import describe


def recurrent_entries(job: Job) -> dict[str, Tensor | None]:
    """By parameter, the entries that end up in a matrix that multiplies the state; None if all do."""
    found, reach = traces.find(job, traces.reach_of(job), traces.request_of(job))
    if not isinstance(found, traces.Found):
        raise ValueError(
            f"weight_dropout needs a cell that compiles, to find its matrices: {describe(found)}"
        )
    step, tensors = found.trace.step, {index: reach.tensors[at] for index, at in found.sources.items()}
    first = len(step.fixed_inputs)
    recurrent = {first + node.attr[0] for node in step.nodes if node.op == "product" and node.recurrent}
    parameters = {id(parameter): name for name, parameter in job.cell.named_parameters()}
    names = {index: parameters[id(tensor)] for index, tensor in tensors.items() if id(tensor) in parameters}

    # An entry matters if a gradient reaches it. Random values keep terms from cancelling.
    cpu = torch.device("cpu")
    draw = functools.partial(torch.rand, generator=torch.Generator(), dtype=torch.float32, device=cpu)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        values = {
            index: draw(tensor.shape, requires_grad=index in names)
            if tensor.is_floating_point()
            else tensor.cpu()
            for index, tensor in tensors.items()
        }
        operands = found.trace.prelude.run(values, cpu)
        for matrix in (operands[index] for index in recurrent if operands[index].requires_grad):
            matrix.backward(draw(matrix.shape) + 1, retain_graph=True)
    reached = {name: gradient != 0 for i, name in names.items() if (gradient := values[i].grad) is not None}
    if not reached:
        raise ValueError("weight_dropout found no matrix that multiplies this cell's state")
    return {name: None if entries.all() else entries for name, entries in reached.items()}
