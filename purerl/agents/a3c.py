"""Asynchronous advantage actor-critic (Mnih et al., 2016, Algorithm S3) as a pure function."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purerl.agents.a2c import A2C
from purerl.agents.base import descended, valid_count
from purerl.agents.on_policy import OnPolicyState, Response
from purerl.control import flatten_time, masked_mean
from purerl.settings import Count, SettingError, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Spec


class A3CState(OnPolicyState, kw_only=True):
    """`params` are the shared parameters, and `worker_params [workers, ...]` each worker's copy."""

    copies: ClassVar[tuple[str, ...]] = ("worker_params",)

    worker_params: PyTree


class A3C(A2C):
    """Workers that push stale gradients to shared parameters, in a fixed order.

    Each worker acts with its own copy, and computes its gradient there. The gradients go through
    one optimiser, one after another, and a worker refreshes its copy only after its own push. So
    each is `workers − 1` updates stale, as with threads of equal speed, yet a seed fixes the run.
    With one worker this is `A2C`.

    Attributes:
        workers: They share the environments equally. In the paper each has one.
    """

    workers: Static[Count] = 8

    def check(self, spec: Spec, num_envs: int) -> None:
        if num_envs % self.workers:
            problem = f"should be a multiple of agent.workers, {self.workers}, not {num_envs}."
            raise SettingError("num_envs", problem)

    def init(self, key: Array, spec: Spec) -> A3CState:
        state = super().init(key, spec)
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.workers, *x.shape)), state.params)
        return A3CState(**vars(state), worker_params=copies)

    def update(self, state: A3CState, batch: PolicyBatch) -> tuple[A3CState, Metrics]:
        """A2C's step on a batch of your own, after which every worker refreshes its copy."""
        state, metrics = super().update(state, batch)
        return state.with_params(state.params), metrics

    def behavior(self, state: A3CState, obs: Array, memory: PyTree = None) -> Response:
        outputs = jax.vmap(lambda params, obs: self.policy(state.replace(params=params), obs))(
            state.worker_params, obs.reshape(self.workers, -1, *obs.shape[1:])
        )
        return *flatten_time(outputs), memory

    def improve(self, state: A3CState, batch: PolicyBatch, key: Array) -> tuple[A3CState, Metrics]:
        def by_worker(rows: Array) -> Array:
            """`[T * B, ...]` → `[workers, T * B / workers, ...]`."""
            split = rows.reshape(self.n_step, self.workers, -1, *rows.shape[1:])
            return split.swapaxes(0, 1).reshape(self.workers, -1, *rows.shape[1:])

        def push(learnt: dict[str, Any], worker: Any) -> tuple[dict[str, Any], Any]:
            new, norm = self.descend(state.replace(**learnt), *worker)
            return descended(new), (new.params, norm)

        parts = jax.tree.map(by_worker, batch)
        grads, metrics = jax.vmap(self.gradient, (0, None, 0))(state.worker_params, state, parts)
        counts = jax.vmap(valid_count)(parts)
        learnt, (copies, metrics["grad_norm"]) = jax.lax.scan(
            push, descended(state), (grads, counts)
        )
        metrics = jax.tree.map(lambda values: masked_mean(values, counts > 0), metrics)
        return state.replace(worker_params=copies, **learnt), metrics
