"""Adapt a Gymnasium environment: its time limit, render mode, normaliser and unclipped score.

Wrappers that clip or normalise are meant for learning alone, so the task's own rewards are read
from beneath them. Subprocesses import this module, so it must not import JAX.
"""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers as stock

from purerl.envs.gymnasium.copies import layers
from purerl.envs.gymnasium.nested import with_fixed_shapes
from purerl.errors import InputError

RAW_REWARD, LOST_LIFE = "raw_reward", "purerl_lost_life"  # keys of `info`

_FOR_REWARDS = re.compile(r"(Clip|Norm|Sign(?!al))\w*Reward|Reward\w*(Clip|Norm)")
_FOR_LIVES = re.compile(r"EpisodicLife")
# These give the same result whether observations are standardised before or after them.
_COMMUTING = stock.FrameStackObservation, stock.FlattenObservation, stock.ReshapeObservation


class RawScore(gymnasium.Wrapper):
    """A wrapper that puts the raw rewards in `info`, and makes each episode a whole game.

    A lost life does not end the episode. It sets `info[LOST_LIFE]`, which gives a discount of 0.

    Args:
        outer: The wrappers from the outermost to the innermost that hides rewards or lives.
    """

    def __init__(self, outer: list[Any]) -> None:
        super().__init__(outer[0])
        self._outer, self._tap = outer, _Tap(outer[-1].env)
        outer[-1].env = self._tap
        self._splits_games = any(_is_named(each, _FOR_LIVES) for each in outer)
        self._counts_lives = False
        for each in outer:
            if vars(each).get("terminal_on_life_loss"):  # its reset would start a new game
                each.terminal_on_life_loss, self._counts_lives = False, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        for each in self._outer:
            if "was_real_done" in vars(each):  # or it would only go on to the next life
                each.was_real_done = True
        result = self.env.reset(seed=seed, options=options)
        self._tap.reward, self._tap.over, self._tap.was_reset = 0.0, False, False
        return result

    def step(self, action: Any) -> Any:
        lives = self._lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost = self._lives() < lives
        if self._splits_games and terminated and not (truncated or self._tap.over):
            clocks = {x: x._elapsed_steps for x in self._outer if isinstance(x, stock.TimeLimit)}
            following, _ = self.env.reset()
            for limit, elapsed in clocks.items():
                limit._elapsed_steps = elapsed
            if not (self._tap.was_reset or self._tap.over):
                obs, terminated, lost = following, False, True
        raw, self._tap.reward = self._tap.reward, 0.0
        return (
            obs,
            reward,
            terminated,
            truncated,
            {**(info or {}), RAW_REWARD: raw, LOST_LIFE: lost},
        )

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        """Pass raw rewards `[N]` through the wrappers, or raise if one of them has a state."""
        values, places = np.unique(raw, return_inverse=True)
        for each in reversed(self._outer):
            is_function = isinstance(each, gymnasium.RewardWrapper)
            if _is_named(each, _FOR_REWARDS) and not (is_function and clips(each.reward)):
                raise rewards_unknown(type(each).__name__)
            if is_function:
                values = np.array([each.reward(value) for value in values], np.float32)
        return values[places]

    def _lives(self) -> int:
        return self.unwrapped.ale.lives() if self._counts_lives else 0  # type: ignore[attr-defined]


class _Tap(gymnasium.Wrapper):
    """A wrapper that sums the rewards that pass through it, and records resets and episode ends."""

    reward, over, was_reset = 0.0, False, False

    def reset(self, **arguments: Any) -> Any:
        self.was_reset = True
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.reward += np.asarray(result[1], float).item()
        self.over |= bool(result[2] or result[3])
        return result


def rewards_unknown(wrapper: str) -> InputError:
    """Return the error for a wrapper whose effect on logged rewards cannot be worked out."""
    return InputError(
        f"{wrapper} changes the rewards in a way that cannot be repeated on the data's, so the two "
        "would disagree. Leave that wrapper out."
    )


