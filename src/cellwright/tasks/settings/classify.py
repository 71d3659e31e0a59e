"""Defaults of classifiers."""

from dataclasses import dataclass
from typing import Annotated, Any

from cellwright.tasks.settings.base import TextSettings
from cellwright.training.options import NOT_NEGATIVE, SHARE, About, between

# What differs for numeric sequences, unless it is asked for.
SEQUENCES: dict[str, Any] = {"dropout": 0.2, "adversarial": 0.5, "schedule": "linear", "patience": 6}


@dataclass(frozen=True)
class Settings(TextSettings):
    """Train a classifier of texts or of numeric sequences.

    Texts: CSV, TSV, JSON Lines, or lines that begin with a label. Sequences: .ts, UCR's .tsv, or .npz.
    The defaults shown are those for texts. Small sets get smaller batches and more epochs.
    """

    text: Annotated[str | None, About("The column of the texts.", metavar="COLUMN")] = None
    label: Annotated[str | None, About("The column of the labels.", metavar="COLUMN")] = None
    label_levels: Annotated[
        int | None,
        About(
            "Keep this many parts of labels such as COARSE:fine. By default, lines that begin with such "
            "labels keep the coarsest, and all other labels stay whole.",
            between(1, 100),
        ),
    ] = None
    exact_labels: Annotated[bool, About("Tell A from a, and 1 from 1.0.")] = False
    channels_first: Annotated[bool, About("An .npz file's x is (examples, channels, time).")] = False
    stride: Annotated[
        int | None,
        About("Sequences: time steps read at once. By default more for longer ones.", between(1, 10_000)),
    ] = None
    word_dropout: Annotated[
        float, About("Texts: the chance that a word is hidden in training; more for rare ones.", SHARE)
    ] = 0.05
    adversarial: Annotated[
        float,
        About("Train on inputs moved this far towards a wrong class; 0 is quicker.", NOT_NEGATIVE),
    ] = 0.3
    hidden_size: int = 64
    dropout: float = 0.4
    patience: int | None = 2
    least_gain: float | None = 0.001
