"""`purerl compare`: what several groups of runs scored, and whether they differ."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from purerl.config.plain import env_name
from purerl.errors import InputError, suggest
from purerl.experiments import atari, estimates, grouping
from purerl.experiments.estimates import FEWEST_SEEDS, Estimate
from purerl.store.folder import RunFolder

Score = Literal["final", "curve"]

_MOST_GROUPS_IN_PAIRS = 5
_FEWEST_EVALUATIONS = 5  # for a curve
RETURN, _EVALUATION = "return_mean", "eval_return_mean"


class Result(NamedTuple):
    """One run's. `curve` has the periodic evaluations by step, or else the training returns.

    Attributes:
        failed: Whether it ended in an error. It then ranks below every run that finished.
        task: The settings and the code of its environment that give a score its meaning.
    """

    env: str
    score: float
    curve: dict[int, float]
    failed: bool = False
    task: frozenset[tuple[str, str]] = frozenset()


class Panel(NamedTuple):
    """Tasks whose scores have one scale: an environment alone, or Atari games once normalised.

    Attributes:
        results: For each group, the runs on each task.
    """

    title: str
    unit: str
    results: dict[str, list[list[Result]]]
    iqm: dict[str, Estimate]

    def seeds(self, group: str) -> list[int]:
        return [len(runs) for runs in self.results[group]]


class Improvement(NamedTuple):
    """The probability that a run of `new` beats one of `old`. `seeds` is the fewest of any task.

    `unlike` is a key in which the groups' tasks differ, so that their scores cannot be compared.
    """

    title: str
    new: str
    old: str
    chance: Estimate
    seeds: int
    unlike: str | None = None

    @property
    def verdict(self) -> str:
        if self.unlike:
            return f"none: they differ in {self.unlike}"
        if self.seeds < FEWEST_SEEDS:
            return "too few seeds to tell"
        if self.chance.low > 0.5:
            return "better"
        return "worse" if self.chance.high < 0.5 else "no clear difference"


class Comparison(NamedTuple):
    panels: list[Panel]
    improvements: list[Improvement]
    notes: list[str]


def evaluations(folder: RunFolder, name: str = _EVALUATION) -> dict[int, float]:
    rows: Any = [(row["steps"], _signed(row, name)) for row in folder.read_metrics()]
    return dict(sorted(row for row in rows if row[0] > 0 and row[1] is not None))


def _signed(figures: Mapping[str, Any], name: str) -> float | None:
    """A figure, negated if its name has a `-` in front."""
    value = figures.get(name.removeprefix("-"))
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return -value if name.startswith("-") else value


def sources(by: str) -> tuple[str, str]:
    """A figure's names in evaluation and in training. Either may be given."""
    sign, name = "-" * by.startswith("-"), by.removeprefix("-").removeprefix("eval_")
    return f"{sign}eval_{name}", f"{sign}{name}"


def final_score(folder: RunFolder, by: str = RETURN) -> float:
    """That of the final evaluation or the summary, or else the last that was logged."""
    summary, name = folder.read_summary(), sources(by)[1]
    if (value := _signed(summary, name)) is not None:
        return value
    if not (curve := evaluations(folder, name)):
        known = {key for row in folder.read_metrics() for key in row}
        bare = by.removeprefix("-")
        raise InputError(f"{folder.path} has logged no '{bare}'.{suggest(bare, known - {bare})}")
    return curve[max(curve)]


def unit_of(by: str) -> str:
    name = sources(by)[1]
    return "return" if name == RETURN else f"minus {name[1:]}" if name[0] == "-" else name


def result_of(
    folder: RunFolder, score: Score = "final", source: str = _EVALUATION, by: str = RETURN
) -> Result:
    """Of a run that has ended. The score `"curve"` is its curve's mean: how soon it learnt."""
    config, summary = folder.trained_config(), folder.read_summary()
    task = grouping.task_of(folder, config)
    if summary.get("stopped_by") == "error":
        seen = evaluations(folder, sources(by)[1]).values()
        lowest = min(seen, default=math.inf)
        return Result(env_name(config), lowest, evaluations(folder, source), True, task)
    value, curve = final_score(folder, by), evaluations(folder, source)
    if score == "curve" and curve:
        # Each point stands for the steps before it, and the last one for those that a stop spared.
        solved = summary.get("stopped_by") in ("return_mean", "eval_return", "at_least", "at_most")
        ends = [*list(curve)[:-1], max([config.get("steps", 0) * solved, *curve])]
        value = np.average(list(curve.values()), weights=np.diff([0, *ends]))
    return Result(env_name(config), float(value), curve, False, task)


def compare_folders(paths: Sequence[Path], score: Score = "final", by: str = RETURN) -> Comparison:
    found = grouping.find_runs(paths)
    summaries = {folder: folder.read_summary() for folder in found}
    finished = [folder for folder in found if summaries[folder].get("return_mean") is not None]
    if not finished:
        raise InputError(
            f"None of the {len(found):,} runs has finished. Repeat the sweep, or resume each."
        )
    failed = [folder for folder in found if summaries[folder].get("stopped_by") == "error"]
    groups, notes = grouping.group([*finished, *failed])
    if failed := [folder for runs in groups.values() for folder in runs if folder in failed]:
        notes.append(f"Failed, and so ranked last, with the lowest score seen: {_named(failed)}.")
    if left := [
        f for f in found if f not in finished and summaries[f].get("stopped_by") != "error"
    ]:
        notes.append(f"Left out until they have been resumed to their end: {_named(left)}.")
    source, in_training = sources(by)
    counts = [len(evaluations(folder, source)) for folder in finished]
    few = max(counts) < _FEWEST_EVALUATIONS or not min(counts)
    if few and all(evaluations(folder, in_training) for folder in finished):
        source = in_training
        if by == RETURN:
            notes.append("There are few periodic evaluations, so curves are of training returns.")
        else:
            notes.append(
                f"Few periodic evaluations have {by.lstrip('-')}, so curves are of training."
            )
    results = {
        name: [result_of(folder, score, source, by) for folder in runs]
        for name, runs in groups.items()
    }
    return compare(results, notes, unit_of(by) + " over training" * (score == "curve"))


