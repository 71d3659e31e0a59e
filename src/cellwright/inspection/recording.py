"""One call of a module, with every state of every recurrence in it laid open."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cellwright.errors import InputError
from cellwright.layers.snapshots import snapshot_of
from cellwright.scanning.job import Job, Results
from cellwright.scanning.plain_loop import Run, watching

MOST_VALUES = 1 << 27  # of all states at all steps


class Recorded(NamedTuple):
    job: Job
    layer: int  # from 1
    states: list[Tensor]  # each (time, batch, width)
    # Zeros that are added to the states at each step. Their gradient is that of the states along every
    # path, while a scan's outputs miss the path to the next step.
    probes: list[Tensor]

    @property
    def name(self) -> str:
        return f"layer {self.layer}" + " reverse" * self.job.reverse


def record(module: nn.Module, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, list[Recorded]]:
    """The time-major output, and the recurrences in order.

    A copy of the module runs on the CPU, in evaluation mode and in float64, whose range holds gradients
    that float32 would round to zero or infinity.
    """
    recorded: list[Recorded] = []

    def watch(job: Job, run: Run) -> Results:
        steps, count = job.size()[0], len(job.states)
        earlier = sum(state.numel() for each in recorded for state in each.states)
        if earlier + steps * sum(state.numel() for state in job.states) > MOST_VALUES:
            raise InputError(
                f"the states hold over {MOST_VALUES:,} values; inspect a shorter or smaller input"
            )
        probes = [state.new_zeros(steps, *state.shape).requires_grad_() for state in job.states]
        options = job.call, job.options
        probed = job._replace(call=_probed, options=options, inputs=[*job.inputs, *probes])
        try:
            results = run(probed)
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise
            raise InputError(
                f"{type(job.cell).__name__} does not run in float64, as inspection needs; "
                "give the tensors that its forward makes dtype=x.dtype"
            ) from error
        layer = (recorded[-1].layer if recorded else 0) + (not job.reverse or not recorded)
        recorded.append(Recorded(job, layer, [state.detach() for state in results.outputs[:count]], probes))
        return Results(results.outputs[count:], results.states, results.structure)

    twin, x = _widened_copy(module), _widened(x.detach())
    with watching(watch):
        result = twin(x) if lengths is None else twin(x, lengths=lengths)
    if not recorded:
        raise InputError(f"{type(module).__name__} runs no cellwright layer or scan; see cw.convert")
    y = result if isinstance(result, Tensor) else result[0]
    return y.transpose(0, 1) if getattr(module, "batch_first", False) else y, recorded


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype)


def _widened_copy(module: nn.Module) -> nn.Module:
    twin = snapshot_of(module)
    for attributes in map(vars, twin.modules()):  # `to` passes over tensors that are not registered
        attributes.update({name: _widened(v) for name, v in attributes.items() if isinstance(v, Tensor)})
    return twin.to("cpu", torch.float64)


def _probed(
    cell: Any, inputs: Sequence[Tensor], states: Sequence[Tensor], call: Any, options: tuple
) -> Results:
    """Outputs every state, then what the step itself outputs."""
    own, probes = inputs[: -len(states)], inputs[-len(states) :]
    outputs, old, structure, _ = call(cell, own, states, *options)
    new = {id(state): state + probe for state, probe in zip(old, probes, strict=True)}
    states = [new[id(state)] for state in old]
    return Results([*states, *(new.get(id(y), y) for y in outputs)], states, structure)


def for_json(values: Tensor) -> list[Any]:
    """Nested lists, with None in place of the infinities and NaN that JSON lacks."""
    return np.where(values.isfinite(), values.numpy().astype(object), np.array(None)).tolist()
