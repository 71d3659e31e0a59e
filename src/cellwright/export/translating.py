"""An interface as an ONNX model: torch.onnx translates all but the scans, strings and optional inputs."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import sys
import warnings
from collections.abc import Iterator

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, IdentityEliminationPass, NameFixPass
from torch import Tensor, nn

from cellwright.errors import ExportError
from cellwright.export.interface import Interface
from cellwright.export.operators import joinable, operator_for, splice_operator
from cellwright.export.scans import write_scan
from cellwright.export.splicing import Splices, Writer
from cellwright.export.viterbi import decoding
from cellwright.scanning import backend
from cellwright.scanning.choice import choose
from cellwright.scanning.job import Job
from cellwright.scanning.looping import Run, watching
from cellwright.scanning.running import kernel_inputs, kernel_operands
from cellwright.version import __version__

OPSET, ML_DOMAIN, ML_OPSET = 18, "ai.onnx.ml", 3


class _Traced(nn.Module):
    """The interface as torch.export sees it, and its `Caller` meanwhile."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface, self.splices = interface, Splices()

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        with watching(functools.partial(self._scan, [])), decoding(self.splices, self.interface):
            return self.interface(self, **dict(zip(self.interface.inputs, inputs, strict=True)))

    def gives(self, name: str, default: Tensor) -> Tensor:
        write = functools.partial(_write_input, name, self.interface.wishes.optional)
        return self.splices.add(write, [default], [default.shape], default.dtype)[0]

    def checked(self, value: Tensor, wrong: Tensor, message: str) -> Tensor:
        write = functools.partial(_write_assertion, message)
        return value + self.splices.add(write, [wrong.long()], [wrong.shape], torch.int64)[0]

    def _scan(self, earlier: list[tuple[Job, list[Tensor]]], job: Job, unused: Run) -> list[Tensor]:
        if (operator := operator_for(job)) is None:
            return self._any_cell(job)
        if earlier and joinable(earlier[-1][0], job):
            # The layer holds the results of the forward direction already. These replace them.
            ahead, held = earlier.pop()
            joint, results = splice_operator(self.splices, operator, [ahead, job])
            for old, new in zip(held, joint, strict=True):
                old.copy_(new)
            return results
        results = [result.clone() for result in splice_operator(self.splices, operator, [job])[0]]
        earlier.append((job, results))
        return results

    def _any_cell(self, job: Job) -> list[Tensor]:
        with backend("cpu"):
            choice = choose(job)
        if (trace := choice.trace) is None:
            name = getattr(job.cell, "__name__", type(job.cell).__name__)
            raise ExportError(
                f"only a cell that compiles can be exported, and {name} does not: {choice.reason}"
            )
        tensors = [*kernel_inputs(job, trace), *job.states]
        tensors += kernel_operands(trace, choice.tensors, job.states[0].device)
        shapes = [(job.inputs[0].shape[0], *state.shape) for state in job.states[: job.shown]]
        return self.splices.add(
            functools.partial(write_scan, trace.step, job.reverse),
            tensors if job.lengths is None else [*tensors, job.lengths],
            shapes + [tuple(state.shape) for state in job.states],
        )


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


def _write_assertion(message: str, write: Writer, wrong: list[ir.Value]) -> list[ir.Value]:
    """ONNX has none. An index out of bounds fails, and the runtime's error quotes the node's name."""
    zeros = write("Gather", [0], *wrong)
    write.nodes[-1].name = message
    return [zeros]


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
