"""Evaluates a step with PyTorch operations, which autograd can differentiate any number of times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.step import Step
from cellwright.compiler.views import View


def interpret(
    step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor], operands: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the new states. These and the given inputs and states are (batch, width)."""
    leaves = {"input": inputs, "state": states, "parameter": operands}
    results = _evaluate([*step.outputs, *step.updates], leaves, {})
    return results[: len(step.outputs)], results[len(step.outputs) :]


def positions(layout: View, device: torch.device | None = None) -> Tensor:
    """Where each element of a view lies, row-major."""
    found = torch.tensor(layout.offset, device=device)
    for size, stride in layout.axes:
        found = found[..., None] + stride * torch.arange(size, device=device)
    return found.flatten()


def _evaluate(roots: Sequence[Node], leaves: Any, values: dict[Node, Tensor]) -> list[Tensor]:
    """Every value is (batch, size). `values` gains those that it lacks."""
    for node in graph.ordered(roots, lambda node: node in values or node.op == "surrogate"):
        if node in values:
            continue
        if node.op == "surrogate":
            values[node] = _surrogate(node, leaves, values)
        else:
            values[node] = _operation(node, [values[arg] for arg in node.args], leaves)
    return [values[root] for root in roots]


def _operation(node: Node, args: list[Tensor], leaves: Any) -> Tensor:
    like = leaves["state"][0]
    batch, device = like.shape[0], like.device
    match node.op:
        case "input" | "state" | "parameter":
            return leaves[node.op][node.attr].expand(batch, -1)
        case "constant":
            return like.new_full((batch, node.size), node.attr)
        case "view":
            return args[0].index_select(1, positions(node.attr, device))
        case "assemble":
            places = torch.cat([positions(place, device) for place in node.attr])
            return like.new_zeros(batch, node.size).index_add(1, places, torch.cat(args, 1))
        case "product":
            operand, transposed, height = node.attr
            matrix = leaves["parameter"][operand]
            return (args[0].unflatten(1, (height, -1)) @ (matrix.t() if transposed else matrix)).flatten(1)
        case "sum" | "max":
            shaped, axes = args[0].reshape(batch, *node.args[0].shape), [1 + axis for axis in node.attr]
            return (shaped.sum(axes) if node.op == "sum" else shaped.detach().amax(axes)).reshape(
                batch, node.size
            )
        case "gather" | "scatter":
            rows = args[0].unflatten(1, (node.attr if node.op == "gather" else node.args[1].size, -1))
            index = args[1].long().clamp(0, node.attr - 1)[..., None].expand(-1, -1, rows.shape[2])
            if node.op == "gather":
                return rows.gather(1, index).flatten(1)
            return rows.new_zeros(batch, node.attr, rows.shape[2]).scatter_add(1, index, rows).flatten(1)
        case "where":
            return torch.where(args[0] != 0, args[1], args[2])
        case op:  # the other primitives have PyTorch's names
            return getattr(torch, op)(*args).to(args[0].dtype)


def _surrogate(node: Node, leaves: Any, values: dict[Node, Tensor]) -> Tensor:
    value, *arguments = _evaluate([node.args[0], *node.args[1::2]], leaves, values)
    # Under torch.func, a backward pass may read only the tensors that its function was given.
    read = [each for each in graph.ordered(node.args[2::2], values.__contains__) if each in values]
    sizes = {kind: len(tensors) for kind, tensors in leaves.items()}

    def gradients(gradient: Tensor, *saved: Tensor) -> list[Tensor]:
        rest = iter(saved[len(read) :])
        own_leaves = {kind: [next(rest) for _ in range(size)] for kind, size in sizes.items()}
        own_values = dict(zip(read, saved, strict=False)) | {graph.cotangent(node): gradient}
        return _evaluate(node.args[2::2], own_leaves, own_values)

    saved = [*map(values.__getitem__, read), *(tensor for tensors in leaves.values() for tensor in tensors)]
    return _Surrogate.apply(gradients, len(arguments), value.detach(), *arguments, *saved)


class _Surrogate(torch.autograd.Function):
    """Its first `count` tensors get the `gradients`, which are computed from the others."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Any, count: int, value: Tensor, *tensors: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.gradients, count, _, *tensors = inputs
        ctx.save_for_backward(*tensors[count:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, None, None, *ctx.gradients(gradient, *saved), *[None] * len(saved)
