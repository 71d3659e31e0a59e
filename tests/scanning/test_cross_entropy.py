"""`cw.linear_cross_entropy` against PyTorch's two operations in float64."""

import pytest
import torch
from guard_pages import guard_pages
from layer_tools import assert_matches, sequence, with_gradients
from random_cells import threads
from torch.nn import functional

import cellwright as cw
from cellwright.backends.cpu import cross_entropy


def plain(hidden, weight, bias, targets):
    logits = functional.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    return functional.cross_entropy(logits, targets, reduction="none")


def example(rows, width, classes):
    targets = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    targets[1::5] = -100
    weight = (sequence(classes, width) / width**0.5).detach().requires_grad_()
    return sequence(rows, width), weight, sequence(classes), targets


def check(*tensors, tolerance=1e-4):
    sources = [tensor for tensor in tensors[:3] if tensor is not None]
    found, expected = (with_gradients(f(*tensors), *sources) for f in (cw.linear_cross_entropy, plain))
    assert_matches(found, expected, tolerance)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("keeps_logits", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 2), (7, 17, 3), (33, 97, 401), (1000, 19, 250)])
def test_losses_and_gradients(sizes, keeps_logits, count, monkeypatch):
    if not keeps_logits:
        monkeypatch.setattr(cross_entropy, "_MAX_KEPT_LOGITS", 0)
    with threads(count):
        check(*example(*sizes))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("at_end", [False, True])
def test_it_stays_inside_its_buffers(at_end, narrow):
    with guard_pages(at_end) as place, torch.autocast("cpu", enabled=narrow):
        tensors = [place(t.detach()).requires_grad_(t.requires_grad) for t in example(19, 37, 251)]
        check(*tensors, tolerance=3e-2 if narrow else 1e-4)


def test_strided_tensors_and_no_bias():
    hidden, weight, _, targets = example(9, 12, 50)
    check(hidden[:, ::2], weight[:, 6:], None, targets)


def test_large_logits_masked_classes_and_nan():
    hidden, weight, bias, targets = example(6, 8, 300)
    bias.data[:150], targets[:] = -torch.inf, 200
    check(hidden * 30, weight, bias, targets)
    hidden.data[2, 0] = torch.nan
    assert cw.linear_cross_entropy(hidden, weight, bias, targets).isnan().nonzero().tolist() == [[2]]


def test_second_derivatives():
    *sources, targets = example(6, 8, 30)
    found = []
    for loss in cw.linear_cross_entropy, plain:
        first = torch.autograd.grad(loss(*sources, targets).square().sum(), sources[0], create_graph=True)[0]
        found.append(with_gradients(first, *sources))
    assert_matches(*found)


def test_bad_arguments():
    hidden, weight, bias, targets = example(6, 8, 30)
    with pytest.raises(IndexError, match="between 0 and 29; got 30"):
        cw.linear_cross_entropy(hidden, weight, bias, targets.clamp(min=30))
    with pytest.raises(ValueError, match="must be shaped"):
        cw.linear_cross_entropy(hidden, weight, bias[1:], targets)
    with pytest.raises(TypeError, match="int64"):
        cw.linear_cross_entropy(hidden, weight, bias, targets.int())
