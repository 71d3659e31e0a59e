"""Defaults of taggers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cellwright.tasks.settings.base import TextSettings
from cellwright.tasks.settings.tables import LayoutOptions
from cellwright.training.options import SHARE, About, between


@dataclass(frozen=True)
class Settings(LayoutOptions, TextSettings):
    """Train a tagger on CoNLL-U, CoNLL's columns, a table of tokens or sentences, or word/TAG lines.

    Unless given, --epochs and --batch-size are fitted to the amount of data.
    """

    word_column: Annotated[
        str | None,
        About("A name, or a number from 1. By default CoNLL-U's FORM, or the first.", metavar="COLUMN"),
    ] = None
    tag_column: Annotated[
        str | None,
        About("A name, or a number from 1. By default CoNLL-U's UPOS, or the last.", metavar="COLUMN"),
    ] = None
    sentence_column: Annotated[
        str | None,
        About("The column that numbers the sentences, if it is not found; or none.", metavar="COLUMN"),
    ] = None
    tag_names: Annotated[
        list[str] | None,
        About("What the tags 0, 1, 2 and so on stand for, as O,B-PER,I-PER.", metavar="NAMES"),
    ] = None
    word_dropout: Annotated[
        float, About("How often a word is read by its spelling alone; rare words more often.", SHARE)
    ] = 0.05
    filters: Annotated[int, About("Character filters of each width from 2 to 5.", between(1, 1024))] = 32
    highway_layers: Annotated[int, About("After the filters.", between(0, 100))] = 1
    layers: int = 2
    hidden_size: int = 128
    dropout: float = 0.4
    epochs: int = 20
    patience: int | None = 6
    schedule: Literal["steps", "linear"] = "linear"
    learning_rate: float = 5e-3
    weight_decay: float = 0.05
    clip: float = 10.0
