"""Random steps with axes: ranks, broadcasting, views, contractions, gathers and convolutions.

`random_cells.py --axes` runs them.
"""

import functools
import math
import random

import torch
from cell_checks import Problem, ragged
from torch import nn
from torch.nn import functional as F

SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 19]
MOST_ELEMENTS = 3000
# Each keeps values of order one, so that float32 stays close to float64.
UNARY = [
    "{a}.tanh()",
    "{a}.sigmoid()",
    "F.silu({a})",
    "{a}.sin()",
    "1 - {a}",
    "{a}.detach()",
    "{a}.contiguous()",
]
BINARY = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}.tanh()",
    "{a} / (1 + {b} * {b})",
    "torch.where({b} > 0.1, {a}, {b})",
]
ALONG = [
    "{a}.softmax({d})",
    "{a}.cumsum({d}) * 0.3",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a}.log_softmax({d}) / 3",
]
OVER = [
    "mean({d}, {k})",
    "sum({d}, {k}).tanh()",
    "amax({d}, {k})",
    "max({d}, {k}).values",
    "logsumexp({d}, {k}) / 3",
]


class RandomStep(nn.Module):
    """`p` are its weights, and `c` what it holds for each sequence."""

    def __init__(self, lines, weights, held):
        super().__init__()
        self.source, self.p, self.c = "\n".join(lines), nn.ParameterList(weights), nn.ParameterList(held)

    def forward(self, x, state, rows=slice(None)):
        scope = {
            "torch": torch,
            "F": F,
            "p": self.p,
            "c": [each[rows] for each in self.c],
            "x": x,
            "state": state,
        }
        exec(self.source, scope)
        return scope["result"]

    def for_row(self, row):
        return functools.partial(self.forward, rows=slice(row, row + 1))


