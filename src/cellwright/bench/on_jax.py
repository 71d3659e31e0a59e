"""The peer in JAX: a jitted lax.scan."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from cellwright.bench.equations import EQUATIONS, Array, Arrays, Operations, Weights
from cellwright.bench.jax_loops import LOOPS, Scan
from cellwright.bench.loop_problem import LoopProblem
from cellwright.bench.machine import avx2_is_forced
from cellwright.bench.problem import Contender, Problem, Unavailable

_OPERATIONS = Operations(
    jax.nn.sigmoid,
    jnp.tanh,
    jax.nn.relu,
    lambda x, matrix, added: x @ matrix + added,
    lambda x, parts: tuple(jnp.split(x, parts, -1)),
    lambda x, gain, shift: jax.nn.standardize(x, epsilon=1e-5) * gain + shift,
)
# XLA hands some products to YNNPACK, which would use AVX-512 whatever XLA's own limit.
_AVX2 = {"xla_cpu_max_isa": "AVX2", "xla_cpu_experimental_ynn_fusion_type": ""}


def unrolled_scan(problem: Problem) -> Contender:
    """Unrolling pays only where steps are tiny."""
    return scan(problem, unroll=4)


def scan(problem: Problem, unroll: int = 1) -> Contender:
    case = problem.case
    put = partial(_put, case.device)

    def forward(x: Array, weights: Weights, is_real: Array, resets: Array) -> Array:
        sequences, step, count = EQUATIONS[case.cell](_OPERATIONS, weights, x)

        def body(states: Arrays, inputs: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
            rows, reset = inputs
            states = step(*rows, *(states if reset is None else [jnp.where(reset, 0, s) for s in states]))
            return states, states[0]

        zeros = jnp.zeros((case.shape.batch, case.shape.hidden_size))
        y = jax.lax.scan(body, (zeros,) * count, (sequences, resets), unroll=unroll)[1]
        return y if is_real is None else jnp.where(is_real, y, 0)

    def train(x: Array, weights: Weights, is_real: Array, resets: Array, output_gradient: Array) -> Any:
        y, backward = jax.vjp(lambda x, weights: forward(x, weights, is_real, resets), x, weights)
        return y, *backward(output_gradient)

    def read(result: Any) -> list[Any]:
        if not problem.training:
            return [np.array(result)]
        y, x_gradient, gradients = result
        return [np.array(y), np.array(x_gradient), *(np.array(gradients[name]).T for name in problem.weights)]

    arguments = [
        put(problem.x),
        {name: put(weight.t()) for name, weight in problem.weights.items()},
        None if problem.lengths is None else put(problem.is_real()),
        None if problem.resets is None else put(problem.resets[..., None]),
        *([put(problem.output_gradient)] if problem.training else []),
    ]
    return Contender(_jitted(train if problem.training else forward, arguments), read)


def unrolled_loop(problem: LoopProblem) -> Contender:
    return loop(problem, partial(jax.lax.scan, unroll=4))


def checkpointed_loop(problem: LoopProblem) -> Contender:
    return loop(problem, _checkpointed_scan)


def chunked_loop(problem: LoopProblem) -> Contender:
    """Saves the state once in a chunk of steps, and replays the chunk in the backward pass."""
    steps = math.gcd(problem.case.shape.steps, 8)

    def chunked_scan(step: Callable[..., Any], state: Any, inputs: Any) -> tuple[Any, Any]:
        chunks = jax.tree.map(lambda x: x.reshape(-1, steps, *x.shape[1:]), inputs)
        state, outputs = _checkpointed_scan(partial(jax.lax.scan, step), state, chunks)
        return state, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), outputs)

    return loop(problem, chunked_scan)


def _checkpointed_scan(step: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, Any]:
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), *arguments, **options)


def loop(problem: LoopProblem, scan: Scan = jax.lax.scan) -> Contender:
    put = partial(_put, problem.case.device)
    tensors = {place: put(each) for place, each in enumerate(problem.arguments) if isinstance(each, Tensor)}
    inputs = {place: tensors.pop(place) for place in problem.inputs}

    def train(inputs: dict[int, Array], weights: Weights, others: dict[int, Array], gradients: Any) -> Any:
        def forward(inputs: dict[int, Array], weights: Weights) -> Any:
            arguments = dict(enumerate(problem.arguments)) | inputs | others
            results = jax.tree.leaves(LOOPS[problem.case.cell](scan, weights, *arguments.values()))
            return [each for each in results if each.dtype == jnp.float32], results

        _, backward, results = jax.vjp(forward, inputs, weights, has_aux=True)
        of_inputs, of_weights = backward(gradients)
        return [*results, *of_inputs.values(), *(of_weights[name] for name in problem.weights)]

    weights = {name: put(weight) for name, weight in problem.weights.items()}
    call = _jitted(train, [inputs, weights, tensors, [*map(put, problem.output_gradients)]])
    return Contender(call, lambda results: [*map(np.array, results)])


def _put(device: str, tensor: Tensor) -> Array:
    try:
        first = jax.devices(device)[0]
    except RuntimeError as error:
        raise Unavailable(f"missing: this build of JAX has no {device} back end") from error
    return jax.device_put(tensor.detach().contiguous().cpu().numpy(), first)


def _jitted(function: Callable[..., Any], arguments: list[Any]) -> Callable[[], Any]:
    compiled = jax.jit(function).lower(*arguments).compile({**_AVX2} if avx2_is_forced() else None)
    return lambda: jax.block_until_ready(compiled(*arguments))
