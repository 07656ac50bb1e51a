"""Act with a trained agent, evaluate it, roll it out for video, and export it."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np

from purerl import masks
from purerl.agents import Agent, TrainState
from purerl.agents.exploration import Uniform
from purerl.config.devices import choose_device
from purerl.config.resolve import with_env
from purerl.config.schema import Config
from purerl.config.trust import refuse_untrusted_code
from purerl.data import minari_folders
from purerl.envs import Env, wrappers
from purerl.envs.atari.ale import Ale, Snapshot
from purerl.envs.games.players import as_seen_by, player_named
from purerl.envs.gymnasium.groups import CannotOpen
from purerl.envs.info import MASK, mask_in_obs
from purerl.envs.spaces import pack, unpack_action, with_blank_critic_parts
from purerl.envs.transforms import mask_from_obs
from purerl.errors import InputError, suggest
from purerl.loops import packing
from purerl.loops.checks import refuse_for_data
from purerl.loops.evaluation import (
    Evaluation,
    check_finite_params,
    choose_actions,
    scores,
    values_of,
)
from purerl.loops.recording import played_episodes
from purerl.report import playback
from purerl.report.playback import Playback
from purerl.report.progress import Display
from purerl.run import seeds, steering
from purerl.run.progress import Progress
from purerl.settings import Count, Positive, Settings, Whole
from purerl.store import archives, onnx, provenance
from purerl.store.archives import MilestoneSnapshots, load_snapshot
from purerl.store.folder import RunFolder
from purerl.types import PyTree, Spec, TimeStep, Transitions

PathLike = str | os.PathLike[str]
ActMode = Literal["greedy", "eval"]
_ACT_MODES = get_args(ActMode)


class _Arguments(Settings, kw_only=False):
    """Validates the numeric arguments of `evaluate` and `play`."""

    episodes: Count | None
    seed: Whole | None
    snapshot_every: Positive | None
    max_steps: Count | None = None


class Policy:
    """A trained agent that can act, be evaluated, play and be exported. It is the base of `Run`."""

    def __init__(
        self,
        config: Config,
        state: Any,
        device: str = "auto",
        progress: bool = False,
        source: Path | None = None,
    ) -> None:
        self._config, self._state, self._device = config, state, choose_device(device)
        self._visible, self._progress = progress, Progress()
        self._source = source  # the folder or file that the config was read from
        self._packed: tuple[list[Any], Any, Any] = [], None, None
        self._steered: tuple[Any, Any, Any] = None, None, None
        words_for = functools.partial(seeds.words_for, config.seed, seeds.ACT)
        self._act_keys = map(words_for, itertools.count())  # threads cannot share a generator

    @property
    def agent(self) -> Agent:
        """The agent, with its settings, and with any that a callback has changed."""
        first, settings = self._config.agent, self._steering.agent_settings
        if not settings:
            return first
        if self._steered[0] is not first or self._steered[1] != settings:  # or `act` packs anew
            self._steered = first, dict(settings), first.replace(**settings)
        return self._steered[2]

    @property
    def _steering(self) -> Progress:
        """The run's progress, for what has been steered. A policy alone has none."""
        return self._progress

    @property
    def _in_use(self) -> Config:
        return steering.in_use(self._config, self._steering)

    @property
    def state(self) -> TrainState:
        return self._state

    def act(self, obs: Any, mode: ActMode = "greedy", mask: Any = None, agent: Any = None) -> Any:
        """Return actions `[B, ...]`, ready for `env.step`, for raw observations `[B, ...]`.

        For a `Dict` or `Tuple` space, pass a dict or tuple of such arrays. `mode="greedy"` is
        deterministic. `"eval"` is the policy whose score is reported, and samples afresh each time.
        `mask [B, A]` is true for the legal actions. A run with `action_mask` needs it, unless it is
        a part of `obs`. It raises for a recurrent agent, which needs `act_with_memory`.

        A `Sequence` is a list with each row's things, and a part for the critic may be left out.
        Actions of a `Dict` or `Tuple` space come as one. In a game of several agents, `agent` names
        the one whose observations these are.
        """
        actions, memory = self.act_with_memory(obs, mode=mode, mask=mask, agent=agent)
        if memory is not None:
            raise InputError(
                f"{type(self.agent).__name__} has a memory, which act would drop. Call "
                "actions, memory = run.act_with_memory(obs, memory), with None at first."
            )
        return actions

    def act_with_memory(
        self,
        obs: Any,
        memory: PyTree = None,
        starts: Any = False,
        mode: ActMode = "greedy",
        mask: Any = None,
        agent: Any = None,
    ) -> tuple[Any, PyTree]:
        """Like `act`, but also take and return the recurrent state. It works for any agent.

        `memory` is None at first, and `starts [B]` marks observations that begin an episode.
        """
        if mode not in _ACT_MODES:
            raise InputError(f"Unknown mode '{mode}'.{suggest(mode, _ACT_MODES)}")
        state, size = self.state, None
        if agent is not None or state.spec.players:
            place = player_named(state.spec, agent)
            obs, mask = as_seen_by(state.spec, place, obs, mask)
            size = None if state.spec.discrete else state.spec.players[place].actions
        if mask is None and state.spec.unmasked and MASK in _left_out(state.spec.seen, obs):
            raise InputError(
                f"The run was trained with a mask, so it needs obs['{MASK}'] or mask=."
            )
        spec, obs = _masked(state.spec, _as_batch(obs, memory, state.spec.seen), mask)
        if starts is not False and np.shape(starts) not in ((), (len(obs),)):
            raise InputError(f"starts should have shape [{len(obs)}], not {np.shape(starts)}.")
        starts = None if memory is None else np.broadcast_to(np.asarray(starts, bool), len(obs))
        words = next(self._act_keys) if mode == "eval" else None
        with jax.default_device(self._device):
            policy = self._packed_policy(state, spec)
            actions, memory = choose_actions(policy, obs, memory, starts, words, mode)
        actions = np.asarray(actions)
        return unpack_action(spec, actions[:, :size] if size else actions), memory

    def _packed_policy(self, state: TrainState, spec: Spec) -> packing.Packed:
        """Return the agent and its checked state in few arrays, since each slows a call down."""
        parts = [self.agent, state, *jax.tree.leaves(state.params)]
        earlier, its_spec, packed = self._packed
        same = len(parts) == len(earlier) and all(map(operator.is_, parts, earlier))
        if not (same and (spec is its_spec or spec == its_spec)):
            check_finite_params(state)
            placed = jax.device_put((self.agent, state.replace(spec=spec)))
            (packed,) = packing.pack(placed, join="floats")
            self._packed = parts, spec, packed
        return packed

    def values(self, obs: Any, memory: PyTree = None) -> np.ndarray:
        """Return action values `[B, A]`, or state values `[B]`, for raw observations `[B, ...]`.

        Action masks are ignored. `memory` is a recurrent agent's state. Unlike `act`, it needs any
        parts for the critic alone.
        """
        if missing := _left_out((spec := self.state.spec).seen, obs):
            raise InputError(f"values needs what the critic sees, but obs has no '{missing[0]}'.")
        obs = _as_batch(obs, memory, spec.seen)
        if spec.unmasked:  # mark every action as legal
            obs = masks.join(spec, obs, np.ones((len(obs), sum(spec.choices)), bool))
        with jax.default_device(self._device):
            return np.asarray(values_of(self.agent, self.state, obs, memory))

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        seed: int | None = None,
        env: Any = None,
        snapshot: Any = None,
        snapshot_every: float | None = None,
        opponent: Any = None,
        env_parameters: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """Play episodes, and return `return_mean`, `return_std`, `episodes` and `info` metrics.

        The defaults repeat the run's final evaluation. The `info` metrics are any `success_rate`
        and `info_KEY`. A steered run also gives its `level` and its parameters, as `env_NAME`.

        Args:
            env: Another environment with the same observations and actions.
            snapshot: An Atari snapshot, or its file, to start from. Returns count from there.
            snapshot_every: Save an Atari game whenever its score passes the next multiple of this.
            opponent: In a game of two players, another one: `"random"` or a function.
            env_parameters: Other values than those that the run has reached.
        """
        given, config = _Arguments(episodes, seed, snapshot_every), self._in_use
        count = given.episodes or config.eval.final_episodes
        scoring = {"final_episodes": count, "opponent": opponent or config.eval.opponent}
        config = config.replace(eval=config.eval.replace(**scoring))
        task = {} if env else steering.describe(self._config, self._steering)
        more = {}
        if env_parameters:
            more["parameters"] = values = ({} if env else config.env_parameters) | {
                **env_parameters
            }
            task = steering.numbers_of(values)

        def score(**changes: Any) -> dict[str, float]:
            opened = self._open(config, given, env, snapshot, seeds.FINAL_EVALUATION, **changes)
            with opened as (made, key), Display(None, self._visible, activity_only=True) as display:
                milestones = MilestoneSnapshots(self._snapshots, self.state, given.snapshot_every)
                display.begin_evaluation()

                def watch(env_state: PyTree, timestep: TimeStep, memory: PyTree) -> None:
                    display.count_evaluation(made.spec.by_game(timestep).last)
                    milestones(env_state, timestep, memory)

                return scores(
                    config.agent, self.state, made, key, count, watch, config.deterministic
                )

        try:
            return score(**more) | task
        except CannotOpen:  # the simulator may exist only once
            return score(num_envs=1, **more) | task

    def play(
        self,
        video: PathLike | None = None,
        *,
        episodes: int = 1,
        max_steps: int | None = None,
        seed: int | None = None,
        env: Any = None,
        snapshot: Any = None,
        snapshot_every: float | None = None,
        window: bool | None = None,
        render: bool = True,
    ) -> Playback:
        """Record episodes, which a notebook shows as a video. Other arguments are `evaluate`'s.

        Args:
            video: An `.mp4` or `.gif` file to write.
            max_steps: Stop after this many steps in total.
            window: Whether to show the episodes live. By default it does if there is a screen, no
                notebook and no `video`.
            render: If false, record only the rewards, values and observations, and no video.
        """
        given = _Arguments(episodes, seed, snapshot_every, max_steps)
        title = self._config.title if playback.wants_window(video, window, render) else None
        one = {"num_envs": 1, "render": render}
        with self._open(self._in_use, given, env, snapshot, seeds.PLAY, **one) as (env, key):
            state = self.state or Uniform().state_for(env.spec)
            watch = MilestoneSnapshots(self._snapshots, state, given.snapshot_every)
            limits = given.episodes or 1, given.max_steps
            result = playback.record(self.agent, state, env, key, *limits, title, watch, render)
        result.snapshots = watch.paths
        if video is not None:
            result.save(video)
        return result

    def record(
        self,
        out: PathLike,
        episodes: int,
        *,
        explore: bool = False,
        seed: int | None = None,
        env: Any = None,
    ) -> dict[str, float]:
        """Play episodes into a new Minari dataset, and return their scores and `steps`.

        With `explore`, the actions have the noise of training, which gives more varied data.
        """
        given, config, lengths, returns = _Arguments(episodes, seed, None), self._in_use, [], []
        refuse_for_data(self.state.spec)
        config = config.replace(eval=config.eval.replace(final_episodes=given.episodes))
        plain = not (env or config.env_options or config.wrappers or config.eval_limit)
        plain = plain and not config.env_parameters

        def counted(episode: Transitions) -> Transitions:
            lengths.append(len(episode.reward))
            returns.append(episode.reward.sum(dtype=float))
            return episode

        with self._open(config, given, env, None, seeds.RECORD) as (made, key):
            mode: Any = "train" if explore else "eval"
            played = played_episodes(self.agent, self.state, made, key, episodes, mode)
            name = (
                config.env
                if plain and made.spec.frames == 1 and isinstance(config.env, str)
                else None
            )
            minari_folders.write(Path(out).expanduser(), made.spec.seen, map(counted, played), name)
        return Evaluation(np.array(returns), np.array(lengths)).summary() | {"steps": sum(lengths)}

    def export(self, path: PathLike, *, half: bool = False) -> Path:
        """Write the policy to one file, and return its path. `half` rounds it to float16.

        An `.npz` file can be opened by `load`, and an `.onnx` file runs without JAX.
        """
        if Path(path).suffix.lower() == ".onnx":
            onnx.export(path, self._in_use, self.state, half)
        else:
            archives.export_policy(path, self._in_use, self.state, half)
        return Path(path)

    @property
    def _snapshots(self) -> Path:
        return Path("snapshots")

    def _make_room(self) -> None:
        """Do nothing. `Run` overrides it to close a simulator that can exist only once."""

    @contextlib.contextmanager
    def _open(
        self, config: Config, given: _Arguments, env: Any, origin: Any, use: int, **changes: Any
    ) -> Iterator[tuple[Env, jax.Array]]:
        """Yield evaluation environments and the key for the purpose `use`, on the run's device.

        `env` replaces the config's environment, `origin` is an Atari snapshot to start from, and
        `given` may hold a seed. It first refuses stored untrusted code or a redefined task.
        """
        if env is None and config.env is None:
            raise InputError("This run has only data, and no simulator to play in. Give an env.")
        if self._source:  # another environment has the run's wrappers too
            own = [config.opponent, config.env if env is None else None]
            own += [config.eval.opponent] * (config.eval.opponent == self._config.eval.opponent)
            refuse_untrusted_code(self._source, *own, *wrappers.names(config.wrappers))
        if env is None and self._source and self._source.is_dir():
            provenance.refuse_other_task(RunFolder(self._source), config)
        config = config if env is None else with_env(config, env)
        if env is not None and self.state and not self.state.spec.seen.standardized:
            # Format 1 kept none of this wrapper's statistics, so `env` has to bring them.
            lost = "gymnasium.wrappers:NormalizeObservation"
            kept = [each for each in config.wrappers if lost not in wrappers.names([each])]
            config = config.replace(wrappers=kept)
        origin = load_snapshot(origin) if isinstance(origin, str | os.PathLike) else origin
        if not isinstance(origin, Snapshot | None):
            raise InputError(f"snapshot should be a snapshot or its file, not {origin!r}.")
        if origin or given.snapshot_every:
            changes["simulator"] = "ale"
        self._make_room()
        with jax.default_device(self._device), config.make_eval_env(**changes) as env:
            if self.state:
                trained_on = self.state.spec
                env.adopt_spec(trained_on if self._config.env else _within(trained_on, env.spec))
            if origin and isinstance(env, Ale):
                env.start_from(origin)
            yield env, seeds.key_for(config.seed if given.seed is None else given.seed, use)


