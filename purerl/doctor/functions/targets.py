"""Q-learning's targets for a batch, with their known mistakes."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from purerl import losses
from purerl.doctor.functions import ends
from purerl.doctor.functions.compare import Case, Formula, Mistake, fields


def _draw_batch(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    def q() -> np.ndarray:
        return 10.0 * np.array([random.permutation(9)[:3] + 1 for _ in range(size)])

    ours = {"next_q": q(), "next_q_online": q(), "double": "next_q_online" in asked}
    return ends.draw(random, size, asked) | ours


_q_error = jax.jit(losses.double_q_learning_error)


def _right_targets(case: Case) -> Any:
    next_q = case["next_q"]
    chooser = case["next_q_online"] if case["double"] else next_q
    zeros = np.zeros_like(next_q), np.zeros(len(next_q), int)
    return np.asarray(_q_error(*zeros, case["rewards"], ends.discounts(case), next_q, chooser))


def _model_targets(case: Case, made: Collection[str]) -> Any:
    alive, rewards, next_q = ~ends.mistaken(case, made)[0], case["rewards"], case["next_q"]
    chooser = case["next_q_online"] if case["double"] and "not_double" not in made else next_q
    judge = case["next_q_online"] if "online_judges" in made else next_q
    best = judge[np.arange(len(judge)), chooser.argmax(axis=1)]
    best = next_q.mean(axis=1) if "mean" in made else best
    best = np.full(len(best), next_q.max()) if "batch_max" in made else best
    best = next_q.argmax(axis=1) if "argmax" in made else best
    rewards = rewards[:1] if {"row_0", "row_0_reward"} & set(made) else rewards
    alive = alive[:1] if {"row_0", "row_0_flag"} & set(made) else alive
    rewards = rewards * alive if "masked_reward" in made else rewards
    future = (1 if "no_gamma" in made else case["gamma"]) * alive * best
    return rewards + future


_EACH_ROW = "Use each row's own."
_TARGET_MISTAKES = ends.MISTAKES | {
    "row_0": Mistake("row 0's reward and end flag are used for the whole batch", _EACH_ROW),
    "row_0_reward": Mistake("row 0's reward is used for the whole batch", _EACH_ROW),
    "row_0_flag": Mistake("row 0's end flag is used for the whole batch", _EACH_ROW),
    "batch_max": Mistake("the maximum is over the whole batch", "Take it along the actions' axis."),
    "argmax": Mistake("the best action's number is used as its value", "Use max, not argmax."),
    "mean": Mistake("the next actions' values are averaged", "Q-learning takes their maximum."),
    "masked_reward": Mistake(
        "an episode's last reward is masked away", "Mask only the next value, not the reward."
    ),
    "no_gamma": Mistake("the next value is not discounted", "Multiply it by γ."),
    "not_double": Mistake(
        "the target network picks the next action", "In double Q-learning, the online one picks."
    ),
    "online_judges": Mistake(
        "the online network gives the next value", "Read it from the target network."
    ),
}

TD_TARGETS = Formula(
    id="wrong-targets",
    name="the TD target",
    definition="It is r + γ (1 − terminated) max Q(next).",
    draw=_draw_batch,
    views=ends.VIEWS | fields("next_q", "next_q_online"),
    needs=(("rewards",), ("gamma", "discounts"), ("next_q",), ends.FLAGS[:-1]),
    right=_right_targets,
    model=_model_targets,
    lacks=ends.lacks_limits,
    mistakes=_TARGET_MISTAKES,
)
