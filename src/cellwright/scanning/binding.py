"""Ties a step to kernels for one layout of tensors, so that the checks and look-ups happen once.

After a kernel has swept the caches, each Python function costs microseconds, and a small call would
otherwise spend most of its time here.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends import Backend, Runner, reference
from cellwright.backends.failures import BuildError, building
from cellwright.compiler import differentiate
from cellwright.compiler.interpret import interpret
from cellwright.compiler.locks import cached_property, once
from cellwright.compiler.step import Step, parse
from cellwright.compiler.tracing.fingerprint import layouts
from cellwright.scanning.arguments import has_values
from cellwright.scanning.job import Job
from cellwright.scanning.memos import MAX_REMEMBERED, LayoutMemo, Memo
from cellwright.scanning.reports import report_build_failure, report_fall_back

# Why a step's kernels failed. Kept for good: a backward kernel cannot follow the loop's forward pass.
_failures: dict[Hashable, str] = {}

derive = functools.lru_cache(maxsize=MAX_REMEMBERED)(differentiate.training)


verdicts = Memo()  # of the checks of first runs


@once
def load_backend(name: str) -> Backend:
    """Back ends load on first use, as their compilers are slow to import."""
    if name not in ("cpu", "triton"):
        raise ValueError(f"there is no compiled back end named {name!r}")
    # Under torch.compile, a tensor made on import would be a fake one.
    with internals.without_dispatch_modes(), building(key=name):
        if name == "cpu":
            return importlib.import_module("cellwright.backends.cpu")
        return importlib.import_module("cellwright.backends.triton")


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def program(step: Step, backend: str, variant: Hashable, requires_grad: tuple[bool, ...] | None) -> Any:
    """The back end's `Training` for these gradients, or its `Inference` when there are none."""
    with building(key=(step, backend, variant, requires_grad)):
        if requires_grad is None:
            return load_backend(backend).Inference(differentiate.inference(step), variant)
        return load_backend(backend).Training(*derive(step, requires_grad), variant)


def built_for(backend: str, precision: str, device: torch.device) -> Hashable:
    """What else tells one step's kernels apart: each GPU, and each variant on it, is checked by itself."""
    return device.type != "cpu" and (device, load_backend(backend).variant(precision, device))


class Settings(NamedTuple):
    """The operator's arguments that are not tensors. Its tensors are the inputs, states and operands.

    An input is shaped (time, batch, width), or (batch, width) if it is fixed in time.
    """

    step: str
    reverse: bool
    backend: str
    precision: str
    requires_grad: Sequence[bool]  # for each tensor; empty for inference

    def split(self, items: Sequence) -> tuple[Step, Any, Any, Any]:
        step = parse(self.step)
        inputs, states = len(step.input_widths), len(step.updates)
        return step, items[:inputs], items[inputs : inputs + states], items[inputs + states :]

    def derived(self) -> tuple[bool, ...] | None:
        """The flags that `derive` takes: the states' gradients are always computed."""
        _, inputs, _, operands = self.split(self.requires_grad)
        return tuple(map(bool, (*inputs, *operands))) if self.requires_grad else None


def tensor_shapes(step: Step, rows: Sequence[int], batch: int) -> list[tuple[int, ...]]:
    inputs = [(batch, w) if i in step.fixed_inputs else (*rows, w) for i, w in enumerate(step.input_widths)]
    return [*inputs, *((batch, width) for width in step.state_widths), *step.operand_shapes]


def result_shapes(step: Step, rows: Sequence[int], batch: int) -> list[tuple[int, ...]]:
    return [*((*rows, w) for w in step.output_widths), *((batch, w) for w in step.state_widths)]


