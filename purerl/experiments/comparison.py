"""Groups runs by their settings, scores them, and tests whether the groups differ.

The estimates are those of Agarwal et al. (2021). That paper's percentile bootstrap is too narrow
below about 20 runs, so the intervals come from rank and trimmed-mean tests. `Scores` has one array
`[runs]` for each task.
"""

import collections
import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.stats

from purerl.config.yaml_io import env_name, flatten
from purerl.errors import InputError, suggest
from purerl.experiments import grid
from purerl.store.folder import RunFolder
from purerl.store.migrations import with_later_defaults

CONFIDENCE = 0.95
MIN_SEEDS = 5  # on each task, for any interval

# An estimate from a few skewed scores is not normal. Tails below 0.025 restore the coverage.
_TAIL, _TAIL_OF_RANKS = 0.01, 0.02
_PROBABILITIES = np.linspace(0, 1, 1_001)

Scores = Sequence[np.ndarray]
Scales = Mapping[str, tuple[float, float]]  # for each task, the scores that count as 0 and as 1
# Runs that differ only in these keys belong to one group.
_IGNORED_KEYS = (
    *("env", "seed", "device", "processes", "log_every", "loggers", "render", "doctor"),
    *("checkpoint.", "eval.video", "eval.snapshot_every", "planned_steps"),
)
AGENT_CODE, ENV_CODE = "agent_code", "env_code"
_DERIVED_KEYS = "loop", "lag", AGENT_CODE
# Wrappers that change what an agent sees or learns from, and leave the score as it is.
_SCORE_PRESERVING_WRAPPERS = re.compile(
    r"gymnasium\.wrappers:(\w+Observation|ClipReward|NormalizeReward|ClipAction|RescaleAction"
    r"|RecordEpisodeStatistics)"
)
Score = Literal["final", "curve"]
_MAX_GROUPS_FOR_ALL_PAIRS = 5
_MIN_EVALUATIONS = 5  # for a curve
RETURN, _EVAL_RETURN = "return_mean", "eval_return_mean"


class Estimate(NamedTuple):
    """A value and its confidence interval, which is NaN with fewer than `MIN_SEEDS` runs a task."""

    value: Any
    low: Any
    high: Any


_NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan)  # of scores on different tasks


