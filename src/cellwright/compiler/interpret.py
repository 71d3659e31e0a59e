"""Evaluates a step with PyTorch operations, which autograd can differentiate any number of times."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.step import Step


def interpret(
    step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor], operands: Sequence[Tensor]
) -> list[Tensor]:
    values: dict[graph.Node, Tensor] = {}
    batch = states[0].shape[0]
    for node in graph.ordered(step.updates):
        args = [values[arg] for arg in node.args]
        match node.op:
            case "input":
                value = inputs[node.attr]
            case "state":
                value = states[node.attr]
            case "vector":
                value = operands[node.attr].expand(batch, -1)
            case "constant":
                value = states[0].new_full((batch, node.width), node.attr)
            case "slice":
                value = args[0].narrow(1, node.attr, node.width)
            case "concat":
                value = torch.cat(args, 1)
            case "broadcast":
                value = args[0].expand(-1, node.width)
            case "product":
                operand, transposed = node.attr
                value = args[0] @ (operands[operand].t() if transposed else operands[operand])
            case "sum":
                value = args[0].sum(1, keepdim=True)
            case "max":
                value = args[0].amax(1, keepdim=True)
            case "where":
                value = torch.where(args[0] != 0, args[1], args[2])
            case op:  # the other primitives have PyTorch's names
                value = getattr(torch, op)(*args).to(args[0].dtype)
        values[node] = value
    return [values[update] for update in step.updates]
