"""What every agent is to the loops, and the gradient step that all of them share."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pydantic

from purerl import masks
from purerl.agents import updates, vitals
from purerl.agents.contract import overrides
from purerl.agents.defaults import TaskSettings
from purerl.agents.state import (
    State,
    TrainState,
    obs_moments,
    seed_of,
    track_observations,
    unless_updated,
    weights,
)
from purerl.errors import InputError, Unsaved, suggest
from purerl.networks.layers import BY_NAME, FAN_IN_UNIFORM, WeightInit
from purerl.networks.modes import EXTRA
from purerl.networks.nnx import as_linen, is_module
from purerl.networks.torsos import Activation, TorsoName, build_torso
from purerl.optimizers import Adam, OptimizerFactory, ParamGroup
from purerl.schedules import Schedule, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, SettingError, Static
from purerl.system.user_modules import import_own
from purerl.types import Array, Metrics, PyTree, Rollout, Spec

Mode = Literal["train", "eval", "greedy"]
_LEAST_WARMUP = 1_000  # steps, in a run that is too short for the task's default


def _check_module(value: Any) -> Any:
    if isinstance(value, Unsaved):  # nothing can be done without the network
        raise SettingError("", value.problem)
    if not is_module(value):
        raise ValueError("should be a Flax module, of Linen or NNX")
    return as_linen(value)


def _module_or_name(value: Any, check_name: Callable[[Any], Any]) -> Any:
    is_object = is_module(value) or isinstance(value, Unsaved)
    return _check_module(value) if is_object else check_name(value)


Network = Annotated[Any, pydantic.AfterValidator(_check_module)]
Torso = Annotated[TorsoName, pydantic.WrapValidator(_module_or_name)]


class Agent(TaskSettings):
    """A frozen set of hyperparameters with pure methods, each usable under `jit` and `vmap`.

    A subclass gives `init`, `act`, `values`, `loss` and `learn`. Its name in a config is its
    class's name in lower case.

    A setting that is not given takes its value in `task_defaults`, in every method that is passed a
    spec or a state. `for_task` returns the agent with those values. A field's own default holds
    where the task has none.

    Attributes:
        gamma: The discount for each step.
        optimizer: A function from the learning rate to an optax optimiser.
        param_groups: Other optimisers or learning rates for parts of the parameters, by name.
        max_grad_norm: Gradients are scaled down to this global norm; None leaves them alone.
        torso: A name, or a Flax module from observations to features.
        widths: The torso's dense layers; by default (64, 64), or one after convolutions.
        activation: By default ReLU after convolutions, and the algorithm's usual one in an MLP.
        layer_norm: Whether the torso normalises each layer before its activation.
        weight_init: How the torso's weights start; by default as is usual for the algorithm.
        compute_dtype: The type in which the torso computes. Parameters, the optimiser, the
            output layers and the losses stay float32.
        network: A Flax module that replaces torso and head together.
    """

    # The most rounds by which the acting parameters may trail the learning ones.
    max_lag: ClassVar[int] = 0
    # Set by a class that no config may name. Its subclasses do not inherit it.
    abstract: ClassVar[bool] = True
    # Whether the built-in `init` gives the network the moments of `normalize_obs`.
    _builds_normalizer: ClassVar[bool] = False
    # Settings that only a new state or replay heeds.
    _fixed_at_start: ClassVar[tuple[str, ...]] = ()

    gamma: Fraction = 0.99
    learning_rate: Scheduled[NonNegative] = 1e-3
    optimizer: OptimizerFactory = Adam()
    param_groups: dict[str, ParamGroup] | None = None
    max_grad_norm: Positive | None = None
    torso: Torso = "auto"
    widths: Static[tuple[Count, ...] | None] = None
    activation: Activation | None = None
    layer_norm: bool = False
    weight_init: WeightInit | None = None
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    network: Network | None = None

    def __post_init__(self, _unset: Any = None) -> None:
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
        """`(params, state, batch)`, with rows `[N, ...]` → the scalar loss, and metrics."""
        raise NotImplementedError

    def gradient(self, params: PyTree, state: Any, *batch: Any) -> tuple[PyTree, Metrics]:
        """The gradient of `loss` for each weight in `params`, and the loss among its metrics."""
        return updates.gradient(self, params, state, *batch)

    def update(self, state: Any, batch: Any) -> tuple[Any, Metrics]:
        """One gradient step on a batch, which has `action [N, ...]` and `valid [N]` or None.

        Every built-in `learn` takes its steps through it, so a subclass can add to each step here.
        """
        return updates.gradient_step(self, state, batch)

    def learn(
        self, state: Any, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[Any, PyTree, Metrics]:
        """All that follows a rollout `[T, B, ...]`, whose steps `state` already counts.

        Returns the new state, the new replay, and scalar means over the updates made.
        """
        raise NotImplementedError

    def refresh_rollout(self, state: Any, rollout: Rollout) -> Rollout:
        """A rollout `[T, B, ...]` of older parameters, with its extras brought up to date.

        A loop with a lag calls it before `learn`.
        """
        return rollout

    def vitals(self, state: Any, replay: PyTree, obs: Array) -> Metrics:
        """Scalars that tell a healthy agent from a sick one, on varied observations `[B, ...]`."""
        memory = self.init_memory(state.spec, len(obs))
        action = self.act(state, obs, jax.random.key(0), memory, "greedy")[0]
        return {
            **vitals.of_values(lambda: legal_values(self, state, obs, memory)),
            **vitals.of_actions(action, state.spec),
            "obs_diversity": vitals.distinct_share(obs),
            "param_norm": optax.tree.norm(weights(state)),
        }

    def warming_up(self, state: Any) -> Array | bool:
        """Whether training still acts at random."""
        return False

    def now(self, setting: Any, state: TrainState) -> Array:
        """The present value, a scalar, of a setting that may be a schedule."""
        if isinstance(setting, Schedule):
            return setting(state.steps, state.episodes)
        return jnp.asarray(setting)

    def schedules(self) -> dict[str, Schedule]:
        """The settings that move, by name."""
        return {name: value for name, value in self.items() if isinstance(value, Schedule)}

    def absolute(self, steps: int) -> Self:
        """Return this agent with its schedules' fractions of the run turned into steps."""
        changes: Any = {name: s.absolute(steps) for name, s in self.schedules().items()}
        if groups := self.param_groups:
            changes["param_groups"] = {k: group.absolute(steps) for k, group in groups.items()}
        return self._with_run_length(steps, changes)

    def make_torso(
        self, spec: Spec, kernel_init: Any = FAN_IN_UNIFORM, usual: Activation = "relu"
    ) -> nn.Module:
        """The module `[B, ...] → [B, F]` that `torso`, `widths` and the like describe."""
        if not isinstance(self.torso, str):
            return self.torso.clone()  # each use gets parameters of its own
        dtype = None if self.compute_dtype == "float32" else jnp.dtype(self.compute_dtype)
        kernel_init = BY_NAME[self.weight_init] if self.weight_init else kernel_init
        layers = self.widths, self.activation, kernel_init, usual, self.layer_norm, dtype
        return build_torso(self.torso, spec.seen, *layers)

    def new_state(self, kind: type[State], params: PyTree, spec: Spec, **fields: Any) -> State:
        """A `kind` of train state around `params`, with a fresh optimiser and zeroed counters."""
        fields |= dict.fromkeys(("steps", "episodes", "updates"), jnp.zeros((), jnp.int32))
        if fields.get("seed") is None:
            fields["seed"] = seed_of(params)
        state = kind(params=params, opt_state=None, spec=spec, **fields)
        return Agent.reset_optimizer(self, state)

    def add_params(self, state: State, **params: PyTree) -> State:
        """For `init`: a state that also trains these, such as the head of an auxiliary loss.

        Each is found again as `params["extra"][name]`, in a target network and workers' copies too.
        """
        if taken := params.keys() & state.params.get(EXTRA, {}).keys():
            raise InputError(f"The parameters have an extra '{min(taken)}' already.")

        def added(copy: PyTree) -> PyTree:
            own, shared = (jax.tree.leaves(tree)[0].shape for tree in (copy, state.params))
            lead = own[: len(own) - len(shared)]
            new = jax.tree.map(lambda x: jnp.broadcast_to(x, lead + jnp.shape(x)), params)
            return {**copy, EXTRA: {**copy.get(EXTRA, {}), **new}}

        trees = {name: added(getattr(state, name)) for name in ("params", *state.copies)}
        return Agent.reset_optimizer(self, state.replace(**trees))

    def reset_optimizer(self, state: State) -> State:
        """`state` with the optimiser as at the start: no momentum, and no variances."""
        return state.replace(opt_state=updates.optimizer_of(self, None).init(weights(state)))

    def descend(self, state: State, grads: PyTree, count: Array) -> tuple[State, Array]:
        """Apply the gradient of a mean over `count` valid rows; also return its scalar norm.

        It is averaged over devices and clipped. With no valid row the state stays as it is, since
        a zero gradient still moves Adam.
        """
        return updates.descend(self, state, grads, count)

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        config = super()._task_config(spec, given, steps)
        if steps and config["agent"].get("warmup", 0) >= steps:  # or it would never learn
            config["agent"]["warmup"] = max(steps // 2, _LEAST_WARMUP)
        network, torso = given.get("network", cls.network), given.get("torso", cls.torso)
        own_modules = network is not None or not isinstance(torso, str)
        replaced = cls._replaced_by_modules(whole=network is not None) if own_modules else ()
        return config | {"agent": {k: v for k, v in config["agent"].items() if k not in replaced}}

    @classmethod
    def _replaced_by_modules(cls, whole: bool) -> set[str]:
        """Name the task defaults to drop for the user's own torso, or for a `whole` network."""
        layers = {"widths", "critic_widths", "activation", "layer_norm", "weight_init"}
        return {*layers, "dueling", "initial_std"} if whole else set()

    def _adapted_to(self, spec: Spec) -> Self:
        """Turn `normalize_obs` on if the agent has to replace a `NormalizeObservation` wrapper, and
        off if it is only a default and an `init` of the user's creates no moments.
        """
        agent, needed = self, spec.seen.standardized
        if needed and hasattr(self, "normalize_obs"):
            agent = self._with_defaults(normalize_obs=True)
        wanted = works = getattr(agent, "normalize_obs", False)
        if wanted and agent._builds_normalizer and overrides(agent, "init"):
            fresh = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
            works = obs_moments(fresh) is not None
        if needed and not works:
            raise InputError(
                "The environment is wrapped in NormalizeObservation, whose work the agent has to "
                f"take over so that the statistics are saved. This {type(self).__name__} has no "
                "normaliser. Remove the wrapper, or set its update_running_mean to False."
            )
        if wanted and not works:
            if "normalize_obs" in self._given_names:
                problem = "has no effect, since init does not build on super().init."
                raise SettingError("agent.normalize_obs", problem)
            return agent._with_defaults(normalize_obs=False)
        return agent

    def _learn(
        self, state: Any, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[Any, PyTree, Metrics]:
        """`learn`, as the loops call it. The normalisers move even if a user's own leaves them."""
        new, later, metrics = self.learn(state.replace(in_learn=True), replay, rollout, key)
        if overrides(self, "learn"):
            new, later = self._catch_up(state, new, later, rollout)
        return new.replace(in_learn=False), later, metrics

    def _catch_up(self, old: Any, new: Any, replay: PyTree, rollout: Rollout) -> tuple[Any, PyTree]:
        """Add the rollout to each normaliser of the `new` state that `learn` has not updated."""
        if obs_moments(old) is not None:
            each = map(obs_moments, (old, new, track_observations(old, rollout)))
            new = new.replace_obs_moments(unless_updated(*each))
        return new, replay

    def _track(self, state: State, steps: Any) -> State:
        """Add a rollout, or a batch that the user has passed to `update`, to the normalisers."""
        return track_observations(state, steps)

    @property
    def _refreshes(self) -> bool:
        return type(self).refresh_rollout is not Agent.refresh_rollout

    @property
    def _delays(self) -> dict[str, int]:
        """Parts of the parameters, by name, that move only in every so many updates."""
        return {}

    def _switches(self) -> dict[str, str]:
        """The settings that count only while another is true, each with the name of that one."""
        return {}

    def _unused(self, spec: Spec) -> dict[str, str]:
        """The settings and methods that training never looks at, each with the reason."""
        layers = "widths", "activation", "layer_norm", "weight_init"
        if self.network is not None:
            names = "torso", "make_torso", *layers
            return dict.fromkeys(names, "agent.network replaces the torso and the head")
        if self.torso == "simba":
            return dict.fromkeys(layers[2:], "the torso simba keeps all at unit length")
        own_torso = not isinstance(self.torso, str)
        return dict.fromkeys(layers if own_torso else (), "agent.torso is a module of your own")


def values_with(agent: Agent, state: TrainState, obs: Array, memory: PyTree) -> Array:
    """`agent.values`, given a memory only if it has one: by default that of an episode's start."""
    memory = agent.init_memory(state.spec, len(obs)) if memory is None else memory
    return agent.values(state, obs) if memory is None else agent.values(state, obs, memory)


def legal_values(agent: Agent, state: TrainState, obs: Array, memory: PyTree) -> Array:
    """`values_with`, where the value of a masked action is −∞."""
    values = values_with(agent, state, obs, memory)
    return masks.rule_out(state.spec, obs, values) if values.ndim > 1 else values


def algorithms() -> Mapping[str, type[Agent]]:
    """Every agent class defined so far, users' own included, by its name in a config."""
    return {name: kind for name, kind in Agent.kinds().items() if not vars(kind).get("abstract")}


def agent_class(name: Any) -> type[Agent]:
    """By its name in a config, or as `module:Class`."""
    if isinstance(name, str) and ":" in name:
        return _import_agent(name)
    if not isinstance(name, str) or name not in algorithms():
        problem = "is missing." if name is None else f"'{name}' is unknown."
        raise SettingError("algorithm", problem + suggest(name, algorithms()))
    return algorithms()[name]


def _import_agent(name: str) -> type[Agent]:
    module, _, attribute = name.partition(":")
    names = vars(import_own(module, name))
    kinds = {k: v for k, v in names.items() if isinstance(v, type) and issubclass(v, Agent)}
    if attribute not in kinds:
        problem = f"'{module}' has no agent class '{attribute}'."
        raise SettingError("algorithm", problem + suggest(attribute, kinds))
    return kinds[attribute]
