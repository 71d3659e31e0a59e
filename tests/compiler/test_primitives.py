"""Every back end knows every primitive, and the verifier stops a graph that would read astray."""

import pytest
import torch

from cellwright.backends.cpu import arithmetic
from cellwright.compiler import graph
from cellwright.compiler.primitives import ELEMENTWISE, verify
from cellwright.compiler.views import View

X, INDEX = graph.leaf("input", 0, (3, 4)), graph.leaf("input", 1, (2,))


def test_the_cpu_and_the_interpreter_cover_each_primitive():
    assert set(arithmetic.PRIMITIVES) == set(ELEMENTWISE) - {"detach"}  # which is gone before planning
    assert all(hasattr(torch, op) for op in ELEMENTWISE)


@pytest.mark.parametrize(
    "fields",
    [
        ("add", [X], (3, 4)),
        ("add", [X, INDEX], (3, 4)),
        ("cube", [X], (3, 4)),
        ("view", [X], (3, 4), View((3, 4), (4, 1), 1)),
        ("view", [X], (3, 4), View((3, 4), (-4, 1))),
        ("assemble", [X], (12,), (View((3, 4), (5, 1)),)),
        ("sum", [X], (4,), (1,)),
        ("gather", [X, INDEX], (2, 5), 3),
        ("scatter", [X, INDEX], (5, 4), 5),
    ],
)
def test_a_malformed_node_is_refused(fields):
    with pytest.raises(ValueError, match="malformed"):
        verify([graph.make(*fields)])


def test_what_the_constructors_make_passes():
    rows = graph.gather(X * 2, INDEX, 3)
    nodes = graph.ordered([graph.reduce("sum", graph.concat([rows, X], (5, 4)), (5, 4), [0])])
    verify(nodes)
    assert nodes[-1].shape == (4,)
