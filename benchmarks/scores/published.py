"""Published scores, each with the settings that its source used.

`reproduce.py` trains each agent without its task defaults, so no row depends on those defaults.
"""

import dataclasses
import functools
import importlib
import math
from typing import Any, Literal

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import purerl
from purerl.distributions import Categorical
from purerl.networks import MLP, Conv, PolicyHead, RecurrentActorCritic
from purerl.optimizers import Adam, RMSProp
from purerl.schedules import Linear, Piecewise

CLEANRL = "[CleanRL](https://docs.cleanrl.dev/rl-algorithms/overview/)"
ZOO = "[RL Zoo](https://github.com/DLR-RM/rl-baselines3-zoo/blob/master/benchmark.md)"
SIMBA = "[SimbaV2's results](https://github.com/dojeon-ai/SimbaV2/tree/master/results)"
SLM = "[SLM Lab](https://github.com/kengz/SLM-Lab/blob/master/docs/BENCHMARKS.md)"
IQN_REPOSITORY = "[IQN-and-Extensions](https://github.com/BY571/IQN-and-Extensions)"
PGX = "[Pgx](https://github.com/sotetsuk/pgx/tree/main/examples/minatar-ppo)"
_HAIKU_INIT = nn.initializers.variance_scaling(0.88**2, "fan_in", "truncated_normal")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """A published score, and the agent and task that should reproduce it.

    Attributes:
        spread: The published standard deviation, over seeds or, for RL Zoo, over episodes.
        measure: The mean of the last 100 `"training"` episodes, or a final `"evaluation"`.
        config: Further config keys of the run.
        in_sb3: The settings as Stable-Baselines3 arguments, if the source used that library.
    """

    title: str
    source: str
    score: float
    spread: float | None
    measure: Literal["training", "evaluation"]
    agent: purerl.Agent
    env: Any
    steps: int
    num_envs: int = 1
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    in_sb3: dict[str, Any] | None = None


class LSTMFirstCell(nn.Module):
    """An LSTM followed by an MLP, the order of Stable-Baselines3's recurrent policy."""

    @nn.compact
    def __call__(self, memory: Any, obs: jax.Array) -> tuple[Any, jax.Array]:
        start = nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")  # PyTorch's
        cell = nn.OptimizedLSTMCell(64, kernel_init=start, recurrent_kernel_init=start)
        memory, output = cell(memory, obs)
        return memory, MLP((64,))(output)


def lstm_first_network(spec: purerl.Spec) -> RecurrentActorCritic:
    """Return an actor-critic laid out like Stable-Baselines3's `MlpLstmPolicy`."""
    return RecurrentActorCritic(
        (MLP(()), MLP(())), (LSTMFirstCell(), LSTMFirstCell()), PolicyHead(spec)
    )


