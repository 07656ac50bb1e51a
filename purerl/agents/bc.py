"""Behaviour cloning (Pomerleau, 1989): supervised learning of the logged actions."""

from typing import ClassVar

from purerl.agents.defaults import TaskDefaults
from purerl.agents.offline import LoggedBatch, OfflineAgent, task_defaults
from purerl.agents.state import TrainState
from purerl.jax_utils import masked_mean
from purerl.types import Array, Metrics, PyTree, Spec


class BC(OfflineAgent):
    """Behaviour cloning, which maximises the likelihood of the logged actions, of any kind.

    It needs no rewards and no episodes, and has no values. It also has every setting of `Agent`
    and `OfflineAgent`.

    Examples:
        >>> agent, spec = purerl.BC(widths=[8]), purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> state = agent.init(jax.random.key(0), spec)
        >>> agent.policy(state.params, spec, np.zeros((5, 4))).logits.shape
        (5, 2)
    """

    learns_from_rewards: ClassVar[bool] = False

    task_defaults: ClassVar[TaskDefaults] = task_defaults(20_000, 2e-3, 5e-4)

    def loss(self, params: PyTree, state: TrainState, batch: LoggedBatch) -> tuple[Array, Metrics]:
        """Return the mean negative log-likelihood of the batch's actions, and no metrics."""
        return -masked_mean(self.log_prob(params, state.spec, batch), batch.valid), {}

    def _unused(self, spec: Spec) -> dict[str, str]:
        return super()._unused(spec) | {"gamma": "cloning does not use rewards"}
