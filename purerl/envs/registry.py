"""From a name, as people spell it, to an environment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import gymnasium

from purerl.envs.base import Env
from purerl.envs.codes import Uint8
from purerl.envs.copies import Copies
from purerl.envs.games import Resize, Rewards
from purerl.envs.ids import atari_game
from purerl.envs.in_jax import Task
from purerl.envs.info import How, Wanted, chosen, mask_in_obs
from purerl.envs.simulators import Request, build
from purerl.envs.wrapped import Masked, Transformed
from purerl.envs.wrappers import listed, load
from purerl.errors import InputError, suggest

SimulatorName = Literal["auto", "envpool", "gymnasium", "ale"]
AtariProtocol = Literal["auto", "nature", "machado"]


def make(
    env: str | Task | gymnasium.Env | Callable[..., gymnasium.Env],
    num_envs: int = 1,
    *,
    simulator: SimulatorName = "auto",
    processes: int = 0,
    env_groups: int = 1,
    atari: AtariProtocol = "auto",
    atari_resize: Resize | None = None,
    atari_rewards: Rewards | None = None,
    max_episode_steps: int | None = None,
    options: Mapping[str, Any] | None = None,
    render: bool = False,
    wrappers: Sequence[Any] = (),
    info: Mapping[str, How] | Sequence[str] | None = None,
    action_mask: bool = False,
    uint8: Uint8 = "auto",
) -> Env:
    """A batch of environments. Seeds come from the key given to `reset`.

    Args:
        env: An envpool id, a Gymnasium id or `module:Id`, `purerl/Name-v0`, an id after
            `gymnax/`, `brax/`, `playground/`, `jumanji/` or `craftax/`, a function that returns a
            Gymnasium environment, such an environment to be copied, or a `Task`.
        simulator: Who runs an id that both know; by default envpool, but for toy text and
            for `options` that only Gymnasium's simulator has.
            `"ale"` runs Atari on ale-py, which is slower and can take snapshots.
        processes: Subprocesses that share Gymnasium environments with this one. With
            `num_envs` of them, each environment has its own.
        env_groups: envpool's environments as so many pools, which the pipelined loop lets take
            turns: one steps while the device chooses the next one's actions.
        atari: The protocol. `"auto"` is `"machado"` for ids with sticky actions (`ALE/…-v5`,
            `…-v0`) and `"nature"` for the others.
        atari_resize: By default frames average `"area"`s, as in the papers. `"bilinear"` skips
            a fifth of the screen's rows, and is for policies that were trained on it.
        atari_rewards: By default agents learn from rewards `"clipped"` to ±1, as in the papers.
            `"raw"` gives them the game's own. Scores are never clipped.
        max_episode_steps: Replaces the time limit, also one that a factory applies itself.
        options: Keyword arguments for the simulator, factory or task.
        render: Whether `render` is to be called.
        wrappers: Gymnasium's or your own, innermost first. Each is `"module:Name"`, or
            `{"module:Name": arguments}`, or a function of an environment.
        info: Keys to keep in `TimeStep.info`, each with how an episode's values are logged:
            `"sum"`, `"last"`, or None for not at all.
        action_mask: Whether the legal actions join each observation. See `purerl.masks`.
        uint8: Whether observations declared as 0 to 255 are `"pixels"`, and divided by 255, or
            small `"codes"`. By default they are codes if a short play shows none above 24.

    Examples:
        >>> env = purerl.envs.make("purerl/CartPole-v1", num_envs=2)
        >>> state, timestep = env.reset(jax.random.key(0))
        >>> env.step(state, np.array([0, 1]))[1].obs.shape
        (2, 4)
    """
    counts = ("num_envs", num_envs, 1), ("processes", processes, 0), ("env_groups", env_groups, 1)
    for key, value, least in counts:
        if not isinstance(value, int) or value < least:
            raise InputError(f"{key} should be an integer of at least {least}, not {value!r}.")
    for key, choice, kind in (
        ("simulator", simulator, SimulatorName),
        ("atari", atari, AtariProtocol),
        ("uint8", uint8, Uint8),
        ("atari_resize", atari_resize or "area", Resize),
        ("atari_rewards", atari_rewards or "clipped", Rewards),
    ):
        if choice not in (known := get_args(kind)):
            raise InputError(f"Unknown {key} '{choice}'.{suggest(choice, known)}")
    if not isinstance(action_mask, bool):
        raise InputError(f"action_mask should be True or False, not {action_mask!r}.")
    env = Copies(env) if isinstance(env, gymnasium.Env) else env
    recipe: dict[str, Any] = {
        "env": env,
        "num_envs": num_envs,
        "simulator": simulator,
        "processes": processes,
        "atari": atari,
        "max_episode_steps": max_episode_steps,
        "options": dict(options or {}),
    }
    # Only those that were given, so that a stored run which is handed this keeps its own.
    for key, given in (("atari_resize", atari_resize), ("atari_rewards", atari_rewards)):
        if given:
            if not atari_game(env):
                raise InputError(f"{key} is for Atari games, named by an id such as Breakout-v5.")
            recipe[key] = given
    entries, wanted = listed(wrappers), Wanted(chosen(info), action_mask, uint8)
    additions: dict[str, Any] = {
        "wrappers": entries,
        "info": wanted.keys,
        "action_mask": action_mask,
    }
    additions["uint8"] = uint8 != "auto" and uint8
    made = build(Request(**recipe, render=render, wanted=wanted, wrappers=load(entries)))
    if env_groups > 1:
        _split(made, env_groups)
        recipe["env_groups"] = env_groups
    if action_mask:
        made = Masked(made, from_info=not mask_in_obs(made.core.spec))
    made.recipe = recipe | {key: value for key, value in additions.items() if value}
    return made


def _split(env: Env, groups: int) -> None:
    if not env.simulator.startswith("envpool"):
        env.close()
        raise InputError(f"env_groups is for envpool, but {env.name} runs on {env.simulator}.")
    if isinstance(env, Transformed):
        raise InputError("env_groups cannot take turns within wrappers. Leave out one of the two.")
    if env.num_envs % groups:
        raise InputError(
            f"num_envs should be a multiple of env_groups, {groups}, not {env.num_envs}."
        )
    env.groups, env.cheap = groups, False
