"""What every agent is to the loops, and the gradient step that all of them share."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pydantic

from purerl import masks
from purerl.agents import defaults, observations, updates, vitals
from purerl.agents.contract import differs, overrides
from purerl.agents.defaults import TaskDefaults, Unset
from purerl.agents.state import State, TrainState, seed_of, weights
from purerl.errors import InputError
from purerl.networks.by_name import Activation, TorsoName, build_torso
from purerl.networks.initializers import BY_NAME, FAN_IN_UNIFORM, WeightInit
from purerl.networks.modes import EXTRA
from purerl.networks.nnx import as_linen, is_module
from purerl.normalizers import OBS_MOMENTS
from purerl.optimizers import Adam, OptimizerFactory, ParamGroup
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
from purerl.types import Array, Metrics, PyTree, Rollout, Spec

Mode = Literal["train", "eval", "greedy"]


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


class Agent(Settings):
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
    # Settings that only a new state or replay heeds.
    _fixed_at_start: ClassVar[tuple[str, ...]] = ()
    _hidden: ClassVar[tuple[str, ...]] = ("_unset",)
    task_defaults: ClassVar[TaskDefaults] = {}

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
    # No field, but `dataclasses.replace` passes it on.
    _unset: dataclasses.InitVar[Any] = None

    def __new__(cls, **given: Any) -> Self:
        agent = super().__new__(cls)
        names = defaults.task_dependent(cls) - given.keys()
        unset = Unset(tuple(sorted(names)))
        if (earlier := given.pop("_unset", None)) is not None:
            usual = {field.name: field.default for field in dataclasses.fields(cls)}
            kept = tuple(name for name in earlier.names if not differs(given[name], usual[name]))
            unset = Unset(kept, earlier.steps if kept else None)
        vars(agent).update(_unset=unset, _given=frozenset(given) - {*unset.names})
        return agent

    def __init_subclass__(cls, **options: Any) -> None:
        if own := vars(cls).get("__post_init__"):  # which knows nothing of `_unset`
            cls.__post_init__ = lambda self, _=None: own(self)  # type: ignore[method-assign, assignment]
        super().__init_subclass__(**options)

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if inspect.ismethod(found) and name[0] != "_" and name != "for_task" and self._waits:
            return defaults.on_its_task(self, name, found)
        return found

    def __post_init__(self, _unset: Any = None) -> None:
        super().__post_init__()
        own_module = self.network is not None or not isinstance(self.torso, str)
        if own_module and self.compute_dtype != "float32":
            problem = "is for the built-in torsos. Give the layers of your module a dtype instead."
            raise SettingError("compute_dtype", problem)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed, which then count as given."""
        names = tuple(name for name in self._waits if name not in changes)
        return self._copy(
            self._waiting._replace(names=names), self._chosen | changes.keys(), changes
        )

    def for_task(self, task: Any) -> Self:
        """This agent with the defaults for a task, an `Env` or a `Spec`, in place of the settings
        that were not given.

        Their schedules span the length given to `absolute`. Without one they span the default
        `steps`, and the learning rate ends at a tenth of its start, so a longer loop still learns.

        Examples:
            >>> purerl.PPO(epochs=2).for_task(purerl.envs.make("purerl/CartPole-v1")).normalize_obs
            True
        """
        spec = getattr(task, "spec", task).seen
        if not (self._waits or spec.standardized):
            return self
        key = defaults.task_kind(spec), spec.standardized
        if key not in (known := vars(self).setdefault("_by_task", {})):
            config = self._task_config(spec, dict(self.items()), steps := self._waiting.steps)
            values = {name: value for name, value in config["agent"].items() if name in self._waits}
            for name, value in values.items():
                if isinstance(value, Schedule):
                    value = value.unending() if not steps and name in defaults.STEP_SIZES else value
                    values[name] = value.absolute(steps or config["steps"])
            known[key] = self._copy(Unset(), self._chosen, values)._normalizing_as_needed(spec)
        return known[key]

    def without_task_defaults(self) -> Self:
        """This agent with its fields' own defaults on every task: mostly those of its paper."""
        return self._copy(Unset(), self._chosen, {})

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
        """This agent with its schedules' fractions of the run turned into steps."""
        changes: Any = {name: s.absolute(steps) for name, s in self.schedules().items()}
        if groups := self.param_groups:
            changes["param_groups"] = {
                name: group.absolute(steps) for name, group in groups.items()
            }
        changes = {name: value for name, value in changes.items() if name not in self._waits}
        unset = self._waiting._replace(steps=self._waiting.steps or steps)
        return self._copy(unset, self._chosen, changes)

    def make_torso(
        self, spec: Spec, kernel_init: Any = FAN_IN_UNIFORM, usual: Activation = "relu"
    ) -> nn.Module:
        """The module `[B, ...] → [B, F]` that `torso`, `widths` and the like describe."""
        if not isinstance(self.torso, str):
            return self.torso.clone()  # each use gets parameters of its own
        dtype = None if self.compute_dtype == "float32" else jnp.dtype(self.compute_dtype)
        kernel_init = BY_NAME[self.weight_init] if self.weight_init else kernel_init
        layers = self.widths, self.activation, kernel_init, usual, self.layer_norm, dtype
        return build_torso(self.torso, spec.seen, *layers, self._torso_normalizes)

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

    @property
    def _waiting(self) -> Unset:
        return vars(self)["_unset"]

    @property
    def _waits(self) -> tuple[str, ...]:
        """The settings that have yet to take a task's value."""
        return self._waiting.names

    @property
    def _chosen(self) -> frozenset[str]:
        """The settings that the user has named. A copy that JAX has made knows of none."""
        return vars(self).get("_given", frozenset())

    def _decided(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name not in self._waits}

    def _copy(self, unset: Unset, chosen: frozenset[str], changes: Mapping[str, Any]) -> Self:
        usual: Any = {f.name: f.default for f in dataclasses.fields(self) if f.name in unset.names}
        copy = dataclasses.replace(self, **usual, **changes, _unset=unset)
        vars(copy)["_given"] = chosen
        return copy

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        """The task's defaults for a run of `steps`, less those that `given` modules replace."""
        config = defaults.of_class(cls, defaults.task_kind(spec))
        if steps and config["agent"].get("warmup", 0) >= steps:  # or it would never learn
            config["agent"]["warmup"] = max(steps // 2, defaults.LEAST_WARMUP)
        network, torso = given.get("network", cls.network), given.get("torso", cls.torso)
        own_modules = network is not None or not isinstance(torso, str)
        replaced = cls._replaced_by_modules(whole=network is not None) if own_modules else ()
        return config | {"agent": {k: v for k, v in config["agent"].items() if k not in replaced}}

    @classmethod
    def _replaced_by_modules(cls, whole: bool) -> set[str]:
        """The settings that mean nothing with the user's own torso, or with a `whole` network."""
        layers = {"widths", "critic_widths", "activation", "layer_norm", "weight_init"}
        return {*layers, "dueling", "initial_std"} if whole else set()

    def _as_layer(self) -> dict[str, Any]:
        """The settings with which this agent overrides a preset's or a stored run's."""
        if self._waits and "_given" in vars(self):
            return {name: value for name, value in self.items() if name in self._chosen}
        return self._decided()

    def _normalizing_as_needed(self, spec: Spec) -> Self:
        """With `normalize_obs` on where the environment leaves that to the agent, and off where it
        is only a default and the agent's network has no normaliser.
        """
        agent, needed = self, spec.seen.standardized
        if needed and hasattr(self, "normalize_obs"):
            agent = self._copy(self._waiting, self._chosen, {"normalize_obs": True})
        works = getattr(agent, "normalize_obs", False) and agent._can_normalize(spec)
        if needed and not works:
            raise InputError(
                "The environment is wrapped in NormalizeObservation, whose work the agent has to "
                f"take over so that the statistics are saved. This {type(self).__name__} has no "
                "normaliser. Remove the wrapper, or set its update_running_mean to False."
            )
        if getattr(agent, "normalize_obs", False) and not works:
            if "normalize_obs" in self._chosen:
                problem = "has no effect, since the network is not built on Agent.make_torso."
                raise SettingError("agent.normalize_obs", problem)
            return agent._copy(agent._waiting, agent._chosen, {"normalize_obs": False})
        return agent

    def _can_normalize(self, spec: Spec) -> bool:
        """Whether its state has the moments that `normalize_obs` asks for."""
        own_modules = self.network is not None or not isinstance(self.torso, str)
        if not self._torso_normalizes:
            return True
        if not overrides(self, "make_network", "make_torso"):
            return not own_modules
        return OBS_MOMENTS in jax.eval_shape(lambda: self.init(jax.random.key(0), spec)).params

    def _learn(
        self, state: Any, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[Any, PyTree, Metrics]:
        """`learn`, as the loops call it. The normalisers move even if a user's own leaves them."""
        new, later, metrics = self.learn(state.replace(in_learn=True), replay, rollout, key)
        if overrides(self, "learn"):
            new, later = self._catch_up(state, new, later, rollout)
        return new.replace(in_learn=False), later, metrics

    def _catch_up(self, old: Any, new: Any, replay: PyTree, rollout: Rollout) -> tuple[Any, PyTree]:
        """The `new` state and replay, with the rollout in each normaliser that has not moved."""
        return observations.catch_up(old, new, rollout), replay

    def _observe(self, state: State, batch: Any) -> State:
        """The state with a batch `[N, ...]` of the user's own taken into its normalisers."""
        return observations.track_rows(state, batch)

    @property
    def _refreshes(self) -> bool:
        return type(self).refresh_rollout is not Agent.refresh_rollout

    @property
    def _torso_normalizes(self) -> bool:
        return False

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