def prepared(factory: Callable[[], Any], max_set_size: int | None = None) -> Any:
    """Return `factory()` with any observation normaliser bypassed, for the agent to take over.

    If wrappers clip or normalise rewards or split games at lives, it is wrapped in `RawScore`.
    Nested actions are packed, and a `Sequence` is padded to `max_set_size`.
    """
    if not isinstance(env := factory(), gymnasium.Wrapper):
        return with_fixed_shapes(env, max_set_size)
    outer = [env]
    while isinstance(outer[-1].env, gymnasium.Wrapper):
        outer.append(outer[-1].env)
    _bypass_normalizer(outer)
    hiding = [place for place, each in enumerate(outer) if _hides_the_score(each)]
    return with_fixed_shapes(RawScore(outer[: hiding[-1] + 1]) if hiding else env, max_set_size)


def normalizes(wrapper: Any) -> bool:
    """Return whether a wrapper standardises observations by statistics that it still updates."""
    has_statistics = isinstance(wrapper, gymnasium.ObservationWrapper) and "obs_rms" in vars(
        wrapper
    )
    return has_statistics and vars(wrapper).get("_update_running_mean", True)


def clips(func: Callable[[Any], Any], shape: tuple[int, ...] = (), or_keeps: bool = False) -> bool:
    """Return whether `func` only clips its input or takes its sign, judging by sample values.

    With `or_keeps`, the identity counts too.
    """
    sizes = np.array([0.003, 0.4, 1, 7, 1e3, 1e9])
    given = np.concatenate([-sizes[::-1], [0], sizes])
    with contextlib.suppress(Exception):
        found = np.array([np.ravel(func(np.full(shape, x)[()]))[0] for x in given], float)
        bounded = or_keeps or found[0] > -1e8 or found[-1] < 1e8
        alike = np.clip(given, found[0], found[-1]), np.sign(given)
        return bounded and found[0] < found[-1] and any(np.allclose(found, x) for x in alike)
    return False


def _hides_the_score(wrapper: Any) -> bool:
    by_name = _is_named(wrapper, _FOR_REWARDS) or _is_named(wrapper, _FOR_LIVES)
    if by_name or vars(wrapper).get("terminal_on_life_loss"):
        return True
    if not isinstance(wrapper, gymnasium.RewardWrapper):
        return False
    twin = copy.copy(wrapper)  # calling it must not update the original's statistics
    with contextlib.suppress(Exception):
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(wrapper).items() if k != "env"}))
        return clips(twin.reward)
    return False


def _is_named(wrapper: Any, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(wrapper).__mro__)


def _bypass_normalizer(outer: list[Any]) -> None:
    """Disable observation-normalising wrappers, so that the agent keeps those statistics itself.

    Clips outside them are disabled too. Other outer changes, except stacking and reshaping, raise
    an `InputError`.
    """
    places = [place for place, each in enumerate(outer) if normalizes(each)]
    for each in outer[: places[-1] + 1] if places else ():
        plain = type(each) in (stock.TransformObservation, stock.DtypeObservation)
        if normalizes(each) or (plain and clips(each.func, each.observation_space.shape, True)):
            each.observation = _as_floats
        elif isinstance(each, gymnasium.ObservationWrapper) and not isinstance(each, _COMMUTING):
            raise InputError(
                f"{type(each).__name__} changes observations after they are normalised, so the "
                "statistics cannot be saved with the policy. Make the normaliser the outer one."
            )


def _as_floats(obs: Any) -> np.ndarray:
    return np.asarray(obs, np.float32)


def with_time_limit(factory: Callable[..., Any], limit: int | None) -> Any:
    """Return `factory()` with `limit`, unless that is None, in place of any time limit it has."""
    env = factory()
    if limit is None or not isinstance(env, gymnasium.Env):
        return env
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = math.inf  # type: ignore[assignment]
    return gymnasium.wrappers.TimeLimit(env, limit)


def with_rendering(factory: Callable[..., gymnasium.Env]) -> gymnasium.Env:
    """Return `factory()` in the render mode `rgb_array`, even if it takes no `render_mode`.

    It raises an `InputError` if the environment does not offer that mode.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            env = factory(render_mode="rgb_array")
    except TypeError:
        env = factory()
        env.unwrapped.render_mode = "rgb_array"
    except (AssertionError, ValueError, NotImplementedError) as error:
        factory().close()  # which raises if the mode was not the cause
        raise InputError(
            "It refuses render_mode='rgb_array', so it cannot be drawn. Add that to its "
            "render_modes, and return a picture from render."
        ) from error
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        raise InputError("'rgb_array' is not among its render_modes, so it cannot be drawn.")
    return env
