"""Cells from the literature, each written in another of the styles that researchers use."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / math.sqrt(max(shape)))


class Mogrifier(nn.Module):
    """Melis et al. (2020). A chain of dependent products, then nn.LSTMCell."""

    def __init__(self, inputs, units, rounds=3):
        super().__init__()
        sizes = [(units, inputs), (inputs, units)]
        self.rounds = nn.ModuleList(nn.Linear(*sizes[index % 2], bias=False) for index in range(rounds))
        self.lstm = nn.LSTMCell(inputs, units)
        self.state_widths = units, units

    def forward(self, x, state):
        h, c = state
        for index, linear in enumerate(self.rounds):
            if index % 2:
                h = 2 * torch.sigmoid(linear(x)) * h
            else:
                x = 2 * torch.sigmoid(linear(h)) * x
        return self.lstm(x, (h, c))


class MultiplicativeLSTM(nn.Module):
    """Krause et al. (2016). `@`, fused gates and slices."""

    def __init__(self, inputs, units):
        super().__init__()
        self.wmx, self.wmh = weight(inputs, units), weight(units, units)
        self.wx, self.wm, self.b = weight(inputs, 4 * units), weight(units, 4 * units), weight(4 * units)
        self.state_widths = units, units

    def forward(self, x, state):
        h, c = state
        n = h.size(1)
        z = x @ self.wx + ((x @ self.wmx) * (h @ self.wmh)) @ self.wm + self.b
        gates = z[:, : 3 * n].sigmoid()
        c = gates[:, :n] * c + gates[:, n : 2 * n] * z[:, -n:].tanh()
        return gates[..., 2 * n :] * c.tanh(), c


class EntityAwareLSTM(nn.Module):
    """Kratzert et al. (2019). A second input, addmm and a bias expanded to the batch."""

    def __init__(self, inputs, units):
        super().__init__()
        self.w_x, self.w_h, self.w_static = (
            weight(inputs, 3 * units),
            weight(units, 3 * units),
            weight(2, units),
        )
        self.bias, self.bias_static = weight(3 * units), weight(units)
        self.input_widths, self.state_widths = (inputs, 2), (units, units)

    def forward(self, inputs, state):
        (dynamic, static), (h, c) = inputs, state
        bias = self.bias.unsqueeze(0).expand(h.size(0), *self.bias.size())
        i = torch.sigmoid(torch.addmm(self.bias_static, static, self.w_static))
        f, o, g = (torch.addmm(bias, h, self.w_h) + torch.mm(dynamic, self.w_x)).chunk(3, 1)
        c = torch.sigmoid(f) * c + i * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class RecurrentHighway(nn.Module):
    """Zilly et al. (2017). Separate gate matrices in a loop, lerp, and dropout that is switched off."""

    def __init__(self, inputs, units, depth=3):
        super().__init__()
        self.input_h, self.input_t = (
            nn.Linear(inputs, units, bias=False),
            nn.Linear(inputs, units, bias=False),
        )
        self.h = nn.ModuleList(nn.Linear(units, units) for _ in range(depth))
        self.t = nn.ModuleList(nn.Linear(units, units) for _ in range(depth))
        self.dropout = nn.Dropout(0.3).eval()
        self.state_widths = units

    def forward(self, x, s):
        for level, (to_h, to_t) in enumerate(zip(self.h, self.t, strict=True)):
            h = torch.tanh(to_h(self.dropout(s)) + (0 if level else self.input_h(x)))
            s = torch.lerp(s, h, torch.sigmoid(to_t(s) + (0 if level else self.input_t(x))))
        return s


class ClosedFormContinuous(nn.Module):
    """Hasani et al. (2022). nn.Sequential on a concatenation, and one elapsed time for each step."""

    def __init__(self, inputs, units):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(inputs + units, 9), nn.SiLU(), nn.Linear(9, 9), nn.GELU())
        self.heads = nn.ModuleDict({name: nn.Linear(9, units) for name in ("g", "h", "rate", "offset")})
        self.input_widths, self.state_widths = (inputs, 1), units

    def forward(self, inputs, h):
        x, elapsed = inputs
        features = self.backbone(torch.cat([x, h], dim=1))
        out = {name: head(features) for name, head in self.heads.items()}
        blend = torch.sigmoid(out["rate"] * elapsed + out["offset"])
        return out["g"].tanh() * (1.0 - blend) + blend * out["h"].tanh()


class FastGRNN(nn.Module):
    """Kusupati et al. (2018). Scalar parameters and a low-rank matrix."""

    def __init__(self, inputs, units):
        super().__init__()
        self.w, self.u1, self.u2 = weight(inputs, units), weight(units, 2), weight(2, units)
        self.bias_gate, self.bias_update = weight(1, units), weight(1, units)
        self.zeta, self.nu = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.full((1, 1), -2.0))
        self.state_widths = units

    def forward(self, x, h):
        shared = torch.matmul(x, self.w) + torch.matmul(torch.matmul(h, self.u1), self.u2)
        z = torch.sigmoid(shared + self.bias_gate)
        return z * h + (self.zeta.sigmoid() * (1 - z) + self.nu.sigmoid()) * torch.tanh(
            shared + self.bias_update
        )


class Antisymmetric(nn.Module):
    """Chang et al. (2019). A matrix computed from parameters and a constant, used twice."""

    def __init__(self, inputs, units, step=0.3, damping=0.1):
        super().__init__()
        self.w, self.v = weight(units, units), nn.Linear(inputs, 2 * units)
        self.step, self.damping, self.state_widths = step, damping, units

    def forward(self, x, h):
        identity = torch.eye(h.shape[1], dtype=h.dtype, device=h.device)
        a = self.w - self.w.T - self.damping * identity
        gate, update = self.v(x).split(h.shape[1], dim=1)
        return h + self.step * torch.sigmoid(F.linear(h, a) + gate) * torch.tanh(F.linear(h, a) + update)


class CoupledOscillators(nn.Module):
    """Rusch and Mishra (2021). One product of three concatenated tensors; a state built from the other."""

    def __init__(self, inputs, units):
        super().__init__()
        self.linear = nn.Linear(inputs + 2 * units, units)
        self.state_widths = units, units

    def forward(self, x, state):
        y, z = state
        z = z + 0.2 * (torch.tanh(self.linear(torch.cat((z, x, y), 1))) - 1.3 * y - 0.7 * z)
        return y + 0.2 * z, z


class LegendreMemory(nn.Module):
    """Voelker et al. (2019). Buffers, a product of width one, and states of different widths."""

    def __init__(self, inputs, units, order=6):
        super().__init__()
        i, j = torch.meshgrid(torch.arange(order), torch.arange(order), indexing="ij")
        a = (2 * i + 1) * torch.where(i < j, -1.0, (-1.0) ** (i - j + 1)) / 40
        self.register_buffer("a", torch.eye(order) + a)
        self.register_buffer("b", (2 * i[:, :1] + 1) * (-1.0) ** i[:, :1] / 40)
        self.e_x, self.e_h, self.e_m = weight(1, inputs), weight(1, units), weight(order)
        self.w_x, self.w_h, self.w_m = weight(units, inputs), weight(units, units), weight(units, order)
        self.state_widths = units, order

    def forward(self, x, state):
        h, m = state
        u = F.linear(x, self.e_x) + F.linear(h, self.e_h) + (m @ self.e_m)[:, None]
        m = F.linear(m, self.a) + F.linear(u, self.b)
        return torch.tanh(F.linear(x, self.w_x) + F.linear(h, self.w_h) + F.linear(m, self.w_m)), m


class OrderedNeurons(nn.Module):
    """Shen et al. (2019). Softmax and a cumulative sum over units."""

    def __init__(self, inputs, units):
        super().__init__()
        self.ih, self.hh = nn.Linear(inputs, 6 * units), nn.Linear(units, 6 * units)
        self.state_widths = units, units

    def forward(self, x, state):
        h, c = state
        master_f, master_i, f, i, o, g = (self.ih(x) + self.hh(h)).view(x.shape[0], 6, -1).unbind(1)
        master_f, master_i = F.softmax(master_f, -1).cumsum(-1), 1 - F.softmax(master_i, -1).cumsum(-1)
        both = master_f * master_i
        c = (f.sigmoid() * both + master_f - both) * c + (i.sigmoid() * both + master_i - both) * g.tanh()
        return o.sigmoid() * c.tanh(), c


class GRUDecay(nn.Module):
    """Che et al. (2018). Three inputs, `where`, `clamp`, and nn.GRUCell."""

    def __init__(self, inputs, units):
        super().__init__()
        self.decay_x, self.decay_h = weight(inputs), nn.Linear(inputs, units)
        self.register_buffer("mean", torch.randn(inputs))
        self.gru = nn.GRUCell(2 * inputs, units)
        self.input_widths, self.state_widths = (inputs, inputs, inputs), (units, inputs)

    def forward(self, inputs, state):
        (x, presence, gap), (h, last) = inputs, state
        seen = presence > 0
        trust = torch.exp(-torch.clamp(self.decay_x * gap, min=0))
        filled = torch.where(seen, x, trust * last + (1 - trust) * self.mean)
        h = h * torch.exp(-F.relu(self.decay_h(gap)))
        return self.gru(torch.cat([filled, seen.to(x.dtype)], -1), h), torch.where(seen, x, last)


class LightGRU(nn.Module):
    """Ravanelli et al. (2018), with layer norm for its batch norm. In-place operations."""

    def __init__(self, inputs, units):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, 2 * units, bias=False), nn.Linear(units, 2 * units, bias=False)
        self.norm, self.relu = nn.LayerNorm(2 * units), nn.ReLU(inplace=True)
        self.state_widths = units

    def forward(self, x, h):
        n = h.shape[-1]
        total = self.u(h)
        total += self.norm(self.w(x))
        z = total[:, :n].clone().sigmoid_()
        new = self.relu(total[:, n:] * 1.0) * (1 - z)
        return new.addcmul_(z, h)


class GatedLinearRecurrence(nn.Module):
    """Griffin's RG-LRU, De et al. (2024). RMSNorm, block-diagonal gates by einsum, an unread output."""

    def __init__(self, inputs, units):
        super().__init__()
        self.norm, self.inward, self.outward = (
            nn.RMSNorm(inputs, 1e-6),
            nn.Linear(inputs, 6),
            nn.Linear(6, units),
        )
        self.blocks, self.rate = weight(2, 2, 3, 3), weight(6)
        self.state_widths = units, 6

    def forward(self, x, state):
        x = self.inward(self.norm(x))
        by_head = x.unflatten(-1, (2, 3))
        r, i = (torch.einsum("bhi,hij->bhj", by_head, w).flatten(1).sigmoid() for w in self.blocks)
        log_a = -8 * r * F.softplus(self.rate)
        h = log_a.exp() * state[1] + torch.sqrt(-torch.expm1(2 * log_a)) * i * x
        return self.outward(h), h


