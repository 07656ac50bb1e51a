"""DQN on Breakout through ale-py, with its own preprocessing."""

import copy
import random
from collections import deque

import ale_py
import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from torch import nn

WARMUP, CAPACITY, GAMMA, TARGET_PERIOD = 2_000, 100_000, 0.99, 1_000

gym.register_envs(ale_py)
env = gym.make("ALE/Breakout-v5", obs_type="grayscale", repeat_action_probability=0)
layers = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
net = nn.Sequential(*layers, nn.Linear(2592, 128), nn.ReLU(), nn.Linear(128, 4))
target_net = copy.deepcopy(net)
optimizer = torch.optim.RMSprop(net.parameters(), 2.5e-4, alpha=0.95, eps=0.01, centered=True)
replay, frames = deque(maxlen=CAPACITY), deque(maxlen=4)


def shrink(image):
    return np.array(Image.fromarray(image).resize((84, 84), Image.Resampling.BOX))


def look(screen):
    frames.append(screen)
    return np.stack([shrink(frame) for frame in frames], axis=-1)


def begin():
    screen, _ = env.reset()
    for _ in range(random.randint(1, 30)):
        screen, *_ = env.step(0)
    frames.extend([screen] * 4)
    return look(screen)


def as_input(stacks):
    return torch.tensor(np.array(stacks)).permute(0, 3, 1, 2) / 255


state = begin()
for step in range(1_000_000):
    epsilon = max(0.1, 1 - step / 100_000)
    greedy = step >= WARMUP and random.random() > epsilon
    action = net(as_input([state])).argmax().item() if greedy else env.action_space.sample()
    screen, reward, terminated, truncated, _ = env.step(action)
    next_state = look(screen)
    replay.append((state, action, np.sign(reward), next_state, terminated))
    state = begin() if terminated or truncated else next_state
    if step >= WARMUP and step % 4 == 0:
        s, a, r, s2, done = zip(*random.sample(replay, 32), strict=True)
        q = net(as_input(s))[range(32), list(a)]
        with torch.no_grad():
            best = target_net(as_input(s2)).max(1).values
        target = torch.tensor(r).float() + GAMMA * ~torch.tensor(done) * best
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(q, target).backward()
        optimizer.step()
    if step % TARGET_PERIOD == 0:
        target_net.load_state_dict(net.state_dict())
