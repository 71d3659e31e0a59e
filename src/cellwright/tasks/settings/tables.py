"""The options that say how a table is read, where the file itself does not."""

import zoneinfo
from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.training.options import About, Allowed


def _is_zone(name: str) -> bool:
    try:
        return bool(zoneinfo.ZoneInfo(name))
    except (KeyError, ValueError, OSError):
        return False


_ZONE = Allowed(_is_zone, "a zone such as Europe/Berlin")


def columns(text: str) -> About:
    return About(f"{text} Repeatable.", metavar="COLUMN")


@dataclass(frozen=True)
class LayoutOptions:
    header: Annotated[bool | None, About("Whether a table has a row of names, if that is unclear.")] = None
    sheet: Annotated[str | None, About("The sheet of a workbook that has several.", metavar="NAME")] = None


@dataclass(frozen=True)
class TableOptions(LayoutOptions):
    series: Annotated[list[str] | None, columns("The column that tells series apart; none for one.")] = None
    time: Annotated[
        str | None, About("The time column, if it is not found; none takes rows in order.", metavar="COLUMN")
    ] = None
    categorical: Annotated[list[str] | None, columns("A column whose numbers are categories.")] = None
    ignore: Annotated[list[str] | None, columns("A column to leave out.")] = None
    missing: Annotated[
        list[str] | None,
        About("A code for a missing value, such as -999; none if there is none. Repeatable.", metavar="CODE"),
    ] = None
    date_order: Annotated[
        Literal["day-first", "month-first", "year-first"] | None, About("For dates such as 01/02/03.")
    ] = None
    time_zone: Annotated[
        str | None, About("Of local times with daylight saving, such as Europe/Berlin.", _ZONE, "ZONE")
    ] = None
    decimal: Annotated[Literal["point", "comma"] | None, About("For numbers such as 1,234.")] = None
