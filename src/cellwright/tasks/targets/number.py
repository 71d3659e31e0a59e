"""A number for each item."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from cellwright import plots
from cellwright.data.numbers import is_number
from cellwright.errors import InputError
from cellwright.tasks.targets.base import Sums, Target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LARGEST = 1e100  # whose squares still add up
_STRATA = 10
_SHARE_AT_A_BOUND = 0.01
_MOST_DRAWN = 5000


class Number(Target):
    """The output is the number less `mean`, in units of `deviation`, and the loss is its squared error.

    Predictions stay within `bounds`: at or above zero if training did, and within a least or greatest value
    that many training items share, such as the ends of a rating scale. `baseline` is the training mean.
    """

    kind, criterion, width = "number", "scaled_mse", 1

    def __init__(
        self,
        name: str,
        mean: float = 0.0,
        deviation: float | None = None,
        bounds: Iterable[float | None] = (None, None),
        baseline: float = 0.0,
    ) -> None:
        super().__init__()
        self.name, self.mean, self.baseline = str(name), float(mean), float(baseline)
        self.deviation = float(deviation or 0)
        self.low, self.high = (None if bound is None else float(bound) for bound in bounds)

    @classmethod
    def choose(cls, values: np.ndarray, settings: Any, place: str, earlier: "Number | None") -> Self:
        given = values[~np.isnan(values)]
        if not len(given):
            raise InputError(f"{place}: has no value of the target; give rows that have one")
        if np.abs(given).max() > _LARGEST:
            raise InputError(f"{place}: has an infinite target, or one beyond {_LARGEST}; leave it empty")
        if earlier:
            return cls(settings.target or earlier.name, earlier.mean, earlier.deviation)
        if given.min() == given.max():
            raise InputError(f"{place}: the target is always {given[0]:g}; give rows in which it varies")
        return cls(settings.target or "target")

    def as_json(self) -> dict[str, Any]:
        scaling = {"mean": self.mean, "deviation": self.deviation, "bounds": [self.low, self.high]}
        return {"kind": self.kind, "name": self.name, **scaling, "baseline": self.baseline}

    def metadata(self) -> dict[str, Any]:
        return {"target": self.name}

    def recognises(self, cell: str) -> bool:
        return is_number(cell)

    def encode(self, values: Any) -> np.ndarray:
        return np.asarray(values, np.float64)

    def is_given(self, truth: np.ndarray) -> np.ndarray:
        return ~np.isnan(truth)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """Quantiles, each of several items."""
        return truth.argsort(kind="stable").argsort() * min(_STRATA, len(truth) // 4) // len(truth)

    def fit(self, truth: np.ndarray) -> None:
        """A scale that an earlier run's weights depend on is kept."""
        self.baseline, low, high = float(truth.mean()), float(truth.min()), float(truth.max())
        if not self.deviation:
            self.mean, self.deviation = self.baseline, float(truth.std()) or 1.0
        many = max(3, _SHARE_AT_A_BOUND * len(truth))
        self.low = low if np.sum(truth == low) >= many else 0.0 if low >= 0 else None
        self.high = high if np.sum(truth == high) >= many else None

    def describe(self, values: Any) -> Iterator[str]:
        yield f"targets from {np.nanmin(values):.6g} to {np.nanmax(values):.6g}"

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        # As a tensor, since export would narrow Python's numbers to float32.
        constants = [self.mean, self.deviation, *self._limits()]
        mean, deviation, low, high = torch.tensor(constants, dtype=torch.float64, device=outputs.device)
        return {"prediction": (outputs[..., 0].double() * deviation + mean).clamp(low, high)}

    def _limits(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return (outputs[:, 0] - ((truth - self.mean) / self.deviation).float()).square()

    def skill(self, outputs: Tensor, truth: Tensor) -> Tensor:
        guessed = ((truth - self.mean) / self.deviation).float().square()
        return (1 - self.losses(outputs, truth) / (guessed + 1e-12)).clamp(min=0)

    def _sums(self, outputs: np.ndarray, truth: np.ndarray) -> Sums:
        numbers = outputs[:, 0] * self.deviation + self.mean
        errors = (numbers.clip(*self._limits()) - truth) / self.deviation
        return {
            "loss": np.square((numbers - truth) / self.deviation).sum(),
            "absolute": np.abs(errors).sum(),
            "error": np.square(errors).sum(),
            "weight": len(truth),
        }

    def _tuned_scores(self, sums: Sums) -> dict[str, float]:
        loss, absolute, square = (sums[name] / sums["weight"] for name in ("loss", "absolute", "error"))
        return {"loss": loss, "mae": absolute * self.deviation, "rmse": math.sqrt(square) * self.deviation}

    def evaluate(self, blocks: Iterable[tuple[Tensor, Any]], plot: Any = None) -> dict[str, Any]:
        pairs = [np.stack([values, self.predictions(outputs)["prediction"]]) for outputs, values in blocks]
        both = np.concatenate([np.empty((2, 0)), *pairs], 1)
        true, predicted = both[:, self.is_given(both[0])]
        if not len(true):
            return {}
        square = np.square(predicted - true).mean()
        scores = {
            "mae": float(np.abs(predicted - true).mean()),
            "rmse": math.sqrt(square),
            # Where the target is constant, this follows scikit-learn.
            "r2": float(1 - square / true.var() if np.ptp(true) else square == 0),
            "baseline_mae": float(np.abs(self.baseline - true).mean()),
            "baseline_rmse": math.sqrt(np.square(self.baseline - true).mean()),
            "examples": len(true),
        }
        if plot:
            plots.save(self._draw(true, predicted, scores), plot)
        return scores

    def _draw(self, true: np.ndarray, predicted: np.ndarray, scores: dict[str, Any]) -> "Figure":
        drawn = np.random.default_rng(0).permutation(len(true))[:_MOST_DRAWN]
        figure, name = plots.figure(5, 4.6), plots.label(self.name)
        axes = figure.subplots()
        axes.scatter(true[drawn], predicted[drawn], 12, alpha=min(0.8, 10 / len(drawn) ** 0.5), linewidths=0)
        axes.axline((true[0], true[0]), slope=1, color="black", linewidth=0.8, label="exact")
        axes.axhline(self.baseline, color="C1", linestyle="--", linewidth=1, label="training mean")
        title = f"MAE {scores['mae']:.4g}, R² {scores['r2']:.3f}"
        axes.set(xlabel=f"true {name}", ylabel=f"predicted {name}", title=title)
        axes.legend(frameon=False)
        return figure

    def answers(self, outputs: Tensor) -> list[float]:
        return self.predictions(outputs)["prediction"].tolist()

    def columns(self) -> list[str]:
        return [self.name]

    def lines(self, outputs: Tensor) -> Iterator[str]:
        # Six digits of the variation, however far from zero it takes place.
        digits = min(6 + int(math.log10(max(abs(self.mean) / self.deviation, 1))), 17)
        return map(f"%.{digits}g".__mod__, self.answers(outputs))
