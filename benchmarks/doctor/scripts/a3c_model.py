"""The network and the shared optimiser of `a3c.py`."""

import torch
from torch import nn
from torch.distributions import Normal


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 64), nn.ReLU())
        self.mean, self.spread, self.value = nn.Linear(64, 1), nn.Linear(64, 1), nn.Linear(64, 1)

    def forward(self, obs):
        features = self.body(obs)
        std = nn.functional.softplus(self.spread(features)) + 0.01
        return Normal(2 * torch.tanh(self.mean(features)), std), self.value(features)


class SharedAdam(torch.optim.Adam):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        for p in self.param_groups[0]["params"]:
            moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            state = moments | {"step": torch.zeros(())}
            self.state[p] = {name: value.share_memory_() for name, value in state.items()}
