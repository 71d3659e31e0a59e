"""Next-frame prediction of polyphonic music, with the parts of a task's `Model` that a study needs."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.batching import scoring_batches
from cellwright.data.chorales import KEYS, read_chorales
from cellwright.data.spool import Sequences
from cellwright.data.text import digest
from cellwright.experiments.settings.variants import ChoraleSettings
from cellwright.tasks.examples import ExampleTask
from cellwright.tasks.model import Earlier, Files, PathLike, Prepared
from cellwright.tasks.recurrent import keep_one_bias, recurrent_layers
from cellwright.training.task import Outcome, State, to_device


class Batch(NamedTuple):
    rolls: Tensor  # (time, batch, keys)
    predicted: Tensor  # how many frames of each piece: all but the first


def _read(path: Path, encoding: str) -> dict[str, Sequences]:
    """Reading takes as long as an epoch, so a study's trials share the result."""
    return _read_version(path, encoding, digest(path) if path.is_file() else None)


@lru_cache(maxsize=1)
def _read_version(path: Path, encoding: str, sha256: str | None) -> dict[str, Sequences]:
    return read_chorales(path, encoding)


def _batch(pieces: Sequences, indices: np.ndarray) -> Batch:
    rolls, lengths = pieces.padded(indices)
    return Batch(torch.from_numpy(rolls).float(), torch.from_numpy(lengths - 1))


class Network(nn.Module):
    """Recurrent layers, then an independent sigmoid for each key."""

    def __init__(self, settings: ChoraleSettings, log_odds: list[float]) -> None:
        super().__init__()
        self.recurrent = recurrent_layers(settings, KEYS)
        self.dropout = layers.Dropout(settings.dropout)
        self.output = nn.Linear(self.recurrent.output_size, KEYS)
        self.output.bias.detach().copy_(torch.tensor(log_odds))
        if settings.init_deviation is not None:
            for parameter in self.parameters():
                nn.init.normal_(parameter, std=settings.init_deviation)
        keep_one_bias(self.recurrent, settings.cell)

    def forward(self, batch: Batch) -> Tensor:
        """The negative log-likelihood of the batch in nats, given each piece's first frame."""
        rolls, predicted = batch
        hidden, _ = self.recurrent(rolls[:-1], lengths=predicted)
        logits = self.output(self.dropout(hidden)).float()
        losses = (functional.softplus(logits) - logits * rolls[1:]).sum(-1)
        return losses.where(torch.arange(len(losses), device=losses.device)[:, None] < predicted, 0.0).sum()

    @torch.no_grad()
    def score(self, pieces: Sequences) -> dict[str, float]:
        lengths, device = pieces.lengths(), self.output.bias.device
        batches = (to_device(_batch(pieces, chosen), device) for chosen in scoring_batches(lengths))
        return {"loss": sum(self(batch).item() for batch in batches) / int((lengths - 1).sum())}


class ChoraleTask(ExampleTask):
    item_name, criterion = "frames", "loss"

    def __init__(self, settings: ChoraleSettings, train: Sequences, valid: Sequences) -> None:
        super().__init__(settings, np.arange(len(train)), train.lengths())
        self.settings, self.train, self.valid = settings, train, valid
        sounding = sum(block.sum(0) for block in train.steps.blocks())
        self.log_odds = np.log((sounding + 0.5) / (len(train.steps) - sounding + 0.5)).tolist()

    def build_model(self) -> Network:
        return Network(self.settings, self.log_odds)

    def training_batch(self, indices: np.ndarray) -> Batch:
        return _batch(self.train, indices)

    def outcome(self, model: nn.Module, batch: Batch, state: State) -> Outcome:
        total, pieces = model(batch), len(batch.predicted)
        # Summed over time and averaged over the batch: the scale that the paper's rates assume.
        return Outcome(total / pieces, pieces, total.item(), int(batch.predicted.sum()))

    def validate(self, model: Network) -> dict[str, float]:
        return model.score(self.valid)


class Chorales:
    """One file holds the training, validation and test pieces."""

    settings_type = ChoraleSettings

    def __init__(self, settings: ChoraleSettings, schema: Any) -> None:
        self.network = Network(settings, schema)

    @classmethod
    def prepare(
        cls, files: Files, settings: ChoraleSettings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        splits = _read(files.train, files.encoding)
        task = ChoraleTask(settings, splits["train"], splits["valid"])
        summary = ", ".join(f"{len(pieces):,} {split} pieces" for split, pieces in splits.items())
        return Prepared(task, settings, task.log_odds, summary)

    def evaluate(self, file: PathLike, *, encoding: str = "utf-8") -> dict[str, float]:
        """The loss on the file's test pieces, in nats a frame."""
        return self.network.score(_read(Path(file), encoding)["test"])
