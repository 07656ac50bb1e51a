"""Which simulator runs an environment, with the wrappers that it is to have."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from purerl.envs import probes, suites
from purerl.envs.base import Env
from purerl.envs.bit_flip import BitFlip
from purerl.envs.cartpole import CartPole
from purerl.envs.catch import Catch
from purerl.envs.copies import layers
from purerl.envs.games import FOR_TWO_PLAYERS, Game, Resize, Rewards, find_game
from purerl.envs.gym import Gymnasium, drawing
from purerl.envs.gymnax_task import PREFIX, Gymnax
from purerl.envs.ids import (
    atari_game,
    best_on_envpool,
    envpool_tasks,
    gymnasium_spec,
    on_gymnasium,
    refuse_missing_simulator,
)
from purerl.envs.in_jax import JaxEnv, Task
from purerl.envs.info import Lacks, Wanted
from purerl.envs.recall import Recall
from purerl.envs.swingup import Swingup
from purerl.envs.transforms import NotPure
from purerl.envs.wrappers import Wrapper, all_pure, around, as_functions, repeats
from purerl.errors import InputError, suggest

TASKS: dict[str, Callable[..., Task]] = {
    "purerl/CartPole-v1": CartPole,
    "purerl/Swingup-v0": Swingup,
    "purerl/Catch-v0": Catch,
    "purerl/Recall-v0": Recall,
    "purerl/BitFlip-v0": BitFlip,
    "purerl/ProbeValue-v0": probes.ProbeValue,
    "purerl/ProbeObservation-v0": probes.ProbeObservation,
    "purerl/ProbeDiscount-v0": probes.ProbeDiscount,
    "purerl/ProbeAction-v0": probes.ProbeAction,
    "purerl/ProbeTimeLimit-v0": probes.ProbeTimeLimit,
}
_NOT_ATARI = "ale-py and its snapshots are for Atari games, named by an id such as Breakout-v5."


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `make`, checked."""

    env: Any
    num_envs: int
    simulator: str
    processes: int
    atari: str
    max_episode_steps: int | None
    options: dict[str, Any]
    render: bool
    wanted: Wanted
    wrappers: Sequence[Wrapper]
    atari_resize: Resize = "area"
    atari_rewards: Rewards = "clipped"

    @property
    def with_limit(self) -> dict[str, Any]:
        """The `options`, and the time limit if there is one."""
        limit = self.max_episode_steps
        return self.options | ({} if limit is None else {"max_episode_steps": limit})


def build(request: Request) -> Env:
    env, simulator = request.env, request.simulator
    if simulator == "ale" and not (isinstance(env, str) and atari_game(env)):
        raise InputError(_NOT_ATARI)
    if isinstance(env, Task) or (isinstance(env, str) and in_jax(env)):
        return _in_jax(request)
    if callable(env):
        return _from_factory(request)
    if not isinstance(env, str):
        raise InputError(f"env should be an id or a function that makes one, not {env!r}.")
    if simulator == "envpool" and env not in (known := envpool_tasks(env)) and not find_game(env):
        problem = f"has no environment '{env}'.{suggest(env, known)}"
        raise InputError(f"envpool {problem if known else 'cannot be imported here.'}")
    if game := atari_game(env):
        return _atari(request, game)
    if simulator == "envpool" or (simulator == "auto" and best_on_envpool(env, request.options)):
        return _on_envpool(request)
    return _from_id(request)


def _in_jax(request: Request) -> Env:
    task, name = request.env, request.env if isinstance(request.env, str) else None
    if name:
        foreign: Any = Gymnax.named if name.startswith(PREFIX) else suites.named
        task = (_task if name in TASKS else foreign)(name, request.options)
    count, wrappers = repeats(request.wrappers)
    env = JaxEnv(task, request.num_envs, request.max_episode_steps, name, request.wanted, count)
    try:
        return as_functions(env, wrappers)
    except NotPure as error:
        raise InputError(f"{error}. But {env.name} runs in JAX.") from None


def _on_envpool(request: Request) -> Env:
    """Or on Gymnasium, for wrappers or keys of `info` that need it."""
    from purerl.envs.one_of_pool import OneOfPool
    from purerl.envs.pool import EnvPool

    name, options = request.env, request.with_limit
    if request.simulator == "auto":
        refuse_missing_simulator(name, request.options)
    count, wrappers = repeats(request.wrappers)
    try:
        env = EnvPool(name, request.num_envs, options, request.render, request.wanted, count)
        return as_functions(env, wrappers)
    except (NotPure, Lacks) as error:
        if request.simulator == "auto" and on_gymnasium(name, request.options):
            return _from_id(request)
        if isinstance(error, Lacks) and all_pure(wrappers):  # which add nothing to info
            raise
    made = _gymnasium(request, name, functools.partial(OneOfPool, name, options))
    made.simulator = f"{made.simulator}, one envpool for each"
    return made


def _from_id(request: Request) -> Env:
    # The spec, not the id: a subprocess knows nothing of what this one has registered.
    # Gymnasium's checker would only put its own traceback before a message of ours.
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
    factory = functools.partial(drawing, factory) if request.render else factory
    factory = functools.partial(_limited, factory, limit)
    if request.wrappers:
        factory = functools.partial(around, factory, request.wrappers)
    return Gymnasium(factory, name, request.num_envs, request.processes, request.wanted)


def _atari(request: Request, game: Game) -> Env:
    """With wrappers, an id of Gymnasium's own is its raw game, since they bring the protocol."""
    from purerl.envs.ale import Ale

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
                f"For that within the wrappers, name it {game.task}."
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
    if simulator == "ale" or (simulator == "auto" and game.task not in envpool_tasks(game.task)):
        env = Ale(game, request.num_envs, options, wanted)
    elif game.task not in envpool_tasks(game.task):
        raise InputError(f"envpool cannot play {game.task} here. Try simulator=ale.")
    else:
        from purerl.envs.atari import Atari

        env = Atari(game, request.num_envs, options, request.render, wanted)
    if repeats(request.wrappers)[0] > 1:
        raise InputError(f"{game.task} repeats actions itself. Set env_options.frame_skip.")
    try:
        return as_functions(env, repeats(request.wrappers)[1])
    except NotPure as error:
        raise InputError(f"{error}. Gymnasium's raw game is ALE/{game.task}.") from None


def in_jax(name: str) -> bool:
    return name in TASKS or name.startswith((PREFIX, *suites.SUITES))


def _task(name: str, options: Mapping[str, Any]) -> Task:
    known = inspect.signature(TASKS[name]).parameters
    for key in options:
        if key not in known:
            raise InputError(f"{name} has no option '{key}'.{suggest(key, known) if known else ''}")
    return TASKS[name](**options)


def _limited(factory: Callable[..., Any], limit: int | None) -> Any:
    env = factory()
    if limit is None or not isinstance(env, gymnasium.Env):
        return env
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = math.inf  # type: ignore[assignment]
    return gymnasium.wrappers.TimeLimit(env, limit)
