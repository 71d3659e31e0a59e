"""An interface as an ONNX model: torch.onnx translates all but the scans, strings and optional inputs."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, IdentityEliminationPass, NameFixPass
from torch import Tensor, nn

from cellwright.export.jobs import as_loop, splice_scan
from cellwright.export.operators import joinable, operator_for, splice_operator
from cellwright.export.splicing import Splices, Writer
from cellwright.interface import Interface
from cellwright.scanning.job import Job, Results
from cellwright.scanning.plain_loop import Run, watching
from cellwright.version import __version__

OPSET, ML_DOMAIN, ML_OPSET = 18, "ai.onnx.ml", 3
_LEN = len


class _Traced(nn.Module):
    """The interface as torch.export sees it, and its `Caller` meanwhile."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface, self.splices = interface, Splices()

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        sizes: dict[str, int] = {}
        for tensor, each in zip(inputs, self.interface.inputs.values(), strict=True):
            for axis, size in zip(each.axes, tensor.shape, strict=False):
                # The comparison tells torch.export that axes of one name have one size.
                if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                    raise ValueError(f"the axes named {axis} differ in size")
        with watching(functools.partial(self._scan, [])), _len_replaced_by(_symbolic_len):
            return self.interface(self, **dict(zip(self.interface.inputs, inputs, strict=True)))

    def gives(self, name: str, default: Tensor) -> Tensor:
        write = functools.partial(_write_input, name, self.interface.options.optional)
        return self.splices.add(write, [default], [default.shape], default.dtype)[0]

    def checked(self, value: Tensor, wrong: Tensor, message: str) -> Tensor:
        def write(writer: Writer, values: list[ir.Value]) -> list[ir.Value]:
            return [writer.assertion(values[0], message)]

        return value + self.splices.add(write, [wrong.long()], [wrong.shape], torch.int64)[0]

    def _scan(self, earlier: list[tuple[Job, list[Tensor]]], job: Job, unused: Run) -> Results:
        if (operator := operator_for(job)) is None:
            # Our own tracer must see the built-in `len`, and any scan within the step as a loop.
            with _len_replaced_by(_LEN), watching(as_loop):
                return splice_scan(self.splices, job)
        if earlier and joinable(earlier[-1][0], job):
            # The layer holds the results of the forward direction already. These replace them.
            ahead, held = earlier.pop()
            joint, results = splice_operator(self.splices, operator, [ahead, job])
            for old, new in zip(held, joint, strict=True):
                old.copy_(new)
        else:
            results = [result.clone() for result in splice_operator(self.splices, operator, [job])[0]]
            earlier.append((job, results))
        return Results(results[:1], results[1:])


def _symbolic_len(value: Any) -> int:
    """Python makes `len(x)` a plain integer, which would fix the size of that axis in the file."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else _LEN(value)


@contextlib.contextmanager
def _len_replaced_by(function: Callable[[Any], int]) -> Iterator[None]:
    """torch.export replaces `min` and `max` in the same way. Results on real tensors do not change."""
    previous, builtins.len = builtins.len, function
    try:
        yield
    finally:
        builtins.len = previous


def translate(interface: Interface) -> ir.Model:
    traced = _Traced(interface).eval()
    examples = list(interface.tensors(interface.traced_inputs()).values())
    names = [
        {i: a for i, a in enumerate(each.axes) if isinstance(a, str)} for each in interface.inputs.values()
    ]
    dynamic = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in names]
    with _quietly(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        program = torch.export.export(traced, (examples,), dynamic_shapes=(dynamic,), strict=False)
        translated = torch.onnx.export(
            program,
            input_names=list(interface.inputs),
            output_names=program.call_spec.out_spec.context,
            dynamic_shapes=(names,),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert translated is not None
        model = translated.model
        writer = Writer(model.graph)
        traced.splices.fill(writer)
        _use_strings(interface, writer)
        onnxscript.optimizer.optimize_ir(
            model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize, should_fold=_worth_folding
        )
    # The exporter's notes name the files and lines of the machine that it ran on.
    ir.passes.Sequential(IdentityEliminationPass(), ClearMetadataAndDocStringPass(), NameFixPass())(model)
    model.producer_name, model.producer_version = "cellwright", __version__
    if interface.metadata:
        model.metadata_props["cellwright"] = json.dumps(interface.metadata, allow_nan=False)
    return model


def _write_input(name: str, optional: bool, write: Writer, values: list[ir.Value]) -> list[ir.Value]:
    (default,) = values
    kind = default.type
    assert kind is not None
    value = ir.Value(name=name, type=ir.OptionalType(kind) if optional else kind, shape=default.shape)
    write.graph.inputs.append(value)
    if optional:
        present, absent = write.branch(), write.branch()
        value = write(
            "If",
            write("OptionalHasElement", value),
            then_branch=present.subgraph("given", [], [present("OptionalGetElement", value)]),
            else_branch=absent.subgraph("default", [], [default]),
        )
    return [value]


def _use_strings(interface: Interface, writer: Writer) -> None:
    """Numbers the strings that come in, and names the numbers that go out."""
    graph, strings = writer.graph, ir.TensorType(ir.DataType.STRING)
    graph.opset_imports[ML_DOMAIN] = ML_OPSET
    encode = functools.partial(writer, "LabelEncoder", domain=ML_DOMAIN)
    for value, each in zip(graph.inputs, interface.inputs.values(), strict=False):
        if each.numbers is not None:
            table = each.numbers or {"": each.unknown}  # the operator refuses an empty one
            uses, keys, numbers = value.uses(), list(table), list(table.values())
            numbered = encode(value, keys_strings=keys, values_int64s=numbers, default_int64=each.unknown)
            numbered.type, numbered.shape, value.type = value.type, value.shape, strings
            for node, position in uses:
                node.replace_input_with(position, numbered)
    for position, value in enumerate(graph.outputs):
        if labels := interface.labels.get(value.name or ""):
            numbers = list(range(len(labels)))
            named = encode(value, keys_int64s=numbers, values_strings=list(labels), default_string="")
            named.type, named.shape, named.name, value.name = strings, value.shape, value.name, named.name
            graph.outputs[position] = named
    graph.extend(writer.nodes)
    graph.sort()


def _worth_folding(node: ir.Node) -> bool | None:
    """All work on weights is done now, but a matrix that also serves as an embedding is stored once."""
    shared = node.op_type == "Transpose" and (matrix := node.inputs[0]) and len(matrix.consumers()) > 1
    return False if shared else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on packages that we do not use, and on its own deprecated calls."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ["torch.onnx", "onnxscript", "onnx_ir"]):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
