"""Watches a cell run once and builds its graph from the ATen operations that it calls."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing import rules
from cellwright.compiler.tracing.labels import Labels, Line
from cellwright.compiler.tracing.prelude import Instruction, Literal, Tape
from cellwright.compiler.tracing.untraceable import Untraceable

aten = torch.ops.aten


class Noise(NamedTuple):
    """An extra input, drawn from PyTorch's generator before the kernel runs."""

    normal: bool  # else uniform on [0, 1)
    width: int


class EscapeGuard(TorchFunctionMode):
    """Stops the ways of reading a tensor that bypass the dispatcher."""

    ESCAPES = frozenset({"tolist", "numpy", "__array__", "data_ptr", "register_hook", "retain_grad"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in self.ESCAPES or func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            raise Untraceable(f"`{name.replace('__get__', 'requires_grad')}` looks at a tensor from Python")
        if name == "__set__":
            raise Untraceable("it assigns to an attribute of a tensor")
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Tensors that vary with the step get labels; those made of parameters alone go on the tape."""

    def __init__(self, tape: Tape, batch: int, input_count: int) -> None:
        super().__init__()
        self.tape, self.labels, self.input_count = tape, Labels(batch), input_count
        self.shadows: dict[int, tuple[Tensor, Tensor]] = {}  # id -> (tensor, its labels)
        self.operands: list[Tensor] = []
        self.noise: list[Noise] = []
        # Storages that must not be written, with the reason.
        self.fixed = {_storage(tensor): "a parameter or buffer" for tensor in tape.kept}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports torch._dynamo, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(func, args, kwargs or {})
        except Untraceable as error:
            raise Untraceable(f"`{func.overloadpacket.__name__}`: {error}") from None

    def introduce(self, node: Node, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A stand-in for an input or a state."""
        tensor = torch.zeros(self.labels.batch, *shape, dtype=dtype)
        self.shadows[id(tensor)] = tensor, self.labels.rows(node).view(tensor.shape)
        self.fixed[_storage(tensor)] = "its input or its previous state"
        return tensor

    def labels_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.shadows:
            return self.shadows[id(tensor)][1]
        self._check_known(tensor)
        vector = tensor if tensor.dtype == torch.float32 else self._widened(tensor)
        node = graph.leaf("vector", self._operand(vector), vector.numel())
        return self.labels.shared(node).view(tensor.shape)

    def _widened(self, tensor: Tensor) -> Tensor:
        with torch.enable_grad():
            return self.tape.call(aten._to_copy.default, tensor, dtype=torch.float32)

    def _operand(self, tensor: Tensor) -> int:
        self._check_known(tensor)
        self.fixed.setdefault(_storage(tensor), "a value that it has already used")
        self.operands.append(tensor)
        return len(self.operands) - 1

    def _check_known(self, tensor: Tensor) -> None:
        if id(tensor) not in self.tape.slots:
            raise Untraceable("it uses a tensor that is not an attribute of the cell")

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":
            literal = Literal(args[0].tolist(), args[0].dtype)
            self.tape.append(Instruction(aten.alias.default, (literal,), {}), args[0])
            return args[0]
        if not torch.is_grad_enabled() and _inside_custom_function():
            raise Untraceable("it is part of a custom autograd.Function")
        if name == "_local_scalar_dense" or not any("Tensor" in str(r.type) for r in func._schema.returns):
            raise Untraceable("it reads a tensor's value in Python, as `if`, `.item()` or `float()` do")
        bound = _bind(func, args, kwargs)
        written = [bound[a.name] for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        for tensor in tree_leaves(written):
            if _storage(tensor) in self.fixed and torch.Tag.inplace_view not in func.tags:
                raise Untraceable(f"it overwrites {self.fixed[_storage(tensor)]}")
        if "batch_norm" in name and bound.get("training"):
            raise Untraceable("it mixes the rows of the batch")
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(name, bound)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(id(tensor) in self.shadows for tensor in tensors):
            for tensor in tensors:
                self._check_known(tensor)
            result = self.tape.call(func, *args, **kwargs)
            if isinstance(result, Tensor) and self.labels.batch in result.shape:
                self._give_rows(func, name, args, kwargs, bound, result)
            return result
        if name in rules.FILLS:
            return self._fill_like(func, name, args, kwargs, bound)
        if written and (id(written[0]) not in self.shadows or not torch.is_grad_enabled()):
            raise Untraceable("it writes in place without gradients, or into a tensor that all rows share")

        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if leaf is not None]
        _check_dtype(results[0])
        if name.rstrip("_") in rules.MOVES:
            moved = tree_map_only(Tensor, self.labels_of, (args, kwargs))
            labels = tree_leaves(self._move(func, name, *moved))
        else:
            labels = [self._compute(name.rstrip("_"), func, args, kwargs, bound, results[0])]
            if written:
                labels = [self.labels_of(written[0]).copy_(labels[0])]
            else:
                labels = [torch.empty_like(results[0], dtype=torch.int64).copy_(labels[0])]
        for tensor, shadow in zip(results, labels, strict=False):
            if name == "detach" or not torch.is_grad_enabled():
                shadow = self._map(lambda x: graph.apply("detach", x), [shadow])
                self.fixed.setdefault(_storage(tensor), "a tensor that it has detached")
            self.shadows[id(tensor)] = tensor, shadow
        return result

    @staticmethod
    def _move(func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if name in ("view", "_unsafe_view", "_reshape_alias"):
            return args[0].reshape(args[1])  # a view wherever the tensor's own is one that can be written
        return func(*args, **kwargs)

    def _give_rows(
        self, func: Any, name: str, args: tuple, kwargs: dict, bound: dict, result: Tensor
    ) -> None:
        """A tensor of the batch's size, made from constants or parameters, varies with the step from here on."""
        if name in rules.FILLS:
            fill = rules.FILLS[name]
            shared = self.labels.shared(graph.constant(bound["fill_value"] if fill is None else fill))
            shared = shared.expand(result.shape)
        elif name in ("expand", "repeat"):
            shared = func(self.labels_of(args[0]), *args[1:], **kwargs)
        else:
            return
        _check_dtype(result)
        self.tape.instructions.pop()
        self.shadows[id(result)] = result, self.labels.with_rows(shared).contiguous()

    def _fill_like(self, func: Any, name: str, args: tuple, kwargs: dict, bound: dict) -> Tensor:
        result = func(*args, **kwargs)
        fill = bound["fill_value"] if rules.FILLS[name] is None else rules.FILLS[name]
        if name.endswith("_like"):
            _check_dtype(result)
            labels = self._map(lambda x: graph.constant(fill), [self.labels_of(args[0])])
            self.shadows[id(result)] = result, torch.empty_like(result, dtype=torch.int64).copy_(labels)
            return result
        options = {"dtype": result.dtype, "device": result.device}
        return self._record(aten.full.default, (list(result.shape), fill), options)

    def _draw(self, name: str, bound: dict[str, Any]) -> Any:
        """Nothing is drawn while tracing: the generator must stay as the user left it."""
        like = bound.get("self", bound.get("input"))
        if name in ("rand", "randn"):
            options = {"dtype": bound["dtype"], "device": torch.device("cpu")}
            like = self._record(aten.zeros.default, (bound["size"],), options)
        if not isinstance(like, Tensor) or id(like) not in self.shadows or bound.get("generator"):
            raise Untraceable("it draws random numbers that the rows share, or from a generator of its own")

        def noise(normal: bool, x: Node) -> Node:
            self.noise.append(Noise(normal, x.width))
            return graph.leaf("input", self.input_count + len(self.noise) - 1, x.width)

        draws: dict[str, Callable[[Node], Node]] = {
            "rand": lambda x: noise(False, x),
            "randn": lambda x: noise(True, x),
            "uniform": lambda x: noise(False, x) * (bound["to"] - bound["from"]) + bound["from"],
            "normal": lambda x: noise(True, x) * bound["std"] + bound["mean"],
            "bernoulli": lambda x: noise(False, x) < bound.get("p", x),
        }
        draw = draws.get(name.removesuffix("_like").rstrip("_"))
        if draw is None or isinstance(bound.get("p"), Tensor):
            raise Untraceable("this distribution is not supported")
        result = like if name.endswith("_") else torch.zeros_like(like, dtype=bound.get("dtype"))
        _check_dtype(result)
        shadow = self.labels_of(like) if result is like else torch.empty_like(result, dtype=torch.int64)
        self.shadows[id(result)] = result, shadow.copy_(self._map(draw, [self.labels_of(like)]))
        return result

    def _map(self, rule: Callable[..., Node], operands: Sequence[Tensor]) -> Tensor:
        batch = self.labels.batch
        operands = torch.broadcast_tensors(*operands)
        guide = min(operands, key=lambda labels: int((labels % (batch + 1) == batch).sum()))
        return self.labels.map(rule, operands, guide)

    def _elementwise(self, rule: Callable[..., Node], args: tuple, kwargs: dict[str, Any]) -> Tensor:
        def with_nodes(*nodes: Node) -> Node:
            supply = iter(nodes)
            node_args, node_kwargs = tree_map_only(Tensor, lambda _: next(supply), (args, kwargs))
            return rule(*node_args, **node_kwargs)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        return self._map(with_nodes, [self.labels_of(tensor) for tensor in tensors])

    def _compute(
        self, name: str, func: Any, args: tuple, kwargs: dict, bound: dict, result: Tensor
    ) -> Tensor:
        """The labels of an operation's first result."""
        x = args[0]
        if name in rules.ELEMENTWISE:
            rule = rules.ELEMENTWISE[name]
            labels = self._elementwise(rule, args, {k: v for k, v in kwargs.items() if k != "out"})
            adds_booleans = result.dtype == torch.bool and name == "add"
            return self._map(rules.to_boolean, [labels]) if adds_booleans else labels
        if name in ("detach", "_to_copy", "copy"):
            source = bound.get("src", x)
            narrows = result.dtype == torch.bool and source.dtype != torch.bool
            rule = (lambda _, value: rules.to_boolean(value)) if narrows else (lambda _, value: value)
            return self._map(rule, [self.labels_of(x), self.labels_of(source)])
        if name in rules.ALONG_UNITS:
            return self.labels.map_lines(
                rules.ALONG_UNITS[name], [self.labels_of(x)], [bound["dim"] % x.dim()]
            )
        if name in rules.OVER_UNITS:
            dims = sorted(dim % x.dim() for dim in tree_leaves(bound.get("dim") or list(range(x.dim()))))
            options = {key: bound[key] for key in ("correction", "ord") if key in bound}
            return self._reduce(
                functools.partial(rules.OVER_UNITS[name], **options), self.labels_of(x), dims, result
            )
        if name in ("native_layer_norm", "_fused_rms_norm", "native_group_norm"):
            return self._normalise(name, bound)
        if name == "glu":
            halves = self.labels_of(x).chunk(2, bound["dim"])
            return self._map(lambda a, b: a * rules.sigmoid(b), halves)
        if name == "constant_pad_nd":
            padding = self._map(lambda _: graph.constant(bound["value"]), [self.labels_of(x)])
            return _pad(self.labels_of(x), padding, bound["pad"])
        if name in ("mm", "bmm", "mv"):
            return self._multiply(*args, result)
        if name in ("addmm", "baddbmm", "addmv") and bound["beta"] != 0:
            terms = [self.labels_of(x), self._multiply(args[1], args[2], result)]
            return self._map(lambda bias, product: product * bound["alpha"] + bias * bound["beta"], terms)
        raise Untraceable("this operation is not supported")

    def _reduce(self, rule: Callable[..., Node], labels: Tensor, dims: list[int], result: Tensor) -> Tensor:
        spread = self.labels.map_lines(rule, [labels], dims)
        for dim in dims:
            spread = spread.narrow(dim, 0, 1)
        return spread.reshape(result.shape)

    def _normalise(self, name: str, bound: dict[str, Any]) -> Tensor:
        labels = self.labels_of(bound["input"])
        eps = torch.finfo(torch.float32).eps if bound["eps"] is None else bound["eps"]
        rule = functools.partial(rules.normalise, eps=eps, centre=name != "_fused_rms_norm")
        if name == "native_group_norm":
            grouped = labels.reshape(len(labels), bound["group"], -1)
            labels = self.labels.map_lines(rule, [grouped], [2]).reshape(labels.shape)
            shape = [-1] + [1] * (labels.dim() - 2)
        else:
            shape = bound["normalized_shape"]
            labels = self.labels.map_lines(rule, [labels], range(labels.dim() - len(shape), labels.dim()))
        for op, key in ("mul", "weight"), ("add", "bias"):
            if bound.get(key) is not None:
                labels = self._map(
                    functools.partial(graph.apply, op), [labels, self.labels_of(bound[key]).view(shape)]
                )
        return labels

    def _multiply(self, a: Tensor, b: Tensor, result: Tensor) -> Tensor:
        if b.dim() == 1 or (id(a) in self.shadows and id(b) in self.shadows):
            right = self.labels_of(b).unsqueeze(-1) if b.dim() == 1 else self.labels_of(b)
            terms = self._map(lambda p, q: p * q, [self.labels_of(a).unsqueeze(-1), right.unsqueeze(-3)])
            return self._reduce(Line.sum, terms, [terms.dim() - 2], result)
        flipped = id(b) in self.shadows
        rows, matrix = (self.labels_of(b).mT, a) if flipped else (self.labels_of(a), b)
        self._check_known(matrix)
        with torch.enable_grad():
            if matrix.dim() == 2:
                labels = self._times_matrix(rows, matrix, flipped)
            else:
                blocks = zip(rows, self.tape.call(aten.unbind.int, matrix), strict=True)
                labels = torch.stack([self._times_matrix(part, block, flipped) for part, block in blocks])
        return labels.mT if flipped else labels

    def _times_matrix(self, rows: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
        if matrix.stride(0) == 1 and (matrix.stride(1) != 1 or not transposed):
            matrix, transposed = self.tape.transposed(matrix), not transposed
        operand, width = self._operand(matrix), matrix.shape[not transposed]
        result = torch.empty(len(rows), width, dtype=torch.int64)
        for chosen in self.labels.groups(self.labels.order(rows)):
            result[chosen] = self.labels.rows(
                graph.product(self.labels.read(rows[chosen]), operand, transposed, width)
            )
        return result


def _pad(labels: Tensor, padding: Tensor, amounts: list[int]) -> Tensor:
    """Constant padding; `padding` holds the constant's labels in the shape of `labels`."""
    inside = torch.constant_pad_nd(labels, amounts, -1)
    for dim in range(labels.dim()):
        if inside.shape[dim] != labels.shape[dim]:
            padding = padding.narrow(dim, 0, 1)
    return torch.where(inside < 0, padding, inside)


def _bind(func: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operation's arguments by name, defaults included."""
    arguments = func._schema.arguments
    return (
        {a.name: a.default_value for a in arguments}
        | dict(zip((a.name for a in arguments), args, strict=False))
        | kwargs
    )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _check_dtype(tensor: Tensor) -> None:
    if tensor.dtype not in (torch.float32, torch.bool):
        raise Untraceable(f"it computes in {tensor.dtype}")


def _inside_custom_function() -> bool:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals["__name__"] == "cellwright.compiler.tracing.trace":
            return False
        if frame.f_globals["__name__"] == "torch.autograd.function":
            return True
    return False
