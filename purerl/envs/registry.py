"""`make`: from an id, a factory or a task to a batch of environments on the right simulator.

To add a simulator, subclass `HostEnv` in a package beside this file, and choose it in `build`. A
suite that is written in JAX needs only an entry in `jax.suites.SUITES`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import gymnasium

from purerl.envs.atari.ale import Ale
from purerl.envs.atari.games import FOR_TWO_PLAYERS, Game, Resize, Rewards, find_game
from purerl.envs.base import Env
from purerl.envs.games import jaxmarl, pettingzoo
from purerl.envs.games.pettingzoo import Opponent
from purerl.envs.games.players import Players
from purerl.envs.games.team import STATE
from purerl.envs.gymnasium.copies import Copies, is_own
from purerl.envs.gymnasium.env import Gymnasium
from purerl.envs.gymnasium.wrapping import with_rendering, with_time_limit
from purerl.envs.ids import (
    atari_game,
    best_on_envpool,
    envpool_tasks,
    gymnasium_spec,
    on_gymnasium,
    refuse_missing_simulator,
)
from purerl.envs.info import NOTHING, InfoRequest, MissingInfoError, Reduction, chosen, mask_in_obs
from purerl.envs.jax.env import JaxEnv, Task
from purerl.envs.jax.suites import SUITES, suite_task
from purerl.envs.jax.tasks import TASKS
from purerl.envs.jax.twins import TWINS, Twin
from purerl.envs.spaces import Uint8, with_critic_only
from purerl.envs.transforms import Masked, NotPure, Transformed
from purerl.envs.wrappers import (
    Wrapper,
    all_pure,
    as_functions,
    listed,
    load,
    repeats,
    wrap_gymnasium,
)
from purerl.errors import InputError, suggest
from purerl.system.user_modules import import_own

SimulatorName = Literal["auto", "envpool", "gymnasium", "ale"]
AtariProtocol = Literal["auto", "nature", "machado"]


def make(
    env: str | Task | gymnasium.Env | Callable[..., gymnasium.Env],
    num_envs: int = 1,
    *,
    simulator: SimulatorName = "auto",
    processes: int | Literal["auto"] = "auto",
    env_groups: int = 1,
    atari: AtariProtocol = "auto",
    atari_resize: Resize | None = None,
    atari_rewards: Rewards | None = None,
    max_episode_steps: int | None = None,
    options: Mapping[str, Any] | None = None,
    render: bool = False,
    wrappers: Sequence[Any] = (),
    info: Mapping[str, Reduction] | Sequence[str] | None = None,
    action_mask: bool = False,
    uint8: Uint8 = "auto",
    max_set_size: int | None = None,
    critic_only: Sequence[str] = (),
    opponent: Opponent | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Env:
    """Create a batch of environments. They are seeded by the key given to `reset`.

    Args:
        env: An envpool id, a Gymnasium id or `module:Id`, `purerl/Name-v0`, an id after
            `gymnax/`, `brax/`, `playground/`, `jumanji/`, `craftax/`, `jaxmarl/` or `pettingzoo/`,
            a function that returns an environment of Gymnasium or PettingZoo, a Gymnasium
            environment to be copied, or a `Task`.
        num_envs: The number of environments. A game of several agents has a row for each of them.
        simulator: The backend for an id that several have. The default is envpool, except for toy
            text and for `options` that only Gymnasium's simulator has. Classic control then trains
            on a twin in JAX, and is evaluated on envpool. `"ale"` runs Atari on ale-py, which is
            slower and can take snapshots.
        processes: Subprocesses that share Gymnasium environments with this one. With
            `num_envs` of them, each environment has its own. `"auto"` uses the other cores if a
            step is costly, and the environment would behave the same there.
        env_groups: The number of separate envpool pools. The pipelined loop alternates between
            them: one steps while the device chooses the next one's actions.
        atari: The protocol. `"auto"` is `"machado"` for ids with sticky actions (`ALE/…-v5`,
            `…-v0`) and `"nature"` for the others.
        atari_resize: By default frames are resized by `"area"`, as in the papers. `"bilinear"`
            skips a fifth of the screen's rows, and is for policies that were trained on it.
        atari_rewards: By default agents learn from rewards `"clipped"` to ±1, as in the papers.
            `"raw"` gives them the game's own. Scores are never clipped.
        max_episode_steps: Replaces the time limit, also one that a factory applies itself. The
            limit of a game of several agents can only be lowered.
        options: Keyword arguments for the simulator, factory or task.
        render: Whether `render` is to be called.
        wrappers: Gymnasium's or your own, innermost first. Each is `"module:Name"`, or
            `{"module:Name": arguments}`, or a function of an environment.
        info: Keys to keep in `TimeStep.info`, each with how an episode's values are logged:
            `"sum"`, `"last"`, or None for not at all.
        action_mask: Whether to append the mask of legal actions to each observation. See
            `purerl.masks`.
        uint8: Whether observations declared as 0 to 255 are `"pixels"`, and divided by 255, or
            small `"codes"`. By default they are codes if a short play shows none above 24.
        max_set_size: The most things in a `Sequence` of the observation, to which it is padded.
        critic_only: Keys of a `Dict` observation that the policy is not to see. In a game of
            several agents, `"state"` adds the whole state as such a part.
        opponent: For a PettingZoo game of two players, who plays one of them: `"random"`, or a
            function of an observation and a NumPy generator, or its `module:name`.
        parameters: First values of what `set_parameters` may change: a Gymnasium environment's or
            a `Task`'s attributes, gymnax's params, or envpool's options.

    Examples:
        >>> env = purerl.envs.make("purerl/CartPole-v1", num_envs=2)
        >>> state, timestep = env.reset(jax.random.key(0))
        >>> env.step(state, np.array([0, 1]))[1].obs.shape
        (2, 4)
    """
    counts = [("num_envs", num_envs, 1), ("env_groups", env_groups, 1)]
    counts += [] if processes == "auto" else [("processes", processes, 0)]
    counts += [] if max_set_size is None else [("max_set_size", max_set_size, 1)]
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
    # Record only the ones given, so that a stored run that receives this batch keeps its own.
    for key, given in (("atari_resize", atari_resize), ("atari_rewards", atari_rewards)):
        if given:
            if not atari_game(env):
                raise InputError(f"{key} is for Atari games, named by an id such as Breakout-v5.")
            recipe[key] = given
    entries, wanted = listed(wrappers), InfoRequest(chosen(info), action_mask, uint8)
    additions: dict[str, Any] = {
        "wrappers": entries,
        "info": wanted.keys,
        "action_mask": action_mask,
    }
    additions["uint8"] = uint8 != "auto" and uint8
    hidden = (critic_only,) if isinstance(critic_only, str) else tuple(critic_only)
    more: Any = {"max_set_size": max_set_size, "critic_only": hidden, "opponent": opponent}
    additions |= (more := more | {"parameters": dict(parameters or {})})
    more |= {"render": render, "wanted": wanted, "wrappers": load(entries)}
    request = Request(**recipe, **more, in_groups=env_groups > 1)
    made = _with_players(build(request), request)
    if max_set_size and not any(x.is_set and x.shape[0] == max_set_size for x in made.spec.parts):
        raise InputError(f"max_set_size has no effect, since {made.name} has no Sequence.")
    if hidden:
        made.spec = with_critic_only(made.spec, hidden, made.name)
    if parameters:
        made.set_parameters(None, parameters)
    if env_groups > 1:
        _split(made, env_groups)
        recipe["env_groups"] = env_groups
    if action_mask or (made.core.team and made.core.team.choices):
        made = Masked(made, from_info=not mask_in_obs(made.core.spec))
    made.recipe = recipe | {key: value for key, value in additions.items() if value}
    return made


def _with_players(env: Env, request: "Request") -> Env:
    """Return a batch of games with a row for each agent, and any other batch as it is."""
    if request.opponent is not None and not (env.core.team and env.core.in_python):
        raise InputError(f"An opponent is for PettingZoo's games, and {env.name} is none of those.")
    if (team := env.core.team) is None:
        return env
    if request.wrappers or request.wanted.keys:
        raise InputError(f"{env.name} has several agents, and wrappers and info are for one.")
    if request.wanted.mask and not team.choices:
        raise InputError(f"action_mask: {env.name} has none.")
    if team.limit and team.limit[1] not in request.parameters:  # which may change it as it runs
        (own, option), limit = team.limit, request.max_episode_steps
        if limit and limit > own:
            raise InputError(
                f"max_episode_steps: {env.name} ends its episodes after {own:,} steps, which can "
                f"be lowered but not raised to {limit:,}. Its own {option} sets them."
            )
        env.time_limit, env.time_limited = limit or own, True
    return Players(env, team, request.wanted.uint8)


def _split(env: Env, groups: int) -> None:
    if not env.simulator.startswith("envpool"):
        env.close()
        raise InputError(f"env_groups is for envpool, but {env.name} runs on {env.simulator}.")
    if isinstance(env, Transformed):
        raise InputError("env_groups cannot be combined with wrappers. Leave out one of them.")
    if env.num_envs % groups:
        raise InputError(
            f"num_envs should be a multiple of env_groups, {groups}, not {env.num_envs}."
        )
    env.groups, env.cheap = groups, False


_NOT_ATARI = "ale-py and its snapshots are for Atari games, named by an id such as Breakout-v5."


@dataclasses.dataclass(frozen=True)
class Request:
    """The validated arguments of `make`."""

    env: Any
    num_envs: int
    simulator: str
    processes: int | Literal["auto"]
    atari: str
    max_episode_steps: int | None
    options: dict[str, Any]
    render: bool
    wanted: InfoRequest
    wrappers: Sequence[Wrapper]
    atari_resize: Resize = "area"
    atari_rewards: Rewards = "clipped"
    in_groups: bool = False
    max_set_size: int | None = None
    critic_only: tuple[str, ...] = ()
    opponent: Opponent | None = None
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def with_limit(self) -> dict[str, Any]:
        """The `options`, with `max_episode_steps` added if it is set."""
        limit = self.max_episode_steps
        return self.options | ({} if limit is None else {"max_episode_steps": limit})


def build(request: Request) -> Env:
    """Choose the simulator for a request, and create its batch of environments.

    It tries in turn: JAX tasks, factories, Atari games, envpool and Gymnasium's ids.
    """
    env, simulator = request.env, request.simulator
    if simulator == "ale" and not (isinstance(env, str) and atari_game(env)):
        raise InputError(_NOT_ATARI)
    if isinstance(env, Task) or (isinstance(env, str) and in_jax(env)):
        return _in_jax(request)
    if callable(env):
        return _from_factory(request)
    if not isinstance(env, str):
        raise InputError(f"env should be an id or a function that makes one, not {env!r}.")
    if env.startswith(pettingzoo.PREFIX):
        factory = functools.partial(pettingzoo.make_game, env, **request.options)
        return _gymnasium(request, env, factory, request.max_episode_steps)
    if simulator == "envpool" and env not in (known := envpool_tasks()) and not find_game(env):
        problem = f"has no environment '{env}'.{suggest(env, known)}"
        raise InputError(f"envpool {problem if known else 'cannot be imported here.'}")
    if game := atari_game(env):
        return _atari(request, game)
    if simulator == "envpool" or (simulator == "auto" and _suits_envpool(request)):
        return _on_envpool(request)
    return _from_id(request)


def _suits_envpool(request: Request) -> bool:
    """Return whether envpool is best for an id. Gymnasium has attributes where it has no option."""
    if not best_on_envpool(request.env, request.options):
        return False
    from purerl.envs.envpool.env import option_names

    has_all = request.parameters.keys() <= option_names(request.env)
    return has_all or not on_gymnasium(request.env, request.options)


def _in_jax(request: Request) -> Env:
    task, name = request.env, request.env if isinstance(request.env, str) else None
    if name and name.startswith(jaxmarl.PREFIX):
        task = jaxmarl.JaxMarl(name, request.options, STATE in request.critic_only)
    elif name:
        task = (_task if name in TASKS else suite_task)(name, request.options)
    count, wrappers = repeats(request.wrappers)
    wanted = NOTHING if hasattr(task, "team") else request.wanted
    env = JaxEnv(task, request.num_envs, request.max_episode_steps, name, wanted, count)
    try:
        return as_functions(env, wrappers)
    except NotPure as error:
        raise InputError(f"{error}. But {env.name} runs in JAX.") from None


def _on_envpool(request: Request) -> Env:
    """Create the batch on envpool or its twin, or on Gymnasium if a wrapper or `info` needs that.

    If Gymnasium is not to make that id, each environment is an envpool of one behind its interface.
    """
    from purerl.envs.envpool.env import EnvPool, OneOfPool

    name, options = request.env, request.with_limit
    if request.simulator == "auto":
        refuse_missing_simulator(name, request.options)
    count, wrappers = repeats(request.wrappers)
    size, wanted = request.num_envs, request.wanted
    real = functools.partial(EnvPool, name, size, options, request.render, wanted, count)
    special = request.options or request.render or request.in_groups or wanted.keys or wanted.mask
    special = special or request.parameters
    try:
        if request.simulator == "auto" and name in TWINS and not special:
            return as_functions(Twin(name, size, request.max_episode_steps, count, real), wrappers)
        return as_functions(real(), wrappers)
    except (NotPure, MissingInfoError) as error:
        if request.simulator == "auto" and on_gymnasium(name, request.options):
            return _from_id(request)
        if isinstance(error, MissingInfoError) and all_pure(wrappers):  # which add nothing to info
            raise
    made = _gymnasium(request, name, functools.partial(OneOfPool, name, options))
    made.simulator = f"{made.simulator}, one envpool for each"
    return made


def _from_id(request: Request) -> Env:
    # Pass the spec, not the id, since a subprocess lacks this process's registrations. Gymnasium's
    # checker would only put its own traceback before purerl's message.
    spec = dataclasses.replace(gymnasium_spec(request.env, TASKS), disable_env_checker=True)
    factory = functools.partial(gymnasium.make, spec, **request.with_limit)
    return _gymnasium(request, request.env, factory)


def _from_factory(request: Request) -> Env:
    factory, limit = request.env, request.max_episode_steps
    name = getattr(getattr(factory, "func", factory), "__name__", "the factory")
    return _gymnasium(request, name, functools.partial(factory, **request.options), limit)


def _gymnasium(
    request: Request, name: str, factory: Callable[..., Any], limit: int | None = None
) -> Gymnasium:
    factory = functools.partial(with_rendering, factory) if request.render else factory
    players = STATE in request.critic_only, _opponent(request.opponent)
    factory = functools.partial(pettingzoo.as_one_env, factory, *players)
    factory = functools.partial(with_time_limit, factory, limit)
    if request.wrappers:
        factory = functools.partial(wrap_gymnasium, factory, tuple(request.wrappers))
    processes = 0 if request.render and request.processes == "auto" else request.processes
    sizes = request.num_envs, processes
    return Gymnasium(factory, name, *sizes, request.wanted, request.max_set_size)


def _opponent(given: Any) -> Opponent | None:
    if given is None or given == "random" or callable(given):
        return given
    module, _, name = str(given).partition(":")
    found = getattr(import_own(module, given), name, None) if name else None
    # A config may be someone else's, so by name it calls nothing of a library's.
    if not (callable(found) and is_own(getattr(found, "__module__", None) or "")):
        raise InputError(f"An opponent is random, or module:function of your own, not {given!r}.")
    return found


def _atari(request: Request, game: Game) -> Env:
    """Create a batch of Atari games. With wrappers, a Gymnasium id means its raw game.

    Otherwise they run on envpool, or on ale-py if that is asked for or envpool lacks the game.
    Two-player games, masks and conflicting options raise an `InputError`.
    """
    simulator, options, wanted = request.simulator, request.with_limit, request.wanted
    if game.rom in FOR_TWO_PLAYERS:  # the emulator would end the process
        raise InputError(f"{request.env} is a game for two players, and an agent here acts alone.")
    if (
        request.wrappers
        and simulator in ("auto", "gymnasium")
        and request.env in gymnasium.registry
    ):
        if (request.atari, request.atari_rewards) != ("auto", "clipped"):
            raise InputError(
                f"With wrappers, {request.env} is Gymnasium's raw game, with no Atari protocol. "
                f"To wrap the preprocessed game, name it {game.task}."
            )
        return _from_id(request)
    if simulator == "gymnasium":
        raise InputError(
            "The Atari protocols run on envpool or ale-py. For Gymnasium's Atari, give an id of "
            "its own and your wrappers, or a factory that applies them."
        )
    protocol = game.protocol if request.atari == "auto" else request.atari
    game = game._replace(
        protocol=protocol, resize=request.atari_resize, rewards=request.atari_rewards
    )
    if simulator == "ale" and request.wrappers:
        raise InputError("ale-py's snapshots cannot hold the state of wrappers.")
    if wanted.mask:
        raise InputError(f"action_mask: {game.task} has none.")
    env: Env
    if simulator == "ale" or (simulator == "auto" and game.task not in envpool_tasks()):
        env = Ale(game, request.num_envs, options, wanted)
    elif game.task not in envpool_tasks():
        raise InputError(f"envpool cannot play {game.task} here. Try simulator=ale.")
    else:
        from purerl.envs.atari.pool import Atari

        env = Atari(game, request.num_envs, options, request.render, wanted)
    if repeats(request.wrappers)[0] > 1:
        raise InputError(f"{game.task} repeats actions itself. Set env_options.frame_skip.")
    try:
        return as_functions(env, repeats(request.wrappers)[1])
    except NotPure as error:
        raise InputError(f"{error}. Gymnasium's raw game is ALE/{game.task}.") from None


def in_jax(name: str) -> bool:
    return name in TASKS or name.startswith((*SUITES, jaxmarl.PREFIX))


def _task(name: str, options: Mapping[str, Any]) -> Task:
    known = inspect.signature(TASKS[name]).parameters
    for key in options:
        if key not in known:
            raise InputError(f"{name} has no option '{key}'.{suggest(key, known) if known else ''}")
    return TASKS[name](**options)
