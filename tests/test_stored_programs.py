"""A cell inside an exported program is stored as text, which later releases must still run."""

import torch
from layer_tools import assert_matches

import cellwright  # noqa: F401 (registers the operator)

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
