"""The options that all tasks share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from cellwright.errors import require
from cellwright.tasks.settings.cells import CELL_HELP
from cellwright.training.options import NOT_NEGATIVE, POSITIVE, SHARE, About, between
from cellwright.training.recipe import Recipe


@dataclass(frozen=True)
class Settings(Recipe):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # With the option `auto`, the data decides these, in place of their fields' defaults.
    scaled: ClassVar[tuple[str, ...]] = ()

    cell: Annotated[str, About(CELL_HELP, metavar="NAME")] = "lstm"
    layers: Annotated[int, About("Recurrent layers.", between(1, 100))] = 1
    hidden_size: Annotated[int, About("Units a layer.", between(1, 16_384))] = 256
    dropout: Annotated[float, About("On the connections that are not recurrent.", SHARE)] = 0.0
    recurrent_dropout: Annotated[float, About("On the state, with one mask a sequence.", SHARE)] = 0.0
    weight_dropout: Annotated[float, About("On the recurrent weights, with one mask an update.", SHARE)] = 0.0
    zoneout: Annotated[float, About("The chance that a unit keeps its value at a step.", SHARE)] = 0.0
    input_noise: Annotated[
        float, About("The deviation of Gaussian noise on the first recurrent layer's input.", NOT_NEGATIVE)
    ] = 0.0
    batch_size: Annotated[int, About("Sequences an update, over all processes.", POSITIVE)] = 32

    @classmethod
    def of_preset(cls, preset: str | None) -> Mapping[str, Any]:
        expected = " or ".join(cls.presets) or "none, as this task has no presets"
        require(preset is None or preset in cls.presets, "preset", preset, expected)
        return {} if preset is None else cls.presets[preset]

    @classmethod
    def choose(cls, preset: str | None, options: dict[str, Any]) -> Self:
        """The preset, or else the defaults, with `options` laid over it."""
        return cls(**{**cls.of_preset(preset), **options})

    def unused(self) -> dict[str, str]:
        """The options that the others leave without effect, and why."""
        reasons = {
            "weight_decay" if self.optimizer == "sgd" else "momentum": f"--optimizer is {self.optimizer}"
        }
        if self.schedule == "linear":
            reasons |= dict.fromkeys(["decay", "decay_after"], "--schedule is linear")
        if self.cell == "mingru":
            reasons |= dict.fromkeys(
                ["recurrent_dropout", "weight_dropout"], "mingru has no recurrent weights"
            )
        return reasons


@dataclass(frozen=True)
class TextSettings(Settings):
    embedding_size: Annotated[int | None, About("Width of a token's embedding.", between(1, 16_384))] = None
    min_count: Annotated[int, About("Rarer tokens become <unk>.", POSITIVE)] = 1
    max_vocabulary: Annotated[
        int, About("Keep this many of the most frequent tokens.", between(3, 10_000_000))
    ] = 50_000
    vectors: Annotated[
        str | None, About("Start from these word vectors: GloVe's or fastText's text format.", metavar="FILE")
    ] = None
