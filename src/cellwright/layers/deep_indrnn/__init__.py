"""Deep stacks of independently recurrent layers, after Li et al. (2018, 2019)."""

from cellwright.layers.deep_indrnn.network import DeepIndRNN

__all__ = ["DeepIndRNN"]