def checked_runner(
    prepare: Callable[[Sequence[Tensor]], Runner],
    tensors: Sequence[Tensor],
    shapes: Sequence[tuple[int, ...]],
    fixed: Sequence[int],
) -> Runner:
    """The last check before raw pointers, and a runner for tensors laid out as these are."""
    got, device = [tuple(tensor.shape) for tensor in tensors], tensors[0].device
    if got != list(shapes) or 0 in shapes[0]:
        raise ValueError(f"the cell needs inputs, states and weights of the shapes {list(shapes)}; got {got}")
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or tensor.device != device:
            raise ValueError(f"the kernels need float32 on {device}; got {tensor.dtype} on {tensor.device}")

    def for_kernels(given: Sequence[Tensor]) -> list[Tensor]:
        dense = list(map(dense_rows, given))
        for index in fixed:
            dense[index] = dense[index].expand(shapes[0][0], -1, -1)
        return dense

    example = for_kernels(tensors)
    runner = prepare(example)
    if all(new is old for new, old in zip(example, tensors, strict=True)):
        return runner
    return lambda given, lengths, saved: runner(for_kernels(given), lengths, saved)


def dense_rows(tensor: Tensor) -> Tensor:
    """With a dense last axis. Broadcast leading axes, as `sum().backward()` sends, are not written out."""
    if tensor.is_neg() or internals.is_zero_tensor(tensor):  # its memory does not hold its values
        tensor = tensor.clone()
    if tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return distinct.contiguous().expand(tensor.shape)


