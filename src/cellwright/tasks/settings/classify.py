"""Defaults of classifiers."""

from dataclasses import dataclass
from typing import Annotated

from cellwright.tasks.settings import supervised
from cellwright.tasks.settings.tables import columns
from cellwright.training.options import About, between


@dataclass(frozen=True)
class Settings(supervised.Settings):
    """Train a classifier of texts, of numeric sequences, or of a table of sensor readings.

    Texts: a table, or lines that begin with a label. Sequences: .ts, UCR's .tsv, or .npz.
    The defaults shown are those for texts. The batch size and the epochs follow the size of the data.
    """

    label: Annotated[
        list[str] | None, columns("The column of the labels, or with --multi-label one of 0 and 1 for each.")
    ] = None
    multi_label: Annotated[bool, About("An example has any number of labels, such as a,b.")] = False
    label_levels: Annotated[
        int | None,
        About(
            "Keep this many parts of labels such as COARSE:fine. By default, lines that begin with such "
            "labels keep the coarsest, and all other labels stay whole.",
            between(1, 100),
        ),
    ] = None
    exact_labels: Annotated[bool, About("Take labels as written: tell A from a, and 1 from 1.0.")] = False

    @property
    def target_kind(self) -> str:
        return "several labels" if self.multi_label else "one label"
