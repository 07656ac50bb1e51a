"""A `Simulator` that divides Gymnasium environments among this process and subprocesses."""

import contextlib
import copy
import os
import pickle
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from purerl.envs import spaces
from purerl.envs.base import as_picture
from purerl.envs.gymnasium import copies, worker
from purerl.envs.gymnasium.hangs import Call
from purerl.envs.gymnasium.isolation import Surroundings
from purerl.envs.info import SUCCESS
from purerl.envs.spaces import pack
from purerl.errors import InputError, RunError
from purerl.types import Part, Spec, TimeStep

Factory = Callable[[], gymnasium.Env]

_SECONDS_TO_CLOSE = 60

# The subprocess takes this process's import path first, so that it finds the same purerl.
_SERVE = (
    "import sys; sys.path[:] = sys.argv[2:]; del sys.argv[2:]; "
    "from purerl.envs.gymnasium.worker import serve; serve()"
)


class CannotOpen(RunError):
    """Raised when an environment that was made once cannot be made again, as with a singleton."""


def pybullet_loaded() -> bool:
    """Return whether PyBullet is imported, whose environments print from C as they start."""
    return "pybullet" in sys.modules


class _Local:
    """A worker in this process. It steps in `reply`, so that the learner is started first.

    A reply is the group's results, or an error message.
    """

    pid = None

    def __init__(self) -> None:
        self.group = worker.Group()

    def request(self, method: str, argument: Any) -> None:
        self._request = method, argument

    def reply(self) -> Any:
        return worker.answer(self.group, *self._request)

    def close(self) -> None:
        self.group.close()


