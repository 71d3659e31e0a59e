"""The options of Greff's study."""

from dataclasses import dataclass
from typing import Annotated, Any

from cellwright.errors import require
from cellwright.registry import LSTM_VARIANTS
from cellwright.tasks.settings.base import Settings
from cellwright.training.options import NOT_NEGATIVE, POSITIVE, SHARE, About, Allowed, between, check_fields

CHORALES = "jsb"
VARIANTS = tuple(f"lstm-{variant}" for variant in LSTM_VARIANTS)
# The settings of a task that each trial decides.
DECIDED = (
    "cell",
    "hidden_size",
    "optimizer",
    "learning_rate",
    "momentum",
    "input_noise",
    "weight_decay",
    "auto",
)

_UNCLIPPED = 1e9
_TOP = Allowed(lambda value: 0 < value <= 1, "a share above 0, at most 1")


@dataclass(frozen=True)
class Search:
    trials: Annotated[int, About("For each cell. Raise it to extend a study.", between(2, 10_000))] = 15
    top: Annotated[float, About("The share of each cell's trials that is compared.", _TOP)] = 0.2
    min_width: Annotated[int, About("The fewest units a layer.", between(1, 16_384))] = 20
    max_width: Annotated[int, About("The most units a layer.", between(1, 16_384))] = 200
    min_rate: Annotated[float, About("The lowest learning rate.", POSITIVE)] = 0.03
    max_rate: Annotated[float, About("The highest learning rate.", POSITIVE)] = 3.0
    max_momentum: Annotated[float, About("The highest momentum.", SHARE)] = 0.99
    max_noise: Annotated[float, About("The largest deviation of the input noise.", NOT_NEGATIVE)] = 0.3

    def __post_init__(self) -> None:
        check_fields(self)
        for name in "width", "rate":
            least, most = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            require(least <= most, f"min_{name}", least, f"at most --max-{name}, which is {most}")


@dataclass(frozen=True)
class ChoraleSearch(Search):
    min_rate: float = 0.01
    max_rate: float = 0.3


@dataclass(frozen=True)
class ChoraleSettings(Settings):
    init_deviation: Annotated[
        float | None, About("Draw every weight from a Gaussian of this deviation.", POSITIVE)
    ] = None
    batch_size: int = 8
    epochs: int = 30
    decay: float = 1.0
    plateau_steps: int = 1
    clip: float = _UNCLIPPED  # clipping would hide which variants are unstable
    averaging: float | None = 0.98


def search_type(task: str) -> type[Search]:
    return ChoraleSearch if task == CHORALES else Search


def paper_options(task: str) -> dict[str, Any]:
    """Greff, Srivastava, Koutnik, Steunebrink and Schmidhuber (2015), "LSTM: A Search Space Odyssey"."""
    search = {"trials": 200, "top": 0.1, "min_rate": 1e-6, "max_rate": 1e-2, "max_noise": 1.0}
    stopping = {"epochs": 150, "patience": 15, "plateau_steps": 1, "least_gain": 0.0}
    plain_sgd = {"batch_size": 1, "schedule": "steps", "decay": 1.0, "clip": _UNCLIPPED, "averaging": None}
    network = {"layers": 1, "dropout": 0.0} | ({"init_deviation": 0.1} if task == CHORALES else {})
    return search | stopping | plain_sgd | network
