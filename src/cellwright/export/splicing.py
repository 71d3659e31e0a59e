"""Puts ONNX nodes that PyTorch has no operation for into a graph that torch.onnx translates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

_DOMAIN = "cellwright"


class Writer:
    """Collects nodes. An input is a value, None, or a constant as NumPy would read it."""

    def __init__(self, graph: ir.Graph, numbers: Iterator[int] | None = None) -> None:
        self.graph, self._numbers = graph, numbers or itertools.count()
        self.nodes: list[ir.Node] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(
        self, count: int, operator: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        outputs = [self.value() for _ in range(count)]
        self.nodes.append(ir.node(operator, values, attributes, domain=domain, outputs=outputs))
        return outputs

    def constant(self, values: Any) -> ir.Value:
        array = np.asarray(values)
        return self("Constant", value=ir.tensor(array.astype(np.float32) if array.dtype == float else array))

    def assertion(self, wrong: ir.Value, message: str) -> ir.Value:
        """Zeros like the integers `wrong`, and a failure if any of those is positive.

        ONNX has no assertion. An index out of bounds fails, and the runtime's error quotes the node's name.
        """
        zeros = self("Gather", [0], wrong)
        self.nodes[-1].name = message
        return zeros

    def value(self, dtype: ir.DataType | None = None, shape: Sequence[int | None] | None = None) -> ir.Value:
        return ir.val(f"spliced_{next(self._numbers)}", dtype, shape)

    def branch(self) -> Writer:
        """A writer with no nodes yet, as for a subgraph."""
        return Writer(self.graph, self._numbers)

    def subgraph(self, name: str, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.Graph:
        outputs = [self("Identity", result) for result in results]  # each must be the subgraph's own
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=name)

    def scan(
        self, body: ir.Graph, states: Sequence[ir.Value], sequences: Sequence[ir.Value], reverse: bool = False
    ) -> list[ir.Value]:
        """The body maps states and a step of each sequence to states and outputs. Returns outputs first."""
        results = self.several(
            len(body.outputs),
            "Scan",
            *states,
            *sequences,
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)] * (len(body.outputs) - len(states)),
        )
        return [*results[len(states) :], *results[: len(states)]]


Write = Callable[[Writer, list[ir.Value]], Sequence[ir.Value]]


class Splices:
    """`add` leaves a placeholder in the trace, and `fill` replaces them all in the ONNX graph."""

    def __init__(self) -> None:
        self._writes: list[Write] = []

    def add(
        self,
        write: Write,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        dtype: torch.dtype = torch.float32,
    ) -> list[Tensor]:
        """Tensors of these shapes, which `write` computes from the values of `tensors`."""
        self._writes.append(write)
        number, dtypes = len(self._writes) - 1, [dtype] * len(shapes)
        return list(
            torch.onnx.ops.symbolic_multi_out(
                f"{_DOMAIN}::Splice", tensors, {"number": number}, dtypes=dtypes, shapes=shapes, version=1
            )
        )

    def fill(self, writer: Writer) -> None:
        for node in [node for node in writer.graph if node.domain == _DOMAIN]:
            own, write = writer.branch(), self._writes[node.attributes.get_int("number", 0)]
            results = write(own, [value for value in node.inputs if value is not None])
            results = [own("Identity", result) for result in results]  # they take the placeholder's names
            ir.convenience.replace_nodes_and_values(
                writer.graph, node, [node], own.nodes, node.outputs, results
            )
