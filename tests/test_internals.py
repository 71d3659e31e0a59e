"""Private names of PyTorch and llvmlite sit in one module, and a missing one costs only speed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layer_tools import assert_matches, sequence, twins

import cellwright as cw
from cellwright import internals

PRIVATE = re.compile(r"\b(torch|llvm|llvmlite|aten)(\.\w+)*\._(?!_)|\._(version|cdata|schema|dynamo_\w+)\b")


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield node.value


def test_no_other_module_uses_a_private_name():
    files = set(Path(cw.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}
    names = {(file.name, name) for file in files for name in dotted_names(file.read_text("utf-8"))}
    assert {each for each in names if PRIVATE.search(each[1])} == set()
    assert any(map(PRIVATE.search, dotted_names("from torch.utils import _pytree")))


@pytest.mark.newest
def test_this_pytorch_has_every_name():
    assert internals.llvm_locks() and internals.MISSING == []
    assert internals._TensorGuards and internals.DATA_PTR_FUNCTION


@pytest.mark.newest
@pytest.mark.parametrize("shortcuts", [True, False])
def test_single_steps_with_and_without_the_shortcuts(shortcuts, monkeypatch):
    if not shortcuts:
        monkeypatch.setattr(internals, "_TensorGuards", None)
        monkeypatch.setattr(internals, "DATA_PTR_FUNCTION", 0)
    (ours, theirs), x = twins("LSTM", 4, 6), sequence(1, 2, 4)
    with torch.no_grad(), cw.backend("cpu"):
        for layer in [ours, cw.freeze(ours)] * 3:
            assert_matches(layer(x), theirs(x))


WITHOUT_A_NAME = """
import functools, sys, warnings, torch
*path, name = sys.argv[1].split(".")
owner = functools.reduce(getattr, path, torch)
value = vars(owner)[name]
delattr(owner, name)
import cellwright as cw
setattr(owner, name, value)  # PyTorch itself may need it
ours, theirs, x = cw.GRU(4, 6), torch.nn.GRU(4, 6), torch.randn(5, 3, 4, requires_grad=True)
theirs.load_state_dict(ours.state_dict())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        results = [(y := layer(x)[0], torch.autograd.grad(y.sum(), x)) for layer in (ours, theirs)]
        torch.testing.assert_close(*results)
    torch.testing.assert_close(cw.freeze(ours)(x), theirs(x))
assert [(each.category, name in str(each.message)) for each in caught] == [(cw.SlowCellWarning, True)], caught
"""


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize(
    "name",
    [
        "_C._len_torch_dispatch_stack",
        "utils._python_dispatch.TorchDispatchMode",
        "utils._pytree.tree_map_only",
    ],
)
def test_a_missing_name_gives_right_results_and_one_warning(name):
    result = subprocess.run([sys.executable, "-c", WITHOUT_A_NAME, name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_missing_name_of_dynamo_gives_right_results(monkeypatch):
    def find_now(path, find=internals.find_now):
        return find(path + "_gone" * path.endswith("install_guard"))

    monkeypatch.setattr(internals, "find_now", find_now)
    torch.compiler.reset()
    (ours, theirs), x = twins("GRU", 4, 6), sequence(3, 2, 4)
    with pytest.warns(cw.SlowCellWarning, match="install_guard_gone"):
        assert_matches(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x))
