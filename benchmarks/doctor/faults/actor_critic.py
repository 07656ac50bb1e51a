"""Advantage actor-critic with a Gaussian policy and n-step returns, for Pendulum in low gravity."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from purerl import check

WORKERS, LENGTH = 16, 4


def log_prob(fault: str, mean: Any, std: Any, actions: Any) -> Any:
    actions = actions.squeeze(-1) if fault == "[B] against [B, 1]" else actions
    return torch.distributions.Normal(mean, std, validate_args=False).log_prob(actions).sum(-1)


def returns(
    fault: str, rewards: Any, next_values: Any, terminated: Any, last: Any, gamma: float
) -> Any:
    """Return the discounted returns `[T, B]`, bootstrapped at the rollout's end."""
    if fault == "γⁿ everywhere, mask off by one":
        terminated = torch.cat([0 * terminated[:1], terminated[:-1]])
        last = torch.cat([0 * last[:1], last[:-1]])
    length, rows = len(rewards), []
    total, future = 0 * rewards[0], next_values[-1]
    for t in reversed(range(length)):
        total = rewards[t] + gamma * (1 - last[t]) * total
        future = (1 - terminated[t]) * torch.where(last[t] > 0, next_values[t], future)
        if fault == "γⁿ everywhere, mask off by one":
            rows.append(total + gamma**length * future)
        else:
            rows.append(total + (future := gamma * future))
    return torch.stack(rows[::-1])


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def train(
    fault: str,
    make_env: Callable[[], gymnasium.Env],
    steps: int,
    gamma: float = 0.9,
    seed: int = 0,
    rate: float = 1e-3,
    reward_scale: float = 0.1,
) -> tuple[check.Monitor, Any, list[float]]:
    """Train with a fault, and return the monitor, a state-value function and episode returns."""
    torch.manual_seed(seed)
    envs = [make_env() for _ in range(WORKERS)]
    size, bound = envs[0].observation_space.shape[0], envs[0].action_space.high[0]
    model = nn.ModuleDict({"actor": mlp(size, 1), "critic": mlp(size, 1)})
    model.spread = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    monitor = check.Monitor(optimizer=optimizer, gamma=gamma, verbose=False)

    def tensor(values: Any) -> torch.Tensor:
        return torch.as_tensor(np.array(values), dtype=torch.float32)

    def policy(obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, spread = model["actor"](obs), model.spread.expand(len(obs), 1)
        if fault == "std clamped":
            return mean.tanh(), spread.clamp(0.01, 1)
        return mean.tanh(), nn.functional.softplus(spread) + 0.01

    obs = [env.reset(seed=100 * seed + i)[0] for i, env in enumerate(envs)]
    scores, finished = np.zeros(WORKERS), []
    for _ in range(steps // (WORKERS * LENGTH)):
        rows = []
        for _ in range(LENGTH):
            with torch.no_grad():
                actions = torch.normal(*policy(tensor(obs)))
            clipped = actions.clamp(-1, 1)
            results = [env.step(bound * a) for env, a in zip(envs, clipped.numpy(), strict=True)]
            next_obs, rewards, terminated, truncated = (
                np.array(x) for x in list(zip(*results, strict=True))[:4]
            )
            last = terminated | truncated
            terminated = last if fault == "time limit as termination" else terminated
            monitor.step(obs, reward_scale * rewards, next_obs, terminated, last)
            stored = clipped if fault == "log-probability of the clipped action" else actions
            rows.append((obs, stored.numpy(), reward_scale * rewards, next_obs, terminated, last))
            finished += (scores + rewards)[last].tolist()
            scores = np.where(last, 0, scores + rewards)
            obs = [envs[i].reset()[0] if last[i] else next_obs[i] for i in range(WORKERS)]

        seen, actions, rewards, after, terminated, last = map(tensor, zip(*rows, strict=True))
        with torch.no_grad():
            targets = returns(
                fault, rewards, model["critic"](after)[..., 0], terminated, last, gamma
            )
        values = model["critic"](seen)[..., 0]
        advantages = targets - values.detach()
        if fault == "advantages normalised over four":
            advantages = (advantages - advantages.mean(0)) / (advantages.std(0) + 1e-8)
        else:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        (mean, std), actions = policy(seen.flatten(0, 1)), actions.flatten(0, 1)
        log_probs = log_prob(fault, mean, std, actions)
        sign = 1 if fault == "policy loss sign flipped" else -1
        loss = ((targets - values) ** 2).mean() + sign * (log_probs * advantages.flatten()).mean()
        if fault != "gradients not cleared":
            optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if fault == "rate decays every update":
            optimizer.param_groups[0]["lr"] *= 0.9
        gaussian = {"mean": mean, "std": std, "actions": actions, "log_probs": log_probs}
        monitor.update(
            params=model,
            loss=loss,
            values=values.flatten(),
            targets=targets,
            advantages=advantages,
            **gaussian,
        )
    return monitor, lambda obs: model["critic"](tensor(obs)), finished


def formulas(fault: str) -> list[check.Diagnosis]:
    return [
        check.n_step_returns(
            lambda rewards, next_values, terminated, last, gamma: returns(
                fault, rewards, next_values, terminated, last, gamma
            ),
            raises=False,
        ),
        check.gaussian_log_prob(
            lambda mean, std, actions: log_prob(fault, mean, std, actions), raises=False
        ),
    ]
