"""Soft actor-critic on Pendulum, as a plain script."""

import copy
import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

GAMMA, TAU = 0.99, 0.005


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def act(obs):
    mean, log_std = actor(obs).chunk(2, dim=-1)
    distribution = Normal(mean, log_std.clamp(-5, 2).exp())
    sample = distribution.rsample()
    squashed = torch.tanh(sample)
    log_prob = distribution.log_prob(sample) - torch.log(1 - squashed**2 + 1e-6)
    return 2 * squashed, log_prob.sum(-1, keepdim=True)


def values(pair, obs, action):
    return [each(torch.cat([obs, action], dim=1)) for each in pair]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


env = gym.make("Pendulum-v1")
actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
targets, log_alpha = copy.deepcopy(critics), torch.zeros(1, requires_grad=True)
optimizers = [
    torch.optim.Adam(p, 1e-3) for p in (actor.parameters(), critics.parameters(), [log_alpha])
]
replay, (state, _) = [], env.reset()
for step in range(30_000):
    action = act(torch.tensor(state))[0].detach().numpy()
    next_state, reward, terminated, truncated, _ = env.step(action)
    replay.append((state, action, [reward], next_state, [terminated]))
    state = env.reset()[0] if terminated or truncated else next_state
    if step < 250:
        continue
    columns = zip(*random.sample(replay, 64), strict=True)
    s, a, r, s2, done = (torch.tensor(np.array(c), dtype=torch.float32) for c in columns)
    alpha = log_alpha.exp().detach()
    with torch.no_grad():
        a2, next_log_prob = act(s2)
        soft = torch.min(*values(targets, s2, a2)) - alpha * next_log_prob
        target = r + GAMMA * (1 - done) * soft
    descend(optimizers[1], sum(functional.mse_loss(q, target) for q in values(critics, s, a)))
    fresh, log_prob = act(s)
    descend(optimizers[0], (alpha * log_prob - torch.min(*values(critics, s, fresh))).mean())
    descend(optimizers[2], -(log_alpha * (log_prob.detach() - 1)).mean())
    for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
        old.data.copy_(TAU * new.data + (1 - TAU) * old.data)
