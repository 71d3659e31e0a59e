"""The error for a cell outside the cell language."""


class Untraceable(Exception):
    """Says what the cell does that cannot be compiled, in words for its author."""
