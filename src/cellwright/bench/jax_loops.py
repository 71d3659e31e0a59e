"""The loops of `loops.py` as a careful user of JAX writes them: what is not recurrent is outside the scan.

A function takes `lax.scan`, the module's weights by name, and the module's arguments.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, log_softmax, logsumexp, relu, sigmoid, softmax, softplus
from jax.scipy.linalg import cho_solve

Scan = Callable[..., tuple[Any, Any]]
Weights = dict[str, Array]


def _linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def _gates(w: Weights, name: str, x: Array) -> Array:
    """For a name such as "lstm.{}_hh_l0"."""
    return x @ w[name.format("weight")].T + w[name.format("bias")]


def _split_input_gates(w: Weights, name: str, x: Array) -> tuple[Array, Array]:
    """For a layer that reads `x` joined to a recurrent value: the gates from `x`, and the other's matrix."""
    matrix, width = w[name.format("weight")].T, x.shape[-1]
    return x @ matrix[:width] + w[name.format("bias")], matrix[width:]


def _gru(from_input: Array, from_state: Array, h: Array) -> Array:
    x_reset, x_keep, x_new = jnp.split(from_input, 3, -1)
    h_reset, h_keep, h_new = jnp.split(from_state, 3, -1)
    new = jnp.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return new + sigmoid(x_keep + h_keep) * (h - new)


