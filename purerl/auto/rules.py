"""The rules by which `auto` chooses an agent and its settings. They see only measurements.

Each rule returns config keys, with a sentence that tells the user why. A key that no rule sets has
the algorithm's default for that kind of task, and the user's own keys win over both.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from purerl.auto.measurements import Measurements
from purerl.auto.trials import Score
from purerl.schedules import Linear

LONGEST_LIMIT = 10_000  # steps; a time limit beyond this is only a safeguard


class Choice(NamedTuple):
    """Dotted config keys, and the reasons for them."""

    keys: dict[str, Any]
    reasons: tuple[str, ...] = ()

    def then(self, keys: dict[str, Any], *reasons: str) -> "Choice":
        """Return this choice with further keys, which win over its own, and further reasons."""
        return Choice(self.keys | keys, (*self.reasons, *reasons))


class Budget(NamedTuple):
    """The run's `seconds`, a core's floating-point operations per second, and any given `steps`."""

    seconds: float
    flops: float
    steps: float = math.inf


def choose(task: Measurements, budget: Budget) -> list[Choice]:
    """Return the best guess for a task, and after it any others that deserve a short trial."""
    spec = task.spec
    affordable = min(budget.seconds / task.step_seconds, budget.steps)
    if spec.players:
        return [_for_players(task, affordable)]
    if spec.mixed or spec.has_sets or spec.seen.for_policy is not spec.seen:
        first = _ppo(task, affordable)
    elif _needs_convolutions(task):
        first = _for_images(task, affordable)
    elif task.hidden_share >= 0.25 and not spec.goals:
        first = _with_memory(_ppo(task, affordable), task)
    elif not spec.discrete and spec.bounded.all():
        first = _sac(task, affordable) or _simbav2(task, budget)
    elif _has_one_choice(task) and (spec.goals or affordable < 300_000):
        first = _dqn(task, affordable)
    else:
        first = _ppo(task, affordable)
    for rule in (_read_cells, _use_goals, _explore):
        first = rule(first, task)
    return [first, *_look_further(first, task, budget)]


def winner(scores: list[Score], task: Measurements) -> int:
    """Return which candidate to train, from their short trials.

    An early lead often does not last. So the best guess stays, unless another has clearly come half
    as far again from random play.
    """
    first, best = scores[0], int(np.argmax([score.mean for score in scores]))
    lead, error = scores[best].mean - first.mean, math.hypot(first.error, scores[best].error)
    return best if lead > max(abs(first.mean - task.random_return) / 2, 3 * error) else 0


def discount(task: Measurements) -> float:
    """Return a γ whose horizon, 1 / (1 − γ), is half an episode, within 20 to 1,000 steps."""
    return round(1 - 1 / float(np.clip(episode_length(task) / 2, 20, 1_000)), 4)


def episode_length(task: Measurements) -> float:
    """Return the steps that a good policy's episode may take: the time limit, if there is one.

    Without one, and with one that is only a safeguard, it is guessed from random play.
    """
    if task.time_limit and task.time_limit <= LONGEST_LIMIT:
        return task.time_limit
    return max(4 * task.episode_length, 200)


def _ppo(task: Measurements, affordable: float) -> Choice:
    """PPO is the most reliable where steps are plentiful, and takes actions of every kind."""
    plenty = affordable > 3e6
    keys = {
        "algorithm": "ppo",
        "num_envs": 32 if affordable > 300_000 else 8,
        "agent.gamma": discount(task),
        "agent.learning_rate": _falling(1e-3, 0),
        "agent.rollout_length": 128 if plenty else 64,
        "agent.batch_size": 512 if plenty else 256,
        "agent.epochs": 4 if plenty else 8,
        "agent.normalize_rewards": True,
    }
    if task.spec.choices:
        keys["agent.entropy_weight"] = _falling(0.01, 0.001)
    if task.spec.players:
        why = f"it has {len(task.spec.players)} agents, which change as it learns"
    elif task.spec.mixed:
        why = "an action has discrete and continuous parts"
    elif task.spec.has_sets:
        why = "the observation has a set, for its attention torso"
    elif task.spec.seen.for_policy is not task.spec.seen:
        why = "a part of the observation is for the critic alone"
    elif not task.spec.discrete and not task.spec.bounded.all():
        why = "the actions have no bounds"
    elif task.spec.discrete and task.spec.action_shape:
        why = "each step has several discrete choices"
    else:
        why = f"steps are plentiful, at {_duration(task.step_seconds)} each"
    return Choice(keys, (f"PPO, since {why}.", why_discount(task, discount(task))))


def _for_players(task: Measurements, affordable: float) -> Choice:
    ppo = _ppo(task, affordable)
    if task.is_zero_sum:
        keys = {"algorithm": "ppo", "agent.self_play": True}
        return Choice(keys, ("PPO in self-play, since one player gains what the other loses.",))
    if task.spec.has_images:
        return Choice({"algorithm": "ppo"}, ppo.reasons[:1])
    return ppo.then({"critic_only": ["state"]}, "Its critic sees the whole state, as in MAPPO.")


def _with_memory(ppo: Choice, task: Measurements) -> Choice:
    keys = {"algorithm": "recurrentppo", "agent.rollout_length": 32, "agent.batch_size": 256}
    why = (
        f"Recurrent PPO, since {task.hidden_share:.0%} of the observation changes in ways that "
        "only earlier steps predict."
    )
    return Choice(ppo.keys | keys | {"agent.epochs": 4}, (why, *ppo.reasons[1:]))


def _dqn(task: Measurements, affordable: float) -> Choice:
    """A replay buffer makes the most of few steps, and hindsight needs one."""
    keys = {
        "algorithm": "dqn",
        "agent.gamma": min(discount(task), 0.995),
        "agent.updates_per_step": _power_of_two(50_000 / affordable, 0.25, 2),
        "agent.warmup": int(np.clip(affordable / 40, 200, 5_000)),
    }
    why = "it has goals" if task.spec.goals else f"it gets at most {affordable:,.0f} steps"
    reasons = f"DQN with a replay buffer, since {why}.", why_discount(task, keys["agent.gamma"])
    return Choice(keys, reasons)


def _sac(task: Measurements, affordable: float) -> Choice | None:
    """Return SAC for a short run on small observations whose episodes can terminate, or None.

    There SimbaV2 often settles in the local optimum of standing still.
    """
    spec = task.spec
    if affordable >= 1e6 or not task.terminations or spec.goals or math.prod(spec.obs_shape) > 64:
        return None
    gamma = min(discount(task), 0.99)
    why = f"SAC, since it gets at most {affordable:,.0f} steps, and episodes can end early."
    return Choice({"algorithm": "sac", "agent.gamma": gamma}, (why,))


def _simbav2(task: Measurements, budget: Budget) -> Choice:
    """Take the widest critic that gets 250,000 updates, and give learning most of the time."""
    # Where an episode can end early, the minimum of two critics keeps the policy off the brink.
    critics = 2 if task.terminations else 1
    inputs = math.prod(task.spec.obs_shape)

    def update_seconds(width: int, inputs: int = 0) -> float:
        """Estimate them from the multiply-adds of Simba's layers, and how often each is run."""
        critic, actor = (w * (inputs + 8 * w) for w in (width, _actor_width(width)))
        operations = 2 * 128 * (5 * critics * critic + 2.5 * actor)
        return 250e-6 + 2 * operations / budget.flops  # small layers reach half the peak

    fitting = (w for w in (192, 128, 96, 64, 48) if 250_000 * update_seconds(w) < budget.seconds)
    # Beside a costly simulator, many updates of a narrow critic learn less than a few of a wider.
    width = max(next(fitting, 32), 64 if update_seconds(64) < 6 * task.step_seconds else 32)
    update = update_seconds(width, inputs)
    # Hindsight learns from the few steps that move something, so there steps count for more.
    share = 0.6 if task.spec.goals else 2
    for_each_step = max(share * task.step_seconds, budget.seconds / budget.steps)
    rate = _power_of_two(for_each_step / update, 1 / 4, 2)
    steps = min(budget.seconds / (task.step_seconds + rate * update), budget.steps)
    gamma = min(discount(task), 0.99)
    keys = {
        "algorithm": "simbav2",
        "agent.gamma": gamma,
        "agent.num_critics": critics,
        "agent.widths": [_actor_width(width)],
        "agent.critic_widths": [width],
        "num_envs": 16 if rate <= 1 else 8,
        "agent.rollout_length": round(max(1 / rate, 1)),  # 16 updates, over which a call is spread
        "agent.updates_per_step": rate,
        "agent.tau": max(0.03 * rate, 0.015),  # a slower target makes learning unsteady
        "agent.n_step": 3 if task.terminations else 1,
        "agent.warmup": int(np.clip(steps / 50, 500, 10_000)),
        "agent.capacity": int(min(1e6, 250e6 / inputs)),  # at most 1 GB
    }
    return Choice(
        keys,
        (
            f"SimbaV2, for continuous actions. It scales the rewards, which reach "
            f"{task.largest_reward:.3g}.",
            f"Critics {width} wide and {rate:g} updates for each step, since a step takes "
            f"{_duration(task.step_seconds)} and a core has {budget.flops / 1e9:,.0f} GFLOPS.",
            "Two critics and 3-step returns, since episodes can end early."
            if task.terminations
            else "One critic, since no episode ended early.",
        ),
    )


