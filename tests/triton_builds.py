"""Compiles a cell's Triton kernels for a GPU that need not be here, and prints what they use as JSON.

    python tests/triton_builds.py CAPABILITY CELL:WIDTH:PRECISION...

Interpreted functions cannot be compiled, so this runs in a process without TRITON_INTERPRET.
"""

import json
import sys

import torch
import triton
from cell_catalogue import CELLS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cellwright.backends.triton import Inference
from cellwright.backends.triton.launching import kernel_of
from cellwright.backends.triton.source import element_type, is_number
from cellwright.backends.triton.target import Target
from cellwright.scanning.api import make_job
from cellwright.scanning.choice import choose
from cellwright.scanning.programs import derive

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int64": "i64"}


def shared_bytes(source, target, capability):
    kinds = {n: "i32" if is_number(n) else f"*{SHORT[element_type(n, target)]}" for n in source.parameters}
    # As at a launch, where PyTorch's allocations are found to be aligned.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds.values()) if "*" in kind}
    tree = ASTSource(kernel_of(source.text), kinds, attrs=aligned)
    built = triton.compile(tree, GPUTarget("cuda", capability, 32), source.options)
    assert built.asm["cubin"]
    return built.metadata.shared


def build(capability, name, width, precision):
    cell, target = CELLS[name](width, width), Target(precision, SHARED_BYTES[capability])
    state = tuple(torch.zeros(2, size) for size in as_list_of_widths(cell))
    job = make_job(
        cell, torch.zeros(2, 2, width), state if len(state) > 1 else state[0], None, None, False, False
    )
    step = choose(job).trace.step
    for loop in derive(step, (True,) * (len(step.input_widths) + len(step.operand_shapes))):
        program = Inference(loop, target)
        sources = [*program.loop_sources(), *program.outside.values()]
        yield program.skeleton, max(shared_bytes(source, target, capability) for source in sources)


def as_list_of_widths(cell):
    return [cell.state_widths] if isinstance(cell.state_widths, int) else cell.state_widths


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, width, precision = case.split(":")
        print(json.dumps([case, list(build(int(sys.argv[1]), name, int(width), precision))]), flush=True)
