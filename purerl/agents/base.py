"""What every agent is to the loops, and the gradient step that all of them share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pydantic
from flax import struct
from jax.flatten_util import ravel_pytree

from purerl.agents import vitals
from purerl.control import total
from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.networks.torsos import Activation, TorsoName, build_torso
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Schedule, Scheduled
from purerl.settings import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    SettingError,
    Settings,
    Static,
    Unsaved,
)
from purerl.types import Array, Metrics, PyTree, Rollout, Spec, where_rows

Mode = Literal["train", "eval", "greedy"]


class TrainState(struct.PyTreeNode, kw_only=True):
    """All that an agent has learnt. It is never donated, so a script may keep an old one.

    Attributes:
        steps: Calls to single simulators so far, reset steps included. The loop advances it.
        episodes: Finished episodes so far. The loop advances it.
        updates: Gradient steps so far.
        axis: The name of the device axis over which gradients are averaged, if there is one.
    """

    # Fields that only trail `params`. An exported policy leaves them out.
    copies: ClassVar[tuple[str, ...]] = ()

    params: PyTree
    opt_state: PyTree
    steps: Array
    episodes: Array
    updates: Array
    spec: Spec = struct.field(pytree_node=False)
    axis: str | None = struct.field(pytree_node=False, default=None)

    def with_params(self, params: PyTree) -> Self:
        """This state with other parameters, in every one of its `copies` too."""

        def like(copy: PyTree) -> PyTree:
            return jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), params, copy)

        return self.replace(params=params, **{n: like(getattr(self, n)) for n in self.copies})


State = TypeVar("State", bound=TrainState)


def _check_module(value: Any) -> Any:
    if isinstance(value, Unsaved):  # nothing can be done without the network
        raise SettingError("", value.problem)
    if not isinstance(value, nn.Module):
        raise ValueError("should be a Flax module")
    return value


def _module_or_name(value: Any, check_name: Callable[[Any], Any]) -> Any:
    return _check_module(value) if isinstance(value, nn.Module | Unsaved) else check_name(value)


Network = Annotated[Any, pydantic.AfterValidator(_check_module)]
Torso = Annotated[TorsoName, pydantic.WrapValidator(_module_or_name)]


class Agent(Settings):
    """A frozen set of hyperparameters with pure methods, each usable under `jit` and `vmap`.

    A subclass gives `init`, `act`, `values`, `loss` and `learn`. Its name in a config is its
    class's name in lower case.

    Attributes:
        gamma: The discount for each step.
        optimizer: A function from the learning rate to an optax optimiser.
        max_grad_norm: Gradients are scaled down to this global norm; None leaves them alone.
        torso: A name, or a Flax module from observations to features.
        widths: The torso's dense layers; by default (64, 64), or one after convolutions.
        activation: By default ReLU after convolutions, and the algorithm's usual one in an MLP.
        layer_norm: Whether the torso normalises each layer before its activation.
        compute_dtype: The type in which the torso computes. Parameters, the optimiser, the
            output layers and the losses stay float32.
        network: A Flax module that replaces torso and head together.
    """

    # The most rounds by which the acting parameters may trail the learning ones.
    max_lag: ClassVar[int] = 0
    # Set by a class that no config may name. Its subclasses do not inherit it.
    abstract: ClassVar[bool] = True

    gamma: Fraction = 0.99
    learning_rate: Scheduled[NonNegative] = 1e-3
    optimizer: OptimizerFactory = Adam()
    max_grad_norm: Positive | None = None
    torso: Torso = "auto"
    widths: Static[tuple[Count, ...] | None] = None
    activation: Activation | None = None
    layer_norm: bool = False
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    network: Network | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        own_module = self.network is not None or not isinstance(self.torso, str)
        if own_module and self.compute_dtype != "float32":
            problem = "is for the built-in torsos. Give the layers of your module a dtype instead."
            raise SettingError("compute_dtype", problem)

    @property
    def rollout_length(self) -> int:
        """Steps that each environment takes between calls to `learn`; usually a field."""
        return 1

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise an `InputError` if this agent cannot train on such environments."""

    def init(self, key: Array, spec: Spec) -> TrainState:
        """Fresh parameters, optimiser state and counters."""
        raise NotImplementedError

    def init_replay(self, state: Any, num_envs: int) -> PyTree:
        """What `learn` keeps of past experience. The loops donate it."""
        return None

    def end_episodes(self, replay: PyTree) -> PyTree:
        """The replay once every episode under way has been cut off, as by a time limit."""
        return replay

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """The policy's memory `[B, ...]` at the start of an episode."""
        return None

    def act(
        self, state: Any, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Observations `[B, ...]` → actions, the new memory, and extras for `learn`.

        `mode` is static: `"train"` explores, `"eval"` is the policy whose score is reported, and
        `"greedy"` is deterministic. `spec.to_env` turns the actions into the environment's.
        """
        raise NotImplementedError

    def values(self, state: Any, obs: Array, memory: PyTree = None) -> Array:
        """Observations `[B, ...]` → action values `[B, A]` or state values `[B]`.

        `memory` is given only to an agent that has one. None stands for an episode's start.
        """
        raise NotImplementedError

    def loss(self, *arguments: Any, **named: Any) -> tuple[Array, Metrics]:
        """`(params, state, batch)` → the scalar loss, and metrics."""
        raise NotImplementedError

    def gradient(self, params: PyTree, state: Any, *batch: Any) -> tuple[PyTree, Metrics]:
        (loss, metrics), grads = jax.value_and_grad(self.loss, has_aux=True)(params, state, *batch)
        return grads, {"loss": loss, **metrics}

    def update(self, state: Any, batch: Any) -> tuple[Any, Metrics]:
        """One gradient step on a batch, which has `action [N, ...]` and `valid [N]` or None."""
        return self._update(state, batch)

    def learn(
        self, state: Any, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[Any, PyTree, Metrics]:
        """All that follows a rollout, whose steps `state` already counts.

        Returns the new state, the new replay, and scalar means over the updates made.
        """
        raise NotImplementedError

    def refresh_rollout(self, state: Any, rollout: Rollout) -> Rollout:
        """A rollout that older parameters collected, with its extras brought up to date.

        A loop with a lag calls it before `learn`.
        """
        return rollout

    def vitals(self, state: Any, replay: PyTree, obs: Array) -> Metrics:
        """Scalars that tell a healthy agent from a sick one, on varied observations `[B, ...]`."""
        memory = self.init_memory(state.spec, len(obs))
        action = self.act(state, obs, jax.random.key(0), memory, "greedy")[0]
        return {
            **vitals.of_values(lambda: values_with(self, state, obs, memory)),
            **vitals.of_actions(action, state.spec),
            "obs_diversity": vitals.distinct_share(obs),
            "param_norm": optax.tree.norm(state.params),
        }

    def warming_up(self, state: Any) -> Array | bool:
        """Whether training still acts at random."""
        return False

    def now(self, setting: Any, state: TrainState) -> Array:
        """The present value of a setting that may be a schedule."""
        if isinstance(setting, Schedule):
            return setting(state.steps, state.episodes)
        return jnp.asarray(setting)

    def schedules(self) -> dict[str, Schedule]:
        """The settings that move, by name."""
        return {name: value for name, value in self.items() if isinstance(value, Schedule)}

    def absolute(self, steps: int) -> Self:
        """This agent with its schedules' fractions of the run turned into steps."""
        return self.replace(**{name: s.absolute(steps) for name, s in self.schedules().items()})

    def make_torso(
        self, spec: Spec, kernel_init: Any = FAN_IN_UNIFORM, usual: Activation = "relu"
    ) -> nn.Module:
        """The module that `torso`, `widths` and `activation` describe."""
        if not isinstance(self.torso, str):
            return self.torso.clone()  # each use gets parameters of its own
        dtype = None if self.compute_dtype == "float32" else jnp.dtype(self.compute_dtype)
        layers = self.widths, self.activation, kernel_init, usual, self.layer_norm, dtype
        return build_torso(self.torso, spec, *layers)

    def new_state(self, kind: type[State], params: PyTree, spec: Spec, **fields: Any) -> State:
        """A `kind` of train state around `params`, with a fresh optimiser and zeroed counters."""
        zero = jnp.zeros((), jnp.int32)
        opt_state = self.optimizer(jnp.float32(0)).init(params)
        fields |= {"steps": zero, "episodes": zero, "updates": zero}
        return kind(params=params, opt_state=opt_state, spec=spec, **fields)

    def descend(self, state: State, grads: PyTree, count: Array) -> tuple[State, Array]:
        """Apply the gradient of a mean over `count` valid rows; also return its norm.

        With no valid row the state stays as it is, since a zero gradient still moves Adam.
        """
        if state.axis is not None:  # in one message, since each has a cost of its own
            flat, unflatten = ravel_pytree((optax.tree.scale(count, grads), 1.0 * count))
            sums, count = unflatten(total(flat, state.axis))
            grads = optax.tree.scale(1 / jnp.maximum(count, 1), sums)
        norm = optax.tree.norm(grads)
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(
                self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), grads
            )
        optimizer = self.optimizer(self.now(self.learning_rate, state))
        changes, opt_state = optimizer.update(grads, state.opt_state, state.params)
        params, opt_state, updates = where_rows(
            count > 0,
            (optax.apply_updates(state.params, changes), opt_state, state.updates + 1),
            (state.params, state.opt_state, state.updates),
        )
        return state.replace(params=params, opt_state=opt_state, updates=updates), norm

    def _update(self, state: State, batch: Any, *given: Any) -> tuple[State, Metrics]:
        grads, metrics = self.gradient(state.params, state, batch, *given)
        state, norm = self.descend(state, grads, valid_count(batch))
        return state, {**metrics, "grad_norm": norm}


def values_with(agent: Agent, state: TrainState, obs: Array, memory: PyTree) -> Array:
    """`agent.values`, given a memory only if it has one: by default that of an episode's start."""
    memory = agent.init_memory(state.spec, len(obs)) if memory is None else memory
    return agent.values(state, obs) if memory is None else agent.values(state, obs, memory)


def descended(state: TrainState) -> dict[str, Any]:
    """The fields that `descend` changes, for a loop to carry. The rest stays out of the loop, so
    it is never copied, and under `vmap` the step counter stays unbatched.
    """
    return {"params": state.params, "opt_state": state.opt_state, "updates": state.updates}


def valid_count(batch: Any) -> Array:
    return jnp.int32(len(batch.action)) if batch.valid is None else jnp.sum(batch.valid)
