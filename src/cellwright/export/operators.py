"""ONNX's own RNN, LSTM and GRU: which cells they express exactly, and how they lay out the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from cellwright import cells
from cellwright.export.splicing import Splices, Writer
from cellwright.internals import has_hooks
from cellwright.layers.regularisers import regularised_step
from cellwright.scanning.job import Job, call_step, with_weights

ONNX_BLOCKS = {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}
ONNX_PEEPHOLES = "iof"


class Operator(NamedTuple):
    name: str
    blocks: str  # of the cell's weights
    attributes: dict[str, Any]


def operator_of(cell: Any) -> Operator | None:
    """A subclass, a hook or a parametrization may change the equations, and has none."""
    kind = type(cell)
    if not isinstance(cell, nn.Module) or has_hooks(cell) or "forward" in vars(cell):
        return None
    if kind in (cells.RNNCell, cells.IRNNCell, nn.RNNCell):
        return Operator("RNN", "h", {"activations": [str(cell.nonlinearity).capitalize()]})
    if kind in (cells.GRUCell, nn.GRUCell):
        return Operator("GRU", "rzn", {"linear_before_reset": int(getattr(cell, "reset_after", True))})
    if kind is nn.LSTMCell:
        return Operator("LSTM", "ifgo", {})
    if kind is cells.LSTMCell and cell.weight_hr is None and cell.gain_c is None:
        attributes = {"np": {}, "vanilla": {}, "cifg": {"input_forget": 1}}.get(variant := str(cell.variant))
        return None if attributes is None else Operator("LSTM", cells.LSTM_VARIANTS[variant], attributes)
    return None


def operator_for(job: Job) -> Operator | None:
    if job.call is regularised_step:
        bare = job.options[1] == "first" and not any(job.options[2])  # its outputs, and its zoneout
    else:
        bare = job.call is call_step and job.options[2] == "first"
    simple = bare and job.resets is None and len(job.inputs) == 1
    return operator_of(job.cell) if simple else None


def reordered(weights: Tensor, old: str, new: str) -> Tensor:
    """The blocks of the first axis in another order.

    CIFG has no forget gate of its own. Some runtimes ignore `input_forget` and read that block all the
    same, so it is the input gate's, negated: sigmoid(-a) = 1 - sigmoid(a).
    """
    blocks = weights.unflatten(0, (len(old), -1))
    return torch.cat([blocks[old.index(name)] if name in old else -blocks[old.index("i")] for name in new])


def splice_operator(splices: Splices, operator: Operator, jobs: Sequence[Job]) -> list[list[Tensor]]:
    """One node for one job, or for the two directions of a layer. Returns each job's results."""
    first, count = jobs[0], len(jobs)
    x, lengths, hidden_size = first.inputs[0], first.lengths, first.states[0].shape[1]
    by_job = [_inputs(operator, job) for job in jobs]
    inputs = {"X": x} | {name: torch.stack([each[name] for each in by_job]) for name in by_job[0]}
    if lengths is not None:
        inputs["sequence_lens"] = lengths.int()
    names = list(inputs)
    attributes = {n: v * count if n == "activations" else v for n, v in operator.attributes.items()}
    attributes["direction"] = "bidirectional" if count == 2 else "reverse" if first.reverse else "forward"
    shapes: list[tuple[int, ...]] = [(x.shape[0], count, x.shape[1], hidden_size)]
    shapes += [(count, x.shape[1], hidden_size)] * len(first.states)

    def write(writer: Writer, values: list[ir.Value]) -> list[ir.Value]:
        by_name = dict(zip(names, values, strict=True))
        ordered = [by_name.get(name) for name in input_names(operator.name)]
        return writer.several(len(shapes), operator.name, *ordered, hidden_size=hidden_size, **attributes)

    y, *finals = splices.add(write, list(inputs.values()), shapes)
    if lengths is not None:  # onnxruntime gives an empty sequence a final state of zeros
        initials = [inputs[name] for name in ("initial_h", "initial_c") if name in inputs]
        finals = [new.where(lengths[:, None] > 0, old) for new, old in zip(finals, initials, strict=True)]
    return [[y[:, index], *(state[index] for state in finals)] for index in range(count)]


def input_names(operator: str) -> list[str]:
    return ["X", "W", "R", "B", "sequence_lens", "initial_h", *["initial_c", "P"] * (operator == "LSTM")]


def joinable(ahead: Job, back: Job) -> bool:
    """Whether the jobs are the two directions of one layer, and one node can run both."""
    same_kind = operator_for(ahead) == operator_for(back) and _extras(ahead).keys() == _extras(back).keys()
    one_layer = ahead.call is back.call is regularised_step and ahead.inputs[0] is back.inputs[0]
    return same_kind and one_layer and ahead.lengths is back.lengths and back.reverse and not ahead.reverse


def _extras(job: Job) -> dict[str, Tensor]:
    cell = with_weights(job.cell, job.weights)
    found = {name: getattr(cell, name, None) for name in ("bias_ih", "bias_hh", "weight_peephole")}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _inputs(operator: Operator, job: Job) -> dict[str, Tensor]:
    """The inputs that have an axis of directions, without that axis."""
    cell: Any = with_weights(job.cell, job.weights)
    orders, extras = (operator.blocks, ONNX_BLOCKS[operator.name]), _extras(job)
    inputs = {"W": reordered(cell.weight_ih, *orders), "R": reordered(cell.weight_hh, *orders)}
    if "bias_ih" in extras:
        inputs["B"] = torch.cat([reordered(extras[name], *orders) for name in ("bias_ih", "bias_hh")])
    if "weight_peephole" in extras:
        inputs["P"] = reordered(extras["weight_peephole"], operator.blocks.replace("g", ""), ONNX_PEEPHOLES)
    return inputs | dict(zip(("initial_h", "initial_c"), job.states, strict=False))
