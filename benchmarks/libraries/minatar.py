"""Pgx's MinAtar Breakout, and a network like that of its PPO example. Needs `pip install pgx`."""

import functools
import importlib
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import purerl
from purerl.distributions import Categorical
from purerl.networks import MLP, Conv

_START = nn.initializers.variance_scaling(0.88**2, "fan_in", "truncated_normal")  # Haiku's


class Breakout(purerl.envs.Task):
    """Three actions, each of which sticks one time in ten. Pgx has no time limit."""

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
        conv = Conv(32, 2, 2, _START)  # for each corner of the blocks in turn
        corners = (image[:, i : i + 10, j : j + 10] for i in range(2) for j in range(2))
        return MLP((64,), nn.relu, _START)(sum(nn.relu(conv(x)) for x in corners) / 4)


class Network(nn.Module):
    """An encoder that two tanh heads share. It takes a batch in pieces that fit a CPU's cache."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[Categorical, jax.Array]:
        encoder = _Encoder(parent=None)
        params = self.param("encoder", lambda key: encoder.init(key, obs)["params"])
        encode = jax.checkpoint(lambda piece: encoder.apply({"params": params}, piece))
        pieces = obs.reshape(-1, math.gcd(len(obs), 64), *obs.shape[1:])
        x = jax.lax.map(encode, pieces).reshape(len(obs), -1)
        logits, value = (
            nn.Dense(size, kernel_init=_START)(MLP((64, 64), nn.tanh, _START)(x)) for size in (3, 1)
        )
        return Categorical(logits), value[:, 0]
