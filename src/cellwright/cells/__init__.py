"""The built-in cells: equations and initialisation in plain PyTorch, with no back-end code."""

from cellwright.cells.base import Cell
from cellwright.cells.gru import GRUCell, MinGRUCell
from cellwright.cells.indrnn import IndRNNCell
from cellwright.cells.lstm import LSTMCell, SLSTMCell
from cellwright.cells.rnn import IRNNCell, RNNCell
from cellwright.cells.sru import SRUCell
from cellwright.registry import LSTM_VARIANTS

__all__ = [
    "LSTM_VARIANTS",
    "Cell",
    "GRUCell",
    "IRNNCell",
    "IndRNNCell",
    "LSTMCell",
    "MinGRUCell",
    "RNNCell",
    "SLSTMCell",
    "SRUCell",
]
