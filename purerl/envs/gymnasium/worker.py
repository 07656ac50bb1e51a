"""Step a group of Gymnasium environments, and check that they follow Gymnasium's interface.

The group lives in this process, or in a subprocess that runs `serve`. It must not import JAX.
"""

import contextlib
import copy
import copyreg
import ctypes
import faulthandler
import importlib
import importlib.util
import os
import pickle
import random
import select
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np

from purerl.envs.gymnasium.wrapping import LOST_LIFE
from purerl.system import fast_paths
from purerl.system.streams import outliving_the_terminal

Outcome = tuple[float, bool, bool]  # plain numbers, which are quicker to send than arrays
Results = tuple[Any, Sequence[Outcome], dict[str, np.ndarray]]

_SPACES = ("observation_space", "action_space")


class BrokenContract(Exception):
    """Raised when an environment violates Gymnasium's interface."""


@contextlib.contextmanager
def silenced(active: bool = True) -> Iterator[None]:
    """If `active`, discard standard output and error in the block, including what C code writes."""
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
    """Swaps NumPy's, Python's and PyTorch's global generators for seeded ones within a block.

    So a seed fixes what an environment draws from them, and no other code disturbs that.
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


class _KeptGenerators(contextlib.nullcontext):
    """Stands in for `Generators` that are in place already.

    A swap drops the second Gaussian number that NumPy holds back, so this does too. Otherwise a run
    would depend on how its steps are grouped into calls.
    """

    def __enter__(self) -> None:
        globals_: Any = np.random
        globals_.set_bit_generator(globals_.get_bit_generator())


class EnvPayload(NamedTuple):
    """A pickled factory for a subprocess, with the user's module settings and registered ids."""

    factory: bytes
    modules: set[str]
    settings: dict[tuple[str, str], dict[str, Any]]
    ids: dict[str, bytes]

    def unpack(self) -> tuple[Callable[[], Any], Any]:
        """Return the factory, and any `Surroundings` that were pickled with it."""
        unpacked = pickle.loads(self.factory)
        for module in self.modules & {module for module, _ in self.settings}:
            with contextlib.suppress(ImportError):  # then its classes were pickled whole
                importlib.import_module(module)
        for (module, kind), values in self.settings.items():
            holder = sys.modules.get(module)
            for name, value in values.items() if holder else ():
                with contextlib.suppress(AttributeError, TypeError):  # it is read-only
                    setattr(getattr(holder, kind) if kind else holder, name, value)
        specs = {}
        for name, spec in self.ids.items():
            with contextlib.suppress(Exception):  # it may be one that is never made
                specs[name] = pickle.loads(spec)
        gymnasium.registry.update(specs)  # last, since a module that unpickling imports registers
        return unpacked