class Writer:
    """Writes a step line by line, running each to learn its shape. A value is its name."""

    def __init__(self, rng, batch, x, state):
        self.rng, self.batch, self.lines, self.weights, self.held = rng, batch, [], [], []
        self.scope = {"torch": torch, "F": F, "p": self.weights, "c": self.held, "x": x, "state": state}
        self.names = [f"x[{i}]" for i in range(len(x) - 1)] + [f"state[{i}]" for i in range(len(state))]

    def shape(self, name):
        """Without the batch."""
        return list(eval(name, self.scope).shape[1:])

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def define(self, expression):
        self.run(f"{(name := f'v{len(self.lines)}')} = {expression}")
        if math.prod(self.shape(name)) <= MOST_ELEMENTS and len(self.shape(name)) <= 4:
            self.names.append(name)
        return name

    def pick(self, rank=0):
        name = self.rng.choice(self.names[-3:] if self.rng.random() < 0.6 else self.names)
        while len(self.shape(name)) < rank:
            name = self.define(f"{name}.unsqueeze({self.rng.randint(1, len(self.shape(name)) + 1)})")
        return name

    def weight(self, *shape, scale=1.0):
        self.weights.append(torch.randn(shape) * scale)
        return f"p[{len(self.weights) - 1}]"

    def per_sequence(self, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        self.held.append(torch.randn(self.batch, *(shape[axis] for axis in order)))
        return (
            f"c[{len(self.held) - 1}].permute({[0, *(1 + order.index(axis) for axis in range(len(shape)))]})"
        )

    def shaped(self, shape):
        """A varying value of this shape."""
        alike, size = [name for name in self.names if self.shape(name) == shape], math.prod(shape)
        if alike and self.rng.random() < 0.6:
            return self.rng.choice(alike)
        a = self.pick()
        flat, have = f"{a}.reshape(len({a}), -1)", math.prod(self.shape(a))
        if have >= size and self.rng.random() < 0.7:
            start = self.rng.randint(0, have - size)
            flat = f"{flat}[:, {start}:{start + size}]"
        elif have * size < 50_000:
            flat = f"({flat} @ {self.weight(have, size, scale=have**-0.5)})"
        else:
            flat = f"{flat}.repeat(1, {-(-size // have)})[:, :{size}]"
        return self.define(f"{flat}.reshape({[-1, *shape]})")

    def operand(self, shape):
        """Of any level."""
        return self.rng.choice([self.shaped, self.shaped, self.per_sequence, lambda s: self.weight(*s)])(
            shape
        )

    def axis(self, name):
        axis = self.rng.randrange(len(self.shape(name)))
        return axis + 1, self.shape(name)[axis]

    def unary(self):
        self.define(self.rng.choice(UNARY).format(a=self.pick()))

    def binary(self):
        rng, a = self.rng, self.pick()
        shape = [rng.choice(SIZES) if n == 1 else n if rng.random() < 0.7 else 1 for n in self.shape(a)]
        self.define(rng.choice(BINARY).format(a=a, b=self.operand(shape)))

    def along(self):
        self.define(self.rng.choice(ALONG).format(a=(a := self.pick(1)), d=self.axis(a)[0]))

    def reduce(self):
        rng, a = self.rng, self.pick(1)
        form, dims = rng.choice(OVER), {self.axis(a)[0] for _ in range(2)}
        self.define(
            f"{a}.{form}".format(d=min(dims) if form[:3] == "max" else list(dims), k=rng.random() < 0.5)
        )

    def view(self):
        rng, a = self.rng, self.pick(1)
        (dim, size), rank = self.axis(a), len(self.shape(a))
        start, other = rng.randrange(size), self.axis(a)[0]
        factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        forms = [
            f"permute({[0, *rng.sample(range(1, rank + 1), rank)]})",
            f"narrow({dim}, {start}, {rng.randint(1, size - start)})",
            f"__getitem__(({'slice(None), ' * dim}slice({start}, None, 2)))",
            f"select({dim}, {start})",
            f"unflatten({dim}, ({factor}, -1))",
            f"flatten({dim})",
            f"unfold({dim}, {rng.randint(1, min(size, 3))}, {rng.randint(1, 2)})",
            f"unsqueeze({dim}).expand({[-1] * dim + [3] + [-1] * (rank + 1 - dim)})",
            f"diagonal(0, {dim}, {other})"
            if other != dim
            else f"transpose(0, {dim}).tanh().transpose(0, {dim})",
        ]
        self.define(f"{a}.{rng.choice(forms)}")

    def join(self):
        rng, a = self.rng, self.pick(1)
        (dim, _), shape = self.axis(a), self.shape(a)
        if rng.random() < 0.3:
            amounts = [rng.randint(0, 2) for _ in range(2 * min(len(shape), 2))]
            return self.define(f"F.pad({a}, {amounts}, value={rng.choice([0, 0.5])})")
        shape[dim - 1] = rng.choice(SIZES)
        return self.define(f"torch.cat([{', '.join(rng.sample([a, self.shaped(shape)], 2))}], {dim})")

    def write(self):
        rng, a = self.rng, self.pick(1)
        index = ", ".join([":", *(f"{rng.randrange(n)}::{rng.choice([1, 1, 2])}" for n in self.shape(a))])
        value = self.operand(self.shape(f"{a}[{index}]"))
        target = self.define(rng.choice([f"{a}.clone()", f"torch.zeros_like({a})"]))
        self.run(f"{target}[{index}] {rng.choice(['=', '+='])} {value}")

    def product(self):
        rng, a = self.rng, self.pick(1)
        (*leading, depth), width = self.shape(a), rng.choice(SIZES)
        scale = depth**-0.5
        forms = [lambda: f"F.linear({a}, {self.weight(width, depth, scale=scale)}, {self.weight(width)})"]
        if leading:
            forms += [
                lambda: f"{a} @ {self.operand([*leading[:-1], depth, width])} * {scale}",
                lambda: f"{self.operand([*leading[:-1], width, depth])} @ {a}.mT * {scale}",
                lambda: f"{self.weight(width, depth, scale=scale)} @ {a}.mT",
                lambda: (
                    f"torch.einsum('...hk,hkn->...hn', {a}, "
                    f"{self.weight(leading[-1], depth, width, scale=scale)})"
                ),
            ]
        self.define(rng.choice(forms)())

    def gather(self):
        rng, a = self.rng, self.pick(1)
        (dim, size), shape = self.axis(a), self.shape(a)
        spread = [1] * len(shape)
        spread[dim - 1], shape[dim - 1] = 3, 3
        index = f"(x[-1] % {size}).view({[-1, *spread]}).expand({[-1, *shape]})"
        forms = [
            lambda: f"{a}.gather({dim}, {index})",
            lambda: f"{a}.scatter_add({dim}, {index}, {self.shaped(shape)})",
            lambda: f"F.embedding(x[-1], {self.weight(11, rng.choice(SIZES))})",
            lambda: f"{a}[torch.arange(len({a})), x[-1][:, 0] % {self.shape(a)[0]}]",
            lambda: f"{self.per_sequence([11, 4])}[torch.arange(len({a})), x[-1][:, 1]]",
            lambda: f"{a}.index_select({dim}, torch.tensor({[rng.randrange(size) for _ in range(4)]}))",
        ]
        self.define(rng.choice(forms)())

    def convolve(self):
        rng, a = self.rng, self.pick(2)
        if len(self.shape(a)) > 3:
            a = self.define(f"{a}.flatten(3)")
        channels, *space = self.shape(a)
        groups, kernel = rng.choice([1, 1, channels]), [rng.randint(1, 3) for _ in space]
        shape = [groups * rng.choice([1, 2, 5]), channels // groups, *kernel]
        options = [rng.randint(1, 2), [size - 1 for size in kernel], rng.randint(1, 2), groups]
        weight = self.weight(*shape, scale=math.prod(shape[1:]) ** -0.5)
        self.define(f"F.conv{len(space)}d({a}, {weight}, {self.weight(shape[0])}, *{options})")

    def step(self, has_output):
        kinds = [self.unary, self.binary, self.along, self.reduce, self.view, self.join, self.write]
        kinds += [self.product, self.gather, self.convolve]
        for grow in self.rng.choices(kinds, [2, 5, 1, 2, 5, 2, 1, 4, 2, 1], k=self.rng.randint(1, 12)):
            grow()
        updates = []
        for state in self.scope["state"]:
            first, second = (self.shaped(list(state.shape[1:])) for _ in range(2))
            updates.append(first if self.rng.random() < 0.3 else f"({first} + {second}).tanh()")
        new, outputs = f"({', '.join(updates)},)", f"({self.names[-1]}, {self.pick()})"
        return RandomStep(
            [*self.lines, f"result = {f'{outputs}, {new}' if has_output else new}"], self.weights, self.held
        )


def random_problem(seed):
    """A call of a random step, and the number of threads to run it on."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    steps, batch = rng.choice([(1, 1), (1, 6), (2, 19), (3, 2), (4, 3), (5, 1), (7, 4), (12, 2)])

    def draw(*leading):
        shape = [rng.choice(SIZES[: 11 - rank]) for rank in range(rng.choice([0, 1, 2, 2, 3]))]
        return torch.randn(*leading, *shape).requires_grad_(rng.random() < 0.8)

    x = (*(draw(steps, batch) for _ in range(rng.randint(1, 2))), torch.randint(11, (steps, batch, 3)))
    state = tuple(draw(batch) for _ in range(rng.randint(1, 3)))
    options = {name: value for name, value in ragged(steps, batch).items() if rng.random() < 0.4}
    options |= {"reverse": rng.random() < 0.5, rng.choice(["has_output", "has_output", "all_states"]): True}
    with torch.no_grad():
        cell = Writer(rng, batch, [each[0] for each in x], state).step("has_output" in options)
    return Problem(cell, x, state, options), rng.choice([1, 2])
