"""Records indexing by tensors: positions, and masks, whose selections are traced at their source's shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cellwright.compiler.tracing import decompositions, rules
from cellwright.compiler.tracing.blockers import refusal, unsupported
from cellwright.compiler.tracing.calls import Call
from cellwright.compiler.tracing.memory import Memory

if TYPE_CHECKING:
    from cellwright.compiler.tracing.recorder import Recorder

aten = torch.ops.aten


def record_index(recorder: Recorder, call: Call) -> Tensor:
    x, indices = call.args[0], {dim: i for dim, i in enumerate(call.args[1]) if i is not None}
    assigns, masks = (
        "put" in call.name,
        [i for i in indices.values() if i.dtype in (torch.bool, torch.uint8)],
    )
    accumulate = assigns and call.named["accumulate"]
    if masks and len(indices) > 1:
        raise unsupported("a mask beside other indices")
    if masks and (recorder.memory.varies(masks[0]) or assigns or next(iter(indices)) == 0):
        (dim, mask), values = next(iter(indices.items())), call.args[2] if assigns else x
        shape = *mask.shape, *[1] * (x.dim() - dim - mask.dim())
        if not assigns:
            # Ones stand in for the rest, whose gradient the selection then keeps out.
            result = recorder.decompose(call, lambda x, _: x.masked_fill(~mask.view(shape), 1))
            recorder.masks[id(result)] = mask
            recorder.kept.append(result)
            return result
        selected = recorder.masks.get(id(values))
        trailing = values.dim() <= x.dim() - dim - mask.dim() or values.numel() == 1
        if not (
            trailing
            if selected is None
            else _same(recorder.memory, selected, mask) and values.numel() == x.numel()
        ):
            raise unsupported("an assignment through a mask, of values that the same mask has not selected,")
        recorder.masks.pop(id(values), None)
        try:
            return recorder.decompose(
                call,
                lambda x, _, new, *rest: torch.where(mask.view(shape), new + x if accumulate else new, x),
            )
        finally:
            recorder.masks |= {} if selected is None else {id(values): selected}
    if masks:  # a fixed mask is a fixed list of positions
        recorder.read_value(masks[0])
        first = next(iter(indices))
        found = recorder.tape.call(aten.unbind.int, recorder.tape.call(aten.nonzero.default, masks[0]), 1)
        indices = dict(enumerate(found, first))
    own_row = next(
        (dim for dim, index in indices.items() if _counts_rows(recorder, x, dim, index, indices)), None
    )
    if assigns:
        return recorder.decompose(
            call, lambda x, _, new, *rest: decompositions.index_put(x, indices, own_row, new, accumulate)
        )
    return recorder.decompose(call, lambda x, _: decompositions.index(x, indices, own_row))


def _counts_rows(recorder: Recorder, x: Tensor, dim: int, index: Tensor, indices: dict[int, Tensor]) -> bool:
    """Whether the index is `arange(batch)`, along the first dimension of the result."""
    rank = max(each.dim() for each in indices.values())
    if recorder.memory.varies(index) or len(indices) < 2 or index.shape != (x.shape[dim], *[1] * (rank - 1)):
        return False
    if not torch.equal(index.flatten(), torch.arange(x.shape[dim], device=index.device)):
        return False
    recorder.read_value(index)
    return True


def _same(memory: Memory, first: Tensor, second: Tensor) -> bool:
    axis = memory.axis_of([first])
    return first.shape == second.shape and memory.read(first, axis) is memory.read(second, axis)


def record_on_selection(recorder: Recorder, call: Call) -> Any:
    """Work on `x[mask]` that treats each selected element alone can be done on all of them."""
    selected = [tensor for tensor in call.tensors if id(tensor) in recorder.masks]
    mask = recorder.masks[id(selected[0])]
    others = [t for t in call.tensors if id(t) not in recorder.masks and t.numel() > 1]
    keeps_shape = call.name in rules.ELEMENTWISE or call.name in ("detach", "alias")
    if call.name == "view":  # an assignment drops its value's leading dimensions of size one
        keeps_shape = [1] * (selected[0].dim() - len(call.args[1])) + call.args[1] == list(selected[0].shape)
    if (
        not keeps_shape
        or not all(_same(recorder.memory, recorder.masks[id(tensor)], mask) for tensor in selected)
        or any(other.dim() > selected[0].dim() - mask.dim() for other in others)
    ):
        reason = "the shape of `x[mask]` depends on a tensor's values"
        raise refusal(reason, "Use `torch.where`, or assign it back through the same mask.")
    masks, recorder.masks = recorder.masks, {}
    try:
        result = recorder.record(call)
    finally:
        recorder.masks = masks
    recorder.masks[id(result)] = mask
    recorder.kept.append(result)
    return result
