"""An encoder and a decoder with additive attention (Bahdanau, Cho and Bengio, 2015) learn to reverse digits.

The decoder's step closes over the encoder's memory, whose length changes from batch to batch. The same step
serves for training, where it is given the right tokens, and for decoding, where it reads its own.
"""

import torch
from torch import nn

import cellwright as cw

DIGITS, START = 10, 10


class Reverser(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(DIGITS + 1, width)
        self.encoder = cw.GRU(width, width // 2, bidirectional=True, batch_first=True)
        self.key, self.query, self.score = (
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.Linear(width, 1),
        )
        self.gru, self.out = nn.GRUCell(2 * width, width), nn.Linear(width, DIGITS)

    def encode(self, source, lengths):
        """The decoder's step for these sources, and its first state."""
        memory, final = self.encoder(self.embed(source), lengths=lengths)
        keys, padding = self.key(memory), torch.arange(source.shape[1]) >= lengths[:, None]

        def step(token, h):
            scores = self.score(torch.tanh(keys + self.query(h)[:, None]))[..., 0]
            context = scores.masked_fill(padding, -torch.inf).softmax(-1)[:, None] @ memory
            h = self.gru(torch.cat([self.embed(token), context[:, 0]], -1), h)
            return self.out(h), h

        return step, torch.cat([*final], -1)

    def forward(self, source, lengths, target, scan=cw.scan):
        step, h = self.encode(source, lengths)
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        return scan(step, previous, h, has_output=True, batch_first=True)[0]

    @torch.no_grad()
    def decode(self, source, lengths):
        step, h = self.encode(source, lengths)

        def greedy(_, state):
            scores, h = step(*state)
            return scores.argmax(-1), h

        start = torch.full_like(lengths, START)
        return cw.scan(greedy, None, (start, h), steps=source.shape[1], batch_first=True)[0]


def python_loop(step, tokens, h, **_):
    outputs = []
    for token in tokens.unbind(1):
        scores, h = step(token, h)
        outputs.append(scores)
    return torch.stack(outputs, 1), h


def examples(count, longest):
    """Sources, their lengths, their targets, and which places of those are not padding."""
    source, lengths = torch.randint(DIGITS, (count, longest)), torch.randint(2, longest + 1, (count,))
    places = lengths[:, None] - 1 - torch.arange(longest)
    return source, lengths, source.gather(1, places.clamp(min=0)), places >= 0


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Reverser()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for update in range(600):
        source, lengths, target, real = examples(64, 6 + update % 3)
        scores = model(source, lengths, target)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores[real], target[real]).backward()
        optimizer.step()
        schedule.step()

    source, lengths, target, real = examples(256, 8)
    expected = model(source, lengths, target, python_loop)
    torch.testing.assert_close(model(source, lengths, target), expected, rtol=1e-4, atol=1e-4)
    decoded = model.decode(source, lengths)
    print(source[0, : lengths[0]].tolist(), "->", decoded[0, : lengths[0]].tolist())
    print(f"accuracy {(decoded == target)[real].float().mean():.2f}")
