"""Advantages, n-step returns and TD targets, with their known mistakes.

A trajectory has `states [T + 1]`, the values of the observations acted on, and `finals [T]`, those
of the final observations where a row ends its episode.
"""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from purerl import losses, returns
from purerl.doctor.functions.compare import Case, Formula, Mistake, fields

_FLAGS = ("dones", "masks", "terminated", "discounts", "last", "episode_starts")


def _knows_limits(asked: Collection[str]) -> bool:
    ends, terminations = {"dones", "last"}, {"terminated", "discounts"}
    return "truncated" in asked or bool(ends & set(asked) and terminations & set(asked))


def _draw_ends(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    kind = random.choice(3, size, p=[0.6, 0.2, 0.2] if _knows_limits(asked) else [0.7, 0.3, 0])
    return {
        "rewards": random.integers(1, 10, size) * random.choice([1.0, -1], size, p=[0.8, 0.2]),
        "terminated": kind == 1,
        "truncated": kind == 2,
        "gamma": float(random.choice([0.9, 0.5])),
    }


def _draw_trajectory(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    return _draw_ends(random, size, asked) | {
        "states": 10.0 * random.permutation(9)[: size + 1] + 10,
        "finals": 10.0 * random.integers(1, 10, size) + 5,
        "lam": float(random.choice([0.5, 0.8])),
        "n": int(random.choice([2, 3])) if "n" in asked else size,
        "sees_finals": "next_values" in asked,
        # CleanRL's dones[t] says that row t starts an episode, and next_done is for the row after.
        "dones_are_starts": "next_done" in asked,
    }


def _last(case: Case) -> np.ndarray:
    return case["terminated"] | case["truncated"]


def _starts(case: Case) -> np.ndarray:
    return np.concatenate([[False], _last(case)[:-1]])


def _discounts(case: Case) -> np.ndarray:
    return case["gamma"] * ~case["terminated"]


def _next_values(case: Case) -> np.ndarray:
    final = _last(case) if case["sees_finals"] else case["truncated"]
    return np.where(final, case["finals"], case["states"][1:])


_END_VIEWS = fields("rewards", "gamma", "terminated", "truncated") | {
    "dones": lambda case: _starts(case) if case.get("dones_are_starts") else _last(case),
    "last": _last,
    "masks": lambda case: ~_last(case),
    "discounts": _discounts,
}
_TRAJECTORY_VIEWS = _END_VIEWS | {
    "values": lambda case: case["states"][:-1],
    "next_values": _next_values,
    "last_value": lambda case: np.array(case["states"][-1]),
    "all_values": lambda case: case["states"],
    "episode_starts": _starts,
    "next_done": lambda case: np.array(_last(case)[-1]),
}
_TRAJECTORY_NEEDS = (
    ("rewards",),
    ("gamma", "discounts"),
    ("next_values", "last_value", "all_values"),
    _FLAGS,
)


def _lacks_limits(asked: Collection[str]) -> list[str]:
    note = "Time limits: the function has one flag for both kinds of end. Give it truncated too."
    return [] if _knows_limits(asked) else [note]


_OFF_BY_ONE = "Row t needs the flag of the step that follows its own action."
_END_MISTAKES = {
    "limit": Mistake(
        "a time limit is treated as termination",
        "Drop the bootstrap only where terminated; at a time limit, keep it.",
    ),
    "no_mask": Mistake(
        "the end of an episode is ignored", "Multiply what lies beyond a termination by 0."
    ),
    "inverted": Mistake(
        "the end flag is used the wrong way round", "Multiply by 1 − done, not by done."
    ),
}
_TRAJECTORY_MISTAKES = _END_MISTAKES | {
    "late": Mistake("the end mask is off by one, a row too late", _OFF_BY_ONE),
    "early": Mistake("the end mask is off by one, a row too early", _OFF_BY_ONE),
    "early_but_last": Mistake("the end mask is off by one, a row too early", _OFF_BY_ONE),
    "bootstrap_at_end": Mistake(
        "the next value is added after a termination", "Multiply it by 1 − terminated."
    ),
    "no_last_value": Mistake(
        "the last row does not bootstrap", "Start from the value of the observation after it."
    ),
    "next_episode": Mistake(
        "a time limit bootstraps from the next episode's first observation",
        "Use the value of the episode's own final observation.",
    ),
    "through_limit": Mistake(
        "the sum runs through a time limit into the next episode",
        "Stop the sum at either kind of end.",
    ),
}


def _mistaken_ends(case: Case, made: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Where the future counts for nothing, and where sums stop."""
    flags = np.stack([case["terminated"] | (case["truncated"] & ("limit" in made)), _last(case)])
    none = np.zeros((2, 1), bool)
    if "through_limit" in made:
        flags[1] = flags[0]
    if "late" in made:
        flags = np.hstack([none, flags[:, :-1]])
    if "early" in made or "early_but_last" in made:
        flags = np.hstack([flags[:, 1:], none if "early" in made else flags[:, -1:]])
    flags = ~flags if "inverted" in made else flags & ("no_mask" not in made)
    return flags[0] & ("bootstrap_at_end" not in made), flags[1]


def _mistaken_values(case: Case, made: Collection[str]) -> np.ndarray:
    after = case["states"][1:].copy() if "next_episode" in made else _next_values(case)
    after[-1] *= "no_last_value" not in made
    return after


def standardized(values: Any, ddof: int | None) -> Any:
    """With a `ddof`, at mean 0 and std 1, or None where the std is 0."""
    if ddof is None:
        return values
    return (values - values.mean()) / values.std(ddof=ddof) if np.ptp(values) > 1e-3 else None


_gae = jax.jit(returns.gae)


def _right_gae(case: Case, plus_values: bool = False, ddof: int | None = None) -> Any:
    values = case["states"][:-1]
    arrays = case["rewards"], _discounts(case), values, _next_values(case), _last(case)
    return standardized(np.asarray(_gae(*arrays, case["lam"])) + plus_values * values, ddof)


def _model_gae(
    case: Case, made: Collection[str], plus_values: bool = False, ddof: int | None = None
) -> Any:
    (dead, stop), gamma, values = _mistaken_ends(case, made), case["gamma"], case["states"][:-1]
    future = (1 if "no_gamma" in made else gamma) * ~dead * _mistaken_values(case, made)
    errors = case["rewards"] + future - values * ("no_baseline" not in made)
    decay = (1 if "lam_only" in made else gamma) * (1 if "gamma_only" in made else case["lam"])
    rows = range(len(errors))
    result, carried = np.zeros(len(errors)), 0.0
    for t in rows if "forward" in made else reversed(rows):
        result[t] = carried = errors[t] + decay * (not stop[t] or "through_end" in made) * carried
    result = result[::-1] if "reversed" in made else result
    return standardized(result + plus_values * values, ddof)


_REVERSED = Mistake("the results come out in reverse order", "Turn the list round after the loop.")

GAE = Formula(
    id="wrong-advantages",
    name="GAE",
    definition="A[t] = δ[t] + γλ A[t + 1] within an episode, with δ = r + γ V(next) − V.",
    draw=_draw_trajectory,
    views=_TRAJECTORY_VIEWS | fields("lam"),
    needs=(*_TRAJECTORY_NEEDS, ("values", "all_values"), ("lam",)),
    right=_right_gae,
    model=_model_gae,
    readings=({}, {"plus_values": True}, {"ddof": 0}, {"ddof": 1}),
    lacks=_lacks_limits,
    mistakes=_TRAJECTORY_MISTAKES
    | {
        "through_end": Mistake(
            "advantages are carried back across the end of an episode",
            "Mask the running advantage as well as the next value.",
        ),
        "lam_only": Mistake("advantages decay by λ, not by γλ", "Multiply by gamma * lam."),
        "gamma_only": Mistake("λ has no effect", "Multiply by gamma * lam."),
        "no_gamma": Mistake("the next value is not discounted", "Multiply it by γ in δ."),
        "no_baseline": Mistake("the state's own value is not subtracted", "Subtract it in δ."),
        "forward": Mistake("the sum runs forward in time", "Loop from the last row to the first."),
        "reversed": _REVERSED,
    },
)

_n_step = jax.jit(returns.n_step_returns, static_argnames="n")


def _settled(case: Case) -> np.ndarray:
    """The rows whose window is complete. A streaming buffer still holds the others."""
    last = _last(case)
    return np.array([last[t:].any() or t + case["n"] <= len(last) for t in range(len(last))])


def _right_n_step(case: Case, streaming: bool = False) -> Any:
    arrays = case["rewards"], _discounts(case), _next_values(case), _last(case)
    result = np.asarray(_n_step(*arrays, n=case["n"]))
    return result[_settled(case)] if streaming else result


def _model_n_step(case: Case, made: Collection[str], streaming: bool = False) -> Any:
    (dead, stop), after = _mistaken_ends(case, made), _mistaken_values(case, made)
    gamma, n, size, result = case["gamma"], case["n"], len(after), []
    for t in np.flatnonzero(_settled(case)) if streaming else range(size):
        end = next(k for k in range(t, size) if stop[k] or k in (t + n - 1, size - 1))
        length = end + 1 - t
        powers = (np.arange(length) + ("first_discounted" in made)) * ("plain_sum" not in made)
        powers = powers[::-1] if "backward_powers" in made else powers
        power = n if "gamma_n" in made else 1 if "gamma_once" in made else length
        future = gamma ** (power - ("one_short" in made)) * ~dead[end] * after[end]
        if not ("drop_tail" in made and stop[end] and length < n):
            result.append(case["rewards"][t : end + 1] @ gamma**powers + future)
    return np.array(result[::-1] if "reversed" in made else result)


_OWN_POWER = "Discount the bootstrap by γᵏ, where k is the number of rewards in that row's sum."

N_STEP = Formula(
    id="wrong-returns",
    name="the n-step return",
    definition="Sum up to n discounted rewards within the episode, and add γᵏ V after k of them.",
    draw=_draw_trajectory,
    views=_TRAJECTORY_VIEWS | fields("n"),
    needs=_TRAJECTORY_NEEDS,
    right=_right_n_step,
    model=_model_n_step,
    readings=({}, {"streaming": True}),
    lacks=_lacks_limits,
    mistakes={
        "gamma_n": Mistake("γⁿ is applied at every position", _OWN_POWER),
        "gamma_once": Mistake("the bootstrap is discounted only once", _OWN_POWER),
        "one_short": Mistake("the bootstrap is discounted once too few times", _OWN_POWER),
        "drop_tail": Mistake(
            "an episode's last n − 1 transitions are dropped",
            "When an episode ends, store each row still waiting, with its shorter sum.",
        ),
        "plain_sum": Mistake("the rewards are not discounted", "Weight the k-th by γᵏ, from 0."),
        "first_discounted": Mistake("the first reward is discounted", "Start the powers at 0."),
        "backward_powers": Mistake(
            "early rewards are discounted, not late ones", "Sum from the last reward to the first."
        ),
        "reversed": _REVERSED,
    }
    | _TRAJECTORY_MISTAKES,
)


def _draw_batch(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    def q() -> np.ndarray:
        return 10.0 * np.array([random.permutation(9)[:3] + 1 for _ in range(size)])

    ours = {"next_q": q(), "next_q_online": q(), "double": "next_q_online" in asked}
    return _draw_ends(random, size, asked) | ours


_q_error = jax.jit(losses.double_q_learning_error)


def _right_targets(case: Case) -> Any:
    next_q = case["next_q"]
    chooser = case["next_q_online"] if case["double"] else next_q
    zeros = np.zeros_like(next_q), np.zeros(len(next_q), int)
    return np.asarray(_q_error(*zeros, case["rewards"], _discounts(case), next_q, chooser))


def _model_targets(case: Case, made: Collection[str]) -> Any:
    alive, rewards, next_q = ~_mistaken_ends(case, made)[0], case["rewards"], case["next_q"]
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
_TARGET_MISTAKES = _END_MISTAKES | {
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
    views=_END_VIEWS | fields("next_q", "next_q_online"),
    needs=(("rewards",), ("gamma", "discounts"), ("next_q",), _FLAGS[:-1]),
    right=_right_targets,
    model=_model_targets,
    lacks=_lacks_limits,
    mistakes=_TARGET_MISTAKES,
)