def _lstm(gates: Array, c: Array) -> tuple[Array, Array]:
    i, f, g, o = jnp.split(gates, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def _zero_matrices(q: Array) -> Array:
    return jnp.zeros((*q.shape[1:], q.shape[-1]))


def _selective_scan(scan: Scan, w: Weights, u: Array, delta: Array, b: Array, c: Array) -> Any:
    a, delta = -jnp.exp(w["log_a"]), softplus(delta)

    def step(h: Array, inputs: Any) -> Any:
        delta, scaled, b, c = inputs
        h = jnp.exp(delta[..., None] * a) * h + scaled[..., None] * b[:, None]
        return h, jnp.einsum("bdn,bn->bd", h, c)

    h, y = scan(step, jnp.zeros((len(u), *a.shape)), [x.swapaxes(0, 1) for x in (delta, delta * u, b, c)])
    return y.swapaxes(0, 1) + u * w["skip"], h


def _delta_net(scan: Scan, w: Weights, q: Array, k: Array, v: Array, beta: Array, gate: Array) -> Any:
    def step(state: Array, inputs: Any) -> Any:
        q, k, v, beta, decay = inputs
        state = state * decay[..., None, None]
        error = beta[..., None] * (v - jnp.einsum("bhvk,bhk->bhv", state, k))
        state = state + error[..., None] * k[..., None, :]
        return state, jnp.einsum("bhvk,bhk->bhv", state, q)

    return scan(step, _zero_matrices(q), (q, k, v, sigmoid(beta), sigmoid(gate)))[::-1]


def _matrix_lstm(scan: Scan, w: Weights, q: Array, k: Array, v: Array, i: Array, f: Array) -> Any:
    def step(state: Any, inputs: Any) -> Any:
        q, k, v, i, log_f = inputs
        log_f = log_f + state["m"]
        m = jnp.maximum(log_f, i)
        f, k = jnp.exp(log_f - m)[..., None], jnp.exp(i - m)[..., None] * k
        c, n = f[..., None] * state["c"] + k[..., None] * v[..., None, :], f * state["n"] + k
        scale = jnp.maximum(jnp.abs((n * q).sum(-1)), jnp.exp(-m))
        return {"c": c, "n": n, "m": m}, jnp.einsum("bhk,bhkv->bhv", q, c) / scale[..., None]

    start = {"c": _zero_matrices(q), "n": jnp.zeros_like(q[0]), "m": jnp.zeros_like(i[0])}
    return scan(step, start, (q, k, v, i, log_sigmoid(f)))[::-1]


def _rwkv(scan: Scan, w: Weights, r: Array, k: Array, v: Array, *_: Array) -> Any:
    def step(state: Array, inputs: Any) -> Any:
        r, k, v, decay = inputs
        return k[..., None] * v[..., None, :] + decay[..., None] * state, jnp.einsum(
            "bhk,bhkv->bhv", r, state
        )

    state, y = scan(step, _zero_matrices(r), (r, k, v, jnp.exp(-jnp.exp(r + k))))
    return (y + (r * w["bonus"] * k).sum(-1, keepdims=True) * v).reshape(*r.shape[:2], -1), state


def _additive_attention(scan: Scan, w: Weights, tokens: Array, memory: Array, mask: Array) -> Any:
    keys, table = _linear(w, "key", memory), w["embed.weight"]
    embedded = table.at[0].set(lax.stop_gradient(table[0]))[tokens]  # token 0 is padding
    from_tokens, matrix = _split_input_gates(w, "gru.{}_ih", embedded)

    def step(h: Array, from_token: Array) -> Any:
        scores = jnp.tanh(keys + _linear(w, "query", h)[:, None]) @ w["v"]
        context = jnp.einsum("bs,bsd->bd", softmax(jnp.where(mask, scores, -jnp.inf)), memory)
        h = _gru(from_token + context @ matrix, _gates(w, "gru.{}_hh", h), h)
        return h, h

    h, hs = scan(step, _linear(w, "start", memory.mean(1)), from_tokens)
    return _linear(w, "out", hs), h


def _dot_attention(scan: Scan, w: Weights, x: Array, memory: Array, mask: Array) -> Any:
    from_x, matrix = _split_input_gates(w, "lstm.{}_ih_l0", x)

    def step(state: Any, from_x: Array) -> Any:
        fed, (h0, c0), (h1, c1), coverage = state
        h0, c0 = _lstm(from_x + fed @ matrix + _gates(w, "lstm.{}_hh_l0", h0), c0)
        h1, c1 = _lstm(_gates(w, "lstm.{}_ih_l1", h0) + _gates(w, "lstm.{}_hh_l1", h1), c1)
        scores = jnp.einsum("bd,bsd->bs", h1, memory) / math.sqrt(x.shape[-1])
        weights = softmax(jnp.where(mask[:, 0], scores, -1e9) - coverage)
        fed = jnp.tanh(_linear(w, "mix", jnp.hstack([jnp.einsum("bs,bsd->bd", weights, memory), h1])))
        return (fed, (h0, c0), (h1, c1), coverage + weights), {"y": fed, "weights": weights[:, None]}

    zeros = jnp.zeros_like(x[0])
    start = zeros, (zeros, zeros), (zeros, zeros), jnp.zeros(memory.shape[:2])
    (fed, *layers, coverage), outputs = scan(step, start, from_x)
    return outputs, (fed, [jnp.stack(each) for each in zip(*layers, strict=True)], coverage[:, None])


def _convolution(x: Array, kernel: Array, padding: Any = "SAME") -> Array:
    """With channels last, which is XLA's own layout."""
    axes = "HW"[: x.ndim - 2]
    layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, kernel, (1,) * len(axes), padding, dimension_numbers=layout)


