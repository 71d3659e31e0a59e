"""When kernels cannot be built, every way in gives the plain loop's results and one warning.

Each case breaks llvmlite from outside, in a fresh interpreter.
"""

import os
import subprocess
import sys

import pytest
import torch

import cellwright as cw

FAIL = """
def fail(*arguments, **options):
    raise RuntimeError("broken on purpose")
"""
BREAKAGES = {
    "missing": "sys.modules['llvmlite'] = None",
    "linker": "import llvmlite.binding as llvm; llvm.JITLibraryBuilder.link = fail",
    "processor": "import llvmlite.binding as llvm; llvm.get_process_triple = lambda: 'riscv64-unknown-linux'",
    # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it.
    "memory": """
import ctypes
if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
    sys.exit(77)
""",
    # What was built before goes on working, and here that is all but the training kernels and the loss.
    "later": """
import llvmlite.binding as llvm
with torch.no_grad():
    cw.LSTM(3, 5)(torch.zeros(1, 1, 3))
llvm.TargetMachine.emit_object = fail
""",
}

CHECKS = """
from torch.nn import functional
from torch.testing import assert_close

def with_gradients(results, *sources):
    return results, torch.autograd.grad(results.square().sum(), sources)

def outputs(layer, **options):
    return with_gradients(layer(x, **options)[0], x, *layer.parameters())

torch.manual_seed(0)
layer, x, lengths = cw.LSTM(3, 5), torch.randn(4, 2, 3, requires_grad=True), torch.tensor([4, 2])
with cw.backend("reference"):
    expected, ragged = outputs(layer), outputs(layer, lengths=lengths)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert_close(outputs(layer), expected)
    assert_close(outputs(layer, lengths=lengths), ragged)
    assert_close(cw.freeze(layer)(x.detach())[0], expected[0])
    assert cw.explain(layer, x).backend == "reference"

    head, targets = torch.nn.Linear(3, 7), torch.tensor([6, 0])
    fused = cw.linear_cross_entropy(x[0], head.weight, head.bias, targets)
    plain = functional.cross_entropy(head(x[0]), targets, reduction="none")
    assert_close(with_gradients(fused, x, head.weight), with_gradients(plain, x, head.weight))

    if len(sys.argv) > 1:
        assert_close(outputs(torch.compile(layer, backend="aot_eager", fullgraph=True)), expected)
        loaded = torch.export.load(sys.argv[1]).module()
        loaded.load_state_dict(layer.state_dict())
        assert_close(outputs(loaded), expected)

ours = [str(each.message) for each in caught if each.category is cw.SlowCellWarning]
assert len(ours) == 1 and "cannot build" in ours[0], ours

try:
    with cw.backend("cpu"):
        layer(x)
except RuntimeError as error:
    assert "cpu back end cannot" in str(error)
else:
    raise AssertionError("a forced back end must not fall back")
"""


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize("name", BREAKAGES)
def test_the_plain_loop_and_one_warning(name, tmp_path):
    program = f"import sys, warnings, torch, cellwright as cw\n{FAIL}\n{BREAKAGES[name]}\n{CHECKS}"
    command = [sys.executable, "-c", program]
    if name in ("missing", "linker"):  # before and after the choice of a back end; Dynamo is slow to load
        torch.export.save(torch.export.export(cw.LSTM(3, 5), (torch.randn(4, 2, 3),)), tmp_path / "lstm.pt2")
        command.append(str(tmp_path / "lstm.pt2"))
    status = subprocess.call(command, env=os.environ | {"CELLWRIGHT_CACHE": str(tmp_path)}, timeout=300)
    if status == 77:
        pytest.skip("this system cannot forbid executable memory")
    assert status == 0


@pytest.mark.gpu
@pytest.mark.subprocess
def test_triton_failing_between_the_forward_and_the_backward_pass():
    pytest.importorskip("triton")
    program = f"""
import pytest, torch, triton, cellwright as cw
{FAIL}
device = "cuda" if torch.cuda.is_available() else "cpu"
layer, x = cw.MinGRU(3, 5).to(device), torch.randn(4, 2, 3, device=device, requires_grad=True)
with cw.backend("reference"):
    expected = torch.autograd.grad(layer(x)[0].sum(), x)
with cw.backend("triton"):
    y = layer(x)[0]
triton.runtime.KernelInterface.__getitem__ = fail
with pytest.warns(cw.SlowCellWarning, match="broken on purpose"):
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
