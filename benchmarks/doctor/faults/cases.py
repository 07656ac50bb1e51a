"""The injected faults, each with the check that should find it and the expected finding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import gymnasium

from purerl import check

from . import actor_critic, dqn, ppo
from .environments import Breakout, CartPole

pendulum = functools.partial(gymnasium.make, "Pendulum-v1", g=4)
cartpole = functools.partial(gymnasium.make, "CartPole-v1")


class Case(NamedTuple):
    """A fault and its check: the first finding of `examine(fault)` should have `id` and `words`."""

    fault: str
    check: str
    examine: Callable[[str], check.Diagnosis]
    id: str
    words: str = ""


def formulas(program: object) -> Callable[[str], check.Diagnosis]:
    """Return a check that runs the function checks on a program's formulas, given a fault."""

    def examine(fault: str) -> check.Diagnosis:
        findings = [finding for each in program.formulas(fault) for finding in each.findings]
        return check.Diagnosis("the formulas", findings)

    return examine


def frames(fault: str) -> check.Diagnosis:
    """Run the environment check on Breakout with this fault in its preprocessing."""
    return check.env(lambda: Breakout(fault), raises=False)


def run(program: object, env: Callable, steps: int, **settings: float) -> Callable:
    """Return a check that trains a program under the monitor, given a fault."""
    return lambda fault: program.train(fault, env(), steps, **settings)[0].diagnose()


def critic_run(steps: int, **settings: float) -> Callable:
    """Return a check that trains the actor-critic on Pendulum under the monitor, given a fault."""
    return run(actor_critic, lambda: pendulum, steps, **settings)


def probes(program: object) -> Callable[[str], check.Diagnosis]:
    """Return a check that trains a program on the probe environments, given a fault."""

    def examine(fault: str) -> check.Diagnosis:
        def train(make_env: Callable, gamma: float) -> Callable:
            if program is actor_critic:
                return program.train(fault, make_env, 8_000, gamma, rate=5e-3, reward_scale=1)[1]
            return program.train(fault, make_env(), 1_500, gamma, rate=3e-3)[1]

        return check.agent(train, continuous=program is actor_critic, raises=False)

    return examine


FAULTS = [
    Case("stack resized as RGBA", "environment", frames, "frames-do-not-shift"),
    Case("warm-up stands still", "run", run(dqn, Breakout, 300), "observations-frozen"),
    Case("learning starts at once", "run", run(dqn, Breakout, 60), "unusual-settings", "warmup"),
    Case("fixed no-ops", "environment", frames, "starts-alike"),
    Case("heavy-ball momentum", "run", run(dqn, cartpole, 600), "momentum-on-rmsprop", "20 times"),
    Case("[B] against [B, 1]", "function", formulas(actor_critic), "wrong-log-prob", "broadcast"),
    Case("std clamped", "run", critic_run(15_000), "std-stuck"),
    Case(
        "γⁿ everywhere, mask off by one",
        *("function", formulas(actor_critic), "wrong-returns"),
        "γⁿ is applied at every position, and the end mask is off by one",
    ),
    Case(
        "log-probability of the clipped action",
        "run",
        critic_run(1_000),
        "log-prob-of-clipped-action",
    ),
    Case(
        "advantages normalised over four",
        "run",
        critic_run(1_000),
        "advantages-normalized-in-tiny-groups",
        "4",
    ),
    Case("gradients not cleared", "run", critic_run(1_000), "gradients-not-cleared"),
    Case("time limit as termination", "agent", probes(actor_critic), "no-bootstrap-at-time-limit"),
    Case("old from the new network", "run", run(ppo, cartpole, 512), "ratio-always-one"),
    Case("bare clipped term", "function", formulas(ppo), "wrong-ppo-loss", "not multiplied"),
    Case("targets not detached", "run", run(ppo, cartpole, 256), "gradient-into-targets"),
    Case("last observation not carried", "run", run(ppo, cartpole, 1_536), "stale-observation"),
    Case("tail dropped", "function", formulas(dqn), "wrong-returns", "last n − 1"),
    Case("sync by remainder", "run", run(dqn, cartpole, 3_000), "target-syncs-missed"),
    Case("stale α", "function", formulas(dqn), "wrong-sampling", "whatever α"),
    Case("NaN goes unnoticed", "run", run(dqn, cartpole, 1_000), "not-finite"),
    Case("weights inside the loss", "function", formulas(dqn), "wrong-td-loss", "multiply Q"),
    Case("row 0 for all", "function", formulas(dqn), "wrong-targets", "Row 0"),
]
# A symptom follows its cause, so it need not come first. Rates this high bring each about.
SYMPTOMS = [
    Case("heavy-ball momentum", "run", run(dqn, cartpole, 8_000, rate=0.1), "values-collapsed"),
    Case(
        "log-probability of the clipped action",
        "run",
        critic_run(30_000, rate=0.05),
        "actions-saturated",
    ),
    Case(
        "old from the new network", "run", run(ppo, cartpole, 8_000, rate=0.02), "policy-collapsed"
    ),
]
# Chosen by a model that had not seen the doctor. An empty id means that nothing names the fault.
UNSEEN = [
    Case("max over the whole batch", "function", formulas(dqn), "wrong-targets", "whole batch"),
    Case("state advanced before storing", "run", run(dqn, cartpole, 600), "next-observation-same"),
    Case("epsilon test reversed", "run", run(dqn, cartpole, 3_000), ""),
    Case("critic not in the optimiser", "run", run(ppo, cartpole, 4_096), "parameters-frozen"),
    Case("softmax twice", "run", run(ppo, cartpole, 8_000), "softmax-twice"),
    Case("advantages not shuffled", "run", run(ppo, cartpole, 4_096), "advantages-misaligned"),
    Case("policy loss sign flipped", "agent", probes(actor_critic), "cannot-choose-action"),
    Case("rate decays every update", "run", critic_run(20_000), "steps-vanished"),
    Case("skipped frames' rewards lost", "environment", frames, "rewards-lost"),
    Case(
        "observations cast to integers",
        "environment",
        lambda fault: check.env(lambda: CartPole(fault), raises=False),
        "observations-truncated",
    ),
]
