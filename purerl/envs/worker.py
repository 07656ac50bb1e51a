"""A group of Gymnasium environments.

It imports nothing of the package, so that `server` can load it in a subprocess without JAX.
"""

import contextlib
import copy
import ctypes
import importlib
import os
import pickle
import random
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

Outcome = tuple[float, bool, bool]  # plain numbers, which are quicker to send than arrays
Results = tuple[Any, Sequence[Outcome], dict[str, np.ndarray]]

_SPACES = ("observation_space", "action_space")
_LOST_LIFE = "purerl_lost_life"  # `scoring.LOST_LIFE`


class BrokenContract(Exception):
    """An environment does not keep to Gymnasium's interface."""


@contextlib.contextmanager
def silenced(active: bool = True) -> Iterator[None]:
    """Discard all output, also what C code writes, as PyBullet does whenever it connects."""
    if not active:
        yield
        return
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    sink = os.open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in saved:
            os.dup2(sink, descriptor)
        yield
    finally:
        _flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(sink)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


class Generators:
    """Seeded streams that take the place of NumPy's, Python's and PyTorch's global generators
    within a block. So a seed fixes what an environment draws there, and nothing else disturbs it.
    """

    def __init__(self, seed: int, torch: Any = None) -> None:
        # Hashed, so that they are not the streams of the environment's own generator.
        words = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(3).tolist()
        self._numpy, self._python = np.random.MT19937(words[0]), random.Random(words[1]).getstate()
        self._torch = torch
        self._tensors = torch and torch.Generator().manual_seed(words[2]).get_state()
        self._first = self._fingerprint()

    def __enter__(self, *exception: object) -> None:
        globals_: Any = np.random
        numpy, python = globals_.get_bit_generator(), random.getstate()
        globals_.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._numpy, self._python = numpy, python
        if self._torch:
            tensors = self._torch.get_rng_state()
            self._torch.set_rng_state(self._tensors)
            self._tensors = tensors

    __exit__ = __enter__  # each swaps the two sets

    @property
    def used(self) -> bool:
        return self._fingerprint() != self._first

    def _fingerprint(self) -> bytes:
        return pickle.dumps(
            (self._numpy.state, self._python, self._torch and self._tensors.numpy())
        )


class Parcel(NamedTuple):
    """A pickled factory, with what the program has set in modules and registered. See `copies`."""

    factory: bytes
    modules: set[str]
    settings: dict[tuple[str, str], dict[str, Any]]
    ids: dict[str, bytes]

    def unpack(self) -> Callable[[], Any]:
        import gymnasium

        factory = pickle.loads(self.factory)
        for module in self.modules & {module for module, _ in self.settings}:
            with contextlib.suppress(ImportError):  # then it came within the factory
                importlib.import_module(module)
        for (module, kind), values in self.settings.items():
            holder = sys.modules.get(module)
            for name, value in values.items() if holder else ():
                with contextlib.suppress(AttributeError, TypeError):  # it is read-only
                    setattr(getattr(holder, kind) if kind else holder, name, value)
        for name, spec in self.ids.items():
            with contextlib.suppress(Exception):  # it may be one that is never made
                gymnasium.registry[name] = pickle.loads(spec)
        return factory


