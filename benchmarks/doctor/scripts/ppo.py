"""PPO on a vector of CartPoles, as a plain script."""

import argparse

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()
STEPS, ENVS, GAMMA, LAM = 64, 4, 0.99, 0.95

envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode="SameStep")
actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=args.lr)


def collect(state):
    rows = []
    for _ in range(STEPS):
        obs = torch.tensor(state)
        distribution, value = Categorical(logits=actor(obs)), critic(obs)[:, 0]
        action = distribution.sample()
        state, reward, terminated, truncated, _ = envs.step(action.numpy())
        reward, done = torch.tensor(reward).float(), torch.tensor(terminated | truncated).float()
        rows.append((obs, action, distribution.log_prob(action), value, reward, done))
    return state, *map(torch.stack, zip(*rows, strict=True))


state, _ = envs.reset()
for _ in range(500):
    with torch.no_grad():
        state, obs, actions, log_probs, values, rewards, dones = collect(state)
        advantages, running = torch.zeros_like(rewards), 0
        next_value = critic(torch.tensor(state))[:, 0]
        for t in reversed(range(STEPS)):
            going = 1 - dones[t]
            delta = rewards[t] + GAMMA * going * next_value - values[t]
            advantages[t] = running = delta + GAMMA * LAM * going * running
            next_value = values[t]
        returns = advantages + values
    obs, actions, log_probs = obs.flatten(0, 1), actions.flatten(), log_probs.flatten()
    advantages, returns = advantages.flatten(), returns.flatten()
    for _ in range(4):
        for rows in torch.randperm(STEPS * ENVS).split(64):
            distribution = Categorical(logits=actor(obs[rows]))
            ratio = (distribution.log_prob(actions[rows]) - log_probs[rows]).exp()
            advantage = advantages[rows]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            value_loss = (critic(obs[rows])[:, 0] - returns[rows]).pow(2).mean()
            loss = policy_loss + 0.5 * value_loss - 0.01 * distribution.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
