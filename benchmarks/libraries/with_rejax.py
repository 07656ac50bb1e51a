"""Train a workload with Rejax, on gymnax's environments and without evaluations."""

import time
from typing import Any

import jax
import rejax

from benchmarks.libraries.workloads import Result, Workload


def run(work: Workload, seed: int) -> Result:
    """Train the workload with Rejax, and return the time and the policy."""
    start = time.perf_counter()
    algorithm = rejax.PPO.create(
        env=work.env,
        agent_kwargs={"hidden_layer_sizes": work.widths, "activation": "tanh"},
        total_timesteps=work.steps,
        eval_freq=work.steps,
        skip_initial_evaluation=True,
        num_envs=work.num_envs,
        num_steps=work.length,
        num_epochs=work.epochs,
        num_minibatches=work.round // work.batch_size,
        learning_rate=work.learning_rate,
        gamma=work.gamma,
        gae_lambda=work.lam,
        ent_coef=work.entropy_weight,
        max_grad_norm=0.5,
    ).replace(eval_callback=lambda *_: ())

    def train(key: jax.Array) -> Any:
        state = algorithm.train(key)[0]
        return state.actor_ts.params, state.critic_ts.params

    if work.seeds > 1:
        keys = jax.random.split(jax.random.PRNGKey(seed), work.seeds)
        params = jax.tree.map(lambda rows: rows[0], jax.device_get(jax.jit(jax.vmap(train))(keys)))
    else:
        params = jax.block_until_ready(jax.jit(train)(jax.random.PRNGKey(seed)))
    seconds = time.perf_counter() - start

    @jax.jit
    def act(obs: Any) -> Any:
        return algorithm.actor.apply(params[0], obs, method="_action_dist").mode()

    return Result(seconds, act, "gymnax")
