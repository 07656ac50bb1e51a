"""The formulas that `purerl.check` tests, each with its test cases and its known mistakes.

A trajectory case has `states [T + 1]`, the values of the observations that were acted on, and
`finals [T]`, the values of the final observations of the rows that end an episode.
"""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import losses, returns
from purerl.distributions import Gaussian
from purerl.doctor.functions import BROADCAST, Case, Formula, Mistake, fields

# Episode ends, under each name that people give the flags.

_END_FLAGS = ("dones", "masks", "terminated", "discounts", "last", "episode_starts")


def _tells_truncation_apart(asked: Collection[str]) -> bool:
    ends, terminations = {"dones", "last"}, {"terminated", "discounts"}
    return "truncated" in asked or bool(ends & set(asked) and terminations & set(asked))


def _draw_rewards_and_ends(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    kind = random.choice(
        3, size, p=[0.6, 0.2, 0.2] if _tells_truncation_apart(asked) else [0.7, 0.3, 0]
    )
    return {
        "rewards": random.integers(1, 10, size) * random.choice([1.0, -1], size, p=[0.8, 0.2]),
        "terminated": kind == 1,
        "truncated": kind == 2,
        "gamma": float(random.choice([0.9, 0.5])),
    }


def _is_last(case: Case) -> np.ndarray:
    return case["terminated"] | case["truncated"]


def _is_first(case: Case) -> np.ndarray:
    return np.concatenate([[False], _is_last(case)[:-1]])


def _discounts(case: Case) -> np.ndarray:
    return case["gamma"] * ~case["terminated"]


_END_VIEWS = fields("rewards", "gamma", "terminated", "truncated") | {
    "dones": lambda case: _is_first(case) if case.get("dones_are_starts") else _is_last(case),
    "last": _is_last,
    "masks": lambda case: ~_is_last(case),
    "discounts": _discounts,
}


def _time_limit_note(asked: Collection[str]) -> list[str]:
    note = "Time limits: the function has one flag for both kinds of end. Give it truncated too."
    return [] if _tells_truncation_apart(asked) else [note]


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


def _mistaken_flags(case: Case, made: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows drop the bootstrap, and which stop a sum, given the mistakes `made`."""
    flags = np.stack([case["terminated"] | (case["truncated"] & ("limit" in made)), _is_last(case)])
    none = np.zeros((2, 1), bool)
    if "through_limit" in made:
        flags[1] = flags[0]
    if "late" in made:
        flags = np.hstack([none, flags[:, :-1]])
    if "early" in made or "early_but_last" in made:
        flags = np.hstack([flags[:, 1:], none if "early" in made else flags[:, -1:]])
    flags = ~flags if "inverted" in made else flags & ("no_mask" not in made)
    return flags[0] & ("bootstrap_at_end" not in made), flags[1]


# GAE and n-step returns.


def _draw_trajectory(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    return _draw_rewards_and_ends(random, size, asked) | {
        "states": 10.0 * random.permutation(9)[: size + 1] + 10,
        "finals": 10.0 * random.integers(1, 10, size) + 5,
        "lam": float(random.choice([0.5, 0.8])),
        "n": int(random.choice([2, 3])) if "n" in asked else size,
        "sees_finals": "next_values" in asked,
        # CleanRL's dones[t] says that row t starts an episode, and next_done is for the row after.
        "dones_are_starts": "next_done" in asked,
    }


def _next_values(case: Case) -> np.ndarray:
    final = _is_last(case) if case["sees_finals"] else case["truncated"]
    return np.where(final, case["finals"], case["states"][1:])


_TRAJECTORY_VIEWS = _END_VIEWS | {
    "values": lambda case: case["states"][:-1],
    "next_values": _next_values,
    "last_value": lambda case: np.array(case["states"][-1]),
    "all_values": lambda case: case["states"],
    "episode_starts": _is_first,
    "next_done": lambda case: np.array(_is_last(case)[-1]),
}
_TRAJECTORY_NEEDS = (
    ("rewards",),
    ("gamma", "discounts"),
    ("next_values", "last_value", "all_values"),
    _END_FLAGS,
)


_OFF_BY_ONE = "Row t needs the flag of the step that follows its own action."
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


def _mistaken_values(case: Case, made: Collection[str]) -> np.ndarray:
    after = case["states"][1:].copy() if "next_episode" in made else _next_values(case)
    after[-1] *= "no_last_value" not in made
    return after


def _standardized(values: Any, ddof: int | None) -> Any:
    """Scale `values` to mean 0 and std 1, or give None if constant. A `ddof` of None keeps them."""
    if ddof is None:
        return values
    return (values - values.mean()) / values.std(ddof=ddof) if np.ptp(values) > 1e-3 else None


_gae = jax.jit(returns.gae)


def _reference_gae(case: Case, plus_values: bool = False, ddof: int | None = None) -> Any:
    values = case["states"][:-1]
    arrays = case["rewards"], _discounts(case), values, _next_values(case), _is_last(case)
    return _standardized(np.asarray(_gae(*arrays, case["lam"])) + plus_values * values, ddof)


def _mistaken_gae(
    case: Case, made: Collection[str], plus_values: bool = False, ddof: int | None = None
) -> Any:
    (dead, stop), gamma, values = _mistaken_flags(case, made), case["gamma"], case["states"][:-1]
    future = (1 if "no_gamma" in made else gamma) * ~dead * _mistaken_values(case, made)
    errors = case["rewards"] + future - values * ("no_baseline" not in made)
    decay = (1 if "lam_only" in made else gamma) * (1 if "gamma_only" in made else case["lam"])
    rows = range(len(errors))
    result, carried = np.zeros(len(errors)), 0.0
    for t in rows if "forward" in made else reversed(rows):
        result[t] = carried = errors[t] + decay * (not stop[t] or "through_end" in made) * carried
    result = result[::-1] if "reversed" in made else result
    return _standardized(result + plus_values * values, ddof)


_REVERSED = Mistake("the results come out in reverse order", "Reverse the list after the loop.")

GAE = Formula(
    id="wrong-advantages",
    name="GAE",
    definition="A[t] = δ[t] + γλ A[t + 1] within an episode, with δ = r + γ V(next) − V.",
    draw=_draw_trajectory,
    views=_TRAJECTORY_VIEWS | fields("lam"),
    needs=(*_TRAJECTORY_NEEDS, ("values", "all_values"), ("lam",)),
    reference=_reference_gae,
    with_mistakes=_mistaken_gae,
    conventions=({}, {"plus_values": True}, {"ddof": 0}, {"ddof": 1}),
    unchecked=_time_limit_note,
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


def _complete_windows(case: Case) -> np.ndarray:
    """Return a mask `[T]` of the rows that have n rows, or an episode's end, from there on."""
    last = _is_last(case)
    return np.array([last[t:].any() or t + case["n"] <= len(last) for t in range(len(last))])


def _reference_n_step(case: Case, streaming: bool = False) -> Any:
    arrays = case["rewards"], _discounts(case), _next_values(case), _is_last(case)
    result = np.asarray(_n_step(*arrays, n=case["n"]))
    return result[_complete_windows(case)] if streaming else result


def _mistaken_n_step(case: Case, made: Collection[str], streaming: bool = False) -> Any:
    (dead, stop), after = _mistaken_flags(case, made), _mistaken_values(case, made)
    gamma, n, size, result = case["gamma"], case["n"], len(after), []
    for t in np.flatnonzero(_complete_windows(case)) if streaming else range(size):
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
    reference=_reference_n_step,
    with_mistakes=_mistaken_n_step,
    conventions=({}, {"streaming": True}),
    unchecked=_time_limit_note,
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


# Q-learning's targets.


def _draw_batch(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    def q() -> np.ndarray:
        return 10.0 * np.array([random.permutation(9)[:3] + 1 for _ in range(size)])

    ours = {"next_q": q(), "next_q_online": q(), "double": "next_q_online" in asked}
    return _draw_rewards_and_ends(random, size, asked) | ours


_q_error = jax.jit(losses.double_q_learning_error)


def _reference_targets(case: Case) -> Any:
    next_q = case["next_q"]
    chooser = case["next_q_online"] if case["double"] else next_q
    zeros = np.zeros_like(next_q), np.zeros(len(next_q), int)
    return np.asarray(_q_error(*zeros, case["rewards"], _discounts(case), next_q, chooser))


def _mistaken_targets(case: Case, made: Collection[str]) -> Any:
    alive, rewards, next_q = ~_mistaken_flags(case, made)[0], case["rewards"], case["next_q"]
    chooser = case["next_q_online"] if case["double"] and "not_double" not in made else next_q
    evaluator = case["next_q_online"] if "online_evaluates" in made else next_q
    best = evaluator[np.arange(len(evaluator)), chooser.argmax(axis=1)]
    best = next_q.mean(axis=1) if "mean" in made else best
    best = np.full(len(best), next_q.max()) if "batch_max" in made else best
    best = next_q.argmax(axis=1) if "argmax" in made else best
    rewards = rewards[:1] if {"row_0", "row_0_reward"} & set(made) else rewards
    alive = alive[:1] if {"row_0", "row_0_flag"} & set(made) else alive
    rewards = rewards * alive if "masked_reward" in made else rewards
    future = (1 if "no_gamma" in made else case["gamma"]) * alive * best
    return rewards + future


_EACH_ROW = "Use each row's own reward and flag."
_TARGET_MISTAKES = _END_MISTAKES | {
    "row_0": Mistake("row 0's reward and end flag are used for the whole batch", _EACH_ROW),
    "row_0_reward": Mistake("row 0's reward is used for the whole batch", _EACH_ROW),
    "row_0_flag": Mistake("row 0's end flag is used for the whole batch", _EACH_ROW),
    "batch_max": Mistake("the maximum is over the whole batch", "Take it along the actions' axis."),
    "argmax": Mistake("the best action's index is used as its value", "Use max, not argmax."),
    "mean": Mistake("the next actions' values are averaged", "Q-learning takes their maximum."),
    "masked_reward": Mistake(
        "an episode's last reward is masked away", "Mask only the next value, not the reward."
    ),
    "no_gamma": Mistake("the next value is not discounted", "Multiply it by γ."),
    "not_double": Mistake(
        "the target network picks the next action", "In double Q-learning, the online one picks."
    ),
    "online_evaluates": Mistake(
        "the online network gives the next value", "Read it from the target network."
    ),
}

TD_TARGETS = Formula(
    id="wrong-targets",
    name="the TD target",
    definition="It is r + γ (1 − terminated) max Q(next).",
    draw=_draw_batch,
    views=_END_VIEWS | fields("next_q", "next_q_online"),
    needs=(("rewards",), ("gamma", "discounts"), ("next_q",), _END_FLAGS[:-1]),
    reference=_reference_targets,
    with_mistakes=_mistaken_targets,
    unchecked=_time_limit_note,
    mistakes=_TARGET_MISTAKES,
)


# PPO's loss, Gaussian log-probabilities and the weighted TD loss.


def _draw_ppo(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    return {
        "ratio": random.choice([0.5, 0.75, 0.95, 1.05, 1.5, 2], size),
        "old_log_probs": -0.5 * random.integers(2, 6, size),
        "advantages": random.permutation([-4.0, -3, -2, -1, 2, 3, 5])[:size],
        "clip_range": float(random.choice([0.1, 0.2])),
    }


def _log_probs(case: Case) -> Any:
    xp = np if isinstance(case["ratio"], np.ndarray) else jnp
    return case["old_log_probs"] + xp.log(case["ratio"])


_surrogate = jax.jit(losses.clipped_surrogate_loss)


def _reference_ppo(case: Case, summed: bool = False, ddof: int | None = None) -> Any:
    advantages = _standardized(case["advantages"], ddof)
    if advantages is None or (isinstance(case["ratio"], np.ndarray) and not case["ratio"].all()):
        return None
    loss = _surrogate(_log_probs(case), case["old_log_probs"], advantages, case["clip_range"])
    return loss * len(advantages) if summed else loss


def _mistaken_ppo(
    case: Case, made: Collection[str], summed: bool = False, ddof: int | None = None
) -> Any:
    if (advantages := _standardized(case["advantages"], ddof)) is None:
        return None
    ratios = {
        "inverse": 1 / case["ratio"],
        "log_ratio": np.log(case["ratio"]),
        "ratio_of_logs": _log_probs(case) / case["old_log_probs"],
        "one": np.ones_like(advantages),
    }
    ratio = next((ratios[name] for name in made if name in ratios), case["ratio"])
    advantages = advantages[:, None] if "broadcast" in made else advantages
    width, middle = case["clip_range"], "about_zero" not in made
    clipped = np.clip(ratio, middle - width, middle + width)
    plain, held = ratio * advantages, clipped * (1 if "bare_clip" in made else advantages)
    objectives = {
        "max": np.maximum(plain, held),
        "no_clip": plain,
        "only_clip": held,
        "min_first": np.minimum(ratio, clipped) * advantages,
        "clip_product": np.minimum(plain, np.clip(plain, 1 - width, 1 + width)),
    }
    rows = next((objectives[name] for name in made if name in objectives), np.minimum(plain, held))
    return (rows.sum() if summed else rows.mean()) * (1 if "sign" in made else -1)


_MINIMUM = "Take min(ratio * A, clip(ratio, 1 − ε, 1 + ε) * A)."
_RATIO = "The ratio is exp(log_probs − old_log_probs)."

PPO_LOSS = Formula(
    id="wrong-ppo-loss",
    name="PPO's clipped loss",
    definition="It is the mean of −min(ratio * A, clip(ratio, 1 − ε, 1 + ε) * A).",
    draw=_draw_ppo,
    views=fields("ratio", "old_log_probs", "advantages", "clip_range") | {"log_probs": _log_probs},
    needs=(("log_probs", "ratio"), ("old_log_probs", "ratio"), ("advantages",), ("clip_range",)),
    reference=_reference_ppo,
    with_mistakes=_mistaken_ppo,
    scalar=True,
    conventions=[
        {"summed": summed, "ddof": ddof} for ddof in (None, 0, 1) for summed in (False, True)
    ],
    trained={
        "ratio": lambda case, value: {"ratio": value},
        "log_probs": lambda case, value: {"ratio": jnp.exp(value - case["old_log_probs"])},
    },
    constants=("old_log_probs", "advantages"),
    mistakes={
        "bare_clip": Mistake("the clipped term is not multiplied by the advantage", _MINIMUM),
        "sign": Mistake(
            "the sign is reversed, so minimising this makes good actions less likely",
            "Negate it. If you do maximise it, negate it in the lambda.",
        ),
        "max": Mistake("the larger of the two terms is taken, not the smaller", _MINIMUM),
        "no_clip": Mistake("the clipping has no effect", _MINIMUM),
        "only_clip": Mistake("only the clipped term is used", _MINIMUM),
        "min_first": Mistake("the minimum is taken before multiplying by the advantage", _MINIMUM),
        "clip_product": Mistake("the product is clipped, not the ratio", _MINIMUM),
        "about_zero": Mistake("the ratio is clipped to ±ε, not to 1 ± ε", _MINIMUM),
        "inverse": Mistake("the ratio is inverted", _RATIO),
        "log_ratio": Mistake("the ratio's logarithm is used as the ratio", _RATIO),
        "ratio_of_logs": Mistake("log-probabilities are divided as if they were not logs", _RATIO),
        "one": Mistake("the ratio is always 1", _RATIO),
        "broadcast": BROADCAST,
    },
)


def _draw_gaussian(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    shape = size, int(random.choice([1, 2]))
    return {
        "mean": random.choice([-0.5, 0, 0.25, 0.75], shape),
        "std": random.choice([0.25, 0.5, 2], shape),
        "actions": random.choice([-3, -1.5, -0.25, 0.5, 1.25, 2.5], shape),
    }


@jax.jit
def _log_prob(mean: Any, std: Any, actions: Any) -> Any:
    return Gaussian(mean, jnp.log(std)).log_prob(actions)


def _reference_gaussian(case: Case) -> Any:
    if isinstance(case["std"], np.ndarray) and not case["std"].all():
        return None
    return _log_prob(case["mean"], case["std"], case["actions"])


def _mistaken_gaussian(case: Case, made: Collection[str]) -> Any:
    mean, std, actions = case["mean"], case["std"], case["actions"]
    for name, bound in (("clipped", 1), ("clipped_2", 2)):
        actions = actions.clip(-bound, bound) if name in made else actions
    if "broadcast" in made and actions.shape[1] == 1:
        actions = actions[:, 0]
    std = np.sqrt(std) if "as_variance" in made else std**2 if "as_std" in made else std
    square = (actions - mean) ** 2 / std ** (1 if "unsquared" in made else 2)
    terms = -square / (1 if "no_half" in made else 2) - np.log(std) * ("no_log_std" not in made)
    terms = terms - np.log(2 * np.pi) / 2 * ("no_constant" not in made)
    if "unsummed" in made:
        return terms
    total = terms.mean(axis=-1) if "averaged" in made else terms.sum(axis=-1)
    return np.exp(total) if "density" in made else -total if "sign" in made else total


_DENSITY = "Each component gives −(a − μ)² / 2σ² − log σ − ½ log 2π."
_CLIPPED = Mistake(
    "the log-probability is that of the clipped action",
    "Take it of the action as it was sampled, and clip only what goes to the environment.",
)
_SUM = "Sum over the last axis."

GAUSSIAN_LOG_PROB = Formula(
    id="wrong-log-prob",
    name="a Gaussian's log-probability",
    definition=_DENSITY,
    draw=_draw_gaussian,
    views=fields("mean", "std", "actions")
    | {"log_std": lambda case: np.log(case["std"]), "var": lambda case: case["std"] ** 2},
    needs=(("mean",), ("std", "log_std", "var"), ("actions",)),
    reference=_reference_gaussian,
    with_mistakes=_mistaken_gaussian,
    trained={
        "mean": lambda case, value: {"mean": value},
        "std": lambda case, value: {"std": value},
        "log_std": lambda case, value: {"std": jnp.exp(value)},
        "var": lambda case, value: {"std": jnp.sqrt(value)},
    },
    mistakes={
        "broadcast": Mistake(
            "actions [B] against means [B, 1] broadcast to [B, B]",
            "Keep the actions' last axis, even where its size is 1.",
        ),
        "clipped": _CLIPPED,
        "clipped_2": _CLIPPED,
        "unsummed": Mistake("the action's components are not summed", _SUM),
        "averaged": Mistake("the action's components are averaged, not summed", _SUM),
        "as_variance": Mistake("the std is used as the variance", _DENSITY),
        "as_std": Mistake("the variance is used as the std", _DENSITY),
        "unsquared": Mistake("the squared distance is divided by σ, not σ²", _DENSITY),
        "no_half": Mistake("the squared distance is not halved", _DENSITY),
        "no_log_std": Mistake(
            "−log σ is missing, so a wider policy always looks likelier", _DENSITY
        ),
        "no_constant": Mistake(
            "the constant is missing, which does no harm to a gradient", _DENSITY
        ),
        "density": Mistake("this is the density, not its logarithm", _DENSITY),
        "sign": Mistake("the sign is reversed", _DENSITY),
    },
)


def _draw_td(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    q = random.integers(1, 9, size) * 1.0
    weights = random.choice([0.25, 0.5, 0.8], size) if "weights" in asked else [1.0] * size
    return {
        "q": q,
        "targets": q + random.choice([-3, -0.5, 0, 0.25, 2, 4], size),
        "weights": weights,
    }


def _reduced(mean: Any, case: Case, scale: int, over: str) -> Any:
    """Return `scale` × `mean` × B, divided as `over` says: by B, by the weights' sum or by 1."""
    divisors = {"rows": len(case["q"]), "weights": np.sum(case["weights"]), "one": 1}
    return mean * scale * len(case["q"]) / divisors[over]


def _reference_td(case: Case, huber: bool, scale: int, over: str) -> Any:
    if not np.all(case["weights"]):
        return None
    loss = (losses.huber_loss if huber else losses.squared_loss)(
        case["targets"] - case["q"], jnp.asarray(case["weights"])
    )
    return _reduced(loss, case, scale, over)


def _mistaken_td(case: Case, made: Collection[str], huber: bool, scale: int, over: str) -> Any:
    q, targets, weights = case["q"], case["targets"], np.asarray(case["weights"])
    targets = targets[:, None] if "broadcast" in made else targets
    errors = targets - (weights * q if "weighted_q" in made else q)
    errors = errors * weights if "weighted_error" in made else errors
    errors = errors.clip(-1, 1) if "clipped_error" in made else errors
    rows = np.where(huber & (np.abs(errors) > 1), np.abs(errors) - 0.5, errors**2 / 2)
    if {"weighted_q", "weighted_error", "unweighted"} & set(made):
        weights = np.ones_like(q)
    weights = 1 / weights if "divided" in made else weights
    weights = weights.mean() if "reduced_first" in made else weights
    return _reduced((weights * rows).mean(), case, scale, over)


_WEIGHT = "Multiply each row's loss by its weight, and then take the mean."

TD_LOSS = Formula(
    id="wrong-td-loss",
    name="the weighted TD loss",
    definition="It is the mean of weight * (target − q)², or of the weighted Huber loss.",
    draw=_draw_td,
    views=fields("q", "targets") | {"weights": lambda case: np.asarray(case["weights"])},
    needs=(("q",), ("targets",)),
    reference=_reference_td,
    with_mistakes=_mistaken_td,
    scalar=True,
    conventions=[
        {"huber": huber, "scale": scale, "over": over}
        for over, scale, huber in itertools.product(
            ("rows", "one", "weights"), (2, 1), (False, True)
        )
    ],
    trained={"q": lambda case, value: {"q": value}},
    constants=("targets",),
    mistakes={
        "weighted_q": Mistake("the weights multiply Q inside the loss", _WEIGHT),
        "weighted_error": Mistake("the weights multiply the error before it is squared", _WEIGHT),
        "unweighted": Mistake("the weights have no effect", _WEIGHT),
        "reduced_first": Mistake("the loss is averaged before it is weighted", _WEIGHT),
        "divided": Mistake("the loss is divided by the weights", _WEIGHT),
        "clipped_error": Mistake(
            "the error is clipped, which leaves large errors no gradient",
            "To clip the gradient instead, use the Huber loss.",
        ),
        "broadcast": BROADCAST,
    },
)
