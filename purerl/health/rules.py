"""Rules that diagnose a training run from its logged metrics, whichever library logged them.

Each rule returns a finding or None. `docs/findings.md` lists the thresholds.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from purerl.health import hyperparameters
from purerl.health.findings import Diagnosis, Finding, format_numbers

_MIN_POINTS = 6
_RECENT_SHARE = 0.3  # a symptom has to last for this share of the run so far
_MIN_STEPS = 5_000  # before this, any agent may look collapsed
_MUST_BE_FINITE = ("loss", "value_loss", "policy_loss", "value_mean", "grad_norm", "param_norm")
_EVALUATIONS = 3  # consecutive, since one poor evaluation is common while a policy is changing


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class MissingMetricError(Exception):
    """Raised by a rule that lacks the data it needs. The message names the missing data."""


class RunMetrics:
    """The metric series of one run, by purerl's metric names.

    Attributes:
        facts: The run's hyperparameters and other known properties, such as whether it finished.
        notes: Sentences on the parts of the log that could not be read.
    """

    def __init__(
        self, series: Mapping[str, Series], facts: hyperparameters.Facts, notes: Iterable[str] = ()
    ) -> None:
        self.series = {name: each for name, each in series.items() if len(each.steps)}
        self.facts, self.notes = facts, list(notes)
        self.steps = int(max((each.steps.max() for each in self.series.values()), default=0))

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]], facts: hyperparameters.Facts) -> Self:
        """Build the series from log rows that each have a `steps` entry. None becomes NaN."""
        points: dict[str, list[tuple[Any, Any]]] = {}
        for row in rows:
            for name, value in row.items():
                points.setdefault(name, []).append((row["steps"], value))
        return cls({k: Series(*np.array(v, float).T) for k, v in points.items()}, facts)

    def finite(self, name: str) -> np.ndarray:
        """Return a metric's finite values, or raise `MissingMetricError` if it has under 6."""
        if name not in self.series:
            raise MissingMetricError(name)
        values = self.series[name].values
        if len(values := values[np.isfinite(values)]) < _MIN_POINTS:
            raise MissingMetricError(f"{_MIN_POINTS} points or more")
        return values

    def recent(self, name: str) -> np.ndarray:
        """Return the last 30% of a metric's finite values, and at least the last 6.

        Raise `MissingMetricError` if it has under 6, or the run has under 5,000 steps.
        """
        values = self.finite(name)
        if self.steps < _MIN_STEPS:
            raise MissingMetricError(f"{_MIN_STEPS:,} steps or more")
        return values[-max(_MIN_POINTS, int(_RECENT_SHARE * len(values))) :]

    def has(self, name: str) -> bool:
        return name in self.series

    @property
    def past_warmup(self) -> bool:
        """Whether a loss was logged in the run's first half. True if `updates` is not logged."""
        starts = [self.series[n].steps[0] for n in ("loss", "value_loss") if self.has(n)]
        return not self.has("updates") or min(starts, default=np.inf) < self.steps / 2

    @property
    def observations_vary(self) -> bool:
        """Whether `obs_diversity` stays above 0.1 in `recent` rows. True if it is not logged."""
        return not self.has("obs_diversity") or self.recent("obs_diversity").min() > 0.1

    @property
    def improved(self) -> bool:
        """Whether the recent mean return clearly beats the lowest of the run's first tenth.

        The margin is 20% or √3 recent stds, whichever is more. With too little data it is False.
        """
        try:
            returns, recent = self.finite("return_mean"), self.recent("return_mean")
        except MissingMetricError:
            return False
        first = _first_tenth(returns).min()
        return recent.mean() > first + max(0.2 * abs(first), 3 * recent.std() / 3**0.5)