def _within(logged: Spec, spec: Spec) -> Spec:
    """Return the spaces of a dataset with the action bounds of `spec`, if they lie within those."""
    if (logged.discrete, logged.action_shape) != (spec.discrete, spec.action_shape):
        return logged
    (low, high), (least, most) = logged.action_bounds, spec.action_bounds
    slack = 0 if spec.discrete else 0.1 * (high - low)  # they were rounded outward
    if (low < least - slack).any() or (high > most + slack).any():
        return logged
    return dataclasses.replace(logged, action_low=spec.action_low, action_high=spec.action_high)


def _left_out(spec: Spec, obs: Any) -> list[Any]:
    """Return the keys of the parts for the critic alone that `obs` lacks."""
    keys = (part.path[0] for part in spec.parts if part.critic_only)
    return [key for key in keys if key not in obs] if isinstance(obs, Mapping) else []


def _as_batch(obs: Any, memory: PyTree, spec: Spec) -> np.ndarray:
    packed = getattr(obs, "shape", ())[1:] == spec.obs_shape and obs.dtype.kind == "f"
    if missing := _left_out(spec, obs):  # one that is given may be the mask
        parts = tuple(part._replace(critic_only=part.path[0] in missing) for part in spec.parts)
        given = dataclasses.replace(spec, parts=parts)
        obs, packed = with_blank_critic_parts(given, pack(given.for_policy, obs)), True
    batch = pack(spec, obs) if spec.parts and not packed else np.asarray(obs)
    if batch.ndim == 0 or batch.shape[1:] != spec.obs_shape:
        hint = " For a single one, pass obs[None]." if batch.shape == spec.obs_shape else ""
        wanted = ", ".join(["B", *map(str, spec.obs_shape)])
        raise InputError(f"Observations should have shape [{wanted}], not {batch.shape}.{hint}")
    if not (finite := np.isfinite(batch)).all():
        row = finite.reshape(len(batch), -1).all(axis=-1).argmin()
        raise InputError(f"Row {row} of the observations has a NaN or an infinity.")
    if spec.obs_dtype == "uint8" and (batch.astype(np.uint8) != batch).any():
        raise InputError("Observations should be raw: whole numbers from 0 to 255, not scaled.")
    for leaf in jax.tree.leaves(memory):
        if not np.isfinite(leaf).all():
            raise InputError("memory has a NaN or an infinity.")
        if np.shape(leaf)[:1] != (len(batch),):
            raise InputError(f"memory should be what act_with_memory gave for {len(batch)} rows.")
    return batch.astype(spec.obs_dtype, copy=False)


def _masked(spec: Spec, obs: np.ndarray, mask: Any) -> tuple[Spec, np.ndarray]:
    """Return the spec and observations, adapted to apply `mask`, even if training had none.

    `mask` defaults to the one within `obs`. It raises if a needed mask is missing, has the wrong
    shape, or leaves a row no action.
    """
    if mask is None and not spec.unmasked:
        return spec, obs
    spec = spec if spec.unmasked else masks.with_mask(spec)
    if mask is None and not mask_in_obs(spec.seen):
        raise InputError("The run was trained with action_mask, so it needs mask=, as [B, A].")
    if mask is not None and np.shape(mask) == (size := sum(spec.choices),):
        raise InputError(f"mask should have shape [B, {size}]. For a single one, pass mask[None].")
    if mask is not None and np.shape(mask)[:1] != (len(obs),):
        raise InputError(f"mask should have {len(obs)} rows, not shape {np.shape(mask)}.")
    legal = mask_from_obs(spec.seen, obs) if mask is None else masks.flat(spec, np.asarray(mask))
    if (stuck := masks.stuck(spec, legal)).any():
        raise InputError(f"Row {stuck.argmax()} of the mask allows no action.")
    return spec, masks.join(spec, obs, legal)