def interquartile_mean(scores: Scores) -> Estimate:
    """Return the mean of the middle half of all runs' scores, with a confidence interval.

    Arrays `[..., runs]` give estimates `[...]`. The interval is Tukey and McLaughlin's (1963), from
    the winsorised variance within each task.
    """
    pooled = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    count = pooled.shape[-1]
    middle = pooled[..., count // 4 : count - count // 4]
    value, kept = middle.mean(axis=-1), middle.shape[-1]
    if _too_few_seeds(scores):
        return Estimate(value, value * np.nan, value * np.nan)
    winsorised = (np.clip(task, middle[..., :1], middle[..., -1:]) for task in scores)
    squares = sum(task.var(axis=-1, ddof=1) * task.shape[-1] for task in winsorised)
    error = np.sqrt(squares * (count - 1) / (count * kept * (kept - 1)))
    half = error * scipy.stats.t.isf(_TAIL, kept - len(scores))
    return Estimate(value, value - half, value + half)


def probability_of_improvement(new: Scores, old: Scores) -> Estimate:
    """Return the probability that a run of `new` beats a run of `old` on a random task.

    A tie counts half. The confidence interval is Newcombe's (2006, method 5), with a continuity
    correction. It excludes 0.5 where the Mann–Whitney test finds a difference. Away from 0.5 the
    variance depends on the scores' distribution, so it moves toward the largest possible one.
    """
    probabilities, variances, steps = [], [], []
    for x, y in zip(new, old, strict=True):
        n, m, p = x.shape[-1], y.shape[-1], _PROBABILITIES
        ranks = scipy.stats.rankdata(np.concatenate([x, y], -1), axis=-1)
        probabilities.append((ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m))
        dependence = ((n + m) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
        usual, most = (1 + dependence) / (n * m), 1 / min(n, m)
        variances.append(p * (1 - p) * (usual + np.abs(2 * p - 1) * (most - usual)))
        steps.append(1 / (n * m))
    value = np.mean(probabilities, axis=0)
    if _too_few_seeds([*new, *old]):
        return Estimate(value, value * np.nan, value * np.nan)
    error = np.sqrt(np.sum(variances, axis=0)) / len(new)
    reach = scipy.stats.norm.isf(_TAIL_OF_RANKS) * error + max(steps) / (2 * len(new))
    within = np.abs(np.expand_dims(value, -1) - _PROBABILITIES) <= np.maximum(
        reach, _PROBABILITIES[1] / 2
    )
    low, high = (
        np.where(within, _PROBABILITIES, 1).min(-1),
        np.where(within, _PROBABILITIES, 0).max(-1),
    )
    return Estimate(value, low, high)


def _too_few_seeds(scores: Scores) -> bool:
    return min(task.shape[-1] for task in scores) < MIN_SEEDS


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the distinct run folders at or below `paths`. Raise if a path has none."""

    def below(path: Path) -> Iterator[Path]:
        if (path / "run.json").is_file() or (path / "metrics.jsonl").is_file():
            yield path
        elif path.is_dir():
            for inner in sorted(path.iterdir()):
                if inner.is_dir() and not inner.is_symlink():
                    yield from below(inner)

    found: dict[Path, Path] = {}
    for path in paths:
        try:
            runs = list(below(path.expanduser()))
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
        if not runs:
            raise InputError(f"There is no run in {path}.")
        found |= {run.resolve(): run for run in runs}
    return [RunFolder.existing(path) for path in found.values()]


def _task_settings(
    folder: RunFolder, config: Mapping[str, Any], by: str
) -> frozenset[tuple[str, str]]:
    """Return the env options, time limit, protocol, wrappers and code that affect a score `by`."""
    limit = (config.get("eval") or {}).get("max_episode_steps") or config.get("max_episode_steps")
    record = _last_record(folder)
    options = {k: v for k, v in (config.get("env_options") or {}).items() if k != "num_threads"}

    def preserves_score(entry: Any) -> bool:
        name = next(iter(entry), "") if isinstance(entry, Mapping) else entry
        return name in record.get("same_score", ()) or bool(
            _SCORE_PRESERVING_WRAPPERS.fullmatch(str(name))
        )

    reached = {k: x for k, x in folder.read_summary().items() if k.startswith("env_")}
    levels = (config.get("curriculum") or {}).get("levels") or [{}]
    layers = config.get("env_parameters") or {}, *levels[: level_of(folder) + 1]
    reached = {f"env_{key}": x for layer in layers for key, x in layer.items()} | reached
    if (name := by.removeprefix("-")) == "level" or name in reached:  # how far it got is the score
        reached = {"env_parameters": layers[0], "curriculum": config.get("curriculum")}
    task = {
        **flatten(options, "env_options."),
        **reached,
        "opponent": (config.get("eval") or {}).get("opponent") or config.get("opponent"),
        "max_episode_steps": limit,
        "atari": config.get("atari"),
        "wrappers": [each for each in config.get("wrappers") or () if not preserves_score(each)],
        **({ENV_CODE: record["task"]} if record.get("task") else {}),
    }
    return frozenset((key, repr(value)) for key, value in task.items())


def level_of(folder: RunFolder) -> int:
    """Return the level of any curriculum on which a run ended."""
    return folder.read_summary().get("level", 0)


def _last_record(folder: RunFolder) -> dict[str, Any]:
    return (folder.read_provenance() or [{}])[-1]


def _code_digests(folder: RunFolder) -> dict[str, str]:
    """Return short hashes of the user's agent and environment code when the run last trained."""
    record = _last_record(folder)
    digests = {AGENT_CODE: record.get("agent"), ENV_CODE: record.get("env")}
    return {k: f"{zlib.crc32(repr(v).encode()):08x}" for k, v in digests.items() if v}


def group_runs(
    folders: Sequence[RunFolder], labels: Mapping[str, str]
) -> tuple[dict[str, list[RunFolder]], list[str]]:
    """Group runs that have the same settings, and return the groups by name with some notes.

    A group is named by the fewest settings that tell it apart. Settings are compared only between
    runs on the same environment, because a method may use other settings on each. The seed, device
    and logging are ignored. A run that repeats another's seed, settings and label is left out.
    """
    runs: dict[Any, tuple[RunFolder, str, dict[str, str]]] = {}
    notes = []
    configs = [folder.trained_config() for folder in folders]
    if len({frozenset(flatten(config)) for config in configs}) > 1:  # perhaps of two releases
        configs = list(map(with_later_defaults, configs))
    for folder, config in zip(folders, configs, strict=True):
        if config.get("uint8") == "pixels" and not folder.read_provenance():  # format 1's default
            config = config | {"uint8": "auto"}
        settings = {
            key: grid.label({key: value})
            for key, value in (flatten(config) | _code_digests(folder)).items()
            if not any(key == k or (k[-1] == "." and key.startswith(k)) for k in _IGNORED_KEYS)
        }
        identity: Any = env_name(config), config.get("seed"), frozenset(settings.values())
        identity += (frozenset(labels[key] for key in labels if _is_within(folder, key)),)
        if identity in runs:
            notes.append(f"{folder.path} repeats {runs[identity][0].path}, and is left out.")
        else:
            runs[identity] = folder, identity[0], settings

    def count_distinct(keys: Sequence[str]) -> int:
        return len({(env, *map(settings.get, keys)) for _, env, settings in runs.values()})

    every = list(dict.fromkeys(key for *_, settings in runs.values() for key in settings))
    differing = [key for key in every if count_distinct([key]) > count_distinct([])]
    # Prefer keys that every run has, and a setting over the keys that are derived from it.
    rarity = collections.Counter(key for *_, settings in runs.values() for key in settings)
    chosen: list[str] = []
    for key in sorted(differing, key=lambda key: (-rarity[key], key in _DERIVED_KEYS)):
        if count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    if rest := [key for key in differing if key not in chosen]:
        more = f" and {len(rest) - 6} more" if len(rest) > 6 else ""
        notes.append(f"The groups also differ in {', '.join(rest[:6])}{more}.")

    groups: dict[str, list[RunFolder]] = {}
    for folder, _, settings in runs.values():
        name = " ".join(settings[key] for key in chosen or ["algorithm"] if key in settings)
        groups.setdefault(name or "default", []).append(folder)
    return groups, notes


class Result(NamedTuple):
    """The score and the learning curve of one run.

    Attributes:
        curve: The periodic evaluations by step, or else the training returns.
        failed: Whether the run ended in an error. It then ranks below every run that finished.
        task: The environment's settings and code, which must match for scores to be comparable.
        path: The run's folder.
    """

    env: str
    score: float
    curve: dict[int, float]
    failed: bool = False
    task: frozenset[tuple[str, str]] = frozenset()
    path: str = ""


class Panel(NamedTuple):
    """The results on tasks with a common scale: one environment, or several that are normalised.

    Attributes:
        results: For each group, the runs on each task.
    """

    title: str
    unit: str
    results: dict[str, list[list[Result]]]
    iqm: dict[str, Estimate]

    def seeds(self, group: str) -> list[int]:
        """Return the number of runs that `group` has on each task."""
        return [len(runs) for runs in self.results[group]]


class Improvement(NamedTuple):
    """The probability that a run of the group `new` beats a run of the group `old`.

    Attributes:
        seeds: The smallest number of runs that either group has on any task.
        task_difference: A key in which the groups' tasks differ, which leaves no `probability`.
    """

    title: str
    new: str
    old: str
    probability: Estimate
    seeds: int
    task_difference: str | None = None

    @property
    def verdict(self) -> str:
        if self.task_difference:
            return f"none: they differ in {self.task_difference}"
        if self.seeds < MIN_SEEDS:
            return "too few seeds to tell"
        if self.probability.low > 0.5:
            return "better"
        return "worse" if self.probability.high < 0.5 else "no clear difference"


class Atari5(NamedTuple):
    """An Atari-5 estimate in per cent, and the fewest seeds that any of its games has."""

    value: float
    seeds: int


class Comparison(NamedTuple):
    """The results of `compare`. `atari_5` has the estimate of each group that has those games."""

    panels: list[Panel]
    improvements: list[Improvement]
    notes: list[str]
    atari_5: dict[str, Atari5]


def metric_curve(folder: RunFolder, name: str = _EVAL_RETURN) -> dict[int, float]:
    """Return a run's finite values of the metric `name` by step, negated if it starts with `-`."""
    rows: Any = [(row["steps"], _signed(row, name)) for row in folder.read_metrics()]
    return dict(sorted(row for row in rows if row[0] > 0 and row[1] is not None))


def _signed(metrics: Mapping[str, Any], name: str) -> float | None:
    """Return the metric `name`, negated if it starts with `-`, or None if it is not finite."""
    value = metrics.get(name.removeprefix("-"))
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return -value if name.startswith("-") else value


def metric_names(by: str) -> tuple[str, str]:
    """Return a metric's name in evaluation and its name in training, given either one."""
    sign, name = "-" * by.startswith("-"), by.removeprefix("-").removeprefix("eval_")
    return f"{sign}eval_{name}", f"{sign}{name}"


def final_score(folder: RunFolder, by: str = RETURN) -> float:
    """Return a run's metric `by` from its summary, or else its last value in training, or raise.

    The value is negated if `by` starts with `-`.
    """
    summary, name = folder.read_summary(), metric_names(by)[1]
    if (value := _signed(summary, name)) is not None:
        return value
    if not (curve := metric_curve(folder, name)):
        known = {key for row in folder.read_metrics() for key in row}
        bare = by.removeprefix("-")
        raise InputError(f"{folder.path} has logged no '{bare}'.{suggest(bare, known - {bare})}")
    return curve[max(curve)]


def unit_of(by: str) -> str:
    """Return the label for scores of the metric `by` in tables and plots."""
    name = metric_names(by)[1]
    return "return" if name == RETURN else f"minus {name[1:]}" if name[0] == "-" else name


def result_of(
    folder: RunFolder, score: Score = "final", curve_metric: str = _EVAL_RETURN, by: str = RETURN
) -> Result:
    """Return the score and the curve of a run that has ended.

    The score is the final value of `by`, or with `score="curve"` the mean over steps of the curve
    of `curve_metric`. A failed run gets its lowest `by` in training, or infinity if it has none.
    """
    config, summary = folder.trained_config(), folder.read_summary()
    task = _task_settings(folder, config, by)
    if summary.get("stopped_by") == "error":
        seen = metric_curve(folder, metric_names(by)[1]).values()
        lowest = min(seen, default=math.inf)
        curve = metric_curve(folder, curve_metric)
        return Result(env_name(config), lowest, curve, True, task, str(folder.path))
    value, curve = final_score(folder, by), metric_curve(folder, curve_metric)
    if score == "curve" and curve:
        # Each point stands for the steps before it, and the last one for those that a stop spared.
        solved = summary.get("stopped_by") in ("return_mean", "eval_return", "at_least", "at_most")
        ends = [*list(curve)[:-1], max([config.get("steps", 0) * solved, *curve])]
        value = np.average(list(curve.values()), weights=np.diff([0, *ends]))
    return Result(env_name(config), float(value), curve, False, task, str(folder.path))


def compare_folders(
    paths: Sequence[Path],
    score: Score = "final",
    by: str = RETURN,
    labels: Mapping[str, str] | None = None,
    scales: Scales | None = None,
) -> Comparison:
    """Find the runs under `paths`, group them by their settings, and compare the groups.

    Failed runs rank last, and unfinished ones are left out with a note. It raises if none has
    finished. `labels` and `scales` are those of `compare`.
    """
    found = find_runs(paths)
    summaries = {folder: folder.read_summary() for folder in found}
    finished = [folder for folder in found if _has_result(summaries[folder])]
    if by == RETURN and (
        folder := next((f for f in finished if summaries[f][RETURN] is None), None)
    ):
        raise InputError(
            f"{folder.path} has no simulator, and so no return. Compare another metric, as with "
            "--by=-held_out_loss."
        )
    if not finished:
        raise InputError(
            f"None of the {len(found):,} runs has finished. Repeat the sweep, or resume each."
        )
    failed = [folder for folder in found if summaries[folder].get("stopped_by") == "error"]
    groups, notes = group_runs([*finished, *failed], labels or {})
    groups = _labelled(groups, labels or {})
    if failed := [folder for runs in groups.values() for folder in runs if folder in failed]:
        notes.append(
            f"Failed, and so ranked last, with the lowest score seen: {_list_paths(failed)}."
        )
    if left := [
        f for f in found if f not in finished and summaries[f].get("stopped_by") != "error"
    ]:
        notes.append(f"Left out until they have been resumed to their end: {_list_paths(left)}.")
    curve_metric, in_training = metric_names(by)
    counts = [len(metric_curve(folder, curve_metric)) for folder in finished]
    few = max(counts) < _MIN_EVALUATIONS or not min(counts)
    if few and all(metric_curve(folder, in_training) for folder in finished):
        curve_metric = in_training
        if by == RETURN:
            notes.append("There are few periodic evaluations, so curves are of training returns.")
        else:
            notes.append(
                f"Few periodic evaluations have {by.lstrip('-')}, so curves are of training."
            )
    results = {
        name: [result_of(folder, score, curve_metric, by) for folder in runs]
        for name, runs in groups.items()
    }
    sign = -1 if by.startswith("-") else 1
    signed = {env: (sign * low, sign * high) for env, (low, high) in (scales or {}).items()}
    return compare_groups(
        results, notes, unit_of(by) + " over training" * (score == "curve"), signed
    )


def _labelled(
    groups: Mapping[str, list[RunFolder]], labels: Mapping[str, str]
) -> dict[str, list[RunFolder]]:
    """Rename groups, and put them in the order of `labels`, before any that have none.

    A label is for a group's name, or for a folder whose runs have the same settings. Those then
    leave their group, since they may differ in what no config shows, such as a callback.
    """
    group_of = {run: name for name, runs in groups.items() for run in runs}
    label_of: dict[RunFolder, str] = {}
    for key in sorted(labels, key=lambda key: key in groups):  # folders first
        if key in groups:
            runs = [run for run in groups[key] if run not in label_of] or groups[key]
        else:
            runs = [run for run in group_of if _is_within(run, key)]
        if len({group_of[run] for run in runs}) != 1:
            raise InputError(
                f"labels: '{key}' should be one group, or a folder with the runs of one. The "
                f"groups are: {'; '.join(groups)}."
            )
        for run in runs:
            if (other := label_of.setdefault(run, labels[key])) != labels[key]:
                raise InputError(f"labels: {run.path} would be both '{other}' and '{labels[key]}'.")
    labelled: dict[str, list[RunFolder]] = {label: [] for label in labels.values()}
    for run, name in group_of.items():
        labelled.setdefault(label_of.get(run, name), []).append(run)
    if any(len({group_of[run] for run in runs}) > 1 for runs in labelled.values()):
        raise InputError("labels: two groups would have one label, though their settings differ.")
    return labelled


def _is_within(run: RunFolder, folder: str) -> bool:
    return run.root.resolve().is_relative_to(Path(folder).expanduser().resolve())


def _has_result(summary: Mapping[str, Any]) -> bool:
    """Return whether a run ended with a final evaluation, or would have with a simulator."""
    ended = summary.get("stopped_by") not in (None, "error", "interrupt")
    return ended or summary.get(RETURN) is not None


def _list_paths(folders: Sequence[RunFolder]) -> str:
    more = f" and {len(folders) - 3:,} more" if folders[3:] else ""
    return ", ".join(str(folder.path) for folder in folders[:3]) + more


def _with_failures_last(groups: Mapping[str, Sequence[Result]]) -> dict[str, list[Result]]:
    """Return `groups` with each failed run scored as the lowest score or curve point on its env.

    That score is also appended to the run's curve.
    """
    lowest: dict[str, float] = {}
    for run in itertools.chain(*groups.values()):
        lowest[run.env] = min(lowest.get(run.env, math.inf), run.score, *run.curve.values())

    def last(run: Result) -> Result:
        score = lowest[run.env] if lowest[run.env] < math.inf else math.nan
        return run._replace(score=score, curve=run.curve | {max(run.curve, default=0) + 1: score})

    return {name: [last(r) if r.failed else r for r in runs] for name, runs in groups.items()}


def compare_groups(
    groups: Mapping[str, Sequence[Result]],
    notes: Sequence[str] = (),
    unit: str = "return",
    scales: Scales | None = None,
) -> Comparison:
    """Return each group's interquartile mean on each task, and the comparisons between groups.

    Failed runs rank last. The tasks in `scales`, or else Atari games by human play, are normalised
    and pooled as far as the groups share them. Caveats, such as too few seeds, go to `notes`.
    """
    notes, groups = list(notes), _with_failures_last(groups)
    envs = list(dict.fromkeys(run.env for runs in groups.values() for run in runs))
    for env in (scales or {}).keys() - set(envs):
        raise InputError(f"normalize: no run is on '{env}'.{suggest(env, envs)}")
    kind, pooled = (
        ("normalised", "All, {} tasks") if scales else ("human-normalised", "Atari, {} games")
    )
    known = {env: grid.atari_reference(env) for env in envs if unit.split()[0] == "return"}
    ends = scales or {env: (game.random, game.human) for env, game in known.items() if game}

    def panel(title: str, tasks: list[str], normalized: bool) -> Panel:
        results = {}
        for name, runs in groups.items():
            by_task = [[run for run in runs if run.env == task] for task in tasks]
            if all(by_task):
                results[name] = (
                    [[_normalize(run, *ends[run.env]) for run in t] for t in by_task]
                    if normalized
                    else by_task
                )
        iqm = {name: interquartile_mean(_scores(runs)) for name, runs in results.items()}
        for name, own in results.items():
            if key := _task_difference(own, own):
                iqm[name] = _NO_ESTIMATE
                notes.append(
                    f"{name} has no IQM on {title}, since its runs ended with different {key}. "
                    "To compare how far a curriculum got, use --by level."
                )
        return Panel(title, f"{kind} {unit}" if normalized else unit, results, iqm)

    games = [env for env in envs if env in ends]
    panels = [panel(env, [env], False) for env in envs if env not in games]
    played = [ids for runs in groups.values() if (ids := {run.env for run in runs} & set(games))]
    common = [game for game in games if all(game in ids for ids in played)]
    if len(common) > 1:
        panels.append(panel(pooled.format(len(common)), common, True))
    panels += [panel(game, [game], True) for game in games]
    if len(common) > 1 and (rest := [game for game in games if game not in common]):
        notes.append(f"Not every group has played {', '.join(rest)}, so the total leaves that out.")

    if any(len(set(p.seeds(name))) > 1 for p in panels for name in p.results):
        notes.append("Tasks have unequal numbers of seeds, and the pooled IQM weighs them so.")

    judged = [p for p in panels if len(common) < 2 or p.title not in games]
    improvements = [each for panel in judged for each in _improvements(panel)]
    fewest = min(count for p in panels for name in p.results for count in p.seeds(name))
    if fewest < MIN_SEEDS:
        notes.append(
            f"With {fewest} seed{'s' * (fewest > 1)}, there are too few to tell anything apart. "
            f"Run at least {MIN_SEEDS}, and better 10."
        )
    if len(improvements) > 3:
        notes.append(
            f"Among {len(improvements)} verdicts, some may be chance: confirm on new seeds."
        )
    estimates = {name: _atari_5(runs) for name, runs in groups.items() if unit == "return"}
    return Comparison(panels, improvements, notes, {k: v for k, v in estimates.items() if v})


def _atari_5(runs: Sequence[Result]) -> Atari5 | None:
    """Return the Atari-5 estimate from each game's mean score, or None without those five games."""
    scores = collections.defaultdict(list)
    for run in runs:
        if (game := grid.atari_reference(run.env)) and game.atari_5:
            scores[run.env].append(run.score)
    value = grid.atari_5({env: float(np.mean(each)) for env, each in scores.items()})
    return None if value is None else Atari5(value, min(map(len, scores.values())))


def _improvements(panel: Panel) -> list[Improvement]:
    """Return each group's probability of improving on each earlier one, with failed runs last.

    With over 5 groups, each is compared only with the first.
    """
    names = list(panel.results)
    scores = {
        name: [np.array([-np.inf if r.failed else r.score for r in runs]) for runs in tasks]
        for name, tasks in panel.results.items()
    }
    pairs = list(itertools.combinations(names, 2))
    found = []
    for old, new in pairs if len(names) <= _MAX_GROUPS_FOR_ALL_PAIRS else pairs[: len(names) - 1]:
        key = _task_difference(panel.results[new], panel.results[old])
        chance = _NO_ESTIMATE if key else probability_of_improvement(scores[new], scores[old])
        seeds = min(panel.seeds(new) + panel.seeds(old))
        found.append(Improvement(panel.title, new, old, chance, seeds, key))
    return found


def _task_difference(new: list[list[Result]], old: list[list[Result]]) -> str | None:
    """Return a key in which two groups' tasks differ, or None.

    The environment's code counts only if both groups recorded it.
    """
    for ours, theirs in zip(new, old, strict=True):
        one = dict(min(ours, key=lambda run: run.failed).task)  # a failed run records no level
        # Runs of one group may have reached different levels.
        for other in (dict(run.task) for run in (*theirs, *ours) if not run.failed):
            for key in sorted({*one, *other}):
                known = key != ENV_CODE or (key in one and key in other)
                if known and one.get(key) != other.get(key):
                    return key
    return None


def _scores(tasks: list[list[Result]]) -> list[np.ndarray]:
    return [np.array([run.score for run in runs]) for runs in tasks]


def _normalize(run: Result, low: float, high: float) -> Result:
    """Return a result rescaled so that the score `low` is 0, and `high` is 1."""
    curve = {steps: (value - low) / (high - low) for steps, value in run.curve.items()}
    return run._replace(score=(run.score - low) / (high - low), curve=curve)
