"""Mamba's selective scan (Gu and Dao, 2023) learns to hold the latest digit through a run of blanks.

Each channel has a small linear state, and the input chooses how fast that state moves. The step is the
paper's recurrence as it stands.
"""

import torch
from torch import nn

import cellwright as cw

DIGITS, BLANK = 8, 8


class SelectiveScan(nn.Module):
    def __init__(self, channels=32, states=8):
        super().__init__()
        self.embed, self.out = nn.Embedding(DIGITS + 1, channels), nn.Linear(channels, DIGITS)
        self.delta, self.b_and_c = nn.Linear(channels, channels), nn.Linear(channels, 2 * states)
        self.log_rates = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(channels, 1))
        nn.init.constant_(self.delta.bias, -3)  # small steps at first, so that the state lasts

    def forward(self, tokens, scan=cw.scan):
        x, a = self.embed(tokens), -self.log_rates.exp()

        def step(inputs, h):  # h is shaped (batch, channels, states)
            x, delta, b, c = inputs
            h = torch.exp(delta[..., None] * a) * h + (delta * x)[..., None] * b[:, None]
            return (h @ c[..., None])[..., 0], h

        inputs = x, nn.functional.softplus(self.delta(x)), *self.b_and_c(x).chunk(2, -1)
        y, _ = scan(step, inputs, x.new_zeros(tokens.shape[1], *a.shape), has_output=True)
        return self.out(y)


def python_loop(step, inputs, h, **_):
    outputs = []
    for at_one_step in zip(*inputs, strict=True):
        y, h = step(at_one_step, h)
        outputs.append(y)
    return torch.stack(outputs), h


def examples(steps, count):
    """Tokens, nine in ten of them blank, and the latest digit at each step."""
    digits, is_digit = torch.randint(DIGITS, (steps, count)), torch.rand(steps, count) < 0.1
    is_digit[0] = True
    latest = (torch.arange(steps)[:, None] * is_digit).cummax(0).values
    return digits.where(is_digit, BLANK), digits.gather(0, latest)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = SelectiveScan()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        tokens, target = examples(50, 16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), target.flatten()).backward()
        optimizer.step()

    tokens, target = examples(500, 16)  # ten times as long as in training
    scores = model(tokens)
    torch.testing.assert_close(scores, model(tokens, python_loop), rtol=1e-4, atol=1e-4)
    print(f"accuracy {(scores.argmax(-1) == target).float().mean():.2f}")
