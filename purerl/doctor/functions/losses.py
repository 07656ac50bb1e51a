"""The PPO loss, Gaussian log-probabilities and the weighted TD loss, with their known mistakes."""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import losses
from purerl.distributions import Gaussian
from purerl.doctor.functions.compare import BROADCAST, Case, Formula, Mistake, fields
from purerl.doctor.functions.returns import standardized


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


def _right_ppo(case: Case, summed: bool = False, ddof: int | None = None) -> Any:
    advantages = standardized(case["advantages"], ddof)
    if advantages is None or (isinstance(case["ratio"], np.ndarray) and not case["ratio"].all()):
        return None
    loss = _surrogate(_log_probs(case), case["old_log_probs"], advantages, case["clip_range"])
    return loss * len(advantages) if summed else loss


def _model_ppo(
    case: Case, made: Collection[str], summed: bool = False, ddof: int | None = None
) -> Any:
    if (advantages := standardized(case["advantages"], ddof)) is None:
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
    right=_right_ppo,
    model=_model_ppo,
    scalar=True,
    readings=[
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
        "min_first": Mistake("the minimum is taken before the advantage's sign is in", _MINIMUM),
        "clip_product": Mistake("the product is clipped, not the ratio", _MINIMUM),
        "about_zero": Mistake("the ratio is clipped to ±ε, not to 1 ± ε", _MINIMUM),
        "inverse": Mistake("the ratio is upside down", _RATIO),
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


def _right_gaussian(case: Case) -> Any:
    if isinstance(case["std"], np.ndarray) and not case["std"].all():
        return None
    return _log_prob(case["mean"], case["std"], case["actions"])


def _model_gaussian(case: Case, made: Collection[str]) -> Any:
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
    right=_right_gaussian,
    model=_model_gaussian,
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
    """The sum of the rows' losses, divided by the `"rows"`, by the `"weights"` or by `"one"`."""
    divisors = {"rows": len(case["q"]), "weights": np.sum(case["weights"]), "one": 1}
    return mean * scale * len(case["q"]) / divisors[over]


def _right_td(case: Case, huber: bool, scale: int, over: str) -> Any:
    if not np.all(case["weights"]):
        return None
    loss = (losses.huber_loss if huber else losses.squared_loss)(
        case["targets"] - case["q"], jnp.asarray(case["weights"])
    )
    return _reduced(loss, case, scale, over)


def _model_td(case: Case, made: Collection[str], huber: bool, scale: int, over: str) -> Any:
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
    right=_right_td,
    model=_model_td,
    scalar=True,
    readings=[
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
