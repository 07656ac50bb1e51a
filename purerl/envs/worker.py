"""A group of Gymnasium environments, and the program that serves one from a subprocess.

It runs as a script and imports nothing of the package, so a subprocess starts without JAX.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray]

_WAKEFUL_SECONDS = 0.002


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


class Group:
    """Environments stepped one after another. Each resets on the call after its episode's end.

    `reset` and `step` return observations, rewards, terminations and truncations, each `[B, ...]`.
    With `quiet`, making and seeding the environments prints nothing.
    """

    def __init__(self, factory: Callable[[], Any], count: int, quiet: bool) -> None:
        self._quiet = quiet
        with silenced(quiet):
            self._envs = [factory() for _ in range(count)]
        self._observation = self._envs[0].observation_space
        self._action = self._envs[0].action_space
        self._ended = np.zeros(count, bool)

    def reset(self, seeds: Sequence[int]) -> Results:
        pairs = zip(self._envs, seeds, strict=True)
        with silenced(self._quiet):
            return self._gather([self._reset(env, seed) for env, seed in pairs])

    def step(self, actions: np.ndarray) -> Results:
        actions = actions.astype(self._action.dtype)
        rows = zip(self._envs, actions, self._ended, strict=True)
        return self._gather(
            [self._reset(env) if ended else env.step(action) for env, action, ended in rows]
        )

    def render(self, _: None) -> np.ndarray:
        return np.asarray(self._envs[0].render())

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, env: Any, seed: int | None = None) -> tuple[Any, ...]:
        obs, info = env.reset(seed=seed)
        return obs, 0.0, False, False, info

    def _gather(self, rows: list[tuple[Any, ...]]) -> Results:
        obs, reward, terminated, truncated, _ = zip(*rows, strict=True)
        batch = _stack(obs, self._observation)
        ends = np.array([terminated, truncated], bool).reshape(2, len(rows))
        self._ended = ends[0] | ends[1]
        return batch, np.array(reward, np.float32).reshape(len(rows)), ends[0], ends[1]


def _stack(rows: Sequence[Any], space: Any) -> Any:
    """Observations as one batch, in the structure of their space."""
    inner = getattr(space, "spaces", None)
    if isinstance(inner, dict):
        return {key: _stack([row[key] for row in rows], each) for key, each in inner.items()}
    if inner is not None:
        return tuple(_stack([row[i] for row in rows], each) for i, each in enumerate(inner))
    if (batch := np.array(rows)).shape[1:] != space.shape:
        raise ValueError(
            f"An observation has shape {batch.shape[1:]}, but the observation space says "
            f"{space.shape}."
        )
    return batch


def receive(pipe: Any) -> Any:
    """The next pickled message. It polls at first: a core that sleeps is slow to wake."""
    if os.name == "posix":
        poll, deadline = select.poll(), time.perf_counter() + _WAKEFUL_SECONDS
        poll.register(pipe, select.POLLIN)
        while not poll.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
    return pickle.load(pipe)


def serve() -> None:
    """Answer pickled (method, argument) requests on standard input until it closes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent has a checkpoint to write first
        signal.signal(number, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not enter the replies
    group = None
    try:
        sys.path[:], factory, count, quiet = pickle.load(requests)
        while True:
            method, argument = receive(requests)
            try:
                group = group or Group(pickle.loads(factory), count, quiet)
                reply = getattr(group, method)(argument)
            except Exception:
                reply = traceback.format_exc()
            pickle.dump(reply, replies)
            replies.flush()
    except (EOFError, BrokenPipeError):
        if group is not None:
            group.close()


if __name__ == "__main__":
    serve()
