"""Random cells, each held to a float64 loop.

python tests/random_cells.py 0 1000                  seeds 0 to 999
python tests/random_cells.py 0 100 --guard-pages     any access outside a buffer kills the process
python tests/random_cells.py 17 18 --show            print the cell
python tests/random_cells.py 0 1000 --axes           steps of any rank, from `random_steps.py`
"""

import argparse
import contextlib
import faulthandler
import math
import random
import sys
import traceback
from unittest import mock

import random_steps
import torch
from cell_checks import TOLERANCE, assert_close, errors, plain_loop, problem, ragged
from torch import nn
from torch.nn import functional as F

from cellwright.backends.cpu import kernel, narrow, programs, sharing, skeleton
from cellwright.backends.cpu.division import Shares
from cellwright.compiler import replay

KINDS = "usual", "narrow", "replaying", "shared"
WIDTHS = [1, 1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 48, 67]
# Each keeps values of order one, so that float32 stays close to float64.
UNARY = [
    "{a}.tanh()",
    "{a}.sigmoid()",
    "F.relu({a})",
    "F.gelu({a})",
    "F.softplus({a})",
    "F.elu({a})",
    "{a}.sin()",
    "(-{a}.abs()).exp()",
    "({a} * {a} + 1).log()",
    "({a} * {a} + 1).rsqrt()",
    "{a}.clamp(-0.7, 0.9)",
    "1 - {a}",
    "0.5 * {a}",
    "{a}.detach()",
    "{a}.clone().mul_(0.7).tanh_()",
    "{a}.softmax(-1)",
    "{a}.log_softmax(-1) * 0.3",
    "F.layer_norm({a}, {a}.shape[1:], eps=0.1)",
    "F.rms_norm({a}, {a}.shape[1:], eps=0.1)",
    "{a}.roll(1, 1)",
    "{a}.cumsum(1) * 0.2",
    "torch.ones_like({a})",
]
BINARY = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}.tanh()",
    "{a}.sigmoid() * {b}",
    "{a} / (1 + {b} * {b})",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0.1, {b}, {a})",
    "torch.lerp({a}, {b}, 0.3)",
]
REDUCTIONS = [
    "{a}.mean(1, keepdim=True)",
    "{a}.sum(1, keepdim=True).tanh()",
    "{a}.amax(1, keepdim=True)",
    "{a}.min(1, keepdim=True).values",
    "{a}.logsumexp(1, keepdim=True) * 0.3",
    "{a}.var(1, correction=0, keepdim=True).tanh()",
]


class RandomCell(nn.Module):
    def __init__(self, lines, shapes):
        super().__init__()
        self.source = "\n".join(lines)
        self.p = nn.ParameterList(
            torch.randn(shape) / math.sqrt(max(shape) if shape[1:] else 1) for shape in shapes
        )

    def forward(self, x, state):
        scope = {"torch": torch, "F": F, "p": self.p, "x": x, "state": state}
        exec(self.source, scope)
        return scope["new"]


class Writer:
    """Writes a cell line by line. A value is its name; `widths` knows its width."""

    def __init__(self, rng, input_widths, state_widths):
        self.rng, self.lines, self.shapes = rng, [], []
        self.widths = {f"x[{index}]": width for index, width in enumerate(input_widths)}
        self.widths |= {f"state[{index}]": width for index, width in enumerate(state_widths)}
        self.state_widths = state_widths
        for index in range(1, len(state_widths)):
            if rng.random() < 0.15:
                del self.widths[f"state[{index}]"]  # never read

    def define(self, expression, width):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self.widths[name] = width
        return name

    def pick(self):
        names = list(self.widths)
        return self.rng.choice(names[-3:] if self.rng.random() < 0.5 else names)

    def parameter(self, *shape):
        alike = [index for index, other in enumerate(self.shapes) if other == shape]
        if alike and self.rng.random() < 0.5:
            return f"p[{self.rng.choice(alike)}]"
        self.shapes.append(shape)
        return f"p[{len(self.shapes) - 1}]"

    def of_width(self, width):
        alike = [name for name, other in self.widths.items() if other == width]
        if alike and self.rng.random() < 0.6:
            return self.rng.choice(alike)
        return self.resized(self.pick(), width)

    def resized(self, a, width):
        have = self.widths[a]
        if self.rng.random() < 0.5:
            return self.product(a, width)
        if have >= width:
            return self.slice(a, width)
        if have == 1:
            return self.define(f"{a}.expand(-1, {width})", width)
        return self.define(f"torch.cat([{a}, {self.of_width(width - have)}], 1)", width)

    def slice(self, a, width):
        start = self.rng.randint(0, self.widths[a] - width)
        return self.define(f"{a}[:, {start}:{start + width}]", width)

    def product(self, a, width):
        have = self.widths[a]
        forms = [
            lambda: f"{a} @ {self.parameter(have, width)}",
            lambda: f"F.linear({a}, {self.parameter(width, have)})",
            lambda: f"F.linear({a}, {self.parameter(width, have)}, {self.parameter(width)})",
            lambda: f"{a} @ {self.parameter(have + 1, width + 2)}[1:, 1:-1]",
            lambda: f"({self.parameter(width, have)}.tanh() @ {a}.T).T",
        ]
        return self.define(self.rng.choice(forms)(), width)

    def grow(self):
        rng, a = self.rng, self.pick()
        width = self.widths[a]
        kinds = {
            "unary": 4,
            "binary": 6,
            "product": 4,
            "scale": 2,
            "reduce": 2,
            "slice": 2,
            "cat": 2,
            "write": 1,
        }
        match rng.choices(list(kinds), list(kinds.values()))[0]:
            case "unary":
                self.define(rng.choice(UNARY).format(a=a), width)
            case "binary":
                b = self.of_width(1 if rng.random() < 0.2 else width)
                self.define(rng.choice(BINARY).format(a=a, b=b), width)
            case "product":
                self.product(a, rng.choice([*WIDTHS, *self.widths.values()]))
            case "scale":
                shape = rng.choice([(), (1,), (width,), (width,)])
                self.define(f"{a} {rng.choice('+*')} {self.parameter(*shape)}", width)
            case "reduce":
                self.define(rng.choice(REDUCTIONS).format(a=a), 1)
            case "slice":
                self.slice(a, rng.randint(1, width))
            case "cat":
                b = self.pick()
                self.define(f"torch.cat([{a}, {b}], 1)", width + self.widths[b])
            case "write":
                size = rng.randint(1, width)
                start, b = rng.randint(0, width - size), self.of_width(size)
                copy = self.define(f"{a}.clone()", width)
                self.lines.append(f"{copy}[:, {start}:{start + size}] {rng.choice(['=', '+='])} {b}")

    def update(self, width):
        """Often bare, so that states are swapped, shifted, repeated or passed on."""
        if self.rng.random() < 0.4:
            return self.of_width(width)
        return self.define(f"({self.resized(self.pick(), width)} + {self.of_width(width)}).tanh()", width)

    def cell(self):
        for _ in range(self.rng.randint(0, 14)):
            self.grow()
        updates = [self.update(width) for width in self.state_widths]
        return RandomCell([*self.lines, f"new = ({', '.join(updates)},)"], self.shapes)