def _first_tenth(values: np.ndarray) -> np.ndarray:
    return values[: max(len(values) // 10, 1)]


Rule = Callable[[RunMetrics], Finding | None]


def _not_finite(metrics: RunMetrics) -> Finding | None:
    # A NaN that goes away again is a placeholder, such as the mean of no losses during a warm-up.
    firsts = {
        name: int(steps[np.flatnonzero(np.isfinite(values)).max(initial=-1) + 1])
        for name, (steps, values) in metrics.series.items()
        if name in _MUST_BE_FINITE and not np.isfinite(values[-1])
    }
    name = min(firsts, key=firsts.__getitem__, default=None)
    evidence = (
        f"{name} is not finite from step {firsts[name]:,}." if name else metrics.facts.get("fault")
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


def _frozen_observations(metrics: RunMetrics) -> Finding | None:
    if metrics.recent("replay_diversity").max() > 0.02 or not metrics.has("obs_diversity"):
        return None
    if not metrics.observations_vary:
        return None
    return Finding(
        "observations-frozen",
        "The replay buffer holds the same observation over and over.",
        f"Only {metrics.recent('replay_diversity')[-1]:.0%} of a sample of its rows are distinct.",
        "The agent is stuck where nothing moves, as before FIRE is pressed.",
        "Explore more, or end such episodes sooner.",
    )


def _ratio_always_one(metrics: RunMetrics) -> Finding | None:
    kl = metrics.finite("approx_kl")
    if np.abs(kl).max() > 1e-12 or metrics.facts.get("updates_per_rollout") == 1:
        return None
    return ratio_always_one_finding(
        f"The approximate KL is 0 in all {len(kl):,} rows of the log, unless it rounds them."
    )


def ratio_always_one_finding(evidence: str) -> Finding:
    return Finding(
        "ratio-always-one",
        "PPO's ratio is exactly 1 after an update, so nothing is ever clipped.",
        evidence,
        "The old log-probabilities are computed again by the network that is being trained.",
        "Store each action's log-probability when it is taken, and use that in every epoch.",
    )


def _frozen_parameters(metrics: RunMetrics) -> Finding | None:
    if metrics.finite("update_norm").any():
        return None
    return parameters_frozen_finding("No parameter has moved in any update.")


def parameters_frozen_finding(evidence: str) -> Finding:
    return Finding(
        "parameters-frozen",
        "Parameters that should be learning never change.",
        evidence,
        "The optimiser does not step or holds other parameters, the loss is detached from them, "
        "or the learning rate is 0.",
        "Check what the optimiser was given, and that zero_grad does not come just before step.",
    )


def _std_stuck(metrics: RunMetrics) -> Finding | None:
    std, history = metrics.recent("std"), metrics.finite("std")
    rate = metrics.recent("learning_rate").min() if metrics.has("learning_rate") else 1
    if np.ptp(std) > 1e-6 * std[0] or not rate or std[0] > max(0.02, 0.5 * history[0]):
        return None
    return std_stuck_finding(std[0], f"for the last {len(std)} rows")


def std_stuck_finding(floor: float, where: str) -> Finding:
    return Finding(
        "std-stuck",
        "The policy's std is stuck at its floor, where the agent hardly explores.",
        f"It has been exactly {format_numbers(floor)} {where}, which is an entropy of "
        f"{0.5 * np.log(2 * np.pi * np.e * floor**2):.2f} for each component.",
        "It is clamped, and beyond a clamp the gradient is zero, so it can never come back.",
        "Bound it smoothly, as softplus(x) + floor, and start it near 1.",
    )


def _large_parameter_steps(metrics: RunMetrics) -> Finding | None:
    share = np.median(metrics.recent("update_norm")) / np.median(metrics.recent("param_norm"))
    if not share > 0.03:
        return None
    return _large_steps_finding(f"An update moves the parameters by {share:.0%} of their norm.")


def _vanished_steps(metrics: RunMetrics) -> Finding | None:
    history, recent = metrics.finite("update_norm"), metrics.recent("update_norm")
    if recent.max() >= 1e-4 * history.max() or metrics.improved:
        return None
    return Finding(
        "steps-vanished",
        "Updates have shrunk to nothing before the agent has learnt.",
        f"They moved the parameters by up to {history.max():.2g}, and recently by "
        f"{recent.max():.2g}.",
        "The learning rate's schedule is stepped too often, or its length is in the wrong unit.",
        "Log the learning rate, and make its schedule last for the whole run.",
    )


def _large_policy_steps(metrics: RunMetrics) -> Finding | None:
    if (kl := np.median(metrics.recent("approx_kl"))) < 0.5 or metrics.improved:
        return None
    return _large_steps_finding(
        f"The approximate KL is about {kl:.2g} a rollout, where 0.01 is usual."
    )


def _large_steps_finding(evidence: str) -> Finding:
    return Finding(
        "steps-too-large",
        "Each update throws away much of what was learnt.",
        evidence,
        "The learning rate is too high, or a batch is used for too many epochs.",
        "Divide the learning rate by 10, and clip gradients.",
    )


def _concentrated_priorities(metrics: RunMetrics) -> Finding | None:
    if (evenness := metrics.recent("priority_evenness").max()) > 0.01:
        return None
    return Finding(
        "priorities-concentrated",
        "A few transitions take nearly all of the replay buffer's samples.",
        f"The effective sample size is {evenness:.2%} of the buffer.",
        "Some TD errors are huge, and α is high.",
        "Lower α toward 0.5, raise the priorities' offset, or scale the rewards.",
    )


def _no_reward(metrics: RunMetrics) -> Finding | None:
    returns = metrics.finite("return_mean")
    if np.ptp(returns) > 0 or metrics.steps < 100_000 or not metrics.observations_vary:
        return None
    return Finding(
        "no-reward-signal",
        "Every episode earns the same, so there is nothing to learn from.",
        f"The mean return has been exactly {format_numbers(returns[0])} for {metrics.steps:,} "
        "steps.",
        "The reward is sparse and exploration has never reached it, or a wrapper drops it.",
        "Check that the reward arrives. Then explore more, shape it, or start nearer the goal.",
    )


# Rules whose findings name a cause, by the words that a diagnosis uses for a skipped rule.
_CAUSE_RULES: dict[str, Rule] = {
    "NaNs": _not_finite,
    "the replay buffer's diversity": _frozen_observations,
    "PPO's ratio": _ratio_always_one,
    "frozen parameters": _frozen_parameters,
    "a stuck std": _std_stuck,
    "the size of updates": _large_parameter_steps,
    "vanishing updates": _vanished_steps,
    "the policy's steps": _large_policy_steps,
    "priorities": _concentrated_priorities,
    "the reward signal": _no_reward,
}


def _values_out_of_bounds(metrics: RunMetrics) -> Finding | None:
    values, gamma = metrics.recent("value_mean"), metrics.facts.get("gamma")
    rewards = metrics.finite("reward_min")[-1], metrics.finite("reward_max")[-1]
    if gamma is None:
        raise MissingMetricError("gamma")
    added = "exploration_bonus", "goal_shaping", "goal_motion_bonus"  # which values count too
    if gamma >= 1 or any(map(metrics.facts.get, added)):
        return None
    low, high = min(rewards[0], 0) / (1 - gamma), max(rewards[1], 0) / (1 - gamma)
    margin = high - low + 1
    if metrics.has("temperature"):  # soft values count entropy as reward
        margin += (
            metrics.finite("temperature").max()
            * np.abs(metrics.finite("entropy")).max()
            / (1 - gamma)
        )
    if low - margin <= values[-3:].mean() <= high + margin:
        return None
    return Finding(
        "values-out-of-bounds",
        "Values have left the range that the rewards allow.",
        f"Their mean is {format_numbers(values[-1])}. With rewards from "
        f"{format_numbers(rewards[0])} to {format_numbers(rewards[1])} and γ = {gamma:g}, true "
        f"values lie from {format_numbers(low)} to {format_numbers(high)}.",
        "Bootstrapping feeds on its own errors: the target network moves too fast or is missing, "
        "or a gradient flows into the targets.",
        "Sync the target less often, use double Q-learning, and lower the learning rate.",
    )


def _support_too_narrow(metrics: RunMetrics) -> Finding | None:
    low, high = metrics.facts.get("min_return"), metrics.facts.get("max_return")
    if low is None or high is None:
        return None
    place = (metrics.recent("value_mean") - low) / (high - low)
    if place.max() > 0.05 and place.min() < 0.95:
        return None
    return Finding(
        "support-too-narrow",
        "Values are pressed against an end of the range that the network can express.",
        f"Their mean is {format_numbers(metrics.recent('value_mean')[-1])}, and the atoms run "
        f"from {format_numbers(low)} to {format_numbers(high)}.",
        "Returns beyond that range all look alike, so good actions cannot be told from better.",
        "Set min_return and max_return to cover the discounted returns.",
    )


def _loss_exploding(metrics: RunMetrics) -> Finding | None:
    name = "value_loss" if metrics.has("value_loss") else "loss"
    history, recent = metrics.finite(name), np.median(metrics.recent(name))
    first = np.abs(_first_tenth(history)).min()
    if recent < 1e5 * max(first, 1):
        return None
    return Finding(
        "loss-exploding",
        "The loss has grown without bound.",
        f"It went from {format_numbers(first)} to {format_numbers(recent)}.",
        "Values are diverging: the target network moves too fast, or ends are not masked.",
        "Check the targets, sync the target less often, and lower the learning rate.",
    )


def _std_exploding(metrics: RunMetrics) -> Finding | None:
    if (std := metrics.recent("std")).min() < 5 * max(metrics.finite("std")[0], 1):
        return None
    return Finding(
        "std-exploding",
        "The policy's std has grown until its actions are noise.",
        f"It went from {format_numbers(metrics.finite('std')[0])} to {format_numbers(std[-1])}.",
        "The entropy bonus outweighs the return. With clipped actions, a large std costs nothing.",
        "Lower the entropy weight; continuous tasks often need none.",
    )


def _dead_units(metrics: RunMetrics) -> Finding | None:
    if (
        (dead := metrics.recent("dead_units").min()) < 0.9
        or not metrics.observations_vary
        or metrics.improved
    ):
        return None
    return Finding(
        "units-dead",
        "Nearly all units of a hidden layer give the same output in every state.",
        f"{dead:.0%} of them do.",
        "Large steps or unscaled inputs pushed ReLUs below 0 or saturated tanh, where the gradient "
        "is zero.",
        "Lower the learning rate, and scale the observations to about 1.",
    )


def _values_collapsed(metrics: RunMetrics) -> Finding | None:
    spread, mean = metrics.recent("value_spread"), metrics.recent("value_mean")
    if spread.max() > 1e-5 * np.abs(mean).max() or not metrics.observations_vary:
        return None
    return Finding(
        "values-collapsed",
        "The network has collapsed: its values are the same in every state.",
        f"They range from {format_numbers(mean.min())} to {format_numbers(mean.max())} over time, "
        f"but their std between states is {format_numbers(spread[-1])}.",
        "A whole layer has died, so only the last biases still learn.",
        "Look for steps that are too large and for unscaled observations. It will not recover.",
    )


def _actions_saturated(metrics: RunMetrics) -> Finding | None:
    share, spread = metrics.recent("saturation"), metrics.recent("action_spread")
    if share.min() < 0.99 or not metrics.observations_vary or metrics.improved:
        return None
    return Finding(
        "actions-saturated",
        "The policy's mean sits at a bound in every state.",
        f"{share[-1]:.0%} of its components are at a bound, and their std between states is "
        f"{format_numbers(spread[-1])}.",
        "tanh or clipping has saturated, where the gradient is zero.",
        "Lower the learning rate, start the last layer near 0, and check the log-probability.",
    )


def _policy_collapsed(metrics: RunMetrics) -> Finding | None:
    if metrics.has("std") or metrics.has("saturation") or metrics.improved:
        return None
    entropy = metrics.recent("entropy").max() if metrics.has("entropy") else None
    if entropy is not None and not 0 <= entropy <= 0.02:
        return None
    if metrics.has("action_spread") or entropy is None:
        if metrics.recent("action_spread").any() or not (
            metrics.observations_vary and metrics.past_warmup
        ):
            return None
        message, evidence = "it takes one action in every state", "The greedy action never differs"
    else:
        metrics.recent("return_mean")
        message, evidence = "it no longer explores", "Returns are no better than at the start"
    return Finding(
        "policy-collapsed",
        f"The policy has collapsed: {message}.",
        evidence
        + ("." if entropy is None else f", and the entropy is below {entropy + 1e-4:.4f}."),
        "An early, large step or a wrong loss settled on one action before the others were tried.",
        "Check the loss, lower the learning rate, and add an entropy bonus or more exploration.",
    )


def _evaluation_disagrees(metrics: RunMetrics) -> Finding | None:
    if not metrics.improved or metrics.facts.get("other_opponent"):
        return None
    training, result = metrics.series["return_mean"], metrics.facts.get("final_return")
    periodic = metrics.series.get("eval_return_mean")
    if result is not None:
        scores, since = np.array([result]), training.steps[-1]
        error = metrics.facts.get("final_error", 0)
    elif periodic is not None and len(periodic.steps) >= _EVALUATIONS:
        scores, since = periodic.values[-_EVALUATIONS:], periodic.steps[-_EVALUATIONS]
        spread = metrics.series.get("eval_return_std")
        episodes = _EVALUATIONS * metrics.facts.get("evaluation_episodes", 1)
        error = spread.values[-_EVALUATIONS:].mean() / episodes**0.5 if spread else 0
    else:
        return None
    first = metrics.finite("return_mean")[0]
    trained = training.values[training.steps >= min(since, training.steps[-1])].min()
    if not (trained > first and scores.max() + 3 * error < first + (trained - first) / 3):
        return None
    cause = (
        "Evaluation acts greedily, and training does not. Where the environment is deterministic, "
        "a greedy policy repeats one mistake for ever, or never presses the button that serves."
    )
    fix = "Evaluate as the agent trains: eval_policy=sampled, or an eval_epsilon such as 0.05."
    if metrics.facts.get("random_evaluation"):
        cause = "Evaluation differs from training in its environment or its randomness."
        fix = "Compare the two environments and their time limits, and watch an episode."
    if limit := metrics.facts.get("shorter_evaluation"):
        cause = f"Evaluation cuts episodes off after {limit:,} steps, sooner than training may."
        fix = "Raise eval.max_episode_steps. If that changes nothing, watch an episode."
    return Finding(
        "evaluation-disagrees",
        "Evaluation scores far less than training does.",
        f"Training returns rose from {format_numbers(first)} to {format_numbers(trained)}, but "
        f"evaluation gives {', '.join(map(format_numbers, scores))}.",
        cause,
        fix,
    )


def _not_improving(metrics: RunMetrics) -> Finding | None:
    returns, recent = metrics.finite("return_mean"), metrics.recent("return_mean")
    first = _first_tenth(returns).mean()
    fresh = metrics.facts.get("finished") and not metrics.facts.get("pretrained")
    if not fresh or metrics.steps < (2e6 if metrics.facts.get("images") else 50_000):
        return None
    if recent.mean() > first + 0.05 * abs(first) or not np.ptp(returns) or metrics.improved:
        return None
    return Finding(
        "not-improving",
        "Returns are no better at the end than at the start.",
        f"They went from {format_numbers(first)} to {format_numbers(recent.mean())} in "
        f"{metrics.steps:,} steps.",
        "See the findings above. If there are none, the metrics do not show the cause.",
        "Check the environment, then the agent on the probe tasks, then each formula.",
    )


# Rules whose findings have many possible causes.
_SYMPTOM_RULES: dict[str, Rule] = {
    "a growing std": _std_exploding,
    "the values' bounds": _values_out_of_bounds,
    "the value distribution's support": _support_too_narrow,
    "the loss": _loss_exploding,
    "dead units": _dead_units,
    "collapsed values": _values_collapsed,
    "saturated actions": _actions_saturated,
    "a collapsed policy": _policy_collapsed,
    "evaluation against training": _evaluation_disagrees,
    "progress": _not_improving,
}


def diagnose_metrics(
    subject: str,
    metrics: RunMetrics,
    extra_findings: Iterable[Finding | None] = (),
    sources: Mapping[str, str | None] | None = None,
) -> Diagnosis:
    """Apply every rule to a run's metrics and hyperparameters, and return the diagnosis.

    A rule that lacks its data is listed as skipped.

    Args:
        extra_findings: Findings from other checks, to be ranked with the rules' own.
        sources: For a metric that may be missing, what the user would have to supply. None means
            that the metric does not apply, so that its absence is not reported.
    """
    findings, lacking = (
        [*extra_findings, *hyperparameters.check_hyperparameters(metrics.facts)],
        dict[str, list[str]](),
    )
    for name, rule in (_CAUSE_RULES | _SYMPTOM_RULES).items():
        try:
            with np.errstate(all="ignore"):
                findings.append(rule(metrics))
        except MissingMetricError as missing:
            if what := (sources or {}).get(str(missing), str(missing)):
                lacking.setdefault(what, []).append(name)
    notes = [f"Without {missing}: {', '.join(names)}." for missing, names in lacking.items()]
    return Diagnosis(subject, findings, metrics.notes + notes)
