"""Reward functions for hindsight relabelling, which an environment provides as `Spec.goals`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.spaces import unpack_part
from purerl.errors import InputError
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, Array, Part, Spec

_PAIRS = 4_096


def goal_part(spec: Spec) -> Part | None:
    """Return the achieved goal's layout, or None unless the desired goal has the same one."""
    parts = {part.path: part._replace(path=()) for part in spec.parts}
    achieved = parts.get((ACHIEVED_GOAL,))
    return achieved if achieved == parts.get((DESIRED_GOAL,)) else None


@dataclasses.dataclass(frozen=True)
class Distance:
    """The Fetch reward (Plappert et al., 2018): −1 beyond `threshold` if sparse, else −distance."""

    threshold: float
    sparse: bool

    def __call__(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        distance = jnp.linalg.norm(achieved - desired, axis=-1)
        reward = -(distance > self.threshold).astype(jnp.float32) if self.sparse else -distance
        return reward, jnp.zeros(distance.shape, bool)


@dataclasses.dataclass(frozen=True)
class TaskGoals:
    """Maps a `Task`'s `compute_reward` and `compute_terminated` over batches of goals."""

    part: Part
    reward: Callable[..., Any]
    terminated: Callable[..., Any] | None

    def __call__(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        def one(*goals: Array) -> tuple[Any, Any]:
            return self.reward(*goals, {}), self.terminated and self.terminated(*goals, {})

        reward, ends = jax.vmap(one)(*self._rows(achieved, desired))
        ends = jnp.zeros(len(reward), bool) if ends is None else ends
        shape = achieved.shape[:-1]
        return reward.astype(jnp.float32).reshape(shape), ends.astype(bool).reshape(shape)

    def _rows(self, *goals: Any) -> list[Any]:
        return [unpack_part(self.part, goal.reshape(-1, goal.shape[-1])) for goal in goals]


@dataclasses.dataclass(frozen=True)
class HostGoals(TaskGoals):
    """Computes a Gymnasium environment's goal rewards in NumPy, by one callback for each batch."""

    def __call__(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(achieved.shape[:-1], t) for t in (np.float32, bool))
        return jax.pure_callback(self.now, shapes, achieved, desired, vmap_method="broadcast_all")

    def now(self, achieved: Any, desired: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards and terminations `[...]` of goals `[..., G]`, outside any program."""
        goals, shape = self._rows(np.asarray(achieved), np.asarray(desired)), achieved.shape[:-1]
        reward = _for_each(self.reward, *goals).astype(np.float32)
        ends = _for_each(self.terminated, *goals) if self.terminated else np.zeros(len(reward))
        return reward.reshape(shape), ends.astype(bool).reshape(shape)


def _for_each(function: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> Any:
    """Call a goal function on a whole batch, or on one goal at a time if that fails.

    The `info` that it passes is empty, so a `KeyError` becomes an `InputError`.
    """
    try:
        result = np.asarray(function(achieved, desired, np.full(len(achieved), {})))
        if result.shape == (len(achieved),):
            return result
    except Exception:  # an error with another cause is raised again below
        pass
    try:
        return np.array([function(*pair, {}) for pair in zip(achieved, desired, strict=True)])
    except KeyError as error:
        raise InputError(
            f"{function.__name__} reads info[{error}], but the replay buffer stores no info. Put "
            "what it needs into achieved_goal."
        ) from error


def with_goals(spec: Spec, kind: type[TaskGoals], method: Callable[[str], Any]) -> Spec:
    """Return `spec` with `goals` set, if the environment has goals and a `compute_reward`.

    `method(name)` returns the environment's method of that name, or None.
    """
    if not ((part := goal_part(spec)) and (reward := method("compute_reward"))):
        return spec
    return dataclasses.replace(spec, goals=kind(part, reward, method("compute_terminated")))


def differ(one: HostGoals, other: HostGoals, goals: np.ndarray) -> bool:
    """Return whether two functions disagree on pairs that are made from the `goals [N, G]`.

    The pairs are at all distances, from a millionth of the goals' own, to find any threshold.
    """
    random = np.random.default_rng(0)
    desired, far = goals[random.integers(len(goals), size=(2, _PAIRS))]
    between = desired + np.geomspace(1e-6, 1, _PAIRS, dtype=np.float32)[:, None] * (far - desired)
    mixed = np.where(random.random(far.shape) < random.random((_PAIRS, 1)) ** 4, far, desired)
    pairs = np.vstack([between, mixed]), np.vstack([desired, desired])
    return not np.array_equal(one.now(*pairs), other.now(*pairs), equal_nan=True)


def refuse_other_rewards(agent: Any, env: Any, values: Mapping[str, Any]) -> None:
    """Raise if `agent` relabels, and these parameters of `env` would change what a goal pays.

    The buffer does not record under which parameters a step was paid, so it cannot mix the two.
    """
    if getattr(agent, "hindsight", False) and env.spec.goals and env.core.changes_goals(values):
        raise InputError(
            f"agent.hindsight needs one reward for a goal throughout, but {dict(values)} changes "
            f"that of {env.name}, or when a goal ends an episode. Vary something else, such as "
            "how far goals start, or train each value as a run of its own, with init_from."
        )
