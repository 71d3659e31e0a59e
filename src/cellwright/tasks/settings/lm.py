"""Defaults and presets of language models."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from cellwright.errors import require
from cellwright.tasks.settings.base import TextSettings
from cellwright.training.options import NOT_NEGATIVE, POSITIVE, SHARE, About, between

_CHARACTERS = {
    "layers": 2,
    "embedding_size": 64,
    "tied": False,
    "dropout": 0.2,
    "unroll": 64,
    "clip": 50.0,
}
_PAPERS = {
    "layers": 2,
    "tied": False,
    "batch_size": 20,
    "min_count": 1,
    "optimizer": "sgd",
    "learning_rate": 1.0,
    "weight_decay": 0.0,
    "clip": 5.0,
    "patience": None,
    "averaging": None,
    "auto": False,
}
# Zaremba, Sutskever and Vinyals (2014), "Recurrent Neural Network Regularization", section 4.1.
_COLUMNS = "hidden_size", "unroll", "init_scale", "dropout", "decay_after", "epochs", "decay", "clip"
_ZAREMBA = {
    "zaremba-small": (200, 20, 0.1, 0.0, 4, 13, 2.0, 5.0),
    "zaremba-medium": (650, 35, 0.05, 0.5, 6, 39, 1.2, 5.0),
    "zaremba-large": (1500, 35, 0.04, 0.65, 14, 55, 1.15, 10.0),
}
# Kim, Jernite, Sontag and Rush (2016), "Character-Aware Neural Language Models", table 2.
_KIM = _PAPERS | {"spelling": True, "init_scale": 0.05, "epochs": 25, "least_gain": 1.0}
_PRESETS: dict[str, Any] = {
    "fast": {"cell": "lstm-cifg", "hidden_size": 512, "epochs": 22, "precision": "bfloat16"},
    **{name: _PAPERS | dict(zip(_COLUMNS, row, strict=True)) for name, row in _ZAREMBA.items()},
    "kim-small": _KIM | {"hidden_size": 300},
    "kim-large": _KIM | {"hidden_size": 650, "filters": 50, "widest_filter": 7, "highway_layers": 2},
}


@dataclass(frozen=True)
class Settings(TextSettings):
    """Train a language model on words or characters.

    The defaults shown are those for words. Options override the preset.
    """

    presets = _PRESETS
    scaled = (
        "hidden_size",
        "batch_size",
        "epochs",
        "patience",
        "schedule",
        "learning_rate",
        "weight_decay",
        "dropout",
        "weight_dropout",
        "word_dropout",
        "activation_penalty",
        "change_penalty",
        "embedding_rate",
        "samples",
        "input_dropout",
        "random_start",
        "calibrate",
        "min_count",
    )

    unit: Annotated[Literal["word", "char"], About("What a token is.")] = "word"
    auto: Annotated[bool, About("Choose the settings that are not given to suit the text.")] = True
    unroll: Annotated[int, About("Time steps that a gradient flows through.", POSITIVE)] = 35
    random_start: Annotated[bool, About("Begin each epoch at another place in the text.")] = False
    tied: Annotated[bool, About("The softmax reuses the embedding, where their shapes allow.")] = True
    softmax: Annotated[
        Literal["full", "two-level"] | None, About("By default two-level for over 50,000 tokens, else full.")
    ] = None
    samples: Annotated[
        int,
        About("Train the softmax on the batch's tokens and about this many others; 0 for all.", NOT_NEGATIVE),
    ] = 0
    embedding_rate: Annotated[
        float, About("The embedding's learning rate, as a multiple of the others'.", POSITIVE)
    ] = 1.0
    input_dropout: Annotated[float | None, About("On the embedding, in place of --dropout.", SHARE)] = None
    activation_penalty: Annotated[
        float, About("Times the mean square of the last layer's outputs, in the loss.", NOT_NEGATIVE)
    ] = 0.0
    change_penalty: Annotated[
        float, About("Likewise, of their change from one step to the next.", NOT_NEGATIVE)
    ] = 0.0
    word_dropout: Annotated[
        float, About("The share of the vocabulary that an update does not read.", SHARE)
    ] = 0.0
    locked_dropout: Annotated[
        bool, About("Share the masks of the embedding and the softmax's input over time.")
    ] = False
    calibrate: Annotated[bool, About("Let validation choose the softmax's temperature.")] = False
    init_scale: Annotated[float | None, About("Draw every weight from U(-scale, scale).", POSITIVE)] = None
    spelling: Annotated[bool, About("Read words by their characters, in place of an embedding.")] = False
    filters: Annotated[
        int, About("With --spelling: width w has w times this many filters, at most 200.", between(1, 200))
    ] = 25
    widest_filter: Annotated[int, About("With --spelling: in characters.", between(1, 32))] = 6
    highway_layers: Annotated[int, About("With --spelling: after the filters.", between(0, 100))] = 1
    dropout: float = 0.5
    min_count: int = 2  # the rest teach the model how often to expect a new token
    weight_decay: float = 0.1
    clip: float = 20.0

    @classmethod
    def choose(cls, preset: str | None, options: dict[str, Any]) -> Self:
        by_unit = _CHARACTERS if preset in (None, "fast") and options.get("unit") == "char" else {}
        settings = super().choose(preset, by_unit | options)
        if settings.spelling:
            require(settings.unit == "word", "unit", settings.unit, "word, which --spelling needs")
            require(not settings.vectors, "vectors", settings.vectors, "none, as --spelling embeds no words")
        for name in "filters", "widest_filter", "highway_layers":
            require(settings.spelling or name not in options, name, options.get(name), "--spelling as well")
        expected = "a full softmax, no --spelling, and an embedding as wide as the state"
        require(settings.shares_embedding or not options.get("tied"), "tied", True, expected)
        return settings

    def unused(self) -> dict[str, str]:
        reasons = super().unused()
        if not self.shares_embedding:
            reasons["tied"] = "--vectors are not as wide as --hidden-size"
        if self.softmax == "two-level":
            reasons["samples"] = "--softmax is two-level"
        if self.spelling:
            reasons |= dict.fromkeys(["embedding_rate", "input_dropout"], "--spelling embeds no words")
        return reasons

    @property
    def shares_embedding(self) -> bool:
        fits = self.embedding_size in (None, self.hidden_size)
        return self.tied and fits and not self.spelling and self.softmax != "two-level"


PRESETS = {name: Settings.choose(name, {}) for name in _PRESETS}
