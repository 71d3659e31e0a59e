"""Compares the results and gradients of a kernel's first run with those of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cellwright.compiler.graph import COMPARISONS
from cellwright.compiler.step import Step
from cellwright.scanning.binding import vector_jacobian
from cellwright.scanning.reports import report_fall_back

STEPS, ATTEMPTS = 2, 3
# Of each tensor's norm. They catch a wrong formula, and pass a rounding that flips a spike or an arg-max.
TOLERANCE, TF32_TOLERANCE, NARROW_TOLERANCE = 0.02, 0.25, 0.5
# Where a value or its gradient jumps.
_JUMPS = COMPARISONS | {"floor", "round", "fmod", "abs", "relu", "maximum", "minimum"}


def tolerance_of(step: Step, is_narrow: bool, variant: object) -> float:
    """TF32 alone stays well within the usual one, but flips more of a step's jumps than float32 does."""
    if is_narrow:
        return NARROW_TOLERANCE
    is_tf32 = getattr(variant, "precision", None) == "tf32"
    return TF32_TOLERANCE if is_tf32 and any(node.op in _JUMPS for node in step.nodes) else TOLERANCE


def lasting_difference(compare: Callable[[int], str | None], fall_back: Callable[[bool], bool]) -> str | None:
    """What differs at every attempt, even on the slowest kernels. `fall_back` is `Bound`'s."""
    first = None
    while True:
        for attempt in range(ATTEMPTS):
            if (found := compare(attempt)) is None:
                if first:
                    report_fall_back(f"a kernel's {first} differs from the plain loop's; please report this")
                return None
        first = first or found
        # A wrong gradient may also come from what the forward pass saved.
        if not any([fall_back(False), found == "gradient" and fall_back(True)]):
            return found


def trial_steps(steps: int, lengths: Tensor | None) -> tuple[list[int], Tensor | None]:
    """Which of a call's steps to compare on, and the lengths then.

    A lone step is taken twice: from a zero state, it would not show a wrong recurrent product.
    """
    if (steps if lengths is None else int(lengths.max())) >= STEPS:
        return list(range(STEPS)), None if lengths is None else lengths.clamp(max=STEPS)
    return [0] * STEPS, None if lengths is None else lengths * STEPS


def moved(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A little way off, so away from infinity and from any threshold that it lies on."""
    if not tensor.is_floating_point():
        return tensor
    factors = 1 + torch.rand(tensor.shape, generator=generator, device=tensor.device) / 64
    return tensor.nan_to_num(0, 1e4, -1e4) * factors.to(tensor.dtype)


def with_gradients(values: Sequence[Tensor], sources: Sequence[Tensor], seed: int) -> dict[str, list[Tensor]]:
    sources = [source for source in sources if source.requires_grad]
    # Each result has a generator of its own, as the loop's may need no gradient where the kernel's do.
    seeds = [pattern(each, seed + index) if each.requires_grad else None for index, each in enumerate(values)]
    found = vector_jacobian(values, seeds, sources, retain_graph=True)
    gradients = [
        torch.zeros_like(source) if each is None else each.to_dense()
        for each, source in zip(found, sources, strict=True)
    ]
    return {"result": [each.detach() for each in values], "gradient": gradients}


def pattern(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device) - 0.25


def difference(
    actual: dict[str, list[Tensor]], expected: dict[str, list[Tensor]], tolerance: float
) -> str | None:
    for name in expected:
        if name == "gradient" and any(each.isnan().any() for each in expected["result"]):
            break
        pairs = list(zip(actual[name], expected[name], strict=True))
        if any(ours.shape != theirs.shape for ours, theirs in pairs):
            return name
        errors, sizes = [], []
        for ours, theirs in pairs:
            # Where PyTorch's own value overflows or is NaN, that may be an accident of its formula.
            ours, theirs = (each.double().where(theirs.isfinite(), 0) for each in (ours, theirs))
            errors.append(float((ours - theirs).norm()))
            sizes.append(float(theirs.norm()))
        # What cancels exactly, like the gradient of a bias before a softmax, has no size of its own.
        floor = 1e-2 * max(sizes, default=0) * (name == "gradient") + 1e-4
        if not all(error <= tolerance * max(size, floor) for error, size in zip(errors, sizes, strict=True)):
            return name
    return None
