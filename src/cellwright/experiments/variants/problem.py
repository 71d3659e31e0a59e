"""A task with its data, and one trial on it."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cellwright.data.text import digest
from cellwright.errors import Diverged, require
from cellwright.experiments.chorales import Chorales
from cellwright.experiments.settings.variants import CHORALES, DECIDED
from cellwright.experiments.variants.space import Point
from cellwright.tasks import MODELS, model_class
from cellwright.tasks.model import Files, Prepared, refuse_unused
from cellwright.training.curve import headline
from cellwright.training.loop import Loop
from cellwright.training.options import refuse_unknown
from cellwright.training.process_group import ProcessGroup
from cellwright.training.run import BEST, Groups, Run

# Saturated units keep the loss finite long after the weights have blown up.
_BLOWN_UP = 2.0  # times the untrained model's validation loss


class _Unsaved(Run):
    """Keeps the best weights in memory, and nothing else. A trial that is cut short starts again."""

    def has(self, name: str) -> bool:
        return False

    def write(self, name: str, content: bytes) -> None:
        pass

    def write_checkpoint(self, name: str, groups: Groups, notes: dict[str, Any]) -> None:
        if name == BEST:
            self.weights = {key: tensor.clone() for key, tensor in groups["weights"].items()}


class Problem:
    def __init__(
        self, task: str, files: Files, test: Path | None, options: dict[str, Any], device: str | None
    ) -> None:
        require(task in (CHORALES, *MODELS), "task", task, " or ".join((CHORALES, *MODELS)))
        self._model_class: Any = Chorales if task == CHORALES else model_class(task)
        refuse_unknown(options, self._model_class.settings_type, f"experiment variants {task}", DECIDED)
        if task == CHORALES:
            for name, path in ("valid", files.valid), ("test", test):
                require(path is None, name, path, f"none, as {files.train} holds all three parts")
        self.files, self.test = files, files.train if task == CHORALES else test
        self._options, self._group = options, ProcessGroup(device)
        self.settings = self._model_class.settings_type.choose(None, options)

    def check(self, cells: list[str], point: Point) -> Prepared:
        """Fail now if a file or a cell is faulty."""
        prepared = self._prepare(cells[0], point)
        refuse_unused(self._options, prepared)
        for cell in cells:
            model = self._untrained(prepared._replace(settings=replace(prepared.settings, cell=cell)))
        if self.test:
            model.evaluate(self.test, encoding=self.files.encoding)
        return prepared

    def description(self, prepared: Prepared) -> dict[str, Any]:
        """What all trials share. Files go by their content, since each machine has its own paths."""
        shared = {name: value for name, value in asdict(prepared.settings).items() if name not in DECIDED}
        paths = {
            "train": self.files.train,
            "valid": self.files.valid,
            "test": self.test,
            "vectors": shared.get("vectors"),
        }
        digests = {role: path and f"sha256:{digest(Path(path))[:16]}" for role, path in paths.items()}
        return shared | digests | {"encoding": self.files.encoding}

    def attempt(self, cell: str, point: Point, seed: int) -> dict[str, Any]:
        """`objective` is the task's criterion on validation, and `score` its usual metric on the test data.

        `seed` gives the weights and the noise. The study's own seed splits the data, the same way each time.
        """
        started, prepared, run = time.process_time(), self._prepare(cell, point), _Unsaved("trial")
        loop = Loop(prepared.task, replace(prepared.settings, seed=seed), run, quiet=True, group=self._group)
        try:
            untrained = loop.learner.validate()["loss"]
            loop.train()
            best = loop.progress.best(prepared.task.criterion)
            scores = self._scores(prepared, run, best) if best["valid_loss"] <= _BLOWN_UP * untrained else {}
        except (Diverged, FloatingPointError):
            scores = {}
        return {
            "diverged": not scores,
            **scores,
            "epochs": len(loop.progress.history),
            "parameters": sum(p.numel() for p in loop.learner.model.parameters() if p.requires_grad),
            "cpu_seconds": time.process_time() - started,
        }

    def _scores(self, prepared: Prepared, run: _Unsaved, best: dict[str, float]) -> dict[str, Any]:
        metric = headline(best)
        score = valid = best[f"valid_{metric}"]
        if self.test:
            model = self._untrained(prepared)
            model.network.load_state_dict(run.weights)
            score = model.evaluate(self.test, encoding=self.files.encoding)[metric]
        if not math.isfinite(score):
            raise FloatingPointError(f"the test score is {score}")
        objective = best[f"valid_{prepared.task.criterion}"]
        return {
            "metric": metric,
            "objective": objective,
            "valid_loss": best["valid_loss"],
            "valid": valid,
            "score": score,
        }

    def _prepare(self, cell: str, point: Point) -> Prepared:
        options = self._options | {
            "cell": cell,
            "hidden_size": point["width"],
            "optimizer": "sgd",
            # Scaled as in the paper, so that momentum does not change the size of a typical update.
            "learning_rate": point["learning_rate"] * point["one_minus_momentum"],
            "momentum": 1 - point["one_minus_momentum"],
            "input_noise": point["input_noise"],
        }
        settings_type = self._model_class.settings_type
        settings = settings_type.choose(None, options | ({"auto": False} if settings_type.scaled else {}))
        return self._model_class.prepare(self.files, settings, set(options))

    def _untrained(self, prepared: Prepared) -> Any:
        model = self._model_class(prepared.settings, prepared.schema)
        model.network.eval().to(self._group.device)
        return model
