"""Runs a user's training code on the probe tasks, whose true values are known."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from purerl.doctor.arrays import to_numpy, torch
from purerl.doctor.functions import match_parameters
from purerl.envs.gymnasium.adapters import register_probes
from purerl.errors import InputError
from purerl.health.findings import Diagnosis, Finding, format_numbers


class Probe(NamedTuple):
    """A probe task, the true `values` of its observations `obs`, and the finding for a miss."""

    name: str
    task: str
    gamma: float
    obs: list[float]
    values: list[float]
    tolerance: float
    finding: tuple[str, str, str, str]


_PROBES = (
    Probe(
        "Value",
        "one step with reward 1",
        gamma=0.5,
        obs=[1],
        values=[1],
        tolerance=0.2,
        finding=(
            "cannot-learn-value",
            "The agent cannot learn a constant value.",
            "A value near 2 bootstraps past a termination. If it stays near its initial value, "
            "the optimiser does not reach the value's parameters, or training is too short.",
            "Check the done mask, the value loss and its sign, and that the optimiser steps.",
        ),
    ),
    Probe(
        "Observation",
        "one step whose reward is the observation",
        gamma=0.5,
        obs=[-1, 1],
        values=[-1, 1],
        tolerance=0.25,
        finding=(
            "ignores-observation",
            "The agent's values do not follow the observation.",
            "Observations are paired with another step's reward, or a [B, 1] against [B] "
            "broadcast gives every row the batch's mean target.",
            "Check the shapes in the value loss, and which observation is stored with each reward.",
        ),
    ),
    Probe(
        "Discount",
        "two steps, then reward 1",
        gamma=0.5,
        obs=[-1, 1],
        values=[0.5, 1],
        tolerance=0.2,
        finding=(
            "wrong-discounting",
            "The agent does not carry a reward back to the step before, discounted by γ.",
            "A first value near 0 means no bootstrap, a target network that is never synced, or "
            "a next observation that is the present one. A value near 1 means that γ is left out.",
            "Check the target with purerl.check.td_targets or gae, and the target network's sync.",
        ),
    ),
    Probe(
        "Action",
        "one step in which the observation names the right action",
        gamma=0.5,
        obs=[-1, 1],
        values=[1, 1],
        tolerance=0.5,
        finding=(
            "cannot-choose-action",
            "The agent does not learn to choose the better action.",
            "The policy loss has the wrong sign or no gradient, values are read at another action "
            "than the one taken, or one action is never tried.",
            "Check the policy loss or the gather, and the exploration.",
        ),
    ),
    Probe(
        "TimeLimit",
        "reward 1 for ever, cut off after three steps",
        gamma=0.8,
        obs=[1],
        values=[5],
        tolerance=1.4,
        finding=(
            "no-bootstrap-at-time-limit",
            "The agent does not bootstrap at a time limit.",
            "A value near 2 means that truncated is treated as terminated, which biases every "
            "value toward zero.",
            "Mask the next value by terminated alone, and take it from the final observation.",
        ),
    ),
)
_ENV_ARGUMENTS = ("env", "env_id", "make_env")


def check_agent(train_fn: Callable[..., Any], continuous: bool) -> Diagnosis:
    """Train on each probe task in turn, and report the first whose values are learnt wrongly.

    `train_fn` takes `gamma` and an environment, and returns a value function.
    """
    names = match_parameters(train_fn, (*_ENV_ARGUMENTS, "gamma"))
    if "gamma" not in names.values() or not set(_ENV_ARGUMENTS) & set(names.values()):
        raise InputError("The training function has to take gamma, and env, env_id or make_env.")
    register_probes()
    for number, probe in enumerate(_PROBES):
        env_id = f"purerl/Probe{probe.name}{'Continuous' * continuous}-v0"
        make_env = functools.partial(gymnasium.make, env_id)
        with contextlib.closing(make_env()) as env:
            given = {"env": env, "env_id": env_id, "make_env": make_env, "gamma": probe.gamma}
            trained = train_fn(**{parameter: given[name] for parameter, name in names.items()})
        if finding := _compare_values(probe, env_id, _predict_values(trained, probe.obs)):
            later = ", ".join(probe.name for probe in _PROBES[number + 1 :])
            skipped = [f"The probes that build on this ability: {later}."] if later else []
            return Diagnosis("the agent", [finding], skipped)
    return Diagnosis("the agent")


def _predict_values(trained: Any, obs: list[float]) -> np.ndarray:
    """Return values `[B, A]`, or `[B, 1]`, of scalar `obs` from `trained` or its `values`."""
    function = getattr(trained, "values", trained)
    if not callable(function):
        raise InputError(
            "The training function should return a function from observations [B, 1] to action "
            f"values [B, A] or state values [B], not {trained!r:.80}."
        )
    batch = np.array([*obs, *obs, *obs], np.float32)[:, None]  # no axis can be mistaken for B
    is_module = torch() is not None and isinstance(function, torch().nn.Module)
    values = to_numpy(function(torch().from_numpy(batch) if is_module else batch))
    if values.shape[:1] != batch.shape[:1]:
        raise InputError(f"For {len(batch)} observations, the values have shape {values.shape}.")
    return values.reshape(len(batch), -1)[: len(obs)]


def _compare_values(probe: Probe, env_id: str, values: np.ndarray) -> Finding | None:
    best = values.max(axis=1)
    right = bool((np.abs(best - probe.values) <= probe.tolerance).all())
    found = f"are {format_numbers(best.round(2))}, and should be {format_numbers(probe.values)}"
    if probe.name == "Action" and values.shape[1] == 2:
        right &= values.argmax(axis=1).tolist() == [0, 1]
        found = f"are {format_numbers(values.round(2))}, and should be [[1, -1], [-1, 1]]"
    if right:
        return None
    name, message, cause, fix = probe.finding
    evidence = (
        f"{env_id} is {probe.task}. With γ = {probe.gamma}, the values learnt for observations "
        f"{format_numbers(probe.obs)} {found}."
    )
    return Finding(name, message, evidence, cause, fix)
