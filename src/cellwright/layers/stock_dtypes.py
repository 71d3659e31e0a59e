"""Under autocast, gives a converted layer's results the dtypes that torch.nn's would have."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from cellwright import internals
from cellwright.scanning.job import unpack
from cellwright.scanning.traces import autocast_dtype


def with_stock_dtypes(result: tuple[Any, Any], engine: Any, input: Any, hx: Any) -> tuple[Any, Any]:
    output, finals = result
    packed = isinstance(input, PackedSequence)
    x = input.data if packed else input
    if (narrow := autocast_dtype(x.device)) is None:
        return result
    given = () if hx is None else tuple([state.dtype for state in unpack(hx, "hx")[1]])
    ragged = packed and bool(input.batch_sizes[0] != input.batch_sizes[-1])
    weight = engine.weights(0)["weight_ih"].dtype
    dtypes = _dtypes(engine.mode, engine.proj_size > 0, x.device, narrow, weight, x.dtype, given, ragged)
    if not dtypes:
        return result
    y = (output.data if packed else output).to(dtypes[0])
    states = [state.to(dtype) for state, dtype in zip(unpack(finals, "hx")[1], dtypes[1:], strict=True)]
    return PackedSequence(y, *output[1:]) if packed else y, states[0] if len(states) == 1 else tuple(states)


@internals.assume_constant_result
def _dtypes(*call: Any) -> tuple[torch.dtype, ...]:
    return _probe(*call, torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled)


@functools.cache
def _probe(
    mode: str,
    projected: bool,
    device: torch.device,
    narrow: torch.dtype,
    weight: torch.dtype,
    x: torch.dtype,
    given: tuple[torch.dtype, ...],
    ragged: bool,
    *libraries: bool,
) -> tuple[torch.dtype, ...]:
    """They depend on which library PyTorch picks, so ask a tiny layer. Empty if it cannot run the call."""
    kind: Any = getattr(torch.nn, mode.partition("_")[0])
    layer = kind(1, 2, device="meta", dtype=weight, **{"proj_size": 1} if projected else {})
    layer.to_empty(device=device)
    input: Any = torch.zeros(2, 2, 1, dtype=x, device=device)
    widths = 1 if projected else 2, 2
    hx = [torch.zeros(1, 2, n, dtype=dtype, device=device) for dtype, n in zip(given, widths, strict=False)]
    try:
        with torch.no_grad(), torch.autocast(device.type, narrow):
            input = pack_padded_sequence(input, [2, 1]) if ragged else input
            y, finals = layer(input, hx[0] if len(hx) == 1 else tuple(hx) or None)
    except RuntimeError:
        return ()
    results: list[Tensor] = [y.data if ragged else y, *unpack(finals, "hx")[1]]
    return tuple(result.dtype for result in results)
