"""Asynchronous advantage actor-critic (Mnih et al., 2016, Algorithm S3) as a pure function."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from purerl.agents.a2c import A2C
from purerl.agents.contract import overrides
from purerl.agents.defaults import TaskDefaults
from purerl.agents.on_policy import OnPolicyState, PolicyOutput
from purerl.agents.state import changing_fields, put_obs_moments
from purerl.agents.updates import gradient_step, keep_network_state, valid_count
from purerl.jax_utils import flatten_time, keeping_types, masked_mean
from purerl.normalizers import Moments
from purerl.schedules import Linear
from purerl.settings import Count, SettingError, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Spec


class A3CState(OnPolicyState, kw_only=True):
    """A3C's train state, with shared `params` and per-worker `worker_params [workers, ...]`.

    Attributes:
        pushing: Within `learn`, the parameters of the worker whose gradient `update` applies.
    """

    copies: ClassVar[tuple[str, ...]] = ("worker_params",)

    worker_params: PyTree
    pushing: PyTree = None

    def replace_obs_moments(self, moments: Moments) -> Self:
        """Return this state with other moments for `normalize_obs`, which all workers share."""
        workers = len(jax.tree.leaves(self.worker_params)[0])
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (workers, *x.shape)), moments)
        state = super().replace_obs_moments(moments)
        return state.replace(worker_params=put_obs_moments(self.worker_params, each))


class A3C(A2C):
    """Asynchronous advantage actor-critic, with workers that apply stale gradients in turn.

    Each worker acts with its own copy, and computes its gradient there. The gradients go through
    one optimiser, one after another, and a worker refreshes its copy only after its own push. So
    each is `workers − 1` updates stale, as with threads of equal speed, yet a seed fixes the run.
    The advantages and the loss are `A2C`'s, and with one worker so is all the rest.

    Attributes:
        workers: The number of workers. They share the environments equally; in the paper each has
            one.

    Examples:
        >>> agent, spec = purerl.A3C(workers=4), purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> {len(array) for array in jax.tree.leaves(state.worker_params)}  # a copy for each worker
        {4}
    """

    workers: Static[Count] = 8

    task_defaults: ClassVar[TaskDefaults] = {
        "continuous": {
            "steps": 1_000_000,
            "num_envs": 16,
            "agent": {
                "learning_rate": Linear(3e-4, 0, over=1, unit="run"),
                "n_step": 16,
                "normalize_obs": True,
                "normalize_rewards": True,
            },
        },
        "pixels": {
            "steps": 5_000_000,
            "num_envs": 16,
            "log_every": 10_000,
            "agent": {
                "torso": "compact",
                "learning_rate": Linear(2e-4, 0, over=1, unit="run"),
                "entropy_weight": 0.01,
                "value_weight": 0.25,
                "eval_policy": "sampled",
            },
            "eval": {"final_episodes": 30},
        },
    }

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise a `SettingError` unless `num_envs` is a multiple of `workers`."""
        if num_envs % self.workers:
            problem = f"should be a multiple of agent.workers, {self.workers}, not {num_envs}."
            raise SettingError("num_envs", problem)

    def init(self, key: Array, spec: Spec) -> A3CState:
        """Return A2C's initial train state, plus a copy of the parameters for each worker."""
        state = super().init(key, spec)
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.workers, *x.shape)), state.params)
        return A3CState(**vars(state), worker_params=copies)

    def behavior(self, state: A3CState, obs: Array, memory: PyTree = None) -> PolicyOutput:
        """Return the policy and values `[B]`, computing each row with its worker's parameters."""
        outputs = jax.vmap(lambda params, obs: self.policy(state.replace(params=params), obs))(
            state.worker_params, obs.reshape(self.workers, -1, *obs.shape[1:])
        )
        return *flatten_time(outputs), memory

    def improve(self, state: A3CState, batch: PolicyBatch, key: Array) -> tuple[A3CState, Metrics]:
        """Apply each worker's gradient in turn, from its own rows of the batch `[T * B, ...]`.

        Each worker then copies the parameters that its push left. Metrics are means over workers.
        """
        one_by_one = overrides(self, "update", "descend")

        def by_worker(rows: Array) -> Array:
            """Regroup rows `[T * B, ...]` by worker, as `[workers, T * B / workers, ...]`."""
            split = rows.reshape(self.n_step, self.workers, -1, *rows.shape[1:])
            return split.swapaxes(0, 1).reshape(self.workers, -1, *rows.shape[1:])

        def gradient(copy: PyTree, part: PolicyBatch, turn: Array) -> tuple[PyTree, Metrics]:
            return self.gradient(copy, state.replace(updates=state.updates + turn), part)

        def push(fields: dict[str, Any], worker: Any) -> tuple[dict[str, Any], Any]:
            old, (part, work) = state.replace(**fields, in_learn=True), worker
            if one_by_one:
                new, metrics = self.update(old.replace(pushing=work), part)
            else:
                new, norm = self.descend(old, work[0], valid_count(part))
                metrics = {**work[1], "grad_norm": norm}
            new, metrics = keep_network_state(old, new.replace(pushing=None), metrics)
            return changing_fields(new, one_by_one), (new.params, metrics)

        parts, work = jax.tree.map(by_worker, batch), state.worker_params
        if not one_by_one:  # no gradient depends on an earlier push, so all are computed at once
            work = jax.vmap(gradient)(work, parts, jnp.arange(self.workers))
        start = changing_fields(state, one_by_one)
        fields, (copies, metrics) = jax.lax.scan(keeping_types(push), start, (parts, work))
        pushed = jax.vmap(valid_count)(parts) > 0
        metrics = jax.tree.map(lambda values: masked_mean(values, pushed), metrics)
        return state.replace(**fields | {"worker_params": copies}), metrics

    def update(self, state: A3CState, batch: PolicyBatch) -> tuple[A3CState, Metrics]:
        """Apply one worker's gradient on a batch `[N, ...]` to the shared parameters.

        Outside `learn` it takes A2C's step, and then copies the new parameters to every worker.
        Returns the new state and metrics.
        """
        new, metrics = gradient_step(self, state, batch, at=state.pushing)
        return (new.with_params(new.params) if state.pushing is None else new), metrics
