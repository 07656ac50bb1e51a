"""Short training runs that are thrown away: to time a config, and to score it."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl.config.schema import Config
from purerl.health.data import dataset_for
from purerl.loops import LoopState, Trainer
from purerl.loops.evaluation import scores
from purerl.replay import Replay
from purerl.types import MAX_STEPS

_CALL_SECONDS = 0.2


class Speed(NamedTuple):
    """Seconds: for each step before the first update and after it, and to set up and compile."""

    warmup: float
    learning: float
    setup: float


def time_training(config: Config, seconds: float) -> Speed:
    """Train as in the middle of the config's run for about `seconds`, and return the speed.

    The warm-up of a replay buffer is timed briefly, and then skipped.
    """
    start = time.perf_counter()
    with config.make_env() as env:
        trainer = config.make_trainer(env, dataset_for(config, env))
        state = trainer.init(jax.random.key(config.seed))
        for _ in range(2):  # with a lag, the second round is the first to learn
            state = jax.block_until_ready(trainer.step(state)[0])
        setup, warmup = time.perf_counter() - start, 0.0
        if isinstance(state.replay, Replay) and (steps := getattr(config.agent, "warmup", 0)):
            state, warmup = _train(trainer, state, seconds / 4, until=steps)
            added = jnp.maximum(state.replay.added, steps)
            state = state.replace(replay=state.replay.replace(added=added))
        halfway = jnp.maximum(state.train.steps, config.steps // 2)
        state = state.replace(train=state.train.replace(steps=halfway))
        state, _ = _train(trainer, state, seconds / 4)  # until the caches are warm
        return Speed(warmup, _train(trainer, state, seconds)[1], setup)


class Score(NamedTuple):
    """The mean return of an evaluation and its standard error."""

    mean: float
    error: float


def score_training(config: Config) -> Score:
    """Train the config to its `steps`, and evaluate one episode in each environment."""
    with config.make_env() as env:
        trainer = config.make_trainer(env, dataset_for(config, env))
        state = trainer.init(jax.random.key(config.seed))
        state, _ = _train(trainer, state, np.inf, until=config.steps)
        train, key = trainer.devices.first_share(state.train), jax.random.key(config.seed + 1)
        result = scores(config.agent, train, env, key, config.num_envs)
    error = result["return_std"] / np.sqrt(config.num_envs)
    return Score(result["return_mean"], error)


def _train(
    trainer: Trainer, state: LoopState, seconds: float, until: int = MAX_STEPS
) -> tuple[LoopState, float]:
    """Train for `seconds`, or `until` a step count. Return the state and the seconds per step.

    Those are from the quicker half of the calls, since other programs can only slow a call down.
    """
    left = (until - int(jnp.max(state.train.steps))) // trainer.steps_per_round
    calls: list[tuple[int, float]] = []
    done, spent, rounds = 0, 0.0, 1
    while spent < seconds and done < left:
        rounds = min(rounds, left - done, trainer.max_rounds)
        start = time.perf_counter()
        state = jax.block_until_ready(trainer.step(state, rounds)[0])
        trainer.check(state)
        calls.append((rounds, time.perf_counter() - start))
        done, spent = done + rounds, spent + calls[-1][1]
        rounds = max(1, min(4 * rounds, int(_CALL_SECONDS * done / spent)))
    calls.sort(key=lambda call: call[1] / call[0])
    quicker = calls[: (len(calls) + 1) // 2]
    steps = trainer.steps_per_round * sum(rounds for rounds, _ in quicker)
    return state, sum(taken for _, taken in quicker) / max(steps, 1)
