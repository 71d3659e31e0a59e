"""Tools to see inside a recurrent net. Each result has `rows()`, `as_json()` and `figure()`."""

from cellwright.inspection.activity import best_neuron, neurons
from cellwright.inspection.flow import gradients
from cellwright.inspection.nearest import neighbours
from cellwright.inspection.subjects import fresh, trained

__all__ = ["best_neuron", "fresh", "gradients", "neighbours", "neurons", "trained"]
