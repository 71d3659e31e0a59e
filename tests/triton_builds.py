"""Launches a loop's kernels, forward and backward, on a stand-in for a GPU. Prints what they use, as JSON.

    python tests/triton_builds.py CAPABILITY [NAME:SIZES:PRECISION...]

as in `90 lstm-np:256:tf32 delta-net:8,64:float32`. The names are those of the catalogues of cells and loops.
A loop without sizes has the benchmark's, and without any case every loop is built.
Triton's specialisation, its compiler, ptxas and its check of shared memory all run; the kernels do not.
Interpreted functions cannot be compiled, so this needs a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from cell_catalogue import cell_problem
from cell_checks import problem
from loop_catalogue import LOOPS, solve
from triton.backends.compiler import GPUTarget

import cellwright as cw
from cellwright.backends import triton as backend
from cellwright.backends.triton import programs
from cellwright.backends.triton.target import Target
from cellwright.bench.suites import SUITES
from cellwright.scanning import choice, running

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
REAL_SIZES = {case.cell: dict(case.sizes) for case in SUITES["cuda"]["loops"].fixed}


class ManyGates(torch.nn.Module):
    def __init__(self, width, gates):
        super().__init__()
        self.gates, self.recurrent = gates, torch.nn.Linear(width, gates * width)

    def forward(self, x, h):
        for gate in self.recurrent(h).chunk(self.gates, -1):
            x = x * gate.sigmoid() + h
        return x


class EveryPrimitive(torch.nn.Module):
    def forward(self, x, h):
        unary = "abs floor exp log erf sin cos expm1 log1p tanh atan sqrt relu sigmoid round neg"
        binary = "sub mul div fmod pow maximum minimum lt le eq"
        terms = [getattr(h, name)() for name in unary.split()] + [getattr(h, n)(x) for n in binary.split()]
        return sum(terms) + h.amax(-1, keepdim=True) + torch.where(h > 0, x, h).sum(-1, keepdim=True)


# Those that take more than a width, or that no catalogue has.
OTHER_CELLS = {
    "slstm-heads": lambda width, heads: cw.cells.SLSTMCell(width, width, heads=heads),
    "many-gates": ManyGates,
    "every-primitive": lambda width: EveryPrimitive(),
}


class Driver:
    """Loads nothing, and notes each kernel that is launched."""

    def __init__(self, capability):
        self.target, self.launched = GPUTarget("cuda", capability, 32), {}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES[capability]},
            load_binary=lambda name, binary, shared, device: (name, (binary, shared), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, function, *arguments: self.launched.update([function])


def inspected(binary):
    """Whether the machine code uses tensor cores, and the bytes that each thread spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True)
        tool = triton.knobs.nvidia.nvdisasm.path
        code = subprocess.run([tool, "-c", "-ndf", file.name], capture_output=True, text=True, check=True)
    return bool(re.search(r"\bHG?MMA\b", code.stdout)), int(re.search(r"STACK:(\d+)", usage.stdout)[1])


def launch(name, sizes):
    if name in LOOPS:
        model = LOOPS[name](*sizes) if sizes else LOOPS[name](**REAL_SIZES[name])
        return solve(model, model.inputs(2, 2), cw.scan)
    if name in OTHER_CELLS:
        cell = OTHER_CELLS[name](*sizes)
        made = problem(cell, sizes[0], getattr(cell, "state_widths", sizes[0]), steps=2, batch=2)
    else:
        made = cell_problem(name, sizes[0], sizes[0], steps=2, batch=2)
    made.cell.eval()  # which leaves out the kernel for inference
    return made.solve(cw.scan)


def main(capability, cases):
    driver, run, loops = Driver(capability), programs.Kernels.run, []
    triton.runtime.driver.set_active(driver)
    choice._unavailable = running.mismatch = lambda *_: None  # the tensors are the CPU's, and stay unwritten

    def recorded(kernels, *arguments):
        driver.launched.clear()
        loop = {"skeleton": kernels.skeleton}
        loops.append(loop)
        results = run(kernels, *arguments)
        tensor_cores, spilled = zip(*map(inspected, driver.launched), strict=True)
        loop.update(
            shared=max(driver.launched.values()), tensor_cores=any(tensor_cores), spilled=max(spilled)
        )
        return results

    programs.Kernels.run = recorded
    for case in cases:
        name, sizes, precision = case.split(":")
        target = Target(precision, SHARED_BYTES[capability])
        backend.variant = lambda *_, target=target: target
        loops.clear()
        torch.manual_seed(0)
        with cw.backend("triton"):
            launch(name, [int(size) for size in sizes.split(",") if size])
        print(json.dumps([case, loops]), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or [f"{name}::tf32" for name in LOOPS])