class Bound:
    """A step's kernels for tensors laid out as these are, or the plain loop if they cannot be built."""

    def __init__(self, settings: Settings, tensors: Sequence[Tensor], packed_steps: int | None) -> None:
        self.settings, self.packed_steps, self.device = settings, packed_steps, tensors[0].device
        step, inputs, states, _ = settings.split(tensors)
        if tensors[0].dim() != 3 or not states:
            raise ValueError("the cell needs a first input shaped (time, batch, width), and its states")
        self.step, sizes = (
            step,
            (tensors[0].shape[:2], states[0].shape[0] if packed_steps else tensors[0].shape[1]),
        )
        shapes, self.result_shapes = tensor_shapes(step, *sizes), result_shapes(step, *sizes)
        self._key = *settings[:1], *settings[2:4], tuple(settings.requires_grad)
        self.variant_now: Callable[[], Hashable] = lambda: None
        try:
            variant = load_backend(settings.backend).variant
            self.variant = variant(settings.precision, self.device)
            self.variant_now = functools.partial(variant, settings.precision, self.device)
            self.kernels = program(step, settings.backend, self.variant, settings.derived())
            prepare = functools.partial(
                self.kernels.forward, reverse=settings.reverse, packed_steps=packed_steps
            )
            self._forward = checked_runner(prepare, tensors, shapes, step.fixed_inputs)
        except BuildError as error:
            _failures[self._key], self.variant = str(error), self.variant_now()
            checked_runner(lambda _: self.forward, tensors, shapes, ())
        if settings.requires_grad:
            self._prepare_backward(shapes, len(inputs), len(inputs) + len(states))

    def _prepare_backward(self, shapes: list[tuple[int, ...]], first_state: int, first_operand: int) -> None:
        self._loop = loop = derive(self.step, self.settings.derived())[1]
        self._inputs, self._operands = slice(first_state), slice(first_operand, None)
        self.recalled = [len(self.step.outputs) + index for index in loop.recalled]  # among the results
        self._summed_shapes = [shapes[index] for index in loop.summed_inputs]
        recalled_shapes = [self.result_shapes[position] for position in self.recalled]
        self._backward_shapes = [
            *(*shapes[self._inputs], *self.result_shapes, *self._summed_shapes),
            *(*recalled_shapes, *shapes[self._operands]),
        ]
        # For each result of the backward kernel, the tensor whose gradient it is; past the last, if none's.
        self._differentiated = [
            *(*loop.output_sources, *[len(shapes)] * 2 * len(loop.tables)),
            *(*range(first_state, first_operand), *loop.summed_inputs, *[len(shapes)] * len(self.recalled)),
            *sorted({first_operand + outer.operand for outer in loop.outers}),
        ]
        self._backwards = LayoutMemo()

    def is_current(self) -> bool:
        """Whether settings such as the precision of products still ask for these kernels."""
        return self.variant_now() == self.variant

    def forward(self, tensors: Sequence[Tensor], lengths: Tensor | None, saved: Any) -> tuple[list, Any]:
        if not (_failures and self._key in _failures):
            try:
                return self._forward(tensors, lengths, saved)
            except BuildError as error:  # Triton builds a kernel at its first launch
                if results := self._retry(error, False, lambda: self._forward(tensors, lengths, saved)):
                    return results
        report_build_failure(_failures[self._key])
        with torch.no_grad():  # as a kernel's, the results are dense and share no memory
            results = interpreted(self.settings, tensors, lengths, self.packed_steps)
            return [result.clone(memory_format=torch.contiguous_format) for result in results], saved

    def fall_back(self, backward: bool) -> bool:
        """Whether a pass had slower kernels to move on to. Those have yet to be checked."""
        if self._key in _failures or (backward and not self.settings.requires_grad):
            return False
        if moved := self.kernels.fall_back(backward):
            verdicts.clear()
        return moved

    def _retry(self, error: BuildError, backward: bool, run: Callable[[], Any]) -> Any:
        """The results of the first slower kernels that can be built. None leaves it to the loop."""
        while self.fall_back(backward):
            with contextlib.suppress(BuildError):
                results = run()
                report_fall_back(error)
                return results
        self.distrust(str(error))
        return None

    def distrust(self, reason: str) -> None:
        """From now on, a loop runs in place of these kernels."""
        _failures[self._key] = reason

    @cached_property
    def zero_gradients(self) -> list[Tensor]:
        """An unused result has no gradient; one row of zeros stands in for all of it."""
        return self._zeros(self.result_shapes)

    def _zeros(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        with torch.inference_mode(False):
            return [torch.zeros(s[-1], dtype=torch.float32, device=self.device).expand(s) for s in shapes]

    def backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor], lengths: Tensor | None, saved: Tensor
    ) -> list[Any]:
        """A gradient or None for each tensor. After the results' `gradients` come the recalled states."""
        if not (_failures and self._key in _failures):
            try:
                return self._backward(tensors, gradients, lengths, saved)
            except BuildError as error:
                if found := self._retry(
                    error, True, lambda: self._backward(tensors, gradients, lengths, saved)
                ):
                    return found
                report_build_failure(error)
        with internals.autograd_within_an_operator(), torch.no_grad():
            flags = self.settings.requires_grad
            leaves = [t.detach().requires_grad_(bool(flag)) for t, flag in zip(tensors, flags, strict=True)]
            seeds = gradients[: len(self.result_shapes)]
            found = backward_with_graph(self.settings, leaves, lengths, seeds, self.packed_steps)
            return [None if gradient is None else gradient.clone() for gradient in found]

    def _backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor], lengths: Tensor | None, saved: Tensor
    ) -> list[Any]:
        if self._summed_shapes:
            count = len(self.result_shapes)
            gradients = [*gradients[:count], *self._zeros(self._summed_shapes), *gradients[count:]]
        given = [*tensors[self._inputs], *gradients, *tensors[self._operands]]
        if (runner := self._backwards.get(None, given)) is None:
            reverse = self.settings.reverse
            prepare = functools.partial(
                self.kernels.backward, reverse=reverse, packed_steps=self.packed_steps
            )
            runner = checked_runner(prepare, given, self._backward_shapes, self.step.fixed_inputs)
            self._backwards.keep(None, given, runner)
        if saved.dtype is not torch.float32 or saved.device != self.device or not saved.is_contiguous():
            saved = saved.to(self.device, torch.float32).contiguous()  # a hook on saved tensors has moved it
        results = runner(given, lengths, saved)[0]
        found: list[Any] = [None] * (len(tensors) + 1)
        for position, gradient in zip(self._differentiated, results, strict=True):
            found[position] = gradient
        for number, operand in enumerate(self._loop.tables):
            indices, rows = results[len(self._loop.output_sources) + 2 * number :][:2]
            position, rows = self._operands.start + operand, rows.reshape(indices.numel(), -1)
            total = torch.zeros_like(tensors[position]) if found[position] is None else found[position]
            table = total.view(-1, rows.shape[1])
            table.index_add_(0, indices.flatten().long().clamp_(0, len(table) - 1), rows)
            found[position] = total
        return found[:-1]