def random_problem(seed):
    """A call of a random cell, and the number of threads to run it on."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    common = rng.choice(WIDTHS + [130] * (seed % 5 == 0) * 10)

    def widths(count):
        return tuple(common if rng.random() < 0.6 else rng.choice(WIDTHS) for _ in range(count))

    input_widths, state_widths = widths(rng.randint(1, 2)), widths(rng.randint(1, 3))
    steps, batch = rng.choice([(1, 1), (1, 6), (2, 19), (3, 2), (4, 7), (5, 1), (7, 3), (9, 33), (40, 2)])
    options = {name: value for name, value in ragged(steps, batch).items() if rng.random() < 0.4}
    options |= {"reverse": rng.random() < 0.5, "all_states": rng.random() < 0.5}
    cell = Writer(rng, input_widths, state_widths).cell()
    made = problem(cell, input_widths, state_widths, steps, batch, **options)
    if rng.random() < 0.5:
        for tensor in (*made.x, *made.state, *cell.parameters()):
            tensor.requires_grad_(rng.random() < 0.6)
    return made, rng.choice([1, 2])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def kernels(kind):
    """Small cells get this kind of CPU kernel wherever it is possible, and not only where it is quickest."""
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(narrow, "is_quicker", lambda *_: kind == "narrow"))
    if kind == "replaying":
        patches.enter_context(
            mock.patch.multiple(replay, _MIN_LARGE=6, _LARGE_RATIO=0, _MIN_STEPS=3, _MAX_STEPS=3)
        )
        patches.enter_context(mock.patch.object(programs, "_MAX_SUMMED_FLOATS", 2))
    if kind == "shared":
        patches.enter_context(mock.patch.multiple(sharing, _MIN_WORK=0, _MIN_PART=1, _MAX_PARTS=3))
        patches.enter_context(mock.patch.object(skeleton, "TALL_SHARE", 1))
        shares = lambda _, steps, batch, *rest: Shares(-(-batch // 3), 1, 2, 2)  # noqa: E731
        patches.enter_context(mock.patch.object(kernel, "divide", shares))
    return patches


def check(seed, backend="cpu", guard=False, axes=False):
    """Raises on a mismatch. Returns False if the cell ran, but is too ill-conditioned to judge."""
    made, thread_count = (random_steps.random_problem if axes else random_problem)(seed)
    expected = made.expected()
    with threads(thread_count), kernels(KINDS[seed % len(KINDS)]):
        if guard:
            from guard_pages import guard_pages

            results = []
            for at_end in True, False:
                with guard_pages(at_end) as place:
                    results.append(made.on(backend, place=place))
        else:
            results = [made.on(backend)]
    try:
        for actual in results:
            assert_close(actual, expected)
    except AssertionError:
        # A cell is excused only if PyTorch's own float32 loop comes close to failing too.
        if max(errors(made.solve(plain_loop), expected).values()) > TOLERANCE / 5:
            return False
        raise
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--guard-pages", action="store_true")
    parser.add_argument("--axes", action="store_true")
    parser.add_argument("--show", action="store_true")
    arguments = parser.parse_args()
    faulthandler.enable()
    seeds, failed, excused = range(arguments.start, arguments.stop), [], []
    for seed in seeds:
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # the last one names a crash
        if arguments.show:
            made = (random_steps.random_problem if arguments.axes else random_problem)(seed)[0]
            print([tuple(tensor.shape) for tensor in (*made.x, *made.state)], made.cell.source, sep="\n")
        try:
            if not check(seed, arguments.backend, arguments.guard_pages, arguments.axes):
                excused.append(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
    print(f"{len(seeds)} cells; failed: {failed}; too ill-conditioned to judge: {excused}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
