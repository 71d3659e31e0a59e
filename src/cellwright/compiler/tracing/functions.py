"""Watches PyTorch's Python functions, for what the dispatcher does not see, or sees too late."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cellwright import internals
from cellwright.compiler.tracing.blockers import Untraceable, is_users, refusal
from cellwright.compiler.tracing.calls import map_tensors, tensors_in
from cellwright.compiler.tracing.linear_algebra import require
from cellwright.compiler.tracing.recorder import Recorder

_READ_VALUES = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__"})
_READ_MEMORY = frozenset({"data_ptr", "untyped_storage", "storage", "__dlpack__"})
_USE_AUTOGRAD = frozenset({"backward", "detach_", "register_hook", "requires_grad_", "retain_grad"})
_ASK_AUTOGRAD = frozenset({"requires_grad", "grad", "grad_fn", "is_leaf"})
_SIZES = frozenset({"shape", "size", "numel", "__len__"})
_MEASURES = _SIZES | {"nelement", "nbytes", "stride", "storage_offset", "is_same_size"}
_ANY_BATCH = "torch.", "cellwright."  # their code treats all batches of two or more alike
# These read the values of tensors in a list with the dispatcher switched off.
_BUILD_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__"})


class Substitution(TorchFunctionMode):
    """Gives PyTorch's functions `substitute(tensor)` in place of each tensor."""

    def __init__(self, substitute: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.substitute = substitute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.substituted((args, kwargs or {}))
        return func(*args, **kwargs)

    def substituted(self, tree: Any) -> Any:
        return map_tensors(self.substitute, tree) if self.substitute else tree


class WithoutLibraries(Substitution):
    """Also spells out what a GPU would hand to cuDNN and its like, which hide their random draws."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_function__(_LIBRARY_CALLS.get(func, func), types, args, kwargs)


class FunctionGuard(Substitution):
    """With `marks_batch`, it also notices a step that computes with the batch size."""

    def __init__(
        self, recorder: Recorder, substitute: Callable[[Tensor], Tensor] | None, marks_batch: bool
    ) -> None:
        super().__init__(substitute)
        self.recorder, self.marks_batch, self.reads_batch = recorder, marks_batch, False
        self.sizes_read: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        assigns, (args, kwargs) = name == "__set__", self.substituted((args, kwargs or {}))
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        try:
            if assigns:
                raise refusal("it assigns to an attribute of a tensor", "Make a new tensor.")
            self._check(name, args, kwargs, _caller())
        except Untraceable as error:
            self.recorder.block(error, name.strip("_") if name[:2] == "__" else name)
            if assigns or name in _USE_AUTOGRAD:
                return args[0]
            with self.recorder.suspended():
                return func(*args, **kwargs)
        if name in _READ_VALUES:
            with self.recorder.suspended():
                return func(*args, **kwargs)
        result = _REPLACEMENTS.get(func, func)(*args, **kwargs)
        if name in _MEASURES and not _caller().f_globals.get("__name__", "").startswith(_ANY_BATCH):
            self.sizes_read.append(result)
        return self._marked(name, result, _caller()) if self.marks_batch and name in _SIZES else result

    def _check(self, name: str, args: tuple, kwargs: dict[str, Any], caller: Any) -> None:
        recorder = self.recorder
        if name in _USE_AUTOGRAD or (name in _ASK_AUTOGRAD and is_users(caller)):
            raise refusal("it works with autograd itself", "Use `detach`, or branch on `self.training`.")
        if name in _READ_MEMORY and is_users(caller):
            raise refusal("it reaches into a tensor's memory", "Use PyTorch's operations.")
        if name in _SIZES and id(args[0]) in recorder.masks and is_users(caller):
            raise refusal("the shape of `x[mask]` depends on a tensor's values", "Use `mask.sum(-1)`.")
        read = args[:1] if name in _READ_VALUES else ()
        if name in _BUILD_FROM_LISTS:
            given = (
                args[1] if name == "__getitem__" and isinstance(args[1], tuple) else (*args, *kwargs.values())
            )
            read = tuple(tensors_in([each for each in given if not isinstance(each, Tensor)]))
        for tensor in read:
            with recorder.suspended():
                recorder.read_value(tensor)

    def _marked(self, name: str, size: Any, caller: Any) -> Any:
        if isinstance(size, tuple):
            return torch.Size(self._marked(name, each, caller) for each in size)
        if not size or size % self.recorder.memory.batch:
            return size
        # Python strips the mark in `len` and `int`, so any comparison nearby may be one of the batch size.
        if is_users(caller) and (name == "__len__" or {"int", "float", "str"} & set(caller.f_code.co_names)):
            steps = dis.get_instructions(caller.f_code)
            self.reads_batch |= any(step.opname in ("COMPARE_OP", "CONTAINS_OP") for step in steps)
        return BatchSize(size, self)


def _caller() -> Any:
    """The frame that called the function which the guard is looking at."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("torch.overrides", internals.TENSOR_METHODS_MODULE):
        frame = frame.f_back
    return frame


def _guarded(
    apply: Callable[[int, Any], Any], harmless: Callable[[int, Any], bool], marks: bool = False
) -> Any:
    def method(self: BatchSize, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        both = isinstance(other, BatchSize)
        plain = int(self), int(other) if both else other
        self.guard.reads_batch |= not both and not harmless(*plain) and is_users(sys._getframe(1))
        result = apply(*plain)
        return BatchSize(result, self.guard) if marks and not both and isinstance(result, int) else result

    return method


class BatchSize(int):
    """A multiple of the batch size. Two traces cannot reveal `if batch == 8`, so the number itself does."""

    guard: Any  # whose `reads_batch` it sets

    def __new__(cls, size: int, guard: Any) -> BatchSize:
        marked = super().__new__(cls, size)
        marked.guard = guard
        return marked

    __hash__ = int.__hash__
    __eq__ = _guarded(operator.eq, lambda size, other: other <= 0 or size == other)
    __ne__ = _guarded(operator.ne, lambda size, other: other <= 0 or size == other)
    __lt__ = _guarded(operator.lt, lambda size, other: other <= 1)
    __ge__ = _guarded(operator.ge, lambda size, other: other <= 1)
    __gt__ = _guarded(operator.gt, lambda size, other: other <= 0)
    __le__ = _guarded(operator.le, lambda size, other: other <= 0)
    __mul__ = __rmul__ = _guarded(operator.mul, lambda size, other: True, marks=True)
    __floordiv__ = _guarded(operator.floordiv, lambda size, other: size % other == 0, marks=True)
    __mod__ = _guarded(operator.mod, lambda size, other: size % other == 0)
    __add__ = __radd__ = _guarded(operator.add, lambda size, other: other == 0, marks=True)
    __sub__ = _guarded(operator.sub, lambda size, other: other == 0, marks=True)


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return functional.one_hot(index)
    require((index >= 0) & (index < num_classes), "a class is out of range")
    return (index[..., None] == torch.arange(num_classes, device=index.device)).long()


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = functional.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    return (halfway * a.unsqueeze(-2)).sum(-1) + (0 if bias is None else bias)


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    i, f, g, o = (functional.linear(x, w_ih, b_ih) + functional.linear(state[0], w_hh, b_hh)).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    x_r, x_z, x_n = functional.linear(x, w_ih, b_ih).chunk(3, -1)
    h_r, h_z, h_n = functional.linear(h, w_hh, b_hh).chunk(3, -1)
    new = torch.tanh(x_n + (x_r + h_r).sigmoid() * h_n)
    return (h - new) * (x_z + h_z).sigmoid() + new


def _layer(stock: Any, cell: Any, x: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    """One of torch.nn's layers, which libraries otherwise run whole, as a loop over its cell."""
    if isinstance(hx, Tensor) and not hx.is_floating_point():  # a packed sequence
        return stock(x, hx, weights, *options)
    has_bias, layers, dropout, training, bidirectional, batch_first = options
    steps, count = x.unbind(int(batch_first)), len(weights) // (layers * (1 + bidirectional))
    finals: list[Any] = []
    for layer in range(layers):
        if layer and dropout:
            steps = functional.dropout(torch.stack(steps), dropout, training).unbind()
        directions = []
        for order in (1, -1)[: 1 + bidirectional]:
            index, outputs = len(finals), []
            own = weights[index * count : (index + 1) * count]
            state = hx[index] if isinstance(hx, Tensor) else (hx[0][index], hx[1][index])
            for step in steps[::order]:
                state = cell(step, state, *own[: 4 if has_bias else 2])
                state = (functional.linear(state[0], own[-1]), state[1]) if count % 2 else state
                outputs.append(state if isinstance(state, Tensor) else state[0])
            directions.append(outputs[::order])
            finals.append([state] if isinstance(state, Tensor) else state)
        steps = tuple(torch.cat(both, -1) for both in zip(*directions, strict=True))
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*finals, strict=True))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Any:
    """Other devices would choose among fused kernels that have no decomposition."""
    if query.is_cpu:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **named)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    return internals.plain_attention(query, key, value, attn_mask, *rest, **named)[0]


_LIBRARY_CALLS: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.lstm: functools.partial(_layer, torch.lstm, _lstm_cell),
    torch.gru: functools.partial(_layer, torch.gru, _gru_cell),
    torch.rnn_tanh: functools.partial(_layer, torch.rnn_tanh, torch.rnn_tanh_cell),
    torch.rnn_relu: functools.partial(_layer, torch.rnn_relu, torch.rnn_relu_cell),
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **_LIBRARY_CALLS,
    functional.one_hot: _one_hot,
    functional.bilinear: _bilinear,
}
