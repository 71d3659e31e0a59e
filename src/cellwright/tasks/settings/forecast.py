"""Defaults of forecasters."""

from dataclasses import dataclass
from typing import Annotated

from cellwright.tasks.settings import base
from cellwright.tasks.settings.tables import TableOptions
from cellwright.training.options import About, Allowed, between

_STEPS = between(1, 10_000)
_PART = Allowed(lambda share: 0 < share < 1, "a share above 0 and below 1")


@dataclass(frozen=True)
class Settings(TableOptions, base.Settings):
    """Train a forecaster of one column of a CSV file, from the recent rows of all its columns."""

    target: Annotated[str | None, About("The column to forecast. Required.", metavar="COLUMN")] = None
    horizon: Annotated[int | None, About("Steps to forecast. By default, to suit the step.", _STEPS)] = None
    window: Annotated[
        int | None, About("Steps to look back. By default, to suit the step and the horizon.", _STEPS)
    ] = None
    valid_share: Annotated[float, About("Without --valid, this last part is held out.", _PART)] = 0.15
    hidden_size: int = 64
    batch_size: int = 64
    dropout: float = 0.1
    weight_decay: float = 0.1
