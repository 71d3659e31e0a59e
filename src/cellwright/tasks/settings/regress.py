"""Defaults of regressors."""

from dataclasses import dataclass
from typing import Annotated

from cellwright.tasks.settings import supervised
from cellwright.training.options import About


@dataclass(frozen=True)
class Settings(supervised.Settings):
    """Train a model that gives a number for a text, for a sequence, or at each step of a series.

    Texts and series: a table. Sequences: also .ts, UCR's .tsv, or .npz. The target is never an input.
    The defaults shown are those for texts. The batch size and the epochs follow the size of the data.
    """

    target: Annotated[str | None, About("The column to predict.", metavar="COLUMN")] = None
    least_gain: float | None = None

    @property
    def target_kind(self) -> str:
        return "number"
