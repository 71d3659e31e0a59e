"""What the commands look into: a fresh layer, or a trained run's, with an input for it."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellwright import tasks
from cellwright.data.idx import read_images
from cellwright.data.text import read_lines
from cellwright.errors import InputError, require
from cellwright.experiments import adding, mnist
from cellwright.experiments.folder import RECORD, Folder
from cellwright.layers import Recurrent, Stack
from cellwright.scanning.job import attribute
from cellwright.tasks.forecast import Forecaster
from cellwright.tasks.lm import LanguageModel
from cellwright.tasks.model import PathLike
from cellwright.tasks.pooled.model import PooledModel
from cellwright.tasks.recurrent import named_layers
from cellwright.tasks.settings.cells import Cell, resolve
from cellwright.tasks.stepwise.network import Network as StepNetwork
from cellwright.training.run import Run

_SEQUENCES, _SCORED_SEQUENCES = 8, 256
_STEPS_OF_TEXT = 200
_EMPTY = "the input holds nothing to read; give one that is not empty"


class Subject(NamedTuple):
    module: nn.Module
    x: Tensor  # (time, batch, features)
    lengths: Tensor | None = None
    steps: list[str] | None = None  # a label for each step of the first sequence
    problem: tuple[Tensor, Tensor] | None = None  # more inputs, and the number that each should give

    def first_sequence(self) -> Tensor:
        return self.x[: None if self.lengths is None else self.lengths[0], 0]


def fresh(
    cell: Cell, length: int = 200, layers: int = 1, hidden_size: int = 128, gain: float = 1.0, seed: int = 0
) -> Subject:
    """A new layer with its recurrent weights multiplied by `gain`, and Gaussian noise as its input."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layer = named_layers(resolve(cell), hidden_size, hidden_size, layers).requires_grad_(False)
        x = torch.randn(length, _SEQUENCES, hidden_size)
    if gain != 1:
        _scale_recurrent_weights(layer, gain)
    return Subject(layer, x)


def trained(
    run: PathLike,
    *,
    text: str | None = None,
    file: PathLike | None = None,
    cell: Cell | None = None,
    encoding: str = "utf-8",
    seed: int = 0,
) -> Subject:
    """The recurrent layers in a run of `train`, or in a trial of `experiment adding` or `mnist`.

    The input is what they are given for `text`, or for `file`: a language model's first tokens, and else the
    first batch of `predict`. An adding trial draws its own, and an MNIST trial takes test images from the
    folder `file`.
    """
    if Run(run).has(RECORD):
        require(text is None, "text", text, "none, as a trial reads no text")
        return _of_trial(Run(run), file, cell, seed)
    model = tasks.load(run, cell)
    if isinstance(model, Forecaster):
        model.network.trust.fill_(1)  # at 0, a forecast would not run the layers
    networks = model.network.in_use() if isinstance(model.network, StepNetwork) else [model.network]
    if not networks:
        raise InputError(
            f"{run}: validation chose a linear model on each row, so no recurrent layer is in use"
        )
    layer = next(module for module in networks[0].modules() if isinstance(module, Stack))
    if text is None and file is not None:
        if isinstance(model, LanguageModel):
            return _of_running_text(layer, model, Path(file), encoding)
        return Subject(layer, *_first_input(layer, lambda: list(model.predict_file(file, encoding=encoding))))
    if text is None or file is not None or not _reads_text(model):
        either = "--text, or " * _reads_text(model)
        raise InputError(f"{run}: needs one input; give {either}--file with its data")
    x, lengths = _first_input(layer, lambda: model.predict(text))
    return Subject(layer, x, lengths, model.tokenize(text)[: len(x)])


def _reads_text(model: Any) -> bool:
    return model.schema.kind == "texts" if isinstance(model, PooledModel) else hasattr(model, "tokenize")


def _of_running_text(layer: Stack, model: LanguageModel, file: Path, encoding: str) -> Subject:
    """Stretches of equal length that run on over line ends, as in training. `predict` would pad its lines."""
    stream = itertools.chain.from_iterable(map(model.tokenize, read_lines(file, encoding)))
    tokens = list(itertools.islice(stream, _SEQUENCES * _STEPS_OF_TEXT))
    if not (steps := min(len(tokens), _STEPS_OF_TEXT)):
        raise InputError(_EMPTY)
    x = model.embed(tokens[: len(tokens) - len(tokens) % steps])
    return Subject(layer, x.unflatten(0, (-1, steps)).transpose(0, 1), steps=tokens[:steps])


def _of_trial(run: Run, file: PathLike | None, cell: Cell | None, seed: int) -> Subject:
    with run.reading(RECORD):
        kind = run.read_json(RECORD)["experiment"]
    if kind == "adding trial":
        require(file is None, "file", file, "none, as an adding trial draws its input from --seed")
        network = adding.load(run.folder, cell)
        x, sums = adding.examples(network.length, _SCORED_SEQUENCES, seed)
        return Subject(network.recurrent, x[:, :_SEQUENCES], problem=(x, sums))
    if kind != "mnist trial":
        raise InputError(f"{run.folder}: holds a whole experiment; give the folder of one trial within it")
    if file is None:
        raise InputError(f"{run.folder}: needs images; give --file the folder of the IDX files")
    pixels = read_images(Path(file), "t10k").pixels
    chosen = (seed + torch.arange(_SEQUENCES).numpy()) % len(pixels)
    permuted = Folder(run.folder, kind).settings()["permuted"]
    return Subject(mnist.load(run.folder, cell).recurrent, mnist.as_sequences(pixels[chosen], permuted))


class _Caught(BaseException):
    """Ends a prediction once the layer's input is known."""


def _first_input(layer: Stack, predict: Callable[[], object]) -> tuple[Tensor, Tensor | None]:
    def catch(_: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
        raise _Caught(arguments[0], keywords.get("lengths"))

    with layer.register_forward_pre_hook(catch, with_kwargs=True):
        try:
            predict()
        except _Caught as caught:
            x, lengths = caught.args
            lengths = None if lengths is None else torch.as_tensor(lengths)[:_SEQUENCES]
            if lengths is None or lengths[0] > 0:
                return x[:, :_SEQUENCES], lengths
    raise InputError(_EMPTY)


def _scale_recurrent_weights(layer: Any, gain: float) -> None:
    refusal = InputError(f"--gain {gain:g}: this cell has no recurrent matrix to scale; give --gain 1")
    if isinstance(layer, Recurrent):
        try:
            found = layer.recurrent_entries()
        except ValueError:
            raise refusal from None
        for cell, weights in zip(layer.cells, found, strict=True):
            for name, entries in weights.items():
                attribute(cell, name)[... if entries is None else entries] *= gain
        return
    if not layer.cell(0).recurrent_weights:
        raise refusal
    for cell in map(layer.cell, range(layer.num_layers)):
        for name in cell.recurrent_weights:
            if (weight := getattr(cell, name)) is not None:
                weight *= gain
