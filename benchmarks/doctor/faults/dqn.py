"""n-step DQN with priorities, for CartPole or for frames of Breakout."""

import collections
import copy
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from purerl import check


def n_step_rows(
    fault: str, rewards: Any, terminated: Any, truncated: Any, gamma: float, n: int
) -> list[tuple[int, int, float, float]]:
    """Return the first row, last row, reward sum and discount of each complete n-step window."""
    rows, waiting = [], collections.deque[int]()
    for t in range(len(rewards)):
        ended = terminated[t] or truncated[t]
        waiting.append(t)
        while waiting and (len(waiting) == n or (ended and fault != "tail dropped")):
            first = waiting.popleft()
            total = sum(gamma ** (k - first) * rewards[k] for k in range(first, t + 1))
            rows.append((first, t, total, gamma ** (t + 1 - first) * (1 - terminated[t])))
        if ended:
            waiting.clear()
    return rows


def td_targets(fault: str, rewards: Any, discounts: Any, next_q: Any) -> Any:
    if fault == "row 0 for all":
        rewards, discounts = rewards[0], discounts[0]
    if fault == "max over the whole batch":
        return rewards + discounts * next_q.max()
    return rewards + discounts * next_q.max(dim=1).values


def td_loss(fault: str, q: Any, targets: Any, weights: Any) -> Any:
    if fault == "weights inside the loss":
        return nn.functional.mse_loss(weights * q, targets)
    return (weights * (targets - q) ** 2).mean()


class Sampler:
    def __init__(self, fault: str, capacity: int) -> None:
        self.bakes_alpha, self.priorities = fault == "stale α", np.zeros(capacity)

    def write(self, rows: Any, priorities: Any, alpha: float) -> "Sampler":
        self.priorities[rows] = priorities**alpha if self.bakes_alpha else priorities
        return self

    def draw(self, size: int, alpha: float, beta: float) -> tuple[np.ndarray, np.ndarray]:
        mass = self.priorities[: np.count_nonzero(self.priorities)]
        mass = mass if self.bakes_alpha else mass**alpha
        rows = np.searchsorted(mass.cumsum(), np.random.uniform(0, mass.sum(), size))
        return rows, (mass[rows] / mass[rows].min()) ** -beta


def network(space: Any, actions: int) -> nn.Sequential:
    if len(space.shape) == 1:
        body = [nn.Linear(space.shape[0], 64), nn.ReLU(), nn.Linear(64, 64)]
    else:
        body = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
        body += [nn.Flatten(), nn.Linear(2592, 64)]
    return nn.Sequential(*body, nn.ReLU(), nn.Linear(64, actions))


def as_input(obs: Any) -> torch.Tensor:
    x = torch.as_tensor(np.array(obs), dtype=torch.float32)
    return x if x.ndim == 2 else x.permute(0, 3, 1, 2) / 255


def train(
    fault: str,
    env: gymnasium.Env,
    steps: int,
    gamma: float = 0.99,
    seed: int = 0,
    rate: float = 5e-4,
) -> tuple[check.Monitor, Any, list[float]]:
    """Train with a fault, and return the monitor, a Q-function and the episode returns."""
    torch.manual_seed(seed), np.random.seed(seed), env.action_space.seed(seed)
    pixels = len(env.observation_space.shape) > 1
    warmup, capacity = (50_000, 1_000_000) if pixels else (min(1_000, steps // 5), 50_000)
    if fault == "learning starts at once":
        warmup, capacity = 32, capacity // 10
    online = network(env.observation_space, env.action_space.n)
    target = copy.deepcopy(online)
    style = {"momentum": 0.95} if fault == "heavy-ball momentum" else {"centered": True}
    optimizer = torch.optim.RMSprop(online.parameters(), rate, alpha=0.95, eps=1e-5, **style)
    if fault == "NaN goes unnoticed":
        optimizer = torch.optim.SGD(online.parameters(), 0.5)
    monitor = check.Monitor(
        optimizer=optimizer, gamma=gamma, warmup=warmup, capacity=capacity, verbose=False
    )
    replay, sampler = [], Sampler(fault, min(capacity, steps))
    episode, returns, synced_at = [], [], 0

    def learn(alpha: float) -> None:
        rows, weights = sampler.draw(64, alpha, 0.6)
        obs, actions, rewards, discounts, next_obs = zip(*(replay[i] for i in rows), strict=True)
        with torch.no_grad():
            numbers = (torch.tensor(x, dtype=torch.float32) for x in (rewards, discounts))
            targets = td_targets(fault, *numbers, target(as_input(next_obs)))
        features = online[:-1](as_input(obs))
        values = online[-1](features)
        q = values[np.arange(len(rows)), list(actions)]
        loss = td_loss(fault, q, targets, torch.tensor(weights, dtype=torch.float32))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors = np.nan_to_num((targets - q).detach().abs().numpy(), posinf=1)
        sampler.write(rows, errors + 1e-3, alpha)
        monitor.update(params=online, loss=loss, values=values, targets=targets, features=features)

    obs, _ = env.reset(seed=seed)
    for step in range(1, steps + 1):
        alpha = 0.7 - 0.3 * step / steps
        epsilon = max(1 - 3 * step / steps, 0.02)
        compare = np.greater if fault == "epsilon test reversed" else np.less
        if step <= warmup or compare(np.random.random(), epsilon):
            action = int(env.action_space.sample())
        else:
            action = int(online(as_input([obs])).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if fault == "NaN goes unnoticed" and np.isnan(reward):
            raise FloatingPointError("diverged")
        if fault == "state advanced before storing":
            obs = next_obs
        monitor.step(obs, reward, next_obs, terminated, truncated)
        episode.append((obs, action, reward, terminated, truncated, next_obs))
        if not (fault == "warm-up stands still" and step <= warmup):
            obs = next_obs
        if terminated or truncated:
            seen, actions, rewards, *flags, after = zip(*episode, strict=True)
            for first, last, total, discount in n_step_rows(fault, rewards, *flags, gamma, 3):
                sampler.write(len(replay), max(sampler.priorities.max(), 1), alpha)
                replay.append((seen[first], actions[first], total, discount, after[last]))
            returns.append(sum(rewards))
            episode, (obs, _) = [], env.reset()
        if step > warmup and replay and step % 2 == 0:
            learn(alpha)
            period = min(steps // 100 + step // 50, 400)
            if step % period == 0 if fault == "sync by remainder" else step - synced_at >= period:
                target.load_state_dict(online.state_dict())
                synced_at = step
            monitor.target(target, step, period)
    return monitor, lambda obs: online(as_input(obs)), returns


def formulas(fault: str) -> list[check.Diagnosis]:
    def returns(
        rewards: Any, next_values: Any, terminated: Any, truncated: Any, gamma: float, n: int
    ) -> Any:
        rows = n_step_rows(fault, rewards, terminated, truncated, gamma, n)
        return [total + discount * next_values[last] for _, last, total, discount in rows]

    def draws(priorities: Any, old_alpha: float, alpha: float, beta: float, size: int) -> Any:
        sampler = Sampler(fault, len(priorities)).write(..., priorities, old_alpha)
        return sampler.draw(size, alpha, beta)

    return [
        check.n_step_returns(returns, raises=False),
        check.td_targets(
            lambda rewards, discounts, next_q: td_targets(fault, rewards, discounts, next_q),
            raises=False,
        ),
        check.td_loss(
            lambda q, targets, weights: td_loss(fault, q, targets, weights), raises=False
        ),
        check.sampler(draws, raises=False),
    ]
