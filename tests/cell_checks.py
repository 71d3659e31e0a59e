"""Holds a cell on a back end to a float64 loop that shares nothing with the library."""

import copy
import importlib.util
import math
from dataclasses import dataclass

import torch

import cellwright as cw

# The back ends under test, with the device that each runs on.
DEVICES = {"cpu": "cpu", "reference": "cpu"}
if importlib.util.find_spec("triton"):
    DEVICES["triton"] = "cuda" if torch.cuda.is_available() else "cpu"  # the latter in its interpreter
BACKENDS = list(DEVICES)
COMPILED = [name for name in BACKENDS if name != "reference"]
TOLERANCE = 1e-4


def is_interpreted(backend):
    """Triton's interpreter is slow, so it gets fewer cases."""
    return (backend, DEVICES[backend]) == ("triton", "cpu")


def as_list(value):
    return [value] if isinstance(value, torch.Tensor) else list(value)


def like(form, tensors):
    """The tensors alone or in a tuple, as `form` is."""
    return tensors[0] if isinstance(form, torch.Tensor) else tuple(tensors)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def plain_loop(
    cell, x, state, *, lengths=None, resets=None, reverse=False, all_states=False, has_output=False
):
    """What `cw.scan` promises, one sequence and one step at a time.

    A cell that holds tensors with a batch axis has a method `for_row`, which gives it for one sequence.
    """
    steps, batch = as_list(x)[0].shape[:2]
    histories, finals, form = [], [], state
    for row in range(batch):
        length = steps if lengths is None else int(lengths[row])
        step = cell.for_row(row) if hasattr(cell, "for_row") else cell
        current = [tensor[row : row + 1] for tensor in as_list(state)]
        zeros = [torch.zeros_like(tensor) for tensor in current]
        if has_output:
            form = step(like(x, [tensor[0, row : row + 1] for tensor in as_list(x)]), like(state, zeros))[0]
        history = [[torch.zeros_like(y) for y in as_list(form)] if has_output else zeros] * steps
        for t in reversed(range(length)) if reverse else range(length):
            # Backwards, an episode begins just before the next one's start.
            boundary = t + 1 if reverse else t
            if resets is not None and boundary < length and resets[boundary, row]:
                current = zeros
            result = step(like(x, [tensor[t, row : row + 1] for tensor in as_list(x)]), like(state, current))
            history[t], current = map(as_list, result if has_output else (result, result))
        histories.append([torch.stack(states) for states in zip(*history, strict=True)])
        finals.append(current)
    outputs = [torch.cat(rows, 1) for rows in zip(*histories, strict=True)]
    final = like(state, [torch.cat(rows) for rows in zip(*finals, strict=True)])
    return like(form, outputs) if all_states or has_output else outputs[0], final


@dataclass
class Problem:
    """A call of `cw.scan`. Gradients are compared for the tensors and parameters that require them."""

    cell: torch.nn.Module
    x: object
    state: object
    options: dict

    def solve(self, scan, dtype=torch.float32, device="cpu", place=lambda tensor: tensor):
        """Every result and gradient by name. `place` moves a tensor to the memory that the call uses."""

        def moved(tensor):
            data = tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)
            return place(data).requires_grad_(tensor.requires_grad)

        cell = copy.deepcopy(self.cell).to(device, dtype)
        for parameter in cell.parameters():
            parameter.data = place(parameter.data)
        inputs, states = ([moved(tensor) for tensor in as_list(group)] for group in (self.x, self.state))
        outputs, finals = scan(cell, like(self.x, inputs), like(self.state, states), **self.options)
        results = _numbered("output", as_list(outputs)) | _numbered("final state", as_list(finals))

        sources = _numbered("input", inputs) | _numbered("state", states) | dict(cell.named_parameters())
        sources = {f"gradient of {name}": tensor for name, tensor in sources.items() if tensor.requires_grad}
        generator = torch.Generator().manual_seed(0)
        weighted = [(r, moved(torch.randn(r.shape, generator=generator))) for r in results.values()]
        weighted = [(result, weight) for result, weight in weighted if result.requires_grad]
        gradients = [None] * len(sources)
        if weighted and sources:
            roots, weights = zip(*weighted, strict=True)
            gradients = torch.autograd.grad(roots, list(sources.values()), weights, allow_unused=True)
        for (name, source), gradient in zip(sources.items(), gradients, strict=True):
            results[name] = torch.zeros_like(source) if gradient is None else gradient
        if self.cell.training:
            with torch.no_grad():  # without gradients a back end runs another kernel
                outputs, finals = scan(cell, like(self.x, inputs), like(self.state, states), **self.options)
            results |= _numbered("result without gradients", as_list(outputs) + as_list(finals))
        return {name: tensor.detach().to("cpu", torch.float64) for name, tensor in results.items()}

    def expected(self):
        return self.solve(plain_loop, torch.float64)

    def on(self, backend, **how):
        with cw.backend(backend):
            return self.solve(cw.scan, device=DEVICES[backend], **how)


def _numbered(name, tensors):
    return {f"{name} {index}": tensor for index, tensor in enumerate(tensors)}


def errors(actual, expected):
    """By name, the largest error as a share of the tensor's largest value."""
    assert {name: t.shape for name, t in actual.items()} == {name: t.shape for name, t in expected.items()}
    sizes = {name: float(tensor.abs().max()) for name, tensor in expected.items()}
    # What cancels exactly, like the gradient of a bias before a softmax, has no size of its own.
    sizes = {name: size if size > 1e-12 else max(*sizes.values(), 1e-12) for name, size in sizes.items()}
    gaps = {name: (actual[name] - expected[name]).abs().nan_to_num(math.inf).max() for name in expected}
    return {name: float(gap) / sizes[name] for name, gap in gaps.items()}


def assert_close(actual, expected):
    wrong = {name: error for name, error in errors(actual, expected).items() if not error <= TOLERANCE}
    assert not wrong, f"relative errors: {wrong}"


def ragged(steps, batch):
    """Lengths from 0 to `steps` in no order, and resets."""
    lengths = torch.randint(0, steps + 1, (batch,))
    lengths[0], lengths[-1] = 0, steps
    return {"lengths": lengths, "resets": torch.rand(steps, batch) < 0.25}


def problem(cell, input_widths, state_widths, steps=5, batch=3, **options):
    """Random inputs and states. A width alone stands for a tensor, and a tuple of widths for a tuple."""

    def draw(widths, *leading):
        if isinstance(widths, int):
            return torch.randn(*leading, widths).requires_grad_()
        return tuple(draw(width, *leading) for width in widths)

    return Problem(cell, draw(input_widths, steps, batch), draw(state_widths, batch), options)
