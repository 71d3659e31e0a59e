"""A cell outside the cell language runs right, with one warning that names the operation and the line."""

import copy
import inspect
import itertools
import random
import time
import warnings

import numpy as np
import pytest
import torch
from cell_checks import Problem, Reversed, assert_close
from torch import nn
from torch.nn import functional as F

import cellwright as cw
from cellwright.compiler.tracing import rules

CALLS = 0


class Custom(nn.Module):
    """Applies `change(self, y)` to a plain recurrent cell's result."""

    def __init__(self, change):
        super().__init__()
        self.change, self.linear = change, nn.Linear(4, 4)
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("mask", torch.tensor([True, False, True, True]))
        self.count, self.log = 0, []
        self.python_random, self.numpy_random = random.Random(0), np.random.default_rng(0)

    def forward(self, x, h):
        return self.change(self, torch.tanh(x + self.linear(h)))


@torch.library.custom_op("cellwright_tests::sigmoid", mutates_args=())
def not_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x * 3


not_sigmoid.register_autograd(lambda ctx, gradient: gradient * 3)


def counts(self, y):
    self.count += 1  # here
    return y / self.count


def counts_globally(self, y):
    global CALLS
    CALLS += 1  # here
    return y / CALLS


def logs(self, y):
    self.log.append(1)  # here
    return y / len(self.log)


def keeps_a_tensor(self, y):
    self.last = y.detach()  # here
    return y


def keeps_its_state_in_an_attribute(self, y):
    self.total = self.total * 0.5 + y.detach()  # here
    return y + self.total


def remembers_the_previous_step(self, y):
    result = y if getattr(self, "previous", None) is None else y - self.previous
    self.previous = y.detach()  # here
    return result


def hooks_a_tensor(self, y):
    y.register_hook(lambda gradient: gradient * 2)  # here
    return y


def writes_without_gradients(self, y):
    y = y + 1
    with torch.no_grad():
        y.mul_(2)
    return y


def writes_after_detaching(self, y):
    y = y + 1
    detached = y.detach()
    y += 1  # here
    return y + detached


def catches_the_refusal(self, y):
    try:
        return y.sort(1).values  # here
    except Exception:
        return y


def acts_as_an_extension(self, y):
    result = torch.empty_like(y)
    with torch.utils._python_dispatch._disable_current_modes():
        result.copy_(y)
    return result * 2  # here