_bound = Memo()


def bind(settings: Settings, tensors: Sequence[Tensor], packed_steps: int | None = None) -> Bound:
    key = *settings[:-1], tuple(settings.requires_grad), packed_steps, layouts(tensors)
    bound = _bound.get(key)
    if bound is None or not bound.is_current():
        bound = _bound.keep(key, Bound(settings, tensors, packed_steps))
    return bound


def interpreted(
    settings: Settings, tensors: Sequence[Tensor], lengths: Tensor | None, packed_steps: int | None
) -> list[Tensor]:
    """What the kernels give, from a loop of PyTorch operations: the outputs, then the final states."""
    step, inputs, states, operands = settings.split(tensors)
    job = Job(None, interpreted, (), inputs, states, lengths, steps=packed_steps)  # type: ignore[arg-type]
    steps = job.size()[0]
    inputs = [
        x.expand(steps, -1, -1) if index in step.fixed_inputs else job.pad(x) if packed_steps else x
        for index, x in enumerate(inputs)
    ]
    rows = reference.Rows(lengths, whole_batch=lengths is not None and not has_values(lengths))
    with torch.autocast(tensors[0].device.type, enabled=False):
        one_step = functools.partial(interpret, step, operands=operands)
        outputs, finals = reference.loop(one_step, inputs, states, steps, settings.reverse, rows)
    return [*(map(job.unpad, outputs) if packed_steps else outputs), *finals]


def backward_with_graph(
    settings: Settings,
    tensors: Sequence[Tensor],
    lengths: Tensor | None,
    gradients: Sequence[Tensor | None],
    packed_steps: int | None = None,
) -> list[Any]:
    """For a backward pass that must itself be differentiated or batched, which a kernel cannot be."""
    return gradients_by_running(
        lambda *own: interpreted(settings, own, lengths, packed_steps), tensors, gradients
    )


def needs_a_graph(gradients: Sequence[Tensor | None]) -> bool:
    """Second derivatives and batched gradients."""
    return torch.is_grad_enabled() or any(internals.is_wrapped(g) for g in gradients if g is not None)


def gradients_by_running(
    compute: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> list[Any]:
    """The gradients of `compute(*tensors)`, or None where there is none; with a graph in grad mode."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep a tensor that is passed twice, or made from another of them, from being counted twice.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        results = compute(*aliases)
        return vector_jacobian(results, seeds, aliases, create_graph=create_graph)


def vector_jacobian(
    results: Sequence[Tensor], seeds: Sequence[Tensor | None], sources: Sequence[Tensor], **options: bool
) -> list[Any]:
    """`torch.autograd.grad`, with None for each source that needs no gradient or gets none."""
    pairs = [
        (r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad and seed is not None
    ]
    wanted = [source for source in sources if source.requires_grad]
    if not (pairs and wanted):
        return [None] * len(sources)
    if any(internals.is_wrapped(seed) for _, seed in pairs):  # a batch of seeds has no one weighted sum
        roots, given = zip(*pairs, strict=True)
    else:  # given seeds, PyTorch would take most of a second to import SymPy
        roots, given = (sum((result * seed).sum() for result, seed in pairs),), None
    found = iter(torch.autograd.grad(roots, wanted, given, allow_unused=True, **options))
    return [next(found) if source.requires_grad else None for source in sources]
