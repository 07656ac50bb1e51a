from pathlib import Path

import pytest

import purerl
from purerl import InputError
from purerl.config.resolve import resolve
from purerl.schedules import Linear
from tests.helpers import invoke

PPO = """
Pendulum-v1: &usual
  n_envs: 4
  n_timesteps: !!float 2e4
  policy: 'MlpPolicy'
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  learning_rate: lin_1e-3
  n_steps: 32
  target_kl: 0.02
  policy_kwargs: "dict(log_std_init=0, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[16], vf=[32, 32]))"
MountainCarContinuous-v0:
  <<: *usual
  use_sde: True
  env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper
"""


def config_of(algorithm, entry, env="Pendulum-v1"):
    Path(f"{algorithm}.yml").write_text(f"{env}: {entry}")
    return resolve(purerl.import_zoo(f"{algorithm}.yml", env), {})


def test_an_entry_becomes_a_config_with_stable_baselines3s_defaults():
    Path("ppo.yml").write_text(PPO)
    invoke("import", "ppo.yml", "env=Pendulum-v1", "--out", "own.yaml")
    config = resolve("own.yaml", {})
    assert (config.steps, config.num_envs) == (20_000, 4)
    wanted = {"learning_rate": Linear(1e-3, 0, over=20_000), "rollout_length": 32, "max_kl": 0.03}
    wanted |= {"widths": (16,), "critic_widths": (32, 32), "activation": "relu", "epochs": 10}
    wanted |= {"normalize_obs": True, "normalize_rewards": False, "batch_size": 64}
    wanted |= {"initial_std": 0.5, "entropy_weight": 0}  # a std of 1 between bounds of ±2
    assert {name: getattr(config.agent, name) for name in wanted} == wanted
    with pytest.raises(InputError, match="exists already"):
        invoke("import", "ppo.yml", "env=Pendulum-v1", "--out", "own.yaml")

    assert "gSDE is replaced" in invoke("import", "ppo.yml", "env=MountainCarContinuous-v0")
    assert resolve("ppo-MountainCarContinuous-v0.yaml", {}).wrappers == ("purerl.envs:TimeFeature",)


def test_periods_in_updates_and_in_calls_become_steps():
    sac = config_of("sac", "{n_envs: 2, train_freq: 8, gradient_steps: 4, tau: 0.02}").agent
    assert (sac.rollout_length, sac.updates_per_step, sac.widths) == (8, 0.25, (256, 256))
    assert (1 - sac.tau) ** 4 == pytest.approx(0.98)
    ddpg = config_of("ddpg", "{noise_type: normal, noise_std: 0.3}").agent
    assert (ddpg.num_critics, ddpg.policy_delay, ddpg.exploration_noise) == (1, 1, 0.3)
    dqn = config_of("dqn", "{n_timesteps: 1000, exploration_fraction: 0.5}", "CartPole-v1").agent
    assert dqn.epsilon == Linear(1, 0.05, over=500)
    assert (dqn.dueling, dqn.n_step, dqn.updates_per_step, dqn.warmup) == (False, 1, 0.25, 100)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{callback: my.Callback}", "callback, which has no counterpart"),
        ("{env_wrapper: rl_zoo3.wrappers.HistoryWrapper}", "HistoryWrapper has no counterpart"),
        ("""{policy_kwargs: "open('ran', 'w')"}""", "should be plain values"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(entry, message):
    with pytest.raises(InputError, match=message):
        config_of("ppo", entry)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("algorithm", "key", "meant"),
    [
        ("dqn", "learning_starts", "'agent.warmup'"),
        ("dqn", "agent.learning_starts", "'warmup'"),
        ("ppo", "agent.n_steps", "'rollout_length'"),
        ("a2c", "agent.n_steps", "'n_step'"),
        ("dqn", "agent.n_steps", "'n_step'"),
        ("ppo", "total_timesteps", "'steps'"),
        ("ppo", "agent.buffer_size", "PPO has no such setting"),
    ],
)
def test_an_error_gives_the_name_here(algorithm, key, meant):
    with pytest.raises(InputError, match=f"Stable-Baselines3's name.*{meant}"):
        resolve(algorithm, {"env": "purerl/CartPole-v1", key: 5})


def test_so_does_an_agents_class_unless_it_has_that_setting():
    with pytest.raises(InputError, match="'initial_temperature'"):
        purerl.SAC(ent_coef=0.1)

    class Own(purerl.SAC):
        abstract = True
        ent_coef: float = 0.0

    assert Own(ent_coef=0.1).ent_coef == 0.1
