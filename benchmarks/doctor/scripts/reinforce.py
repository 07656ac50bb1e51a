"""REINFORCE on CartPole, written for the old gym."""

import gym
import torch
from torch import nn
from torch.distributions import Categorical

env = gym.make("CartPole-v0")
env.seed(0)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2), nn.Softmax(dim=-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)

for _ in range(2_000):
    state, done, log_probs, rewards = env.reset(), False, [], []
    while not done:
        env.render()
        distribution = Categorical(policy(torch.tensor(state)[None]))
        action = distribution.sample()
        state, reward, done, _ = env.step(action.item())
        log_probs.append(distribution.log_prob(action))
        rewards.append(reward)
    returns, total = [], 0
    for reward in reversed(rewards):
        total = reward + 0.99 * total
        returns.insert(0, total)
    returns = torch.tensor(returns)
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    loss = -(torch.cat(log_probs) * returns).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