class _Remote:
    """A worker in a subprocess, which exits when its input closes, as when this process dies.

    It does not use multiprocessing: fork is unsafe beside JAX's threads, and spawn would run a
    user's script a second time.
    """

    def __init__(self) -> None:
        watched, lifeline = os.pipe()
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE, str(watched), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[watched] if os.name == "posix" else [],
        )
        os.close(watched)
        self.pid, self._unanswered = self._process.pid, list[str]()
        self.close = weakref.finalize(self, _end, self._process, self._unanswered, lifeline)

    def request(self, method: str, argument: Any) -> None:
        self._unanswered.append(method)
        self._write((method, argument))

    def reply(self) -> Any:
        try:
            reply = worker.receive(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            reply = None
        self._unanswered.clear()
        if reply is None:
            self.close()
            return f"Its subprocess died with exit status {self._process.returncode}."
        return reply

    def _write(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `reply` reports a dead process
            worker.send(message, self._process.stdin)


def _end(process: Any, unanswered: list[str], lifeline: int) -> None:
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    try:
        process.wait(timeout=2 if unanswered else _SECONDS_TO_CLOSE)  # a busy worker may hang
    except subprocess.TimeoutExpired:
        if not unanswered:
            text = f"An environment's close() took over {_SECONDS_TO_CLOSE} s, and was cut off."
            warnings.warn(text, stacklevel=1)
    finally:
        process.kill()
        process.wait()
        os.close(lifeline)


class WorkerPool:
    """Steps Gymnasium environments, divided in order among worker processes.

    This process takes the first share, unless there is a subprocess for every environment.

    Attributes:
        given: The awaited `info` keys that have appeared so far.
        guessed: The uint8 images that are only guessed to hold codes and not pixels.
    """

    def __init__(self, name: str) -> None:
        self._name, self.gives_success = name, False
        self.given: set[str] = set()
        self.guessed: list[Part] = []
        self._groups: list[_Local | _Remote] = []

    def open(
        self,
        spec: Spec,
        factory: Factory,
        count: int,
        processes: int,
        modules: set[str],
        reader: worker.Reader,
        seed: int,
        surroundings: Surroundings | None = None,
    ) -> None:
        """Make `count` environments, in a pool that is new or has been closed.

        `modules` names the modules of the environment's classes. `seed` seeds the global random
        generators while constructors run. Subprocesses follow changes to the `surroundings`.
        """
        self._spec, self._waiting = spec, True
        self._surroundings = surroundings and surroundings.from_now()
        local = int(processes < count)
        rows = np.array_split(np.arange(count), processes + local)
        self._shares = [slice(int(share[0]), int(share[-1]) + 1) for share in rows]
        self._groups = [_Local() for _ in range(local)]
        self._groups += [_Remote() for _ in range(processes)]
        payload: Any = None
        if processes:
            code = cloudpickle.dumps((factory, surroundings))
            packed = code, modules, copies.own_settings(), copies.own_ids()
            payload = worker.EnvPayload(*packed)
        for group, share in zip(self._groups, rows, strict=True):
            own = payload if group.pid else factory
            setup = own, len(share), pybullet_loaded(), copy.deepcopy(reader), seed + int(share[0])
            group.request("open", setup)
        try:
            self._replies("its constructor")
        except RunError as error:
            raise CannotOpen(str(error)) from None

    def reset(self, seeds: list[int]) -> TimeStep:
        self._pass_on_changes()
        for group, share in zip(self._groups, self._shares, strict=True):
            group.request("reset", seeds[share])
        return self.recv("reset")

    def send(self, action: np.ndarray) -> None:
        self._pass_on_changes()
        for group, share in zip(self._groups, self._shares, strict=True):
            group.request("step", action[share])

    def recv(self, what: str = "step") -> TimeStep:
        replies = self._replies(what)

        def rows(dtype: Any, *shape: int) -> Any:  # NumPy's arrays stand in for JAX's
            return np.empty((self._shares[-1].stop, *shape), dtype)

        obs = rows(self._spec.obs_dtype, *self._spec.obs_shape)
        found = replies[0][2].items()
        info = {k: rows(x.dtype, *x.shape[1:]) for k, x in found if not k.startswith(worker.GIVEN)}
        self._write(replies, into := TimeStep(obs, rows("f4"), rows("f4"), rows(bool), info))
        return into

    @contextlib.contextmanager
    def stepping(self, action: np.ndarray, into: TimeStep) -> Iterator[Callable[[], None]]:
        """Yield a function that steps on what `action` then holds, and writes `into` a time step.

        Until the block ends, this thread must run nothing else that uses the global generators.
        """

        def step() -> None:
            self.send(action)
            self._write(self._replies("step"), into)

        local = [each.group for each in self._groups if isinstance(each, _Local)]
        with local[0].keeping_generators() if local else contextlib.nullcontext():
            yield step

    def _pass_on_changes(self) -> None:
        if self._surroundings and (changes := self._surroundings.changes()):
            for group in self._groups:
                group.request("assign", group.pid and cloudpickle.dumps(changes))
            self._replies("a change of its settings")

    def _write(self, replies: list[worker.Results], into: Any) -> None:
        for (obs, outcomes, info), share in zip(replies, self._shares, strict=True):
            try:
                spaces.refuse_bright(self.guessed, obs)
                into.obs[share] = pack(self._spec, obs)
            except InputError as error:
                self.close()
                raise RunError(f"The environment {self._name} failed: {error}") from error
            rewards, discounts, lasts = into.reward, into.discount, into.last
            for row, outcome in enumerate(outcomes, share.start):  # quicker than three conversions
                rewards[row], discounts[row], lasts[row] = outcome
            for key, rows in info.items():
                if key in into.info:
                    into.info[key][share] = rows
                elif rows.any():
                    self.given.add(key.removeprefix(worker.GIVEN))
            self.gives_success = self.gives_success or max(info[SUCCESS].tolist()) >= 0

    def plan(self, parameters: dict[str, Any]) -> None:
        for group in self._groups:
            group.request("plan", parameters)
        self._replies("a change of its parameters")

    def draws_from_globals(self) -> bool:
        for group in self._groups:
            group.request("has_drawn", None)
        return any(each[0] for each in self._replies("a question"))

    def render(self) -> np.ndarray:
        (first := self._groups[0]).request("render", None)
        with Call(self._name, "render", first.pid):
            picture = first.reply()
        if isinstance(picture, str):
            raise RunError(f"The environment {self._name} failed to draw. {picture}".rstrip())
        return as_picture(picture, self._name)

    def close(self) -> None:
        while self._groups:
            with Call(self._name, "close", (group := self._groups.pop()).pid):
                group.close()

    @property
    def closed(self) -> bool:
        """Whether the pool is closed, or unusable because an interrupt cut a request short."""
        return not self._groups or self._waiting

    def _replies(self, what: str) -> list[Any]:
        replies, self._waiting = [], True
        for group in self._groups:
            with Call(self._name, what, group.pid):
                replies.append(group.reply())
            if isinstance(replies[-1], str):
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self.close()
                raise RunError(f"The environment {self._name} failed. {replies[-1]}".rstrip())
        self._waiting = False
        return replies
