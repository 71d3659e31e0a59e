"""ATen operations in terms of others. The recorder watches these functions as it watches a step.

Arguments have ATen's order and defaults. For what is not here, PyTorch's own decompositions are tried.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cellwright import internals
from cellwright.compiler.tracing import linear_algebra
from cellwright.compiler.tracing.blockers import unsupported
from cellwright.compiler.tracing.calls import Call
from cellwright.compiler.tracing.linear_algebra import require

_MAX_TOP, _BLOCK = 16, 16
_DRAW_COST = 30  # of a random number, in additions


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """From a table shaped (groups, rows, width) and an index shaped (groups, count)."""
    return table.gather(1, index.long()[..., None].expand(-1, -1, table.shape[2]))


def _embedding(
    weight: Tensor, index: Tensor, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    if by_frequency or sparse:
        raise unsupported("an embedding with sparse or rescaled gradients")
    found = _rows(weight[None], index.reshape(1, -1)).view(*index.shape, weight.shape[1])
    return found if padding_idx < 0 else torch.where((index == padding_idx)[..., None], found.detach(), found)


def _as_lines(x: Tensor, dim: int, like: Tensor) -> Tensor:
    """Shaped (lines, length, 1), with the lines that `like` has."""
    for other in range(x.dim()):
        x = x if other == dim % x.dim() else x.narrow(other, 0, like.shape[other])
    return x.movedim(dim, -1).reshape(-1, x.shape[dim], 1)


def _from_lines(lines: Tensor, dim: int, like: Tensor) -> Tensor:
    return lines.view(*like.movedim(dim, -1).shape[:-1], -1).movedim(-1, dim)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    dim %= x.dim()
    repeats = all(size == 1 or not index.stride(i) for i, size in enumerate(index.shape) if i > dim)
    if repeats and index.shape[:dim] + index.shape[dim + 1 :] == x.shape[:dim] + x.shape[dim + 1 :]:
        groups, first = (
            math.prod(x.shape[:dim]),
            index[(slice(None),) * (dim + 1) + (0,) * (x.dim() - dim - 1)],
        )
        return _rows(x.reshape(groups, x.shape[dim], -1), first.reshape(groups, -1)).view(index.shape)
    return _from_lines(_as_lines(x, dim, index).gather(1, _as_lines(index, dim, index)), dim, index)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if any(a != b for i, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if i != dim % x.dim()):
        raise unsupported("a scatter to part of a tensor")
    source = source.narrow(dim, 0, index.shape[dim])
    lines, *others = (_as_lines(each, dim, index) for each in (x, index, source))
    return _from_lines(lines.scatter_add(1, *others), dim, index)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    if reduce is not None:
        raise unsupported("a scatter that reduces")
    zeros = torch.zeros_like(x, dtype=torch.float32)
    hits = zeros.scatter_add(dim, index, torch.ones_like(index, dtype=torch.float32))
    if not isinstance(source, Tensor):
        return x.masked_fill(hits > 0, source)
    require(hits <= 1, "it writes twice to one element")
    return torch.where(hits > 0, zeros.scatter_add(dim, index, source.float()).to(x.dtype), x)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    moved = x.movedim(dim, 0)
    found = _rows(moved.reshape(1, len(moved), -1), index.reshape(1, -1))
    return found.view(-1, *moved.shape[1:]).movedim(0, dim)


def flat_index(x: Tensor, indices: dict[int, Tensor]) -> Tensor:
    """One index for several dimensions. Each may count from its end."""
    total: Any = None
    for dim, index in indices.items():
        require((index >= -x.shape[dim]) & (index < x.shape[dim]), "an index is out of range")
        index = torch.where(index < 0, index + x.shape[dim], index)
        total = index if total is None else total * x.shape[dim] + index
    return total


def index(x: Tensor, indices: dict[int, Tensor], own_row: int | None) -> Tensor:
    """`x[indices]`. Dimension `own_row`, if any, is indexed by a range, as in `x[torch.arange(batch), i]`."""
    dims, shape = list(indices), torch.broadcast_shapes(*(index.shape for index in indices.values()))
    others = {dim: index for dim, index in indices.items() if dim != own_row}
    flat = flat_index(x, others).expand(shape)
    groups, leading = (1, []) if own_row is None else (x.shape[own_row], [own_row])
    moved = x.movedim([*leading, *others], list(range(len(dims))))
    table = moved.reshape(groups, math.prod(x.shape[dim] for dim in others), -1)
    found = _rows(table, flat.reshape(groups, -1)).view(*shape, *moved.shape[len(dims) :])
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # where NumPy's rule puts the new dimensions
    return found.movedim(list(range(len(shape))), list(range(start, start + len(shape))))


def index_put(
    x: Tensor, indices: dict[int, Tensor], own_row: int | None, values: Tensor, accumulate: bool
) -> Tensor:
    others = [dim for dim in indices if dim != own_row]
    if len(others) != 1 or indices[others[0]].dim() != 1 or (own_row, others[0]) == (1, 0):
        raise unsupported("an assignment by several indices")
    dim, flat = others[0], flat_index(x, {others[0]: indices[others[0]]})
    shape = [len(flat) if i == dim else size for i, size in enumerate(x.shape)]
    if own_row is None:
        where, values = flat.view(-1, *[1] * (x.dim() - dim - 1)), values.expand(shape)
    elif (own_row, dim) == (0, 1):
        shape[1] = 1
        where, values = flat.view(-1, *[1] * (x.dim() - 1)), values.expand(shape[0], *shape[2:])[:, None]
    else:
        raise unsupported("an assignment by indices that are apart")
    return (_scatter_add if accumulate else _scatter)(x, dim, where.expand(shape), values)


def _along_last(reduce: Callable[[Tensor], Tensor], neutral: float, lines: Tensor) -> Tensor:
    """Each element reduces those up to it. Selecting them keeps an infinity out of the earlier results."""
    numbers = torch.arange(lines.shape[-1], device=lines.device)
    return reduce(torch.where(numbers <= numbers[:, None], lines[..., None, :], neutral))


def _running(reduce: Callable[[Tensor], Tensor], join: Callable, neutral: float) -> Callable[..., Tensor]:
    """A long line is done in blocks, or the work would grow with the square of its length."""

    def in_blocks(lines: Tensor) -> Tensor:
        if (size := lines.shape[-1]) <= 4 * _BLOCK:
            return _along_last(reduce, neutral, lines)
        blocks = functional.pad(lines, (0, -size % _BLOCK), value=neutral).unflatten(-1, (-1, _BLOCK))
        within = _along_last(reduce, neutral, blocks)
        later = join(within[..., 1:, :], in_blocks(within[..., :-1, -1])[..., None])
        return torch.cat([within[..., 0, :], later.flatten(-2)], -1)[..., :size]

    def running(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        lines = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)).movedim(dim, -1)
        return in_blocks(lines).movedim(-1, dim)

    return running


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """By halves, whose gradient needs no division by an element that may be zero."""
    if dim is None:
        return _product(x.flatten(), 0, dtype=dtype)
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    while (size := x.shape[dim]) > 1:
        first, second, odd = x.split([size // 2, size // 2, size % 2], dim)
        x = torch.cat([first * second, odd], dim)
    return x.clone() if keepdim else x.squeeze(dim).clone()


def _top(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if k > _MAX_TOP:
        raise unsupported(f"sorting more than {_MAX_TOP} elements")
    lines = x.movedim(dim, -1)
    limit = torch.finfo(torch.float32).max
    rest = (lines if largest else -lines).detach().float().clamp(min=-limit)
    numbers, found = torch.arange(lines.shape[-1], device=x.device), []
    for _ in range(k):
        found.append(rest.argmax(-1, keepdim=True))
        rest = rest.masked_fill(numbers == found[-1], -math.inf)
    order = torch.cat(found, -1)
    return lines.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _windows(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Any,
    fill: float,
) -> Tensor:
    """From (batch, channels, *space) to (batch, *space, *kernel, channels)."""
    count = len(kernel)
    stride, padding, dilation = (list(each) * count for each in (stride, padding, dilation))
    amounts = [amount for size in reversed(padding[:count]) for amount in (size, size)]
    x = torch.constant_pad_nd(x.movedim(1, -1), [0, 0, *amounts], fill)
    for dim in range(count):
        x = x.unfold(1 + dim, (kernel[dim] - 1) * dilation[dim] + 1, stride[dim])[..., :: dilation[dim]]
    return x.movedim(count + 1, -1)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """A product with a matrix, of a view that holds each position's window."""
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    kernel, count = weight.shape[2:], weight.dim() - 2
    if transposed:  # an ordinary convolution, of the input with zeros between its elements
        for dim, size in enumerate(kernel):
            step, gap, extra, pad = (
                (list(o) * count)[dim] for o in (stride, dilation, output_padding, padding)
            )
            apart = functional.pad(x.movedim(2 + dim, -1)[..., None], (0, step - 1)).flatten(-2)
            edge = (size - 1) * gap - pad
            x = functional.pad(apart, (edge, edge + extra - step + 1)).movedim(-1, 2 + dim)
        weight = (
            weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + count)))
        )
        stride, padding = [1], [0]
    windows = _windows(x, kernel, stride, padding, dilation, 0)
    space, filters = windows.shape[: 1 + count], weight.movedim(1, -1)
    if groups == 1:
        sums = windows.reshape(math.prod(space), -1) @ filters.reshape(len(weight), -1).t()
    else:
        rows = windows.unflatten(-1, (groups, -1)).movedim(-2, 0).reshape(groups, math.prod(space), -1)
        sums = torch.bmm(rows, filters.reshape(groups, len(weight) // groups, -1).mT).transpose(0, 1)
    sums = sums.reshape(*space, -1)
    return (sums if bias is None else sums + bias).movedim(-1, 1).contiguous()


def _pooled(
    x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, fill: float
) -> Tensor:
    if ceil or x.dim() != 4:
        raise unsupported("pooling with ceil_mode, or without a batch")
    kernel = (list(kernel) * 2)[:2]
    return _windows(x, kernel, stride or kernel, padding, dilation, fill).flatten(3, 4).movedim(-1, 1)


def _average_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), ceil: bool = False, *counting: Any
) -> Tensor:
    sums = _pooled(x, kernel, stride, padding, [1], ceil, 0).sum(-1)
    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    size = counting[1] if counting[1:] and counting[1] else None
    return sums / (size or _pooled(ones, kernel, stride, padding, [1], ceil, (*counting, 1)[0] * 1.0).sum(-1))


