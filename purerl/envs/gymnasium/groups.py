"""A `Simulator` that divides Gymnasium environments among this process and subprocesses."""

import contextlib
import copy
import itertools
import os
import pickle
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from purerl.envs import spaces
from purerl.envs.base import as_picture
from purerl.envs.gymnasium import copies, worker
from purerl.envs.gymnasium.hangs import Call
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
        self._group = worker.Group()

    def request(self, method: str, argument: Any) -> None:
        self._request = method, argument

    def reply(self) -> Any:
        return worker.answer(self._group, *self._request)

    def close(self) -> None:
        self._group.close()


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
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()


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


def _join(parts: Sequence[Any]) -> Any:
    """Concatenate the workers' arrays `[b, ...]` into `[B, ...]`, also inside dicts and tuples."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], dict):
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    return tuple(map(_join, zip(*parts, strict=True)))


class WorkerPool:
    """Steps `count` Gymnasium environments, divided in order among worker processes.

    This process takes the first share, unless there is a subprocess for every environment.

    `modules` names the modules of the environment's classes. `seed` seeds the global random
    generators while constructors run.

    Attributes:
        given: The awaited `info` keys that have appeared so far.
        guessed: The uint8 images that are only guessed to hold codes and not pixels.
    """

    def __init__(
        self,
        name: str,
        spec: Spec,
        factory: Factory,
        count: int,
        processes: int,
        modules: set[str],
        reader: worker.Reader,
        seed: int,
    ) -> None:
        self._name, self._spec, self.gives_success = name, spec, False
        self.given: set[str] = set()
        self.guessed: list[Part] = []
        local = int(processes < count)
        rows = np.array_split(np.arange(count), processes + local)
        self._shares = [slice(share[0], share[-1] + 1) for share in rows]
        self._groups: list[_Local | _Remote] = [_Local() for _ in range(local)]
        self._groups += [_Remote() for _ in range(processes)]
        payload: Any = None
        if processes:
            packed = cloudpickle.dumps(factory), modules, copies.own_settings(), copies.own_ids()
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
        for group, share in zip(self._groups, self._shares, strict=True):
            group.request("reset", seeds[share])
        return self.recv("reset")

    def send(self, action: np.ndarray) -> None:
        for group, share in zip(self._groups, self._shares, strict=True):
            group.request("step", action[share])

    def recv(self, what: str = "step") -> TimeStep:
        obs, outcomes, infos = zip(*self._replies(what), strict=True)
        reward, discount, last = zip(*itertools.chain(*outcomes), strict=True)
        array: Any = np.array  # a simulator's time step holds NumPy's arrays in place of JAX's
        info = _join(infos)
        for key in [key for key in info if key.startswith(worker.GIVEN)]:
            self.given |= {key.removeprefix(worker.GIVEN)} if info.pop(key).any() else set()
        self.gives_success = self.gives_success or max(info[SUCCESS].tolist()) >= 0
        try:
            spaces.refuse_bright(self.guessed, batch := _join(obs))
            return TimeStep(
                obs=pack(self._spec, batch),
                reward=array(reward, np.float32),
                discount=array(discount, np.float32),
                last=array(last),
                info=info,
            )
        except InputError as error:
            self.close()
            raise RunError(f"The environment {self._name} failed: {error}") from error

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
