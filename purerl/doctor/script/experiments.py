"""Decides by experiment whether the code, the settings or the task keeps a script from learning.

Every run is scored as the script is, by its best mean training return. A run counts as learning if
it beats the script by 35% of the way from a random policy's return to a good one's.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from purerl.doctor import catalogue
from purerl.doctor.script.curves import Curve, Scale
from purerl.doctor.script.recipe import GROUPS, Recipe, describe
from purerl.errors import return_text
from purerl.health.findings import Finding

LEARNT, _MARGIN = 0.65, 0.35  # shares of the way from random to good
_AGENTS = {name: name.upper() for name in ("dqn", "sac", "td3", "ppo", "a2c")} | {"table": "table"}
_SEEDS = 3  # two have to agree
_SCALES = {"normalize_obs": "observations-unscaled", "normalize_rewards": "rewards-unscaled"}


class Script(NamedTuple):
    """The script as it stands: its curve and its settings so far, and whether it has finished."""

    curve: Curve
    recipe: Recipe
    finished: bool


class Verdict(NamedTuple):
    """What is at fault: `"code"`, `"settings"`, `"task"`, or None if it cannot be told."""

    blame: str | None
    findings: tuple[Finding, ...] = ()
    note: str = ""  # without a finding, what the experiments showed, and what to try
    bar: float = math.inf  # the return that purerl has reached
    steps: float = 0  # those that it took
    setting: str = ""  # the one whose line the finding points to

    def stands(self, curve: Curve, scale: Scale, finished: bool, lead: float = 3) -> bool:
        """Return whether a script with this curve lags far enough behind purerl to be accused.

        A flat one that runs on needs `lead` times purerl's steps. One that learns needs far more.
        """
        rising = curve.best > curve.until(0.6 * curve.length).best + scale.noise and curve.rise()
        on_its_way = rising and (self.blame == "task" or not finished)
        if not self.blame or scale.share(curve.best) >= LEARNT or on_its_way:
            return False
        if scale.is_learning(curve) or curve.best >= self.bar:
            behind = min(curve.steps_to(self.bar), curve.length) / (self.steps or math.inf)
            return behind >= (10 if finished else 20)
        return curve.length >= self.steps * (0.9 * (self.blame == "code") if finished else lead)


class Trial(NamedTuple):
    """An agent to train for `steps` at most, with schedules that take `span` steps."""

    algorithm: str
    settings: Mapping[str, Any]
    steps: int
    span: int


class Lab(Protocol):
    """The script's environment, with the time that is left to train in it."""

    def script(self, wait: bool = False) -> Script:
        """Return the script. If it is to `wait`, first give ε some time to settle."""

    def train(self, trial: Trial, bar: float, seed: int) -> Curve:
        """Train until the mean return is `bar`."""

    def defaults(self, algorithm: str) -> dict[str, Any]:
        """Return an agent's default settings for this task."""

    def findings(self) -> list[Finding]:
        """Return what the environment's checks show."""

    def say(self, text: str) -> None:
        """Show the user what has been found so far."""


class _Outcome(NamedTuple):
    """Seeds of one set of settings. `learns` is None if time ran out before two agreed."""

    learns: bool | None
    curves: list[Curve]
    steps: int  # to the bar, for the slower of the seeds that got there
    shortest: int  # the steps of the shortest run that did not

    def __str__(self) -> str:
        scores = ", ".join(format_return(curve.best) for curve in self.curves)
        steps = self.steps if self.learns else max(curve.length for curve in self.curves)
        return f"{scores} within {steps:,.0f} steps ({len(self.curves)} of {_SEEDS} seeds)"


def format_return(score: float) -> str:
    if not math.isfinite(score):
        return "no score"  # too few episodes have ended
    return f"{score:,.0f}" if abs(score) >= 100 else return_text(score)


