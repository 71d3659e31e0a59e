"""A CRF's decoding as two Scans. `CRF.decode` branches on its values, and so cannot be traced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor, nn

from cellwright.export.splicing import Splices, Writer
from cellwright.layers import CRF

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


@contextlib.contextmanager
def decoding(splices: Splices, model: nn.Module) -> Iterator[None]:
    """Within the block, the model's CRFs leave a splice in place of decoding."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, CRF):
                vars(module)["decode"] = functools.partial(_decode, splices, module)
                undo.callback(vars(module).pop, "decode")
        yield


def _decode(splices: Splices, crf: CRF, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
    steps, batch, edge = scores.shape
    real = torch.arange(steps).unsqueeze(1) < (torch.full((batch,), steps) if lengths is None else lengths)
    transitions = crf.allowed_transitions()
    start, end = transitions[-1, :-1].expand(batch, -1), torch.full((batch,), edge)
    tensors = [scores, real, start, end, transitions[:-1, :-1], transitions[:-1].T]
    return splices.add(_write, tensors, [(steps, batch)], torch.int64)[0].where(real, 0)


def _write(write: Writer, values: list[ir.Value]) -> list[ir.Value]:
    scores, real, start, end, between, into = values

    ahead = write.branch()  # the score of the best path into each tag, and out of it
    entering, score = ahead.value(FLOAT, [None, None]), ahead.value(FLOAT, [None, None])
    leaving = ahead("Add", entering, score)
    best = ahead("ReduceMax", ahead("Add", ahead("Unsqueeze", leaving, [2]), between), [1], keepdims=0)
    paths, _ = write.scan(ahead.subgraph("best_paths", [entering, score], [best, leaving]), [start], [scores])

    back = write.branch()  # the best predecessor of the tag that follows; in the padding, that is the end
    following, leaving, is_real = (
        back.value(INT64, [None]),
        back.value(FLOAT, [None, None]),
        back.value(BOOL, [None]),
    )
    tag = back("ArgMax", back("Add", leaving, back("Gather", into, following)), axis=1, keepdims=0)
    tag = back("Where", is_real, tag, following)
    body = back.subgraph("way_back", [following, leaving, is_real], [tag, tag])
    return write.scan(body, [end], [paths, real], reverse=True)[:1]