REFUSED = {
    "caught refusal": ("`sort`", catches_the_refusal),
    "if": ("value in Python", lambda self, y: y if y[0, 0] > 0 else -y),
    "item": ("value in Python", lambda self, y: y * y.sum(1).tolist()[0]),
    "failed check": ("value in Python", lambda self, y: y * 2 if (y > 0).all() else y),
    "shape from values": ("depends on a tensor's values", lambda self, y: y * len(y[y > 0])),
    "clock": ("`time`", lambda self, y: y * (time.time() > 0)),
    "printing": ("`print`", lambda self, y: print(end="") or y),
    "seeding": ("`manual_seed`", lambda self, y: torch.manual_seed(1) and y + torch.rand_like(y)),
    "large integer": ("leaves the range", lambda self, y: y + ((y * 4000 + 9000).long() ** 2 % 7)),
    "attribute as state": ("`total`", keeps_its_state_in_an_attribute),
    "attribute that starts as None": ("`previous`", remembers_the_previous_step),
    "unknown operation": ("`sort`", lambda self, y: y.sort(1).values),
    "foreign operation": ("`sigmoid`", lambda self, y: not_sigmoid(y)),
    "float64": ("float64", lambda self, y: y.double().exp().float()),
    "detach in place": ("`detach_`", lambda self, y: y + (y * 2).detach_()),
    "requires_grad": ("`requires_grad`", lambda self, y: y * (2 if y.requires_grad else 1)),
    "tensor hook": ("`register_hook`", hooks_a_tensor),
    "write to a buffer": ("`add_`", lambda self, y: y + self.total.add_(1)),
    "write through data": ("`add_`", lambda self, y: y + self.total.data.add_(1)),
    "counter": ("`count`", counts),
    "global counter": ("`CALLS`", counts_globally),
    "list": ("`log`", logs),
    "python random": ("`random`", lambda self, y: y if random.random() < 0.9 else -y),
    "numpy random": ("`random`", lambda self, y: y if np.random.rand() < 0.9 else -y),
    "held random": ("`python_random`", lambda self, y: y * self.python_random.random()),
    "held generator": ("`numpy_random`", lambda self, y: y * self.numpy_random.random()),
}
# No one line is at fault for these.
REFUSED_AS_A_WHOLE = {
    "extension": ("differs from the plain loop", acts_as_an_extension),
}
MIXING = {
    "batch mean": lambda self, y: y - y.mean(0),
    "batch softmax": lambda self, y: y.softmax(0),
    "batch norm": lambda self, y: F.batch_norm(y, None, None, training=True),
    "rows reversed": lambda self, y: y.flip(0),
    "first row": lambda self, y: y + y[0],
    "neighbouring row": lambda self, y: y + y.roll(1, 0),
    "attention over the batch": lambda self, y: (y @ y.T) @ y,
    "scrambling view": lambda self, y: y + y.view(4, -1).t(),
}
# These only look as if they could not compile.
COMPILED = {
    "if": lambda self, y: y if self.scalar > 0 else -y,
    "item": lambda self, y: y * self.scalar.item(),
    "tolist": lambda self, y: y * self.scalar.tolist(),
    "numpy": lambda self, y: y * float(self.scalar.detach().numpy()),
    "tensor as number": lambda self, y: F.leaky_relu(y, self.scalar.detach()),
    "tensor of tensors": lambda self, y: y * torch.tensor([self.scalar.detach()] * 4),
    "legacy constructor": lambda self, y: y * torch.Tensor([self.scalar.detach()]),
    "shape from values": lambda self, y: y * len(self.total[self.mask]),
    "indices": lambda self, y: y * y.max(1, keepdim=True).indices,
    "custom function": lambda self, y: Reversed.apply(y),
    "custom function of a weight": lambda self, y: y * Reversed.apply(self.scalar),
    "write after detach": writes_after_detaching,
    "kept tensor": keeps_a_tensor,
    "batch of three": lambda self, y: y * 2 if y.shape[0] == 3 else y,
    "small batch": lambda self, y: y * 2 if y.size(0) < 5 else y,
    "few elements": lambda self, y: y * 2 if y.numel() < 20 else y,
    "batch by len": lambda self, y: y * 2 if len(y) == 3 else y,
    "batch rounded": lambda self, y: y * (y.shape[0] // 10),
    "batch as a factor": lambda self, y: y / y.shape[0],
    "grad mode": lambda self, y: y * 2 if torch.is_grad_enabled() else y,
}


def python_loop(cell, x, h):
    outputs = [h := cell(step, h) for step in x]
    return torch.stack(outputs), h


def warnings_of_a_right_run(cell):
    """Two calls, forward and backward, equal those of a Python loop that starts from the same seeds."""

    def run(scan):
        global CALLS
        CALLS, twin, results = 0, copy.deepcopy(cell), []
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        for _ in range(2):
            outputs = scan(twin, torch.randn(5, 3, 4), torch.randn(3, 4))[0]
            gradients = torch.autograd.grad(
                outputs.square().sum(), [*twin.parameters()], materialize_grads=True
            )
            results.append([outputs, *gradients])
        return results

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(run(cw.scan), run(python_loop))
    return [str(warning.message) for warning in caught if warning.category is cw.SlowCellWarning]


def unique_cell(change):
    """A warning is given once for each name of a class."""
    torch.manual_seed(0)
    return type(f"Custom{id(change)}", (Custom,), {})(change)


@pytest.mark.parametrize("name", REFUSED)
def test_names_the_operation_and_the_line(name):
    words, change = REFUSED[name]
    (message,) = warnings_of_a_right_run(unique_cell(change))
    lines, first = inspect.getsourcelines(change)
    line = first + next((index for index, text in enumerate(lines) if "# here" in text), 0)
    assert words in message
    assert f" ({__file__}, line {line}:" in message


@pytest.mark.parametrize("name", REFUSED_AS_A_WHOLE)
def test_names_the_cause(name):
    words, change = REFUSED_AS_A_WHOLE[name]
    (message,) = warnings_of_a_right_run(unique_cell(change))
    assert words in message


@pytest.mark.parametrize("name", COMPILED)
def test_what_only_looks_dynamic_compiles(name):
    made = Problem(unique_cell(COMPILED[name]), torch.randn(4, 3, 4), torch.randn(3, 4).requires_grad_(), {})
    assert_close(made.on("cpu"), made.solve(python_loop, torch.float64))


@pytest.mark.parametrize("name", MIXING)
def test_a_step_that_mixes_rows_compiles_unless_they_must_be_kept_apart(name):
    made = Problem(unique_cell(MIXING[name]), torch.randn(3, 3, 4), torch.randn(3, 4).requires_grad_(), {})
    assert_close(made.on("cpu"), made.solve(python_loop, torch.float64))
    (blocker, *_) = cw.explain(made.cell, made.x, made.state, lengths=[3, 2, 1]).blockers
    assert "rows of the batch" in blocker.reason
    assert blocker.line == inspect.getsourcelines(MIXING[name])[1]


def test_noise_may_be_shared_by_the_rows():
    with cw.backend("cpu"):
        y = cw.scan(lambda x, h: x + torch.rand(4), torch.zeros(5, 3, 4), torch.zeros(3, 4))[0]
    assert (y == y[:, :1]).all() and y[:, 0].unique().numel() == 20


def test_every_blocker_is_named_with_its_line_and_a_remedy():
    def step(x, h):
        ordered = (x + h).sort(1).values
        centred = x - x.median(1, keepdim=True).values
        return ordered * centred * h[0, 0].item()

    first = inspect.getsourcelines(step)[1]
    blockers = cw.explain(step, torch.ones(3, 2, 4), torch.zeros(2, 4)).blockers
    assert [(each.file, each.line - first) for each in blockers] == [(__file__, line) for line in (1, 2, 3)]
    assert all(each.remedy for each in blockers)
    with pytest.warns(cw.SlowCellWarning, match=r"(?s)`sort`.*`median`.*value in Python") as caught:
        for _ in range(2):
            cw.scan(step, torch.ones(3, 2, 4), torch.zeros(2, 4))
    assert [each.filename for each in caught] == [__file__]


def test_a_step_that_would_never_end_on_stand_ins_is_given_up():
    def step(x, h):
        while (x < 1).any(1)[0]:
            x = x * 1
        return x

    with pytest.warns(cw.SlowCellWarning, match="value in Python"):
        assert cw.scan(step, torch.ones(3, 2, 4), torch.zeros(2, 4))[0].eq(1).all()


def test_a_scan_within_a_custom_function_still_compiles():
    class Around(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return cw.scan(cell, x, x[0])[0]

    cell, x = unique_cell(lambda self, y: y * 0.25), torch.randn(5, 3, 4)
    with cw.backend("cpu"):
        torch.testing.assert_close(Around.apply(x), python_loop(cell, x, x[0])[0])


def test_a_hook_runs_at_every_step():
    cell = unique_cell(lambda self, y: y)
    cell.linear.register_forward_hook(lambda module, args, result: result * 2)
    (message,) = warnings_of_a_right_run(cell)
    assert "Linear has hooks" in message


def test_a_hook_on_all_modules_runs_at_every_step():
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 0.9):
        (message,) = warnings_of_a_right_run(unique_cell(lambda self, y: y))
    assert "hooks" in message


def test_an_iterator_is_not_advanced_by_tracing():
    counter = itertools.count(1)
    with pytest.warns(cw.SlowCellWarning, match="iterator"):
        outputs = cw.scan(lambda x, h: x * next(counter), torch.ones(3, 1, 1), torch.zeros(1, 1))[0]
    assert outputs.flatten().tolist() == [1, 2, 3]


def test_a_tensor_subclass_keeps_its_own_arithmetic():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return (
                    func(*args, **(kwargs or {})) * 2 if func is F.linear else func(*args, **(kwargs or {}))
                )

    weight = torch.ones(1, 1).as_subclass(Doubled)
    with pytest.warns(cw.SlowCellWarning, match="Doubled"):
        outputs = cw.scan(lambda x, h: F.linear(h, weight), torch.ones(3, 1, 1), torch.ones(1, 1))[0]
    assert outputs.flatten().tolist() == [2, 4, 8]


def test_a_cell_may_overwrite_its_state():
    for backend in "cpu", "reference":
        with cw.backend(backend):
            outputs = cw.scan(lambda x, h: h.add_(x), torch.ones(3, 1, 1), start := torch.ones(1, 1))[0]
        assert outputs.flatten().tolist() == [2, 3, 4] and start == 1


def test_a_forced_back_end_raises():
    with cw.backend("cpu"), pytest.raises(RuntimeError, match="`sort`"):
        cw.scan(lambda x, h: x.sort(1).values, torch.ones(3, 2, 4), torch.zeros(2, 4))


def checks_shapes(self, y):
    batch, width = y.shape
    assert batch > 0 and y.shape == (batch, 4) and y.size(0) == (y + 1).size(0)
    return y.reshape(batch * 2, width // 2).softmax(1).view(y.numel() // width, -1)


def writes_through_views(self, y):
    y = y + 1
    left, turned = y[:, :2], y.t()
    turned[1:3] *= 2
    left.add_(self.scalar)
    y[y > 2] = 0.5
    return torch.cat([left, y.view(-1, 2, 2)[:, 1]], 1)


def writes_to_a_computed_weight(self, y):
    weight = self.linear.weight * 2
    row = weight[0]
    weight.fill_diagonal_(0)
    row += 1
    return y @ weight


def reads_without_gradients(self, y):
    with torch.no_grad():
        scale, bias = y.abs() * self.scalar, self.linear.bias * 2
    return y * scale + bias


def fills_new_tensors(self, y):
    first, second = torch.empty_like(y), y.new_zeros(len(y), 2, 2)
    first[:, :1], first[:, 1:] = self.scalar, y[:, :3]
    second[:, 0] += y[:, 2:]
    return first + second.flatten(1)


@pytest.mark.parametrize(
    "change",
    [
        checks_shapes,
        writes_through_views,
        writes_to_a_computed_weight,
        reads_without_gradients,
        writes_without_gradients,
        fills_new_tensors,
    ],
)
def test_look_alikes_compile(change):
    made = Problem(unique_cell(change), torch.randn(4, 3, 4), torch.randn(3, 4).requires_grad_(), {})
    assert_close(made.on("cpu"), made.expected())


def test_a_trace_leaves_a_steps_own_generator_alone():
    generator, x = torch.Generator().manual_seed(1), torch.zeros(2, 3, 4)
    with pytest.warns(cw.SlowCellWarning):
        drawn = cw.scan(lambda x, h: torch.randn(h.shape, generator=generator), x, x[0])[0]
    assert torch.equal(drawn[0], torch.randn(3, 4, generator=generator.manual_seed(1)))


def test_one_step_from_zeros_is_enough_to_catch_a_wrong_recurrence(monkeypatch):
    monkeypatch.setitem(rules.ELEMENTWISE, "sinh", lambda x: x * 0)

    def mistranslated(x, h):
        return x + h.sinh()

    with pytest.warns(cw.SlowCellWarning, match="differs from the plain loop"):
        cw.scan(mistranslated, torch.ones(1, 3, 6), torch.zeros(3, 6))