def _convolution_gradients(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Also with channels last. JAX's own have other layouts, which inside a loop run many times slower."""
    x, kernel = saved
    space = range(x.ndim - 2)
    of_kernel = _convolution(x.swapaxes(0, -1), jnp.moveaxis(gradient, 0, -2), [(1, 1) for _ in space])
    return _convolution(gradient, jnp.flip(kernel, space).swapaxes(-1, -2)), jnp.moveaxis(of_kernel, 0, -2)


_convolve = jax.custom_vjp(lambda x, kernel: _convolution(x, kernel))
_convolve.defvjp(lambda x, kernel: (_convolution(x, kernel), (x, kernel)), _convolution_gradients)


def _conv_lstm(scan: Scan, w: Weights, x: Array) -> Any:
    x, kernel = jnp.moveaxis(x, 2, -1), jnp.moveaxis(w["gates.weight"], (0, 1), (-1, -2))

    def step(state: Any, x: Array) -> Any:
        gates = _convolve(jnp.concatenate([x, state[0]], -1), kernel)
        i, f, o, g = jnp.split(gates + w["gates.bias"], 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    state, y = scan(step, (jnp.zeros_like(x[0]),) * 2, x)
    return jnp.moveaxis(y, -1, 2), [jnp.moveaxis(each, -1, 1) for each in state]


@jax.custom_jvp
def _spike(potential: Array) -> Array:
    return (potential > 0).astype(potential.dtype)


_spike.defjvps(lambda tangent, _, potential: tangent / (5 * jnp.abs(potential) + 1) ** 2)


def _spiking(scan: Scan, w: Weights, x: Array) -> Any:
    decay = jnp.clip(w["decay"], 0, 1)

    def step(state: Any, x: Array) -> Any:
        spikes, potential = state
        potential = decay * potential + x + _linear(w, "recurrent", spikes) - lax.stop_gradient(spikes)
        spikes = _spike(potential - 1)
        return (spikes, potential), spikes

    return scan(step, (jnp.zeros_like(x[0]),) * 2, x)[::-1]


def _greedy_decoder(scan: Scan, w: Weights, h: Array, steps: int) -> Any:
    def step(state: Any, _: None) -> Any:
        token, (h, c), done = state
        h, c = _lstm(_gates(w, "cell.{}_ih", w["embed.weight"][token]) + _gates(w, "cell.{}_hh", h), c)
        logits = _linear(w, "out", h)
        token = jnp.where(done, 0, logits.argmax(-1))
        score = jnp.take_along_axis(log_softmax(logits), token[:, None], 1)
        return (token, (h, c), done | (token == 1)), (token, score)

    return scan(step, (jnp.full(len(h), 2), (h, h), jnp.zeros(len(h), bool)), length=steps)[::-1]


def _forward_algorithm(scan: Scan, w: Weights, scores: Array) -> Any:
    def step(a: Array, x: Array) -> Any:
        a = logsumexp(a[:, :, None] + w["transitions"], 1) + x
        return a, a

    return scan(step, scores[0], scores)[::-1]


def _viterbi(scan: Scan, w: Weights, scores: Array) -> Any:
    transitions, tags = w["transitions"], jnp.arange(scores.shape[-1])

    def ahead(best: Array, x: Array) -> Any:
        paths = best[:, :, None] + transitions
        # XLA's argmax is several times slower than these two plain reductions.
        previous = jnp.where(paths == paths.max(1, keepdims=True), tags[:, None], len(tags)).min(1)
        return jnp.take_along_axis(best, previous, 1) + transitions[previous, tags] + x, previous

    def back(tag: Array, previous: Array) -> Any:
        tag = previous[jnp.arange(len(tag)), tag]
        return tag, tag

    best, pointers = scan(ahead, scores[0], scores)
    return best, scan(back, best.argmax(-1), pointers[::-1])[::-1]


def _kalman(scan: Scan, w: Weights, y: Array) -> Any:
    a, c, q, r = w["a"], w["c"], jnp.diag(jnp.exp(w["q"])), jnp.diag(jnp.exp(w["r"]))

    def step(state: Any, y: Array) -> Any:
        mean, covariance = a @ state[0], a @ state[1] @ a.T + q
        error, factor = y - c @ mean, jnp.linalg.cholesky(c @ covariance @ c.T + r)
        inverse = cho_solve((factor, True), jnp.eye(len(r)))
        gain = covariance @ c.T @ inverse
        loss = error @ inverse @ error + 2 * jnp.log(jnp.diag(factor)).sum()
        return (mean + gain @ error, covariance - gain @ c @ covariance), loss

    # Each sequence has a covariance of its own, as in the PyTorch loop.
    start = jnp.zeros((y.shape[1], len(q))), jnp.tile(jnp.eye(len(q)), (y.shape[1], 1, 1))
    return scan(jax.vmap(step), start, y)[::-1]


def _runge_kutta(scan: Scan, w: Weights, gaps: Array, start: Array) -> Any:
    def field(y: Array) -> Array:
        return _linear(w, "field.2", jnp.tanh(_linear(w, "field.0", y)))

    def step(y: Array, dt: Array) -> Any:
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))
        return y, y

    return scan(step, start, gaps)[::-1]


