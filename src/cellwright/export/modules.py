"""The interface of a user's module, as an example of its arguments shows it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cellwright import internals
from cellwright.errors import ExportError
from cellwright.export.axes import Arrays, Axes, Extents, find_axes, resized
from cellwright.export.jobs import as_loop, extent_of
from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.layers.convert import NotConvertedWarning, convert
from cellwright.layers.stack import Stack
from cellwright.scanning.job import Job, Results
from cellwright.scanning.plain_loop import Run, Watcher, watching


class ModuleInterface(Interface):
    def __init__(self, module: nn.Module, options: ExportOptions, example: Any, axes: Axes | None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"inputs are for a torch.nn.Module, not {type(module).__name__}")
        if options != ExportOptions():
            raise ValueError("states, lengths, resets and optional do not apply when inputs are given")
        super().__init__(options)
        self.module = module
        arguments = _by_name(module, example)
        paths, self._structure = internals.tree_flatten_with_path(arguments)
        self._names = [_name(path) for path, _ in paths]
        self._constants = [None if isinstance(leaf, Tensor) else leaf for _, leaf in paths]
        self._example = {_name(path): _array(leaf) for path, leaf in paths if isinstance(leaf, Tensor)}
        if not self._example or not all(array.size for array in self._example.values()):
            raise ValueError("inputs must hold a tensor, and none that is empty")
        self._axes = None if axes is None else _checked_axes(axes, self._example)
        self._sizes: dict[str, int] = {}

    def prepare(self) -> None:
        with warnings.catch_warnings(action="ignore", category=NotConvertedWarning):
            convert(self.module)  # torch.nn's layers would fix the number of steps
        layers = [module for module in self.module.modules() if isinstance(module, (Stack, nn.RNNBase))]
        with contextlib.ExitStack() as hooks:  # which would keep a step that calls a layer from compiling
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(_refuse_packed))
            self._call(self._example, as_loop)
        if not self._run(self._example):
            raise ExportError("it runs no recurrent layer or scan; use torch.onnx.export")
        if self._axes is None:
            self._axes = find_axes(self._example, self._try)
        for name, array in self._example.items():
            named = self._axes.get(name, {})
            self.inputs[name] = Input(tuple(named.get(at, size) for at, size in enumerate(array.shape)))
            self._sizes |= {axis: array.shape[position] for position, axis in named.items()}

    def forward(self, caller: Caller | None, /, **inputs: Tensor) -> dict[str, Tensor]:
        # A module may edit its arguments, and these share memory with what onnxruntime is given.
        pairs = zip(self._names, self._constants, strict=True)
        leaves = [inputs[name].clone() if name in inputs else constant for name, constant in pairs]
        arguments = internals.tree_unflatten(leaves, self._structure)
        call = inspect.BoundArguments(inspect.signature(self.module.forward), arguments)
        result = self.module(*call.args, **call.kwargs)
        outputs = {}
        for path, leaf in internals.tree_leaves_with_path(
            result if isinstance(result, Mapping) else {"y": result}
        ):
            name = _name(path)
            if isinstance(leaf, Tensor):
                outputs[f"output_{name}" if name in inputs else name] = leaf.clone()  # each its own value
            elif leaf is not None:
                raise ExportError(f"its result {name} is a {type(leaf).__name__}; return tensors")
        return outputs

    def traced_inputs(self) -> Arrays:
        # torch.export would take a size of 1 for a constant.
        return self._resized({axis: max(size, 2) for axis, size in self._sizes.items()})

    def checked_inputs(self) -> Iterator[Arrays]:
        """The example, and those of its variations that the module takes."""
        yield dict(self._example)
        larger = self._resized({axis: 3 * size + n for n, (axis, size) in enumerate(self._sizes.items())})
        random = np.random.default_rng(1)
        perturbed = {  # an example of zeros would hide mistakes
            name: np.asarray(a + random.random(a.shape, np.float32)) if a.dtype.kind == "f" else a
            for name, a in larger.items()
        }
        smaller = [self._resized(self._sizes | {axis: 1}) for axis in self._sizes]
        doubled = [self._resized(self._sizes | {axis: 2 * size}) for axis, size in self._sizes.items()]
        yield from (each for each in (larger, perturbed, *smaller, *doubled) if self._try(each))

    def _resized(self, sizes: Mapping[str, int]) -> Arrays:
        return resized(self._example, self._axes or {}, sizes)

    def _run(self, arrays: Arrays) -> Extents:
        extents: Extents = []

        def note(job: Job, run: Run) -> Results:
            with watching(as_loop):  # a scan within the step is part of this one
                extents.append(extent_of(job))
                return run(job)

        self._call(arrays, note)
        return extents

    def _call(self, arrays: Arrays, watcher: Watcher) -> None:
        with watching(watcher), torch.no_grad(), torch.random.fork_rng(devices=[]):
            self(None, **{name: torch.from_numpy(array) for name, array in arrays.items()})

    def _try(self, arrays: Arrays) -> Extents | None:
        try:
            return self._run(arrays)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return None


def _refuse_packed(layer: nn.Module, args: tuple) -> None:
    if any(isinstance(each, PackedSequence) for each in args):
        raise ExportError(
            "torch.export cannot trace a PackedSequence; call layer(x, lengths=lengths) instead"
        )


def _by_name(module: nn.Module, example: Any) -> dict[str, Any]:
    if isinstance(example, PackedSequence):
        raise TypeError("inputs cannot be a PackedSequence; pad it and give lengths")
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            return dict(signature.bind(**example).arguments)
        return dict(signature.bind(*example if isinstance(example, (tuple, list)) else [example]).arguments)
    except TypeError as error:
        raise TypeError(f"inputs do not fit {type(module).__name__}.forward: {error}") from None


def _name(path: tuple) -> str:
    """The keys, indices and field names on the way to a leaf."""
    return "_".join(str(*dataclasses.astuple(key)) for key in path)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True).copy()


def _checked_axes(axes: Axes, example: Arrays) -> Axes:
    sizes: dict[str, int] = {}
    for name, named in axes.items():
        if name not in example or not isinstance(named, Mapping):
            raise ValueError(f"dynamic_axes must map some of {', '.join(example)} to {{position: name}}")
        for position, axis in named.items():
            if position not in range(example[name].ndim):
                raise ValueError(f"dynamic_axes: {name} has no axis {position}")
            if sizes.setdefault(axis, example[name].shape[position]) != example[name].shape[position]:
                raise ValueError(f"dynamic_axes: the axes named {axis} differ in size")
    return axes