class PhasedLSTM(nn.Module):
    """Neil et al. (2016). A periodic gate from nested `where`, and a state that only shows it."""

    def __init__(self, inputs, units):
        super().__init__()
        self.lstm = nn.LSTMCell(inputs, units)
        self.period, self.shift = nn.Parameter(torch.rand(units) + 1), weight(units)
        self.input_widths, self.state_widths = (inputs, 1), (units, units, units)

    def forward(self, inputs, state):
        (x, time), (h, c, _) = inputs, state
        phase = torch.remainder(time - self.shift, self.period) / self.period
        k = torch.where(phase < 0.25, 4 * phase, torch.where(phase < 0.5, 2 - 4 * phase, 0.01 * phase))
        new_h, new_c = self.lstm(x, (h, c))
        return k * new_h + (1 - k) * h, k * new_c + (1 - k) * c, k


class Clockwork(nn.Module):
    """Koutnik et al. (2014). A counter of width one, a masked matrix, and assignment to slices."""

    def __init__(self, inputs, units):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, units), weight(units, units)
        self.state_widths = units, 1

    def forward(self, x, state):
        h, clock = state
        batch, units = h.shape
        candidate = torch.tanh(self.w(x) + h @ torch.tril(self.u))
        new = torch.zeros(batch, units, dtype=h.dtype, device=h.device)
        new[:, :2] = candidate[:, :2]
        new[:, 2:] = torch.where(clock.floor() % 2 == 0, candidate[:, 2:], h[:, 2:])
        return new, clock + 1