def _liquid(scan: Scan, w: Weights, x: Array) -> Any:
    weight, capacity = softplus(w["w"]), softplus(w["capacity"]) * 6

    def step(v: Array, x: Array) -> Any:
        for _ in range(6):
            flow = weight * sigmoid((v[..., None] - w["mu"]) * w["sigma"])
            v = (capacity * v + (flow * w["reversal"]).sum(1) + x) / (capacity + flow.sum(1) + 1e-8)
        return v, v

    return scan(step, jnp.zeros_like(x[0]), x)[::-1]


def _filter(scan: Scan, w: Weights, signal: Array) -> Any:
    def step(state: Any, x: Array) -> Any:
        xs = jnp.column_stack([x, state[0][:, :-1]])
        y = xs @ w["b"] - state[1] @ w["a"]
        return (xs, jnp.column_stack([y, state[1][:, :-1]])), y

    state, y = scan(step, tuple(jnp.zeros((len(signal), len(w[name]))) for name in "ba"), signal.T)
    return y.T, state


def _bucket(scan: Scan, w: Weights, rain: Array, warmth: Array, capacity: Array, rate: Array) -> Any:
    def step(level: Array, weather: Any) -> Any:
        rain, demand = weather
        level = level + rain - jnp.minimum(level, demand)
        spill = relu(level - capacity)
        flow = rate * (level - spill + 1e-3) ** 1.5 / 4
        return relu(level - spill - flow), flow + spill

    return scan(step, capacity / 2, (rain, relu(warmth) * 0.1))[::-1]


def _stepped_gru(scan: Scan, w: Weights, x: Array) -> Any:
    from_x, matrix = _split_input_gates(w, "gru.{}_ih_l0", x.swapaxes(0, 1))

    def step(state: Any, from_x: Array) -> Any:
        y, h0, h1 = state
        h0 = _gru(from_x + y @ matrix, _gates(w, "gru.{}_hh_l0", h0), h0)
        h1 = _gru(_gates(w, "gru.{}_ih_l1", h0), _gates(w, "gru.{}_hh_l1", h1), h1)
        y = _linear(w, "head", h1)
        return (y, h0, h1), y

    zeros = jnp.zeros_like(x[:, 0])
    (y, *h), ys = scan(step, (zeros[:, :1], zeros, zeros), from_x)
    return ys.swapaxes(0, 1), (y, jnp.stack(h))


LOOPS: dict[str, Callable[..., Any]] = {
    "selective-scan": _selective_scan,
    "delta-net": _delta_net,
    "matrix-lstm": _matrix_lstm,
    "rwkv": _rwkv,
    "additive-attention": _additive_attention,
    "dot-attention": _dot_attention,
    "conv-lstm-2d": _conv_lstm,
    "conv-lstm-1d": _conv_lstm,
    "spiking": _spiking,
    "greedy-decoder": _greedy_decoder,
    "forward-algorithm": _forward_algorithm,
    "viterbi": _viterbi,
    "kalman": _kalman,
    "runge-kutta": _runge_kutta,
    "liquid": _liquid,
    "filter": _filter,
    "bucket": _bucket,
    "stepped-gru": _stepped_gru,
}
