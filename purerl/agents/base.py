"""`Agent`, the interface between algorithms and training loops, and lookup of agents by name."""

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
from purerl.jax_utils import flatten_time
from purerl.networks.layers import FAN_IN_UNIFORM, INITIALIZERS, WeightInit
from purerl.networks.modes import EXTRA
from purerl.networks.nnx import as_linen, is_module
from purerl.networks.torsos import (
    FLAT_TORSOS,
    Activation,
    CompactCNN,
    TorsoName,
    build_torso,
    split_torso,
)
from purerl.networks.views import ForPolicy, PerGroup, as_it_reads
from purerl.novelty import VisitCounts
from purerl.optimizers import Adam, Muon, OptimizerFactory, ParamGroup
from purerl.replay import Replay
from purerl.schedules import Schedule, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, SettingError, Static
from purerl.system.user_modules import import_own
from purerl.types import Array, Dataset, Metrics, PyTree, Rollout, Spec

Mode = Literal["train", "eval", "greedy"]
_MIN_WARMUP = 1_000  # steps; the floor when a short run shrinks the task's default warm-up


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
    """The base class of algorithms: frozen hyperparameters, with methods that are pure functions.

    Each method works under `jit` and `vmap`. A subclass implements `init`, `act`, `values`, `loss`
    and `learn`. Its name in a config is its class's name in lower case.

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
        image_features: Each image's convolutions end in a dense layer this wide, all with ReLU.
            `widths` and `activation` then describe only the layers that follow.
        activation: By default ReLU after convolutions, and the algorithm's usual one in an MLP.
        layer_norm: Whether the torso normalises each layer before its activation.
        weight_init: How the torso's weights are initialised; by default as is usual for the
            algorithm.
        compute_dtype: The type in which the torso computes. Parameters, the optimiser, the
            output layers and the losses stay float32.
        network: A Flax module that replaces torso and head together.
        exploration_bonus: The weight of a reward for novelty: 1 / √visits to observations like the
            next one, less its recent mean (Tang et al., 2017). Scores never include it.
        per_group: Whether each group of a game's agents has networks of its own, or all share them.

    Examples:
        >>> agent: purerl.Agent = purerl.DQN(gamma=0.9)
        >>> agent.replace(learning_rate=1e-4).to_config()["gamma"]
        0.9
    """

    # The most rounds by which the acting parameters may trail the learning ones.
    max_lag: ClassVar[int] = 0
    # Whether it learns from a dataset alone, and so never steps an environment.
    offline: ClassVar[bool] = False
    # False for an agent that only imitates, and so has no values.
    learns_from_rewards: ClassVar[bool] = True
    # True for a base class that a config cannot select. Subclasses do not inherit it.
    abstract: ClassVar[bool] = True
    # Whether the built-in `init` gives the network the moments of `normalize_obs`.
    _builds_normalizer: ClassVar[bool] = False
    # Settings that take effect only when a train state or a replay buffer is created.
    _fixed_at_start: ClassVar[tuple[str, ...]] = ()

    gamma: Fraction = 0.99
    learning_rate: Scheduled[NonNegative] = 1e-3
    optimizer: OptimizerFactory = Adam()
    param_groups: dict[str, ParamGroup] | None = None
    max_grad_norm: Positive | None = None
    torso: Torso = "auto"
    widths: Static[tuple[Count, ...] | None] = None
    image_features: Static[Count | None] = None
    activation: Activation | None = None
    layer_norm: bool = False
    weight_init: WeightInit | None = None
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    network: Network | None = None
    exploration_bonus: Scheduled[NonNegative] | None = None
    per_group: bool = False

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
        """Raise an `InputError` if this agent cannot train on such tasks. The base accepts all."""

    def init(self, key: Array, spec: Spec) -> TrainState:
        """Return a new train state, with initial parameters, optimiser state and counters."""
        raise NotImplementedError

    def init_replay(self, state: Any, num_envs: int) -> PyTree:
        """Return an empty replay buffer, or whatever else `learn` keeps; by default None.

        The loops donate it, so it is updated in place.
        """
        return None

    def with_data(self, state: Any, replay: PyTree, data: Dataset) -> tuple[Any, PyTree]:
        """Return a new state and replay buffer, set up to learn from `data`. The base refuses."""
        raise SettingError(
            "data",
            f"{type(self).__name__} has no replay buffer to draw it from. Train bc on it first, "
            "and go on from that run with init_from.",
        )

    def end_episodes(self, replay: PyTree) -> PyTree:
        """Return the replay buffer with running episodes truncated. By default it is unchanged."""
        return replay

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """Return the recurrent state `[B, ...]` that starts an episode; None if not recurrent."""
        return None

    def act(
        self, state: Any, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return actions for `obs [B, ...]`, the new recurrent state, and extras for `learn`.

        `mode` is static: `"train"` explores, `"eval"` is the policy whose score is reported, and
        `"greedy"` is deterministic. `spec.to_env` turns the actions into the environment's.
        """
        raise NotImplementedError

    def values(self, state: Any, obs: Array, memory: PyTree = None) -> Array:
        """Return action values `[B, A]` or state values `[B]` for observations `[B, ...]`.

        Only a recurrent agent is passed `memory`. None stands for the start of an episode.
        """
        raise NotImplementedError

    def loss(self, *arguments: Any, **named: Any) -> tuple[Array, Metrics]:
        """Return the scalar loss and metrics, given `(params, state, batch [N, ...])`."""
        raise NotImplementedError

    def gradient(self, params: PyTree, state: Any, *batch: Any) -> tuple[PyTree, Metrics]:
        """Return the gradient of `loss` for the weights in `params`, and metrics with the loss."""
        return updates.gradient(self, params, state, *batch)

    def update(self, state: Any, batch: Any) -> tuple[Any, Metrics]:
        """Take one gradient step on a batch `[N, ...]`, and return the new state and metrics.

        The batch needs `action [N, ...]`, and `valid [N]` or None. Every built-in `learn` steps
        through this method, so a subclass can override it to add to each step.
        """
        return updates.gradient_step(self, state, batch)

    def learn(
        self, state: Any, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[Any, PyTree, Metrics]:
        """Train on a rollout `[T, B, ...]`, whose steps `state.steps` already includes.

        Returns the new state, the new replay buffer, and metrics averaged over the updates.
        """
        raise NotImplementedError

    def refresh_rollout(self, state: Any, rollout: Rollout) -> Rollout:
        """Return a lagged rollout `[T, B, ...]` unchanged. Subclasses recompute its extras here.

        A loop in which acting lags learning calls it before `learn`.
        """
        return rollout

    def vitals(self, state: Any, replay: PyTree, obs: Array) -> Metrics:
        """Return scalar health metrics, such as dead units, measured on observations `[B, ...]`.

        They cover the values, the greedy actions, the share of distinct observations and the
        weights' norm.
        """
        memory = self.init_memory(state.spec, len(obs))
        action = self.act(state, obs, jax.random.key(0), memory, "greedy")[0]
        return {
            **vitals.value_health(lambda: legal_values(self, state, obs, memory)),
            **vitals.action_health(action, state.spec),
            "obs_diversity": vitals.unique_fraction(obs),
            "param_norm": optax.tree.norm(weights(state)),
        }

    def warming_up(self, state: Any) -> Array | bool:
        """Return whether the agent is in a warm-up of random actions; by default False."""
        return False

    def now(self, setting: Any, state: TrainState) -> Array:
        """Return the current value, a scalar, of a setting that is a number or a schedule."""
        if isinstance(setting, Schedule):
            return setting(state.steps, state.episodes)
        return jnp.asarray(setting)

    def schedules(self) -> dict[str, Schedule]:
        """Return the settings that are schedules, by name."""
        return {name: value for name, value in self.items() if isinstance(value, Schedule)}

    def absolute(self, steps: int) -> Self:
        """Return this agent with its schedules' fractions converted for a run of `steps` steps.

        That covers parameter groups, and task defaults that are filled in later.
        """
        changes: Any = {name: s.absolute(steps) for name, s in self.schedules().items()}
        if groups := self.param_groups:
            changes["param_groups"] = {k: group.absolute(steps) for k, group in groups.items()}
        return self._with_run_length(steps, changes)

    def make_torso(
        self, spec: Spec, kernel_init: Any = FAN_IN_UNIFORM, usual: Activation = "relu"
    ) -> nn.Module:
        """Build the torso, `[B, ...]` to `[B, F]`, from the settings, or clone your own module.

        `kernel_init` and `usual` apply where `weight_init` and `activation` are not set.
        """
        if spec.source:  # the encoder has the rest
            return split_torso(self.make_torso(spec.source, kernel_init, usual))[1]
        if not isinstance(self.torso, str):
            return as_it_reads(self.torso.clone(), spec.seen)  # each use has its own parameters
        dtype = None if self.compute_dtype == "float32" else jnp.dtype(self.compute_dtype)
        kernel_init = INITIALIZERS[self.weight_init] if self.weight_init else kernel_init
        layers = self.widths, self.activation, kernel_init, usual, self.layer_norm, dtype
        return build_torso(self.torso, spec.seen, *layers, self.image_features)

    def new_state(self, kind: type[State], params: PyTree, spec: Spec, **fields: Any) -> State:
        """Build a train state of class `kind` from `params`, with a new optimiser and counters."""
        fields |= dict.fromkeys(("steps", "episodes", "updates"), jnp.zeros((), jnp.int32))
        if fields.get("seed") is None:
            fields["seed"] = seed_of(params)
        if self.exploration_bonus is not None:
            fields["visits"] = VisitCounts.create(spec.seen.obs_shape)
        if getattr(self, "anchor_weight", None) is not None:
            fields["anchor"] = params
        state = kind(params=params, opt_state=None, spec=spec, **fields)
        return Agent.reset_optimizer(self, state)

    def add_params(self, state: State, **params: PyTree) -> State:
        """Return `state` with extra trainable parameters, such as an auxiliary loss's head.

        Call it in `init`; it resets the optimiser. Each is stored as `params["extra"][name]`, and
        in the target network and workers' copies too. A name that is taken raises an `InputError`.
        """
        if taken := params.keys() & state.params.get(EXTRA, {}).keys():
            raise InputError(f"The parameters have an extra '{min(taken)}' already.")

        def added(copy: PyTree) -> PyTree:
            own, shared = (jax.tree.leaves(tree)[0].shape for tree in (copy, state.params))
            lead = own[: len(own) - len(shared)]
            new = jax.tree.map(lambda x: jnp.broadcast_to(x, lead + jnp.shape(x)), params)
            return {**copy, EXTRA: {**copy.get(EXTRA, {}), **new}}

        trees = {name: added(getattr(state, name)) for name in ("params", *state.held_copies)}
        return Agent.reset_optimizer(self, state.replace(**trees))

    def reset_optimizer(self, state: State) -> State:
        """Return `state` with a newly initialised optimiser state."""
        return state.replace(opt_state=updates.optimizer_of(self, None).init(weights(state)))

    def descend(self, state: State, grads: PyTree, count: Array) -> tuple[State, Array]:
        """Apply `grads` with the optimiser. Return the new state and the scalar gradient norm.

        `grads` is the gradient of a mean over `count` valid rows. It is averaged over devices and
        clipped. With no valid row the state is unchanged, since a zero gradient still moves Adam.
        """
        return updates.descend(self, state, grads, count)

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        config = super()._task_config(spec, given, steps)
        if steps and config["agent"].get("warmup", 0) >= steps:  # or it would never learn
            config["agent"]["warmup"] = max(steps // 2, _MIN_WARMUP)
        sides = [part.side for part in spec.layout if part.is_image]
        if config["agent"].get("torso") == "compact" and min(sides) < CompactCNN.smallest_side:
            del config["agent"]["torso"]
        network, torso = given.get("network", cls.network), given.get("torso", cls.torso)
        if torso == "cells" and hasattr(cls, "normalize_obs"):
            config["agent"]["normalize_obs"] = False
        if network is not None and isinstance(config["agent"].get("optimizer"), Muon):
            config["agent"]["optimizer"] = Adam(eps=1.5e-4)  # Muon cannot tell its output layer
        own_modules = network is not None or not isinstance(torso, str)
        replaced = cls._replaced_by_modules(whole=network is not None) if own_modules else ()
        return config | {"agent": {k: v for k, v in config["agent"].items() if k not in replaced}}

    @classmethod
    def _replaced_by_modules(cls, whole: bool) -> set[str]:
        """Return the names of the task defaults to drop if the user gives modules of their own.

        A `whole` network drops those for layers and heads. A torso alone drops none.
        """
        layers = {"torso", "widths", "critic_widths", "activation", "layer_norm", "weight_init"}
        return {*layers, "dueling", "initial_std"} if whole else set()

    def _adapted_to(self, spec: Spec) -> Self:
        """Return this agent with `normalize_obs` adjusted to the task.

        It is turned on to replace a `NormalizeObservation` wrapper, and off if it is only a default
        and the user's `init` creates no moments. If it is needed or was given, and cannot work, an
        `InputError` is raised. So it is for an `exploration_bonus` whose counts `init` leaves out.
        """
        in_doubt = self.exploration_bonus is not None and overrides(self, "init")
        if in_doubt and jax.eval_shape(lambda: self.init(jax.random.key(0), spec)).visits is None:
            problem = "has no effect, since init does not make its state with new_state."
            raise SettingError("agent.exploration_bonus", problem)
        agent, needed = self, spec.seen.standardized
        if needed and hasattr(self, "normalize_obs"):
            agent = self._with_defaults(normalize_obs=True)
        wanted = works = getattr(agent, "normalize_obs", False)
        if wanted and agent.torso == "cells":
            problem = "cells needs whole numbers, so observations cannot be normalised."
            raise SettingError("agent.torso", problem)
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
        """Call `learn` with `in_learn` set, then update any normaliser that an override skipped.

        Returns the new state, the replay buffer and metrics.
        """
        state, rollout = self._with_bonus(state, rollout)
        new, later, metrics = self.learn(state.replace(in_learn=True), replay, rollout, key)
        if overrides(self, "learn"):
            new, later = self._track_if_skipped(state, new, later, rollout)
        return new.replace(in_learn=False), later, metrics

    def _network(self, spec: Spec) -> Any:
        """Return what a subclass's `make_network` builds, with a copy for each group if asked."""
        network = self.make_network(spec.seen)
        return PerGroup.of(network, spec) if self.per_group else network

    def _policy_torso(self, spec: Spec, build: Callable[[Spec], nn.Module] | None = None) -> Any:
        """Build a policy's torso, by default with `make_torso`, that sees no critic's parts."""
        torso = (build or self.make_torso)(spec.for_policy)
        return torso if spec.for_policy is spec else ForPolicy(torso, spec.parts)

    @property
    def _hides_critic_parts(self) -> bool:
        """Whether the policy is sure not to see the parts that are for a critic alone."""
        return False

    def _recall(self, state: Any, obs: Array, memory: PyTree) -> tuple[Any, Array, PyTree]:
        """Pass observations `[B, ...]` through any recurrent encoder; by default there is none.

        Returns the state and the observations that the networks take, and the new recurrent state.
        """
        return state, obs, memory

    def _loss(self, params: PyTree, state: Any, *batch: Any) -> tuple[Array, Metrics]:
        """Call `loss`, after passing the batch through any recurrent encoder."""
        return self.loss(params, state, *batch)

    def _beside(self, state: State, data: Dataset) -> tuple[State, Replay]:
        """Return the state with its normalisers started from `data`, and that as a buffer."""
        logged = Replay.of(data, state.spec)
        state = self._track(state, logged.overview(self.gamma))
        return state.with_params(state.params), logged

    def _with_bonus(self, state: State, rollout: Rollout) -> tuple[State, Rollout]:
        """Count a rollout's visits, and add any `exploration_bonus` to its rewards `[T + 1, B]`.

        It changes nothing in a `learn` that a loop has called, since the loop has done so already.
        """
        if state.in_learn or state.visits is None or self.exploration_bonus is None:
            return state, rollout
        rows, steps = flatten_time(rollout.transitions()._replace(extras=None)), rollout.timesteps
        obs = masks.split(state.spec, rows.next_obs)[0]
        visits, novelty = state.visits.visit(obs, rows.valid, state.axis)
        bonus = self.now(self.exploration_bonus, state) * novelty.reshape(steps.reward[1:].shape)
        steps = steps._replace(reward=jnp.asarray(steps.reward).at[1:].add(bonus))
        return state.replace(visits=visits), rollout._replace(timesteps=steps)

    def _track_if_skipped(
        self, old: Any, new: Any, replay: PyTree, rollout: Rollout
    ) -> tuple[Any, PyTree]:
        """Add the rollout to the observation moments, if `learn` left them the same as in `old`.

        Returns the `new` state so updated, and `replay` unchanged.
        """
        if obs_moments(old) is not None:
            each = map(obs_moments, (old, new, track_observations(old, rollout)))
            new = new.replace_obs_moments(unless_updated(*each))
        return new, replay

    def _track(self, state: State, steps: Any) -> State:
        """Update the observation moments with a rollout, or with a batch given to `update`."""
        return track_observations(state, steps)

    @property
    def _refreshes(self) -> bool:
        return type(self).refresh_rollout is not Agent.refresh_rollout

    @property
    def _delays(self) -> dict[str, int]:
        """The number of updates between steps of each named parameter group; by default none."""
        return {}

    def _switches(self) -> dict[str, str]:
        """Map each setting that needs a boolean setting to that boolean's name; by default none."""
        return {}

    def _unused(self, spec: Spec) -> dict[str, str]:
        """Map each setting or method that this configuration never uses to the reason why."""
        layers = "image_features", "widths", "activation", "layer_norm", "weight_init"
        if self.network is not None:
            names = "torso", "make_torso", *layers
            return dict.fromkeys(names, "agent.network replaces the torso and the head")
        if not isinstance(self.torso, str):
            return dict.fromkeys(layers, "agent.torso is a module of your own")
        flat = self.torso in FLAT_TORSOS or not spec.has_images
        unused = {"image_features": "the torso has no convolutions"} if flat else {}
        own = layers[3:] if self.torso == "simba" else ()
        return unused | dict.fromkeys(own, "the torso simba normalises its own layers")


def refuse_unbounded(agent: Agent, spec: Spec) -> None:
    """Raise an `InputError` unless the actions are continuous and have bounds."""
    if spec.choices or not spec.bounded.all():
        kind = "unbounded" if not spec.bounded.all() else "mixed" if spec.mixed else "discrete"
        raise InputError(
            f"{type(agent).__name__} needs continuous actions with finite bounds, but this "
            f"environment's are {kind}."
        )


def values_with(agent: Agent, state: TrainState, obs: Array, memory: PyTree) -> Array:
    """Call `agent.values`, passing a recurrent agent `memory` or else its initial state."""
    memory = agent.init_memory(state.spec, len(obs)) if memory is None else memory
    return agent.values(state, obs) if memory is None else agent.values(state, obs, memory)


def legal_values(agent: Agent, state: TrainState, obs: Array, memory: PyTree) -> Array:
    """Return the agent's values for `obs`, with the values of masked actions set to −∞."""
    values = values_with(agent, state, obs, memory)
    return masks.rule_out(state.spec, obs, values) if values.ndim > 1 else values


def algorithms() -> Mapping[str, type[Agent]]:
    """Return every selectable agent class defined so far, users' included, by its config name."""
    return {name: kind for name, kind in Agent.kinds().items() if not vars(kind).get("abstract")}


def agent_class(name: Any) -> type[Agent]:
    """Return the agent class with this config name, or import one given as `module:Class`."""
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