class MatrixMemory(nn.Module):
    """The delta rule of Schlag et al. (2021). A state viewed as a matrix, and bmm of varying tensors."""

    def __init__(self, inputs, units, size=3):
        super().__init__()
        self.project, self.out = nn.Linear(inputs + units, 3 * size + 1), nn.Linear(size, units)
        self.size, self.state_widths = size, (units, size * size)

    def forward(self, x, state):
        memory = state[1].view(-1, self.size, self.size)
        q, k, v, beta = self.project(torch.cat([x, state[0]], 1)).split(self.size, 1)
        k = F.normalize(F.elu(k) + 1, dim=-1)
        error = v - torch.bmm(memory, k.unsqueeze(2)).squeeze(2)
        memory = memory + (beta.sigmoid() * error)[:, :, None] * k[:, None, :]
        return self.out((memory * q.softmax(-1).unsqueeze(1)).sum(-1)), memory.reshape(x.size(0), -1)


class LeakyIntegrateAndFire(nn.Module):
    """Neftci et al. (2019). Spikes with a surrogate gradient, written with `detach`."""

    def __init__(self, inputs, units):
        super().__init__()
        self.input, self.recurrent = nn.Linear(inputs, units), nn.Linear(units, units, bias=False)
        self.leak = nn.Parameter(torch.rand(units) * 1.2)
        self.state_widths = units, units

    def forward(self, x, state):
        spikes, voltage = state
        voltage = (
            self.leak.clamp(0, 1) * voltage * (1 - spikes.detach()) + self.input(x) + self.recurrent(spikes)
        )
        smooth = torch.atan(math.pi * (voltage - 0.5)) / math.pi
        return (voltage > 0.5).type_as(x) + (smooth - smooth.detach()), voltage


class WeightNormalisedMGU(nn.Module):
    """Zhou et al. (2016). A parametrized weight, column vectors, and a hard sigmoid."""

    def __init__(self, inputs, units):
        super().__init__()
        self.gate = nn.utils.parametrizations.weight_norm(nn.Linear(inputs + units, units))
        self.candidate = weight(units, inputs + units)
        self.state_widths = units

    def forward(self, x, h):
        f = F.hardsigmoid(self.gate(torch.hstack([h, x])))
        return (1 - f) * h + f * torch.tanh(self.candidate @ torch.vstack([(f * h).t(), x.t()])).t()


PUBLISHED = [
    Mogrifier,
    MultiplicativeLSTM,
    EntityAwareLSTM,
    RecurrentHighway,
    ClosedFormContinuous,
    FastGRNN,
    Antisymmetric,
    CoupledOscillators,
    LegendreMemory,
    OrderedNeurons,
    GRUDecay,
    LightGRU,
    GatedLinearRecurrence,
    PhasedLSTM,
    Clockwork,
    MatrixMemory,
    LeakyIntegrateAndFire,
    WeightNormalisedMGU,
]
