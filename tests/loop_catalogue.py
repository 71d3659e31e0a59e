"""The benchmark's loops, one for each kind that the compiler takes, and the means to check them."""

import copy

import torch
from cell_checks import DEVICES

import cellwright as cw
from cellwright.bench.loops import LOOPS, RWKV, AdditiveAttention, DotAttention, SelectiveScan, Spike
from cellwright.bench.python_loop import python_scan, sorted_leaves

__all__ = [
    "LOOPS",
    "RWKV",
    "AdditiveAttention",
    "DotAttention",
    "SelectiveScan",
    "Spike",
    "both_ways",
    "python_scan",
    "solve",
    "sorted_leaves",
]

# For Triton's interpreter: smaller than the defaults, and no powers of two.
SMALL_SIZES = {
    "selective-scan": (5, 3),
    "delta-net": (2, 5),
    "matrix-lstm": (2, 5),
    "rwkv": (2, 5),
    "additive-attention": (6, 3, 7),
    "dot-attention": (6, 3),
    "conv-lstm-2d": (2, 3, 4),
    "conv-lstm-1d": (2, 5),
    "spiking": (9,),
    "greedy-decoder": (6, 9),
    "forward-algorithm": (5,),
    "viterbi": (5,),
    "kalman": (3, 2),
    "runge-kutta": (3,),
    "liquid": (5,),
    "stepped-gru": (5,),
}


def solve(model, arguments, scan, dtype=torch.float32, device="cpu"):
    """Every result and gradient, by name."""

    def own(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            value.detach().to(device, dtype).requires_grad_()
            if value.is_floating_point()
            else value.to(device)
        )

    model, arguments = copy.deepcopy(model).to(device, dtype), [own(each) for each in arguments]
    results = {f"result {index}": each for index, each in enumerate(sorted_leaves(model(scan, *arguments)))}
    sources = {f"argument {i}": a for i, a in enumerate(arguments) if getattr(a, "requires_grad", False)}
    sources |= dict(model.named_parameters())
    generator = torch.Generator().manual_seed(0)
    floats = [each for each in results.values() if each.is_floating_point()]
    loss = sum((each * torch.randn(each.shape, generator=generator).to(each)).sum() for each in floats)
    gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    results |= {f"gradient of {name}": each for name, each in zip(sources, gradients, strict=True)}
    return {name: each.detach().to("cpu", torch.float64) for name, each in results.items()}


def both_ways(model, steps=5, batch=3, backend="cpu"):
    """What `cw.scan` gives, and what a float64 loop does."""
    arguments = model.inputs(steps, batch)
    with cw.backend(backend):
        ours = solve(model, arguments, cw.scan, device=DEVICES[backend])
    return ours, solve(model, arguments, python_scan, torch.float64)
