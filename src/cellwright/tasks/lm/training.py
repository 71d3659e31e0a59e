"""From text files to a run folder."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from cellwright.data.corpus import Corpus
from cellwright.data.errors import InputError
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import Vocabulary
from cellwright.tasks.lm.model import VOCABULARY_FILE, LanguageModel, scoring_streams, stored_settings
from cellwright.tasks.lm.settings import Settings, choose_settings, require
from cellwright.tasks.lm.task import LanguageTask
from cellwright.training.display import note
from cellwright.training.loop import Loop
from cellwright.training.run import Run

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 100_000
_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 100, 4
_SHORTEST_VALIDATION_STREAM = 2000


def train(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    valid: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    encoding: str = "utf-8",
    max_steps: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    device: str | None = None,
    **options: Any,
) -> LanguageModel:
    """Train on a text file into the run folder `out`, and return the model that is best on validation.

    `options` are fields of `Settings`, and override the preset. Without `valid`, the end of the text is
    held out. `resume` continues the run in `out`, or begins it if there is none. `device` is "cpu" or
    "cuda"; by default a GPU is used if there is one.
    """
    require(max_steps is None or max_steps > 0, "max_steps", max_steps, "a number above 0")
    require(device in (None, "cpu", "cuda"), "device", device, "cpu or cuda")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no CUDA device; use --device cpu")
    if resume and overwrite:
        raise InputError("--resume keeps a run and --overwrite discards it: give only one of them")
    run = Run(out)
    run.check_free(resume or overwrite)  # before the slow reading; checked again under the lock
    resuming = resume and run.exists()
    settings = _resumed_settings(run, preset, options) if resuming else choose_settings(preset, options)

    train_text, valid_text, data = _read(file, valid, settings, encoding)
    if resuming:
        run.check_same_data(data)
    elif preset is None and "batch_size" not in options:
        # A short text needs smaller batches, or its epochs hold too few updates to learn from.
        fitting = len(train_text) // (settings.unroll * _FEWEST_STEPS_PER_EPOCH)
        settings = replace(settings, batch_size=min(settings.batch_size, max(fitting, _SMALLEST_BATCH)))
    vocabulary = Vocabulary.build(train_text, settings.min_count, settings.max_vocabulary)
    if len(vocabulary) <= 2:
        raise InputError(
            f"{file}: no token occurs {settings.min_count} times; "
            "give more text, a lower --min-count, or --unit char"
        )
    note(_describe(train_text, valid_text, vocabulary, settings), quiet)
    task = _build_task(train_text, valid_text, vocabulary, settings)
    del train_text, valid_text  # the task has its own, renumbered tokens

    with run.writing(resuming or overwrite):
        if not resuming:
            run.clear(VOCABULARY_FILE)
        run.write_record("lm", asdict(settings), data, resuming)
        run.write_json(VOCABULARY_FILE, vocabulary.tokens)
        Loop(task, settings, run, quiet, device).train(max_steps)
    return LanguageModel.open(run)


def _resumed_settings(run: Run, preset: str | None, options: dict[str, Any]) -> Settings:
    """The run's own settings. Only how long it goes on may change."""
    stored = stored_settings(run)
    length = {name: options[name] for name in ("epochs", "patience") if name in options}
    asked = replace(stored, **options) if preset is None else choose_settings(preset, options)
    for name, value in asdict(asked).items():
        if name not in ("epochs", "patience") and value != getattr(stored, name):
            raise InputError(
                f"{run.folder}: began with {name.replace('_', '-')} {getattr(stored, name)}, not {value}; "
                "resume without the preset and options, or start a new run"
            )
    return replace(stored, **length)


def _read(
    file: str | os.PathLike[str], valid: str | os.PathLike[str] | None, settings: Settings, encoding: str
) -> tuple[Corpus, Corpus, dict[str, Any]]:
    """The training text, the validation text, and a record of their files."""
    paths = {"train": file} if valid is None else {"train": file, "valid": valid}
    texts = {role: Corpus.read(Path(path), settings.unit, encoding) for role, path in paths.items()}
    data = {role: {"path": str(paths[role]), "sha256": text.sha256} for role, text in texts.items()}
    if valid is not None:
        return texts["train"], texts["valid"], data
    text = texts["train"]
    held_out = min(int(len(text) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    if held_out == 0:
        raise InputError(f"{file}: {len(text)} tokens are too few to hold some out; give more, or --valid")
    return *text.split(len(text) - held_out), data


def _build_task(train: Corpus, valid: Corpus, vocabulary: Vocabulary, settings: Settings) -> LanguageTask:
    tokens = vocabulary.encode_corpus(train)
    valid_count = min(settings.batch_size, 1 + len(valid) // _SHORTEST_VALIDATION_STREAM)
    return LanguageTask(
        settings,
        len(vocabulary),
        Streams(tokens, vocabulary.line_end, settings.batch_size, settings.unroll),
        scoring_streams(valid, vocabulary, valid_count),
    )


def _describe(train: Corpus, valid: Corpus, vocabulary: Vocabulary, settings: Settings) -> str:
    unknown = vocabulary.count_unknown(valid) / len(valid)
    advice = "; --unit char may suit this text better" if settings.unit == "word" and unknown > 0.25 else ""
    return (
        f"{len(train):,} training tokens, vocabulary of {len(vocabulary):,}; "
        f"{len(valid):,} validation tokens, {unknown:.1%} of them unknown{advice}"
    )
