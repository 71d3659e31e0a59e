"""Ways to run a recurrence. None names a cell, and none imports another.

A compiled back end is a package with these names:

- `variant(precision, device)`: a hashable value that says what kernels are built for.
- `Inference(recurrence, variant)` and `Training(forward, backward, variant)`. Their `forward`, and the
  latter's `backward`, take example tensors and the scan's direction, and return a `Runner` for tensors of
  the same shapes and strides. `Training.saved_floats(widths, rows)` is the most that a forward pass saves.
- `listing(recurrence, variant)`: the generated code.

A kernel that cannot be built or loaded is a `failures.BuildError`, and the runtime then takes a loop.

Tensors are a recurrence's inputs, initial states and operands, in that order. Callers have checked that they
are float32, on one device, rightly shaped, not empty and dense along their last axis, and checked `lengths`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cellwright.backends import forks  # noqa: F401 (it must see every fork, even before the first kernel)

# (tensors, lengths, saved) -> (results, saved). Results are the outputs, the final states, and the gradients
# of operands in ascending order. A forward pass that is given no `saved` allocates it.
Runner = Callable[[Sequence[Tensor], Tensor | None, Any], tuple[list[Tensor], Any]]
