"""A3C on the swing-up of a pendulum, with worker processes."""

import gymnasium as gym
import numpy as np
import torch
import torch.multiprocessing as mp
from a3c_model import ActorCritic, SharedAdam

GAMMA, N_STEP = 0.9, 20


def work(shared, optimizer):
    env, local = gym.make("Pendulum-v1"), ActorCritic()
    state, _ = env.reset()
    for _ in range(5_000):
        local.load_state_dict(shared.state_dict())
        states, actions, rewards = [], [], []
        for _ in range(N_STEP):
            action = local(torch.tensor(state))[0].sample().numpy()
            next_state, reward, terminated, truncated, _ = env.step(action.clip(-2, 2))
            states.append(state)
            actions.append(action)
            rewards.append(reward / 8)
            state = next_state
            if terminated or truncated:
                break
        total, returns = 0.0 if terminated else local(torch.tensor(state))[1].item(), []
        for reward in reversed(rewards):
            total = reward + GAMMA * total
            returns.insert(0, total)
        if terminated or truncated:
            state, _ = env.reset()
        distribution, values = local(torch.tensor(np.array(states)))
        errors = torch.tensor(returns, dtype=torch.float32) - values[:, 0]
        advantages = errors.detach()
        log_probs = distribution.log_prob(torch.tensor(np.array(actions))).sum(-1)
        loss = errors.pow(2).mean() - (log_probs * advantages).mean()
        local.zero_grad()
        (loss - 0.005 * distribution.entropy().mean()).backward()
        for mine, theirs in zip(local.parameters(), shared.parameters(), strict=True):
            theirs.grad = mine.grad
        optimizer.step()


if __name__ == "__main__":
    model = ActorCritic().share_memory()
    arguments = model, SharedAdam(model.parameters(), 3e-4)
    workers = [mp.Process(target=work, args=arguments) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
