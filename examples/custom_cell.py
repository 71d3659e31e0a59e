"""A cell of one's own: coupled oscillators (Rusch and Mishra, 2021), which remember by ringing.

Run this file to see it compiled and trained, or give it to a command: --cell custom_cell.py:Oscillators
"""

import torch
from torch import nn

import cellwright as cw


class Oscillators(nn.Module):
    def __init__(self, input_size, hidden_size, step=0.1, damping=0.5):
        super().__init__()
        self.force = nn.Linear(input_size + 2 * hidden_size, hidden_size)
        self.step, self.damping = step, damping

    def initial_state(self, batch):
        return tuple(torch.zeros(2, batch, self.force.out_features))

    def forward(self, x, state):
        position, speed = state
        force = torch.tanh(self.force(torch.cat([x, position, speed], -1)))
        speed = speed + self.step * (force - position - self.damping * speed)
        return position + self.step * speed, speed


if __name__ == "__main__":
    torch.manual_seed(0)
    layer, head = cw.Recurrent(Oscillators, 1, 32), nn.Linear(32, 1)
    print("back end:", cw.explain(layer, torch.zeros(40, 64, 1)).backend)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.01)
    for update in range(1, 301):
        x = torch.randn(40, 64, 1)
        target = x[:10].sum((0, 2)) > 0  # the sign of the first ten's sum
        answer = head(layer(x)[0][-1])[:, 0]
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(answer, target.float()).backward()
        optimizer.step()
        if update % 100 == 0:
            print(f"update {update}: accuracy {((answer > 0) == target).float().mean():.2f}")
