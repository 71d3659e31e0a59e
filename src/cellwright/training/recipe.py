"""The settings that the training loop reads. A task adds its own by subclassing."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.training.options import (
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    SHARE,
    About,
    Allowed,
    as_lists,
    check_fields,
)

_DIVISOR = Allowed(lambda value: 1 <= value <= 1e9, "1 or more, as the rate is divided by it")


@dataclass(frozen=True)
class Recipe:
    epochs: Annotated[int, About("The most passes over the data.", POSITIVE)] = 40
    patience: Annotated[int | None, About("Stop after this many epochs without a gain.", POSITIVE)] = 3
    optimizer: Annotated[
        Literal["adamw", "muon", "sgd"], About("muon leaves all but the recurrent layers' matrices to AdamW.")
    ] = "adamw"
    learning_rate: Annotated[float, About("The first rate.", POSITIVE)] = 3e-3
    momentum: Annotated[float, About("Nesterov momentum, for SGD.", SHARE)] = 0.0
    weight_decay: Annotated[float, About("Of the matrices, for AdamW and Muon.", NOT_NEGATIVE)] = 0.0
    clip: Annotated[float, About("The largest norm of all gradients together.", POSITIVE)] = 5.0
    schedule: Annotated[
        Literal["steps", "linear"],
        About("steps divides the rate by --decay; linear warms up, then falls to zero at the last epoch."),
    ] = "steps"
    decay: Annotated[float, About("Divides the rate after an epoch without a gain.", _DIVISOR)] = 2.0
    decay_after: Annotated[
        int | None, About("Divide the rate for every epoch after this many, gain or none.", POSITIVE)
    ] = None
    least_gain: Annotated[
        float | None, About("A smaller gain on validation counts as none. By default, 0.1%.", NOT_NEGATIVE)
    ] = None
    plateau_steps: Annotated[
        int, About("Epochs with fewer updates than this are judged together.", POSITIVE)
    ] = 100
    averaging: Annotated[
        float | None, About("Keep a moving average of the weights, with this decay; 0 for none.", SHARE)
    ] = 0.998
    precision: Annotated[Literal["float32", "bfloat16"], About("Of the products in training.")] = "float32"
    seed: Annotated[int, About("The same seed gives the same run.", SEED)] = 0

    def __post_init__(self) -> None:
        for name, value in as_lists(vars(self), type(self)).items():
            object.__setattr__(self, name, value)
        check_fields(self)
