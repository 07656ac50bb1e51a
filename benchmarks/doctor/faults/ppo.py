"""PPO with GAE, for CartPole. It can log to TensorBoard under CleanRL's tags."""

from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from purerl import check

from .actor_critic import mlp

LENGTH, EPOCHS, BATCH = 256, 8, 128


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    last: Any,
    gamma: float,
    lam: float,
) -> Any:
    errors, rows = rewards + gamma * (1 - terminated) * next_values - values, [0.0]
    for error, ended in zip(errors.flip(0), last.flip(0), strict=True):
        rows.append(error + gamma * lam * (1 - ended) * rows[-1])
    return torch.stack(rows[:0:-1])


def policy_loss(fault: str, log_probs: Any, old_log_probs: Any, advantages: Any) -> Any:
    ratio = (log_probs - old_log_probs).exp()
    clipped = ratio.clamp(0.8, 1.2) * (1 if fault == "bare clipped term" else advantages)
    return -torch.minimum(ratio * advantages, clipped).mean()


def train(
    fault: str,
    env: gymnasium.Env,
    steps: int,
    gamma: float = 0.98,
    seed: int = 0,
    rate: float = 1e-3,
    writer: Any = None,
) -> tuple[check.Monitor, Any, list[float]]:
    """Train with a fault, and return the monitor, a state-value function and episode returns."""
    torch.manual_seed(seed)
    size = env.observation_space.shape[0]
    model = nn.ModuleDict({"actor": mlp(size, env.action_space.n), "critic": mlp(size, 1)})
    optimizer = torch.optim.Adam(model.parameters(), rate)
    if fault == "critic not in the optimiser":
        optimizer = torch.optim.Adam(model["actor"].parameters(), rate)
    monitor = check.Monitor(optimizer=optimizer, gamma=gamma, verbose=False)
    log = writer.add_scalar if writer else lambda *_: None

    def tensor(values: Any) -> torch.Tensor:
        return torch.as_tensor(np.array(values), dtype=torch.float32)

    def policy(obs: torch.Tensor) -> torch.distributions.Categorical:
        if fault == "softmax twice":
            probs = model["actor"](obs).softmax(-1)
            return torch.distributions.Categorical(logits=probs, validate_args=False)
        return torch.distributions.Categorical(logits=model["actor"](obs), validate_args=False)

    first, score, returns = env.reset(seed=seed)[0], 0.0, []
    for start in range(0, steps, LENGTH):
        obs, rows = first, []
        for step in range(start, start + LENGTH):
            with torch.no_grad():
                action = int(policy(tensor(obs)).sample())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            monitor.step(obs, reward, next_obs, terminated, truncated)
            rows.append((obs, action, reward, next_obs, terminated, terminated or truncated))
            obs, score = next_obs, score + reward
            if terminated or truncated:
                log("charts/episodic_return", score, step)
                returns.append(score)
                obs, score = env.reset()[0], 0.0
        first = first if fault == "last observation not carried" else obs

        seen, actions, rewards, after, terminated, last = map(tensor, zip(*rows, strict=True))
        with torch.no_grad():
            stored = policy(seen).log_prob(actions)
            values, next_values = model["critic"](seen)[:, 0], model["critic"](after)[:, 0]
            estimates = gae(rewards, values, next_values, terminated, last, gamma, 0.8)
        for part in torch.cat([torch.randperm(LENGTH) for _ in range(EPOCHS)]).split(BATCH):
            now, value = policy(seen[part]), model["critic"](seen[part])[:, 0]
            log_probs = now.log_prob(actions[part])
            old = log_probs.detach() if fault == "old from the new network" else stored[part]
            targets = estimates[part] + (value if fault == "targets not detached" else values[part])
            advantages = (estimates[part] - estimates[part].mean()) / (estimates[part].std() + 1e-8)
            if fault == "advantages not shuffled":
                advantages = advantages[part.argsort()]
            value_loss = ((targets - value) ** 2).mean()
            loss = policy_loss(fault, log_probs, old, advantages) + 0.5 * value_loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ratio = {"probs": now.probs, "log_probs": log_probs, "old_log_probs": old}
            monitor.update(
                params=model,
                loss=loss,
                values=value,
                targets=targets,
                advantages=advantages,
                **ratio,
            )
        change = (log_probs - old).detach()
        log("losses/value_loss", value_loss.item(), step)
        log("losses/entropy", now.entropy().mean().item(), step)
        log("losses/approx_kl", (change.expm1() - change).mean().item(), step)
    return monitor, lambda obs: model["critic"](tensor(obs)), returns


def formulas(fault: str) -> list[check.Diagnosis]:
    return [
        check.gae(gae, raises=False),
        check.ppo_loss(
            lambda log_probs, old_log_probs, advantages: policy_loss(
                fault, log_probs, old_log_probs, advantages
            ),
            clip_range=0.2,
            raises=False,
        ),
    ]