class MinAtarBreakout(purerl.envs.Task):
    """Pgx's MinAtar Breakout: three actions, sticky one time in ten. Needs `pip install pgx`."""

    spec = purerl.Spec.with_choices(3, obs_shape=(10, 10, 4), obs_dtype="bool")
    max_episode_steps = 100_000

    @functools.cached_property
    def game(self) -> Any:
        with jax.core.eval_context():  # Pgx makes arrays as it is imported
            return importlib.import_module("pgx").make("minatar-breakout")

    def start(self, key: jax.Array) -> Any:
        return self.game.init(key)

    def observe(self, state: Any) -> jax.Array:
        return state.observation

    def advance(self, state: Any, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
        state = self.game.step(state, action, key)
        return state, state.rewards[0], state.terminated


class _Encoder(nn.Module):
    """A 2×2 convolution that is averaged over 2×2 blocks, and a dense layer."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        image = jnp.pad(obs.astype(jnp.float32), ((0, 0), (0, 1), (0, 1), (0, 0)))
        conv = Conv(32, 2, 2, _HAIKU_INIT)  # for each corner of the blocks in turn
        corners = (image[:, i : i + 10, j : j + 10] for i in range(2) for j in range(2))
        return MLP((64,), nn.relu, _HAIKU_INIT)(sum(nn.relu(conv(x)) for x in corners) / 4)


class MinAtarNetwork(nn.Module):
    """The network of Pgx's PPO example: two tanh heads on a shared encoder.

    It encodes a batch in chunks that fit a CPU's cache.
    """

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[Categorical, jax.Array]:
        encoder = _Encoder(parent=None)
        params = self.param("encoder", lambda key: encoder.init(key, obs)["params"])
        encode = jax.checkpoint(lambda piece: encoder.apply({"params": params}, piece))
        pieces = obs.reshape(-1, math.gcd(len(obs), 64), *obs.shape[1:])
        x = jax.lax.map(encode, pieces).reshape(len(obs), -1)
        logits, value = (
            nn.Dense(size, kernel_init=_HAIKU_INIT)(MLP((64, 64), nn.tanh, _HAIKU_INIT)(x))
            for size in (3, 1)
        )
        return Categorical(logits), value[:, 0]


def _to_zero(start: float) -> Linear:
    return Linear(start, 0, over=1, unit="run")


def _positions(obs: Any) -> Any:
    return obs * np.float32([1, 0, 1, 0])


class EndsAtLimit(purerl.PQN):
    """PQN that treats a time limit as a termination, as CleanRL's PQN does."""

    def batch(self, state: Any, rollout: purerl.Rollout) -> Any:
        steps = rollout.timesteps
        steps = steps._replace(discount=steps.discount * ~steps.last)
        return super().batch(state, rollout._replace(timesteps=steps))


_cleanrl = functools.partial(Row, source=CLEANRL, measure="training")
_zoo = functools.partial(Row, source=ZOO, measure="evaluation")
# CleanRL and Pgx halve the value's squared error, and then weigh it by a half.
_ppo = functools.partial(purerl.PPO, value_clip_range=0.2, value_weight=0.25)
_ON_GYMNASIUM = {"simulator": "gymnasium", "loop": "fused"}  # the quickest for one environment
_PPO_MUJOCO = _ppo(
    learning_rate=_to_zero(3e-4),
    rollout_length=2048,
    epochs=10,
    batch_size=64,
    normalize_obs=True,
    normalize_rewards=True,
)
_CLASSIC: dict[str, Any] = {
    "widths": (120, 84),
    "batch_size": 128,
    "epsilon": Linear(1, 0.05, over=0.5, unit="run"),
}
_CLASSIC_REPLAY = _CLASSIC | {
    "learning_rate": 2.5e-4,
    "capacity": 10_000,
    "warmup": 10_000,
    "rollout_length": 10,
    "updates_per_step": 0.1,
}

ROWS = {
    "ppo-acrobot": _cleanrl(
        title="PPO on Acrobot-v1",
        score=-86.4,
        spread=1.3,
        agent=_ppo(learning_rate=_to_zero(2.5e-4), batch_size=128, entropy_weight=0.01),
        env="Acrobot-v1",
        steps=500_000,
        num_envs=4,
    ),
    "dqn-cartpole": _cleanrl(
        title="DQN on CartPole-v1",
        score=488.7,
        spread=16.1,
        agent=purerl.DQN(**_CLASSIC_REPLAY, td_loss="squared"),
        env="CartPole-v1",
        steps=500_000,
    ),
    "c51-acrobot": _cleanrl(
        title="C51 on Acrobot-v1",
        score=-87.7,
        spread=5.5,
        agent=purerl.Rainbow(
            **_CLASSIC_REPLAY,
            **dict.fromkeys(("noisy", "double_q", "dueling", "prioritized"), False),
            optimizer=Adam(eps=0.01 / 128),
            n_step=1,
            atoms=101,
            min_return=-100,
            max_return=100,
        ),
        env="Acrobot-v1",
        steps=500_000,
    ),
    "pqn-cartpole": _cleanrl(
        title="PQN on CartPole-v1",
        score=495.1,
        spread=6.9,
        agent=purerl.PQN(
            **_CLASSIC,
            learning_rate=_to_zero(2.5e-4),
            weight_init="orthogonal",
            rollout_length=128,
            epochs=4,
        ),
        env="CartPole-v1",
        steps=500_000,
        num_envs=4,
    ),
    "ppo-hopper": _cleanrl(
        title="PPO on Hopper-v4",
        score=2383,
        spread=272,
        agent=_PPO_MUJOCO,
        env="Hopper-v4",
        steps=1_000_000,
        config=_ON_GYMNASIUM,
    ),
    "ppo-halfcheetah": _cleanrl(
        title="PPO on HalfCheetah-v4",
        score=1443,
        spread=46,
        agent=_PPO_MUJOCO,
        env="HalfCheetah-v4",
        steps=1_000_000,
        config=_ON_GYMNASIUM,
    ),
    "td3-hopper": _cleanrl(
        title="TD3 on Hopper-v4",
        score=3135,
        spread=360,
        agent=purerl.TD3(capacity=1_000_000, warmup=25_000, rollout_length=2),
        env="Hopper-v4",
        steps=1_000_000,
        config=_ON_GYMNASIUM,
    ),
    "a2c-lunarlander": _zoo(
        title="A2C on LunarLander-v2",
        score=156,
        spread=80,
        agent=purerl.A2C(
            gamma=0.995,
            learning_rate=_to_zero(8.3e-4),
            entropy_weight=1e-5,
            optimizer=RMSProp(eps=1e-10),  # PyTorch adds its 1e-5 outside the root
        ),
        env="LunarLander-v2",
        steps=200_000,
        num_envs=8,
        in_sb3={
            "algorithm": "A2C",
            "gamma": 0.995,
            "learning_rate": lambda left: 8.3e-4 * left,
            "ent_coef": 1e-5,
        },
    ),
    "recurrentppo-cartpole": _zoo(
        title="Recurrent PPO on CartPole-v1 without velocities",
        score=500,
        spread=0,
        agent=purerl.RecurrentPPO(
            gamma=0.98,
            lam=0.8,
            learning_rate=_to_zero(1e-3),
            clip_range=_to_zero(0.2),
            rollout_length=32,
            epochs=20,
            network=lstm_first_network(purerl.Spec.with_choices(2, obs_shape=(4,))),
            cell="lstm",
            normalize_obs=True,
            normalize_rewards=True,
        ),
        env="CartPole-v1",
        steps=100_000,
        num_envs=8,
        in_sb3={
            "algorithm": "RecurrentPPO",
            "policy": "MlpLstmPolicy",
            "normalize": True,
            "positions": True,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
            "n_steps": 32,
            "n_epochs": 20,
            "batch_size": 256,
            "policy_kwargs": {
                "ortho_init": False,
                "activation_fn": lambda: importlib.import_module("torch").nn.ReLU(),
                "lstm_hidden_size": 64,
                "net_arch": [64],
            },
        },
        config={
            "wrappers": [
                {
                    gymnasium.wrappers.TransformObservation: {
                        "func": _positions,
                        "observation_space": None,
                    }
                }
            ]
        },
    ),
    "tqc-fetchreach": _zoo(
        title="TQC with hindsight on FetchReach",
        score=-1.66,
        spread=0.87,
        agent=purerl.TQC(
            gamma=0.95,
            learning_rate=1e-3,
            widths=(64, 64),
            num_critics=1,
            hindsight=True,
            normalize_obs=True,
        ),
        env="FetchReach-v4",
        steps=20_000,
    ),
    # SimbaV2 took these runs from CrossQ's authors, whose code has these settings.
    "sac-halfcheetah": Row(
        title="SAC on HalfCheetah-v4",
        source=SIMBA,
        score=6156,
        spread=700,
        measure="evaluation",
        agent=purerl.SAC(learning_rate=1e-3, warmup=5_000, weight_init="lecun"),
        env="HalfCheetah-v4",
        steps=100_000,
        config={"loop": "fused"},
    ),
    "crossq-pendulum": Row(
        title="CrossQ on Pendulum-v1",
        source=SLM,
        score=-145.7,  # after 300,000 steps
        spread=None,
        measure="training",
        agent=purerl.CrossQ(
            learning_rate=3e-4,
            optimizer=Adam(),
            critic_widths=(256, 256),
            renorm_warmup=5_000,
            warmup=256,
        ),
        env="Pendulum-v1",
        steps=30_000,
        num_envs=4,
    ),
    "iqn-cartpole": Row(
        title="IQN on CartPole-v0",
        source=IQN_REPOSITORY,
        score=180,  # read from its plot, which stays there from 4,000 steps to 50,000
        spread=15,
        measure="evaluation",
        agent=purerl.IQN(
            widths=(512, 512),
            learning_rate=5e-4,
            optimizer=Adam(),
            batch_size=8,
            warmup=8,
            updates_per_step=1.0,
            target_period=1,
            tau=0.01,
            acting_quantiles=8,
            epsilon=Piecewise([(0, 1), (4_875, 0.025), (60_000, 0.001)]),
            eval_epsilon=0.018,  # it evaluates with the ε of training
        ),
        env="CartPole-v0",
        steps=20_000,
    ),
    "ppo-minatar": Row(
        title="PPO on MinAtar's Breakout",
        source=PGX,
        score=50,  # read from its plot
        spread=None,
        measure="evaluation",
        agent=_ppo(
            network=MinAtarNetwork(),
            epochs=3,
            batch_size=4096,
            entropy_weight=0.01,
            eval_policy="sampled",
        ),
        env=MinAtarBreakout(),
        steps=38 * 4096 * 128,
        num_envs=4096,
    ),
}
ROWS["pqn-cartpole-limit"] = dataclasses.replace(
    ROWS["pqn-cartpole"],
    title="PQN on CartPole-v1, with its time limit as a termination",
    agent=EndsAtLimit(**dict(ROWS["pqn-cartpole"].agent.items())),
)
