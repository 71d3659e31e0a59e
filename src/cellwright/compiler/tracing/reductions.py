"""ATen operations that combine elements along axes, in terms of the graph's primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cellwright.compiler import graph
from cellwright.compiler.graph import Node, apply, where
from cellwright.compiler.primitives import equal
from cellwright.compiler.tracing.blockers import unsupported
from cellwright.compiler.tracing.memory import Memory
from cellwright.compiler.tracing.rules import abs_, exp, is_infinite, log, power, sqrt, truth
from cellwright.compiler.views import Shape, View


class Line:
    """The elements that one reduction covers: those along `dims`. Results are spread over them again."""

    def __init__(self, memory: Memory, shape: Shape, dims: Sequence[int]) -> None:
        self.memory, self.shape, self.dims = memory, shape, dims
        self.size = math.prod(shape[dim] for dim in dims)

    def spread(self, x: Node) -> Node:
        return graph.spread(x, self.shape, self.dims)

    def once(self, x: Node) -> Node:
        """Undoes `spread`."""
        return graph.view(
            x, View.of(a for i, a in enumerate(View.dense(self.shape).axes) if i not in self.dims)
        )

    def sum(self, x: Node) -> Node:
        return self.spread(graph.reduce("sum", x, self.shape, self.dims))

    def max(self, x: Node) -> Node:
        """Passes no gradient: how equal maxima share one depends on the operation."""
        return self.spread(graph.reduce("max", apply("detach", x), self.shape, self.dims))

    def mean(self, x: Node) -> Node:
        return self.sum(x) * (1 / self.size)

    def positions(self) -> Node:
        return self.memory.positions(self.shape, self.dims)


def _max_by(line: Line, x: Node, winners: Node, shared: bool) -> Node:
    """The maximum, with its gradient going to the winners."""
    largest = line.once(line.max(x))
    gradient = line.spread(graph.cotangent(largest))
    gradient = where(winners, gradient / line.sum(winners) if shared else gradient, 0)
    return line.spread(graph.surrogate(largest, [(x, gradient)]))


def _amax(line: Line, x: Node) -> Node:
    """Equal maxima share the gradient."""
    return _max_by(line, x, equal(x, line.max(x)), shared=True)


def _argmax(line: Line, x: Node) -> Node:
    """The first of equal maxima, and NaN beats every number."""
    rank = -line.positions()
    return 0 - line.max(where(equal(x, x), where(equal(x, line.max(x)), rank, -math.inf), rank))


def _first_max(line: Line, x: Node) -> Node:
    return _max_by(line, x, equal(line.positions(), _argmax(line, x)), shared=False)


def _softmax(line: Line, x: Node) -> Node:
    weights = exp(x - line.max(x))
    return weights * (1 / line.sum(weights))


def _masked(line: Line, x: Node) -> Node:
    return equal(line.max(x), -math.inf)


def _log_softmax(line: Line, x: Node) -> Node:
    shifted = x - line.max(x)
    return shifted - log(line.sum(exp(shifted)))


def _logsumexp(line: Line, x: Node) -> Node:
    largest = line.max(x)
    shift = where(is_infinite(largest), 0, largest)
    return log(line.sum(exp(x - shift))) + shift


def _mean(line: Line, x: Node, correction: float | None = None) -> Node:
    return line.mean(x)


def _variance(line: Line, x: Node, correction: float | None = None) -> Node:
    centred = x - line.mean(x)
    return line.sum(centred * centred) / max(line.size - (1 if correction is None else correction), 0)


def _deviation(line: Line, x: Node, correction: float | None = None) -> Node:
    return _root(_variance(line, x, correction))


def _root(square: Node, exponent: float = 0.5) -> Node:
    """PyTorch's norms and deviations have a zero gradient at zero."""
    return where(equal(square, 0), 0, power(where(equal(square, 0), 1, square), exponent))


def _norm(line: Line, x: Node, ord: float = 2) -> Node:
    if ord == math.inf:
        return _amax(line, abs_(x))
    if ord < 1:
        raise unsupported(f"a norm of order {ord}")
    return _root(line.sum(x * x if ord == 2 else power(abs_(x), ord)), 1 / ord)


def normalise(line: Line, x: Node, eps: float, centre: bool) -> Node:
    """Layer norm when `centre`, else RMS norm, without gain or shift."""
    x = x - line.mean(x) if centre else x
    return x * (1 / sqrt(line.mean(x * x) + eps))


# (line, x): the result has x's shape.
ALONG_AXES: dict[str, Callable[..., Node]] = {
    "_softmax": _softmax,
    "_safe_softmax": lambda line, x: _softmax(line, where(_masked(line, x), 0, x)) * (1 - _masked(line, x)),
    "_log_softmax": _log_softmax,
}

# (line, x, **options) for each result, which loses the reduced axes.
OVER_AXES: dict[str, list[Callable[..., Node]]] = {
    "sum": [Line.sum],
    "mean": [_mean],
    "amax": [_amax],
    "amin": [lambda line, x: -_amax(line, -x)],
    "max": [_first_max, _argmax],
    "min": [lambda line, x: -_first_max(line, -x), lambda line, x: _argmax(line, -x)],
    "argmax": [_argmax],
    "argmin": [lambda line, x: _argmax(line, -x)],
    "any": [lambda line, x: line.max(truth(x))],
    "all": [lambda line, x: 1 - line.max(equal(x, 0))],
    "logsumexp": [_logsumexp],
    "var": [_variance],
    "std": [_deviation],
    "var_mean": [_variance, _mean],
    "std_mean": [_deviation, _mean],
    "linalg_vector_norm": [_norm],
}
