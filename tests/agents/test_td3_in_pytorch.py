"""TD3's rounds beside the same updates in PyTorch, on the same batches and the same noise."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import purerl
from tests.helpers import KEY

ROUNDS, ROWS = 20, 64


def tensor(array):
    return torch.tensor(np.array(array))


def in_pytorch(params):
    """The policy before its tanh, and the two critics."""
    own = params["network"]["params"]
    critics = own["critics_0"], own["critics_1"]
    networks = nn.ModuleList()
    for hidden, head in [(own["torso"], own["head"])] + [
        (c["layers"], c["value"]) for c in critics
    ]:
        layers = []
        for dense in (hidden["Dense_0"], hidden["Dense_1"], head):
            linear = nn.Linear(*dense["kernel"].shape)
            linear.load_state_dict(
                {"weight": tensor(dense["kernel"].T), "bias": tensor(dense["bias"])}
            )
            layers += [linear, nn.ReLU()]
        networks.append(nn.Sequential(*layers[:-1]))
    return networks


def gradient_step(networks, targets, optimizers, batch, noise, policy_is_due):
    obs, action, reward, discount, next_obs = map(tensor, batch[:5])
    with torch.no_grad():
        smoothed = targets[0](next_obs).tanh() + (0.2 * tensor(noise)).clamp(-0.5, 0.5)
        later = torch.cat([next_obs, smoothed.clamp(-1, 1)], 1)
        target = reward + discount * torch.minimum(targets[1](later), targets[2](later))[:, 0]
    networks.zero_grad()
    if policy_is_due:
        (-networks[1](torch.cat([obs, networks[0](obs).tanh()], 1)).mean()).backward()
        networks[1].zero_grad()
    for critic in networks[1:]:
        nn.functional.mse_loss(critic(torch.cat([obs, action], 1))[:, 0], target).backward()
    for optimizer in optimizers[: 1 + policy_is_due]:
        optimizer.step()


def distance(one, other):
    vectors = (nn.utils.parameters_to_vector(each.parameters()) for each in (one, other))
    return torch.dist(*vectors).item()


@pytest.mark.long
def test_the_networks_and_their_targets_move_as_in_pytorch():
    agent = purerl.TD3(
        widths=(64, 64), batch_size=ROWS, capacity=1000, warmup=200, rollout_length=2
    ).without_task_defaults()
    learn, sample = jax.jit(agent.learn), jax.jit(agent.sample)
    with purerl.envs.make("Hopper-v4", 1) as env:
        trainer = purerl.Trainer(agent, env, lag=0)
        state = trainer.init(KEY)
        first, networks, targets = (in_pytorch(state.train.params) for _ in range(3))
        optimizers = [torch.optim.Adam(x.parameters(), 3e-4) for x in (networks[1:], networks[0])]
        for key in jax.random.split(KEY, agent.warmup // 2 + ROUNDS):
            state, rollout = trainer.collect(state)
            train, replay, _ = learn(state.train, state.replay, rollout, key)
            for target, online in zip(targets.parameters(), networks.parameters(), strict=True):
                target.data.lerp_(online.data, 0.005)
            for i, update in enumerate(range(state.train.updates, train.updates)):
                batch = sample(train, replay, jax.random.fold_in(key, i))
                noise = jax.random.normal(train.replace(updates=update).noise_key(), (ROWS, 3))
                gradient_step(networks, targets, optimizers, batch, noise, update % 2 == 0)
            state = state.replace(train=train, replay=replay)
    assert train.updates == 2 * ROUNDS
    for theirs, params in ((networks, train.params), (targets, train.target_params)):
        for start, their, our in zip(first, theirs, in_pytorch(params), strict=True):
            assert distance(our, their) < 0.01 * distance(start, their)
