"""Stacks of cells with torch.nn's call forms."""

from cellwright.layers.convert import NotConvertedWarning, convert
from cellwright.layers.crf import CRF
from cellwright.layers.deep_indrnn import DeepIndRNN
from cellwright.layers.dropout import Dropout
from cellwright.layers.explain import explain
from cellwright.layers.frozen import freeze
from cellwright.layers.loss import linear_cross_entropy
from cellwright.layers.named import *  # noqa: F403
from cellwright.layers.recurrent import Recurrent
from cellwright.layers.sampling import sample_tokens
from cellwright.layers.stack import Stack
from cellwright.layers.words import Highway, WordEncoder
from cellwright.registry import LAYER_NAMES
from cellwright.scanning.explanation import Explanation

__all__ = [
    *LAYER_NAMES,
    "CRF",
    "DeepIndRNN",
    "Dropout",
    "Explanation",
    "Highway",
    "NotConvertedWarning",
    "Recurrent",
    "Stack",
    "WordEncoder",
    "convert",
    "explain",
    "freeze",
    "linear_cross_entropy",
    "sample_tokens",
]
