"""Watches a cell run once, and sends each ATen operation that it calls to the tape or to the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing import rules
from cellwright.compiler.tracing.calls import Call, tensors_in
from cellwright.compiler.tracing.guards import EscapeGuard, check_operation
from cellwright.compiler.tracing.noise import DISTRIBUTIONS, Noise
from cellwright.compiler.tracing.prelude import Instruction, Literal
from cellwright.compiler.tracing.shadows import Shadows, storage
from cellwright.compiler.tracing.translate import translate
from cellwright.compiler.tracing.untraceable import Untraceable, describe

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    def __init__(self, shadows: Shadows, input_count: int, guard: EscapeGuard) -> None:
        super().__init__()
        self.shadows, self.labels, self.tape = shadows, shadows.labels, shadows.tape
        self.input_count, self.guard = input_count, guard
        self.noise: list[Noise] = []
        self._just_made: Tensor | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports torch._dynamo, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, just_made, self._just_made = Call(func, args, kwargs or {}), self._just_made, None
        if call.name == "detach" and args[0] is just_made and self.guard.running not in ("detach", "data"):
            call = Call(aten.alias.default, args, {})  # PyTorch detaches what `zeros` and its like return
        try:
            with torch._C.DisableTorchFunction():  # the guard is for the cell, not for work on labels
                result = self._record(call)
        except Exception as error:
            raise self.guard.refusal(f"`{func.overloadpacket.__name__}`: {describe(error)}") from error
        if call.name in rules.FILLS or torch.Tag.nondeterministic_seeded in func.tags:
            self._just_made = result
        if "empty" in call.name.split("_"):
            self.shadows.note_empty(result)
        return result

    def _record(self, call: Call) -> Any:
        if call.name == "lift_fresh":
            (tensor,) = call.args
            self.tape.append(Instruction(aten.alias.default, (Literal.of(tensor),), {}), tensor)
            return tensor
        if call.name == "rrelu_with_noise" and not call.named["training"]:
            leaky = aten.leaky_relu_ if len(call.written) > 1 else aten.leaky_relu
            slope = (call.named["lower"] + call.named["upper"]) / 2
            return self._record(Call(leaky.default, (call.args[0], slope), {}))
        check_operation(call)
        for tensor in call.written:
            self.shadows.note_write(tensor)
        if not (call.func.is_view or call.name in rules.FILLS or call.name.endswith("_like")):
            self.shadows.check_initialised(call.tensors)
        if torch.Tag.nondeterministic_seeded in call.func.tags:
            return self._draw(call)
        if call.name in rules.FILLS and not call.written:
            return self._fill(call)
        if not any(map(self.shadows.varies, call.tensors)) and not self._spreads_over_rows(call):
            return self.tape.call(call.func, *call.args, **call.kwargs)
        if not all(map(self.shadows.varies, call.written)):
            raise Untraceable("it writes into a tensor that all rows share")
        if call.written and call.name in rules.MOVES and not torch.is_grad_enabled():
            raise Untraceable("it rearranges a tensor in place without gradients")

        result = self._move(call) if call.name in rules.MOVES else self._compute(call)
        if call.name == "detach" or not (torch.is_grad_enabled() or call.written):
            for tensor in filter(self.shadows.varies, tensors_in(result)):
                self._detach(tensor, shares_memory=call.func.is_view or call.name in rules.MOVES)
        return result

    def _spreads_over_rows(self, call: Call) -> bool:
        return call.name in ("expand", "repeat") and self.labels.batch in call.run().shape

    def _move(self, call: Call) -> Any:
        args, kwargs = tree_map_only(Tensor, self.shadows.labels_of, (call.args, call.kwargs))
        result = call.run()
        if call.name in ("view", "_unsafe_view", "_reshape_alias"):
            moved = args[0].reshape(args[1])  # a view wherever the tensor's own is one that can be written
        else:
            moved = call.func(*args, **kwargs)
        if not any(map(self.shadows.varies, call.tensors)):
            moved = self.labels.with_rows(moved)
        for tensor, labels in zip(tensors_in(result), tensors_in(moved), strict=True):
            is_view = any(storage(tensor) == storage(source) for source in call.tensors)
            (self.shadows.alias if is_view else self.shadows.assign)(tensor, labels)
        return result

    def _compute(self, call: Call) -> Any:
        result = call.run()
        # Results beyond those translated (indices, saved statistics) stay unknown, and cannot be used.
        for tensor, labels in zip(tensors_in(result), translate(self.shadows, call, result), strict=False):
            self._write(tensor, labels)
        return result

    def _write(self, tensor: Tensor, labels: Tensor) -> None:
        if not self.shadows.varies(tensor):
            self.shadows.assign(tensor, labels)
            return
        old = self.shadows.labels_of(tensor)
        old.copy_(
            labels if torch.is_grad_enabled() else self.labels.map(rules.unrecorded_write, [old, labels])
        )

    def _detach(self, tensor: Tensor, shares_memory: bool) -> None:
        labels = self.labels.map(lambda x: graph.apply("detach", x), [self.shadows.labels_of(tensor)])
        self.shadows.assign(tensor, labels)
        if shares_memory:  # the new labels would miss a write to the base, and the base's one to them
            self.shadows.protect(tensor, "a tensor that it has detached")

    def _fill(self, call: Call) -> Tensor:
        result, fill = call.run(), rules.FILLS[call.name]
        value = call.named["fill_value"] if fill is None else fill
        constant = graph.constant(bool(value) if result.dtype == torch.bool else value)
        if call.name.endswith("_like") and self.shadows.varies(call.args[0]):
            labels = self.labels.map(lambda _: constant, [self.shadows.labels_of(call.args[0])])
        elif self.labels.batch in result.shape:
            labels = self.labels.with_rows(self.labels.shared(constant).expand(result.shape))
        elif call.name.endswith("_like"):
            return self.tape.call(call.func, *call.args, **call.kwargs)
        else:
            options = {"dtype": result.dtype, "device": result.device}
            self.tape.append(Instruction(aten.full.default, (list(result.shape), value), options), result)
            return result
        self.shadows.assign(result, labels)
        return result

    def _draw(self, call: Call) -> Tensor:
        named, distribution = call.named, DISTRIBUTIONS.get(call.name.removesuffix("_like"))
        like = named.get("self", named.get("input"))
        if distribution is None or any(tensor is not like for tensor in call.tensors):
            raise Untraceable("this distribution is not supported")
        if like is None:
            like = self._fill(Call(aten.zeros.default, (named["size"],), {"dtype": named["dtype"]}))
        if not self.shadows.varies(like) or named.get("generator") is not None:
            raise Untraceable("it draws random numbers that the rows share, or from a generator of its own")
        normal, transform = distribution

        def draw(x: Node) -> Node:
            self.noise.append(Noise(normal, x.width))
            return transform(graph.leaf("input", self.input_count + len(self.noise) - 1, x.width), x, named)

        result = like if call.written else torch.zeros_like(like, dtype=named.get("dtype"))
        self._write(result, self.labels.map(draw, [self.shadows.labels_of(like)]))
        return result
