"""Defaults of forecasters."""

import zoneinfo
from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.tasks.settings import base
from cellwright.training.options import About, Allowed, between


def _is_zone(name: str) -> bool:
    try:
        return bool(zoneinfo.ZoneInfo(name))
    except (KeyError, ValueError, OSError):
        return False


_STEPS = between(1, 10_000)
_ZONE = Allowed(_is_zone, "a zone such as Europe/Berlin")
_PART = Allowed(lambda share: 0 < share < 1, "a share above 0 and below 1")


@dataclass(frozen=True)
class Settings(base.Settings):
    """Train a forecaster of one column of a CSV file, from the recent rows of all its columns."""

    target: Annotated[str | None, About("The column to forecast. Required.", metavar="COLUMN")] = None
    horizon: Annotated[int | None, About("Steps to forecast. By default, to suit the step.", _STEPS)] = None
    window: Annotated[
        int | None, About("Steps to look back. By default, to suit the step and the horizon.", _STEPS)
    ] = None
    time: Annotated[
        str | None, About("The time column, if it is not found; none takes rows in order.", metavar="COLUMN")
    ] = None
    categorical: Annotated[
        list[str] | None, About("A column whose numbers are categories. Repeatable.", metavar="COLUMN")
    ] = None
    ignore: Annotated[list[str] | None, About("A column to leave out. Repeatable.", metavar="COLUMN")] = None
    date_order: Annotated[
        Literal["day-first", "month-first", "year-first"] | None, About("For dates such as 01/02/03.")
    ] = None
    time_zone: Annotated[
        str | None, About("Of local times with daylight saving, such as Europe/Berlin.", _ZONE, "ZONE")
    ] = None
    decimal: Annotated[Literal["point", "comma"] | None, About("For numbers such as 1,234.")] = None
    valid_share: Annotated[float, About("Without --valid, this last part is held out.", _PART)] = 0.15
    hidden_size: int = 64
    batch_size: int = 64
    dropout: float = 0.1
    weight_decay: float = 0.1
