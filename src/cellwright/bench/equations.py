"""Each cell as a careful user would write it for a loop, in terms that PyTorch and JAX share.

A function takes the weights (matrices transposed) and the whole input. It does what it can before the loop,
and returns the sequences to loop over, the step, and the number of states. The first state is the output.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Array = Any
Arrays = tuple[Array, ...]
Weights = dict[str, Array]


class Operations(NamedTuple):
    sigmoid: Callable[[Array], Array]
    tanh: Callable[[Array], Array]
    relu: Callable[[Array], Array]
    affine: Callable[[Array, Array, Array], Array]  # (x, matrix, added)
    split: Callable[[Array, int], Arrays]  # the last axis, in equal parts
    layer_norm: Callable[[Array, Array, Array], Array]  # (x, gain, shift)


class Recurrence(NamedTuple):
    sequences: Arrays
    step: Callable[..., Arrays]  # (a row of each sequence, each state) -> the new states
    states: int


def _rnn(op: Operations, w: Weights, x: Array) -> Recurrence:
    def step(a: Array, h: Array) -> Arrays:
        return (op.tanh(op.affine(h, w["weight_hh"], a)),)

    return Recurrence((op.affine(x, w["weight_ih"], w["bias_ih"] + w["bias_hh"]),), step, 1)


def _gru(op: Operations, w: Weights, x: Array) -> Recurrence:
    def step(a: Array, h: Array) -> Arrays:
        x_reset, x_keep, x_new = op.split(a, 3)
        h_reset, h_keep, h_new = op.split(op.affine(h, w["weight_hh"], w["bias_hh"]), 3)
        new = op.tanh(x_new + op.sigmoid(x_reset + h_reset) * h_new)
        return (new + op.sigmoid(x_keep + h_keep) * (h - new),)

    return Recurrence((op.affine(x, w["weight_ih"], w["bias_ih"]),), step, 1)


def _lstm(op: Operations, w: Weights, x: Array, coupled: bool = False) -> Recurrence:
    """With peepholes if there are weights for them. Coupled gates have f = 1 - i."""
    gates = "io" if coupled else "ifo"
    peepholes = op.split(w["weight_peephole"], len(gates)) if "weight_peephole" in w else ()

    def gate(name: str, total: Array, c: Array) -> Array:
        return op.sigmoid(total + peepholes[gates.index(name)] * c if peepholes else total)

    def step(a: Array, h: Array, c: Array) -> Arrays:
        i, *f, g, o = op.split(op.affine(h, w["weight_hh"], a), len(gates) + 1)
        i, g = gate("i", i, c), op.tanh(g)
        c = c + i * (g - c) if coupled else gate("f", f[0], c) * c + i * g
        return gate("o", o, c) * op.tanh(c), c

    return Recurrence((op.affine(x, w["weight_ih"], w["bias_ih"] + w["bias_hh"]),), step, 2)


def _layer_norm_lstm(op: Operations, w: Weights, x: Array) -> Recurrence:
    def step(a: Array, h: Array, c: Array) -> Arrays:
        i, f, g, o = op.split(a + op.layer_norm(h @ w["weight_hh"], w["gain_hh"], w["bias_hh"]), 4)
        c = op.sigmoid(f) * c + op.sigmoid(i) * op.tanh(g)
        return op.sigmoid(o) * op.tanh(op.layer_norm(c, w["gain_c"], w["shift_c"])), c

    return Recurrence((op.layer_norm(x @ w["weight_ih"], w["gain_ih"], w["bias_ih"]),), step, 2)


def _indrnn(op: Operations, w: Weights, x: Array) -> Recurrence:
    def step(a: Array, h: Array) -> Arrays:
        return (op.relu(a + w["weight_hh"] * h),)

    return Recurrence((op.affine(x, w["weight_ih"], w["bias_ih"]),), step, 1)


def _sru(op: Operations, w: Weights, x: Array) -> Recurrence:
    (v_f, v_r), (b_f, b_r) = op.split(w["weight_hh"], 2), op.split(w["bias_ih"], 2)
    a_f, a_r, candidate, *projected = op.split(x @ w["weight_ih"], w["weight_ih"].shape[1] // len(v_f))
    skip = (projected[0] if projected else x) * math.sqrt(3)

    def step(a_f: Array, a_r: Array, candidate: Array, skip: Array, _: Array, c: Array) -> Arrays:
        f, r = op.sigmoid(a_f + v_f * c), op.sigmoid(a_r + v_r * c)
        c = candidate + f * (c - candidate)
        return skip + r * (c - skip), c

    return Recurrence((a_f + b_f, a_r + b_r, candidate, skip), step, 2)


def _minimal_gated_unit(op: Operations, w: Weights, x: Array) -> Recurrence:
    width, names = x.shape[-1], ("gate", "candidate")
    gate, candidate = (w[f"{name}.weight"][width:] for name in names)

    def step(a_gate: Array, a_candidate: Array, h: Array) -> Arrays:
        f = op.sigmoid(op.affine(h, gate, a_gate))
        return (h + f * (op.tanh(op.affine(f * h, candidate, a_candidate)) - h),)

    return Recurrence(
        tuple(op.affine(x, w[f"{name}.weight"][:width], w[f"{name}.bias"]) for name in names), step, 1
    )


EQUATIONS: dict[str, Callable[[Operations, Weights, Array], Recurrence]] = {
    "rnn": _rnn,
    "gru": _gru,
    "lstm": _lstm,
    "peephole": _lstm,
    "cifg": partial(_lstm, coupled=True),
    "layer-norm": _layer_norm_lstm,
    "indrnn": _indrnn,
    "sru": _sru,
    "user": _minimal_gated_unit,
}
