"""The monitor beside loops of other shapes than those of `test_known_faults`."""

import gymnasium
import numpy as np
import pytest
import torch

from purerl import InputError, check


def ids(monitor):
    return [finding.id for finding in monitor.diagnose().findings]


@pytest.mark.parametrize("cleared", [True, False])
def test_the_monitor_tells_summed_gradients_from_fresh_ones_in_plain_arrays(cleared, capsys):
    monitor, random = check.Monitor(), np.random.default_rng(0)
    params, grads = {"w": np.zeros(20)}, {"w": 0}
    for _ in range(200):
        x = random.normal(size=(8, 20))
        fresh = x.T @ (x @ params["w"] - x.sum(axis=1)) / 8
        grads = {"w": fresh + (0 if cleared else grads["w"])}
        params = {"w": params["w"] - 1e-5 * grads["w"]}
        monitor.update(params=params, grads=grads)
    assert ids(monitor) == ["gradients-not-cleared"] * (not cleared)
    assert capsys.readouterr().err.count("purerl doctor:") == (not cleared)


def test_the_monitor_takes_either_of_gymnasiums_vector_conventions():
    for mode in ("NextStep", "SameStep"):
        options = {"autoreset_mode": mode}
        envs = gymnasium.make_vec("CartPole-v1", 4, "sync", vector_kwargs=options)
        monitor, (obs, _) = check.Monitor(), envs.reset(seed=0)
        for _ in range(300):
            next_obs, *rest, _ = envs.step(envs.action_space.sample())
            monitor.step(obs, rest[0], next_obs, *rest[1:])
            obs = next_obs
        assert check.run(monitor)


@pytest.mark.parametrize("policy", ["squashed", "deterministic", "one sample"])
def test_policies_that_are_no_plain_gaussian(policy):
    monitor, generator = check.Monitor(ent_coef="auto"), torch.Generator().manual_seed(0)
    for _ in range(30):
        mean, noise = 5 * torch.randn(2, 64, 2, generator=generator)
        std, raw = torch.ones(2), mean + noise / 5
        terms = torch.distributions.Normal(mean, std).log_prob(raw)
        if policy == "squashed":
            log_probs = (terms - torch.log(1 - raw.tanh() ** 2 + 1e-6)).sum(1)
            monitor.update(mean=mean, std=std, actions=raw.tanh(), log_probs=log_probs)
        elif policy == "deterministic":
            monitor.update(mean=mean, actions=raw.clamp(-1, 1))
        else:
            monitor.update(mean=mean[0], std=std, actions=raw[0], log_probs=terms[0].sum())
    assert ids(monitor) == []


def test_a_warm_up_twin_critics_one_epoch_and_dict_observations():
    monitor, critics = check.Monitor(), [torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)]
    target, old = np.zeros(3), torch.zeros(4)
    for step in range(6000):
        monitor.step({"at": [step, 0]}, 1, {"at": [step + 1, 0]}, False)
        if step >= 1000 and step % 10 == 0:
            for critic in critics:
                for array in critic.parameters():
                    array.data += 1e-4
                monitor.update(params=critic, loss=1.0)
            monitor.update(log_probs=old, old_log_probs=old)
            target = target + (step % 100 == 0)
        monitor.target({"w": target, "scale": 1.0}, step, 100)
    assert ids(monitor) == []


def test_a_state_dict_that_never_changes():
    monitor, network = check.Monitor(verbose=False), torch.nn.Linear(3, 1)
    for _ in range(250):
        monitor.update(params=network.state_dict())
    assert ids(monitor) == ["parameters-frozen"]


def test_bad_input_is_named():
    with pytest.raises(InputError, match="loss should be a number or an array"):
        check.Monitor().update(loss={"actor": 1})
    with pytest.raises(InputError, match="Did you mean 'gamma'"):
        check.Monitor(gama=0.9)


def test_twin_critics_values_beside_a_gaussians_means_are_no_discrete_actions():
    monitor, random = check.Monitor(), np.random.default_rng(0)
    for _ in range(300):
        monitor.update(values=random.normal(size=(8, 2)))
        monitor.update(mean=0.1 * random.normal(size=(8, 3)))
    assert ids(monitor) == []


def test_a_target_period_of_zero_is_refused():
    with pytest.raises(InputError, match="period should be a positive"):
        check.Monitor().target({"w": np.zeros(1)}, 0, period=0)
