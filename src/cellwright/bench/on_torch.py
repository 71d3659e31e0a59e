"""The contenders that run in PyTorch: ours, torch.nn and a loop."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cellwright import layers
from cellwright.bench.equations import EQUATIONS, Operations
from cellwright.bench.problem import Contender, Problem
from cellwright.scanning import scan

_OPERATIONS = Operations(
    torch.sigmoid,
    torch.tanh,
    torch.relu,
    lambda x, matrix, added: (
        torch.addmm(added, x, matrix) if x.dim() == 2 else functional.linear(x, matrix.t(), added)
    ),
    lambda x, parts: x.chunk(parts, -1),
    lambda x, gain, shift: functional.layer_norm(x, gain.shape, gain, shift),
)


def ours(problem: Problem) -> Contender:
    case, layer = problem.case, problem.layer
    if not problem.training:
        frozen = layers.freeze(layer, precision=case.precision)
        contender = (
            _stream(problem, frozen) if case.work == "streaming" else _whole(problem, lambda x: frozen(x)[0])
        )
        return replace(contender, precision=getattr(frozen, "precision", case.precision))

    def forward(x: Tensor) -> Tensor:
        if isinstance(layer, layers.Recurrent):
            state = x.new_zeros(case.shape.batch, case.shape.hidden_size)
            return scan(layer.cells[0], x, state, lengths=problem.lengths, resets=problem.resets)[0]
        return layer(x, lengths=problem.lengths, resets=problem.resets)[0]

    return _whole(problem, forward, layer.parameters())


def ours_in_float32(problem: Problem) -> Contender:
    return replace(ours(Problem(replace(problem.case, precision="float32"))), is_peer=False)


def padded(problem: Problem) -> Contender:
    layer = _stock_layer(problem)
    if problem.case.work == "streaming":
        return _stream(problem, layer)

    def forward(x: Tensor) -> Tensor:
        if problem.resets is not None:
            return _by_episode(layer, x, problem.resets)
        return _without_padding(problem, layer(x)[0])

    return _whole(problem, forward, layer.parameters())


def packed(problem: Problem) -> Contender:
    layer, lengths = _stock_layer(problem), problem.lengths
    assert lengths is not None

    def forward(x: Tensor) -> Tensor:
        return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    return _whole(problem, forward, layer.parameters())


def converted_steps(problem: Problem) -> Contender:
    return _stream(problem, layers.convert(_stock_layer(problem)))


def stock_steps(problem: Problem) -> Contender:
    return _stream(problem, _stock_layer(problem))


def stock_steps_without_onednn(problem: Problem) -> Contender:
    contender = stock_steps(problem)

    def call() -> Any:
        with without_onednn():
            return contender.call()

    return replace(contender, call=call)


def without_onednn() -> AbstractContextManager[None]:
    """oneDNN rearranges an LSTM's weights in each call, which one step does not repay."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def cast_to_bfloat16(problem: Problem) -> Contender:
    """The other way to train torch.nn's layers in bfloat16: weights and state are narrow too."""
    layer = _stock_layer(problem).bfloat16()
    return _whole(problem, lambda x: layer(x.bfloat16())[0], layer.parameters())


def stock_cell(problem: Problem) -> Contender:
    """For single steps, nn.LSTMCell and its kin cost less than the layers."""
    cell = getattr(nn, f"{problem.case.cell.upper()}Cell")(*problem.case.shape[2:])
    cell.load_state_dict(problem.weights)

    def step(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = cell(x, state)
        return state[0] if isinstance(state, tuple) else state, state

    return _stream(problem, step, problem.x.unbind())


def plain_lstm(problem: Problem) -> Contender:
    """A baseline for cells that cuDNN lacks."""
    lstm = Problem(replace(problem.case, cell="lstm", boundaries=None))
    return replace(padded(lstm), is_peer=False, same_work=False)


def loop(problem: Problem) -> Contender:
    case = problem.case

    def forward(x: Tensor) -> Tensor:
        weights = {name: weight.t() for name, weight in problem.weights.items()}
        sequences, step, count = EQUATIONS[case.cell](_OPERATIONS, weights, x)
        states, outputs = (x.new_zeros(case.shape.batch, case.shape.hidden_size),) * count, []
        kept = None if problem.resets is None else (~problem.resets)[..., None].to(x.dtype).unbind()
        # Indexing by step would make the backward pass quadratic in time; unbind does not.
        for time, rows in enumerate(zip(*(sequence.unbind() for sequence in sequences), strict=True)):
            states = step(*rows, *(states if kept is None else [state * kept[time] for state in states]))
            outputs.append(states[0])
        return _without_padding(problem, torch.stack(outputs))

    return _whole(problem, forward, problem.weights.values())


def _stock_layer(problem: Problem) -> nn.Module:
    case = problem.case
    layer = getattr(nn, case.cell.upper())(*case.shape[2:], **dict(case.sizes), device=case.device)
    layer.load_state_dict(problem.layer.state_dict())
    return layer.train(problem.training)


def _without_padding(problem: Problem, y: Tensor) -> Tensor:
    return y if problem.lengths is None else y * problem.is_real()


def _by_episode(layer: nn.Module, x: Tensor, resets: Tensor) -> Tensor:
    """torch.nn knows no resets, so each episode becomes a sequence of a larger padded batch."""
    time = torch.arange(len(x), device=x.device)[:, None]
    starts = resets | (time == 0)
    episode = starts.t().flatten().cumsum(0).view(starts.t().shape).t() - 1
    position = time - (starts * time).cummax(0).values
    steps, episodes = int(position.max()) + 1, int(episode[-1, -1]) + 1
    places = (position * episodes + episode).flatten()
    spread = x.new_zeros(steps * episodes, x.shape[2]).index_copy_(0, places, x.flatten(0, 1))
    y = layer(spread.unflatten(0, (steps, episodes)))[0]
    return y.flatten(0, 1).index_select(0, places).unflatten(0, x.shape[:2])


def _whole(
    problem: Problem, forward: Callable[[Tensor], Tensor], parameters: Iterable[Tensor] = ()
) -> Contender:
    """A call on the whole sequence: inference, or forward and backward."""
    case, x, sources = problem.case, problem.x, [problem.x, *parameters]
    if not problem.training:
        return Contender(torch.inference_mode()(lambda: [forward(x)]))
    if case.precision == "bfloat16":
        forward = torch.autocast(case.device, torch.bfloat16)(forward)

    def call() -> list[Tensor]:
        y = forward(x)
        results = [y, *torch.autograd.grad(y, sources, problem.output_gradient)]
        if x.is_cuda:
            torch.cuda.synchronize()
        return results

    return Contender(call, precision=case.precision)


def _stream(problem: Problem, step: Callable[..., Any], rows: tuple[Tensor, ...] = ()) -> Contender:
    rows = rows or problem.x.split(1)

    @torch.inference_mode()
    def call() -> list[Tensor]:
        state, outputs = None, []
        for row in rows:
            y, state = step(row, state)
            outputs.append(y)
        return outputs

    return Contender(call, lambda outputs: [torch.stack(outputs).view_as(problem.output_gradient)])
