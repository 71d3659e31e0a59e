"""A cell inside an exported program is stored as text, which later releases must still run."""

from pathlib import Path

import pytest
import torch
from layer_tools import assert_matches, leaves

import cellwright  # noqa: F401 (registers the operator)

FOLDER = Path(__file__).parents[1] / "stored_programs"
pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")

FORMAT_1 = (
    '[1,[2],[[3,3],[3,2],[3]],[["state",[],3,0],["product",[0],3,[0,true]],["input",[],2,0],'
    '["product",[2],3,[1,true]],["add",[1,3],3,null],["vector",[],3,2],["add",[4,5],3,null],'
    '["tanh",[6],3,null]],[7],1]'
)


def test_a_step_in_format_1_still_runs():
    rnn, x = torch.nn.RNN(2, 3), torch.randn(5, 4, 2)
    tensors = [x, torch.zeros(4, 3), rnn.weight_hh_l0, rnn.weight_ih_l0, rnn.bias_ih_l0 + rnn.bias_hh_l0]
    y = torch.ops.cellwright.scan(tensors, None, FORMAT_1, False, "cpu", "float32", [])[0]
    assert_matches(y, rnn(x)[0])


@pytest.mark.newest
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.pt2")))
def test_a_stored_program_gives_its_stored_results_and_gradients(name):
    program, stored = torch.export.load(FOLDER / f"{name}.pt2").module(), torch.load(FOLDER / f"{name}.pt")
    sources = {"x": stored["x"], **dict(program.named_parameters())}
    results = leaves(program(stored["x"], **stored["named"]))
    gradients = torch.autograd.grad(results, [sources[name] for name in stored["gradients"]], stored["seeds"])
    assert_matches([results, gradients], [stored["results"], stored["gradients"]])


def test_pickled_layers_give_their_stored_results():
    x, layers = torch.load(FOLDER / "format-1-layers.pickle", weights_only=False)
    for layer, results in layers:
        assert_matches(layer(x), results)
