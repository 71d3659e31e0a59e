"""Time loops of every kind that the compiler takes, written as people write them.

Each is a module whose `inputs` draws its arguments, and whose `forward(scan, *arguments)` runs its loop with
`cw.scan` or with `python_scan`. The default sizes are small and awkward, for tests.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Scan = Callable[..., Any]


def _parameter(*shape: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * scale)


class SelectiveScan(nn.Module):
    def __init__(self, width: int = 20, memory: int = 16) -> None:
        super().__init__()
        self.log_a, self.skip = _parameter(width, memory, scale=0.5), _parameter(width)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        width, memory = self.log_a.shape
        sizes = width, width, memory, memory
        return [torch.randn(batch, steps, size) for size in sizes]

    def forward(self, scan: Scan, u: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> Any:
        a = -self.log_a.exp()

        def step(inputs: Any, h: Tensor) -> Any:
            u, delta, b, c = inputs
            h = torch.exp(delta[..., None] * a) * h + (delta * u)[..., None] * b[:, None]
            return torch.einsum("bdn,bn->bd", h, c) + u * self.skip, h

        start = u.new_zeros(len(u), *a.shape)
        return scan(step, (u, F.softplus(delta), b, c), start, has_output=True, batch_first=True)


class WithHeads(nn.Module):
    def __init__(self, heads: int = 3, width: int = 18) -> None:
        super().__init__()
        self.heads, self.width, self.bonus = heads, width, _parameter(heads, width, scale=0.3)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        vectors = [torch.randn(steps, batch, self.heads, self.width) / self.width**0.5 for _ in range(3)]
        return [*vectors, torch.randn(steps, batch, self.heads), torch.randn(steps, batch, self.heads)]

    def start(self, q: Tensor) -> Tensor:
        return q.new_zeros(*q.shape[1:], self.width)


class DeltaNet(WithHeads):
    def forward(self, scan: Scan, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, gate: Tensor) -> Any:
        def step(inputs: Any, state: Any) -> Any:
            q, k, v, beta, decay = inputs
            state = state * decay[..., None, None]
            error = v - (state @ k[..., None]).squeeze(-1)
            state = state + beta[..., None, None] * error[..., None] * k[..., None, :]
            return (state @ q[..., None]).squeeze(-1), state

        return scan(step, (q, k, v, beta.sigmoid(), gate.sigmoid()), self.start(q), has_output=True)


class MatrixLSTM(WithHeads):
    def forward(self, scan: Scan, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor) -> Any:
        def step(x: dict[str, Tensor], state: Any) -> Any:
            log_f = F.logsigmoid(x["f"]) + state["m"]
            m = torch.maximum(log_f, x["i"])
            f, i = (log_f - m).exp()[..., None], (x["i"] - m).exp()[..., None]
            c = f[..., None] * state["c"] + i[..., None] * (x["k"][..., None] @ x["v"][..., None, :])
            n = f * state["n"] + i * x["k"]
            scale = torch.maximum((n * x["q"]).sum(-1).abs(), (-m).exp())
            return torch.einsum("bhk,bhkv->bhv", x["q"], c) / scale[..., None], {"n": n, "m": m, "c": c}

        start = {"c": self.start(q), "n": torch.zeros_like(q[0]), "m": torch.zeros_like(i[0])}
        return scan(step, {"q": q, "k": k, "v": v, "i": i, "f": f}, start, has_output=True)


class RWKV(WithHeads):
    def forward(self, scan: Scan, r: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Any:
        def step(inputs: Any, state: Any) -> Any:
            r, k, v, w = inputs
            kv = k[..., None] @ v[..., None, :]
            y = r[..., None, :] @ (self.bonus[..., None] * kv + state)
            return y.flatten(1), kv + w[..., None] * state

        return scan(step, (r, k, v, (-(r + k).exp()).exp()), self.start(r), has_output=True)


class AdditiveAttention(nn.Module):
    def __init__(self, width: int = 24, source: int = 7, words: int = 30) -> None:
        super().__init__()
        self.source, self.embed, self.out = source, nn.Embedding(words, width, 0), nn.Linear(width, words)
        self.key, self.query, self.start = (nn.Linear(width, width) for _ in range(3))
        self.v, self.gru = _parameter(width, scale=width**-0.5), nn.GRUCell(2 * width, width)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        mask = torch.arange(self.source) < torch.randint(1, self.source + 1, (batch, 1))
        tokens = torch.randint(self.embed.num_embeddings, (steps, batch))
        return [tokens, torch.randn(batch, self.source, len(self.v)), mask]

    def forward(self, scan: Scan, tokens: Tensor, memory: Tensor, mask: Tensor) -> Any:
        keys = self.key(memory)

        def step(token: Tensor, h: Tensor) -> Any:
            scores = (keys + self.query(h)[:, None]).tanh() @ self.v
            context = scores.masked_fill(~mask, -torch.inf).softmax(-1)[:, None] @ memory
            h = self.gru(torch.cat([self.embed(token), context[:, 0]], -1), h)
            return self.out(h), h

        return scan(step, tokens, self.start(memory.mean(1)), has_output=True)


class DotAttention(nn.Module):
    """Input feeding and coverage, around nn.LSTM called on one step."""

    def __init__(self, width: int = 24, source: int = 7) -> None:
        super().__init__()
        self.source, self.lstm, self.mix = source, nn.LSTM(2 * width, width, 2), nn.Linear(2 * width, width)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        width, mask = self.lstm.hidden_size, torch.rand(batch, 1, self.source) < 0.7
        mask[..., 0] = True
        return [torch.randn(steps, batch, width), torch.randn(batch, self.source, width), mask]

    def forward(self, scan: Scan, x: Tensor, memory: Tensor, mask: Tensor) -> Any:
        def step(x: Tensor, state: Any) -> Any:
            fed, hidden, coverage = state
            query, hidden = self.lstm(torch.cat([x, fed], -1)[None], hidden)
            scores = torch.bmm(query.transpose(0, 1), memory.transpose(1, 2)) / math.sqrt(x.shape[-1])
            weights = F.softmax(scores.masked_fill(mask == 0, -1e9) - coverage, -1)
            fed = torch.tanh(self.mix(torch.cat([torch.bmm(weights, memory).squeeze(1), query[0]], -1)))
            return {"y": fed, "weights": weights}, (fed, hidden, coverage + weights)

        zeros = x.new_zeros(2, *x.shape[1:])
        return scan(step, x, (zeros[0], (zeros, zeros), x.new_zeros(mask.shape)), has_output=True)


class ConvLSTM(nn.Module):
    def __init__(self, channels: int = 5, space: tuple[int, ...] = (6, 7)) -> None:
        super().__init__()
        self.shape = channels, *space
        self.gates = (nn.Conv1d, nn.Conv2d)[len(space) - 1](2 * channels, 4 * channels, 3, padding=1)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(steps, batch, *self.shape)]

    def step(self, x: Tensor, state: Any) -> Any:
        i, f, o, g = self.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def forward(self, scan: Scan, x: Tensor) -> Any:
        return scan(self.step, x, (torch.zeros_like(x[0]), torch.zeros_like(x[0])))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, potential: Tensor, slope: float) -> Any:
        ctx.save_for_backward(potential)
        ctx.slope = slope
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (potential,) = ctx.saved_tensors
        return gradient.clone() / (ctx.slope * potential.abs() + 1) ** 2, None


class Spiking(nn.Module):
    def __init__(self, width: int = 40) -> None:
        super().__init__()
        self.recurrent, self.decay = nn.Linear(width, width), nn.Parameter(torch.rand(width))

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(steps, batch, len(self.decay))]

    def forward(self, scan: Scan, x: Tensor) -> Any:
        def step(x: Tensor, state: Any) -> Any:
            spikes, potential = state
            potential = self.decay.clamp(0, 1) * potential + x + self.recurrent(spikes) - spikes.detach()
            return Spike.apply(potential - 1, 5.0), potential

        return scan(step, x, (torch.zeros_like(x[0]), torch.zeros_like(x[0])))


class GreedyDecoder(nn.Module):
    def __init__(self, width: int = 24, words: int = 50) -> None:
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(words, width),
            nn.LSTMCell(width, width),
            nn.Linear(width, words),
        )

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(batch, self.cell.hidden_size), steps]

    def forward(self, scan: Scan, h: Tensor, steps: int) -> Any:
        def step(_: None, state: Any) -> Any:
            token, hidden, done = state
            hidden = self.cell(self.embed(token), hidden)
            logits = self.out(hidden[0])
            token = logits.argmax(-1).masked_fill(done, 0)
            return (token, logits.log_softmax(-1).gather(1, token[:, None])), (
                token,
                hidden,
                done | (token == 1),
            )

        start = h.new_full((len(h),), 2, dtype=torch.int64), (h, h), h.new_zeros(len(h), dtype=torch.bool)
        return scan(step, None, start, steps=steps, has_output=True)


class ForwardAlgorithm(nn.Module):
    def __init__(self, states: int = 20) -> None:
        super().__init__()
        self.transitions = _parameter(states, states)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(steps, batch, len(self.transitions))]

    def forward(self, scan: Scan, scores: Tensor) -> Any:
        return scan(lambda x, a: (a[:, :, None] + self.transitions).logsumexp(1) + x, scores, scores[0])


class Viterbi(ForwardAlgorithm):
    def forward(self, scan: Scan, scores: Tensor) -> Any:
        def ahead(x: Tensor, best: Tensor) -> Any:
            best, previous = (best[:, :, None] + self.transitions).max(1)
            return previous, best + x

        def back(previous: Tensor, tag: Tensor) -> Any:
            return previous[torch.arange(len(tag)), tag]

        pointers, best = scan(ahead, scores, scores[0], has_output=True)
        return best, scan(back, pointers.flip(0), best.argmax(-1))


class Kalman(nn.Module):
    def __init__(self, states: int = 4, observed: int = 3) -> None:
        super().__init__()
        self.a, self.c = _parameter(states, states, scale=0.6 / states**0.5), _parameter(observed, states)
        self.q, self.r = _parameter(states, scale=0.3), _parameter(observed, scale=0.3)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(steps, batch, len(self.r))]

    def forward(self, scan: Scan, y: Tensor) -> Any:
        def step(y: Tensor, state: Any) -> Any:
            mean, covariance = state
            mean, covariance = mean @ self.a.T, self.a @ covariance @ self.a.T + self.q.exp().diag()
            error, spread = y - mean @ self.c.T, self.c @ covariance @ self.c.T + self.r.exp().diag()
            gain = covariance @ self.c.T @ torch.linalg.inv(spread)
            factor = torch.linalg.cholesky(spread)
            surprise = (error * torch.linalg.solve(spread, error[..., None])[..., 0]).sum(-1)
            loss = surprise + 2 * factor.diagonal(0, -2, -1).log().sum(-1)
            return loss, (
                mean + (gain @ error[..., None]).squeeze(-1),
                covariance - gain @ self.c @ covariance,
            )

        identity = torch.eye(len(self.q), dtype=y.dtype, device=y.device).expand(y.shape[1], -1, -1)
        return scan(step, y, (y.new_zeros(y.shape[1], len(self.q)), identity), has_output=True)


class RungeKutta(nn.Module):
    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.width = width
        self.field = nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.rand(steps, batch, 1) / 4, torch.randn(batch, self.width)]

    def forward(self, scan: Scan, gaps: Tensor, start: Tensor) -> Any:
        def step(dt: Tensor, y: Tensor) -> Any:
            k1 = self.field(y)
            k2 = self.field(y + dt / 2 * k1)
            k3 = self.field(y + dt / 2 * k2)
            return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + self.field(y + dt * k3))

        return scan(step, gaps, start)


class Liquid(nn.Module):
    def __init__(self, width: int = 18) -> None:
        super().__init__()
        self.mu, self.sigma, self.w, self.reversal = (_parameter(width, width) for _ in range(4))
        self.capacity = _parameter(width)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(steps, batch, len(self.mu))]

    def step(self, x: Tensor, v: Tensor) -> Any:
        for _ in range(6):
            flow = F.softplus(self.w) * torch.sigmoid((v[..., None] - self.mu) * self.sigma)
            capacity = F.softplus(self.capacity) * 6
            v = (capacity * v + (flow * self.reversal).sum(1) + x) / (capacity + flow.sum(1) + 1e-8)
        return v

    def forward(self, scan: Scan, x: Tensor) -> Any:
        return scan(self.step, x, torch.zeros_like(x[0]))


class Filter(nn.Module):
    """Direct form I, with shift registers."""

    def __init__(self, order: int = 4) -> None:
        super().__init__()
        self.a, self.b = _parameter(order, scale=0.15), _parameter(order + 1)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(batch, steps)]

    def forward(self, scan: Scan, signal: Tensor) -> Any:
        def step(x: Tensor, state: Any) -> Any:
            xs, ys = torch.cat([x[:, None], state[0][:, :-1]], 1), state[1].roll(1, 1)
            ys[:, 0] = y = xs @ self.b - state[1] @ self.a
            return y, [xs, ys]

        start = [signal.new_zeros(len(signal), len(each)) for each in (self.b, self.a)]
        return scan(step, signal, start, has_output=True, batch_first=True)


class Bucket(nn.Module):
    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [
            torch.rand(steps, batch),
            torch.randn(steps, batch),
            torch.rand(batch) + 0.5,
            torch.rand(batch),
        ]

    def forward(self, scan: Scan, rain: Tensor, warmth: Tensor, capacity: Tensor, rate: Tensor) -> Any:
        def step(weather: Any, level: Tensor) -> Any:
            rain, warmth = weather
            level = level + rain - torch.minimum(level, warmth.relu() * 0.1)
            spill, full = torch.zeros_like(level), level > capacity
            spill[full] = level[full] - capacity[full]
            flow = rate * (level - spill + 1e-3) ** 1.5 / 4
            return flow + spill, torch.clamp(level - spill - flow, min=0.0)

        return scan(step, (rain, warmth), capacity / 2, has_output=True)


class SteppedGRU(nn.Module):
    def __init__(self, width: int = 20) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(width + 1, width, 2, batch_first=True), nn.Linear(width, 1)

    def inputs(self, steps: int, batch: int) -> list[Any]:
        return [torch.randn(batch, steps, self.gru.hidden_size)]

    def forward(self, scan: Scan, x: Tensor) -> Any:
        def step(x: Tensor, state: Any) -> Any:
            y, h = self.gru(torch.cat([x, state[0]], -1)[:, None], state[1])
            return self.head(y[:, 0]), h

        return scan(step, x, (x.new_zeros(len(x), 1), x.new_zeros(2, len(x), x.shape[2])), batch_first=True)


LOOPS: dict[str, Callable[..., Any]] = {
    "selective-scan": SelectiveScan,
    "delta-net": DeltaNet,
    "matrix-lstm": MatrixLSTM,
    "rwkv": RWKV,
    "additive-attention": AdditiveAttention,
    "dot-attention": DotAttention,
    "conv-lstm-2d": lambda channels=5, height=6, width=7: ConvLSTM(channels, (height, width)),
    "conv-lstm-1d": lambda channels=5, length=19: ConvLSTM(channels, (length,)),
    "spiking": Spiking,
    "greedy-decoder": GreedyDecoder,
    "forward-algorithm": ForwardAlgorithm,
    "viterbi": Viterbi,
    "kalman": Kalman,
    "runge-kutta": RungeKutta,
    "liquid": Liquid,
    "filter": Filter,
    "bucket": Bucket,
    "stepped-gru": SteppedGRU,
}
