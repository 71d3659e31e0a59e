"""The dropout experiment's defaults."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.tasks.settings import lm
from cellwright.training.options import About, Allowed

SCHEMES = {"none": "no dropout", "zaremba": "non-recurrent only", "naive": "on the state too"}
PAPER_PRESET = "zaremba-medium"
RATE = Allowed(lambda value: 0 < value < 1, "a share between 0 and 1")


@dataclass(frozen=True)
class Settings(lm.Settings):
    """A small model with no regulariser but the one under study, trained on a schedule that soon overfits."""

    dropout: Annotated[float, About("The rate, in both schemes that have one.", RATE)] = 0.3
    layers: int = 2
    hidden_size: int = 200
    min_count: int = 1
    epochs: int = 3
    patience: int | None = None
    schedule: Literal["steps", "linear"] = "linear"
    learning_rate: float = 5e-3
    weight_decay: float = 0.0
    averaging: float | None = None
    auto: bool = False


DEFAULTS = {name: getattr(Settings, name) for name in Settings.__annotations__}
# The experiment decides these itself.
FIXED = "cell", "recurrent_dropout", "auto"
