"""Advantages and n-step returns, with their known mistakes.

A trajectory has `states [T + 1]`, the values of the observations acted on, and `finals [T]`, those
of the final observations where a row ends its episode.
"""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from purerl import returns
from purerl.doctor.functions import ends
from purerl.doctor.functions.compare import Case, Formula, Mistake, fields


def _draw_trajectory(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    return ends.draw(random, size, asked) | {
        "states": 10.0 * random.permutation(9)[: size + 1] + 10,
        "finals": 10.0 * random.integers(1, 10, size) + 5,
        "lam": float(random.choice([0.5, 0.8])),
        "n": int(random.choice([2, 3])) if "n" in asked else size,
        "sees_finals": "next_values" in asked,
        # CleanRL's dones[t] says that row t starts an episode, and next_done is for the row after.
        "dones_are_starts": "next_done" in asked,
    }


def _next_values(case: Case) -> np.ndarray:
    final = ends.last(case) if case["sees_finals"] else case["truncated"]
    return np.where(final, case["finals"], case["states"][1:])


_TRAJECTORY_VIEWS = ends.VIEWS | {
    "values": lambda case: case["states"][:-1],
    "next_values": _next_values,
    "last_value": lambda case: np.array(case["states"][-1]),
    "all_values": lambda case: case["states"],
    "episode_starts": ends.starts,
    "next_done": lambda case: np.array(ends.last(case)[-1]),
}
_TRAJECTORY_NEEDS = (
    ("rewards",),
    ("gamma", "discounts"),
    ("next_values", "last_value", "all_values"),
    ends.FLAGS,
)


_OFF_BY_ONE = "Row t needs the flag of the step that follows its own action."
_TRAJECTORY_MISTAKES = ends.MISTAKES | {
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
    arrays = case["rewards"], ends.discounts(case), values, _next_values(case), ends.last(case)
    return standardized(np.asarray(_gae(*arrays, case["lam"])) + plus_values * values, ddof)


def _model_gae(
    case: Case, made: Collection[str], plus_values: bool = False, ddof: int | None = None
) -> Any:
    (dead, stop), gamma, values = ends.mistaken(case, made), case["gamma"], case["states"][:-1]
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
    lacks=ends.lacks_limits,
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
    last = ends.last(case)
    return np.array([last[t:].any() or t + case["n"] <= len(last) for t in range(len(last))])


def _right_n_step(case: Case, streaming: bool = False) -> Any:
    arrays = case["rewards"], ends.discounts(case), _next_values(case), ends.last(case)
    result = np.asarray(_n_step(*arrays, n=case["n"]))
    return result[_settled(case)] if streaming else result


def _model_n_step(case: Case, made: Collection[str], streaming: bool = False) -> Any:
    (dead, stop), after = ends.mistaken(case, made), _mistaken_values(case, made)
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
    lacks=ends.lacks_limits,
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