def _actor_width(critic_width: int) -> int:
    return min(max(critic_width // 24 * 16, 32), 96)


def _for_images(task: Measurements, affordable: float) -> Choice:
    """The algorithms' defaults for images are sized for two cores already."""
    if not _has_one_choice(task):
        return Choice({"algorithm": "ppo"}, ("PPO, for images and actions of several components.",))
    # QR-DQN's defaults are for Atari's screens, and spend far longer on a step than a board needs.
    if affordable >= 300_000 and max(part.side for part in task.spec.layout) < 32:
        why = f"PPO, since the images are small and steps take only {_duration(task.step_seconds)}."
        return Choice({"algorithm": "ppo"}, (why,))
    return Choice({"algorithm": "qrdqn"}, ("QR-DQN, for images and one discrete action.",))


def _read_cells(choice: Choice, task: Measurements) -> Choice:
    if not _has_grid(task) or task.spec.has_sets or choice.keys["algorithm"] in ("simbav2", "sac"):
        return choice
    keys: dict[str, Any] = {"agent.torso": "cells", "agent.widths": [64, 64]}
    if choice.keys["algorithm"] != "dqn":
        keys |= {
            "agent.activation": "relu",
            "agent.shared_torso": True,
            "agent.rollout_length": 32,
            "agent.batch_size": 256,
            "agent.epochs": 4,
            "agent.normalize_advantages": False,  # which amplifies noise until a reward is found
            "agent.eval_policy": "sampled",  # a greedy policy can walk in a circle for ever
        }
    keys["eval.final_episodes"] = 100  # a large grid would get the fewer episodes of images
    return choice.then(keys, f"The {task.cells} cells of its grid are read as categories.")


def _use_goals(choice: Choice, task: Measurements) -> Choice:
    if not task.spec.goals or choice.keys["algorithm"] not in ("simbav2", "dqn"):
        return choice
    # Longer returns would follow actions that were meant for another goal.
    keys: dict[str, Any] = {"agent.hindsight": True, "agent.n_step": 1}
    choice = choice.then(keys, "Hindsight replay, since the observations have goals.")
    if task.unusual_share > 0.3 or not task.goal_distance:
        return choice
    # The usual distance is worth two thirds of what never reaching the goal loses.
    horizon = 1 / (1 - choice.keys["agent.gamma"])
    at_stake = abs(task.usual_reward) * horizon or task.largest_reward or 1
    keys = {"agent.goal_shaping": float(f"{2 / 3 * at_stake / task.goal_distance:.3g}")}
    choice = choice.then(keys, "Rewards are shaped by the goal's distance, since they are sparse.")
    if task.goal_motion > 0.3:
        return choice
    bonus = Linear(round(3 * at_stake / horizon, 3), 0, over=0.3, unit="run")
    why = f"A bonus for moving the achieved goal, since only {task.goal_motion:.0%} of steps did."
    return choice.then({"agent.goal_motion_bonus": bonus}, why)


def _explore(choice: Choice, task: Measurements) -> Choice:
    """Add an exploration bonus if rewards are sparse under random actions."""
    # With a constant reward for each step, the end of an episode is itself a signal.
    ends_tell = task.usual_reward != 0 and task.terminations > 0.2
    has_signal = task.unusual_share > 0.005 or ends_tell or "agent.hindsight" in choice.keys
    if has_signal or _needs_convolutions(task):
        return choice
    bonus = Linear(round(0.02 * (task.largest_reward or 1), 6), 0, over=0.5, unit="run")
    seen = f"only {task.unusual_share:.2%} of" if task.unusual_share else "none of the"
    why = f"An exploration bonus, since {seen} random steps had a reward other than the usual one."
    return choice.then({"agent.exploration_bonus": bonus}, why)


def _look_further(first: Choice, task: Measurements, budget: Budget) -> list[Choice]:
    """Return a candidate with a higher γ, where γ = 0.99 may miss a reward that comes late."""
    longer = discount(task)
    in_doubt = first.keys["algorithm"] == "simbav2" and longer > 0.995 and not task.terminations
    if not in_doubt or budget.seconds < 100 or budget.steps < 250_000:
        return []
    return [first.then({"agent.gamma": longer, "agent.n_step": 5}, why_discount(task, longer))]


def _has_grid(task: Measurements) -> bool:
    """Whether there are cell codes, few enough for dense layers, and no pixels beside them."""
    pixels = any(part.pixels and part.is_image for part in task.spec.layout)
    return 0 < task.cells <= 500 and not pixels and not task.spec.seen.standardized


def _needs_convolutions(task: Measurements) -> bool:
    return task.spec.has_images and not _has_grid(task)


def _has_one_choice(task: Measurements) -> bool:
    return task.spec.discrete and not task.spec.action_shape


def why_discount(task: Measurements, gamma: Any) -> str:
    return f"γ = {gamma:g}, for episodes of up to {episode_length(task):,.0f} steps."


def _falling(start: float, end: float) -> Linear:
    return Linear(start, end, over=1, unit="run")


def _power_of_two(value: float, least: float, most: float) -> float:
    return float(np.clip(2.0 ** round(math.log2(value)), least, most))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"
