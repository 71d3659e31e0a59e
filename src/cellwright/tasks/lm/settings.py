"""Defaults and presets of language models."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from cellwright.data.corpus import Unit
from cellwright.data.errors import InputError
from cellwright.training.recipe import Recipe

_CHOICES = {"unit": ("word", "char"), "cell": ("lstm", "gru", "rnn"), "optimizer": ("adamw", "sgd")}
_POSITIVE = (
    *("layers", "hidden_size", "embedding_size", "batch_size", "unroll", "init_scale", "min_count"),
    *("learning_rate", "clip", "epochs", "decay", "decay_after", "patience"),
)


@dataclass(frozen=True)
class Settings(Recipe):
    """The defaults are those for words."""

    unit: Unit = "word"
    cell: Literal["lstm", "gru", "rnn"] = "lstm"
    layers: int = 1
    hidden_size: int = 256
    embedding_size: int | None = None  # as wide as the state unless given
    tied: bool = True  # the output layer reuses the embedding, provided that their widths agree
    dropout: float = 0.5
    init_scale: float | None = None  # draws every parameter from U(-scale, scale)
    batch_size: int = 32
    unroll: int = 35
    min_count: int = 2  # rarer tokens become <unk>, which teaches the model how often to expect a new one
    max_vocabulary: int = 50_000
    weight_decay: float = 0.1
    clip: float = 20.0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require(getattr(self, name) in choices, name, getattr(self, name), " or ".join(choices))
        for name in _POSITIVE:
            value = getattr(self, name)
            require(value is None or 0 < value <= 1e9, name, value, "a number above 0, at most 1e9")
        require(0 <= self.dropout < 1, "dropout", self.dropout, "a share from 0 to below 1")
        require(self.max_vocabulary > 2, "max_vocabulary", self.max_vocabulary, "3 or more")
        require_seed(self.seed)


def require(holds: bool, option: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"--{option.replace('_', '-')} {value}: give {wanted}")


def require_seed(seed: int) -> None:
    require(0 <= seed < 2**63, "seed", seed, "a whole number from 0 to below 2^63")


_DEFAULTS = {
    "word": Settings(),
    "char": Settings(unit="char", layers=2, embedding_size=64, tied=False, dropout=0.2, unroll=64, clip=50.0),
}

# Zaremba, Sutskever and Vinyals (2014), "Recurrent Neural Network Regularization", section 4.1.
_ZAREMBA = Settings(
    layers=2,
    tied=False,
    batch_size=20,
    min_count=1,
    optimizer="sgd",
    learning_rate=1.0,
    weight_decay=0.0,
    patience=None,
    averaging=None,
)
_COLUMNS = "hidden_size", "unroll", "init_scale", "dropout", "decay_after", "epochs", "decay", "clip"
_ROWS: dict[str, tuple[Any, ...]] = {
    "zaremba-small": (200, 20, 0.1, 0.0, 4, 13, 2.0, 5.0),
    "zaremba-medium": (650, 35, 0.05, 0.5, 6, 39, 1.2, 5.0),
    "zaremba-large": (1500, 35, 0.04, 0.65, 14, 55, 1.15, 10.0),
}
PRESETS = {name: replace(_ZAREMBA, **dict(zip(_COLUMNS, row, strict=True))) for name, row in _ROWS.items()}


def choose_settings(preset: str | None, options: dict[str, Any]) -> Settings:
    """The preset, or else the unit's defaults, with `options` laid over it."""
    if preset is None:
        return replace(_DEFAULTS.get(options.get("unit", "word"), Settings()), **options)
    require(preset in PRESETS, "preset", preset, " or ".join(PRESETS))
    return replace(PRESETS[preset], **options)
