"""The options that classifiers and regressors share."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cellwright.tasks.settings.base import TextSettings
from cellwright.tasks.settings.tables import TableOptions, columns
from cellwright.training.options import NOT_NEGATIVE, SHARE, About, between

# What differs for numeric sequences, unless it is asked for.
SEQUENCES: dict[str, Any] = {"dropout": 0.2, "adversarial": 0.5, "schedule": "linear", "patience": 6}
# For at least so many texts, in more than two classes. With fewer outputs, width only costs time.
MANY_TEXTS, WIDE = 2000, {"embedding_size": 128, "hidden_size": 128}
# And for each kind of target, with texts or with sequences.
BY_TARGET: dict[tuple[str, str], dict[str, Any]] = {
    ("several labels", "texts"): {"adversarial": 0.0},
    ("number", "texts"): {"dropout": 0.2, "adversarial": 0.0},
    ("number", "sequences"): {"dropout": 0.1, "adversarial": 0.2},
}
# And for an answer at each step of a series.
STEPS: dict[str, Any] = {
    "cell": "gru",
    "layers": 2,
    "dropout": 0.2,
    "batch_size": 16,
    "epochs": 25,
    "patience": 8,
    "least_gain": None,
    "schedule": "linear",
    "learning_rate": 7e-3,
    "weight_decay": 0.05,
    "clip": 1.0,
}


@dataclass(frozen=True)
class Settings(TableOptions, TextSettings):
    text: Annotated[list[str] | None, columns("A column of texts.")] = None
    channels_first: Annotated[bool, About("An .npz file's x is (examples, channels, time).")] = False
    stride: Annotated[
        int | None,
        About("Sequences: time steps read at once. By default more for longer ones.", between(1, 10_000)),
    ] = None
    per: Annotated[
        Literal["step", "series"] | None,
        About("Series: what gets an answer. By default each series, if its target never changes."),
    ] = None
    window: Annotated[
        int,
        About("Series: the steps that one update learns from. Memory reaches further.", between(2, 10_000)),
    ] = 128
    word_dropout: Annotated[
        float, About("Texts: the chance that a word is hidden in training; more for rare ones.", SHARE)
    ] = 0.05
    adversarial: Annotated[
        float,
        About("Train on inputs moved this far towards a wrong answer; 0 is quicker.", NOT_NEGATIVE),
    ] = 0.3
    hidden_size: int = 64
    dropout: float = 0.4
    patience: int | None = 2
    least_gain: float | None = 0.001

    def named(self) -> list[str]:
        """The columns that the options name."""
        options = (vars(self).get(name) or [] for name in ("text", "label", "target", "series", "time"))
        return [name for own in options for name in ([own] if isinstance(own, str) else own)]

    @property
    def target_kind(self) -> str:
        """The `kind` of one of the classes in `tasks.targets`."""
        raise NotImplementedError
