"""What agents that can explore with noisy layers share (Fortunato et al., 2018)."""

from typing import ClassVar

import jax

from purerl.agents.action_values import ActionValueAgent
from purerl.agents.base import TrainState
from purerl.agents.contract import overrides
from purerl.agents.off_policy import OffPolicyAgent
from purerl.settings import NonNegative, Static
from purerl.types import Array, PyTree, Spec


class NoisyAgent(ActionValueAgent, OffPolicyAgent):
    """The base of Rainbow and IQN. A subclass gives `init`, `loss` and `_mean_returns`.

    Attributes:
        noisy: Whether the layers after the torso have noise. Without it, explore with `epsilon`.
        initial_noise: σ₀ of the noisy layers.
        eval_noise: Whether evaluation draws that noise too, as training does.
        double_q: The online network picks the next action.
        dueling: Separate streams for the state's value and the advantages.
    """

    abstract = True
    _fixed_at_start: ClassVar[tuple[str, ...]] = ("capacity", "prioritized", "initial_noise")

    noisy: bool = False
    initial_noise: Static[NonNegative] = 0.5
    eval_noise: bool = False
    double_q: bool = False
    dueling: bool = False

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Raw observations `[B, ...]` → each action's mean return `[B, A]`, without noise."""
        return self._mean_returns(state, obs)

    def explore(self, state: TrainState, obs: Array, key: Array) -> tuple[Array, PyTree]:
        """Action values `[B, A]` with a draw of noise for each environment, and no extras."""
        key = jax.random.fold_in(key, 1)  # ε has the key itself
        noisy = self._mean_returns(state, obs, key, len(obs))
        if overrides(self, "values"):  # those, with the same noise
            noisy += self.values(state, obs) - self._mean_returns(state, obs)
        return noisy, None

    def _mean_returns(self, state: TrainState, obs: Array, *noise: Array | int) -> Array:
        raise NotImplementedError

    @property
    def _evaluates_with_noise(self) -> bool:
        return self.eval_noise

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        if self.network is not None:
            return unused | dict.fromkeys(("noisy", "initial_noise", "dueling"), unused["torso"])
        return unused

    def _switches(self) -> dict[str, str]:
        return super()._switches() | dict.fromkeys(("initial_noise", "eval_noise"), "noisy")
