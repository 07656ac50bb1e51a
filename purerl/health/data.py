"""Checks a dataset before it is trained on, and packs one that passes."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from purerl.agents.exploration import Uniform
from purerl.config.resolve import environment_config, nest
from purerl.config.schema import Config
from purerl.data import episodes, reading
from purerl.data.episodes import Ends
from purerl.data.steps import Steps
from purerl.envs import Env
from purerl.errors import InputError
from purerl.health.findings import Diagnosis, Finding
from purerl.types import Dataset, Spec

_MOST_ROWS, _MOST_COMPONENTS = 200_000, 128  # that the statistical checks read
_LEAST_ROWS = 200
_TOLERANCE = 1e-3  # of an action's range, for rounding
_OVERRULE = "If the data is right as it is, doctor=false trains on it."


def read_data(path: str | os.PathLike[str], /, env: Any = None, **options: Any) -> Dataset:
    """Read and check a dataset, and return it in the form that a `Trainer` takes as `data`.

    Args:
        path: A Minari dataset, an `.npz` with D4RL's keys, or a table in CSV or Parquet.
        env: The environment whose spaces the data has; by default they come from the data.
        options: The keys of `data_options`.

    Examples:
        >>> obs, ends = np.linspace(0, 1, 6)[:, None], np.arange(6) % 3 == 2
        >>> np.savez("log.npz", observations=obs, actions=obs > 0.5, rewards=ends, terminals=ends)
        >>> purerl.read_data("log.npz", held_out=0)
        <6 steps in 2 episodes from log.npz>
    """
    with _opened(path, env, options) as opened:
        return checked_dataset(*opened)


def diagnose_data(path: str | os.PathLike[str], env: Any, options: Any) -> Diagnosis:
    """Return what is wrong with a dataset, for an agent that learns from any rewards in it."""
    with _opened(path, env, options) as opened:
        return examine(*opened)[2]


@contextlib.contextmanager
def _opened(path: Any, env: Any, options: Any) -> Iterator[tuple[Config, Env]]:
    """Yield a config without an agent for a dataset, and its environment."""
    config = environment_config(nest({"data": path, "data_options": options, "env": env}))
    try:
        with config.make_env(num_envs=1) as made:
            yield config, made
    finally:
        reading.forget()


def dataset_for(config: Config, env: Env) -> Dataset | None:
    """Return the config's checked dataset in `env`'s spaces, or None if it has no `data`."""
    return checked_dataset(config, env) if config.data else None


def checked_dataset(config: Config, env: Env) -> Dataset:
    """Return the config's dataset. Findings raise an `InputError`, and suspicions warn."""
    steps, ends, diagnosis = examine(config, env)
    if not diagnosis:
        raise InputError(repr(diagnosis))
    for suspicion in diagnosis.suspicions:
        warnings.warn(f"{steps.path}: {suspicion}", stacklevel=2)
    share = config.data_options.held_out
    share = 0.1 * (config.env is None) if share is None else share
    cloned = not _is_rewarded(config, steps)
    if not cloned:
        try:
            steps = steps._replace(reward=env.rewards_to_learn(steps.reward))
        except InputError:
            if not config.agent.offline:  # which never meets the environment's own rewards
                raise
    return episodes.as_dataset(steps, ends, env.spec, share, cloned)


def _is_rewarded(config: Config, steps: Steps) -> bool:
    """Return whether the agent learns from rewards. With no agent, it is whether there are any."""
    undecided = isinstance(config.agent, Uniform) and steps.reward is None
    return config.agent.learns_from_rewards and not undecided


def examine(config: Config, env: Env) -> tuple[Steps, Ends, Diagnosis]:
    """Read the config's data, and return its rows in order, their ends and what is wrong."""
    steps = episodes.packed(reading.read_steps(str(config.data), config.data_options), env.spec)
    ends = episodes.find_ends(steps, env.spec, env.time_limit, config.data_options.ends)
    findings = [_not_finite(steps, ends)]
    if not config.data_options.clip_actions or env.spec.discrete:
        findings.append(_outside_bounds(steps, env.spec))
    suspicions: list[Finding] = []
    if _is_rewarded(config, steps):  # cloning reads one row at a time
        findings += [_repeated(steps), _lacking(steps) or _unclear(steps, ends)]
        if config.doctor and not any(findings):
            findings.append(_shuffled(steps, ends))
            hidden, strong = _hidden_resets(steps, ends, env.time_limit)
            findings.append(hidden if strong and not any(findings) else None)
            suspicions = [
                *filter(None, [None if strong else hidden]),
                *_doubts(steps, ends, config),
            ]
    return steps, ends, Diagnosis(str(steps.path), findings, suspicions=suspicions)