class Group:
    """Environments stepped one after another. Each resets on the call after its episode's end.

    `reset` and `step` return the observations `[B, ...]`, each row's reward, discount and whether
    it is its episode's last, and what the reader takes from `info`, as `[B, ...]`.
    """

    _holders: ClassVar[Any] = weakref.WeakValueDictionary()  # by the id of an environment

    def __init__(self) -> None:
        self._envs: list[Any] = []
        self._surroundings: Any = None
        self._parameters: Mapping[str, Any] = {}

    def open(self, setup: tuple[Any, int, bool, "Reader", int]) -> bool:
        """Create the environments, from `setup = (factory, count, quiet, reader, seed)`.

        `quiet` silences their output, and `seed` seeds the global generators for the constructors.
        `reader` extracts `info` in later steps. It returns True.
        """
        factory, count, self._quiet, self._read, seed = setup
        factory, self._surroundings = (factory, None) if callable(factory) else factory.unpack()
        with silenced(self._quiet), Generators(seed, sys.modules.get("torch")):
            for _ in range(count):
                self._hold(factory)
        self._observation = self._envs[0].observation_space
        self._action = self._envs[0].action_space
        self._boxed = hasattr(self._action, "low")  # even with no axis, a Box holds arrays
        self._rounded = self._boxed and self._action.dtype != np.float32
        self._modules, layer = set(), self._envs[0]
        while layer is not None:
            self._modules.add(type(layer).__module__)
            layer = vars(layer).get("env") if layer is not layer.unwrapped else None
        return True

    def assign(self, changes: bytes | None) -> bool:
        """Repeat the parent's pickled changes to what the environments read, and return True."""
        if changes:
            self._surroundings.assign(pickle.loads(changes))
        return True

    def plan(self, parameters: Mapping[str, Any]) -> bool:
        """Keep attributes to set before each episode from now on, and return True."""
        self._parameters = parameters
        return True

    def has_drawn(self, _: None) -> tuple[bool]:
        return (getattr(self._generators, "used", False),)

    def reset(self, seeds: Sequence[int]) -> Results:
        pairs = list(zip(self._envs, seeds, strict=True))
        self._ended = [True] * len(pairs)
        scopes = [getattr(sys.modules.get(name), "__dict__", {}) for name in self._modules]
        torch = sys.modules.get("torch")
        torch = torch if any(x is torch for scope in scopes for x in scope.values()) else None
        # Gymnasium's own simulators and self-contained ones use no global generator to swap.
        stock = self._surroundings or all(
            name.startswith(("gymnasium.envs.", "gymnasium.wrappers.common"))
            for name in self._modules
        )
        self._generators: Any = contextlib.nullcontext() if stock else Generators(seeds[0], torch)
        with silenced(self._quiet), self._generators:
            return self._gather([self._reset(env, seed) for env, seed in pairs])

    def step(self, actions: np.ndarray) -> Results:
        actions = actions.astype(self._action.dtype)
        if self._rounded:  # a bound may have been rounded outward
            actions = np.clip(actions, self._action.low, self._action.high)
        own = [actions[i, ...] for i in range(len(actions))] if self._boxed else actions
        rows = zip(self._envs, own, self._ended, strict=True)
        with self._generators:
            return self._gather(
                [self._reset(env) if ended else _step(env, action) for env, action, ended in rows]
            )

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Swap the global generators in for the whole block, as that costs more than a step."""
        generators = self._generators
        self._generators = _KeptGenerators() if isinstance(generators, Generators) else generators
        try:
            with generators:
                yield
        finally:
            self._generators = generators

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
                error.add_note("One copy was made. If only one can exist, set num_envs=1.")
            raise
        if id(env.unwrapped) in self._holders:
            raise BrokenContract(
                "Its function returns the same object each time, which cannot play several "
                "episodes at once. Make a new one in each call, or set num_envs=1."
            )
        self._holders[id(core := env.unwrapped)] = self
        for name in _SPACES:  # a space on the class would share one generator among all copies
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
        for name, value in self._parameters.items():
            env.set_wrapper_attr(name, copy.deepcopy(value))
        result = env.reset(seed=seed)
        paired = isinstance(result, tuple | list) and len(result) == 2
        if not (paired and isinstance(result[1], Mapping | None)):
            raise BrokenContract(f"reset should return (obs, info), not {result!r:.80}.")
        return result[0], (0.0, True, False), result[1] or {}

    def _gather(self, rows: list[tuple[Any, ...]]) -> Results:
        obs, outcomes, infos = zip(*rows, strict=True)
        batch = stack(obs, self._observation)
        began, self._ended = self._ended, [last for _, _, last in outcomes]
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
        (reward, not (terminated or info.get(LOST_LIFE)), bool(terminated or truncated)),
        info,
    )


def _single(name: str, value: Any) -> Any:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)  # PyTorch's
    if array.size != 1 or not (array.dtype.kind in "biuf" or hasattr(value, "__float__")):
        raise BrokenContract(f"step should return a single number as {name}, not {value!r:.80}.")
    return array.item()


def stack(rows: Sequence[Any], space: Any) -> Any:
    """Stack observations into a batch `[B, ...]` with the structure of their space.

    It raises `BrokenContract` if a part, shape or dtype does not fit the space.
    """
    inner = getattr(space, "spaces", None)
    if isinstance(inner, dict):
        return {key: stack(_part(rows, key), each) for key, each in inner.items()}
    if inner is not None:
        return tuple(stack(_part(rows, i), each) for i, each in enumerate(inner))
    try:
        batch = np.array(rows)
    except ValueError:  # rows of unequal shapes
        batch = np.array(None)
    if batch.shape[1:] == space.shape and batch.dtype.kind in "biuf":
        converted = batch.dtype is not space.dtype and space.dtype == np.uint8
        if converted and (batch.astype(np.uint8) != batch).any():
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
    """Call a method of `group`, and return its result, or on failure the error as text."""
    try:
        return getattr(group, method)(argument)
    except BrokenContract as error:
        return str(error)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        cause = f"It called sys.exit({error})." if isinstance(error, SystemExit) else cause
        return "\n".join([cause, "".join(traceback.format_exception(error))])


GIVEN = "has given "


class Reader:
    """Extracts the requested `info` keys and the action masks of a group, as arrays `[B, ...]`.

    Args:
        keys: For each key, the value to use when a step lacks it, and whether to use the episode's
            latest value instead.
        mask: The key under which to give the legal actions, if they are wanted.
        choices: The number of choices, summed over the action's components.
        awaited: Keys that have not appeared yet. `GIVEN + key` marks the rows that have one.
    """

    def __init__(
        self,
        keys: Mapping[str, tuple[Any, bool]],
        mask: str | None,
        choices: int,
        awaited: Sequence[str] = (),
    ) -> None:
        self._keys, self._mask, self._choices = keys, mask, choices
        self._awaited = awaited
        self._latest: dict[str, np.ndarray] = {}
        self._all_empty, self._defaults = not mask, dict[str, np.ndarray]()

    def __call__(
        self, envs: Sequence[Any], infos: Sequence[Any], began: list[bool], ended: list[bool]
    ) -> dict[str, np.ndarray] | str:
        """Gather the wanted `info` values and action masks of a step, as arrays `[B, ...]` by key.

        `began [B]` and `ended [B]` mark the first and last steps of episodes. A missing value gets
        its default, or for some keys the episode's latest. For a malformed value or mask it returns
        an error message instead.
        """
        self._all_empty = self._all_empty and not any(infos)
        if self._all_empty and self._defaults:
            return self._defaults
        self._defaults = found = {
            GIVEN + key: np.array([info.get(key) is not None for info in infos])
            for key in self._awaited
        }
        for key, (blank, held) in self._keys.items():
            if held and key in self._latest:
                rows = self._latest[key].copy()
                rows[began] = blank
            else:
                rows = np.full((len(infos), *blank.shape), blank)
            for row, info in enumerate(infos):
                if isinstance(value := info.get(key), float):  # the usual kind, and the quickest
                    rows[row] = value
                elif value is not None:
                    try:
                        rows[row] = np.reshape(value, blank.shape) if np.ndim(value) else value
                    except (TypeError, ValueError):
                        if blank.min() < 0:  # an `is_success` that the user did not request
                            continue
                        wanted = f"numbers of shape {blank.shape}" if blank.shape else "a number"
                        return f"info[{key!r}] should be {wanted}, not {value!r:.60}."
            found[key] = self._latest[key] = rows
        if self._mask:
            found[self._mask] = legal = np.ones((len(infos), self._choices), bool)
            for row, (env, info, over) in enumerate(zip(envs, infos, ended, strict=True)):
                if (mask := mask_of(env, info, over)) is not None and mask.size == self._choices:
                    legal[row] = mask.ravel() > 0
                elif not over:
                    given = "none" if mask is None else f"shape {mask.shape}"
                    return f"Its action mask needs {self._choices} entries, but it gave {given}."
        return found


def mask_of(env: Any, info: Mapping[str, Any], over: bool = False) -> np.ndarray | None:
    """Return the action mask from `info` or `action_masks()`, or None if there is none.

    Errors from that method are ignored once the episode is `over`.
    """
    if isinstance(mask := info.get("action_mask"), np.ndarray):
        return mask
    if mask is None:
        if not env.has_wrapper_attr("action_masks"):
            return None
        try:
            mask = env.get_wrapper_attr("action_masks")()
        except Exception:
            if not over:
                raise
            return None
    by_component = isinstance(mask, tuple | list) and np.ndim(mask[0] if mask else 0)
    return np.concatenate(mask) if by_component else np.asarray(mask)


_POLL_SECONDS = 0.002 if fast_paths.enabled("polling") else 0
_SECONDS_AS_AN_ORPHAN = 3
# A scheduler signals every process of a job, and the parent has a checkpoint to write first.
_PARENTS_SIGNALS = ("SIGINT", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


class _Pickler(pickle.Pickler):
    """Pickles an array of numbers as its shape, type and bytes, sooner than NumPy does."""

    @staticmethod
    def _reduce(array: np.ndarray) -> Any:
        if array.dtype.kind not in "biuf" or not array.size:
            return array.__reduce__()
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))

    dispatch_table: ClassVar[Any] = copyreg.dispatch_table | {np.ndarray: _reduce}  # type: ignore[misc]


def send(message: Any, pipe: Any) -> None:
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def receive(pipe: Any) -> Any:
    """Return the next pickled message from a pipe, polling briefly first to keep the core awake."""
    if os.name == "posix":
        poll, deadline = select.poll(), time.perf_counter() + _POLL_SECONDS
        poll.register(pipe, select.POLLIN)
        while not poll.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
    return pickle.load(pipe)


def serve() -> None:
    """Answer pickled (method, argument) requests on standard input until it closes.

    Replies go to standard output, and prints to standard error. It ignores signals such as SIGINT
    and SIGTERM, and dies with its parent.
    """
    for name in _PARENTS_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)  # SIG_IGN would be inherited
    lifeline = int(sys.argv.pop())
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # an environment must not read the requests
    os.dup2(2, 1)  # or print into the replies
    with (
        outliving_the_terminal(),
        _dying_with_parent(lifeline, requests.fileno(), replies.fileno()),
    ):
        group = Group()
        with contextlib.closing(group), contextlib.suppress(EOFError, BrokenPipeError), replies:
            while True:
                send(answer(group, *receive(requests)), replies)


@contextlib.contextmanager
def _dying_with_parent(lifeline: int, *pipes: int) -> Iterator[None]:
    """Within the block, kill this process 3 s after its parent has closed the `lifeline` pipe.

    A forked child does it, since a thread could not while an environment hangs in C. SIGURG makes
    this process print its stack. The child closes its copies of `pipes`. It works only on POSIX.
    """
    if os.name != "posix":
        yield
        return
    faulthandler.register(signal.SIGURG, 2)
    own, (done, finishing) = os.getpid(), os.pipe()
    if not (child := os.fork()):
        for descriptor in (1, 2, finishing, *pipes):
            os.close(descriptor)
        (poll := select.poll()).register(done, select.POLLIN)
        poll.register(lifeline, select.POLLIN)
        poll.poll()
        poll.unregister(lifeline)
        if not poll.poll(1000 * _SECONDS_AS_AN_ORPHAN) and os.getppid() == own:
            os.kill(own, signal.SIGKILL)
        os._exit(0)
    try:
        yield
    finally:
        os.write(finishing, b".")
        os.waitpid(child, 0)
