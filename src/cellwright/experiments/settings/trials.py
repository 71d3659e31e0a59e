"""The options of the adding and MNIST experiments. Each trial records its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from cellwright.training.options import POSITIVE, SEED, SHARE, About, between, check_fields, refuse_unknown


@dataclass(frozen=True)
class TrialSettings:
    command: ClassVar[str]
    paper: ClassVar[Mapping[str, Any]]

    layers: Annotated[int | None, About("Recurrent layers.", between(1, 100))] = None
    hidden_size: Annotated[int, About("Units a layer.", between(1, 16_384))] = 64
    batch_size: Annotated[int, About("Sequences an update.", between(1, 65_536))] = 32
    schedule: Annotated[
        Literal["linear", "paper"],
        About("linear warms up, then falls to zero at the end of the budget; paper is Li et al.'s."),
    ] = "linear"
    precision: Annotated[Literal["float32", "bfloat16"], About("Of the products in training.")] = "float32"
    seed: Annotated[int, About("The same seed gives the same run.", SEED)] = 0

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def choose(cls, paper: bool, options: Mapping[str, Any]) -> Self:
        refuse_unknown(options, cls, f"experiment {cls.command}")
        return cls(**{**(cls.paper if paper else {}), **options})


@dataclass(frozen=True)
class AddingSettings(TrialSettings):
    command: ClassVar = "adding"
    paper: ClassVar = {"hidden_size": 128, "steps": 60_000, "schedule": "paper", "give_up": False}

    steps: Annotated[int, About("The most updates for one cell, length and rate.", POSITIVE)] = 3000
    target: Annotated[float, About("A mean squared error below this solves the problem.", POSITIVE)] = 0.01
    give_up: Annotated[
        bool,
        About("End a trial that has learnt nothing at half of --steps, and a cell at its first failure."),
    ] = True
    layers: Annotated[int | None, About("Recurrent layers: 2 for indrnn, else 1.", between(1, 100))] = None


@dataclass(frozen=True)
class MnistSettings(TrialSettings):
    command: ClassVar = "mnist"
    paper: ClassVar = {
        "epochs": 500,
        "dropout": 0.1,
        "held_out": 3000,
        "schedule": "paper",
        "optimizer": "adamw",
        "chrono": False,
    }

    permuted: Annotated[bool, About("Read the pixels in a fixed random order.")] = False
    epochs: Annotated[
        float | None, About("Passes over the images; may be a fraction. Each cell has a default.", POSITIVE)
    ] = None
    optimizer: Annotated[Literal["adamw", "muon", "sgd"] | None, About("adamw for indrnn, else muon.")] = None
    chrono: Annotated[
        bool, About("Chrono initialisation of gates; otherwise an LSTM's forget bias is 1.")
    ] = True
    learning_rate: Annotated[float | None, About("The peak rate; each cell has a default.", POSITIVE)] = None
    dropout: Annotated[float, About("Between layers.", SHARE)] = 0.0
    held_out: Annotated[int, About("Training images that choose the checkpoint.", POSITIVE)] = 2000
    layers: Annotated[int | None, About("Recurrent layers: 6 for indrnn, else 1.", between(1, 100))] = None
    hidden_size: int = 128