def _max_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> tuple[Tensor, Tensor]:
    values, where = _pooled(x, kernel, stride, padding, dilation, ceil, -math.inf).max(-1, keepdim=True)
    numbers = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(1, 1, *x.shape[2:])
    numbers = _pooled(numbers, kernel, stride, padding, dilation, ceil, 0)
    chosen = torch.arange(numbers.shape[-1], device=x.device) == where
    return values[..., 0].contiguous(), (chosen * numbers).amax(-1).contiguous()


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Tensor, ...]:
    grouped = x.reshape(len(x), sizes[3], -1)
    normalised, mean, inverse = torch.native_layer_norm(grouped, grouped.shape[2:], None, None, sizes[4])
    return _scaled(normalised.view(x.shape), weight, bias), mean.view(len(x), -1), inverse.view(len(x), -1)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    if training and mean is not None:
        raise unsupported("batch norm that updates its running statistics")
    if training:
        variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    normalised = _scaled(_scaled(x, None, -mean), (variance + eps).rsqrt(), None)
    return _scaled(normalised, weight, bias).to(x.dtype), x.new_empty(0), x.new_empty(0)


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    apart = x.reshape([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return apart.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def _triangle(upper: bool, x: Tensor, diagonal: int = 0) -> Tensor:
    ones = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
    return x.masked_fill(~(ones.triu(diagonal) if upper else ones.tril(diagonal)), 0)


def _diagonal_matrix(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    if offset:
        raise unsupported("an offset diagonal")
    on_diagonal = torch.eye(x.shape[-1], dtype=torch.bool, device=x.device)
    return torch.where(on_diagonal, x[..., None], x.new_zeros(())).movedim((-2, -1), (dim1, dim2))


def _leaky(x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *training: Any) -> Tensor:
    if training and training[0]:
        return torch.where(x > 0, x, x * torch.empty_like(x).uniform_(lower, upper))
    return functional.leaky_relu(x, (lower + upper) / 2)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, is_causal: bool = False, **named: Any
) -> Any:
    k, v = (
        each.repeat_interleave(q.shape[1] // each.shape[1], 1) if each.shape[1] != q.shape[1] else each
        for each in (k, v)
    )
    scores = (q * (named.get("scale") or q.shape[-1] ** -0.5)) @ k.mT
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf, dtype=q.dtype, device=q.device).triu(1)
    if named.get("attn_mask") is not None:
        scores = scores + named["attn_mask"]
    return internals.safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_select": _index_select,
    "cumsum": _running(lambda x: x.sum(-1), torch.add, 0),
    "cumprod": _running(lambda x: x.prod(-1), torch.mul, 1),
    "logcumsumexp": _running(lambda x: x.logsumexp(-1), torch.logaddexp, -math.inf),
    "prod": _product,
    "topk": _top,
    "convolution": _convolution,
    "avg_pool2d": _average_pool,
    "max_pool2d_with_indices": _max_pool,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "repeat": _repeat,
    "roll": _roll,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "triu": functools.partial(_triangle, True),
    "tril": functools.partial(_triangle, False),
    "diag_embed": _diagonal_matrix,
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "rrelu_with_noise": _leaky,
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
    "hypot": lambda a, b: torch.stack(torch.broadcast_tensors(a, b), -1).norm(dim=-1),
    "dot": lambda a, b: (a * b).sum(),
    "addmv": lambda x, matrix, vector, beta=1, alpha=1: alpha * (matrix @ vector) + (beta * x if beta else 0),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    **linear_algebra.DECOMPOSITIONS,
}


def decomposition_of(call: Call) -> Callable[..., Any] | None:
    if call.name in DECOMPOSITIONS or call.func.namespace != "aten":
        return DECOMPOSITIONS.get(call.name)
    is_draw = torch.Tag.nondeterministic_seeded in call.func.tags and "dropout" not in call.name
    func = internals.out_of_place(call.func) if call.written else call.func
    return None if is_draw or func is None else internals.decomposition_of(func)


# Gives noise shaped like a tensor: standard normal, or else uniform on [0, 1).
Noise = Callable[[bool, Tensor], Tensor]


def _exponential(noise: Noise, like: Tensor) -> Tensor:
    # The shift is half the noise's resolution: PyTorch never draws a zero, and callers take the logarithm.
    return 2.0**-25 - torch.log1p(-noise(False, like))


def _normal(noise: Noise, like: Tensor, named: dict[str, Any]) -> Tensor:
    draw = noise(True, like) * named["std"] + named["mean"]
    return draw.detach() if draw.requires_grad else draw


def _categorical(noise: Noise, like: Tensor, named: dict[str, Any]) -> Tensor:
    """The winner of a race in which each class runs at its own rate."""
    require(((like >= 0) & (like < math.inf)).all(-1) & (like.sum(-1) > 0), "a probability is not valid")
    if named["replacement"] and (count := named["num_samples"]) > 1:
        if (
            count * _DRAW_COST > like.shape[-1]
        ):  # then one draw each, placed among the running sums, is cheaper
            sums = _along_last(lambda x: x.sum(-1), 0, like.float())
            marks = (1 - noise(False, like[..., :1].expand(*like.shape[:-1], count))) * sums[..., -1:]
            return (sums.unsqueeze(-2) < marks.unsqueeze(-1)).sum(-1)
        like = like.unsqueeze(-2).expand(*like.shape[:-1], count, -1)
        return (like / _exponential(noise, like)).argmax(-1)
    speeds = like / _exponential(noise, like)
    return (
        speeds.argmax(-1, keepdim=True)
        if named["num_samples"] == 1
        else _top(speeds, named["num_samples"])[1]
    )


def _integers(noise: Noise, like: Tensor, named: dict[str, Any]) -> Tensor:
    low = named.get("low", 0)
    if named["high"] - low > 2**12:  # float32 noise would favour some
        raise unsupported("a random integer from more than 4,096")
    return (noise(False, like) * (named["high"] - low)).floor().clamp(max=named["high"] - low - 1) + low


# (noise, a tensor of the draw's shape, the arguments by name) -> the draw
DRAWS: dict[str, Callable[[Noise, Tensor, dict[str, Any]], Tensor]] = {
    "rand": lambda noise, like, named: noise(False, like),
    "randn": lambda noise, like, named: noise(True, like),
    "randint": _integers,
    "uniform": lambda noise, like, named: noise(False, like) * (named["to"] - named["from"]) + named["from"],
    "normal": _normal,
    "bernoulli": lambda noise, like, named: noise(False, like) < named.get("p", like),
    "exponential": lambda noise, like, named: _exponential(noise, like) / named["lambd"],
    "multinomial": _categorical,
}


def draw(name: str, named: dict[str, Any], noise: Noise) -> Tensor:
    """A random operation, as a function of plain noise. Nothing is drawn in a trace or in a kernel."""
    if name.removesuffix("_like") not in DRAWS or named.get("generator") is not None:
        raise unsupported("this distribution, or a generator of its own,")
    given = [named[key] for key in ("self", "input", "mean", "std") if isinstance(named.get(key), Tensor)]
    if given:
        like = max(torch.broadcast_tensors(*given), key=lambda tensor: tensor.requires_grad)
    else:
        dtype = named.get("dtype") or (torch.int64 if name == "randint" else None)
        like = torch.empty(named["size"], dtype=dtype, device=named.get("device"))
    result = DRAWS[name.removesuffix("_like")](noise, like, named).detach()
    return result if name == "multinomial" else result.to(named.get("dtype") or like.dtype)
