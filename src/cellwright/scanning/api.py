"""`cw.scan`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cellwright.scanning.arguments import check_sequences, checked_count, checked_lengths, checked_resets
from cellwright.scanning.job import Job, call_step, pack, unpack, with_restarts
from cellwright.scanning.running import run


def scan(
    cell: Callable[[Any, Any], Any],
    x: Any,
    state: Any,
    *,
    has_output: bool = False,
    steps: int | None = None,
    batch_first: bool = False,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    all_states: bool = False,
    recompute: int | None = None,
) -> tuple[Any, Any]:
    """Runs `state = cell(x[t], state)` for every step as one kernel, and returns (outputs, final state).

    `x` and `state` are tensors of any rank and dtype, or any nesting of them in tuples, lists and dicts.

    Args:
        cell: a function or a module. The tensors that it holds or closes over get gradients.
        x: each tensor is shaped (time, batch, ...). With `steps` it is None, and so is what the cell gets.
        state: each tensor has a batch axis: first, or where the cell's code has it.
        has_output: the cell returns (output, state). Otherwise the output is the state's first tensor.
        steps: the length of a loop that has no input.
        batch_first: `x`, `resets` and the outputs are shaped (batch, time, ...).
        lengths: integers shaped (batch,). Past its length a sequence outputs zeros and keeps its state.
        resets: booleans shaped (time, batch). Where true, an episode starts: from the cell's
            `initial_state(batch)` if it has that method, and otherwise from zeros.
        reverse: run from the end of each sequence to its start.
        all_states: output the whole state at every step.
        recompute: keep activations for this many steps at a time, and compute the others again.

    Example:
        >>> outputs, h = scan(torch.nn.GRUCell(8, 16), torch.randn(100, 4, 8), torch.zeros(4, 16))
    """
    job = make_job(cell, x, state, has_output, steps, batch_first, lengths, resets, reverse, all_states)
    frozen = getattr(cell, "_run_packed", None)  # a frozen cell runs its own jobs
    results = frozen(job) if frozen else run(job, recompute and checked_count("recompute", recompute, 1))
    outputs = results.outputs
    if batch_first:
        dims = results.output_dims or [0] * len(outputs)
        outputs = [y.movedim(dim + 1, 0) if y.dim() > 1 else y for y, dim in zip(outputs, dims, strict=True)]
    return pack(results.structure, outputs), pack(job.options[1], results.states)


def make_job(
    cell: Any,
    x: Any,
    state: Any,
    has_output: bool = False,
    steps: int | None = None,
    batch_first: bool = False,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    all_states: bool = False,
) -> Job:
    if not callable(cell) or isinstance(cell, type):
        raise TypeError(
            f"cell must be a function or a module, such as MyCell(input_size, hidden_size); got {cell!r}"
        )
    if has_output and all_states:
        raise ValueError("all_states is for a cell without has_output; return the state in the output")
    if x is None and steps is None:
        raise TypeError("x must be a tensor, or None together with steps")
    (of_x, inputs), (of_state, states) = unpack(x, "x", x is None), unpack(state, "state")
    if batch_first:
        inputs = [each.transpose(0, 1) if each.dim() > 1 else each for each in inputs]
    if inputs:
        check_sequences(inputs, states)
        if steps is not None and operator.index(steps) != inputs[0].shape[0]:
            raise ValueError(f"steps is {steps}, but x has {inputs[0].shape[0]}; leave it out")
        count, batch = inputs[0].shape[:2]
    else:
        count, batch = checked_count("steps", steps, 0), None
    lengths = checked_lengths(lengths, count, batch)
    if resets is not None:
        batch = batch if lengths is None else lengths.shape[0]
        resets = checked_resets(resets, (batch, count) if batch_first else (count, batch), states[0].device)
        resets = resets.t() if batch_first else resets
    options = of_x, of_state, "own" if has_output else "all" if all_states else "first"
    job = Job(
        cell,
        call_step,
        options,
        inputs,
        states,
        lengths,
        resets,
        bool(reverse),
        steps=None if inputs else count,
    )
    return with_restarts(job)