def _where(steps: Steps, rows: np.ndarray) -> str:
    """Describe the rows that `rows [N]` marks, by their count and the first few."""
    count, first = int(rows.sum()), ", ".join(map(str, np.sort(steps.lines[rows])[:3]))
    return f"row {first}" if count == 1 else f"{count:,} rows ({first}{', …' * (count > 3)})"


def _not_finite(steps: Steps, ends: Ends) -> Finding | None:
    # A row may lack its action and reward only if it holds the observation that ends an episode.
    closes = np.roll(ends.marked, 1)
    if steps.episode is not None:
        closes &= np.append(steps.episode[1:] != steps.episode[:-1], True)
    else:
        flags = [x for x in (steps.terminated, steps.truncated, steps.done) if x is not None]
        closes &= np.roll(np.any(flags, axis=0), 1) if flags else False
    found = []
    for name in ("obs", "action", "reward", "next_obs", "step"):
        if (values := getattr(steps, name)) is not None and values.dtype.kind == "f":
            wrong = ~(np.abs(values) < 3e38).reshape(len(values), -1).all(axis=1)
            wrong &= name == "obs" or ~(steps.final & closes)
            found += [f"{name} in {_where(steps, wrong)}"] if wrong.any() else []
    if not found:
        return None
    return Finding(
        "data-not-finite",
        "The data has an empty cell, a NaN or an infinity.",
        f"It is {'; '.join(found)}.",
        "A sensor dropped out, or a value was not logged. One would make every parameter NaN.",
        "Fill those values in. Or delete those rows, and mark the row before each as truncated.",
    )


def _outside_bounds(steps: Steps, spec: Spec) -> Finding | None:
    (low, high), action = spec.action_bounds, steps.action.astype(float)
    slack = 0 if spec.discrete else _TOLERANCE * np.where(spec.bounded, 1.0 * high - low, 1)
    wrong = (action < low - slack) | (action > high + slack) | (spec.discrete & (action % 1 > 0))
    if not (wrong := wrong.reshape(len(action), -1).any(axis=1) & ~steps.final).any():
        return None
    allowed = (
        f"{'whole numbers' if spec.discrete else 'those'} from {low.min():g} to {high.max():g}"
    )
    clip = " If the system clipped them itself, set data_options.clip_actions=true."
    return Finding(
        "actions-outside-bounds",
        "The data has actions that the task does not allow.",
        f"Allowed are {allowed}, but it has {action[wrong][0]} in {_where(steps, wrong)}.",
        "They are in other units or count from 1, or they were logged before they were clipped.",
        "Convert them to the environment's units." + clip * (not spec.discrete),
    )


def _lacking(steps: Steps) -> Finding | None:
    """Raise if there are no rewards, and return a finding if nothing can mark an episode's end."""
    if steps.reward is None:
        raise InputError(
            f"{steps.path} has no reward. Name it with data_options.reward, or train bc, which "
            "needs none."
        )
    marks = steps.terminated, steps.truncated, steps.done, steps.episode, steps.step
    if any(each is not None for each in marks):
        return None
    return _ends_missing("It has no terminated, truncated, done, episode or step.")


def _unclear(steps: Steps, ends: Ends) -> Finding | None:
    if not ends.unclear.any():
        return None
    length = episodes.lengths_so_far(ends.any | steps.final)[ends.unclear]
    same = f", each after {length[0]:,} steps" if length.min() == length.max() else ""
    return Finding(
        "data-ends-unclear",
        "The data does not say whether its episodes terminated or were cut off.",
        f"That is so in {_where(steps, ends.unclear)}{same}.",
        "After a real end no reward counts, but after a time limit or a gap the task goes on.",
        "Add terminated and truncated. Or set data_options.ends to terminated or truncated, if all "
        f"are that, or to a time limit such as {length.max()}, if the shorter episodes terminated.",
    )


def _ends_missing(evidence: str) -> Finding:
    return Finding(
        "data-ends-missing",
        "The data does not mark where its episodes end.",
        evidence,
        "A reset then looks like the effect of an action, and a failure like a fresh start.",
        "Add terminated for real ends, and truncated for time limits and gaps. For a task that "
        "never ends, they are all 0.",
    )


def _out_of_order(evidence: str, more: str = "") -> Finding:
    return Finding(
        "data-out-of-order",
        "The data's rows are not in the order in which they happened.",
        evidence,
        "The table was sorted or shuffled, or it mixes several runs or environments.",
        f"Give each row its episode and its step, by which it is then sorted. {more}".strip(),
    )


def _repeated(steps: Steps) -> Finding | None:
    if steps.episode is None or steps.step is None:
        return None
    same = (steps.episode[1:] == steps.episode[:-1]) & (steps.step[1:] == steps.step[:-1])
    if not same.any():
        return None
    where = _where(steps, np.append(False, same))
    return _out_of_order(f"Another row has the same episode and step as {where}.")