def _named(folders: Sequence[RunFolder]) -> str:
    more = f" and {len(folders) - 3:,} more" if folders[3:] else ""
    return ", ".join(str(folder.path) for folder in folders[:3]) + more


def _with_failures_last(groups: Mapping[str, Sequence[Result]]) -> dict[str, list[Result]]:
    """Each failed run with the lowest score that any run has shown on its task, from then on."""
    lowest: dict[str, float] = {}
    for run in itertools.chain(*groups.values()):
        lowest[run.env] = min(lowest.get(run.env, math.inf), run.score, *run.curve.values())

    def last(run: Result) -> Result:
        score = lowest[run.env] if lowest[run.env] < math.inf else math.nan
        return run._replace(score=score, curve=run.curve | {max(run.curve, default=0) + 1: score})

    return {name: [last(r) if r.failed else r for r in runs] for name, runs in groups.items()}


def compare(
    groups: Mapping[str, Sequence[Result]], notes: Sequence[str] = (), unit: str = "return"
) -> Comparison:
    notes, groups = list(notes), _with_failures_last(groups)
    envs = list(dict.fromkeys(run.env for runs in groups.values() for run in runs))

    def panel(title: str, tasks: list[str], normalized: bool) -> Panel:
        results = {}
        for name, runs in groups.items():
            by_task = [[run for run in runs if run.env == task] for task in tasks]
            if all(by_task):
                results[name] = (
                    [list(map(_normalize, t)) for t in by_task] if normalized else by_task
                )
        iqm = {name: estimates.interquartile_mean(_scores(runs)) for name, runs in results.items()}
        return Panel(title, f"human-normalised {unit}" if normalized else unit, results, iqm)

    games = [env for env in envs if atari.baselines(env) and unit.split()[0] == "return"]
    panels = [panel(env, [env], False) for env in envs if env not in games]
    played = [ids for runs in groups.values() if (ids := {run.env for run in runs} & set(games))]
    common = [game for game in games if all(game in ids for ids in played)]
    if len(common) > 1:
        panels.append(panel(f"Atari, {len(common)} games", common, True))
    panels += [panel(game, [game], True) for game in games]
    if len(common) > 1 and (rest := [game for game in games if game not in common]):
        notes.append(f"Not every group has played {', '.join(rest)}, so the total leaves that out.")

    if any(len(set(p.seeds(name))) > 1 for p in panels for name in p.results):
        notes.append("Games have unequal numbers of seeds, and the pooled IQM weighs them so.")

    judged = [p for p in panels if len(common) < 2 or p.title not in games]
    improvements = [each for panel in judged for each in _improvements(panel)]
    fewest = min(count for p in panels for name in p.results for count in p.seeds(name))
    if fewest < FEWEST_SEEDS:
        notes.append(
            f"With {fewest} seed{'s' * (fewest > 1)}, there are too few to tell anything apart. "
            f"Run at least {FEWEST_SEEDS}, and better 10."
        )
    if len(improvements) > 3:
        notes.append(
            f"Among {len(improvements)} verdicts, some may be chance: confirm on new seeds."
        )
    return Comparison(panels, improvements, notes)


def _improvements(panel: Panel) -> list[Improvement]:
    """Of each group over every earlier one; among many groups, over the first alone."""
    names = list(panel.results)
    scores = {
        name: [np.array([-np.inf if r.failed else r.score for r in runs]) for runs in tasks]
        for name, tasks in panel.results.items()
    }
    pairs = list(itertools.combinations(names, 2))
    return [
        Improvement(
            panel.title,
            new,
            old,
            estimates.probability_of_improvement(scores[new], scores[old]),
            min(panel.seeds(new) + panel.seeds(old)),
            _unlike(panel.results[new], panel.results[old]),
        )
        for old, new in (pairs if len(names) <= _MOST_GROUPS_IN_PAIRS else pairs[: len(names) - 1])
    ]


def _unlike(new: list[list[Result]], old: list[list[Result]]) -> str | None:
    """A key in which the two groups' tasks differ. Code counts only where both have recorded it."""
    for ours, theirs in zip(new, old, strict=True):
        one, other = dict(ours[0].task), dict(theirs[0].task)
        for key in sorted({*one, *other}):
            known = key != grouping.ENV_CODE or (key in one and key in other)
            if known and one.get(key) != other.get(key):
                return key
    return None


def _scores(tasks: list[list[Result]]) -> list[np.ndarray]:
    return [np.array([run.score for run in runs]) for runs in tasks]


def _normalize(run: Result) -> Result:
    """0 is a random policy's score, and 1 a human's."""
    random, human = atari.baselines(run.env) or (0, 1)
    curve = {steps: (value - random) / (human - random) for steps, value in run.curve.items()}
    return run._replace(score=(run.score - random) / (human - random), curve=curve)
