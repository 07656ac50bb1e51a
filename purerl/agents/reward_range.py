"""The base of agents that size their value estimates by the rewards seen so far."""

from typing import Any

import jax.numpy as jnp

from purerl.agents.off_policy import OffPolicyAgent, OffPolicyState
from purerl.agents.state import unless_updated
from purerl.jax_utils import flatten_time
from purerl.normalizers import RewardRange
from purerl.settings import SettingError
from purerl.types import PyTree, Rollout, Spec


class RewardRangeState(OffPolicyState, kw_only=True):
    """A train state with running statistics of the rewards, or None if they are not needed."""

    reward_moments: RewardRange | None


class RewardRangeAgent(OffPolicyAgent):
    """An off-policy agent whose state is a `RewardRangeState`, which it keeps up to date."""

    abstract = True

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise a `SettingError` for rewards that an estimated support would have no room for."""
        super().check(spec, num_envs)
        if self._goal_rewards and self._estimates_support:
            problem = "adds rewards that the support, which follows the task's own, would clip."
            raise SettingError(f"agent.{self._goal_rewards[0]}", problem)

    @property
    def _estimates_support(self) -> bool:
        """Whether values are categorical, on returns that come from the rewards seen so far."""
        raise NotImplementedError

    def _track_if_skipped(
        self, old: Any, new: Any, replay: Any, rollout: Rollout
    ) -> tuple[Any, PyTree]:
        each = (x.reward_moments for x in (old, new, self._track(old, rollout)))
        new = new.replace(reward_moments=unless_updated(*each))
        return super()._track_if_skipped(old, new, replay, rollout)

    def _track(self, state: Any, steps: Any) -> Any:
        state = super()._track(state, steps)
        if state.reward_moments is None:
            return state
        is_rollout = isinstance(steps, Rollout)  # a batch's rewards are n-step sums
        rows = flatten_time(steps.transitions()) if is_rollout else steps
        n = 1 if is_rollout else jnp.round(self.now(self.n_step, state))
        moments = state.reward_moments.update(rows.reward, rows.valid, state.axis, n)
        return state.replace(reward_moments=moments)