def _sample(steps: Steps) -> np.ndarray:
    """Return the first rows of the components `[N, D]` that vary, each with a std of 1.

    Whole numbers are left out, since codes and flags need not change smoothly.
    """
    obs = steps.obs[:_MOST_ROWS].reshape(len(steps.obs[:_MOST_ROWS]), -1)
    obs = obs[:, :: -(-obs.shape[1] // _MOST_COMPONENTS)].astype(np.float32)
    std = obs.std(axis=0)
    kept = (std > 1e-6) & (obs % 1 > 0).any(axis=0)
    return obs[:, kept] / std[kept]


def _monotonic(values: np.ndarray) -> Any:
    """Return whether each column of `values [N, ...]` varies, and only ever rises or only falls."""
    changes = np.diff(values.astype(np.float32), axis=0)
    return (changes >= 0).all(axis=0) != (changes <= 0).all(axis=0)


def _shuffled(steps: Steps, ends: Ends) -> Finding | None:
    """Return a finding if steps often break off, or no component follows on from the row before."""
    if steps.next_obs is not None:  # each row is a whole transition, so it needs no neighbour
        return None
    if ends.broken.mean() >= 0.2:
        what = "stack of frames" if steps.step is None else "step"
        return _out_of_order(f"The {what} does not follow on in {_where(steps, ends.broken)}.")
    if steps.step is not None:
        return None
    obs = _sample(steps)
    changes = np.diff(obs, axis=0)[~(ends.any | steps.final)[: len(obs) - 1]]
    if len(changes) < _LEAST_ROWS or (sorted_by := _monotonic(obs)).all():
        return None
    apart = np.abs(obs - np.random.default_rng(0).permutation(obs)).mean(axis=0)
    # Sorting by one column makes those that go with it somewhat smooth too.
    is_sorted = sorted_by.any() or (steps.reward is not None and _monotonic(steps.reward))
    if (np.abs(changes).mean(axis=0) / apart)[~sorted_by].min() < (0.3 if is_sorted else 0.8):
        return None
    return _out_of_order("An observation is no more like the next than like any other.", _OVERRULE)


def _hidden_resets(steps: Steps, ends: Ends, limit: int | None) -> tuple[Finding | None, bool]:
    """Look for unmarked jumps of most components at once, between steps that are smooth.

    Returns any finding, and whether the jumps are too many to be the task's own.
    """
    obs = _sample(steps)
    if steps.next_obs is not None or steps.step is not None or len(obs) < _LEAST_ROWS:
        return None, False
    changes = np.abs(np.diff(obs, axis=0))
    changes = changes[:, np.median(changes, axis=0) > 0]  # one that seldom moves always jumps
    if changes.shape[1] < 2:
        return None, False
    around = np.maximum(np.roll(changes, 1, axis=0), np.roll(changes, -1, axis=0))
    stands_out = (changes > 4 * around).mean(axis=1) >= 0.5
    size = np.linalg.norm(changes, axis=1)
    jumps = stands_out & (size > 3 * np.linalg.norm(around, axis=1)) & (size > 2 * np.median(size))
    marked = (ends.any | steps.final)[: len(jumps)]
    hidden = np.pad(jumps & ~marked, (0, len(steps.obs) - len(jumps)))
    if hidden.sum() < 3:
        return None, False
    evidence = f"With no end marked, the observation jumps after {_where(steps, hidden)}."
    if too_long := bool(limit and episodes.lengths_so_far(ends.any | steps.final).max() > limit):
        evidence += f" An episode is longer than the time limit, {limit:,}."
    gaps = np.diff(np.flatnonzero(hidden))
    regular = np.unique_counts(gaps).counts.max() >= max(len(gaps) / 3, 2) and np.median(gaps) > 5
    strong = too_long or regular or marked.sum() < 2
    return _ends_missing(f"{evidence} {_OVERRULE}" if strong else evidence), bool(strong)


def _doubts(steps: Steps, ends: Ends, config: Config) -> Iterator[Finding]:
    """Yield a finding for each sign that the ends may not be what the data says."""
    if ends.broken.mean() >= 0.2:
        yield _out_of_order(
            f"next_obs is not the next row's obs in {_where(steps, ends.broken)}. Each of those "
            "is taken for a truncated episode."
        )
    length = episodes.lengths_so_far(ends.any | steps.final)[ends.terminated]
    if (
        steps.truncated is None
        and config.data_options.ends != "terminated"
        and len(length) > 4
        and np.mean(length == length.max()) > 0.5
        and length.max() > 1
    ):
        yield Finding(
            "time-limit-as-termination",
            "The data seems to mark a time limit as a real end.",
            f"Most episodes terminate after exactly {length.max():,} steps, and none is truncated.",
            "The values then fall to 0 at a time that the observation does not show.",
            f"Mark those rows as truncated, or set data_options.ends={length.max()}.",
        )