class Experiments:
    """Compares a script with purerl's agents in its `lab`, on a `scale` of that task's returns."""

    def __init__(self, lab: Lab, scale: Scale) -> None:
        self._lab, self._scale, self._script = lab, scale, lab.script(wait=True)
        share = scale.share(self._script.curve.best)
        self._bar = scale.score(min(share + _MARGIN, 0.95))
        self._span = self._script.curve.length
        if not self._script.finished:
            self._span = min(max(self._span, 30_000), 200_000)

    def decide(self) -> Verdict:
        """Try the script's settings, then the defaults, and then the settings in between."""
        script = self._script
        if not (algorithm := script.recipe.algorithm):
            return Verdict(None, note="purerl has no agent that is like the script's.")
        if self._scale.random > 0 and self._scale.noise < 1e-9:
            return Verdict(None, note="Random play always succeeds here, so returns show nothing.")
        if self._scale.share(script.curve.best) >= LEARNT:
            return Verdict(None)
        limit = script.curve.length if script.finished else max(2 * script.curve.length, 60_000)
        settings = script.recipe.settings
        own = functools.partial(self._try, "the script's settings", algorithm, settings)
        if (same := own(limit)).learns:
            return self._blame_code(same)
        plain = "dqn" if algorithm == "table" else algorithm
        usual = self._try("its defaults", plain, {}, self._span * (1 if script.finished else 5))
        if not usual.learns and usual.shortest > 0.9 * self._span:
            return self._blame_task(plain, usual)
        longer = usual.learns and same.learns is False and limit < 3 * usual.steps
        if longer and (same := own(limit := 4 * usual.steps)).learns:
            return self._blame_code(same)
        if not (usual.learns and (same.learns is False or same.shortest > 2 * usual.steps)):
            return Verdict(None, note="The control runs did not finish. Give them more --seconds.")
        if script.recipe.is_changing and not script.finished:
            return Verdict(None, note="The script's ε is still high. Give it more --seconds.")
        steps = min(limit, max(5 * usual.steps, 20_000))
        return self._blame_settings(algorithm, same, usual, steps)

    def _try(self, name: str, algorithm: str, settings: Mapping[str, Any], steps: int) -> _Outcome:
        trial, curves, reached, failed = Trial(algorithm, settings, steps, self._span), [], [], 0
        halfway = (max(self._script.curve.best, self._scale.random) + self._bar) / 2
        for seed in range(_SEEDS):
            curves.append(self._lab.train(trial, self._bar, seed))
            reached += [x for x in [curves[-1].steps_to(self._bar)] if x < math.inf]
            failed += curves[-1].best < self._bar and curves[-1].length >= 0.9 * steps
            # In the search for a group, one seed that stays far off is reason enough to move on.
            far = name.startswith("the default") and curves[0].best < halfway
            if far or 2 in (len(reached), failed, len(curves) - len(reached) - failed):
                break
        learns = True if len(reached) == 2 else False if failed == 2 or far else None
        shortest = min((each.length for each in curves if each.best < self._bar), default=0)
        outcome = _Outcome(learns, curves, int(max(reached, default=0)), shortest)
        self._lab.say(f"purerl's {_AGENTS[algorithm]} with {name}: {outcome}")
        return outcome

    def _blame_code(self, same: _Outcome) -> Verdict:
        recipe = self._script.recipe
        needed = {"learning_rate", "gamma", *["epsilon"] * (recipe.algorithm in ("dqn", "table"))}
        if unread := needed - recipe.read:
            note = f"The task can be learnt, since purerl gets {same}. The script's"
            return Verdict(None, note=f"{note} {' and '.join(sorted(unread))} could not be read.")
        read = ", ".join(describe(name, recipe.settings[name]) for name in sorted(recipe.read))
        own = f"purerl's {_AGENTS[recipe.algorithm or '']} gets {same}, with {read}."
        found = catalogue.finding("fault-in-code", own)
        return Verdict("code", (found,), bar=self._bar, steps=same.steps)

    def _blame_settings(
        self, algorithm: str, same: _Outcome, usual: _Outcome, steps: int
    ) -> Verdict:
        """Give the groups their defaults in turn, the most unusual first, until it learns."""
        recipe, lines = self._script.recipe, [f"With the script's settings, purerl gets {same}."]
        defaults = self._lab.defaults(algorithm) | dict.fromkeys(_SCALES, True)
        far = {name: _distance(name, recipe.settings, defaults) for name in recipe.read}
        ranked = {group: max(far.get(name, 0) for name in names) for group, names in GROUPS.items()}

        def helps(*groups: str) -> bool | None:
            names, text = {n for each in groups for n in GROUPS[each]}, ", ".join(groups)
            settings = {name: x for name, x in recipe.settings.items() if name not in names}
            settings |= dict.fromkeys(names & _SCALES.keys(), True)
            trial = self._try(f"the default {text}", algorithm, settings, steps)
            lines.append(f"With the default {text}, it gets {trial}.")
            return trial.learns

        order = sorted((x for x in GROUPS if ranked[x] > 0.4), key=lambda each: -ranked[each])
        tried = (order[:count] for count in range(1, len(order) + 1))
        groups = next((each for each in tried if helps(*each)), [])
        groups = groups[-1:] if groups[1:] and helps(groups[-1]) else groups
        blamed = recipe.read & {name for each in groups or order[:2] for name in GROUPS[each]}
        names = sorted(blamed, key=lambda name: -far[name])
        own = ", ".join(describe(name, recipe.settings[name]) for name in names)
        blame, evidence = "settings", "\n".join(lines)
        if not groups:
            evidence += f"\nWith all its defaults, it gets {usual}."
            found = catalogue.finding("only-defaults-learn", evidence)
            found = dataclasses.replace(found, cause=f"{found.cause} The most unusual are {own}.")
        elif names[0] in _SCALES:
            blame, found = "task", catalogue.finding(_SCALES[names[0]], evidence)
        else:
            message = f"The fault is in the settings: the {', and the '.join(groups)}."
            fix = f"Try {', '.join(describe(n, defaults[n]) for n in names if n in defaults)}."
            found = Finding("settings-hurt", message, evidence, f"The script has {own}.", fix)
        return Verdict(blame, (found,), "", self._bar, usual.steps, names[0] if groups else "")

    def _blame_task(self, algorithm: str, usual: _Outcome) -> Verdict:
        if findings := self._lab.findings():
            return Verdict("task", tuple(findings))
        steps, scale = max(10 * self._span, 200_000), self._scale
        longer = self._lab.train(Trial(algorithm, {}, steps, steps // 2), self._bar, 0)
        evidence = f"With its defaults, purerl gets {usual}."
        evidence += f" In {longer.length:,} steps it gets {format_return(longer.best)}."
        fault = "too-few-steps" if longer.best >= self._bar else "task-not-learnt"
        if not (scale.noise or np.ptp([scale.random, *longer.returns])):
            fault = "returns-constant"
        # A scale this short has no threshold behind it, and PPO has failed too.
        hopeless = fault != "too-few-steps" and scale.good <= scale.random + 3.001 * scale.noise
        if self._lab.script().finished or (hopeless and longer.length >= 50_000):
            return Verdict("task", (catalogue.finding(fault, evidence),))
        return Verdict(None, note=f"The task may need more steps. {evidence}")


def _distance(name: str, own: Mapping[str, Any], usual: Mapping[str, Any]) -> float:
    """Return the logarithm of the factor between two values of a setting, or 0.5 if it has none."""

    def size(settings: Mapping[str, Any]) -> Any:
        value = settings.get(name)
        if name in ("target_period", "tau"):  # together they make one time constant
            return settings.get("target_period", 1) / max(settings.get("tau", 1), 1e-9)
        if name == "epsilon":  # about the number of random actions, squared for how much it matters
            steps, values = np.array(value.get("points", [[0, 1], [10_000, 0.03]])).T  # type: ignore[union-attr]
            return np.interp(np.arange(0, 30_000, 100), steps, values).sum() ** 2
        if name in ("gamma", "lam") and value:  # the same for a discount's horizon
            return 1 / (1.005 - value) ** 2
        if isinstance(value, dict):
            return value["start"] / 2 if "start" in value else None
        return math.prod(value) ** 0.25 if isinstance(value, list | tuple) else value

    one, other = size(own), size(usual)
    known = isinstance(one, int | float) and isinstance(other, int | float) and other
    return abs(math.log(max(one, 1e-9) / other)) if known else 0.5
