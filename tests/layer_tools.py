"""What the tests of layers share."""

import functools

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import cellwright as cw

TOLERANCE = 1e-4


class Minimal(nn.Module):
    """A user's cell, whose matrices each hold input and recurrent weights side by side."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = nn.Linear(input_size + hidden_size, hidden_size)
        self.gain = 1.0

    def forward(self, x, h):
        f = torch.sigmoid(self.gate(torch.cat([x, h], -1)))
        return (1 - f) * h + self.gain * f * torch.tanh(self.candidate(torch.cat([x, f * h], -1)))


class Branching(Minimal):
    """A cell that cannot be compiled."""

    def forward(self, x, h):
        return super().forward(x, h) if h.sum() > -1e9 else h


LAYERS = {
    "RNN": cw.RNN,
    "LSTM": cw.LSTM,
    "GRU": cw.GRU,
    "IRNN": cw.IRNN,
    "IndRNN": cw.IndRNN,
    "SRU": cw.SRU,
    "MinGRU": cw.MinGRU,
    "SLSTM": cw.SLSTM,
    "Recurrent": functools.partial(cw.Recurrent, Minimal),
}


def leaves(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, dict):
        return leaves(list(value.values()))
    return [value] if isinstance(value, torch.Tensor) else [leaf for item in value for leaf in leaves(item)]


def assert_matches(actual, expected, tolerance=TOLERANCE):
    """Each tensor's error, relative to the largest entry of the expected one."""
    for number, (got, wanted) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        assert got.shape == wanted.shape, f"tensor {number}"
        if wanted.numel():
            assert (got - wanted).abs().max() <= tolerance * wanted.abs().max(), f"tensor {number}"


def loss_of(results):
    """Weights every entry differently, so that a misplaced one shows."""
    return sum(
        (tensor * torch.arange(tensor.numel()).add(number).cos().view(tensor.shape)).sum().real
        for number, tensor in enumerate(leaves(results))
    )


def with_gradients(results, *sources):
    """The results, then their loss's gradients for each tensor and each module's parameters."""
    tensors = [t for s in sources for t in (s.parameters() if isinstance(s, nn.Module) else leaves(s))]
    return [*leaves(results), *torch.autograd.grad(loss_of(results), tensors, materialize_grads=True)]


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def twins(name, *args, **kwargs):
    """Our layer and torch.nn's, with equal weights."""
    return (seeded(getattr(library, name), *args, **kwargs) for library in (cw, nn))


def sequence(*shape, **options):
    return torch.randn(
        *shape, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True, **options
    )


def saved_bytes(function):
    """The memory that autograd holds after the call, each storage counted once."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())
