"""Defaults of forecasters."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.tasks.settings import base
from cellwright.tasks.settings.tables import TableOptions, columns
from cellwright.training.options import About, Allowed, between


def _levels(texts: list[str]) -> list[float]:
    return sorted({float(part) for text in texts for part in text.split(",")})


def _are_levels(texts: list[str]) -> bool:
    try:
        return all(0.001 <= level <= 0.999 for level in _levels(texts))
    except ValueError:
        return False


_STEPS = between(1, 10_000)
_PART = Allowed(lambda share: 0 < share < 1, "a share above 0 and below 1")
_LEVELS = Allowed(_are_levels, "shares from 0.001 to 0.999 with commas between them, such as 0.1,0.9")


@dataclass(frozen=True)
class Settings(TableOptions, base.Settings):
    """Train one forecaster for all the series of a table."""

    target: Annotated[
        list[str] | None,
        About(
            "The column to forecast; several, or a pattern such as '*', for a series each. Required.",
            metavar="COLUMN",
        ),
    ] = None
    known: Annotated[list[str] | None, columns("A column whose future values are known.")] = None
    quantiles: Annotated[
        list[str] | None, About("Also forecast these, such as 0.1,0.9.", _LEVELS, "LEVELS")
    ] = None
    horizon: Annotated[int | None, About("Steps to forecast. By default, to suit the step.", _STEPS)] = None
    window: Annotated[
        int | None, About("Steps to look back. By default, to suit the step and the horizon.", _STEPS)
    ] = None
    season: Annotated[
        int | None,
        About("Steps in a season; 1 for none. By default, from the calendar or the values.", _STEPS),
    ] = None
    valid_share: Annotated[float, About("Without --valid, this last part is held out.", _PART)] = 0.15
    refit: Annotated[bool, About("At the end, also learn from the validation part.")] = True
    epochs: int = 8
    patience: int | None = 4
    schedule: Literal["steps", "linear"] = "linear"
    averaging: float | None = 0.99
    hidden_size: int = 64
    batch_size: int = 128
    dropout: float = 0.2
    weight_decay: float = 0.5

    @property
    def levels(self) -> list[float]:
        return _levels(self.quantiles or [])
