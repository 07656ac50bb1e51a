"""A recurrent memory for agents with a replay buffer, as in R2D2 (Kapturowski et al., 2019).

An encoder turns the observations so far into features. The rest of the agent takes those for its
observations, so its networks and its loss need to know nothing of time.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purerl import masks
from purerl.agents.off_policy import OffPolicyAgent
from purerl.agents.state import TrainState, with_obs_moments
from purerl.networks import modes
from purerl.networks.recurrent import Cell, RecurrentEncoder, blank_state, build_cell
from purerl.networks.torsos import split_torso
from purerl.replay import Replay
from purerl.replay.sequences import sample_sequences, with_memory
from purerl.settings import Count, SettingError, Static, Whole
from purerl.types import Array, Batch, Dataset, Metrics, PyTree, Rollout, Spec

_ENCODER = "memory"  # its key in the parameters


class RememberingAgent(OffPolicyAgent):
    """The base of DQN and SAC, which can have a recurrent cell before their dense layers.

    With one, `targets` and `loss` get the encoder's features in place of the observations. They are
    the target network's, except for the loss's `obs`.

    Attributes:
        cell: The kind of recurrent cell, or None for no memory.
        memory_size: The number of its hidden units.
        sequence_length: The consecutive steps through which gradients flow. A batch is made of as
            many such sequences as give `batch_size` rows.
        burn_in: The steps before each sequence, which bring the stored recurrent state up to date.
    """

    abstract = True
    _takes_cell: ClassVar[bool] = True

    cell: Cell | None = None
    memory_size: Static[Count] = 64
    sequence_length: Static[Count] = 16
    burn_in: Static[Whole] = 4

    def validate(self) -> None:
        """Raise a `SettingError` for a setting that works on single transitions, with a `cell`."""
        super().validate()
        if self.cell and not self._takes_cell:
            raise SettingError("cell", f"is not for {type(self).__name__}. SAC and TQC take one.")
        others = ["network", "critic_networks", "prioritized", "hindsight", "per_group"]
        for name in (*others, "anchor_weight", *self._goal_rewards) if self.cell else ():
            if getattr(self, name, None):
                raise SettingError("cell", f"cannot be combined with {name}.")

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise a `SettingError` if the buffer cannot hold a sequence of each environment."""
        super().check(spec, num_envs)
        steps = (self.burn_in + self.sequence_length + self._longest_window) * num_envs
        if self.cell and self.capacity < steps:
            raise SettingError("agent.capacity", f"should be at least {steps:,}, for sequences.")

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """Return the cell's all-zero recurrent state `[B, memory_size]`, or None with no cell."""
        return self.cell and blank_state(build_cell(self.cell, self.memory_size), num_envs)

    def init_replay(self, state: Any, num_envs: int) -> Replay:
        """Return an empty replay buffer. With a `cell`, it keeps each step's recurrent state."""
        replay = super().init_replay(state, num_envs)
        blank = self.init_memory(state.spec, num_envs) if self.cell else None
        rows = jax.tree.map(lambda x: jnp.zeros((len(replay.last), *x.shape), x.dtype), blank)
        return replay.replace(memory=rows)

    def with_data(self, state: Any, replay: Replay, data: Dataset) -> tuple[Any, Replay]:
        """Return the state and the buffer with `data` beside it. With a `cell` it refuses."""
        if self.cell:
            raise SettingError("agent.cell", "cannot be combined with data.")
        return super().with_data(state, replay, data)

    def store(self, state: Any, replay: Replay, rollout: Rollout) -> Replay:
        """Add a rollout `[T, B, ...]`, and with a `cell` the recurrent state before each step."""
        replay = super().store(state, replay, rollout)
        if not self.cell:
            return replay

        def step(memory: PyTree, row: Any) -> tuple[PyTree, PyTree]:
            return self._encode(state.params, state.spec, row.obs, memory, row.valid)[1], memory

        return with_memory(replay, jax.lax.scan(step, rollout.memory, rollout.transitions())[1])

    def _draw(self, state: Any, replay: Replay, key: Array, rows: int, used: Array) -> Batch:
        if not self.cell:
            return super()._draw(state, replay, key, rows, used)
        count = math.ceil(rows / self.sequence_length)
        sizes = count, self.burn_in, self.sequence_length, self._longest_window
        batch, later = sample_sequences(
            replay, key, *sizes, self.gamma, self._horizon(state, replay)
        )
        features = self._encode(state.target_params, state.spec, *batch.history)[0]
        wanted = jnp.arange(len(later)) < used + len(later) - rows
        now = features[self.burn_in * count :][: len(later)]  # for `targets`; `_loss` has its own
        valid = jnp.asarray(batch.valid) & wanted
        return batch._replace(obs=now, next_obs=features[later], valid=valid)

    def _loss(self, params: PyTree, state: Any, batch: Any, *more: Any) -> tuple[Array, Metrics]:
        if not self.cell:
            return self.loss(params, state, batch, *more)
        if batch.history is None:
            raise SettingError("agent.cell", "needs batches of sequences, as sample gives them.")
        obs, memory, valid = batch.history
        first = self.burn_in * len(jax.tree.leaves(memory)[0])
        if first:
            fixed = jax.lax.stop_gradient(params)
            memory = self._encode(fixed, state.spec, obs[:first], memory, valid[:first])[1]
        trained = slice(first, first + len(batch.obs))
        features = self._encode(params, state.spec, obs[trained], memory, valid[trained])[0]
        return self.loss(params, self._on_features(state), batch._replace(obs=features), *more)

    def _recall(self, state: Any, obs: Array, memory: PyTree) -> tuple[Any, Array, PyTree]:
        if not self.cell or state.spec.source:
            return state, obs, memory
        memory = self.init_memory(state.spec, len(obs)) if memory is None else memory
        return self._on_features(state), *self._encode(state.params, state.spec, obs, memory)

    def _on_features(self, state: Any) -> Any:
        return state.replace(spec=self._features_spec(state.spec)) if self.cell else state

    def _features_spec(self, spec: Spec) -> Spec:
        """Return the spec of what the rest of the agent observes; with no cell, `spec` itself."""
        if not self.cell:
            return spec
        plain: Any = {"obs_dtype": "float32", "frames": 1, "parts": (), "height_axis": None}
        plain |= {"obs_shape": (2 * self.memory_size,), "standardized": False, "source": spec.seen}
        features = dataclasses.replace(spec.seen, **plain)
        return masks.with_mask(features) if spec.unmasked else features

    def _with_encoder(self, state: TrainState, key: Array, spec: Spec) -> Any:
        """Turn a new state for `_features_spec(spec)` into one for `spec`, with any encoder."""
        if not self.cell:
            return state
        inputs = spec.seen.blank_obs(), self.init_memory(spec, 1)
        variables = modes.init(self._encoder(spec), jax.random.fold_in(key, 2), *inputs)[1]
        own = with_obs_moments(variables, spec, getattr(self, "normalize_obs", False))
        names = tuple(sorted({*state.state_collections, *modes.state_collections(variables)}))
        whole = self.state_with_target(
            state.params | {_ENCODER: own}, spec, state_collections=names
        )
        return whole.replace(seed=state.seed)

    def _encoder(self, spec: Spec) -> RecurrentEncoder:
        front, _ = split_torso(self.make_torso(spec.seen))
        return RecurrentEncoder(front, build_cell(self.cell, self.memory_size), self.memory_size)

    def _encode(
        self, params: PyTree, spec: Spec, obs: Array, memory: PyTree, valid: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Return features `[T * B, F]`, with any action mask, and the next recurrent state."""
        seen, legal = masks.split(spec, obs)
        features, memory = modes.apply(self._encoder(spec), params[_ENCODER], seen, memory, valid)
        return masks.join(spec, features, legal), memory

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        config = super()._task_config(spec, given, steps)
        if given.get("cell") and not spec.has_images and "batch_size" in config["agent"]:
            config["agent"]["batch_size"] = 256  # the steps of a sequence are much alike
        return config

    def _switches(self) -> dict[str, str]:
        own = dict.fromkeys(("memory_size", "sequence_length", "burn_in"), "cell")
        return super()._switches() | own
