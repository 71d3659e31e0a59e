"""`cw.scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cellwright.scanning.checks import check_sequences, checked_lengths, checked_resets
from cellwright.scanning.job import Job, call_cell, pack, unpack
from cellwright.scanning.restarts import with_restarts
from cellwright.scanning.running import run


def scan(
    cell: Callable[[Any, Any], Any],
    x: Any,
    state: Any,
    *,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    all_states: bool = False,
) -> tuple[Any, Any]:
    """Runs `state = cell(x[t], state)` for every step as one kernel, and returns (outputs, final state).

    Args:
        cell: a module whose `forward(x, state)` returns the new state.
        x: a tensor shaped (time, batch, features), or a tuple of them.
        state: a tensor shaped (batch, width), or a tuple of them.
        lengths: integers shaped (batch,). Past its length a sequence outputs zeros and keeps its state.
        resets: booleans shaped (time, batch). Where true, an episode starts: from the cell's
            `initial_state(batch)` if it has that method, and otherwise from zeros.
        reverse: run from the end of each sequence to its start.
        all_states: output every state at every step, not just the first.

    Example:
        >>> outputs, h = scan(torch.nn.GRUCell(8, 16), torch.randn(100, 4, 8), torch.zeros(4, 16))
    """
    job = make_job(cell, x, state, lengths, resets, reverse, all_states)
    # A frozen cell runs its own jobs.
    results, container = getattr(cell, "_run_packed", run)(job), job.options[1]
    outputs = pack(container, results[: job.shown]) if all_states else results[0]
    return outputs, pack(container, results[job.shown :])


def make_job(
    cell: Any, x: Any, state: Any, lengths: Any, resets: Any, reverse: bool, all_states: bool
) -> Job:
    if not callable(cell) or isinstance(cell, type):
        raise TypeError(f"cell must be a module, such as MyCell(input_size, hidden_size); got {cell!r}")
    (x_container, inputs), (state_container, states) = unpack(x, "x"), unpack(state, "state")
    check_sequences(inputs, states)
    steps, batch = inputs[0].shape[:2]
    job = Job(
        cell,
        call_cell,
        (x_container, state_container),
        inputs,
        states,
        checked_lengths(lengths, steps, batch),
        checked_resets(resets, (steps, batch), inputs[0].device),
        bool(reverse),
        len(states) if all_states else 1,
    )
    return with_restarts(job)
