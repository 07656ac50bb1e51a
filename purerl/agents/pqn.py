"""PQN (Gallici et al., 2025): parallel Q(λ), with no replay buffer or target network."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from purerl import losses, masks
from purerl.agents.defaults import TaskDefaults
from purerl.agents.q_learning import ActionValueAgent
from purerl.agents.state import TrainState, seed_from
from purerl.agents.updates import run_epochs
from purerl.jax_utils import flatten_time, pick
from purerl.networks import modes
from purerl.optimizers import Muon, OptimizerFactory, RAdam
from purerl.returns import lambda_returns
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, Static
from purerl.types import Array, Metrics, PyTree, Rollout, Spec


class TargetBatch(NamedTuple):
    """Observations, actions and regression targets for their values. Each array is `[N, ...]`."""

    obs: Array
    action: Array
    target: Array
    valid: Array | None = None


class PQN(ActionValueAgent):
    """Q-learning by a few epochs of regression on each rollout's λ-returns, with LayerNorm.

    It also has every setting of `Agent` and `ActionValueAgent`.

    Attributes:
        lam: λ of Peng's Q(λ), which does not cut a return at an exploring action.
        rollout_length: Steps that each environment takes between rounds of learning.
        batch_size: The most rows in a minibatch. A rollout is split into equal ones.

    Examples:
        >>> agent, spec = purerl.PQN(lam=0.8), purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> jax.eval_shape(agent.values, state, np.zeros((5, 4))).shape
        (5, 2)
    """

    # With a lag, returns bootstrap from values that are one round old, as from a target network.
    # Refreshing them made learning on LunarLander slower.
    max_lag: ClassVar[int] = 1

    learning_rate: Scheduled[NonNegative] = 2.5e-4
    optimizer: OptimizerFactory = RAdam()
    max_grad_norm: Positive | None = 10.0
    layer_norm: bool = True
    lam: Fraction = 0.65
    rollout_length: Static[Count] = 32
    epochs: Static[Count] = 2
    batch_size: Static[Count] = 128

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": {
            "steps": 400_000,
            "num_envs": 32,
            "agent": {
                "learning_rate": Linear(2e-3, 0, over=1, unit="run"),
                "epsilon": Linear(1, 0.05, over=0.2, unit="run"),
                "lam": 0.9,
                "rollout_length": 32,
                "epochs": 4,
                "batch_size": 128,
            },
        },
        "pixels": {
            "steps": 5_000_000,
            "num_envs": 32,
            "log_every": 10_000,
            "agent": {
                "torso": "compact",
                "weight_init": "he",
                "optimizer": Muon(eps=1e-5),
                "learning_rate": Linear(8e-4, 0, over=1, unit="run"),
                "epsilon": Linear(1, 0.01, over=0.05, unit="run"),
                "eval_epsilon": 1e-3,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def init(self, key: Array, spec: Spec) -> TrainState:
        """Return a new train state, with initial parameters, optimiser state and counters."""
        params = self.init_params(key, spec)
        fields = {"seed": seed_from(key), "state_collections": modes.state_collections(params)}
        return self.new_state(TrainState, params, spec, **fields)

    def explore(self, state: TrainState, obs: Array, key: Array) -> tuple[Array, PyTree]:
        """Return action values `[B, A]`, and as the extra `value` their legal maxima `[B]`."""
        q = self.values(state, obs)
        return q, {"value": masks.rule_out(state.spec, obs, q).max(axis=-1)}

    def learn(
        self, state: TrainState, replay: None, rollout: Rollout, key: Array
    ) -> tuple[TrainState, None, Metrics]:
        """Compute λ-returns for a rollout `[T, B, ...]`, and run epochs of minibatch updates.

        The rollout then updates the observation moments. Returns the state, `replay` unchanged and
        mean metrics.
        """
        state, rollout = self._with_bonus(state, rollout)
        batch = self.batch(state, rollout)
        state, metrics = run_epochs(self, state, batch, key, self.epochs, self.batch_size)
        return self._track(state, rollout), replay, metrics

    def batch(self, state: TrainState, rollout: Rollout) -> TargetBatch:
        """Turn a rollout into `[T * B, ...]` rows in time order, with λ-returns as targets."""
        steps = rollout.transitions()
        newest = steps.next_obs[-1]
        final = masks.rule_out(state.spec, newest, self.values(state, newest)).max(axis=-1)
        next_value = jnp.concatenate([steps.extras["value"][1:], final[None]])
        discount = self.gamma * steps.discount
        target = lambda_returns(steps.reward, discount, next_value, steps.last, self.lam)
        return flatten_time(TargetBatch(steps.obs, steps.action, target, steps.valid))

    def loss(self, params: PyTree, state: TrainState, batch: TargetBatch) -> tuple[Array, Metrics]:
        """Return half the squared error of the taken actions' values, and the metric `q_max`.

        The error is from `batch.target`, and the loss is a mean over valid rows.
        """
        q = self.outputs(params, state.spec, batch.obs)
        loss = losses.value_loss(pick(q, batch.action), batch.target, valid=batch.valid) / 2
        return loss, self.value_metrics(masks.rule_out(state.spec, batch.obs, q), batch.valid)