class Group:
    """Environments stepped one after another. Each resets on the call after its episode's end.

    `reset` and `step` return the observations `[B, ...]`, each row's reward, discount and whether
    it is its episode's last, and what the reader takes from `info`, as `[B, ...]`.
    """

    _holders: ClassVar[Any] = weakref.WeakValueDictionary()  # by the id of an environment

    def __init__(self) -> None:
        self._envs: list[Any] = []

    def open(self, setup: tuple[Any, int, bool, bytes, int]) -> bool:
        """From a factory, a count, whether making and seeding are to print nothing, a pickled
        `readers.Reader`, and a seed for what constructors draw from global generators.
        """
        factory, count, self._quiet, reader, seed = setup
        self._read = pickle.loads(reader)
        factory = factory if callable(factory) else Parcel(**factory).unpack()
        with silenced(self._quiet), Generators(seed, sys.modules.get("torch")):
            for _ in range(count):
                self._hold(factory)
        self._observation = self._envs[0].observation_space
        self._action = self._envs[0].action_space
        self._boxed = hasattr(self._action, "low")  # even with no axis, a Box holds arrays
        self._modules, layer = set(), self._envs[0]
        while layer is not None:
            self._modules.add(type(layer).__module__)
            layer = vars(layer).get("env") if layer is not layer.unwrapped else None
        return True

    def has_drawn(self, _: None) -> tuple[bool]:
        return (getattr(self._generators, "used", False),)

    def reset(self, seeds: Sequence[int]) -> Results:
        pairs = list(zip(self._envs, seeds, strict=True))
        self._ended = np.ones(len(pairs), bool)
        scopes = [getattr(sys.modules.get(name), "__dict__", {}) for name in self._modules]
        torch = sys.modules.get("torch")
        torch = torch if any(x is torch for scope in scopes for x in scope.values()) else None
        # Gymnasium's own simulators draw from no global generator, and are spared the swapping.
        stock = all(
            name.startswith(("gymnasium.envs.", "gymnasium.wrappers.common"))
            for name in self._modules
        )
        self._generators = contextlib.nullcontext() if stock else Generators(seeds[0], torch)
        with silenced(self._quiet), self._generators:
            return self._gather([self._reset(env, seed) for env, seed in pairs])

    def step(self, actions: np.ndarray) -> Results:
        actions = actions.astype(self._action.dtype)
        if self._boxed and actions.dtype != np.float32:  # a bound may have been rounded outward
            actions = np.clip(actions, self._action.low, self._action.high)
        own = [actions[i, ...] for i in range(len(actions))] if self._boxed else actions
        rows = zip(self._envs, own, self._ended.tolist(), strict=True)
        with self._generators:
            return self._gather(
                [self._reset(env) if ended else _step(env, action) for env, action, ended in rows]
            )

    def render(self, _: None) -> np.ndarray:
        return np.asarray(self._envs[0].render())

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # each is closed, whatever another raises
            while self._envs:
                self._holders.pop(id((env := self._envs.pop()).unwrapped), None)
                stack.callback(env.close)

    def _hold(self, factory: Callable[[], Any]) -> None:
        try:
            env = factory()
        except Exception as error:
            if self._envs:
                error.add_note("The first could be made. If only one can exist, set num_envs=1.")
            raise
        if id(env.unwrapped) in self._holders:
            raise BrokenContract(
                "Its function returns the same object each time, which cannot play several "
                "episodes at once. Make a new one in each call, or set num_envs=1."
            )
        self._holders[id(core := env.unwrapped)] = self
        for name in _SPACES:  # one that the class holds would have one generator for all
            if hasattr(space := getattr(type(core), name, None), "sample") and name not in vars(
                core
            ):
                setattr(core, name, copy.deepcopy(space))
        self._envs.append(env)

    def _reset(self, env: Any, seed: int | None = None) -> tuple[Any, ...]:
        if seed is not None:  # environments draw from their spaces too
            for offset, name in enumerate(_SPACES, 1):
                if (space := getattr(env.unwrapped, name, None)) is not None:
                    space.seed(seed + offset)
        result = env.reset(seed=seed)
        paired = isinstance(result, tuple | list) and len(result) == 2
        if not (paired and isinstance(result[1], Mapping | None)):
            raise BrokenContract(f"reset should return (obs, info), not {result!r:.80}.")
        return result[0], (0.0, True, False), result[1] or {}

    def _gather(self, rows: list[tuple[Any, ...]]) -> Results:
        obs, outcomes, infos = zip(*rows, strict=True)
        batch = stack(obs, self._observation)
        began, self._ended = self._ended, np.array([last for _, _, last in outcomes])
        if isinstance(info := self._read(self._envs, infos, began, self._ended), str):
            raise BrokenContract(info)
        return batch, outcomes, info


def _step(env: Any, action: Any) -> tuple[Any, Outcome, Any]:
    result = env.step(action)
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        old = ""
        if count == 4:
            old = " That is the old Gym's form, which merges a time limit with an end."
        raise BrokenContract(
            f"step should return (obs, reward, terminated, truncated, info), not {count} "
            f"value{'s' * (count != 1)}.{old}"
        )
    obs, reward, terminated, truncated, info = result
    reward = float(reward if isinstance(reward, float) else _single("reward", reward))
    if not (isinstance(terminated, bool) and isinstance(truncated, bool)):
        terminated, truncated = _single("terminated", terminated), _single("truncated", truncated)
    info = info if hasattr(info, "get") else {}
    return (
        obs,
        (reward, not (terminated or info.get(_LOST_LIFE)), bool(terminated or truncated)),
        info,
    )


def _single(name: str, value: Any) -> Any:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)  # PyTorch's
    if array.size != 1 or not (array.dtype.kind in "biuf" or hasattr(value, "__float__")):
        raise BrokenContract(f"step should return a single number as {name}, not {value!r:.80}.")
    return array.item()


def stack(rows: Sequence[Any], space: Any) -> Any:
    """Observations as one batch, in the structure of their space."""
    inner = getattr(space, "spaces", None)
    if isinstance(inner, dict):
        return {key: stack(_part(rows, key), each) for key, each in inner.items()}
    if inner is not None:
        return tuple(stack(_part(rows, i), each) for i, each in enumerate(inner))
    with contextlib.suppress(ValueError):  # rows of unequal shapes
        batch = np.array(rows)
        if batch.shape[1:] == space.shape and batch.dtype.kind in "biuf":
            if space.dtype == np.uint8 != batch.dtype and (batch.astype(np.uint8) != batch).any():
                raise BrokenContract("An observation is no uint8, as its space says. Is it scaled?")
            return batch
    for row in rows:
        if (shape := np.array(row, object).shape) != space.shape:
            raise BrokenContract(
                f"An observation has shape {shape}, but the observation space says {space.shape}."
            )
    raise BrokenContract(f"Observations should be numbers, not {rows!r:.80}.")


def _part(rows: Sequence[Any], key: Any) -> list[Any]:
    try:
        return [row[key] for row in rows]
    except (LookupError, TypeError):
        raise BrokenContract(f"An observation lacks the part {key!r} of its space.") from None


def answer(group: Group, method: str, argument: Any) -> Any:
    """The method's result, or else the cause on one line and the environment's own traceback."""
    try:
        return getattr(group, method)(argument)
    except BrokenContract as error:
        return str(error)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        cause = f"It called sys.exit({error})." if isinstance(error, SystemExit) else cause
        return "\n".join([cause, "".join(traceback.format_exception(error))])
