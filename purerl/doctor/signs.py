"""Findings from a run's vital signs, whoever logged them. `docs/findings.md` has the thresholds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from purerl.doctor import practice
from purerl.doctor.arrays import show
from purerl.doctor.findings import Diagnosis, Finding

_LEAST_POINTS = 6
_RECENT_SHARE = 0.3  # a sign has to hold for this much of the run so far
_LEAST_STEPS = 5_000  # before this, any agent may look collapsed
_SPECIFIC = ("approx_kl", "std", "saturation", "replay_diversity", "priority_evenness")
_MUST_BE_FINITE = ("loss", "value_loss", "policy_loss", "value_mean", "grad_norm", "param_norm")


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class _Lacks(Exception):
    pass


class Signs:
    """Series by this project's names for them, and the `facts` that are known of the run."""

    def __init__(self, series: Mapping[str, Series], facts: practice.Facts) -> None:
        self.series = {name: each for name, each in series.items() if len(each.steps)}
        self.facts = facts
        self.steps = int(max((each.steps.max() for each in self.series.values()), default=0))

    @classmethod
    def of_rows(cls, rows: Iterable[Mapping[str, Any]], facts: practice.Facts) -> Self:
        """From rows that each have `steps`. None is NaN."""
        points: dict[str, list[tuple[Any, Any]]] = {}
        for row in rows:
            for name, value in row.items():
                points.setdefault(name, []).append((row["steps"], value))
        return cls({k: Series(*np.array(v, float).T) for k, v in points.items()}, facts)

    def whole(self, name: str) -> np.ndarray:
        """The finite values, of which there have to be enough to judge by."""
        if name not in self.series:
            raise _Lacks(f"no {name}")
        values = self.series[name].values
        if len(values := values[np.isfinite(values)]) < _LEAST_POINTS:
            raise _Lacks(f"fewer than {_LEAST_POINTS} points")
        return values

    def recent(self, name: str) -> np.ndarray:
        values = self.whole(name)
        if self.steps < _LEAST_STEPS:
            raise _Lacks(f"fewer than {_LEAST_STEPS:,} steps")
        return values[-max(_LEAST_POINTS, int(_RECENT_SHARE * len(values))) :]

    def has(self, name: str) -> bool:
        return name in self.series

    @property
    def learning(self) -> bool:
        """Whether updates were made throughout the recent part, as they are not in a warm-up."""
        starts = [self.series[n].steps[0] for n in ("loss", "value_loss") if self.has(n)]
        return not self.has("updates") or min(starts, default=np.inf) < self.steps / 2

    @property
    def varied(self) -> bool:
        """Whether the signs were taken on observations that differ."""
        return not self.has("obs_diversity") or self.recent("obs_diversity").min() > 0.1

    @property
    def improved(self) -> bool:
        """Whether recent returns are clearly better than the first ones."""
        try:
            returns, recent = self.whole("return_mean"), self.recent("return_mean")
        except _Lacks:
            return False
        first = returns[: max(len(returns) // 10, 1)]
        return recent.mean() > np.min(first) + max(
            0.2 * abs(np.min(first)), 3 * recent.std() / 3**0.5
        )


def _not_finite(signs: Signs) -> Finding | None:
    firsts = {
        name: int(steps[~np.isfinite(values)][0])
        for name, (steps, values) in signs.series.items()
        if name in _MUST_BE_FINITE and not np.isfinite(values).all()
    }
    name = min(firsts, key=firsts.__getitem__, default=None)
    evidence = (
        f"{name} is not finite at step {firsts[name]:,}." if name else signs.facts.get("fault")
    )
    if not evidence:
        return None
    return Finding(
        "not-finite",
        "Training has produced a NaN or an infinity, after which it learns nothing.",
        evidence,
        "Too large a learning rate, log(0) or a division by a zero std, or a bad observation. "
        "Rewards go on looking normal, because argmax of NaN is still an action.",
        "Stop when the loss or a parameter is not finite. Lower the rate, and clip gradients.",
    )


def _frozen_observations(signs: Signs) -> Finding | None:
    if signs.recent("replay_diversity").max() > 0.02 or not signs.has("obs_diversity"):
        return None
    if not signs.varied:
        return None
    return Finding(
        "observations-frozen",
        "The replay holds the same observation over and over.",
        f"Only {signs.recent('replay_diversity')[-1]:.0%} of a sample of its rows are distinct.",
        "The agent is stuck where nothing moves, as before FIRE is pressed.",
        "Explore more, or end such episodes sooner.",
    )


def _ratio(signs: Signs) -> Finding | None:
    kl = signs.whole("approx_kl")
    if np.abs(kl).max() > 1e-12 or signs.facts.get("updates_per_rollout") == 1:
        return None
    return ratio_always_one(f"The approximate KL is 0 in all {len(kl):,} rows of the log.")


def ratio_always_one(evidence: str) -> Finding:
    return Finding(
        "ratio-always-one",
        "PPO's ratio is exactly 1 after an update, so nothing is ever clipped.",
        evidence,
        "The old log-probabilities are computed again by the network that is being trained.",
        "Store each action's log-probability when it is taken, and use that in every epoch.",
    )


def _frozen_parameters(signs: Signs) -> Finding | None:
    if signs.whole("update_norm").any():
        return None
    return parameters_frozen("No parameter has moved in any update.")


def parameters_frozen(evidence: str) -> Finding:
    return Finding(
        "parameters-frozen",
        "Parameters that should be learning never change.",
        evidence,
        "The optimiser does not step or holds other parameters, the loss is detached from them, "
        "or the learning rate is 0.",
        "Check what the optimiser was given, and that zero_grad does not come just before step.",
    )


def _std_stuck(signs: Signs) -> Finding | None:
    std, whole = signs.recent("std"), signs.whole("std")
    rate = signs.recent("learning_rate").min() if signs.has("learning_rate") else 1
    if np.ptp(std) > 1e-6 * std[0] or not rate or std[0] > max(0.02, 0.5 * whole[0]):
        return None
    return std_stuck(std[0], f"for the last {len(std)} rows")


def std_stuck(floor: float, where: str) -> Finding:
    return Finding(
        "std-stuck",
        "The policy's std is stuck at its floor, where the agent hardly explores.",
        f"It has been exactly {show(floor)} {where}, which is an entropy of "
        f"{0.5 * np.log(2 * np.pi * np.e * floor**2):.2f} for each component.",
        "It is clamped, and beyond a clamp the gradient is zero, so it can never come back.",
        "Bound it smoothly, as softplus(x) + floor, and start it near 1.",
    )


def _std_exploding(signs: Signs) -> Finding | None:
    if (std := signs.recent("std")).min() < 5 * max(signs.whole("std")[0], 1):
        return None
    return Finding(
        "std-exploding",
        "The policy's std has grown until its actions are noise.",
        f"It went from {show(signs.whole('std')[0])} to {show(std[-1])}.",
        "The entropy bonus outweighs the return. With clipped actions, a wide std is free.",
        "Lower the entropy weight; continuous tasks often need none.",
    )


def _parameter_steps(signs: Signs) -> Finding | None:
    share = np.median(signs.recent("update_norm")) / np.median(signs.recent("param_norm"))
    if not share > 0.03:
        return None
    return _too_large(f"An update moves the parameters by {share:.0%} of their norm.")


def _policy_steps(signs: Signs) -> Finding | None:
    if (kl := np.median(signs.recent("approx_kl"))) < 0.5 or signs.improved:
        return None
    return _too_large(f"The approximate KL is about {kl:.2g} a rollout, where 0.01 is usual.")


def _too_large(evidence: str) -> Finding:
    return Finding(
        "steps-too-large",
        "Each update throws away much of what was learnt.",
        evidence,
        "The learning rate is too high, or a batch is used for too many epochs.",
        "Divide the learning rate by 10, and clip gradients.",
    )


def _priorities(signs: Signs) -> Finding | None:
    if (evenness := signs.recent("priority_evenness").max()) > 0.01:
        return None
    return Finding(
        "priorities-concentrated",
        "A few transitions take nearly all of the replay's samples.",
        f"Sampling uses in effect {evenness:.2%} of the rows.",
        "Some TD errors are huge, and α is high.",
        "Lower α toward 0.5, raise the priorities' offset, or scale the rewards.",
    )


def _no_reward(signs: Signs) -> Finding | None:
    returns = signs.whole("return_mean")
    if np.ptp(returns) > 0 or signs.steps < 100_000 or not signs.varied:
        return None
    return Finding(
        "no-reward-signal",
        "Every episode earns the same, so there is nothing to learn from.",
        f"The mean return has been exactly {show(returns[0])} for {signs.steps:,} steps.",
        "The reward is sparse and exploration has never reached it, or it is lost on the way.",
        "Check that the reward arrives. Then explore more, shape it, or start nearer the goal.",
    )


def _value_bounds(signs: Signs) -> Finding | None:
    values, gamma = signs.recent("value_mean"), signs.facts.get("gamma")
    rewards = signs.whole("reward_min")[-1], signs.whole("reward_max")[-1]
    if gamma is None:
        raise _Lacks("no gamma")
    if gamma >= 1:
        return None
    low, high = min(rewards[0], 0) / (1 - gamma), max(rewards[1], 0) / (1 - gamma)
    margin = high - low + 1
    if low - margin <= values[-3:].mean() <= high + margin:
        return None
    return Finding(
        "values-out-of-bounds",
        "Values have left the range that the rewards allow.",
        f"Their mean is {show(values[-1])}. With rewards from {show(rewards[0])} to "
        f"{show(rewards[1])} and γ = {gamma:g}, true values lie from {show(low)} to {show(high)}.",
        "Bootstrapping feeds on its own errors: the target network moves too fast or is missing, "
        "or a gradient flows into the targets.",
        "Sync the target less often, use double Q-learning, and lower the learning rate.",
    )


def _loss(signs: Signs) -> Finding | None:
    name = "value_loss" if signs.has("value_loss") else "loss"
    whole, recent = signs.whole(name), np.median(signs.recent(name))
    first = np.abs(whole[: max(len(whole) // 10, 1)]).min()
    if recent < 1e5 * max(first, 1):
        return None
    return Finding(
        "loss-exploding",
        "The loss has grown without bound.",
        f"It went from {show(first)} to {show(recent)}.",
        "Values are diverging: the target network moves too fast, or ends are not masked.",
        "Check the targets, sync the target less often, and lower the learning rate.",
    )


def _dead_units(signs: Signs) -> Finding | None:
    if (dead := signs.recent("dead_units").min()) < 0.9 or not signs.varied or signs.improved:
        return None
    return Finding(
        "units-dead",
        "Nearly all units of a hidden layer give the same output in every state.",
        f"{dead:.0%} of them do.",
        "Large steps or unscaled inputs pushed ReLUs below 0 or saturated tanh, and no gradient "
        "leads back.",
        "Lower the learning rate, and scale the observations to about 1.",
    )


def _values_collapsed(signs: Signs) -> Finding | None:
    spread, mean = signs.recent("value_spread"), signs.recent("value_mean")
    if spread.max() > 1e-5 * np.abs(mean).max() or not signs.varied:
        return None
    return Finding(
        "values-collapsed",
        "The network has collapsed: its values are the same in every state.",
        f"They range from {show(mean.min())} to {show(mean.max())} over time, but their std "
        f"between states is {show(spread[-1])}.",
        "A whole layer has died, so only the last biases still learn.",
        "Look for steps that are too large and for unscaled observations. It will not recover.",
    )


def _saturated(signs: Signs) -> Finding | None:
    share, spread = signs.recent("saturation"), signs.recent("action_spread")
    if share.min() < 0.99 or not signs.varied or signs.improved:
        return None
    return Finding(
        "actions-saturated",
        "The policy's mean sits at a bound in every state.",
        f"{share[-1]:.0%} of its components are at a bound, and their std between states is "
        f"{show(spread[-1])}.",
        "tanh or clipping has saturated, and no gradient leads back.",
        "Lower the learning rate, start the last layer near 0, and check the log-probability.",
    )


def _policy_collapsed(signs: Signs) -> Finding | None:
    if signs.has("std") or signs.has("saturation") or signs.improved:
        return None
    entropy = signs.recent("entropy").max() if signs.has("entropy") else None
    if entropy is not None and not 0 <= entropy <= 0.02:
        return None
    if signs.has("action_spread") or entropy is None:
        if signs.recent("action_spread").any() or not (signs.varied and signs.learning):
            return None
        message, evidence = "one action whatever the state", "The likeliest action never differs"
    else:
        signs.recent("return_mean")
        message, evidence = "it no longer explores", "Returns are no better than at the start"
    return Finding(
        "policy-collapsed",
        f"The policy has collapsed: {message}.",
        evidence
        + ("." if entropy is None else f", and the entropy is below {entropy + 1e-4:.4f}."),
        "An early, large step or a wrong loss settled on one action before the others were tried.",
        "Check the loss, lower the learning rate, and add an entropy bonus or more exploration.",
    )


def _not_improving(signs: Signs) -> Finding | None:
    returns, recent = signs.whole("return_mean"), signs.recent("return_mean")
    first = returns[: max(len(returns) // 10, 1)].mean()
    fresh = signs.facts.get("finished") and not signs.facts.get("pretrained")
    if not fresh or signs.steps < (2e6 if signs.facts.get("images") else 50_000):
        return None
    if recent.mean() > first + 0.05 * abs(first) or not np.ptp(returns) or signs.improved:
        return None
    return Finding(
        "not-improving",
        "Returns are no better at the end than at the start.",
        f"They went from {show(first)} to {show(recent.mean())} in {signs.steps:,} steps.",
        "Whatever is listed above. With nothing there, the signs do not show it.",
        "Check the environment, then the agent on the probes, then each formula.",
    )


_RULES: dict[str, Callable[[Signs], Finding | None]] = {
    "NaNs": _not_finite,
    "the replay's diversity": _frozen_observations,
    "PPO's ratio": _ratio,
    "frozen parameters": _frozen_parameters,
    "a stuck std": _std_stuck,
    "a growing std": _std_exploding,
    "the size of updates": _parameter_steps,
    "the policy's steps": _policy_steps,
    "priorities": _priorities,
    "the reward signal": _no_reward,
    "the values' bounds": _value_bounds,
    "the loss": _loss,
    "dead units": _dead_units,
    "collapsed values": _values_collapsed,
    "saturated actions": _saturated,
    "a collapsed policy": _policy_collapsed,
    "progress": _not_improving,
}


def check(subject: str, signs: Signs, more: Iterable[Finding | None] = ()) -> Diagnosis:
    findings, lacking = [*more, *practice.check(signs.facts)], dict[str, list[str]]()
    for name, rule in _RULES.items():
        try:
            with np.errstate(all="ignore"):
                findings.append(rule(signs))
        except _Lacks as lack:
            lacking.setdefault(str(lack), []).append(name)
    if signs.has("obs_diversity"):  # this project's agents log all that applies to them
        lacking = {lack: names for lack, names in lacking.items() if lack[3:] not in _SPECIFIC}
    notes = [f"With {lack}: {', '.join(names)}." for lack, names in lacking.items()]
    return Diagnosis(subject, findings, notes)
