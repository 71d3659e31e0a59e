"""The settings that the training loop reads. A task adds its own by subclassing."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 3e-3
    weight_decay: float = 0.0  # AdamW only, and only on matrices
    clip: float = 5.0  # the largest L2 norm of all gradients together
    epochs: int = 40
    # The learning rate is divided by `decay` for every epoch after the first `decay_after`;
    # without `decay_after`, whenever an epoch does not improve the validation loss.
    decay: float = 2.0
    decay_after: int | None = None
    patience: int | None = 3  # stop after this many epochs in a row without improvement
    plateau_steps: int = 100  # epochs with fewer steps are too noisy to judge alone, and count as one
    averaging: float | None = 0.998  # the decay of a moving average of the weights, which is what is kept
    seed: int = 0
