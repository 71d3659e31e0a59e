"""The name under which a run stores a cell with dropout on its state, and the way back from that name."""

from pathlib import Path
from typing import Any

from cellwright.errors import RunError
from cellwright.layers.dropout import NaiveDropout
from cellwright.registry import BUILT_IN
from cellwright.tasks.recurrent import named_layers
from cellwright.tasks.settings.cells import UserCell, named_again

_PREFIX = "naive dropout on "
_NAME_IN_0_2 = "cellwright.experiments.dropout_cell:NaiveDropout"  # which left the cell to the folder's name


class _Wrapped(UserCell):
    inner: str


def with_naive_dropout(cell: str, rate: float) -> str:
    """`cell` is a result of `resolve`."""

    def make(input_size: int, hidden_size: int) -> NaiveDropout:
        layer: Any = named_layers(cell, input_size, hidden_size)
        inner = layer.cells[0] if isinstance(cell, UserCell) else layer.cell(0)
        # A language model gives a built-in cell one bias, but cannot see into this one.
        if not isinstance(cell, UserCell) and cell != "gru":
            inner.bias_hh = None
        return NaiveDropout(inner, hidden_size, rate)

    wrapped = _Wrapped.of(_PREFIX + cell, make)
    wrapped.inner = cell
    return wrapped


def stored_cell(run: Path, stored: str, given: str | None, rate: float) -> str:
    """As `named_again`, for a cell with or without naive dropout. A user names only the cell inside."""
    if stored != _NAME_IN_0_2 and not stored.startswith(_PREFIX):
        return named_again(run, stored, given)
    given = given.inner if isinstance(given, _Wrapped) else given
    if stored != _NAME_IN_0_2:
        return with_naive_dropout(named_again(run, stored.removeprefix(_PREFIX), given), rate)
    if (inner := run.resolve().name.removesuffix("-naive")) in BUILT_IN:
        return with_naive_dropout(named_again(run, inner, given), rate)
    if given is None:
        raise RunError(f"{run}: does not say which cell had the dropout; give --cell, or cell= in Python")
    return with_naive_dropout(given, rate)
