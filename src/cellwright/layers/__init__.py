"""Stacks of cells with torch.nn's call forms."""

from cellwright.layers.convert import convert
from cellwright.layers.explain import Explanation, explain
from cellwright.layers.frozen import FrozenLayer, freeze
from cellwright.layers.loss import linear_cross_entropy
from cellwright.layers.named import GRU, IRNN, LSTM, RNN, SLSTM, SRU, IndRNN, MinGRU
from cellwright.layers.recurrent import Recurrent
from cellwright.layers.stack import Stack

__all__ = [
    "GRU",
    "IRNN",
    "LSTM",
    "RNN",
    "SLSTM",
    "SRU",
    "Explanation",
    "FrozenLayer",
    "IndRNN",
    "MinGRU",
    "Recurrent",
    "Stack",
    "convert",
    "explain",
    "freeze",
    "linear_cross_entropy",
]
