"""DQN on CartPole with n-step returns and priorities, as a plain script."""

import copy
import itertools
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

GAMMA, N_STEP, BATCH, TARGET_PERIOD, ALPHA = 0.99, 1, 32, 100, 0.6

env = gym.make("CartPole-v1")
net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
target_net = copy.deepcopy(net)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
replay, priorities, window = [], [], deque()


def store(next_state, terminated):
    total = sum(GAMMA**k * reward for k, (_, _, reward) in enumerate(window))
    replay.append((*window[0][:2], total, next_state, terminated, GAMMA ** len(window)))
    priorities.append(max(priorities[-500:], default=1.0))
    window.popleft()


def learn():
    chances = np.array(priorities) ** ALPHA
    rows = np.random.choice(len(replay), BATCH, p=chances / chances.sum())
    columns = zip(*(replay[row] for row in rows), strict=True)
    s, a, r, s2, done, discount = (torch.tensor(np.array(c), dtype=torch.float32) for c in columns)
    weights = torch.tensor((chances[rows] / chances[rows].min()) ** -0.4, dtype=torch.float32)
    q = net(s).gather(1, a.long()[:, None]).squeeze(1)
    with torch.no_grad():
        target = r + discount * (1 - done) * target_net(s2).max(1).values
    loss = (weights * (q - target) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for row, error in zip(rows, (q - target).abs().tolist(), strict=True):
        priorities[row] = error + 0.01


state, _ = env.reset()
for step in itertools.islice(itertools.count(), 50_000):
    epsilon = max(0.05, 1 - step / 2_000)
    if np.random.rand() < epsilon:
        action = env.action_space.sample()
    else:
        action = net(torch.tensor(state)).argmax().item()
    next_state, reward, terminated, truncated, _ = env.step(action)
    window.append((state, action, reward))
    if len(window) == N_STEP:
        store(next_state, terminated)
    state = next_state
    if terminated or truncated:
        while window:
            store(next_state, terminated)
        state, _ = env.reset()
    if step > 200:
        learn()
    if step % TARGET_PERIOD == 0:
        target_net.load_state_dict(net.state_dict())
