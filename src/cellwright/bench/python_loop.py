"""The Python loop that `cw.scan` replaces. It shares no code with it."""

from collections.abc import Callable
from typing import Any

import torch


def python_scan(
    step: Callable[[Any, Any], Any],
    x: Any,
    state: Any,
    *,
    has_output: bool = False,
    steps: int = 0,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    dim, outputs = int(batch_first), []
    for row in [None] * steps if x is None else _unbind(x, dim):
        result = step(row, state)
        output, state = result if has_output else (_first_leaf(result), result)
        outputs.append(output)
    return _stack(outputs, dim), state


def sorted_leaves(tree: Any) -> list[Any]:
    """With a dict's values in the order of their keys, as in JAX."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in sorted_leaves(item)]
    return [tree]


def _first_leaf(tree: Any) -> torch.Tensor:
    return tree if isinstance(tree, torch.Tensor) else _first_leaf(_children(tree)[0])


def _unbind(tree: Any, dim: int) -> list[Any]:
    """Indexing by step would make the backward pass quadratic in time; unbind does not."""
    if isinstance(tree, torch.Tensor):
        return list(tree.unbind(dim))
    columns = [_unbind(child, dim) for child in _children(tree)]
    return [_like(tree, row) for row in zip(*columns, strict=True)]


def _stack(trees: Any, dim: int) -> Any:
    if isinstance(trees[0], torch.Tensor):
        return torch.stack(trees, dim)
    return _like(trees[0], [_stack(column, dim) for column in zip(*map(_children, trees), strict=True)])


def _children(tree: Any) -> Any:
    return list(tree.values()) if isinstance(tree, dict) else tree


def _like(tree: Any, children: Any) -> Any:
    if isinstance(tree, dict):
        return dict(zip(tree, children, strict=True))
    return getattr(tree, "_make", type(tree))(children)
