"""A policy with memory, trained by REINFORCE on rollouts whose episodes end at different times.

Each episode shows a cue in its first step, and rewards only the action that repeats it in its last.
Acting goes one step at a time. Learning replays the whole rollout as one kernel, with `resets`.
"""

import torch
from torch import nn
from torch.distributions import Categorical

import cellwright as cw

STEPS, WORLDS = 40, 32


class Corridors:
    """Many copies of the world. An observation is (the cue or 0, whether this is the last step)."""

    def __init__(self):
        self.cue, self.left = torch.zeros(WORLDS, dtype=torch.long), torch.zeros(WORLDS, dtype=torch.long)

    def observe(self):
        starting = self.left == 0
        self.cue = torch.where(starting, torch.randint(2, (WORLDS,)), self.cue)
        self.left = torch.where(starting, torch.randint(3, 9, (WORLDS,)), self.left) - 1
        return torch.stack([starting * (2.0 * self.cue - 1), (self.left == 0).float()], -1), starting

    def reward(self, action):
        return (self.left == 0) * torch.where(action == self.cue, 1.0, -1.0)


torch.manual_seed(0)
memory, head, worlds = cw.GRU(2, 32), nn.Linear(32, 2), Corridors()
optimizer = torch.optim.Adam([*memory.parameters(), *head.parameters()], 0.01)
state = torch.zeros(1, WORLDS, 32)

for update in range(1, 41):
    first_state, rollout = state, []
    with torch.no_grad():
        for _ in range(STEPS):
            observation, starting = worlds.observe()
            output, state = memory(observation[None], state, resets=starting[None])
            action = Categorical(logits=head(output[0])).sample()
            rollout.append((observation, starting, action, worlds.reward(action)))
    observations, resets, actions, rewards = map(torch.stack, zip(*rollout, strict=True))

    outputs, _ = memory(observations, first_state, resets=resets)
    loss = -(Categorical(logits=head(outputs)).log_prob(actions) * rewards).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if update % 10 == 0:
        print(f"update {update}: share of episodes won {(rewards > 0).sum() / (rewards != 0).sum():.2f}")
